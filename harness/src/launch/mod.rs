//! Starts and stops programs, and watches the machine while they run.

mod build;
mod gpu;
mod group;
mod hashes;
mod machine;
mod model_files;
mod port;
mod process;
mod sampler;

pub use build::{describe_build, fetch_model, output};
pub use gpu::Cards;
pub use group::{Members, guard};
pub use hashes::{Hashes, fingerprint, note_file};
pub use machine::describe_machine;
pub use model_files::model_files;
pub use port::Port;
pub use process::{Lines, Process};
pub use sampler::Sampler;

/// The first argument with which this program is the engine.
pub const ENGINE_ROLE: &str = "__engine";

/// The first argument with which this program is the [`guard`] of a server.
pub const GUARD_ROLE: &str = "__guard";
