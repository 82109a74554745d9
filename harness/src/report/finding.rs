//! The one sentence that opens a report. It is made of verdicts, and gives a figure only to a decided change.

use super::text::{self, count, list};
use crate::analyse::kernel::KernelRow;
use crate::analyse::parity::Likeness;
use crate::analyse::run::Run;
use crate::analyse::summary::{Summary, median};
use crate::analyse::verdict::{Judgement, Verdict};
use crate::analyse::{Analysis, drafts};
use crate::record::{CellKind, Metric};

const VERDICTS: [Verdict; 5] =
    [Verdict::Faster, Verdict::Slower, Verdict::Equivalent, Verdict::Undecided, Verdict::Invalid];
/// More places than this are counted instead of named.
const MOST_NAMED: usize = 5;

pub fn sentence(analysis: &Analysis) -> String {
    let run = &analysis.run;
    let mut clauses: Vec<String> = run.arms().skip(1).filter_map(|arm| compared(analysis, arm)).collect();
    let mut opening = Vec::new();
    if !run.missing_boots().is_empty() {
        opening.push("in an unfinished run".to_owned());
    }
    if run.is_synthetic() {
        opening.push("with a synthetic model".into());
    }
    if clauses.is_empty() {
        clauses.push(alone(analysis));
    } else {
        opening.push(format!(
            "against {}{}",
            run.name(0),
            if is_corrected(analysis) { " and after the control" } else { "" }
        ));
    }
    clauses.extend(run.arms().flat_map(|arm| kernel_faults(analysis, arm)));
    clauses.extend(run.arms().filter_map(|arm| trouble(run, arm)));
    opening.push(clauses.join("; "));
    text::capitalised(&opening.join(", ")) + "."
}

fn is_corrected(analysis: &Analysis) -> bool {
    analysis.rows.iter().any(|row| row.corrected.is_some())
}

/// The worst that befell an arm.
fn trouble(run: &Run, arm: usize) -> Option<String> {
    let (name, failed) = (run.name(arm), run.failed(arm).count());
    let dropped = run.dropped(arm).map(|_| format!("{name} could not load"));
    run.breakdown(arm).or(dropped).or((failed > 0).then(|| format!("{name} failed {}", count(failed, "request"))))
}

fn compared(analysis: &Analysis, arm: usize) -> Option<String> {
    let run = &analysis.run;
    let stated = || analysis.rows.iter().filter(|row| row.arm == arm && analysis.is_stated(row));
    let mut claims = Vec::new();
    for metric in crate::analyse::metrics(run.plan.primary) {
        let rows = stated().filter(|row| row.metric == metric).map(|row| {
            let is_raw = row.corrected.is_none() && is_corrected(analysis);
            (format!("{}{}", row.cell.name, if is_raw { " (uncorrected)" } else { "" }), row.deciding())
        });
        let targets = analysis.rows_of(metric).filter(|row| row.arm == arm && !row.is_control).count();
        let verdicts = verdicts(&rows.collect::<Vec<_>>(), targets, "cell");
        claims.extend(verdicts.map(|verdicts| format!("{} is {verdicts}", text::metric(metric).0)));
    }
    let kernel: Vec<_> = analysis.kernel.iter().filter(|row| row.arm == arm).collect();
    let changes: Vec<_> = kernel
        .iter()
        .filter_map(|row| Some((format!("{} × {}", row.formats, row.tokens), row.change.as_ref()?)))
        .collect();
    claims.extend(verdicts(&changes, changes.len(), "shape").map(|verdicts| format!("kernel time is {verdicts}")));
    match kernel.iter().filter(|row| row.same_bits == Some(false)).count() {
        0 if !kernel.is_empty() && kernel.iter().all(|row| row.same_bits == Some(true)) => {
            claims.push("output has the same bits".into())
        }
        0 => {}
        shapes => claims.push(format!("output differs in {}", count(shapes, "shape"))),
    }
    claims.extend(analysis.parity.rows.get(arm - 1).map(|row| match row.verdict {
        // A lower bound within the limit does not show that the whole KL is.
        Likeness::Identical | Likeness::Close if row.mass_covered.is_some() => {
            format!("answers are {} as far as the top tokens show", row.verdict.name())
        }
        Likeness::Identical => "answers are identical".into(),
        Likeness::Close => "answers are close".into(),
        Likeness::Differs => "answers differ".into(),
        Likeness::NotMeasurable => "parity is not measurable".into(),
    }));
    let is_claim = |verdict| !matches!(verdict, Verdict::Undecided | Verdict::Invalid);
    let states_decode = stated()
        .any(|row| [Metric::DecodeTps, Metric::TotalTps].contains(&row.metric) && is_claim(row.deciding().verdict));
    let drafts = text::maybe(drafts::contrast(run, arm).filter(|_| states_decode), |drafts| format!("; {drafts}"));
    (!claims.is_empty()).then(|| format!("{}'s {}{drafts}", run.name(arm), claims.join(", and its ")))
}

/// What is wrong with a build's kernels in themselves, whatever the other build does.
fn kernel_faults(analysis: &Analysis, arm: usize) -> impl Iterator<Item = String> {
    let shapes =
        |test: fn(&KernelRow) -> bool| analysis.kernel.iter().filter(|row| row.arm == arm && test(row)).count();
    let faults = [
        ("gives wrong output", shapes(|row| row.error.is_some() && row.ms.is_some())),
        ("could not run", shapes(|row| row.error.is_some() && row.ms.is_none())),
        ("does not repeat its own output", shapes(|row| row.hashes.len() > 1)),
    ];
    let name = if analysis.run.plan.arms.len() == 1 { "the build" } else { analysis.run.name(arm) };
    let found = faults.into_iter().filter(|(_, shapes)| *shapes > 0);
    found.map(move |(fault, shapes)| format!("{name} {fault} in {}", count(shapes, "shape")))
}

/// "faster at 4K and 16K (+5.0% to +7.1%) and undecided at chat". `rows` are some of `total` places.
fn verdicts(rows: &[(String, &Judgement)], total: usize, noun: &str) -> Option<String> {
    let group = |&verdict: &Verdict| {
        let group: Vec<_> = rows.iter().filter(|(_, row)| row.verdict == verdict).collect();
        let places = match group.len() {
            0 => return None,
            all if all == total && all > 2 => format!("in all {}", count(all, noun)),
            1..=MOST_NAMED => format!("at {}", list(group.iter().map(|(place, _)| place))),
            many => format!("in {many} of {}", count(total, noun)),
        };
        let ratios = Summary::of(group.iter().filter_map(|(_, row)| row.ratio()));
        let ratios = ratios.filter(|_| matches!(verdict, Verdict::Faster | Verdict::Slower));
        let size = text::maybe(ratios, |ratios| format!(" ({})", text::span((ratios.min, ratios.max), text::change)));
        Some(format!("{} {places}{size}", verdict.name()))
    };
    Some(list(VERDICTS.iter().filter_map(group))).filter(|text| !text.is_empty())
}

/// A lone arm has no verdicts, only medians.
fn alone(analysis: &Analysis) -> String {
    let run = &analysis.run;
    let speed = |cell, metric| Some(format!("{} tokens/s", text::figure(median(run.values(0, cell, metric))?)));
    let lengths = run.cells.iter().filter(|cell| matches!(cell.kind, CellKind::Prompt { .. }));
    let reads = list(lengths.filter_map(|&cell| Some(format!("{} at {}", speed(cell, Metric::PromptTps)?, cell.name))));
    let writes = run
        .cells
        .iter()
        .find_map(|&cell| Some(format!("decode speed is {} at {}", speed(cell, Metric::DecodeTps)?, cell.name)));
    let times =
        Summary::of(analysis.kernel.iter().filter(|row| row.error.is_none()).filter_map(|row| Some(row.ms?.median)));
    let claims = [
        (!reads.is_empty()).then(|| format!("prompt speed is {reads}")),
        writes,
        run.cells
            .iter()
            .find_map(|&cell| Some(format!("total throughput is {} at {}", speed(cell, Metric::TotalTps)?, cell.name))),
        times.map(|times| {
            format!("time of one expert layer is {} ms", text::span((times.min, times.max), text::figure))
        }),
        analysis
            .parity
            .floor
            .as_ref()
            .and_then(|floor| floor.first_token_kl)
            .map(|kl| format!("first-token KL between boots is {}", text::figure(kl))),
    ];
    match claims.into_iter().flatten().collect::<Vec<_>>().join(", and the ") {
        claims if !claims.is_empty() => format!("over {}, the {claims}", count(run.loaded_count(0), "boot")),
        _ if analysis.kernel.iter().any(|row| row.ms.is_some()) => "no time counts".into(),
        _ if run.interrupted.iter().any(|boot| run.has_speed(boot)) => {
            "the only speeds are those of an interrupted boot".into()
        }
        _ => "no speed was measured".into(),
    }
}
