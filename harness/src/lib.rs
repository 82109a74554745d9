//! The code of `strata-bench`. Internal to Strata: the stable interfaces are the command and its result folders.
//!
//! A run is a pipeline whose stages only look forward: plan, launch, drive, record, analyse, report.
#![doc(hidden)]

pub mod analyse;
pub mod cli;
mod drive;
mod files;
mod launch;
mod plan;
pub mod record;
pub mod report;
mod run;
pub mod scrub;
mod seal;
