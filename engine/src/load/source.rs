//! Finds out whether a `--model` argument names a path or a hub id, and opens it.

use std::path::Path;

use anyhow::{Result, bail, ensure};

use crate::hub::{Hub, HubId};
use crate::models::open_path;
use crate::weights::Weights;

/// Opens a GGUF file or any of its shards, a folder, or a hub id. This blocks while it downloads, so it must not be
/// called from an async task.
pub fn open_weights(model: &str) -> Result<Weights> {
    open_with(model, Hub::open)
}

/// As [`open_weights`], but a hub repository of safetensors keeps the precision that it was published in.
pub fn open_original_weights(model: &str) -> Result<Weights> {
    open_with(model, Hub::open_original)
}

fn open_with(model: &str, from_hub: fn(&Hub, &HubId) -> Result<Weights>) -> Result<Weights> {
    ensure!(!model.is_empty(), "the model's name is empty; give a GGUF file, a model folder or a Hugging Face id");
    let path = Path::new(model);
    match (path.metadata(), HubId::parse(model)) {
        (Ok(_), _) => open_path(path),
        (Err(_), Some(id)) => from_hub(&Hub::from_environment()?, &id),
        (Err(error), None) => {
            bail!("{model}: {error}; give a GGUF file, a model folder or a Hugging Face id (org/repo)")
        }
    }
}
