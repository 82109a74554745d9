//! The architectures: opens a model's files, and arranges its weights as a network, which names no device. Internal.

mod architectures;
mod blocks;
mod blueprint;
mod builder;
pub mod config;
pub mod convert;
mod draft;
mod facts;
mod keys;
mod ngram_table;
mod open;
mod transformers;
mod vision;
mod vision_config;

pub use architectures::{Architecture, config_of, read_config};
pub use blueprint::Blueprint;
pub use config::Config;
pub use draft::DraftWeights;
pub use facts::Facts;
pub use ngram_table::{History, NgramTable};
pub use open::{check_config_json, open_encoder, open_path};
pub use vision::{Vision, takes_images};
pub use vision_config::VisionConfig;
