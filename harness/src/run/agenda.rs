//! What the boots will run, now that the servers have shown what they can do.

use std::collections::BTreeSet;

use anyhow::Result;
use strata_suites::Length;

use super::pending::Pending;
use super::prime::{Primed, Survey};
use super::private::Private;
use super::{Run, paired};
use crate::analyse;
use crate::drive::{self, Answers, ProbePrompt, Prompts, Reference};
use crate::plan::{PROBE_REPLY_TOKENS, WINDOW_TOKENS, beyond, context_needed, prompt_cell, refuse, step_cell};
use crate::record::{Boot, Cell, CellKind, Control, Event, Job, Outcome, Plan, Question, Records};

/// With the cells that a user can name, their two sides stay within what `check` takes.
const MOST_STEPS: usize = 32;

/// What the records call the probes with a picture, where they are skipped.
const PICTURE_PROBES: &str = "parity with a picture";

pub struct Agenda {
    /// `None` for a dropped arm.
    pub arms: Vec<Option<Primed>>,
    pub prompts: Prompts,
    pub cells: Vec<Cell>,
    pub probes: Vec<ProbePrompt>,
    /// Every arm gives the whole vocabulary.
    pub whole_vocabulary: bool,
    /// Lengths and depths.
    pub needles: Vec<(u32, u32)>,
    /// That of `--quality`, in one arm.
    quality_work: Vec<drive::Work>,
}

pub fn dropped_arms(records: &Records) -> Vec<usize> {
    records
        .events()
        .filter_map(|event| if let Event::ArmDropped { arm, .. } = event { Some(*arm) } else { None })
        .collect()
}

impl Agenda {
    /// Returns the agenda and its decisions, for the records. Refuses what the user named and cannot run.
    pub fn decide(run: &Run, survey: &Survey) -> Result<(Self, Vec<Event>)> {
        let (plan, arms) = (&run.setup.plan, survey.loaded());
        if plan.paired {
            let loaded =
                survey.arms.iter().enumerate().filter_map(|(arm, primed)| Some((arm, &primed.as_ref()?.profile)));
            paired::check(&run.setup, &loaded.collect::<Vec<_>>())?;
        }
        let context = context_of(survey);
        let beyond = |needed| beyond(needed, context);
        let shortest = arms.clone().map(|arm| arm.shortest_prompt).max().unwrap_or(0);
        let opening = arms.clone().map(|arm| arm.agent_opening).max().unwrap_or(0);
        let obstacles = plan.cells.iter().map(|cell| match cell.kind {
            CellKind::Prompt { tokens } if tokens < shortest => {
                (cell.name.clone(), Some(format!("the template and the question alone take {shortest} tokens")))
            }
            CellKind::Image { .. } => {
                let needed = |arm: &Primed| arm.picture_prompt.map_or(context_needed(cell, 0), |n| n + cell.max_tokens);
                (cell.name.clone(), blindness(run, survey).or_else(|| beyond(arms.clone().map(needed).max()?)))
            }
            _ => (cell.name.clone(), beyond(context_needed(cell, opening))),
        });
        let needles = plan.parity.iter().flat_map(|parity| &parity.needles);
        let needles = needles.map(|needles| (needle_name(needles.tokens), beyond(needles.tokens + PROBE_REPLY_TOKENS)));

        let mut decisions = Vec::new();
        let mut skip = |cell: String, reason: String| {
            run.progress.warn(&format!("warning: {cell} is skipped: {reason}"));
            decisions.push(Event::Skipped { cell, reason });
        };
        let mut cells = plan.cells.clone();
        for (name, reason) in obstacles.chain(needles).filter_map(|(name, reason)| Some((name, reason?))) {
            if run.setup.required.contains(&name) {
                refuse!("{name} cannot run: {reason}");
            }
            cells.retain(|cell| cell.name != name);
            skip(name, reason);
        }
        if cells.is_empty() && !plan.cells.is_empty() {
            refuse!("no cell of the suite can run: choose others with --cells");
        }
        if plan.parity.is_some() && (plan.schedule.len() == 1 || survey.probes.is_empty()) {
            skip("parity".into(), "there are no answers of an earlier boot of the baseline to compare with".into());
        } else if plan.parity.is_some() && arms.clone().any(|arm| arm.profile.server.vision) {
            let longest = survey.probes.iter().filter(|prompt| prompt.has_picture()).map(|prompt| prompt.tokens).max();
            let obstacle = blindness(run, survey).or(survey.picture_fault.clone());
            if let Some(reason) = obstacle.or_else(|| beyond(longest? + PROBE_REPLY_TOKENS)) {
                skip(PICTURE_PROBES.into(), reason);
            }
        }
        for (arm, primed) in survey.arms.iter().enumerate().filter(|_| plan.quality.is_some()) {
            if let Some(reason) = primed.as_ref().and_then(|primed| no_perplexity(&primed.profile)) {
                skip(format!("perplexity of {}", run.arm_name(arm)), reason.into());
            }
        }
        if plan.control == Some(Control::Layout) {
            let mut lengths = cells
                .iter()
                .filter_map(|cell| if let CellKind::Prompt { tokens } = cell.kind { Some(tokens) } else { None });
            let cut_alike = |tokens| {
                let layouts = arms.clone().map(|arm| Some(&arm.paths.get(&tokens)?.chunks));
                matches!(analyse::summary::distinct(layouts)[..], [Some(_)])
            };
            if lengths.all(cut_alike) {
                refuse!(
                    "--control layout: every arm cuts the targets into the same chunks, so a change of layout cannot act \
                     there: choose other --cells, or name a cell as the control"
                );
            }
            match layout_control(survey, &cells) {
                Some((cell, chunks)) => {
                    run.progress.say(&format!("The control is {}, which every arm reads as {chunks:?}.", cell.name));
                    decisions.push(Event::ControlChosen { cell, chunks });
                }
                None => skip(
                    "control".into(),
                    "no length within the context has the same several chunks in every arm".into(),
                ),
            }
        }
        let settings: Vec<_> = arms.map(|arm| (&arm.profile.server.settings, &arm.profile.server.model)).collect();
        let same_program = plan.arms.iter().all(|arm| arm.build == plan.arms[0].build);
        if let [first, _, ..] = settings[..]
            && same_program
            && !first.0.is_empty()
            && settings.iter().all(|arm| *arm == first)
        {
            run.progress.warn("warning: the arms report the same settings, so their switch may not have engaged");
        }
        let steps = survey.steps.iter().take(MOST_STEPS);
        decisions
            .extend(steps.map(|&below| Event::StepChosen { below: step_cell(below), above: step_cell(below + 1) }));
        decisions.extend((0..).zip(&run.setup.tasks).map(|(item, task)| {
            let (id, category, expected) = (task.id.clone(), task.category.clone(), task.expected.clone());
            Event::Question(Question { item, id, category, prompt: task.question(), expected })
        }));
        Ok((Self::new(run, survey, decisions.iter()), decisions))
    }

    /// Keeps to the decisions of the first sitting.
    pub fn recall(run: &Run, survey: &Survey, records: &Records) -> Self {
        let mut agenda = Self::new(run, survey, records.events());
        // The baseline's answers were deleted when the run first finished.
        if records.extensions() > 0 {
            agenda.probes.clear();
        }
        agenda
    }

    fn new<'a>(run: &Run, survey: &Survey, decisions: impl Iterator<Item = &'a Event>) -> Self {
        let plan = &run.setup.plan;
        let (mut cells, mut skipped) = (plan.cells.clone(), BTreeSet::new());
        for decision in decisions {
            match decision {
                Event::Skipped { cell, .. } => _ = skipped.insert(cell.as_str()),
                Event::ControlChosen { cell, .. } => cells.push(cell.clone()),
                Event::StepChosen { below, above } => {
                    for side in [below, above] {
                        cells.extend(cells.iter().all(|cell| cell.name != side.name).then(|| side.clone()));
                    }
                }
                _ => {}
            }
        }
        cells.retain(|cell| !skipped.contains(cell.name.as_str()));
        for cell in &mut cells {
            if let CellKind::Prompt { tokens } = cell.kind {
                cell.max_tokens = cell.max_tokens.min(context_of(survey).saturating_sub(tokens)).max(1);
            }
        }
        let needles = plan.parity.iter().flat_map(|parity| &parity.needles);
        let needles = needles.filter(|needles| !skipped.contains(needle_name(needles.tokens).as_str()));

        let paths_differ = |tokens: u32| {
            let paths: Vec<_> = survey.loaded().filter_map(|arm| arm.paths.get(&tokens)).collect();
            paths.iter().any(|path| *path != paths[0])
        };
        let probes = survey.probes.iter().filter(|prompt| {
            let fits = prompt.tokens < context_of(survey) && !skipped.contains("parity");
            let is_skipped = prompt.has_picture() && skipped.contains(PICTURE_PROBES);
            fits && !is_skipped && (prompt.cell.is_none() || plan.job == Job::Parity || paths_differ(prompt.tokens))
        });
        let any = |test: fn(&drive::Profile) -> bool| survey.loaded().any(|arm| test(&arm.profile));
        let mixed = any(|arm| arm.native) && any(|arm| arm.server.software.as_deref() == Some("llama.cpp"));
        let mut arms = survey.arms.clone();
        arms.iter_mut().flatten().for_each(|arm| arm.profile.rate_after_first = mixed);
        let mut prompts = survey.prompts.clone();
        prompts.shared_text = any(|arm| !arm.ruler.is_free());
        let text = drive::Work::new(run.setup.quality_text.len() as u32 / 4, 0);
        Self {
            quality_work: run.setup.tasks.iter().map(drive::work_of_task).chain([text]).collect(),
            arms,
            prompts,
            cells,
            probes: probes.cloned().collect(),
            whole_vocabulary: !any(|arm| !arm.native),
            needles: needles.flat_map(|n| n.depths_pct.iter().map(|&depth| (n.tokens, depth))).collect(),
        }
    }

    /// Each run of each cell, in a boot's order. A search for steps compares cells with each other, so there they
    /// take turns, in an order that is mirrored each time.
    pub fn turns(&self, plan: &Plan, round: u32) -> Vec<(&Cell, u32)> {
        let runs = self.cells.iter().flat_map(|cell| (0..plan.runs_of(cell)).map(move |repeat| (cell, repeat)));
        let mut turns: Vec<_> = runs.collect();
        if plan.range.is_some() {
            turns.sort_by_key(|(_, repeat)| *repeat);
            turns.chunk_by_mut(|a, b| a.1 == b.1).filter(|run| (round + run[0].1) % 2 == 1).for_each(<[_]>::reverse);
        }
        turns
    }

    /// The values of `all_on_card` with which an arm is probed. The baseline takes each that another arm does.
    pub fn all_on_card(&self, arm: usize) -> BTreeSet<bool> {
        let profiles: Vec<_> = self.arms.iter().map(|arm| Some(&arm.as_ref()?.profile)).collect();
        let ways = drive::all_on_card(&profiles);
        let others = (1..ways.len()).filter(|&other| arm == 0 && profiles[other].is_some());
        let others: BTreeSet<bool> = others.map(|other| ways[other]).collect();
        if others.is_empty() { [ways[arm]].into() } else { others }
    }

    /// The boots that have not ended, supposing that each will complete.
    ///
    /// Needles, tasks and profiles run once for each arm. So do probes, and once more for the baseline, whose first answers are the reference. A boot
    /// that does not complete passes that duty on to its arm's next one.
    pub fn remaining(&self, records: &Records, private: &Private) -> Vec<Pending> {
        let (plan, boots) = (&records.experiment.plan, records.boots());
        let screening = records.screening_boots();
        let completed =
            || boots.iter().filter(|boot| boot.number >= screening && boot.outcome() == Some(Outcome::Completed));
        let arms_with = |test: fn(&Event) -> bool| -> BTreeSet<usize> {
            completed().filter(|boot| boot.events().any(test)).map(|boot| boot.arm).collect()
        };
        let mut probed = arms_with(|event| matches!(event, Event::Probe(_)));
        let mut needled = arms_with(|event| matches!(event, Event::Needle(_)));
        let mut scored = arms_with(|event| matches!(event, Event::Answer(_)));
        let mut profiled = arms_with(|event| matches!(event, Event::Profile { .. }));
        let mut reference = completed().find(|boot| boot.arm == 0).map(|boot| boot.number);

        let mut pending = Vec::new();
        for (number, slot) in plan.schedule.iter().enumerate() {
            let attempt: Option<&Boot> = boots.iter().find(|boot| boot.number == number);
            let (Some(primed), None) = (&self.arms[slot.arm], attempt.and_then(Boot::outcome)) else { continue };
            let stored = |boot| {
                let ways = self.all_on_card(slot.arm).into_iter();
                ways.map(move |all_on_card| Reference { folder: private.path().into(), boot, all_on_card })
            };
            let counts = number >= screening;
            let answers = match reference {
                _ if self.probes.is_empty() || !counts => Vec::new(),
                Some(boot) if probed.insert(slot.arm) => stored(boot).map(Answers::Compare).collect(),
                None if slot.arm == 0 => stored(*reference.insert(number)).map(Answers::Store).collect(),
                _ => Vec::new(),
            };
            // A lone arm has no other to share prompts with, and its server may remember the interrupted ones.
            let earlier = attempt.filter(|_| plan.arms.len() == 1).map_or(0, |boot| boot.voided as u32 + 1);
            let control = records.control().and_then(|cell| primed.layouts.get(&cell.parse::<Length>().ok()?.0));
            let chunk = primed.paths.values().map(|path| &path.chunks).chain(control).flatten().copied().max();
            let profiles = counts && plan.profile && primed.profile.takes_profile && profiled.insert(slot.arm);
            let mut boot = Pending {
                number,
                shown: plan.shown_number(number),
                of: plan.boot_count(),
                profiled: self.cells.iter().filter(|_| profiles).filter_map(drive::profiled).collect(),
                arm: slot.arm,
                round: slot.round + 1000 * earlier,
                warm_ups: drive::warm_ups(&self.cells, chunk),
                answers,
                needles: counts && needled.insert(slot.arm),
                quality: counts && plan.quality.is_some() && scored.insert(slot.arm),
                seconds: None,
            };
            boot.seconds = primed.pace.of_boot(self.work(&boot, plan));
            pending.push(boot);
        }
        pending
    }

    fn work<'a>(&'a self, boot: &'a Pending, plan: &'a Plan) -> impl Iterator<Item = drive::Work> {
        let measured = self.turns(plan, boot.round).into_iter().map(|(cell, _)| cell);
        let cells = boot.warm_ups.iter().chain(measured).chain(&boot.profiled).flat_map(drive::work_of);
        let probes = boot.answers.iter().flat_map(|_| &self.probes).map(|probe| probe.work(self.whole_vocabulary));
        let needles = self.needles.iter().filter(|_| boot.needles);
        let quality = self.quality_work.iter().copied().filter(|_| boot.quality);
        cells
            .chain(probes)
            .chain(quality)
            .chain(needles.map(|&(tokens, _)| drive::Work::new(tokens, PROBE_REPLY_TOKENS)))
    }
}

/// Why a server cannot score a text.
pub fn no_perplexity(profile: &drive::Profile) -> Option<&'static str> {
    match profile.server.context {
        _ if !profile.native => Some("it needs POST /logprobs, which this server does not have"),
        Some(..WINDOW_TOKENS) => Some("it needs a context of 512 tokens"),
        _ => None,
    }
}

/// Why the arms cannot all be shown a picture.
fn blindness(run: &Run, survey: &Survey) -> Option<String> {
    let arm = survey.arms.iter().position(|arm| arm.as_ref().is_some_and(|arm| !arm.profile.server.vision))?;
    Some(format!(
        "the server of {} does not say that it reads images, which takes a vision encoder (--mmproj)",
        run.arm_name(arm)
    ))
}

fn needle_name(tokens: u32) -> String {
    format!("needle {}", Length(tokens))
}

/// What every arm can hold.
fn context_of(survey: &Survey) -> u32 {
    survey.loaded().filter_map(|arm| arm.profile.server.context).min().unwrap_or(u32::MAX)
}

fn layout_control(survey: &Survey, cells: &[Cell]) -> Option<(Cell, Vec<u32>)> {
    let target =
        |cell: &Cell| if let CellKind::Prompt { tokens } = cell.kind { Some((tokens, cell.max_tokens)) } else { None };
    let (targets, replies): (Vec<u32>, Vec<u32>) = cells.iter().filter_map(target).unzip();
    let layouts: Vec<_> = survey.loaded().map(|arm| &arm.layouts).collect();
    let (tokens, chunks) = drive::choose_control(&layouts, &targets)?;
    Some((prompt_cell(tokens, *replies.first()?), chunks))
}
