//! The raw records of a result folder, in format 1. Every table, plot and sentence is a function of them.
//!
//! `experiment.json` holds what is known before the first boot, and `requests.jsonl` one [`Entry`] per line, written
//! as it happens. A value that was not measured is `None`. The format only grows: a new field needs a default, and a
//! reader passes over fields and events that it does not know.

mod event;
mod experiment;
mod machine;
mod probe;
mod quality;
mod read;
mod request;
mod write;

pub use event::{Bisected, Entry, Event, Model, Outcome, Sample, Server};
pub use experiment::{
    Arm, Build, Cell, CellKind, Control, Experiment, Finding, Job, Metric, Needles, Order, Parity, Plan, Slo, Slot,
    Tool,
};
pub use machine::{Disk, Gpu, Link, Machine};
pub use probe::{Coverage, Forced, Greedy, KernelTiming, MatmulTiming, Needle, Probe, StageTime};
pub use quality::{Answer, Quality, Question, Window};
pub use read::{Boot, MAX_EXPERIMENT_BYTES, MAX_REQUESTS_BYTES, Records};
pub use request::{Clock, Exclusion, ExpertTraffic, Images, Phase, Request, Timings, says_not_finite};
pub use write::Recorder;

/// The newest format that this release reads, and the one that it writes.
pub const FORMAT: u32 = 1;

pub const EXPERIMENT_FILE: &str = "experiment.json";
pub const REQUESTS_FILE: &str = "requests.jsonl";

/// An arm's name as part of a file name: ASCII letters, digits, `-`, `_` and `.`, with `_` for anything else.
/// A plan is refused if two of its arms share one, in any case.
pub fn file_stem(arm: &str) -> String {
    arm.chars().take(64).map(|c| if c.is_ascii_alphanumeric() || "-_.".contains(c) { c } else { '_' }).collect()
}

/// The name of the file that holds the logs of all boots of an arm.
pub fn log_file(arm: &str) -> String {
    format!("engine-log-{}.txt", file_stem(arm))
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// How the records name a text: the first 16 hex digits of its SHA-256.
pub fn short_hash(text: &str) -> String {
    hex(&<sha2::Sha256 as sha2::Digest>::digest(text)[..8])
}
