//! A folder of safetensors as `transformers` saves it, with its tokenizer and its other JSON files.

mod files;
mod tokenizer;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value as Json;

/// What a conversion reads beside the safetensors, where a folder has it.
pub const SMALL_FILES: [&str; 8] = [
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    files::INDEX,
];

pub(crate) use files::read;
pub use files::{SafetensorsModel, weight_files};
pub use tokenizer::describe as describe_tokenizer;

/// A file's text, without the byte order mark that editors on Windows add.
fn read_text(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path).with_context(|| path.display().to_string())?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

pub fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).with_context(|| path.display().to_string())
}

/// A file's JSON, or null if there is no such file.
pub fn read_optional_json(path: &Path) -> Result<Json> {
    if path.exists() { read_json(path) } else { Ok(Json::Null) }
}

/// The ids in a JSON value, which may be one id or a list of them.
pub fn token_ids(json: &Json) -> Vec<u32> {
    let ids = json.as_array().map_or(std::slice::from_ref(json), Vec::as_slice);
    ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}
