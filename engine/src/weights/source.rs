//! Finds out what a `--model` argument names, and opens it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::gguf::shards::{self, ShardName};
use super::hub::{Hub, HubId};
use super::{Weights, checkpoint};

/// Opens a GGUF file or any of its shards, a folder, or a hub id. This blocks while it downloads, so it must not be
/// called from an async task.
pub fn open(model: &str) -> Result<Weights> {
    open_with(model, Hub::open)
}

/// As [`open`], but a hub repository of safetensors keeps the precision that it was published in.
pub fn open_original(model: &str) -> Result<Weights> {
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

pub(super) fn open_path(path: &Path) -> Result<Weights> {
    if !path.is_dir() {
        return match path.parent() {
            Some(folder) if has_extension(path, "safetensors") => checkpoint::open(&Path::new(".").join(folder)),
            _ => shards::open(path),
        };
    }
    let files = list(path)?;
    if files.iter().any(|file| has_extension(file, "safetensors")) {
        return checkpoint::open(path);
    }
    let name = |file: &PathBuf| file.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let mut models: Vec<_> = files.iter().filter(|file| is_gguf_model(&name(file))).collect();
    models.dedup_by_key(|file| ShardName::parse(&name(file)).stem.to_owned());
    match models[..] {
        [] => bail!("{}: the folder has no .safetensors or .gguf file", path.display()),
        [model] => shards::open(model),
        _ => {
            let names: Vec<_> = models.into_iter().map(name).collect();
            bail!("{}: the folder has several models; name one of {}", path.display(), names.join(", "))
        }
    }
}

/// Leaves out the vision, draft and calibration files that are published beside a model.
pub(super) fn is_gguf_model(file_name: &str) -> bool {
    let name = file_name.to_ascii_lowercase();
    name.ends_with(".gguf") && !name.contains("mmproj") && !name.starts_with("mtp-") && !name.starts_with("imatrix")
}

pub(super) fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found == extension)
}

/// A folder's entries in order, without hidden ones such as the `._*` files that macOS leaves on shared disks.
pub(super) fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let entries = entries.with_context(|| folder.display().to_string())?;
    let visible = entries.iter().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut paths: Vec<_> = visible.map(fs::DirEntry::path).collect();
    paths.sort();
    Ok(paths)
}
