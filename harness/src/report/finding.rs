//! The one sentence that opens a report. It is made of verdicts, and gives a figure only to a decided change.

use super::text::{self, count, list};
use crate::analyse::kernel::KernelRow;
use crate::analyse::parity::Likeness;
use crate::analyse::quality::{Grade, QualityRow};
use crate::analyse::run::Run;
use crate::analyse::steps::Step;
use crate::analyse::summary::{Summary, distinct, median};
use crate::analyse::tune::Tuning;
use crate::analyse::verdict::{Judgement, Verdict};
use crate::analyse::{Analysis, drafts};
use crate::record::{Cell, CellKind, Event, Metric};

const VERDICTS: [Verdict; 5] =
    [Verdict::Faster, Verdict::Slower, Verdict::Equivalent, Verdict::Undecided, Verdict::Invalid];
/// More places than this are counted instead of named.
const MOST_NAMED: usize = 5;
/// With more arms than this beside the baseline, those of the same verdict share a clause.
const MOST_ARMS: usize = 2;

pub fn sentence(analysis: &Analysis) -> String {
    let run = &analysis.run;
    let mut clauses = match run.arms().len() - 1 {
        others if others > MOST_ARMS && !analysis.rows.is_empty() => grouped(analysis),
        _ => run.arms().skip(1).filter_map(|arm| compared(analysis, arm)).collect(),
    };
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
        let control = if is_corrected(analysis) { " and after the control" } else { "" };
        clauses[0].insert_str(0, &format!("against {}{control}, ", run.name(0)));
    }
    let best = analysis.tuning.as_ref().map(|tuning| best_claim(analysis, tuning));
    clauses.splice(..0, best.into_iter().chain(step_claim(analysis)));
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

/// Many arms' verdicts, metric by metric: the arms that gain or lose in any cell, and what is known of the others.
fn grouped(analysis: &Analysis) -> Vec<String> {
    let run = &analysis.run;
    let mut clauses = Vec::new();
    for metric in crate::analyse::metrics(run.plan.primary) {
        let stated: Vec<_> = analysis.rows_of(metric).filter(|row| analysis.is_stated(row)).collect();
        let rows_of = |arm: usize| stated.iter().filter(move |row| row.arm == arm).map(|row| row.deciding());
        let group = |&verdict: &Verdict| {
            let is_change = matches!(verdict, Verdict::Faster | Verdict::Slower);
            let is_in = |&arm: &usize| match verdict {
                Verdict::Equivalent => rows_of(arm).next().is_some() && rows_of(arm).all(|row| row.verdict == verdict),
                _ => {
                    rows_of(arm).any(|row| row.verdict == verdict)
                        && (is_change || !rows_of(arm).any(Judgement::is_change))
                }
            };
            let arms = Some(run.arms().filter(is_in).collect::<Vec<_>>()).filter(|arms| !arms.is_empty())?;
            let ratios = arms.iter().flat_map(|&arm| rows_of(arm)).filter(|row| is_change && row.verdict == verdict);
            let size = text::maybe(Summary::of(ratios.filter_map(Judgement::ratio)), |ratios| {
                let all =
                    arms.len() * analysis.rows_of(metric).filter(|row| row.arm == arms[0] && !row.is_control).count();
                let cells = if (ratios.n as usize) < all {
                    format!(", in {} of {}", ratios.n, count(all, "row"))
                } else {
                    String::new()
                };
                format!(" ({}{cells})", text::span((ratios.min, ratios.max), text::change))
            });
            Some(format!("{} with {}{size}", verdict.name(), named(run, &arms)))
        };
        let groups: Vec<String> = VERDICTS.iter().filter_map(group).collect();
        clauses.extend((!groups.is_empty()).then(|| format!("{} is {}", text::metric(metric).0, groups.join(", "))));
    }
    for claim in distinct(run.arms().skip(1).flat_map(|arm| answers(analysis, arm))) {
        let arms: Vec<usize> = run.arms().skip(1).filter(|&arm| answers(analysis, arm).contains(&claim)).collect();
        clauses.push(format!(
            "{claim} with {}",
            if arms.len() == run.arms().len() - 1 { "all".into() } else { named(run, &arms) }
        ));
    }
    clauses
}

fn named(run: &Run, arms: &[usize]) -> String {
    if arms.len() > MOST_NAMED { count(arms.len(), "arm") } else { list(arms.iter().map(|&arm| run.name(arm))) }
}

/// What parity and quality say of an arm.
fn answers(analysis: &Analysis, arm: usize) -> Vec<String> {
    let parity =
        analysis.parity.rows.iter().find(|row| row.arm == analysis.run.name(arm)).map(|row| match row.verdict {
            // A lower bound within the limit does not show that the whole KL is.
            Likeness::Identical | Likeness::Close if row.mass_covered.is_some() => {
                format!("answers are {} as far as the top tokens show", row.verdict.name())
            }
            Likeness::Identical => "answers are identical".into(),
            Likeness::Close => "answers are close".into(),
            Likeness::Differs => "answers differ".into(),
            Likeness::NotMeasurable => "parity is not measurable".into(),
        });
    parity.into_iter().chain(analysis.quality.iter().find(|row| row.arm == arm).map(quality_claim)).collect()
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
    claims.extend(answers(analysis, arm));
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
    let is_searched =
        |cell: &&Cell| run.records.steps().flatten().any(|side| side == *cell) && !run.plan.cells.contains(cell);
    let lengths = run
        .cells
        .iter()
        .filter(|cell| matches!(cell.kind, CellKind::Prompt { .. } | CellKind::Depth { .. }) && !is_searched(cell));
    let reads = list(lengths.filter_map(|&cell| Some(format!("{} at {}", speed(cell, Metric::PromptTps)?, cell.name))));
    let writes = run
        .cells
        .iter()
        .find_map(|&cell| Some(format!("decode speed is {} at {}", speed(cell, Metric::DecodeTps)?, cell.name)));
    let times =
        Summary::of(analysis.kernel.iter().filter(|row| row.error.is_none()).filter_map(|row| Some(row.ms?.median)));
    let claims = [
        (!reads.is_empty()).then(|| format!("prompt speed is {reads}")),
        run.cells.iter().filter(|cell| matches!(cell.kind, CellKind::Image { .. })).find_map(|&cell| {
            Some(format!(
                "time to the first token is {} s with a picture",
                text::figure(median(run.values(0, cell, Metric::TtftS))?)
            ))
        }),
        writes,
        analysis.quality.first().filter(|row| !row.answers.is_empty()).map(quality_claim),
        analysis
            .load
            .iter()
            .filter_map(|row| Some((row.cell, row.total_tps?.value)))
            .max_by(|a, b| a.1.total_cmp(&b.1))
            .and_then(|(cell, _)| {
                Some(format!("total throughput is {} at {}", speed(cell, Metric::TotalTps)?, cell.name))
            }),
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

/// The clause on the steps.
fn step_claim(analysis: &Analysis) -> Option<String> {
    let run = &analysis.run;
    let (low, high) = run.plan.range?;
    let steps = analysis.confirmed_steps().map(|Step { arm, below, above, change, .. }| {
        let arm = if run.arms().len() > 1 { format!(" in {}", run.name(*arm)) } else { String::new() };
        format!("by {} from {below} to {above} tokens{arm}", text::maybe(change.ratio(), text::change))
    });
    let has_failed = analysis.failures.iter().any(|failure| failure.place.starts_with(Event::SEARCH_PLACE));
    Some(match text::list(steps) {
        steps if !steps.is_empty() => format!("prompt speed steps {steps}"),
        _ if has_failed => "the search for a step failed".into(),
        _ => format!("no step in prompt speed was confirmed from {low} to {high} tokens"),
    })
}

/// The clause on the best arm.
fn best_claim(analysis: &Analysis, tuning: &Tuning) -> String {
    let (run, arms) = (&analysis.run, text::count(analysis.run.plan.arms.len(), "arm"));
    match tuning.finalist.as_ref().filter(|_| tuning.best > 0) {
        Some((arm, change)) => format!(
            "the best of {arms} is {}, whose score is {} in fresh boots",
            run.name(*arm),
            text::with_interval(change)
        ),
        None => format!("of {arms}, none is shown to beat {}: {}", run.name(0), tuning.reason),
    }
}

/// The clause on an arm: on its own if it is the baseline, and otherwise against that.
fn quality_claim(row: &QualityRow) -> String {
    let (passed, total) = row.score(|_| true);
    match (row.arm, row.verdict) {
        (0, _) => {
            let perplexity = text::maybe(row.perplexity(), |perplexity| {
                format!(", at a perplexity of {}", text::figure(perplexity))
            });
            format!("model passes {passed} of {total} tasks{perplexity}")
        }
        (_, Grade::Undecided) => "quality is undecided".into(),
        (_, grade) => {
            let perplexity =
                text::maybe(row.perplexity_ratio, |ratio| format!("perplexity {}, ", text::change(ratio.ratio())));
            format!(
                "quality is {} ({perplexity}{} gained and {} lost)",
                grade.name(),
                text::count(row.pairs.gained, "task"),
                row.pairs.lost
            )
        }
    }
}
