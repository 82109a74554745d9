//! Translates what `transformers` saves, config.json and tensors, to GGUF's keys, names and layouts.

mod config;
pub mod names;
mod tensors;
mod vision;

use anyhow::Result;

pub use config::{ConfigJson, Described, translate_config};
pub use tensors::{TensorDialect, describe_ngram_table, translate_tensors};
pub use vision::{describe_encoder, translate_encoder};

/// How `transformers` saves one architecture.
pub struct Dialect {
    /// The value of `model_type` in config.json, without a final `_text`.
    pub model_type: &'static str,
    /// Translates the keys of config.json, beyond the dimensions of attention that all architectures have.
    pub config_json: fn(&mut ConfigJson) -> Result<()>,
    pub tensors: TensorDialect,
}
