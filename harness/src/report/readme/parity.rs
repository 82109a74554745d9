//! Each KL beside its limit and beside the baseline's own floor; greedy texts; needles.

use crate::analyse::Analysis;
use crate::analyse::parity::{Divergence, Likeness, NeedleCount, ParityRow, probes};
use crate::analyse::run::Run;
use crate::analyse::summary::distinct;
use crate::record::{Boot, Server};
use crate::report::page::{Page, Table};
use crate::report::text::{self, count, maybe};

pub fn section(page: &mut Page, analysis: &Analysis) {
    if analysis.run.plan.parity.is_none() {
        return;
    }
    page.heading(2, "Parity");
    page.text(
        "Mean KL divergences from the baseline, in nats. The floor is the baseline against itself in another boot.",
    );
    page.table(&table(analysis));
    page.bullets(explanations(analysis));
    page.table(&details(analysis));
    page.table(&own_lengths(analysis));
    needles(page, analysis);
}

fn means(divergence: &Divergence) -> [String; 4] {
    [
        maybe(divergence.first_token_kl, text::figure),
        maybe(divergence.forced_kl, text::figure),
        maybe(divergence.top1_agreement, text::share),
        maybe(divergence.decode_kl, text::figure),
    ]
}

fn found(needles: &[NeedleCount]) -> String {
    let (found, asked) = needles.iter().fold((0, 0), |sum, needle| (sum.0 + needle.found, sum.1 + needle.asked));
    if asked == 0 { String::new() } else { format!("{found} of {asked}") }
}

pub fn table(analysis: &Analysis) -> Table {
    let parity = &analysis.parity;
    let mut table = Table::new([
        "Parity",
        "First-token KL",
        "Teacher-forced KL",
        "Same top token",
        "Decode KL",
        "Needles found",
        "Verdict",
    ]);
    if analysis.run.plan.parity.is_none() {
        return table;
    }
    for (arm, row) in analysis.run.arms().skip(1).zip(&parity.rows) {
        let kls = |group| {
            let mut kls = means(group);
            for kl in kls[..2].iter_mut().filter(|kl| !kl.is_empty() && row.mass_covered.is_some()) {
                kl.insert_str(0, "at least ");
            }
            kls
        };
        let (label, judged) = (analysis.run.label(arm), [found(&row.needles), row.verdict.name().into()]);
        table.row([label.clone()].into_iter().chain(kls(&row.divergence)).chain(judged));
        if let Some(group) = &row.with_picture {
            table.row([format!("{label}, with a picture")].into_iter().chain(kls(group)));
        }
    }
    let floor = parity
        .floor
        .as_ref()
        .map_or_else(|| ["not measured".into(), String::new(), String::new(), String::new()], means);
    table.row(
        [format!("floor ({})", analysis.run.name(0))].into_iter().chain(floor).chain([found(&parity.baseline_needles)]),
    );
    if let Some(floor) = &parity.floor_with_cpu_share {
        table.row(["floor with the CPU's share".into()].into_iter().chain(means(floor)));
    }
    for floor in distinct(parity.rows.iter().filter_map(|row| row.floor_with_picture.as_ref()).map(means)) {
        table.row(["floor with a picture".into()].into_iter().chain(floor));
    }
    table.row([
        "limit".into(),
        maybe(parity.first_token_limit, |kl| kl.to_string()),
        maybe(parity.forced_limit, |kl| kl.to_string()),
        String::new(),
        maybe(parity.forced_limit.filter(|_| parity.rows.iter().any(ParityRow::has_decode_kl)), |kl| kl.to_string()),
    ]);
    table
}

pub fn explanations(analysis: &Analysis) -> Vec<String> {
    let is_plain =
        |row: &ParityRow| row.verdict == Likeness::Close && row.mass_covered.is_none() && !row.reads_prompts_alike();
    let rows = analysis.parity.rows.iter().filter(|row| !is_plain(row));
    let reasons = rows.map(|row| format!("Parity of {} ({}): {}.", row.arm, row.verdict.name(), row.reason));
    reasons.chain(cpu_share(&analysis.run)).collect()
}

/// The arms behind an expert cache, or compared with one that is, whose probes had this value of `all_on_card`.
pub fn probed_behind_cache<'a>(run: &Run<'a>, all_on_card: bool) -> Vec<&'a str> {
    let has_cache = |arm| run.boots_of(arm).filter_map(Boot::server).any(Server::has_expert_cache);
    let arms = run.arms().filter(|&arm| has_cache(arm) || has_cache(0));
    let arms = arms.filter(|&arm| probes(run, arm).iter().any(|probe| probe.all_on_card == all_on_card));
    arms.map(|arm| run.name(arm)).collect()
}

/// Where the probes ran the experts, if an expert cache was in use.
pub fn cpu_share(run: &Run) -> Vec<String> {
    let ways = [
        (true, "ran every expert on the card, whatever the CPU's share, so that they do not depend on timing"),
        (false, "ran with each server's own CPU share of the experts, whose rounding may depend on timing"),
    ];
    let sentence = |(all_on_card, way)| {
        let arms = probed_behind_cache(run, all_on_card);
        (!arms.is_empty()).then(|| format!("An expert cache was in use. The probes of {} {way}.", text::list(arms)))
    };
    ways.into_iter().filter_map(sentence).collect()
}

fn details(analysis: &Analysis) -> Table {
    let mut table = Table::new([
        "Arm",
        "Prompts",
        "First token: mean",
        "highest",
        "Forced: positions",
        "mean",
        "median",
        "p99",
        "Decode: positions",
        "mean",
        "Same greedy text",
        "Left out",
    ]);
    for row in &analysis.parity.rows {
        let figures = |group: &Divergence, kind: &str| {
            let forced =
                [group.forced_kl, group.forced_kl_median, group.forced_kl_p99].map(|kl| maybe(kl, text::figure));
            let first = [group.first_token_kl, group.first_token_kl_max].map(|kl| maybe(kl, text::figure));
            let positions = maybe(group.forced_kl, |_| group.forced_positions.to_string());
            [row.arm.clone(), format!("{}{kind}", group.prompts)]
                .into_iter()
                .chain(first)
                .chain([positions])
                .chain(forced)
                .chain([
                    maybe(group.decode_kl, |_| group.decode_positions.to_string()),
                    maybe(group.decode_kl, text::figure),
                ])
        };
        let greedy = text::parts([
            (row.greedy_texts > 0).then(|| format!("{} of {}", row.greedy_equal, row.greedy_texts)),
            row.first_difference.map(|token| format!("first difference at token {}", u64::from(token) + 1)),
        ]);
        let left_out = maybe((row.left_out > 0).then_some(row.left_out), |prompts| count(prompts, "prompt"));
        let kind = if row.same_path.is_some() { " by another route or layout" } else { "" };
        table.row(figures(&row.divergence, kind).chain([greedy, left_out]));
        if let Some(same) = &row.same_path {
            table.row(figures(same, " by the same"));
        }
        if let Some(group) = &row.with_picture {
            table.row(figures(group, " with a picture"));
        }
    }
    table
}

fn own_lengths(analysis: &Analysis) -> Table {
    let run = &analysis.run;
    let mut table =
        Table::new(["Arm", "At the length of", "First-token KL", "Teacher-forced KL", "Same top token", "Decode KL"]);
    for arm in run.arms().skip(1) {
        let probes = probes(run, arm);
        for cell in distinct(probes.iter().filter_map(|probe| probe.cell.as_ref())) {
            let own: Vec<_> = probes.iter().copied().filter(|probe| probe.cell.as_ref() == Some(cell)).collect();
            table.row([run.name(arm).into(), cell.clone()].into_iter().chain(means(&Divergence::of(&own))));
        }
    }
    table
}

fn needles(page: &mut Page, analysis: &Analysis) {
    let (run, parity) = (&analysis.run, &analysis.parity);
    let arms: Vec<_> =
        std::iter::once(&parity.baseline_needles).chain(parity.rows.iter().map(|row| &row.needles)).collect();
    let mut table = Table::new(std::iter::once("Needle").chain(run.arms().map(|arm| run.name(arm))));
    let mut missed_by_all = Vec::new();
    for place in distinct(arms.iter().copied().flatten().map(|needle| (needle.depth_pct, needle.tokens))) {
        let name = format!("{}% of {} tokens", place.0, place.1);
        let counts: Vec<_> = arms
            .iter()
            .map(|needles| needles.iter().find(|needle| (needle.depth_pct, needle.tokens) == place))
            .collect();
        if counts.iter().flatten().all(|needle| needle.found == 0) {
            missed_by_all.push(format!("Every arm misses the needle at {name}, which says nothing about the change."));
        }
        let found = |needle: &Option<&NeedleCount>| {
            maybe(*needle, |needle| format!("found {} of {}", needle.found, needle.asked))
        };
        table.row([name].into_iter().chain(counts.iter().map(found)));
    }
    page.table(&table);
    page.bullets(missed_by_all);
}
