//! The raw records as the analysis sees them: the boots that ended, with one clock and one standard.

use super::stopping;
use super::verdict::Standard;
use crate::record::{Boot, Cell, CellKind, Clock, Event, Metric, Model, Outcome, Plan, Records, Request, Server};

pub const METRICS: [Metric; 3] = [Metric::PromptTps, Metric::DecodeTps, Metric::TtftS];

pub struct Run<'a> {
    pub records: &'a Records,
    pub plan: &'a Plan,
    /// In order of time. An interrupted boot is not among them, since `resume` redoes it.
    pub boots: Vec<Boot<'a>>,
    /// Attempts without an end. They are shown apart, and enter no median and no comparison.
    pub interrupted: Vec<Boot<'a>>,
    /// Those that were not skipped.
    pub cells: Vec<&'a Cell>,
    pub control: Option<&'a str>,
    pub clock: Clock,
    pub standard: Standard,
}

impl<'a> Run<'a> {
    pub fn new(records: &'a Records) -> Self {
        let plan = &records.experiment.plan;
        let mut boots = records.boots();
        boots.retain(|boot| boot.outcome().is_some());
        let reached = boots.last().map_or(0, |boot| boot.number + 1);
        let standard = Standard { alpha: stopping::threshold(&plan.looks, reached), margin: plan.margin_pct / 100.0 };
        let (cells, control, clock) = (Vec::new(), records.control(), records.clock());
        let mut run =
            Self { records, plan, boots, interrupted: records.interrupted(), cells, control, clock, standard };
        let skipped = run.skipped();
        run.cells =
            records.cells().into_iter().filter(|cell| !skipped.iter().any(|(name, _)| *name == cell.name)).collect();
        run
    }

    pub fn arms(&self) -> std::ops::Range<usize> {
        0..self.plan.arms.len()
    }

    pub fn name(&self, arm: usize) -> &'a str {
        &self.plan.arms[arm].name
    }

    pub fn boots_of(&self, arm: usize) -> impl Iterator<Item = &Boot<'a>> {
        self.boots.iter().filter(move |boot| boot.arm == arm)
    }

    /// Whether a later attempt has taken this one's place.
    pub fn is_redone(&self, attempt: &Boot) -> bool {
        let mut attempts = self.boots.iter().chain(&self.interrupted);
        attempts.any(|other| other.number == attempt.number && other.voided > attempt.voided)
    }

    /// The boots whose server came up, each with its position for the fit.
    pub fn loaded(&self) -> impl Iterator<Item = (usize, &Boot<'a>)> {
        self.boots.iter().filter(|boot| boot.outcome() != Some(Outcome::FailedToLoad)).enumerate()
    }

    pub fn loaded_count(&self, arm: usize) -> usize {
        self.loaded().filter(|(_, boot)| boot.arm == arm).count()
    }

    pub fn server(&self, arm: usize) -> Option<&'a Server> {
        self.boots.iter().chain(&self.interrupted).filter(|boot| boot.arm == arm).find_map(Boot::server)
    }

    /// The fullest account of an arm's model: servers that load the same file describe it in more or less detail.
    pub fn model(&self, arm: usize) -> Option<&'a Model> {
        let own = &self.server(arm)?.model;
        let is_fuller = |other: &&Model| {
            own.quant.is_none()
                && other.quant.is_some()
                && own.fingerprint.is_some()
                && other.fingerprint == own.fingerprint
        };
        Some(self.arms().filter_map(|other| Some(&self.server(other)?.model)).find(is_fuller).unwrap_or(own))
    }

    /// Whether the arms' servers call themselves by different names.
    pub fn mixes_software(&self) -> bool {
        super::summary::distinct(self.arms().filter_map(|arm| Some(&self.server(arm)?.software))).len() > 1
    }

    pub fn is_synthetic(&self) -> bool {
        self.boots.iter().chain(&self.interrupted).filter_map(Boot::server).any(|server| server.model.synthetic)
    }

    /// The requests of a cell that are in its speeds, over all boots of an arm.
    pub fn counted(&self, arm: usize, cell: &'a Cell) -> impl Iterator<Item = &'a Request> {
        self.boots_of(arm).flat_map(move |boot| counted(boot, cell))
    }

    pub fn values(&self, arm: usize, cell: &'a Cell, metric: Metric) -> impl Iterator<Item = f64> {
        self.counted(arm, cell).filter_map(move |request| request.value(metric, self.clock))
    }

    /// Cells and probes that no boot ran, with the reasons.
    pub fn skipped(&self) -> Vec<(&'a str, &'a str)> {
        super::summary::distinct(self.records.events().filter_map(|event| match event {
            Event::Skipped { cell, reason } => Some((cell.as_str(), reason.as_str())),
            _ => None,
        }))
    }

    pub fn dropped(&self, arm: usize) -> Option<&'a str> {
        self.records.events().find_map(|event| match event {
            Event::ArmDropped { arm: dropped, reason } if *dropped == arm => Some(reason.as_str()),
            _ => None,
        })
    }

    /// The number of planned boots after which `--until-decided` stopped the run.
    pub fn stopped_after(&self) -> Option<usize> {
        self.records.events().find_map(|event| match event {
            Event::Looked { boots, decided: true } => Some(*boots),
            _ => None,
        })
    }

    /// Numbers of the planned boots that have no end in the records, and no reason not to.
    pub fn missing_boots(&self) -> Vec<usize> {
        let dropped: Vec<bool> = self.arms().map(|arm| self.dropped(arm).is_some()).collect();
        let due = self.plan.schedule.iter().enumerate().take(self.stopped_after().unwrap_or(usize::MAX));
        let ended = |number: usize| self.boots.binary_search_by_key(&number, |boot| boot.number).is_ok();
        due.filter(|(number, slot)| !dropped[slot.arm] && !ended(*number)).map(|(number, _)| number).collect()
    }

    /// Up to the last boot's end, so that losing the closing line of the records changes no figure.
    pub fn elapsed_s(&self) -> f64 {
        self.boots.iter().filter_map(|boot| boot.entries.last()).map(|entry| entry.at_s).fold(0.0, f64::max)
    }
}

/// An agent session's opening turn reads a cold system prompt, unlike the turns that the cell is about.
pub fn counted<'a>(boot: &Boot<'a>, cell: &'a Cell) -> impl Iterator<Item = &'a Request> {
    let first_item = u32::from(matches!(cell.kind, CellKind::Agent { .. }));
    boot.requests().filter(move |request| request.cell == cell.name && request.counts() && request.item >= first_item)
}

pub fn metric_name(metric: Metric) -> &'static str {
    match metric {
        Metric::PromptTps => "prompt_tps",
        Metric::DecodeTps => "decode_tps",
        Metric::TtftS => "ttft_s",
    }
}
