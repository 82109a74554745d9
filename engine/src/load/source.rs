//! Finds out whether a `--model` argument names a path or a hub id, and opens it.

use std::path::Path;

use anyhow::{Result, bail, ensure};

use crate::hub::{Hub, HubId};
use crate::models::open_path;
use crate::weights::Weights;

/// Opens a GGUF file or any of its shards, a folder, a hub id, or the end of a cached one. This blocks while it downloads,
/// so it must not be called from an async task.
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
            // A misspelt path is no name in the cache, and needs no cache folder to say so.
            let hub = Hub::from_environment().ok().filter(|_| !model.contains(['/', '\\']));
            let cached = hub.as_ref().map(|hub| hub.entries_named(model)).transpose()?.unwrap_or_default();
            match hub.zip(cached.iter().find(|entry| entry.kind == "model").and_then(|entry| HubId::parse(&entry.id))) {
                Some((hub, id)) => from_hub(&hub, &id),
                None => bail!("{model}: {error}; give a GGUF file, a model folder or a Hugging Face id (org/repo)"),
            }
        }
    }
}
