//! Finds a model's draft block, and decides whether it is loaded.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::sizes::mib;
use crate::hub::{Hub, HubId};
use crate::models::{Blueprint, DraftWeights, config_of};
use crate::settings::Settings;
use crate::weights::gguf::is_draft_file;
use crate::weights::{Watch, Weights};

/// The draft block of the repositories that have this in their names is in the other. Most of them have none.
const PUBLISHED: (&str, &str) = ("qwen3.8-flash-next", "unsloth/Qwen3.8-Flash-Next-GGUF");

/// A draft block that nobody asked for may take this fraction of the device's memory. Experts need the rest more.
const MOST_OPTIONAL_SHARE: usize = 5;

/// `settings` with `mtp` as a path or as `None`. This blocks while it downloads.
pub fn with_draft_found(weights: &Weights, settings: Settings) -> Result<Settings> {
    let mtp = match settings.mtp.as_deref() {
        Some(name) if name == Path::new("none") => None,
        Some(path) if path.exists() => Some(path.into()),
        Some(path) => Some(match path.to_str().and_then(HubId::parse) {
            Some(id) => Hub::from_environment()?.draft_file(&id)?,
            None => path.into(),
        }),
        None if settings.spec > 1 => own_draft(weights),
        None => None,
    };
    Ok(Settings { mtp_is_optional: settings.mtp.is_none(), mtp, ..settings })
}

/// The model's own file, the smallest draft file that lies with it, or for a model from the hub the published one.
pub fn own_draft(weights: &Weights) -> Option<PathBuf> {
    if !config_of(weights).ok()?.takes_draft_block || weights.path().is_dir() {
        return None;
    }
    if weights.tensors().any(|(name, _)| name.contains(".nextn.")) {
        return Some(weights.path().into());
    }
    let folder = std::path::absolute(weights.path()).ok()?.parent()?.to_owned();
    let folders = [folder.join("MTP"), folder.with_file_name("MTP"), folder];
    let files = folders.iter().filter_map(|folder| folder.read_dir().ok()).flatten().flatten();
    let drafts = files.filter(|file| is_draft_file(&file.file_name().to_string_lossy())).map(|file| file.path());
    let beside = drafts.filter_map(|path| Some((path.metadata().ok()?.len(), path))).min().map(|(_, path)| path);
    beside.or_else(|| {
        HubId::parse(weights.name()).filter(|id| id.repository.to_ascii_lowercase().contains(PUBLISHED.0))?;
        let id = HubId::parse(PUBLISHED.1)?;
        Hub::for_companions().and_then(|hub| hub.draft_file(&id)).inspect_err(warn_of).ok()
    })
}

fn warn_of(error: &anyhow::Error) {
    tracing::warn!("{error:#}; going on without the draft block, as --mtp none does");
}

/// The draft block of `settings`, if there is one and it is to be used.
pub(super) fn open(weights: &Weights, settings: &Settings) -> Result<Option<DraftWeights>> {
    let opened = settings.mtp.as_ref().map(|path| DraftWeights::open(weights, path)).transpose();
    let draft = if settings.mtp_is_optional { opened.inspect_err(warn_of).unwrap_or_default() } else { opened? };
    Ok(draft.filter(|_| settings.spec > 1))
}

/// The model with any draft block, and a watch on the files of both.
pub(super) fn blueprint(
    weights: &Weights,
    draft: Option<&DraftWeights>,
    settings: &Settings,
    device_bytes: usize,
) -> Result<(Blueprint, Watch)> {
    let with_draft = |draft: Option<&DraftWeights>| {
        let watch = weights.watch().and(draft.map(|draft| draft.weights.watch()).unwrap_or_default());
        anyhow::Ok((watch.vouch_for(Blueprint::with_draft(weights, draft))?, watch))
    };
    if draft.is_none() || !settings.mtp_is_optional {
        return with_draft(draft);
    }
    let (plain, drafting) = (with_draft(None)?, with_draft(draft).inspect_err(warn_of));
    let Ok(drafting) = drafting else { return Ok(plain) };
    let bytes = drafting.0.network.matrix_bytes() - plain.0.network.matrix_bytes();
    if bytes * MOST_OPTIONAL_SHARE <= device_bytes {
        return Ok(drafting);
    }
    tracing::info!(
        "the draft block would take {} of {}, so it is left out; --mtp loads it",
        mib(bytes),
        mib(device_bytes)
    );
    Ok(plain)
}
