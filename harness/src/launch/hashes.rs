//! Hashes that tell one file from another.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use sha2::{Digest, Sha256};

use crate::plan::NotedFile;
use crate::record::hex;

/// A file's size, and when it was last written.
type Stamp = (u64, SystemTime);

/// The SHA-256 of whole files. One is read again only if its stamp has changed.
#[derive(Default)]
pub struct Hashes(Mutex<HashMap<PathBuf, (Stamp, String)>>);

impl Hashes {
    pub fn of(&self, path: &Path) -> Option<String> {
        let file = File::open(path).ok()?;
        let metadata = file.metadata().ok()?;
        let stamp = (metadata.len(), metadata.modified().ok()?);
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if known.get(path).is_none_or(|(earlier, _)| *earlier != stamp) {
            let mut hasher = Sha256::new();
            feed(&mut hasher, file).ok()?;
            known.insert(path.into(), (stamp, hex(&hasher.finalize())));
        }
        Some(known[path].1.clone())
    }
}

/// A fingerprint covers this much at each end of a file.
const END_BYTES: u64 = 16 << 20;

/// `None` for anything but a plain file that can be read.
pub fn note_file(path: &Path) -> Option<NotedFile> {
    let metadata = path.metadata().ok().filter(std::fs::Metadata::is_file)?;
    let written = metadata.modified().ok().filter(|_| metadata.len() > 2 * END_BYTES);
    Some(NotedFile { path: path.into(), bytes: metadata.len(), fingerprint: fingerprint(path)?, written })
}

/// See [`crate::record::Model::fingerprint`].
pub fn fingerprint(path: &Path) -> Option<String> {
    let (mut file, mut hasher) = (File::open(path).ok()?, Sha256::new());
    feed(&mut hasher, (&file).take(END_BYTES)).ok()?;
    file.seek(SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(END_BYTES))).ok()?;
    feed(&mut hasher, file).ok()?;
    Some(hex(&hasher.finalize()))
}

fn feed(hasher: &mut Sha256, mut source: impl Read) -> std::io::Result<()> {
    let mut buffer = vec![0; 1 << 20];
    loop {
        match source.read(&mut buffer)? {
            0 => return Ok(()),
            read => hasher.update(&buffer[..read]),
        }
    }
}
