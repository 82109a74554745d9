//! Lists a repository and downloads its files, resuming and checking them.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use reqwest::blocking::Response;
use reqwest::{StatusCode, Url, header};

use super::checksum::Checksum;
use super::id::{HubId, base_name};
use super::{Hub, create_folder};
use crate::progress::Progress;

/// A download is given up after this many requests in a row that bring nothing new.
const ATTEMPTS: u32 = 3;
const MAX_LISTING_PAGES: usize = 100;

#[derive(serde::Deserialize)]
pub struct RemoteFile {
    pub path: String,
    #[serde(default)]
    size: u64,
    #[serde(default)]
    oid: String,
    /// Large files have this, with their SHA-256.
    lfs: Option<Lfs>,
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
    endpoint: Url,
    http: reqwest::blocking::Client,
}

/// Why a transfer stopped early.
enum Stop {
    /// Another request may get further.
    Interrupted(String),
    Failed(anyhow::Error),
}

impl<'a> Client<'a> {
    pub fn new(hub: &'a Hub, id: &'a HubId) -> Result<Client<'a>> {
        let endpoint = Url::parse(&hub.endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let endpoint = endpoint.ok_or_else(|| anyhow!("HF_ENDPOINT is not an http or https address"))?;
        // This fails only if the process has a provider already.
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but its successor takes minutes to build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let http = reqwest::blocking::Client::builder()
            .user_agent(concat!("strata/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(Duration::from_secs(15))
            .timeout(Duration::from_secs(hub.timeout))
            .build()?;
        Ok(Client { hub, id, endpoint, http })
    }

    fn url<'s>(&self, segments: impl IntoIterator<Item = &'s str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an http address has a path").pop_if_empty().extend(segments);
        url
    }

    fn get(&self, url: Url, from_byte: u64) -> Result<Response, Stop> {
        let token = self.hub.token.as_ref().filter(|_| url.origin() == self.endpoint.origin());
        let mut request = self.http.get(url);
        if let Some(token) = token {
            request = request.bearer_auth(token);
        }
        if from_byte > 0 {
            request = request.header(header::RANGE, format!("bytes={from_byte}-"));
        }
        let host = self.endpoint.origin().ascii_serialization();
        let response = request.send().map_err(|error| {
            let cause = anyhow::Error::from(error.without_url());
            Stop::Interrupted(format!("cannot reach {host}: {}; check the network", cause.root_cause()))
        })?;
        match response.status() {
            status if status.is_success() => Ok(response),
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND) => {
                Err(Stop::Failed(anyhow!(
                    "no such file or folder, and no such model at {host} ({status}); a private or gated model needs HF_TOKEN"
                )))
            }
            status => Err(Stop::Interrupted(format!("{host} answered {status}"))),
        }
    }

    pub fn list(&self) -> Result<Vec<RemoteFile>> {
        let mut url = self.url(["api", "models", &self.id.owner, &self.id.repository, "tree", "main"]);
        url.set_query(Some("recursive=true"));
        let mut files = Vec::new();
        for _ in 0..MAX_LISTING_PAGES {
            let response = self.get(url, 0).map_err(|stop| match stop {
                Stop::Interrupted(cause) => anyhow!("it is not in the cache: {cause}"),
                Stop::Failed(error) => error,
            })?;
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
        let progress = Progress::new("downloading", &target, file.size);
        let (mut furthest, mut failures) = (size_of_file(&partial), 0);
        while let Err(stop) = self.transfer(file, &partial, &progress) {
            let cause = match stop {
                Stop::Interrupted(cause) => cause,
                Stop::Failed(error) => return Err(error.context(format!("downloading {name}"))),
            };
            let have = size_of_file(&partial);
            failures = if have > furthest { 0 } else { failures + 1 };
            furthest = furthest.max(have);
            ensure!(
                failures < ATTEMPTS,
                "the download of {name} was cut off at {have} of {} bytes ({cause}); run again to resume",
                file.size
            );
            std::thread::sleep(Duration::from_millis(500) * failures);
        }
        drop(progress);
        if !is_intact(file, &partial).with_context(|| partial.display().to_string())? {
            fs::remove_file(&partial).with_context(|| partial.display().to_string())?;
            bail!("the download of {name} does not match its size or checksum, and was deleted; run again");
        }
        let finished = fs::rename(&partial, &target).and_then(|()| File::create(&done));
        finished.map(drop).with_context(|| format!("cannot write {}", target.display()))
    }

    fn transfer(&self, file: &RemoteFile, partial: &Path, progress: &Progress) -> Result<(), Stop> {
        let unwritable = |error: io::Error| Stop::Failed(anyhow!("cannot write {}: {error}", partial.display()));
        let mut output = File::options().create(true).write(true).truncate(false).open(partial).map_err(unwritable)?;
        let mut have = size_of_file(partial);
        if have >= file.size {
            return Ok(());
        }
        let repository = [self.id.owner.as_str(), &self.id.repository, "resolve", "main"];
        let mut response = self.get(self.url(repository.into_iter().chain(file.path.split('/'))), have)?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            have = 0;
        }
        // A proxy's or a login portal's page must not become part of the file.
        let is_page = |kind: &header::HeaderValue| kind.as_bytes().starts_with(b"text/html");
        if response.headers().get(header::CONTENT_TYPE).is_some_and(is_page) {
            return Err(Stop::Failed(anyhow!("the server sent a web page instead; check any proxy, and HF_ENDPOINT")));
        }
        if let Some(sent) = response.content_length().map(|length| have + length).filter(|&sent| sent != file.size) {
            return Err(Stop::Failed(anyhow!("the server sends {sent} bytes, but lists {}", file.size)));
        }
        output.set_len(have).and_then(|()| io::Seek::seek(&mut output, io::SeekFrom::End(0))).map_err(unwritable)?;
        progress.restart_at(have);
        let mut buffer = vec![0; 1 << 20];
        while have < file.size {
            let count = response
                .read(&mut buffer)
                .map_err(|error| Stop::Interrupted(anyhow!(error).root_cause().to_string()))?;
            if count == 0 {
                return Err(Stop::Interrupted("the server sent no more".into()));
            }
            output.write_all(&buffer[..count]).map_err(unwritable)?;
            progress.advance(count as u64);
            have += count as u64;
        }
        output.sync_all().map_err(unwritable)
    }
}

fn next_page(response: &Response) -> Option<Url> {
    let links = response.headers().get(header::LINK)?.to_str().ok()?;
    let next = links.split(',').find(|link| link.contains("rel=\"next\""))?;
    response.url().join(next.split_once('<')?.1.split_once('>')?.0).ok()
}

fn size_of_file(path: &Path) -> u64 {
    path.metadata().map_or(0, |metadata| metadata.len())
}

fn is_intact(file: &RemoteFile, path: &Path) -> io::Result<bool> {
    let whole = size_of_file(path) == file.size;
    match file.checksum() {
        Some(sum @ Checksum::Sha256(_)) if whole => sum.matches(path, Path::new(&file.path)),
        _ => Ok(whole),
    }
}
