//! Whether each arm's answers stayed the baseline's.

use std::collections::BTreeMap;

use serde::Serialize;

use super::run::Run;
use super::summary::{distinct, highest, mean, median, quantile};
use crate::record::{Coverage, Event, Parity, Probe};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Likeness {
    Identical,
    Close,
    Differs,
    NotMeasurable,
}

impl Likeness {
    pub fn name(self) -> &'static str {
        match self {
            Self::Identical => "identical",
            Self::Close => "close",
            Self::Differs => "differs",
            Self::NotMeasurable => "not-measurable",
        }
    }
}

/// KLs in nats over a set of prompts. A mean gives each prompt the same weight, however often it was probed.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Divergence {
    pub prompts: usize,
    pub first_token_kl: Option<f64>,
    pub first_token_kl_max: Option<f64>,
    pub forced_kl: Option<f64>,
    pub forced_kl_median: Option<f64>,
    pub forced_kl_p99: Option<f64>,
    pub forced_positions: usize,
    /// The share of forced positions with the same most likely token.
    pub top1_agreement: Option<f64>,
    /// Teacher-forced, in the decode steps that follow the prompts.
    pub decode_kl: Option<f64>,
    pub decode_positions: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct NeedleCount {
    pub tokens: u32,
    pub depth_pct: u32,
    pub found: usize,
    pub asked: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ParityRow {
    pub arm: String,
    pub verdict: Likeness,
    pub reason: String,
    /// See [`Probe::all_on_card`].
    pub all_on_card: bool,
    /// Over the prompts that the arm reads by another route or in other chunks, if there are any; else over all.
    #[serde(flatten)]
    pub divergence: Divergence,
    /// The prompts that both arms read alike, kept apart since they would dilute the others.
    pub same_path: Option<Divergence>,
    /// The prompts with a picture, kept apart since those of text would dilute them, and the baseline's floor on them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub with_picture: Option<Divergence>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub floor_with_picture: Option<Divergence>,
    /// Set where a server gives only its top tokens, which makes each KL a lower bound.
    pub mass_covered: Option<f64>,
    pub left_out: usize,
    pub greedy_texts: usize,
    pub greedy_equal: usize,
    /// The earliest token at which any greedy text differs, from 0.
    pub first_difference: Option<u32>,
    pub needles: Vec<NeedleCount>,
}

impl ParityRow {
    fn text_groups(&self) -> impl Iterator<Item = &Divergence> {
        std::iter::once(&self.divergence).chain(&self.same_path)
    }

    fn groups(&self) -> impl Iterator<Item = &Divergence> {
        self.text_groups().chain(&self.with_picture)
    }

    pub fn has_decode_kl(&self) -> bool {
        self.groups().any(|group| group.decode_kl.is_some())
    }

    /// Whether every KL of the prompts themselves is 0.
    pub fn reads_prompts_alike(&self) -> bool {
        self.groups().flat_map(|group| [group.first_token_kl, group.forced_kl]).flatten().all(|kl| kl == 0.0)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct ParityResult {
    pub rows: Vec<ParityRow>,
    /// The baseline against itself in another boot.
    pub floor: Option<Divergence>,
    /// Where only some arms were probed with the CPU's share, their floor. The other is then with all experts on the card.
    pub floor_with_cpu_share: Option<Divergence>,
    pub baseline_needles: Vec<NeedleCount>,
    pub first_token_limit: Option<f64>,
    pub forced_limit: Option<f64>,
}

pub fn probes<'a>(run: &Run<'a>, arm: usize) -> Vec<&'a Probe> {
    let events = run.boots_of(arm).flat_map(|boot| boot.events());
    events.filter_map(|event| if let Event::Probe(probe) = event { Some(probe) } else { None }).collect()
}

pub fn judge(run: &Run) -> ParityResult {
    let Some(limits) = &run.plan.parity else { return ParityResult::default() };
    let floor = |all_on_card| group(run, 0, all_on_card, false);
    let mut result = ParityResult {
        rows: Vec::new(),
        floor: floor(true).or(floor(false)),
        floor_with_cpu_share: floor(true).and(floor(false)),
        baseline_needles: needles(run, 0),
        first_token_limit: Some(limits.first_token_limit),
        forced_limit: Some(limits.forced_limit),
    };
    result.rows = run.arms().skip(1).map(|arm| row(run, arm, limits, &result)).collect();
    result
}

/// Over the arm's probes of one way and one kind, if any has a KL.
fn group(run: &Run, arm: usize, all_on_card: bool, picture: bool) -> Option<Divergence> {
    let mut probes = probes(run, arm);
    probes.retain(|probe| (probe.all_on_card, probe.picture) == (all_on_card, picture));
    Some(Divergence::of(&probes)).filter(|group| group.prompts > 0)
}

fn has_kl(probe: &Probe) -> bool {
    probe.first_token_kl.is_some() || probe.forced.as_ref().is_some_and(|forced| !forced.kl.is_empty())
}

impl Divergence {
    pub fn of(probes: &[&Probe]) -> Self {
        let mut prompts: BTreeMap<u32, Vec<&Probe>> = BTreeMap::new();
        for probe in probes.iter().filter(|probe| has_kl(probe)) {
            prompts.entry(probe.prompt).or_default().push(probe);
        }
        let each = |value: fn(&Probe) -> Option<f64>| {
            prompts.values().filter_map(move |repeats| mean(repeats.iter().filter_map(|probe| value(probe))))
        };
        let positions =
            || probes.iter().filter_map(|probe| probe.forced.as_ref()).flat_map(|forced| forced.kl.iter().copied());
        Self {
            prompts: prompts.len(),
            first_token_kl: mean(each(|probe| probe.first_token_kl)),
            first_token_kl_max: highest(each(|probe| probe.first_token_kl)),
            forced_kl: mean(each(|probe| mean(probe.forced.as_ref()?.kl.iter().copied()))),
            forced_kl_median: median(positions()),
            forced_kl_p99: quantile(positions(), 0.99),
            forced_positions: each(|probe| Some(probe.forced.as_ref()?.kl.len() as f64)).sum::<f64>().round() as usize,
            top1_agreement: mean(each(|probe| {
                let forced = probe.forced.as_ref().filter(|forced| !forced.kl.is_empty())?;
                Some(f64::from(forced.same_top) / forced.kl.len() as f64)
            })),
            decode_kl: mean(each(|probe| mean(probe.decoded.as_ref()?.kl.iter().copied()))),
            decode_positions: each(|probe| Some(probe.decoded.as_ref()?.kl.len() as f64)).sum::<f64>().round() as usize,
        }
    }

    fn means(&self) -> [Option<f64>; 3] {
        [self.first_token_kl, self.forced_kl, self.decode_kl]
    }
}

fn needles(run: &Run, arm: usize) -> Vec<NeedleCount> {
    let mut counts: BTreeMap<(u32, u32), (usize, usize)> = BTreeMap::new();
    for event in run.boots_of(arm).flat_map(|boot| boot.events()) {
        if let Event::Needle(needle) = event
            && let Some(found) = needle.found
        {
            let count = counts.entry((needle.tokens, needle.depth_pct)).or_default();
            *count = (count.0 + usize::from(found), count.1 + 1);
        }
    }
    counts
        .into_iter()
        .map(|((tokens, depth_pct), (found, asked))| NeedleCount { tokens, depth_pct, found, asked })
        .collect()
}

fn row(run: &Run, arm: usize, limits: &Parity, baseline: &ParityResult) -> ParityRow {
    let probes = probes(run, arm);
    let all_on_card = probes.iter().any(|probe| probe.all_on_card);
    let of_text = probes.iter().filter(|probe| !probe.picture);
    let (changed, same): (Vec<&Probe>, Vec<&Probe>) = of_text.partition(|probe| probe.path_differs == Some(true));
    let (divergence, same_path) = match Divergence::of(&same) {
        same if changed.is_empty() => (same, None),
        same => (Divergence::of(&changed), Some(same).filter(|same| same.prompts > 0)),
    };
    let prompts =
        |test: fn(&Probe) -> bool| distinct(probes.iter().filter(|probe| test(probe)).map(|probe| probe.prompt)).len();
    let greedy_texts = prompts(|probe| probe.greedy.is_some());
    let mut row = ParityRow {
        arm: run.name(arm).to_owned(),
        verdict: Likeness::NotMeasurable,
        reason: String::new(),
        all_on_card,
        divergence,
        same_path,
        with_picture: group(run, arm, all_on_card, true),
        floor_with_picture: group(run, 0, all_on_card, true),
        mass_covered: mean(probes.iter().filter_map(|probe| match probe.coverage? {
            Coverage::TopK { mass, .. } => Some(mass),
            Coverage::Vocabulary => None,
        })),
        left_out: prompts(|probe| probe.left_out.is_some()),
        greedy_texts,
        greedy_equal: greedy_texts
            - prompts(|probe| probe.greedy.as_ref().is_some_and(|text| text.hash != text.reference_hash)),
        first_difference: probes.iter().filter_map(|probe| probe.greedy.as_ref()?.first_difference).min(),
        needles: needles(run, arm),
    };
    let skipped = run.skipped().into_iter().find(|(name, _)| *name == "parity").map(|(_, reason)| reason);
    let why_none = probes.iter().find_map(|probe| probe.left_out.as_deref()).or(skipped).unwrap_or("no probe ran");
    (row.verdict, row.reason) = verdict(&row, limits, baseline, why_none, &probes);
    if let Some(mass) = row.mass_covered {
        row.reason +=
            &format!("; each KL is a lower bound, from top tokens that cover {:.1}% of the mass", 100.0 * mass);
    }
    row
}

/// Why the prompts that have a KL cannot speak for the arm: one that could have shown the change has none.
fn blind_spot(probes: &[&Probe]) -> Option<String> {
    let is_measured = |prompt: u32| probes.iter().any(|probe| probe.prompt == prompt && has_kl(probe));
    probes.iter().filter(|probe| !is_measured(probe.prompt)).find_map(|probe| {
        let which = match probe {
            Probe { path_differs: Some(true), .. } => "that it reads by another route or in other chunks",
            Probe { cell: Some(_), .. } => "of a cell's own length",
            Probe { picture: true, .. } => "with a picture",
            Probe { failed: true, .. } => "on which it failed",
            _ => return None,
        };
        Some(format!("a prompt {which} has no KL: {}", probe.left_out.as_deref().unwrap_or("no odds were recorded")))
    })
}

fn verdict(
    row: &ParityRow,
    limits: &Parity,
    baseline: &ParityResult,
    why_none: &str,
    probes: &[&Probe],
) -> (Likeness, String) {
    let not_finite = distinct(probes.iter().filter(|probe| probe.not_finite).map(|probe| probe.prompt)).len();
    if not_finite > 0 {
        let reason = format!("its odds are not finite on {not_finite} of the prompts, where the baseline's are");
        return (Likeness::Differs, reason);
    }
    let always_found = |lost: &NeedleCount| {
        let same = |needle: &&NeedleCount| (needle.tokens, needle.depth_pct) == (lost.tokens, lost.depth_pct);
        baseline.baseline_needles.iter().find(same).is_some_and(|needle| needle.found == needle.asked)
    };
    if let Some(lost) = row.needles.iter().find(|needle| needle.found == 0 && always_found(needle)) {
        let NeedleCount { tokens, depth_pct, .. } = lost;
        return (
            Likeness::Differs,
            format!("it misses the needle at {depth_pct}% of {tokens} tokens, which the baseline finds"),
        );
    }
    if row.divergence.prompts == 0 && row.same_path.is_none() {
        return (Likeness::NotMeasurable, format!("no KL could be measured: {why_none}"));
    }
    let floor = baseline.floor_with_cpu_share.as_ref().filter(|_| !row.all_on_card).or(baseline.floor.as_ref());
    let subjects = [
        ("", Vec::from_iter(row.text_groups()), floor),
        (" with a picture", Vec::from_iter(&row.with_picture), row.floor_with_picture.as_ref()),
    ];
    let kinds = [
        ("first-token", limits.first_token_limit),
        ("teacher-forced", limits.forced_limit),
        ("decode", limits.forced_limit),
    ];
    let (mut drowned, mut worst) = (None, 0.0_f64);
    for (subject, groups, floor) in subjects {
        let floors = floor.map_or([None; 3], Divergence::means);
        for (index, (kind, limit)) in kinds.into_iter().enumerate() {
            let Some(kl) = highest(groups.iter().filter_map(|group| group.means()[index])) else { continue };
            worst = worst.max(kl);
            if kl > limit && floors[index].is_some_and(|floor| floor > limit && kl <= 2.0 * floor) {
                drowned =
                    Some(format!("the {kind} KL{subject} is over its limit, but so is the baseline's against itself"));
            } else if kl > limit {
                return (Likeness::Differs, format!("the mean {kind} KL{subject} is over its limit of {limit}"));
            }
        }
    }
    match blind_spot(probes).or(drowned) {
        Some(reason) => (Likeness::NotMeasurable, reason),
        None if worst == 0.0 && row.greedy_equal == row.greedy_texts => {
            let reason = if probes.iter().any(|probe| probe.path_differs == Some(true)) {
                "every KL is exactly 0, though this arm read prompts by another route or in other chunks"
            } else {
                "every KL is exactly 0; if this arm should round differently, its switch probably did not engage"
            };
            (Likeness::Identical, reason.to_owned())
        }
        None if worst == 0.0 && !row.has_decode_kl() => {
            (Likeness::NotMeasurable, "only its greedy texts differ, and no KL covers decode".to_owned())
        }
        None if row.reads_prompts_alike() => {
            (Likeness::Close, "every KL of the prompts is exactly 0, and that of decode is within its limit".to_owned())
        }
        None => (Likeness::Close, "each mean KL is within its limit".to_owned()),
    }
}
