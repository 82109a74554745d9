//! The checksums that the hub lists for its files.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use crate::progress::Progress;

/// A file's checksum, in hexadecimal digits.
#[derive(Clone, Copy)]
pub enum Checksum<'a> {
    /// The SHA-256 of a large file, which lies in Git LFS.
    Sha256(&'a str),
    /// Git's name for the contents of a small file.
    GitBlob(&'a str),
}

impl<'a> Checksum<'a> {
    /// `None` for text that is no checksum, such as the asterisks behind which the hub hides a gated model's sums.
    pub fn sha256(text: &'a str) -> Option<Self> {
        is_hex(text, 64).then_some(Self::Sha256(text))
    }

    pub fn git_blob(text: &'a str) -> Option<Self> {
        is_hex(text, 40).then_some(Self::GitBlob(text))
    }

    /// `shown` is the file's name in the progress bar.
    pub fn matches(self, path: &Path, shown: &Path) -> io::Result<bool> {
        let mut input = File::open(path)?;
        let size = input.metadata()?.len();
        let (digits, algorithm, prefix) = match self {
            Self::Sha256(digits) => (digits, &SHA256, String::new()),
            Self::GitBlob(digits) => (digits, &SHA1_FOR_LEGACY_USE_ONLY, format!("blob {size}\0")),
        };
        let (mut hash, mut buffer) = (Context::new(algorithm), vec![0; 1 << 20]);
        hash.update(prefix.as_bytes());
        let progress = Progress::new("checking", shown, size);
        while let count @ 1.. = input.read(&mut buffer)? {
            hash.update(&buffer[..count]);
            progress.advance(count as u64);
        }
        let found: String = hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(found.eq_ignore_ascii_case(digits))
    }
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}
