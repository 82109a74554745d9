//! The tables of speeds, ratios and verdicts.

use crate::analyse::run::{METRICS, Run, metric_name};
use crate::analyse::speed::Row;
use crate::analyse::summary::{Summary, median};
use crate::analyse::verdict::{Judgement, MOST_BOOTS, Verdict, effect_size, plain_percent};
use crate::analyse::{Analysis, metrics};
use crate::record::{Cell, Metric};
use crate::report::about::{cell_name, swept_cell};
use crate::report::page::{Page, Table};
use crate::report::text::{self, maybe};

pub fn section(page: &mut Page, analysis: &Analysis) {
    let run = &analysis.run;
    if run.cells.is_empty() {
        return;
    }
    page.heading(2, "Speed");
    if run.plan.arms.len() == 1 {
        page.text("Each figure is the median of the requests, with their range.");
        return page.table(&lone(run));
    }
    page.text(&format!(
        "Each figure is the median of an arm's requests, with their range. A ratio is the arm over {}, fitted over boots, \
         so it need not equal the ratio of the medians. Equivalent means within {}.",
        run.name(0),
        plain_percent(run.standard.margin),
    ));
    if run.plan.swept_flag.is_some() {
        page.table(&sweep(analysis));
    }
    for metric in metrics(run.plan.primary).filter(|&metric| analysis.rows_of(metric).next().is_some()) {
        let (name, unit) = text::metric(metric);
        page.heading(3, &format!("{} ({unit})", text::capitalised(name)));
        page.table(&detailed(analysis, metric));
        page.bullets(explanations(analysis, metric));
    }
}

pub fn interval_heading(run: &Run) -> String {
    format!("{} interval", plain_percent(1.0 - run.standard.alpha))
}

/// With two arms, the arm's name heads its column; with more, a column names the arm of each row.
fn arm_heading(run: &Run) -> String {
    if run.plan.arms.len() == 2 { run.label(1) } else { "This arm".into() }
}

fn arm_cell(run: &Run, arm: usize) -> String {
    if run.plan.arms.len() == 2 { String::new() } else { run.label(arm) }
}

/// The ratio, its interval and the verdict.
pub fn judged(row: &Judgement) -> [String; 3] {
    [
        maybe(row.ratio(), |ratio| format!("{} ({})", text::ratio(ratio), text::change(ratio))),
        maybe(row.interval, |interval| text::span(interval, text::ratio)),
        row.verdict.name().into(),
    ]
}

/// What an undecided row could have shown, and the boots per arm that would settle it.
pub fn to_settle(row: &Judgement) -> String {
    maybe(row.detectable, |smallest| {
        let boots = row.boots_needed.map_or(format!("over {MOST_BOOTS}"), |boots| boots.to_string());
        format!("{}; {boots}", effect_size(smallest))
    })
}

pub const TO_SETTLE: &str = "Could show; boots per arm needed";

/// The change after the control, with its interval and verdict.
pub fn corrected(row: &Row) -> String {
    maybe(row.corrected.as_ref(), |row| {
        let interval = row.interval.map(|interval| format!("({})", text::span(interval, text::change)));
        [row.ratio().map(text::change), interval, Some(row.verdict.name().into())]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(" ")
    })
}

fn comparison_headings(run: &Run) -> [String; 8] {
    ["Arm", "Cell", &run.label(0), &arm_heading(run), "Ratio", &interval_heading(run), "Verdict", "Corrected"]
        .map(String::from)
}

fn detailed(analysis: &Analysis, metric: Metric) -> Table {
    let run = &analysis.run;
    let rounds = if metric == Metric::TtftS { "Change per round" } else { "Gain per round" };
    let mut table = Table::new(comparison_headings(run).into_iter().chain([rounds, TO_SETTLE].map(String::from)));
    for row in analysis.rows_of(metric) {
        let spread = |arm| maybe(Summary::of(run.values(arm, row.cell, metric)), text::spread);
        let rounds = row.rounds.iter().map(|&ratio| text::change(ratio)).collect::<Vec<_>>().join(", ");
        let place = [arm_cell(run, row.arm), cell_name(run, row.cell), spread(0), spread(row.arm)];
        table.row(place.into_iter().chain(judged(&row.raw)).chain([corrected(row), rounds, to_settle(row.deciding())]));
    }
    table
}

/// Medians and verdicts in one table: of every metric, or only the [main rows](Analysis::main_rows).
pub fn overview(analysis: &Analysis, every_metric: bool) -> Table {
    let run = &analysis.run;
    if run.plan.arms.len() == 1 {
        return lone(run);
    }
    let mut table = Table::new(["Metric".into()].into_iter().chain(comparison_headings(run)).chain([TO_SETTLE.into()]));
    let rows: Vec<_> = if every_metric { analysis.rows.iter().collect() } else { analysis.main_rows().collect() };
    for row in rows {
        let median = |arm| maybe(median(run.values(arm, row.cell, row.metric)), text::figure);
        let place = [
            metric_name(row.metric).into(),
            arm_cell(run, row.arm),
            cell_name(run, row.cell),
            median(0),
            median(row.arm),
        ];
        table.row(place.into_iter().chain(judged(&row.raw)).chain([corrected(row), to_settle(row.deciding())]));
    }
    table
}

/// In the order of [`METRICS`].
pub const METRIC_HEADINGS: [&str; METRICS.len()] =
    ["Prompt (tokens/s)", "Decode (tokens/s)", "All clients (tokens/s)", "First token (s)"];

fn lone(run: &Run) -> Table {
    let mut table =
        Table::new([&*format!("Cell{}", run.mark(0))].into_iter().chain(METRIC_HEADINGS).chain(["Requests"]));
    for &cell in &run.cells {
        let spreads = METRICS.map(|metric| maybe(Summary::of(run.values(0, cell, metric)), text::spread));
        table.row([cell.name.clone()].into_iter().chain(spreads).chain([run.counted(0, cell).count().to_string()]));
    }
    table
}

/// Each value against the baseline's, in percent, as the finding judges it.
fn sweep(analysis: &Analysis) -> Table {
    let run = &analysis.run;
    let corner = format!(
        "{} by --{}",
        text::capitalised(text::metric(run.plan.primary).0),
        run.plan.swept_flag.as_deref().unwrap_or_default()
    );
    let mut table = Table::new([corner].into_iter().chain(run.cells.iter().map(|cell| swept_cell(run, cell))));
    for arm in run.arms().skip(1) {
        let entry = |cell: &&Cell| {
            let row = analysis.lead_rows().find(|row| row.arm == arm && row.cell.name == cell.name).map(Row::deciding);
            maybe(row, |row| text::parts([row.ratio().map(text::change), Some(row.verdict.name().into())]))
        };
        let value = run.plan.arms[arm].swept_value.as_deref().unwrap_or(run.name(arm));
        table.row([format!("{value}{}", run.mark(arm))].into_iter().chain(run.cells.iter().map(entry)));
    }
    table
}

/// Whether a reader would expect another verdict from the interval, or has none to read.
pub fn needs_explaining(row: &Judgement) -> bool {
    row.verdict == Verdict::Invalid || (row.moved() && matches!(row.verdict, Verdict::Equivalent | Verdict::Undecided))
}

/// The rows that need explaining, and the drift.
pub fn explanations(analysis: &Analysis, metric: Metric) -> Vec<String> {
    let mut lines = Vec::new();
    for row in analysis.rows_of(metric) {
        let corrected = row.corrected.as_ref().filter(|corrected| corrected.reason != row.raw.reason);
        for (kind, judgement) in [("", &row.raw)].into_iter().chain(corrected.map(|row| (", corrected,", row))) {
            if needs_explaining(judgement) {
                let (arm, verdict) = (analysis.run.name(row.arm), judgement.verdict.name());
                lines.push(format!("{arm} at {}{kind} is {verdict}: {}.", row.cell.name, judgement.reason));
            }
        }
    }
    let drifts = analysis.rows_of(metric).filter(|row| row.arm == 1);
    let drifts = drifts.filter_map(|row| Some(format!("{} at {}", text::change(row.drift?.ratio()), row.cell.name)));
    let drifts = Some(text::list(drifts)).filter(|drifts| !drifts.is_empty());
    lines.extend(drifts.map(|drifts| format!("Fitted drift per boot in {}: {drifts}.", text::metric(metric).0)));
    lines
}
