//! Opens a GGUF file or a folder, and refuses what is not a model that Strata runs.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value as Json;

use super::architectures::{Architecture, config_of, read_config};
use super::transformers::{self, Described, Dialect};
use crate::weights::folder::{has_extension, list};
use crate::weights::gguf::is_model_file;
use crate::weights::gguf::shards::{self, ShardName};
use crate::weights::{ARCHITECTURE_KEY, Store, Tensor, Weights, layer_of, safetensors};

/// Opens a GGUF file or any of its shards, a folder that holds one such model, or a folder of safetensors.
pub fn open_path(path: &Path) -> Result<Weights> {
    if !path.is_dir() {
        return match path.parent() {
            Some(folder) if has_extension(path, "safetensors") => open_safetensors(&Path::new(".").join(folder)),
            _ => open_gguf(path),
        };
    }
    let files = list(path)?;
    if files.iter().any(|file| has_extension(file, "safetensors")) {
        return open_safetensors(path);
    }
    let name = |file: &PathBuf| file.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let mut models: Vec<_> = files.iter().filter(|file| is_model_file(&name(file))).collect();
    models.dedup_by_key(|file| ShardName::parse(&name(file)).stem.to_owned());
    match models[..] {
        [] => bail!("{}: the folder has no .safetensors or .gguf file", path.display()),
        [model] => open_gguf(model),
        _ => {
            let names: Vec<_> = models.into_iter().map(name).collect();
            bail!("{}: the folder has several models; name one of {}", path.display(), names.join(", "))
        }
    }
}

/// Opens an mmproj file, or the vision encoder in a folder of safetensors. `None` if the folder's model has none.
pub fn open_encoder(path: &Path) -> Result<Option<Weights>> {
    if !path.is_dir() {
        return shards::open(path).map(Some);
    }
    let mut store = Store::default();
    store.tensors = transformers::translate_encoder(safetensors::read(path, &mut store)?.visual);
    if store.tensors.is_empty() {
        return Ok(None);
    }
    let root: Json = safetensors::read_json(&path.join("config.json"))?;
    let (preprocessor, name) =
        (safetensors::read_optional_json(&path.join("preprocessor_config.json"))?, folder_name(path)?);
    let metadata = transformers::describe_encoder(&root["vision_config"], &preprocessor, &name);
    Ok(Some(Weights::new(&name, path, metadata.with_context(|| path.display().to_string())?, store)))
}

fn folder_name(folder: &Path) -> Result<String> {
    let full_path = folder.canonicalize().with_context(|| folder.display().to_string())?;
    Ok(full_path.file_name().unwrap_or_default().to_string_lossy().into())
}

/// Refuses a folder whose model Strata cannot run, from its config.json alone.
pub fn check_config_json(folder: &Path) -> Result<()> {
    read_config_json(folder).map(drop)
}

fn open_gguf(path: &Path) -> Result<Weights> {
    let weights = shards::open(path)?;
    check_is_model(&weights).with_context(|| weights.path().display().to_string())?;
    config_of(&weights)?;
    Ok(weights)
}

/// Refuses the other files that are published beside a model.
fn check_is_model(weights: &Weights) -> Result<()> {
    let metadata = weights.metadata();
    match (metadata.get("general.type")?, metadata.get(ARCHITECTURE_KEY)?) {
        (Some("mmproj"), _) | (_, Some("clip")) => {
            bail!("this is a vision projector; give the language model's file, and this as --mmproj")
        }
        (Some(kind @ ("adapter" | "imatrix")), _) => bail!("this is an {kind} file; give the language model's file"),
        _ => {}
    }
    let names = || weights.tensors().map(|(name, _)| name);
    let only_drafts = names().any(|name| name.contains(".nextn.")) && !names().any(|name| layer_of(name) == Some(0));
    ensure!(!only_drafts, "this is an MTP file, which holds only a draft block; give it as --mtp, beside the model");
    Ok(())
}

/// Translates a folder that `transformers` saved to GGUF's keys, names and layouts.
fn open_safetensors(folder: &Path) -> Result<Weights> {
    let (dialect, Described { mut metadata, architecture, tied, rope_bands }) = read_config_json(folder)?;
    let mut store = Store::default();
    let model = safetensors::read(folder, &mut store)?;
    let in_folder = || folder.display().to_string();
    transformers::describe_ngram_table(&model, architecture, &mut metadata).with_context(in_folder)?;
    let config = read_config(&metadata).with_context(|| folder.join("config.json").display().to_string())?;
    store.tensors =
        transformers::translate_tensors(model.tensors, &dialect.tensors, &config, tied).with_context(in_folder)?;
    if let Some(bands) = rope_bands {
        store.tensors.insert("rope_freqs.weight".into(), bands.divisors(&config.attention));
    }
    let vocabulary = store.tensors.get("token_embd.weight").map_or(0, Tensor::rows);
    safetensors::describe_tokenizer(folder, vocabulary, &mut metadata)?;

    let name = folder_name(folder)?;
    metadata.set("general.name", &*name);
    Ok(Weights::new(&name, folder, metadata, store))
}

fn read_config_json(folder: &Path) -> Result<(&'static Dialect, Described)> {
    let path = folder.join("config.json");
    let root: Json = safetensors::read_json(&path)?;
    let describe = || {
        let model_type = root["model_type"].as_str().ok_or_else(|| anyhow!("the key model_type is missing"))?;
        let Architecture { name, transformers: dialect, .. } = Architecture::from_model_type(model_type)?;
        anyhow::Ok((dialect, transformers::translate_config(&root, name, dialect.config_json)?))
    };
    describe().with_context(|| path.display().to_string())
}
