//! Gets the arms' models onto the disk before any deadline runs.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;

use super::progress::Progress;
use crate::launch;
use crate::plan::{Kind, Setup};

/// Fills in the models and the context. Returns `false` if our own engine cannot open a model that it is to serve,
/// which it has then explained on the terminal.
pub fn prepare(setup: &mut Setup, progress: &Progress) -> Result<bool> {
    let shared = setup.plan.model.clone();
    if let Some(name) = shared.as_ref().filter(|_| setup.default_model) {
        progress.say(&format!("Using the default model, {name}; --model or STRATA_MODEL names another."));
    }
    let mut fetched = BTreeMap::new();
    for launcher in &mut setup.launchers {
        let named = if launcher.takes_model() { shared.as_deref() } else { launcher.own_model() };
        let Some(name) = named.map(String::from) else { continue };
        let (is_local, is_ours) = (Path::new(&name).exists(), launcher.kind == Kind::OwnEngine);
        // What another server calls a model need not be a hub id, and another build may read what this one cannot.
        if !(is_local || launcher.kind.is_engine() || launcher.takes_model()) {
            continue;
        }
        if !fetched.contains_key(&name) {
            let file = launch::fetch_model(&name, is_ours || !is_local)?;
            if is_ours && file.is_none() {
                return Ok(false);
            }
            let path = std::path::absolute(file.as_ref().map_or(&name, |file| &file.path))?;
            fetched.insert(name.clone(), (file, launch::fingerprint(&path).map(|fingerprint| (fingerprint, path))));
        }
        (launcher.fingerprint, launcher.model_file) = fetched[&name].1.clone().unzip();
        launcher.found_files = fetched[&name].0.as_ref().map(|file| file.found_by(launcher)).unwrap_or_default();
    }
    let files = || fetched.values().filter_map(|(file, _)| file.as_ref());
    let file = shared.and_then(|name| fetched.get(&name)?.0.as_ref()).or(files().next());
    setup.settle(file.map(|file| file.path.as_str()), files().filter_map(|file| file.trained_context).min());
    Ok(true)
}
