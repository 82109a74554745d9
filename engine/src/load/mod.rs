//! Opens what `--model` names, chooses a device, plans its memory, and loads the model on it. Internal.

mod budget;
mod companions;
mod device;
mod drafting;
pub mod forced;
mod intervals;
mod mixes;
mod mmproj;
mod model;
mod plan;
mod quirks;
mod ram;
mod report;
mod sight;
mod sizes;
mod source;
mod split;

pub use companions::Companions;
pub use device::{open_device, open_device_noting};
pub use drafting::{own_draft, with_draft_found};
pub use intervals::{LEAST_INTERVAL, interval_after, interval_count, interval_slack};
pub use mixes::{MixFit, mixes_on};
pub use mmproj::{own_encoder, with_encoder_found};
pub use model::{Model, NotFinite, tokens_of};
pub use plan::GRAIN_TOKENS;
pub use ram::check_copies_fit;
pub use sight::{Encoded, NotEncoded};
pub use source::{open_original_weights, open_weights};
pub use strata_kernels::gpu::cuda_bus_address;
