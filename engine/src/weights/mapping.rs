//! Files mapped into memory, and hints to the system about their pages.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use memmap2::Mmap;
use strata_kernels::network::Storage;

pub struct Mapping(Mmap);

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
        // SAFETY: the mapping is read-only, and Strata replaces model files by renaming, never in place. That no other
        // program changes a model while it runs is a documented limit.
        Ok(Arc::new(Mapping(unsafe { Mmap::map(&File::open(path)?) }?)))
    }

    pub fn holds(&self, part: &[u8]) -> bool {
        self.0.as_ptr_range().contains(&part.as_ptr())
    }

    /// `part` lies in this mapping. A hint that the system refuses only costs speed.
    #[cfg(unix)]
    pub fn advise(&self, part: &[u8], hint: Hint) {
        let advice = match hint {
            Hint::Scattered => memmap2::Advice::Random,
            Hint::Soon => memmap2::Advice::WillNeed,
        };
        let _ = self.0.advise_range(advice, part.as_ptr().addr() - self.0.as_ptr().addr(), part.len());
    }

    #[cfg(not(unix))]
    pub fn advise(&self, _part: &[u8], _hint: Hint) {}
}

impl Storage for Mapping {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn release(&self, _range: Range<usize>) {
        #[cfg(unix)]
        // SAFETY: the pages of a read-only file mapping come back with the same contents when they are next read.
        let _ =
            unsafe { self.0.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, _range.start, _range.len()) };
    }
}
