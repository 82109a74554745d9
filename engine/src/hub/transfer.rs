//! Downloads over HTTP that resume, and that wait when the server asks for it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use reqwest::blocking::Response;
use reqwest::{StatusCode, Url, header};

use crate::progress::Progress;

/// A download is given up after this many requests in a row that bring nothing new.
const ATTEMPTS: u32 = 3;

/// A busy server is waited for so often in a row, and each time for at most so many seconds.
const MOST_WAITS: usize = 5;
const LONGEST_WAIT: u64 = 300;

/// Why a transfer stopped early.
pub enum Stop {
    /// Another request may get further.
    Interrupted(String),
    Failed(anyhow::Error),
}

/// One server.
pub struct Server {
    pub endpoint: Url,
    /// Sent to the endpoint's origin only.
    token: Option<String>,
    /// The error for what the server does not have, or will not give. `HOST` stands for its address and its answer.
    if_missing: &'static str,
    http: reqwest::blocking::Client,
}

impl Server {
    /// `variable` is where users set the `endpoint`. A request fails after `timeout` seconds without a byte.
    pub fn new(
        endpoint: &str,
        variable: &str,
        token: Option<String>,
        timeout: u64,
        if_missing: &'static str,
    ) -> Result<Server> {
        let endpoint = Url::parse(endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let endpoint = endpoint.ok_or_else(|| anyhow!("{variable} is not an http or https address"))?;
        // This fails only if the process has a provider already.
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but its successor takes minutes to build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let http = reqwest::blocking::Client::builder()
            .user_agent(concat!("strata/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(Duration::from_secs(15))
            .timeout(Duration::from_secs(timeout))
            .build()?;
        Ok(Server { endpoint, token, if_missing, http })
    }

    pub fn url<'s>(&self, segments: impl IntoIterator<Item = &'s str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an http address has a path").pop_if_empty().extend(segments);
        url
    }

    pub fn get(&self, url: &Url, from_byte: u64) -> Result<Response, Stop> {
        let host = self.endpoint.origin().ascii_serialization();
        let send = || {
            let mut request = self.http.get(url.clone());
            if let Some(token) = self.token.as_ref().filter(|_| url.origin() == self.endpoint.origin()) {
                request = request.bearer_auth(token);
            }
            if from_byte > 0 {
                request = request.header(header::RANGE, format!("bytes={from_byte}-"));
            }
            request.send().map_err(|error| {
                let cause = anyhow::Error::from(error.without_url());
                Stop::Interrupted(format!("cannot reach {host}: {}; check the network", cause.root_cause()))
            })
        };
        let mut response = send()?;
        for _ in 0..MOST_WAITS {
            let Some(seconds) = asked_wait(&response) else { break };
            tracing::info!("{host} answered {}, so the next request follows in {seconds} s", response.status());
            sleep(Duration::from_secs(seconds));
            response = send()?;
        }
        match response.status() {
            status if status.is_success() => Ok(response),
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND) => {
                Err(Stop::Failed(anyhow!("{}", self.if_missing.replace("HOST", &format!("{host} ({status})")))))
            }
            status => Err(Stop::Interrupted(format!("{host} answered {status}"))),
        }
    }

    /// Brings `partial` up to `size` bytes. Errors and progress call it `name`.
    pub fn download(&self, url: &Url, name: &str, size: u64, partial: &Path) -> Result<()> {
        let progress = Progress::new("downloading", Path::new(name), size);
        let (mut furthest, mut failures) = (size_of_file(partial), 0);
        while let Err(stop) = self.transfer(url, size, partial, &progress) {
            let cause = match stop {
                Stop::Interrupted(cause) => cause,
                Stop::Failed(error) => return Err(error.context(format!("downloading {name}"))),
            };
            let have = size_of_file(partial);
            failures = if have > furthest { 0 } else { failures + 1 };
            furthest = furthest.max(have);
            ensure!(
                failures < ATTEMPTS,
                "the download of {name} was cut off at {have} of {size} bytes ({cause}); run again to resume"
            );
            sleep(Duration::from_millis(500) * failures);
        }
        Ok(())
    }

    fn transfer(&self, url: &Url, size: u64, partial: &Path, progress: &Progress) -> Result<(), Stop> {
        let unwritable = |error: io::Error| Stop::Failed(anyhow!("cannot write {}: {error}", partial.display()));
        let mut output = File::options().create(true).write(true).truncate(false).open(partial).map_err(unwritable)?;
        let mut have = size_of_file(partial);
        if have >= size {
            return Ok(());
        }
        let mut response = self.get(url, have)?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            have = 0;
        }
        // A proxy's or a login portal's page must not become part of the file.
        let is_page = |kind: &header::HeaderValue| kind.as_bytes().starts_with(b"text/html");
        if response.headers().get(header::CONTENT_TYPE).is_some_and(is_page) {
            return Err(Stop::Failed(anyhow!("the server sent a web page instead; check any proxy or mirror")));
        }
        if let Some(sent) = response.content_length().map(|length| have + length).filter(|&sent| sent != size) {
            return Err(Stop::Failed(anyhow!("the server sends {sent} bytes, but {size} were expected")));
        }
        output.set_len(have).and_then(|()| io::Seek::seek(&mut output, io::SeekFrom::End(0))).map_err(unwritable)?;
        progress.restart_at(have);
        let mut buffer = vec![0; 1 << 20];
        while have < size {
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

/// The seconds of a busy server's `Retry-After`.
fn asked_wait(response: &Response) -> Option<u64> {
    let is_busy = [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE].contains(&response.status());
    let seconds = response.headers().get(header::RETRY_AFTER)?.to_str().ok()?.parse::<u64>().ok();
    seconds.filter(|_| is_busy).map(|seconds| seconds.min(LONGEST_WAIT))
}

pub fn size_of_file(path: &Path) -> u64 {
    path.metadata().map_or(0, |metadata| metadata.len())
}
