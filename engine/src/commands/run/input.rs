//! Text that is piped into `strata run`.

use std::io::{self, BufRead, Read};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

/// Far more than any context holds.
const MOST_BYTES: usize = 16 << 20;

/// A program that starts us may leave our standard input open, and never write to it.
pub const FIRST_BYTE_WAIT: Duration = Duration::from_secs(10);

/// Standard input, which is read while the model loads.
pub struct Input {
    reader: JoinHandle<Result<String>>,
    /// Disconnects at the first byte, or at the end if there is none.
    silence: Receiver<()>,
    opened: Instant,
}

impl Input {
    pub fn open() -> Self {
        let (silent, silence) = mpsc::channel();
        let reader = thread::spawn(move || {
            let (mut stdin, mut bytes) = (io::stdin().lock(), Vec::new());
            stdin.fill_buf()?;
            drop(silent);
            stdin.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes)?;
            ensure!(bytes.len() <= MOST_BYTES, "it is over {} MiB", MOST_BYTES >> 20);
            Ok(String::from_utf8(bytes)?.trim_start_matches('\u{FEFF}').into())
        });
        Self { reader, silence, opened: Instant::now() }
    }

    /// Whether it has neither started nor ended within [`FIRST_BYTE_WAIT`] of being opened.
    pub fn stays_silent(&self) -> bool {
        self.silence.recv_timeout(FIRST_BYTE_WAIT.saturating_sub(self.opened.elapsed()))
            == Err(RecvTimeoutError::Timeout)
    }

    /// Waits for its end.
    pub fn text(self) -> Result<String> {
        let text = self.reader.join().unwrap_or_else(|_| Err(anyhow!("its thread crashed")));
        text.context("cannot read standard input")
    }
}
