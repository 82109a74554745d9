//! Models from the Hugging Face hub, and the cache that keeps them. Internal.
//!
//! An entry is a folder under `models/`. It is made under `downloads/` by the one process that holds its lock, and
//! renamed into place when whole, so an entry that exists needs neither a check nor the network.

mod checksum;
mod client;
mod copies;
mod entries;
mod id;
pub mod nvrtc;
mod transfer;

use std::env;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use strata_kernels::gpu;
use strata_kernels::quant::Format;

use crate::models::convert::{Conversion, write_encoder};
use crate::models::{check_config_json, open_path};
use crate::weights::gguf::{encoder_beside, encoder_rank, is_encoder_file, shards};
use crate::weights::{Weights, safetensors};
use checksum::Checksum;
use client::{Client, RemoteFile};
pub use entries::Entry;
use entries::entry_name;
pub use id::HubId;
use id::base_name;

#[derive(Clone, Debug)]
pub struct Hub {
    pub endpoint: String,
    pub token: Option<String>,
    pub cache: PathBuf,
    /// That of Hugging Face's own libraries, which is only read.
    pub shared_cache: Option<PathBuf>,
    /// Seconds without a byte, after which a request has failed.
    pub timeout: u64,
}

/// What an entry keeps of its repository.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Keep {
    /// The model, and if that is in safetensors, only its conversion.
    Converted,
    Original,
    DraftBlock,
    /// Its vision encoder. The entry is empty if there is none, so that the hub is asked only once.
    Encoder,
}

/// An environment variable that is set and not blank.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The folder for all that Strata caches.
pub fn cache_folder() -> Result<PathBuf> {
    gpu::cache_folder().ok_or_else(|| anyhow!("this user has no cache folder; set STRATA_CACHE"))
}

impl Hub {
    pub fn from_environment() -> Result<Hub> {
        Hub::with_usual_timeout(60)
    }

    /// For a file that the model can start without, so that a silent network does not hold it up for long.
    pub fn for_companions() -> Result<Hub> {
        Hub::with_usual_timeout(10)
    }

    fn with_usual_timeout(timeout: u64) -> Result<Hub> {
        // Hugging Face's libraries have these defaults on every system.
        let path = |name: &str| variable(name).map(PathBuf::from);
        let caches = || path("XDG_CACHE_HOME").or_else(|| Some(dirs::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
        let saved_token = || {
            let file = path("HF_TOKEN_PATH").or_else(|| Some(home.as_ref()?.join("token")))?;
            let is_allowed = variable("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_none_or(|value| value == "0");
            let token = fs::read_to_string(file).ok()?.trim_start_matches('\u{FEFF}').trim().to_owned();
            (is_allowed && !token.is_empty()).then_some(token)
        };
        Ok(Hub {
            endpoint: variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()).trim_end_matches('/').into(),
            token: variable("HF_TOKEN").or_else(saved_token),
            cache: cache_folder()?,
            shared_cache: path("HF_HUB_CACHE").or_else(|| Some(home.as_ref()?.join("hub"))),
            timeout: variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok()).unwrap_or(timeout),
        })
    }

    /// Safetensors are converted to Q8_0 on the first call.
    pub fn open(&self, id: &HubId) -> Result<Weights> {
        self.open_entry(id, Keep::Converted)
    }

    pub fn open_original(&self, id: &HubId) -> Result<Weights> {
        self.open_entry(id, Keep::Original)
    }

    /// The draft block whose name ends as `id` says, or else the repository's smallest.
    pub fn draft_file(&self, id: &HubId) -> Result<PathBuf> {
        let entry = self.entry(id, Keep::DraftBlock)?;
        copies::children(&entry).min().with_context(|| format!("{} is empty; delete it", entry.display()))
    }

    /// All of a repository's mixes share it.
    pub fn encoder_file(&self, id: &HubId) -> Result<Option<PathBuf>> {
        Ok(copies::children(&self.entry(&HubId { quantization: None, ..id.clone() }, Keep::Encoder)?).min())
    }

    fn open_entry(&self, id: &HubId, keep: Keep) -> Result<Weights> {
        let entry = self.entry(id, keep)?;
        let damaged = |error| anyhow!("{error:#}; delete {} to fetch the model again", entry.display());
        Ok(open_path(&entry).map_err(damaged)?.named(id.to_string()))
    }

    fn entry(&self, id: &HubId, keep: Keep) -> Result<PathBuf> {
        let entry = self.cache.join("models").join(entry_name(id, keep));
        if !entry.exists() {
            self.make_entry(id, keep, &entry).with_context(|| id.to_string())?;
        }
        Ok(entry)
    }

    fn make_entry(&self, id: &HubId, keep: Keep, entry: &Path) -> Result<()> {
        let name = entry_name(id, keep);
        let _lock = lock(&self.cache.join("locks"), &name)?;
        if entry.exists() {
            return Ok(());
        }
        let stage = self.cache.join("downloads").join(name);
        let mut finished = stage.join("files");
        let unchecked = self.fetch(id, keep, &stage, &finished)?;
        let is_empty = keep == Keep::Encoder && copies::children(&create_folder(finished.clone())?).next().is_none();
        let mut weights = (!is_empty).then(|| open_download(&finished, keep, &unchecked)).transpose()?;
        if let Some(weights) = weights.as_mut().filter(|weights| weights.path().is_dir() && keep == Keep::Converted) {
            finished = create_folder(stage.join("converted"))?;
            weights.metadata_mut().set("general.name", id.repository.as_str());
            let file = finished.join(format!("{}-Q8_0.gguf", id.repository));
            Conversion { format: Some(Format::Q8_0), layers: None }.write(weights, &file)?;
            write_encoder(weights, &encoder_beside(&file))?;
        }
        drop(weights);
        create_folder(self.cache.join("models"))?;
        fs::rename(&finished, entry).with_context(|| format!("cannot create {}", entry.display()))?;
        let _ = fs::remove_dir_all(&stage);
        Ok(())
    }

    /// Puts the model's files in `folder`. Returns the names of those that no checksum vouches for.
    fn fetch(&self, id: &HubId, keep: Keep, stage: &Path, folder: &Path) -> Result<Vec<String>> {
        let client = Client::new(self, id)?;
        let listed = client.list()?;
        let download = |file: &&RemoteFile| client.download(file, stage, folder);
        let named = |name: &str| listed.iter().find(|file| file.path == name);
        let (mut unchecked, weight_files);
        if keep == Keep::DraftBlock {
            (unchecked, weight_files) = (Vec::new(), vec![id.choose_draft(&listed, |file| (file.size, &file.path))?]);
        } else if keep == Keep::Encoder {
            let encoders = listed.iter().filter(|file| is_encoder_file(base_name(&file.path)));
            let best = encoders.min_by_key(|file| (encoder_rank(base_name(&file.path)), &file.path));
            (unchecked, weight_files) = (Vec::new(), Vec::from_iter(best));
        } else if id.quantization.is_some() || !listed.iter().any(|file| file.path.ends_with(".safetensors")) {
            (unchecked, weight_files) = (Vec::new(), id.choose_ggufs(&listed, |file| &file.path)?);
        } else {
            ensure!(named("config.json").is_some(), "the repository has no config.json, so it is no language model");
            let small_files: Vec<_> = safetensors::SMALL_FILES.into_iter().filter_map(named).collect();
            small_files.iter().try_for_each(download)?;
            unchecked = check_git_ids(&small_files, folder)?;
            let names = check_config_json(folder)
                .map_err(|refusal| anyhow!("config.json: {}", refusal.root_cause()))
                .and_then(|()| safetensors::weight_files(folder))
                .inspect_err(|_| drop(fs::remove_dir_all(stage)))?;
            let find = |name: &String| named(name).ok_or_else(|| anyhow!("the repository has no {name:?}"));
            weight_files = names.iter().map(find).collect::<Result<_>>()?;
        }
        weight_files.iter().try_for_each(download)?;
        unchecked.extend(weight_files.iter().filter(|file| !matches!(file.checksum(), Some(Checksum::Sha256(_)))));
        Ok(unchecked.iter().map(|file| base_name(&file.path).into()).collect())
    }
}

/// Checks downloaded small files against their Git ids, and returns those that no checksum vouches for. Some mirrors
/// make their ids up, so the ids count only if one of them matches.
fn check_git_ids<'a>(files: &[&'a RemoteFile], folder: &Path) -> Result<Vec<&'a RemoteFile>> {
    let (mut unchecked, mut differing, mut ids_are_real) = (Vec::new(), Vec::new(), false);
    for &file in files {
        let path = folder.join(&file.path);
        match file.checksum() {
            None => unchecked.push(file),
            Some(Checksum::Sha256(_)) => {}
            Some(id) if id.matches(&path, &path).with_context(|| path.display().to_string())? => ids_are_real = true,
            Some(_) => differing.push(file),
        }
    }
    if let Some(first) = differing.first().filter(|_| ids_are_real) {
        differing.iter().for_each(|file| drop(fs::remove_file(folder.join(&file.path))));
        bail!("the download of {} does not match its checksum, and was deleted; run again", first.path);
    }
    Ok([unchecked, differing].concat())
}

/// Only what opens enters the cache. If it does not, the `unchecked` files may be damaged, and must be fetched again.
fn open_download(folder: &Path, keep: Keep, unchecked: &[String]) -> Result<Weights> {
    let companion = copies::children(folder).min().filter(|_| matches!(keep, Keep::DraftBlock | Keep::Encoder));
    let (opened, names) =
        (companion.map_or_else(|| open_path(folder), |file| shards::open(&file)), unchecked.join(", "));
    match &opened {
        _ if unchecked.is_empty() => {}
        Ok(_) => tracing::warn!(
            "the hub gives no checksum for {names}: size and structure were checked, but the values in them could not be"
        ),
        Err(error) => {
            unchecked.iter().for_each(|name| drop(fs::remove_file(folder.join(name))));
            bail!("{error:#}; the hub gives no checksum for {names}, so that download was deleted");
        }
    }
    opened
}

fn create_folder(path: PathBuf) -> Result<PathBuf> {
    fs::create_dir_all(&path).with_context(|| format!("cannot create {}", path.display()))?;
    Ok(path)
}

/// The system frees the lock when its holder ends, however it ends.
fn lock(folder: &Path, name: &str) -> Result<File> {
    let path = create_folder(folder.into())?.join(name);
    let take = || {
        let file = File::options().create(true).append(true).read(true).open(&path)?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            tracing::info!("waiting for another process that is fetching the same files");
            file.lock()?;
        }
        std::io::Result::Ok(file)
    };
    take().with_context(|| format!("cannot lock {}", path.display()))
}
