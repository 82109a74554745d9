//! A folder of safetensors as `transformers` saves it, translated to GGUF's names and layouts.

mod config;
mod files;
mod tensors;
mod tokenizer;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value as Json;

use super::{Config, Store, Weights};

/// What a conversion reads beside the safetensors, where a folder has it.
pub const SMALL_FILES: [&str; 7] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    files::INDEX,
];

pub use files::weight_files;

pub fn open(folder: &Path) -> Result<Weights> {
    let described = config::read(folder)?;
    let mut metadata = described.metadata;
    let mut store = Store::default();
    let checkpoint = files::read(folder, &mut store)?;
    let in_folder = || folder.display().to_string();
    checkpoint.describe_ngram_table(described.architecture, &mut metadata).with_context(in_folder)?;
    let config = Config::read(&metadata).with_context(|| folder.join("config.json").display().to_string())?;
    store.tensors = tensors::translate(checkpoint.tensors, &config, described.tied).with_context(in_folder)?;
    if let Some(bands) = described.rope_bands {
        store.tensors.insert("rope_freqs.weight".into(), bands.divisors(&config.attention));
    }
    let vocabulary = store.tensors.get("token_embd.weight").map_or(0, super::Tensor::rows);
    tokenizer::describe(folder, vocabulary, &mut metadata)?;

    let full_path = folder.canonicalize().with_context(in_folder)?;
    let name = full_path.file_name().unwrap_or_default().to_string_lossy();
    metadata.set("general.name", &*name);
    Weights::new(&name, folder, metadata, store)
}

/// Refuses a model that Strata cannot run, from its config.json alone.
pub fn check_config(folder: &Path) -> Result<()> {
    config::read(folder).map(drop)
}

/// Without the byte order mark that editors on Windows add.
fn read_text(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path).with_context(|| path.display().to_string())?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).with_context(|| path.display().to_string())
}

/// Null if there is no such file.
fn read_optional_json(path: &Path) -> Result<Json> {
    if path.exists() { read_json(path) } else { Ok(Json::Null) }
}

/// Configs give a token id, or a list of them.
fn token_ids(json: &Json) -> Vec<u32> {
    let ids = json.as_array().map_or(std::slice::from_ref(json), Vec::as_slice);
    ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}
