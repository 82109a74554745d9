//! Writes a GGUF file on all cores. The file appears whole or not at all.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::num::NonZero;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use anyhow::{Context, Result, ensure};

use super::{ARRAY_TYPE, DEFAULT_ALIGNMENT, MAGIC, STRING_TYPE};
use crate::progress::Progress;
use crate::weights::metadata::{Metadata, Value};
use crate::weights::tensor::Recipe;

/// Returns the size of the written file, in bytes.
pub fn write(path: &Path, metadata: &Metadata, tensors: &[Recipe]) -> Result<u64> {
    write_if(path, metadata, tensors, || Ok(()))
}

/// As [`write`], but `may_appear` has the last word once all is written.
pub fn write_if(
    path: &Path,
    metadata: &Metadata,
    tensors: &[Recipe],
    may_appear: impl Fn() -> Result<()>,
) -> Result<u64> {
    replace(path, metadata, tensors, may_appear).with_context(|| format!("cannot write {}", path.display()))
}

fn replace(path: &Path, metadata: &Metadata, tensors: &[Recipe], may_appear: impl Fn() -> Result<()>) -> Result<u64> {
    let path = path.canonicalize().unwrap_or_else(|_| path.into());
    ensure!(path.is_file() || !path.exists(), "it is not a regular file");
    // A fixed name, so that what a killed run leaves behind is reused by the next. Browsers own `.part`.
    let partial = path.with_added_extension("strata-part");
    ensure!(!partial.is_symlink(), "{} is a link; delete it", partial.display());
    let file = File::options().write(true).create(true).truncate(false).open(&partial)?;
    // A writer that has just ended has renamed the file that is open here.
    let taken = matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock)) || !partial.exists();
    ensure!(!taken, "another process is writing it");
    let progress = Progress::new("writing", &path, tensors.iter().map(|tensor| tensor.byte_count() as u64).sum());
    let finish = || {
        let size = fill(&file, &partial, metadata, tensors, &progress)?;
        file.sync_all()?;
        may_appear()?;
        fs::rename(&partial, &path)?;
        Ok(size)
    };
    finish().inspect_err(|_| drop(fs::remove_file(&partial)))
}

fn fill(mut file: &File, path: &Path, metadata: &Metadata, tensors: &[Recipe], progress: &Progress) -> io::Result<u64> {
    let header = header(metadata, tensors);
    let (mut batches, mut position) = (Vec::new(), header.len());
    for tensor in tensors {
        batches.extend(tensor.batches().map(|rows| (tensor, position + rows.start * tensor.row_bytes(), rows)));
        position += tensor.byte_count().next_multiple_of(DEFAULT_ALIGNMENT);
    }
    file.set_len(0)?;
    file.write_all(&header)?;
    file.set_len(position as u64)?;

    let next = AtomicUsize::new(0);
    let work = || -> io::Result<()> {
        let mut file = File::options().write(true).open(path)?;
        let mut bytes = Vec::new();
        while let Some((tensor, position, rows)) = batches.get(next.fetch_add(1, Ordering::Relaxed)) {
            bytes.resize(rows.len() * tensor.row_bytes(), 0);
            (tensor.fill)(rows.clone(), &mut bytes);
            file.seek(SeekFrom::Start(*position as u64))?;
            file.write_all(&bytes)?;
            progress.advance(bytes.len() as u64);
        }
        Ok(())
    };
    let stop_the_others = |_: &io::Error| next.store(batches.len(), Ordering::Relaxed);
    thread::scope(|scope| {
        let threads = thread::available_parallelism().map_or(1, NonZero::get);
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(|| work().inspect_err(stop_the_others))).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("a writer panicked"))
    })?;
    Ok(position as u64)
}

fn header(metadata: &Metadata, tensors: &[Recipe]) -> Vec<u8> {
    let mut header = Header(MAGIC.to_vec());
    header.u32(3).u64(tensors.len()).u64(metadata.iter().len());
    for (key, value) in metadata.iter() {
        header.string(key).value(value);
    }
    let mut offset = 0;
    for tensor in tensors {
        header.string(&tensor.name).u32(tensor.dims.len() as u32);
        for dim in &tensor.dims {
            header.u64(*dim);
        }
        header.u32(tensor.format.ggml_id()).u64(offset);
        offset += tensor.byte_count().next_multiple_of(DEFAULT_ALIGNMENT);
    }
    header.0.resize(header.0.len().next_multiple_of(DEFAULT_ALIGNMENT), 0);
    header.0
}

struct Header(Vec<u8>);

impl Header {
    fn bytes(&mut self, bytes: &[u8]) -> &mut Header {
        self.0.extend_from_slice(bytes);
        self
    }

    fn u32(&mut self, number: u32) -> &mut Header {
        self.bytes(&number.to_le_bytes())
    }

    fn u64(&mut self, number: usize) -> &mut Header {
        self.bytes(&(number as u64).to_le_bytes())
    }

    fn string(&mut self, text: &str) -> &mut Header {
        self.u64(text.len()).bytes(text.as_bytes())
    }

    fn value(&mut self, value: &Value) -> &mut Header {
        match value {
            Value::Number(scalar, bytes) => self.u32(*scalar as u32).bytes(bytes),
            Value::Numbers(scalar, bytes) => {
                self.u32(ARRAY_TYPE).u32(*scalar as u32).u64(bytes.len() / scalar.bytes()).bytes(bytes)
            }
            Value::Text(text) => self.u32(STRING_TYPE).string(text),
            Value::Texts(texts) => texts
                .iter()
                .fold(self.u32(ARRAY_TYPE).u32(STRING_TYPE).u64(texts.len()), |this, text| this.string(text)),
        }
    }
}
