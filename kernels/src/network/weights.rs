//! Weights as views of the bytes that a file holds.

use std::ops::{Deref, Range};
use std::sync::Arc;
use std::{fmt, io};

use crate::quant::Format;

/// Owns bytes at a fixed address, such as a mapped file.
pub trait Storage: Send + Sync {
    fn bytes(&self) -> &[u8];

    /// A hint that `range` has been copied elsewhere, so its pages may leave RAM. It stays readable.
    fn release(&self, _range: Range<usize>) {}

    /// Fills `to` with the bytes from `start` on. A file is read by one request, whose failure names it.
    fn read(&self, start: usize, to: &mut [u8]) -> io::Result<()> {
        to.copy_from_slice(&self.bytes()[start..][..to.len()]);
        Ok(())
    }
}

impl Storage for Vec<u8> {
    fn bytes(&self) -> &[u8] {
        self
    }
}

/// A part of a [`Storage`], cheap to clone.
#[derive(Clone)]
pub struct Bytes {
    storage: Arc<dyn Storage>,
    range: Range<usize>,
}

impl Bytes {
    pub fn new(storage: Arc<dyn Storage>) -> Bytes {
        Bytes { range: 0..storage.bytes().len(), storage }
    }

    /// Panics if `range` is not inside these bytes.
    pub fn slice(&self, range: Range<usize>) -> Bytes {
        assert!(range.start <= range.end && range.end <= self.range.len(), "{range:?} is outside {self:?}");
        Bytes { storage: self.storage.clone(), range: self.range.start + range.start..self.range.start + range.end }
    }

    /// Equal for two views of the same memory, such as an embedding and the head that is tied to it.
    pub fn identity(&self) -> (usize, usize) {
        (self.as_ptr().addr(), self.len())
    }

    /// See [`Storage::release`].
    pub fn release(&self) {
        self.storage.release(self.range.clone());
    }

    /// Copies them to the start of `to`: see [`Storage::read`].
    pub fn read(&self, to: &mut [u8]) -> io::Result<()> {
        self.storage.read(self.range.start, &mut to[..self.range.len()])
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Bytes {
        Bytes::new(Arc::new(bytes))
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.storage.bytes()[self.range.clone()]
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} bytes", self.range.len())
    }
}

/// Small weights, such as a norm's, always in f32.
pub type Vector = Arc<[f32]>;

/// `[rows, columns]` with each row contiguous. It maps `columns` inputs to `rows` outputs.
/// `columns` is a multiple of 32 and of the format's block; `rows` is any number.
#[derive(Clone, Debug)]
pub struct Matrix {
    pub bytes: Bytes,
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
}

impl Matrix {
    pub fn row_bytes(&self) -> usize {
        self.format.row_bytes(self.columns)
    }

    pub fn row(&self, row: usize) -> &[u8] {
        &self.bytes[row * self.row_bytes()..][..self.row_bytes()]
    }

    /// One of the matrices that a merged tensor holds.
    pub fn slice_rows(&self, rows: Range<usize>) -> Matrix {
        let bytes = self.bytes.slice(rows.start * self.row_bytes()..rows.end * self.row_bytes());
        Matrix { bytes, format: self.format, rows: rows.len(), columns: self.columns }
    }
}

/// One `[rows, columns]` matrix for each expert. Expert `e` starts `e * stride` bytes in.
#[derive(Clone, Debug)]
pub struct Stack {
    pub bytes: Bytes,
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
    pub count: usize,
    /// More than [`Stack::expert_bytes`] where a file interleaves gate and up.
    pub stride: usize,
}

impl Stack {
    pub fn expert_bytes(&self) -> usize {
        self.rows * self.format.row_bytes(self.columns)
    }

    pub fn expert(&self, expert: usize) -> Matrix {
        let start = expert * self.stride;
        let bytes = self.bytes.slice(start..start + self.expert_bytes());
        Matrix { bytes, format: self.format, rows: self.rows, columns: self.columns }
    }
}
