//! Finds the files that an arm's models are made of.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;

use crate::plan::{Kind, Launcher, MODEL_VARIABLE, flag_value};

/// Their values are models, whatever the files are called.
const MODEL_FLAGS: [&str; 7] = ["--model", "-m", "--mtp", "--model-draft", "-md", "--mmproj", "--lora"];

const WEIGHT_ENDINGS: [&str; 2] = [".gguf", ".safetensors"];

/// What a model's folder holds beside the weights.
const FOLDER_ENDINGS: [&str; 3] = ["config.json", "tokenizer.json", ".jinja"];

/// The models, draft files and adapters that the arm's command, variables or `config` name, and those that an engine
/// finds by itself, each with all its shards. Some of the paths may not exist.
pub fn model_files(launcher: &Launcher, config: Option<&Value>) -> BTreeSet<PathBuf> {
    let (words, configured) = (launcher.split_words(), config.map(strings).unwrap_or_default());
    // An engine has `--model`, which overrides the variable.
    let variables = launcher.env.iter().filter(|(name, _)| *name != MODEL_VARIABLE || !launcher.kind.is_engine());
    let values = words.iter().flat_map(|word| [word.as_str(), word.split_once('=').unwrap_or_default().1]);
    let weights = values.chain(variables.map(|(_, value)| value.as_str())).chain(configured);
    let named = MODEL_FLAGS.iter().filter_map(|flag| flag_value(&words, flag));

    let path = |word: &str| launcher.folder.join(expanded(launcher, word));
    let weights = weights.map(path).filter(|path| ends_in(path, &WEIGHT_ENDINGS));
    let fetched = launcher.model_file.iter().chain(&launcher.found_files).cloned();
    weights.chain(named.map(path)).chain(fetched).flat_map(|path| parts(&path)).collect()
}

fn strings(value: &Value) -> Vec<&str> {
    match value {
        Value::Array(items) => items.iter().flat_map(strings).collect(),
        Value::Object(fields) => fields.values().flat_map(strings).collect(),
        _ => value.as_str().into_iter().collect(),
    }
}

/// In a command that a shell runs, with `~` and `$NAME` filled in.
fn expanded(launcher: &Launcher, word: &str) -> String {
    static NAME: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^~|\$\{?(\w+)\}?").expect("a valid pattern"));
    let value = |found: &Captures| {
        let name = found.get(1).map_or("HOME", |name| name.as_str());
        launcher.env.get(name).cloned().or_else(|| std::env::var(name).ok()).unwrap_or_default()
    };
    if launcher.kind == Kind::Shell { NAME.replace_all(word, value).into() } else { word.into() }
}

fn ends_in(path: &Path, endings: &[&str]) -> bool {
    endings.iter().any(|ending| path.to_string_lossy().to_lowercase().ends_with(ending))
}

/// A folder's model files, the shards of which `path` is one, or else `path` itself.
fn parts(path: &Path) -> Vec<PathBuf> {
    static SHARD: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"-\d{5}(-of-\d{5}\.\w+)$").expect("a valid pattern"));
    let entries = |folder: &Path| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let set = |path: &Path| SHARD.replace(&path.to_string_lossy(), "$1").into_owned();
    match path.parent() {
        _ if path.is_dir() => {
            entries(path).filter(|file| ends_in(file, &WEIGHT_ENDINGS) || ends_in(file, &FOLDER_ENDINGS)).collect()
        }
        Some(folder) if SHARD.is_match(&path.to_string_lossy()) => {
            entries(folder).filter(|file| set(file) == set(path)).collect()
        }
        _ => vec![path.into()],
    }
}
