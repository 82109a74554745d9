//! One arm's server, from its start until it answers.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::Run;
use crate::drive::{Client, Fault, FaultKind, Readiness};
use crate::launch::{Lines, Port, Process};
use crate::plan::{Kind, Usage};

/// Dropping it stops the server, unless it was there before.
pub struct Running {
    pub client: Client,
    pub process: Option<Process>,
    started: Instant,
    _port: Option<Port>,
}

/// The server is of no more use in this boot.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Down(pub String);

impl Running {
    pub fn start(run: &Run, arm: usize, log: Lines) -> Result<Self> {
        let (setup, started) = (&run.setup, Instant::now());
        let client = |root: &str| Client::new(root, setup.api_key.clone(), setup.request_timeout_s);
        if let Kind::Url(url) = &setup.launchers[arm].kind {
            return Ok(Self { client: client(url)?, process: None, started, _port: None });
        }
        let port = Port::claim(setup.port)?;
        let process = Process::start(&setup.launchers[arm], port.number, &run.mark, log)?;
        let client = client(&format!("http://127.0.0.1:{}", port.number))?;
        Ok(Self { client, process: Some(process), started, _port: Some(port) })
    }

    /// The seconds that it took to load, if the harness started it. Fails with [`Down`] if it does not load.
    pub async fn ready(&mut self, timeout_s: f64) -> Result<Option<f64>> {
        let poll = async {
            loop {
                if let Some(status) = self.exit_status(Duration::ZERO).await {
                    return Err(Down(format!("the server ended while loading ({status})")).into());
                }
                match self.client.readiness().await {
                    Ok(Readiness::Ready) => return Ok(self.process.as_ref().map(|_| self.started.elapsed())),
                    Err(fault) if fault.kind == FaultKind::Key => return Err(wrong_key(&fault)),
                    Err(fault) if self.process.is_none() => return Err(Down(fault.message).into()),
                    _ => tokio::time::sleep(Duration::from_millis(25)).await,
                }
            }
        };
        let late = |_| Down(format!("the server was not ready in {timeout_s} s (--ready-timeout)"));
        let load = tokio::time::timeout(Duration::from_secs_f64(timeout_s), poll).await.map_err(late)??;
        Ok(load.map(|load| load.as_millis() as f64 / 1e3))
    }

    pub async fn exit_status(&mut self, patience: Duration) -> Option<std::process::ExitStatus> {
        self.process.as_mut()?.exit_status(patience).await
    }

    /// Returns the end of its log.
    pub fn stop(self) -> Option<String> {
        self.process.map(Process::stop).filter(|tail| !tail.is_empty())
    }
}

pub fn wrong_key(fault: &Fault) -> anyhow::Error {
    Usage(fault.message.clone()).into()
}

/// A reason, with the log's last lines under it.
pub fn with_tail(reason: &str, tail: Option<&str>) -> String {
    let lines: Vec<&str> = tail.unwrap_or_default().lines().filter(|line| !line.trim().is_empty()).collect();
    match lines[..] {
        [] => reason.into(),
        [only] => format!("{reason}: {only}"),
        _ => format!("{reason}; its log ends:\n    {}", lines.join("\n    ")),
    }
}
