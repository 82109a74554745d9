//! How many of an arm's tokens were drafts. They make decode speed depend on the text, and not only on the engine.

use serde::Serialize;

use super::run::Run;
use crate::record::Cell;

/// Drafts as a share of the tokens written. Two shares that are closer than this differ by a few words of the text.
const LEAST_DIFFERENCE: f64 = 0.02;

/// Counts of tokens over the requests that are in the speeds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Drafts {
    pub written: u64,
    pub offered: u64,
    pub accepted: u64,
}

impl Drafts {
    /// `None` if the server does not say. One that gives timings leaves the counts out when it made no drafts.
    pub fn of<'a>(run: &Run<'a>, arm: usize, cells: &[&'a Cell]) -> Option<Self> {
        let mut sum = Self::default();
        for request in cells.iter().flat_map(|cell| run.counted(arm, cell)) {
            sum.accepted += u64::from(request.drafts_accepted.or(request.timings.map(|_| 0))?);
            sum.offered += u64::from(request.drafts_offered.unwrap_or(0));
            sum.written += u64::from(request.generated_tokens?);
        }
        (sum.written > 0).then_some(sum)
    }

    fn differs_from(self, other: Self) -> bool {
        let gap = |count: fn(Self) -> u64| {
            (count(self) as f64 / self.written.max(1) as f64 - count(other) as f64 / other.written.max(1) as f64).abs()
        };
        (self.offered == 0) != (other.offered == 0)
            || gap(|drafts| drafts.accepted).max(gap(|drafts| drafts.offered)) >= LEAST_DIFFERENCE
    }
}

/// The cells in which the arm drafted otherwise than the baseline, or in which only one is known to have drafted.
pub fn differing<'a>(run: &Run<'a>, arm: usize) -> Vec<&'a Cell> {
    let differs = |&cell: &&'a Cell| {
        let [ours, theirs] = [arm, 0].map(|arm| Drafts::of(run, arm, &[cell]).unwrap_or_default());
        [arm, 0].iter().all(|&arm| run.counted(arm, cell).next().is_some()) && ours.differs_from(theirs)
    };
    run.cells.iter().copied().filter(differs).collect()
}

/// "57 of b's 256 tokens and 0 of a's 256 tokens were drafts", over the cells in which the two differ.
pub fn contrast(run: &Run, arm: usize) -> Option<String> {
    let cells = Some(differing(run, arm)).filter(|cells| !cells.is_empty())?;
    let [ours, theirs] = [arm, 0].map(|arm| match Drafts::of(run, arm, &cells) {
        Some(Drafts { written, accepted, .. }) => format!("{accepted} of {}'s {written} tokens", run.name(arm)),
        None => format!("an unknown number of {}'s tokens", run.name(arm)),
    });
    let names: Vec<&str> = cells.iter().map(|cell| cell.name.as_str()).collect();
    let place = if cells.len() < run.cells.len() { format!(" at {}", names.join(", ")) } else { String::new() };
    Some(format!("{ours} and {theirs}{place} were drafts"))
}
