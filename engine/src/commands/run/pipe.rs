//! Text that is piped into `strata run`.

use std::io::{self, Read};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

/// The most piped text, which is far more than any context holds.
const MOST_BYTES: usize = 16 << 20;

/// A pipe that ends within this time of being opened is not worth a word.
const BRIEF_WAIT: Duration = Duration::from_secs(1);

/// Standard input, which is read while the model loads.
pub struct Pipe {
    reader: JoinHandle<Result<String>>,
    /// Disconnects when the reader ends.
    ended: Receiver<()>,
    opened: Instant,
}

impl Pipe {
    pub fn open() -> Self {
        let (reading, ended) = mpsc::channel();
        let reader = thread::spawn(move || {
            let (_reading, mut bytes) = (reading, Vec::new());
            io::stdin().take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes)?;
            ensure!(bytes.len() <= MOST_BYTES, "it is over {} MiB", MOST_BYTES >> 20);
            Ok(String::from_utf8(bytes)?.trim_start_matches('\u{FEFF}').into())
        });
        Self { reader, ended, opened: Instant::now() }
    }

    /// Whether it has not ended within [`BRIEF_WAIT`] of being opened.
    pub fn stays_open(&self) -> bool {
        self.ended.recv_timeout(BRIEF_WAIT.saturating_sub(self.opened.elapsed())) == Err(RecvTimeoutError::Timeout)
    }

    /// Waits for the pipe's end, however long that takes, as `cat` would.
    pub fn text(self) -> Result<String> {
        let text = self.reader.join().unwrap_or_else(|_| Err(anyhow!("its thread crashed")));
        text.context("cannot read standard input")
    }
}
