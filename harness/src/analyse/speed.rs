//! Every arm against the baseline, cell by cell and metric by metric.

use std::collections::BTreeMap;

use super::fit::{Estimate, Fit, Observation};
use super::run::{Run, counted};
use super::summary::{distinct, mean, median};
use super::verdict::{Evidence, Judgement, judge_family};
use crate::record::{Cell, CellKind, Control, Event, Exclusion, Metric};

/// Replies shorter than this share of the other arm's did different work, so their decode rates do not compare.
const EARLY_END: f64 = 0.5;

#[derive(Clone, Debug)]
pub struct Row<'a> {
    pub arm: usize,
    pub cell: &'a Cell,
    pub metric: Metric,
    pub is_control: bool,
    pub raw: Judgement,
    /// After the declared control. The control's own row has none, nor has a cell that a change of layout cannot reach.
    pub corrected: Option<Judgement>,
    /// The ratio within each round in which both arms have a value.
    pub rounds: Vec<f64>,
    /// The change from one boot to the next, over all arms.
    pub drift: Option<Estimate>,
    /// Boots with a value: the arm's, then the baseline's.
    pub boots: (usize, usize),
}

impl Row<'_> {
    /// The judgement that decisions use: the corrected one wherever a control was declared.
    pub fn deciding(&self) -> &Judgement {
        self.corrected.as_ref().unwrap_or(&self.raw)
    }
}

/// One value for each boot that has any: the mean of the logs of its requests.
///
/// Questions and turns differ in speed, so only those that every such boot answered are used; otherwise one failed
/// request would shift its boot.
pub fn observations<'a>(run: &Run<'a>, cell: &'a Cell, metric: Metric) -> Vec<Observation> {
    let mut boots = Vec::new();
    for (position, boot) in run.loaded() {
        let mut items: BTreeMap<u32, Vec<f64>> = BTreeMap::new();
        let mut values = run.values_in(boot, cell, metric);
        // Clients wait in a queue, and a mean of logs would let the first one's short wait hide the others' long ones.
        if cell.kind.is_load() && metric == Metric::TtftS {
            values = mean(values.iter().map(|(_, wait)| *wait)).map(|wait| (0, wait)).into_iter().collect();
        }
        for (item, value) in values {
            items.entry(item).or_default().push(value.ln());
        }
        if !items.is_empty() {
            boots.push((Observation { arm: boot.arm, position, round: boot.round, log: 0.0 }, items));
        }
    }
    let is_shared = |item: &u32| boots.iter().all(|(_, items)| items.contains_key(item));
    let any_shared = boots.first().is_some_and(|(_, items)| items.keys().any(is_shared));
    let observe = |(boot, items): &(Observation, BTreeMap<u32, Vec<f64>>)| {
        let used = items.iter().filter(|(item, _)| !any_shared || is_shared(item));
        Some(Observation { log: mean(used.filter_map(|(_, logs)| mean(logs.iter().copied())))?, ..*boot })
    };
    boots.iter().filter_map(observe).collect()
}

/// The rows of one metric, which are one family, by arm and then by cell.
pub fn compare<'a>(run: &Run<'a>, metric: Metric, baseline: usize) -> Vec<Row<'a>> {
    let control = run.cells.iter().find(|cell| Some(cell.name.as_str()) == run.control);
    // A control has one client, whose decode speed stands for a total.
    let control_metric = if metric == Metric::TotalTps { Metric::DecodeTps } else { metric };
    let control = control.map(|&cell| (cell, observations(run, cell, control_metric)));
    let layout_fault = control.as_ref().and_then(|(cell, _)| layout_fault(run, cell));
    let cells = run.cells.iter().filter(|cell| metric.judges(cell.kind));
    let measured: Vec<_> = cells.map(|&cell| (cell, observations(run, cell, metric))).collect();

    let (mut places, mut raw, mut corrected) = (Vec::new(), Vec::new(), Vec::new());
    for arm in run.arms().filter(|&arm| arm != baseline) {
        for (cell, boots) in &measured {
            // Older releases recorded no gaps.
            let may_lack = metric == Metric::GapP99S || (metric == Metric::DecodeTps && cell.max_tokens <= 1);
            if boots.is_empty() && may_lack {
                continue;
            }
            let pair = Pair { run, metric, arms: [arm, baseline] };
            let fit = run.fit(boots);
            let fault = pair.fault(cell, &fit);
            let is_control = Some(cell.name.as_str()) == run.control;
            let control = control.as_ref().filter(|_| !is_control && pair.change_can_reach(cell));
            if let Some((control_cell, control_boots)) = control {
                let control_fault = layout_fault.clone().or_else(|| pair.fault(control_cell, &run.fit(control_boots)));
                let fault = fault.clone().or(control_fault.map(|fault| format!("in the control, {fault}")));
                corrected.push(pair.evidence(&run.fit(&less(boots, control_boots)), fault));
            }
            raw.push(pair.evidence(&fit, fault));
            places.push((arm, *cell, is_control, control.is_some(), fit, pair.rounds(boots)));
        }
    }

    let judge = |family: &[Evidence]| judge_family(family, !metric.is_time(), run.standard);
    let mut corrected = judge(&corrected).into_iter();
    let rows = places.into_iter().zip(judge(&raw)).map(|((arm, cell, is_control, is_corrected, fit, rounds), raw)| {
        let failed = run.failed(arm).any(|request| request.cell == cell.name);
        let fault = run.breakdown(arm).or(failed.then(|| format!("{} failed requests of this cell", run.name(arm))));
        let corrected = if is_corrected { corrected.next() } else { None };
        let (raw, corrected) = (raw.barred_by(fault.as_deref()), corrected.map(|row| row.barred_by(fault.as_deref())));
        let boots = (fit.boots(arm), fit.boots(baseline));
        Row { arm, cell, metric, is_control, raw, corrected, rounds, drift: fit.drift(), boots }
    });
    rows.collect()
}

/// The target's log less the control's, within each boot that has both.
fn less(target: &[Observation], control: &[Observation]) -> Vec<Observation> {
    let subtract = |boot: &Observation| {
        let control = control.iter().find(|control| control.position == boot.position)?;
        Some(Observation { log: boot.log - control.log, ..*boot })
    };
    target.iter().filter_map(subtract).collect()
}

/// A layout control holds only while every boot cuts it into the same chunks.
fn layout_fault<'a>(run: &Run<'a>, cell: &'a Cell) -> Option<String> {
    if run.plan.control != Some(Control::Layout) {
        return None;
    }
    let mut layouts = Vec::new();
    for (_, boot) in run.loaded() {
        let mut requests = counted(boot, cell).peekable();
        let Some(&first) = requests.peek() else { continue };
        let planned = boot.events().filter_map(|event| match event {
            Event::Layout { tokens, chunks, .. } if Some(*tokens) == first.target_tokens => Some(chunks),
            _ => None,
        });
        let taken: Vec<_> = requests.filter_map(|request| request.layout.as_ref()).collect();
        let known = if taken.is_empty() { planned.collect() } else { taken };
        if known.is_empty() {
            return Some(format!("boot {} did not say which chunks it used", boot.shown));
        }
        layouts.extend(known);
    }
    (distinct(layouts).len() > 1).then(|| "the chunks were not the same in every boot".to_owned())
}

struct Pair<'r, 'a> {
    run: &'r Run<'a>,
    metric: Metric,
    /// The arm, then the baseline.
    arms: [usize; 2],
}

impl<'a> Pair<'_, 'a> {
    fn evidence(&self, fit: &Fit, fault: Option<String>) -> Evidence {
        match (fit.contrast(self.arms[0], self.arms[1]), fault) {
            (Some(estimate), None) => Evidence::Measured(estimate),
            (estimate, fault) => {
                let reason = fault.unwrap_or_else(|| "no boot of an arm has both this cell and the control".to_owned());
                Evidence::Invalid { estimate, reason }
            }
        }
    }

    /// With a layout control, whether the arms ever cut one length of this cell into different chunks.
    fn change_can_reach(&self, cell: &'a Cell) -> bool {
        if self.run.plan.control != Some(Control::Layout) {
            return true;
        }
        let [ours, theirs] = self.arms.map(|arm| {
            let planned = self.run.records.events().filter_map(|event| match event {
                Event::Layout { arm: of, tokens, chunks }
                    if *of == arm && cell.kind == (CellKind::Prompt { tokens: *tokens }) =>
                {
                    Some(chunks)
                }
                _ => None,
            });
            distinct(self.run.counted(arm, cell).filter_map(|request| request.layout.as_ref()).chain(planned))
        });
        let length = |chunks: &[u32]| chunks.iter().copied().map(u64::from).sum::<u64>();
        ours.iter().any(|ours| theirs.iter().any(|theirs| ours != theirs && length(ours) == length(theirs)))
    }

    /// Why the two arms' values in this cell cannot be compared.
    fn fault(&self, cell: &'a Cell, fit: &Fit) -> Option<String> {
        match self.arms.into_iter().find(|&arm| fit.boots(arm) == 0) {
            Some(arm) => Some(format!("{} {}", self.run.name(arm), self.why_no_value(arm, cell))),
            // A client waits for the replies to the others, so there every figure depends on their lengths.
            None if matches!(self.metric, Metric::DecodeTps | Metric::GapP99S) || cell.kind.is_load() => {
                self.early_end(cell)
            }
            None => None,
        }
    }

    fn why_no_value(&self, arm: usize, cell: &'a Cell) -> &'static str {
        let requests =
            || self.run.boots_of(arm).flat_map(|boot| boot.requests()).filter(|request| request.cell == cell.name);
        let any_excluded = |exclusion| requests().any(|request| request.excluded == Some(exclusion));
        if self.run.gives_nan(arm) {
            "gave odds that are not finite"
        } else if self.run.counted(arm, cell).next().is_some() {
            "has no such rate: its replies came in one piece or without token counts"
        } else if any_excluded(Exclusion::WrongLength) {
            "counted another length than the prompt has"
        } else if any_excluded(Exclusion::Cached) {
            "answered from its cache where the prompt should have been cold"
        } else if any_excluded(Exclusion::NotCached) {
            Exclusion::NotCached.cause()
        } else if any_excluded(Exclusion::Unseen) {
            Exclusion::Unseen.cause()
        } else if requests().any(|request| request.error.is_some()) {
            "failed in every request"
        } else {
            "did not run this cell"
        }
    }

    fn early_end(&self, cell: &'a Cell) -> Option<String> {
        // Replayed requests end where they like, so one short reply among them means nothing.
        let is_pooled = matches!(cell.kind, CellKind::Replay { .. });
        let [ours, theirs] = self.arms.map(|arm| {
            let mut written: BTreeMap<u32, Vec<f64>> = BTreeMap::new();
            for request in self.run.counted(arm, cell) {
                let item = if is_pooled { 0 } else { request.item };
                written.entry(item).or_default().extend(request.generated_tokens.map(f64::from));
            }
            written
        });
        ours.into_iter().find_map(|(item, ours)| {
            let (ours, theirs) = (median(ours)?, median(theirs.get(&item)?.iter().copied())?);
            let [arm, baseline] = self.arms.map(|arm| self.run.name(arm));
            let reason = || format!("a reply ended early: {arm} wrote {ours} tokens where {baseline} wrote {theirs}");
            (ours.min(theirs) < EARLY_END * ours.max(theirs)).then(reason)
        })
    }

    fn rounds(&self, boots: &[Observation]) -> Vec<f64> {
        let by_round = |arm: usize| -> BTreeMap<u32, f64> {
            boots.iter().filter(|boot| boot.arm == arm).map(|boot| (boot.round, boot.log)).collect()
        };
        let baseline = by_round(self.arms[1]);
        by_round(self.arms[0]).iter().filter_map(|(round, log)| Some((log - baseline.get(round)?).exp())).collect()
    }
}
