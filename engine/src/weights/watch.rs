//! Notices that a mapped file was written to, after which nothing that was computed from it can be trusted.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};

use super::bus_error::Region;

/// The files of a model, as they were when it was opened. It follows the open files and not their names, so a file
/// that is renamed, deleted or replaced by a rename has not changed.
#[derive(Clone, Default)]
pub struct Watch(Vec<Arc<WatchedFile>>);

impl Watch {
    pub(super) fn new(files: impl IntoIterator<Item = Arc<WatchedFile>>) -> Watch {
        Watch(files.into_iter().collect())
    }

    /// Watches these files and those of `other` together.
    pub fn and(mut self, other: Watch) -> Watch {
        self.0.extend(other.0);
        self
    }

    /// Of the files as they were opened.
    pub fn stamps(&self) -> Vec<Stamp> {
        self.0.iter().map(|file| file.stamp).collect()
    }

    /// Fails with the name of a file that has changed. Call it after the work that read the files, and before its
    /// results go out. It costs one `fstat` for each file.
    pub fn check(&self) -> Result<()> {
        self.0.iter().try_for_each(|file| file.check().with_context(|| file.path.display().to_string()))
    }

    /// The `outcome` of work that read the files, unless one has changed, which also explains any error of that work.
    pub fn vouch_for<T>(&self, outcome: Result<T>) -> Result<T> {
        self.check().and(outcome)
    }
}

/// Tells one version of a file from another, without reading it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    size: u64,
    written: Option<SystemTime>,
    /// The inode's time of change, in seconds and nanoseconds, which no program can set back.
    #[cfg(unix)]
    changed: (i64, i64),
}

impl Stamp {
    pub fn of(status: &fs::Metadata) -> Stamp {
        #[cfg(unix)]
        use std::os::unix::fs::MetadataExt;
        Stamp {
            size: status.len(),
            written: status.modified().ok(),
            #[cfg(unix)]
            changed: (status.ctime(), status.ctime_nsec()),
        }
    }
}

pub(super) struct WatchedFile {
    pub path: PathBuf,
    pub file: File,
    pub region: &'static Region,
    stamp: Stamp,
    #[cfg(unix)]
    sample: sample::Sample,
}

impl WatchedFile {
    /// `status` was taken before the file was mapped as `region`.
    pub fn new(path: &Path, file: File, status: &fs::Metadata, region: &'static Region) -> io::Result<WatchedFile> {
        Ok(WatchedFile {
            #[cfg(unix)]
            sample: sample::Sample::take(&file, status)?,
            path: path.into(),
            file,
            region,
            stamp: Stamp::of(status),
        })
    }

    fn check(&self) -> Result<()> {
        const UNREADABLE: &str = "the file can no longer be read";
        let status = self.file.metadata().context(UNREADABLE)?;
        let same = (status.len(), status.modified().ok()) == (self.stamp.size, self.stamp.written);
        #[cfg(unix)]
        let same = same && self.sample.still_holds(&self.file, &status).context(UNREADABLE)?;
        if !same {
            bail!("the file was changed while it was in use; start again, and replace a model only by renaming");
        }
        ensure!(!self.region.has_faulted(), "{UNREADABLE}: it was cut short, or its disk failed");
        Ok(())
    }
}

/// `cp -p` of a model of the same size and date shows only in the time of the inode's last change. But a rename, a new
/// link or `chmod` moves that time too, so a sample of the contents decides.
#[cfg(unix)]
mod sample {
    use std::fs::{File, Metadata};
    use std::io;
    use std::os::unix::fs::{FileExt, MetadataExt};
    use std::sync::Mutex;

    const PIECES: u64 = 64;
    const PIECE_BYTES: u64 = 1024;

    pub struct Sample {
        bytes: Vec<u8>,
        /// The inode's time of change when the bytes last matched, in seconds and nanoseconds.
        matched_at: Mutex<(i64, i64)>,
    }

    impl Sample {
        pub fn take(file: &File, status: &Metadata) -> io::Result<Sample> {
            Ok(Sample { bytes: read(file, status.len())?, matched_at: (status.ctime(), status.ctime_nsec()).into() })
        }

        pub fn still_holds(&self, file: &File, status: &Metadata) -> io::Result<bool> {
            let (mut matched_at, now) =
                (self.matched_at.lock().expect("no holder panics"), (status.ctime(), status.ctime_nsec()));
            let holds = *matched_at == now || read(file, status.len())? == self.bytes;
            if holds {
                *matched_at = now;
            }
            Ok(holds)
        }
    }

    /// Pieces at even steps, from the first byte to the last.
    fn read(file: &File, size: u64) -> io::Result<Vec<u8>> {
        let (length, mut bytes) = (PIECE_BYTES.min(size), Vec::new());
        for piece in 0..PIECES {
            let start = bytes.len();
            bytes.resize(start + length as usize, 0);
            file.read_exact_at(&mut bytes[start..], (size - length) * piece / (PIECES - 1))?;
        }
        Ok(bytes)
    }
}
