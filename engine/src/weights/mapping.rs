//! Files mapped into memory, and hints to the system about their pages.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use memmap2::Mmap;
use strata_kernels::network::Storage;

use super::bus_error::Region;
use super::watch::WatchedFile;

pub struct Mapping {
    map: Mmap,
    pub(super) watched: Arc<WatchedFile>,
}

#[derive(Clone, Copy, Debug)]
pub enum Hint {
    /// Reads are scattered, so reading ahead is a waste.
    Scattered,
    /// Start reading these bytes now, without waiting for them.
    Soon,
}

impl Mapping {
    pub fn open(path: &Path) -> Result<Arc<Mapping>> {
        ensure!(path.metadata()?.is_file(), "not a regular file");
        let file = File::open(path)?;
        let status = file.metadata()?;
        // SAFETY: the mapping is read-only, and Strata replaces model files by renaming, never in place. If another
        // program writes to one, its pages stay readable, and `Watch` keeps what was computed from them from going out.
        let map = unsafe { Mmap::map(&file) }?;
        let region = Region::protect(&map);
        let watched = WatchedFile::new(path, file, &status, region).inspect_err(|_| region.retire())?;
        Ok(Arc::new(Mapping { map, watched: watched.into() }))
    }

    /// Where `part`, which this mapping holds, lies in the file.
    #[cfg(unix)]
    fn range_of(&self, part: &[u8]) -> Range<usize> {
        let start = part.as_ptr().addr() - self.map.as_ptr().addr();
        start..start + part.len()
    }

    pub fn holds(&self, part: &[u8]) -> bool {
        self.map.as_ptr_range().contains(&part.as_ptr())
    }

    /// `part` lies in this mapping. A hint that the system refuses only costs speed.
    #[cfg(unix)]
    pub fn advise(&self, part: &[u8], hint: Hint) {
        let advice = match hint {
            Hint::Scattered => memmap2::Advice::Random,
            Hint::Soon => memmap2::Advice::WillNeed,
        };
        let _ = self.map.advise_range(advice, self.range_of(part).start, part.len());
    }

    #[cfg(not(unix))]
    pub fn advise(&self, _part: &[u8], _hint: Hint) {}

    /// Drops `part` from the system's cache of files, so that its next read goes to the disk.
    #[cfg(target_os = "linux")]
    pub fn evict(&self, part: &[u8]) -> Result<()> {
        let range = self.range_of(part);
        // The system keeps pages that are mapped or not yet written.
        self.release(range.clone());
        self.watched.file.sync_data()?;
        let length = std::num::NonZero::new(range.len() as u64);
        Ok(rustix::fs::fadvise(&self.watched.file, range.start as u64, length, rustix::fs::Advice::DontNeed)?)
    }

    #[cfg(not(target_os = "linux"))]
    pub fn evict(&self, _part: &[u8]) -> Result<()> {
        anyhow::bail!("only Linux can drop part of a file from its cache")
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.watched.region.retire();
    }
}

impl Storage for Mapping {
    fn bytes(&self) -> &[u8] {
        &self.map
    }

    fn release(&self, _range: Range<usize>) {
        #[cfg(unix)]
        // SAFETY: the pages of a read-only file mapping come back with the same contents when they are next read.
        let _ =
            unsafe { self.map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, _range.start, _range.len()) };
    }
}
