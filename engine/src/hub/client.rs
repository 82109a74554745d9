//! Lists a repository and downloads its files, resuming and checking them.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use reqwest::blocking::Response;
use reqwest::{Url, header};

use super::checksum::Checksum;
use super::id::{HubId, base_name};
use super::transfer::{Server, Stop, size_of_file};
use super::{Hub, copies, create_folder};

const IF_MISSING: &str = "no such file or folder, and no such model at HOST; a private or gated model needs HF_TOKEN";
const MAX_LISTING_PAGES: usize = 100;

#[derive(serde::Deserialize)]
pub struct RemoteFile {
    pub path: String,
    #[serde(default)]
    pub size: u64,
    #[serde(default)]
    oid: String,
    /// Large files have this, with their SHA-256.
    lfs: Option<Lfs>,
    /// It was listed from Hugging Face's own cache.
    #[serde(skip)]
    is_local: bool,
}

#[derive(serde::Deserialize)]
struct Lfs {
    #[serde(default)]
    oid: String,
}

impl RemoteFile {
    pub fn checksum(&self) -> Option<Checksum<'_>> {
        match &self.lfs {
            Some(lfs) => Checksum::sha256(&lfs.oid),
            None => Checksum::git_blob(&self.oid),
        }
    }
}

pub struct Client<'a> {
    hub: &'a Hub,
    id: &'a HubId,
    server: Server,
}

impl<'a> Client<'a> {
    pub fn new(hub: &'a Hub, id: &'a HubId) -> Result<Client<'a>> {
        Ok(Client {
            hub,
            id,
            server: Server::new(&hub.endpoint, "HF_ENDPOINT", hub.token.clone(), hub.timeout, IF_MISSING)?,
        })
    }

    /// Without the network, the files that Hugging Face's own cache has of the repository.
    pub fn list(&self) -> Result<Vec<RemoteFile>> {
        let mut url = self.server.url(["api", "models", &self.id.owner, &self.id.repository, "tree", "main"]);
        url.set_query(Some("recursive=true"));
        let mut files = Vec::new();
        for _ in 0..MAX_LISTING_PAGES {
            let response = match self.server.get(&url, 0) {
                Ok(response) => response,
                Err(Stop::Failed(error)) => return Err(error),
                Err(Stop::Interrupted(cause)) => {
                    let file = |(path, size, oid)| RemoteFile {
                        path,
                        size,
                        oid: String::new(),
                        lfs: Some(Lfs { oid }),
                        is_local: true,
                    };
                    let local =
                        copies::snapshot_files(self.hub, self.id).map(|files| files.into_iter().map(file).collect());
                    return local.ok_or_else(|| anyhow!("it is not in the cache: {cause}"));
                }
            };
            let next = next_page(&response);
            let page: Vec<RemoteFile> = response.json().map_err(|_| {
                anyhow!("the hub's answer is not a list of files; check HF_ENDPOINT, and any proxy or login page")
            })?;
            files.extend(page);
            let Some(next) = next else { return Ok(files) };
            url = next;
        }
        bail!("the repository's list of files has more than {MAX_LISTING_PAGES} pages")
    }

    /// Puts `file` in `folder` once it has the listed size, and the listed SHA-256 if there is one. Until then it lies
    /// in `stage`, where a later call finds it.
    pub fn download(&self, file: &RemoteFile, stage: &Path, folder: &Path) -> Result<()> {
        let name = base_name(&file.path);
        let target = create_folder(folder.into())?.join(name);
        // Named by the contents, so that parts of two versions are never joined.
        let version: String = file.oid.chars().filter(char::is_ascii_alphanumeric).take(16).collect();
        let (partial, done) =
            (stage.join(format!("{name}.{version}.part")), stage.join(format!("{name}.{version}.done")));
        if version.is_empty() && file.checksum().is_none() {
            // Nothing tells which version an earlier run was fetching.
            let _ = fs::remove_file(&partial);
        } else if done.exists() && target.exists() {
            return Ok(());
        }
        if self.link_copy(file, &target)? {
            return Ok(());
        }
        let repository = [self.id.owner.as_str(), &self.id.repository, "resolve", "main"];
        self.server.download(
            &self.server.url(repository.into_iter().chain(file.path.split('/'))),
            name,
            file.size,
            &partial,
        )?;
        if !is_intact(file, &partial).with_context(|| partial.display().to_string())? {
            fs::remove_file(&partial).with_context(|| partial.display().to_string())?;
            bail!("the download of {name} does not match its size or checksum, and was deleted; run again");
        }
        let finished = fs::rename(&partial, &target).and_then(|()| File::create(&done));
        finished.map(drop).with_context(|| format!("cannot write {}", target.display()))
    }

    /// Makes `target` the same file as a sound copy on this machine, if there is one.
    fn link_copy(&self, file: &RemoteFile, target: &Path) -> Result<bool> {
        let found = match file.checksum() {
            Some(Checksum::Sha256(sum)) => {
                let is_sound = |copy: &PathBuf| is_intact(file, copy).unwrap_or(false);
                copies::candidates(self.hub, self.id, &file.path, sum).into_iter().find(is_sound)
            }
            _ => copies::in_snapshot(self.hub, self.id, &file.path).filter(|_| file.is_local),
        };
        let Some(copy) = found else { return Ok(false) };
        tracing::info!("{} is here already, as {}", base_name(&file.path), copy.display());
        copies::link(&copy, target).map(|()| true).with_context(|| format!("cannot write {}", target.display()))
    }
}

fn next_page(response: &Response) -> Option<Url> {
    let links = response.headers().get(header::LINK)?.to_str().ok()?;
    let next = links.split(',').find(|link| link.contains("rel=\"next\""))?;
    response.url().join(next.split_once('<')?.1.split_once('>')?.0).ok()
}

fn is_intact(file: &RemoteFile, path: &Path) -> io::Result<bool> {
    let whole = size_of_file(path) == file.size;
    match file.checksum() {
        Some(sum @ Checksum::Sha256(_)) if whole => sum.matches(path, Path::new(&file.path)),
        _ => Ok(whole),
    }
}
