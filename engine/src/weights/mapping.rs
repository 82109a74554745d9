//! Files mapped into memory, and hints to the system about their pages.

use std::fs::File;
use std::io;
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
        // Experts are read whole and in no order, so what the system would read ahead of them is wasted.
        #[cfg(target_os = "linux")]
        let _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random);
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

    fn named(&self, error: &io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("{}: {error}", self.watched.path.display()))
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

    #[cfg(windows)]
    pub fn advise(&self, part: &[u8], hint: Hint) {
        use windows_sys::Win32::System::Memory::{PrefetchVirtualMemory, WIN32_MEMORY_RANGE_ENTRY};
        use windows_sys::Win32::System::Threading::GetCurrentProcess;
        let range =
            WIN32_MEMORY_RANGE_ENTRY { VirtualAddress: part.as_ptr().cast_mut().cast(), NumberOfBytes: part.len() };
        if let Hint::Soon = hint {
            // SAFETY: the call only reads the one entry, and starts to read pages that are mapped.
            unsafe { PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0) };
        }
    }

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

    #[cfg(unix)]
    fn read(&self, start: usize, to: &mut [u8]) -> io::Result<()> {
        std::os::unix::fs::FileExt::read_exact_at(&self.watched.file, to, start as u64)
            .map_err(|error| self.named(&error))
    }

    /// Windows lets the reads of one handle take turns, so each gets its own.
    #[cfg(windows)]
    fn read(&self, start: usize, to: &mut [u8]) -> io::Result<()> {
        use std::io::{Read, Seek};
        use std::os::windows::io::{AsRawHandle, FromRawHandle};

        use windows_sys::Win32::Foundation::{GENERIC_READ, INVALID_HANDLE_VALUE};
        use windows_sys::Win32::Storage::FileSystem::{
            FILE_SHARE_DELETE, FILE_SHARE_READ, FILE_SHARE_WRITE, ReOpenFile,
        };
        let sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
        // SAFETY: the file is open, and the new handle is owned by nothing else.
        let file = match unsafe { ReOpenFile(self.watched.file.as_raw_handle(), GENERIC_READ, sharing, 0) } {
            INVALID_HANDLE_VALUE => Err(io::Error::last_os_error()),
            // SAFETY: as above.
            handle => Ok(unsafe { File::from_raw_handle(handle) }),
        };
        let read = |mut file: File| file.seek(io::SeekFrom::Start(start as u64)).and_then(|_| file.read_exact(to));
        file.and_then(read).map_err(|error| self.named(&error))
    }

    fn release(&self, _range: Range<usize>) {
        #[cfg(unix)]
        // SAFETY: the pages of a read-only file mapping come back with the same contents when they are next read.
        let _ =
            unsafe { self.map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, _range.start, _range.len()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_gives_the_files_bytes_or_an_error_that_names_it() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("model.gguf"), "0123456789").unwrap();
        let (mapping, mut bytes) = (Mapping::open(&folder.path().join("model.gguf")).unwrap(), [0; 4]);
        mapping.advise(mapping.bytes(), Hint::Soon);
        mapping.read(3, &mut bytes).unwrap();
        assert_eq!(&bytes, b"3456");
        assert!(mapping.read(8, &mut bytes).unwrap_err().to_string().contains("model.gguf: "));
    }
}
