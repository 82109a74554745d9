//! The names of the cache's entries, and listing and removing them.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use super::copies::children;
use super::id::ends_with_words;
use super::{Hub, HubId, Keep, lock};

const ORIGINAL: &str = "original";
/// In lower case, which no quantization is.
const DRAFT_BLOCK: &str = "mtp";
const ENCODER: &str = "mmproj";

/// A model, a draft block or a vision encoder in the cache.
#[derive(Debug, serde::Serialize)]
pub struct Entry {
    /// What `--model`, `--mtp` or `--mmproj` fetched it as.
    pub id: String,
    /// `model`, `original` for safetensors that were not converted, `mtp`, `mmproj`, or `unfinished`.
    pub kind: &'static str,
    /// Files that it shares with others count in full.
    pub bytes: u64,
    pub path: PathBuf,
}

pub(super) fn entry_name(id: &HubId, keep: Keep) -> String {
    let quantization = id.quantization.as_ref().map(|name| format!("@{}", name.to_ascii_uppercase()));
    let kind = match keep {
        Keep::Original if quantization.is_none() => format!("@{ORIGINAL}"),
        Keep::DraftBlock => format!("@{DRAFT_BLOCK}"),
        Keep::Encoder => format!("@{ENCODER}"),
        _ => String::new(),
    };
    format!("{}--{}{}{kind}", id.owner, id.repository, quantization.unwrap_or_default())
}

fn bytes_under(path: PathBuf) -> u64 {
    if path.is_dir() { children(&path).map(bytes_under).sum() } else { path.metadata().map_or(0, |file| file.len()) }
}

impl Entry {
    fn at(path: PathBuf, is_whole: bool) -> Option<Entry> {
        let name = path.file_name()?.to_str()?;
        let marked = |kind: &'static str| Some((name.strip_suffix(kind)?.strip_suffix('@')?, kind));
        let (name, kind) = [ORIGINAL, DRAFT_BLOCK, ENCODER].into_iter().find_map(marked).unwrap_or((name, "model"));
        let id = HubId::parse(&name.replacen("--", "/", 1).replacen('@', ":", 1))?.to_string();
        Some(Entry { id, kind: if is_whole { kind } else { "unfinished" }, bytes: bytes_under(path.clone()), path })
    }
}

impl Hub {
    /// In the order of their ids.
    pub fn entries(&self) -> Vec<Entry> {
        let under =
            |(folder, is_whole)| children(&self.cache.join(folder)).filter_map(move |path| Entry::at(path, is_whole));
        let mut entries: Vec<_> = [("models", true), ("downloads", false)].into_iter().flat_map(under).collect();
        entries.sort_by(|a, b| (&a.id, a.kind).cmp(&(&b.id, b.kind)));
        entries
    }

    /// The entries of the one id that is `name`, or that ends with it. Empty if there is none.
    pub fn entries_named(&self, name: &str) -> Result<Vec<Entry>> {
        let (name, mut entries) = (HubId::parse(name).map_or(name.into(), |id| id.to_string()), self.entries());
        let is_exact = entries.iter().any(|entry| entry.id.eq_ignore_ascii_case(&name));
        entries.retain(
            |entry| if is_exact { entry.id.eq_ignore_ascii_case(&name) } else { ends_with_words(&entry.id, &name) },
        );
        let mut ids: Vec<_> = entries.iter().map(|entry| &*entry.id).collect();
        ids.dedup();
        if ids.len() > 1 {
            bail!("several models in the cache end with {name}; name one of {}", ids.join(", "));
        }
        Ok(entries)
    }

    /// Waits for any process that is fetching it.
    pub fn remove(&self, entry: &Entry) -> Result<()> {
        let name = entry.path.file_name().unwrap_or_default();
        let _lock = lock(&self.cache.join("locks"), &name.to_string_lossy())?;
        // An entry that exists is taken to be whole, so it first ceases to be one.
        let doomed = tempfile::Builder::new().prefix(".removed").tempdir_in(&self.cache)?;
        let moved = if entry.path.exists() { fs::rename(&entry.path, doomed.path().join(name)) } else { Ok(()) };
        moved.and_then(|()| doomed.close()).with_context(|| format!("cannot remove {}", entry.path.display()))
    }
}
