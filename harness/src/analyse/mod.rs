//! From raw records to verdicts. Everything here takes values and returns values; docs/statistics.md has the method.

pub mod caution;
pub mod drafts;
pub mod fit;
pub mod health;
pub mod kernel;
pub mod parity;
pub mod run;
pub mod settings;
pub mod speed;
pub mod stopping;
pub mod summary;
pub mod verdict;

#[cfg(test)]
pub(crate) mod made_up;
#[cfg(test)]
mod simulations;
#[cfg(test)]
mod tests;

use crate::record::{Metric, Records};
use run::{METRICS, Run};
use verdict::Verdict;

/// All that follows from one experiment.
pub struct Analysis<'a> {
    pub run: Run<'a>,
    /// By metric, the primary one first; then by arm and by cell.
    pub rows: Vec<speed::Row<'a>>,
    pub kernel: Vec<kernel::KernelRow<'a>>,
    pub parity: parity::ParityResult,
    pub failures: Vec<health::Failure<'a>>,
    pub cautions: Vec<caution::Caution>,
}

impl<'a> Analysis<'a> {
    pub fn of(records: &'a Records) -> Self {
        let run = Run::new(records);
        let mut analysis = Self {
            rows: metrics(run.plan.primary).flat_map(|metric| speed::compare(&run, metric, 0)).collect(),
            kernel: kernel::compare(&run),
            parity: parity::judge(&run),
            failures: health::failures(&run),
            cautions: Vec::new(),
            run,
        };
        analysis.cautions = caution::find(&analysis);
        analysis
    }

    pub fn rows_of(&self, metric: Metric) -> impl Iterator<Item = &speed::Row<'a>> {
        self.rows.iter().filter(move |row| row.metric == metric)
    }

    /// The rows of the metric that [stands for](Run::lead_metric) each cell.
    pub fn lead_rows(&self) -> impl Iterator<Item = &speed::Row<'a>> {
        self.rows.iter().filter(|row| row.metric == self.run.lead_metric(row.cell))
    }

    /// Whether the finding states the row: a lead row, or any decided gain or loss. A time to the first token is left
    /// out where it only repeats the verdict on its prompt's speed.
    pub fn is_stated(&self, row: &speed::Row) -> bool {
        let repeats = |prompt: &speed::Row| {
            (prompt.arm, prompt.cell, prompt.deciding().verdict) == (row.arm, row.cell, row.deciding().verdict)
        };
        let is_repeat = || row.metric == Metric::TtftS && self.rows_of(Metric::PromptTps).any(repeats);
        !row.is_control
            && (row.metric == self.run.lead_metric(row.cell) || (row.deciding().is_change() && !is_repeat()))
    }

    /// The rows of a short table or a plot: the lead rows, decode, and all else that the finding states.
    pub fn main_rows(&self) -> impl Iterator<Item = &speed::Row<'a>> {
        let is_main = |row: &speed::Row| [self.run.lead_metric(row.cell), Metric::DecodeTps].contains(&row.metric);
        self.rows.iter().filter(move |row| is_main(row) || self.is_stated(row))
    }

    /// Whether any row but a control's is slower, after the control where there is one.
    pub fn any_slower(&self) -> bool {
        let targets = self.rows.iter().filter(|row| !row.is_control).map(speed::Row::deciding);
        targets
            .chain(self.kernel.iter().filter_map(|row| row.change.as_ref()))
            .any(|row| row.verdict == Verdict::Slower)
    }

    pub fn any_answer_differs(&self) -> bool {
        self.parity.rows.iter().any(|row| row.verdict == parity::Likeness::Differs)
            || self.kernel.iter().any(|row| row.same_bits == Some(false))
    }
}

/// Every metric, `primary` first.
pub fn metrics(primary: Metric) -> impl Iterator<Item = Metric> {
    std::iter::once(primary).chain(METRICS.into_iter().filter(move |&metric| metric != primary))
}

/// Whether `--until-decided` may stop at the look that the records have reached: no target row of the plan's deciding
/// metrics is undecided at that look's threshold, and at least one could be tested.
pub fn is_decided(records: &Records) -> bool {
    let run = Run::new(records);
    let deciding =
        METRICS.into_iter().filter(|metric| *metric == run.plan.primary || run.plan.also_decide.contains(metric));
    let rows: Vec<_> = deciding.flat_map(|metric| speed::compare(&run, metric, 0)).collect();
    let kernel = kernel::compare(&run);
    let targets = rows.iter().filter(|row| !row.is_control).map(speed::Row::deciding);
    let targets: Vec<_> = targets.chain(kernel.iter().filter_map(|row| row.change.as_ref())).collect();
    targets.iter().all(|row| row.verdict != Verdict::Undecided) && targets.iter().any(|row| row.adjusted_p.is_some())
}
