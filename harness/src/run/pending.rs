//! A boot that has yet to run.

use crate::drive::Answers;
use crate::record::Cell;

pub struct Pending {
    pub number: usize,
    pub arm: usize,
    /// Boots of the same round get the same prompts.
    pub round: u32,
    pub warm_ups: Vec<Cell>,
    /// The probes run once for each entry.
    pub answers: Vec<Answers>,
    pub needles: bool,
    /// A guess at its duration; `None` where nothing shows the pace.
    pub seconds: Option<f64>,
}
