//! Finds a model's vision encoder.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::hub::{Hub, HubId};
use crate::models::{Vision, open_encoder, takes_images};
use crate::settings::Settings;
use crate::weights::Weights;
use crate::weights::gguf::{encoder_rank, is_encoder_file};

/// `settings` with `mmproj` as a path or as `None`. This blocks while it downloads.
pub fn with_encoder_found(weights: &Weights, settings: Settings) -> Result<Settings> {
    let mmproj = match settings.mmproj.as_deref() {
        Some(name) if name == Path::new("none") => None,
        Some(path) => Some(match path.to_str().and_then(HubId::parse).filter(|_| !path.exists()) {
            Some(id) => {
                Hub::from_environment()?.encoder_file(&id)?.with_context(|| format!("{id} has no mmproj file"))?
            }
            None => path.into(),
        }),
        None => own_encoder(weights),
    };
    Ok(Settings { mmproj, ..settings })
}

/// The one in the model's checkpoint, one that lies with its file, or for a model from the hub its repository's. One
/// that does not fit is passed over with a warning, so that the model still reads text.
pub fn own_encoder(weights: &Weights) -> Option<PathBuf> {
    if !takes_images(weights) {
        return None;
    }
    let fitting = |path: PathBuf, is_vouched_for: bool| -> Result<Option<PathBuf>> {
        let Some(mmproj) = open_encoder(&path)? else { return Ok(None) };
        Vision::new(weights, &mmproj, 1)?;
        if !is_vouched_for {
            check_names(weights, &mmproj)?;
        }
        Ok(Some(path))
    };
    let id = HubId::parse(weights.name());
    let from_hub = id.iter().map(|id| {
        let fetched = Hub::for_companions()?.encoder_file(id).context("looking for the vision encoder")?;
        fetched.map_or(Ok(None), |path| fitting(path, true))
    });
    let local = nearby(weights.path()).into_iter().map(|path| fitting(path, id.is_some()));
    let mut first_error = None;
    let found =
        local.chain(from_hub).find_map(|outcome| outcome.map_err(|error| _ = first_error.get_or_insert(error)).ok()?);
    if let Some(error) = first_error.filter(|_| found.is_none()) {
        tracing::warn!("{error:#}; going on without images, as --mmproj none does");
    }
    found
}

/// A checkpoint itself; or the mmproj files in a model's folder, and in the one above if that is named for its mix.
fn nearby(model: &Path) -> Vec<PathBuf> {
    let Ok(model) = std::path::absolute(model) else { return Vec::new() };
    if model.is_dir() {
        return vec![model];
    }
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let is_for_mix = model.parent().is_some_and(|folder| name(&model).contains(&name(folder)));
    let folders = model.ancestors().skip(1).take(1 + usize::from(is_for_mix));
    let files = folders.filter_map(|folder| folder.read_dir().ok()).flatten().flatten().map(|file| file.path());
    let mut files: Vec<_> = files.filter(|path| is_encoder_file(&name(path))).collect();
    files.sort_by_key(|path| (path.parent() != model.parent(), encoder_rank(&name(path)), name(path)));
    files
}

/// A folder may hold many models, and some of one width have different encoders. So one name must hold the other.
fn check_names(weights: &Weights, mmproj: &Weights) -> Result<()> {
    let [Some(ours), Some(theirs)] =
        [weights, mmproj].map(|file| file.metadata().get::<&str>("general.name").ok().flatten())
    else {
        return Ok(());
    };
    let [a, b] = [ours, theirs].map(|name| name.to_lowercase().replace(|letter: char| !letter.is_alphanumeric(), ""));
    let file = mmproj.path().display();
    ensure!(
        a.contains(&b) || b.contains(&a),
        "{file}: it is for {theirs:?}, and the model is {ours:?} (--mmproj loads it all the same)"
    );
    Ok(())
}
