//! Turns a command line into an experiment, and refuses what cannot work before anything is started.

mod arms;
mod cells;
mod experiment;
mod jobs;
mod launcher;
mod options;
mod order;
mod probes;
mod replay;
mod setup;
mod tasks;
#[cfg(test)]
mod tests;
mod users_files;

pub use arms::spelled;
pub use cells::{agent_turn_tokens, beyond, context_needed, picture_prompt_tokens, prompt_cell, step_cell};
pub use jobs::{abba, kernel, parity, suite, sweep, tune, two_commits};
pub use launcher::{Kind, Launcher, flag_value};
pub use options::{
    AbbaOptions, BisectOptions, KernelOptions, MODEL_VARIABLE, Naming, Options, SweepOptions, TuneOptions, percentage,
};
pub use order::{extension, rounds};
pub use probes::{PROBE_REPLY_TOKENS, WINDOW_TOKENS};
pub use replay::{Replay, reply_limit};
pub use setup::{NotedFile, Setup, WantedModel};
pub use tasks::Task;

/// The user asked for something impossible: exit code 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

/// Returns a [`Usage`] error.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::plan::Usage(format!($($message)*)).into())
    };
}
pub(crate) use refuse;
