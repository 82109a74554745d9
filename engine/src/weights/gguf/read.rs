//! Reads one GGUF file. Every count is checked before anything is allocated for it.

use anyhow::{Context, Result, anyhow, bail, ensure};
use strata_kernels::network::Bytes;
use strata_kernels::quant::Format;

use super::{ARRAY_TYPE, DEFAULT_ALIGNMENT, MAGIC, STRING_TYPE};
use crate::weights::metadata::{Metadata, Scalar, Value};
use crate::weights::tensor::Tensor;

const MAX_HEADER_BYTES: usize = 256 << 20;
const MAX_ENTRIES: usize = 1 << 16;
const MAX_ARRAY_LENGTH: usize = 1 << 22;
const MAX_NAME_BYTES: usize = 1 << 10;
const MAX_STRING_BYTES: usize = 64 << 20;
const MAX_RANK: u32 = 4;
const MAX_TENSOR_VALUES: usize = 1 << 44;

pub struct Contents {
    pub metadata: Metadata,
    pub tensors: Vec<(String, Tensor)>,
}

struct Entry {
    name: String,
    dims: Vec<usize>,
    format: Format,
    offset: usize,
}

impl Entry {
    fn size(&self) -> usize {
        self.format.row_bytes(self.dims.iter().product())
    }
}

pub fn parse(file: &Bytes) -> Result<Contents> {
    ensure!(file.starts_with(MAGIC), "not a GGUF file: {}", what_instead(file));
    let mut header = Header { bytes: file, position: MAGIC.len() };
    let version = header.u32()?;
    ensure!(!matches!(version.swap_bytes(), 2 | 3), "big-endian GGUF files are not supported");
    ensure!(matches!(version, 2 | 3), "GGUF version {version} is not supported, only 2 and 3");
    let tensor_count = header.count("tensors", MAX_ENTRIES)?;
    let key_count = header.count("keys", MAX_ENTRIES)?;

    let mut metadata = Metadata::default();
    for _ in 0..key_count {
        let key = header.name()?;
        let value = header.value().with_context(|| format!("key {key}"))?;
        metadata.set(key, value);
    }
    let mut entries = (0..tensor_count).map(|_| header.entry()).collect::<Result<Vec<_>>>()?;
    entries.sort_by_key(|entry| entry.offset);

    let alignment = metadata.get::<u32>("general.alignment")?.map_or(DEFAULT_ALIGNMENT, |value| value as usize);
    ensure!(alignment.is_power_of_two(), "general.alignment is {alignment}, which is not a power of two");
    let data_start = header.position.next_multiple_of(alignment);
    check_layout(&entries, alignment, data_start, file.len())?;
    let tensors = entries.into_iter().map(|entry| {
        let start = data_start + entry.offset;
        let bytes = file.slice(start..start + entry.size());
        (entry.name, Tensor::new(entry.dims, entry.format, bytes))
    });
    Ok(Contents { metadata, tensors: tensors.collect() })
}

fn what_instead(file: &[u8]) -> &'static str {
    let start = String::from_utf8_lossy(&file[..file.len().min(256)]);
    let start = start.trim_start_matches('\u{feff}').trim_start();
    if file.is_empty() {
        "it is empty"
    } else if start.starts_with('<') {
        "it is a web page; download the file itself, not the page that shows it"
    } else if start.starts_with("version https://git-lfs") {
        "it is a Git LFS pointer; run `git lfs pull`"
    } else {
        "it does not begin with the letters GGUF"
    }
}

/// Tensors follow each other with only padding between them, which exposes a type id that means something else here.
fn check_layout(entries: &[Entry], alignment: usize, data_start: usize, file_bytes: usize) -> Result<()> {
    for pair in entries.windows(2) {
        let (Entry { name, format, .. }, size) = (&pair[0], pair[0].size());
        let room = pair[1].offset - pair[0].offset;
        ensure!(
            room == size.next_multiple_of(alignment),
            "tensor {name} takes {size} bytes as {format}, but the offsets give it {room}; \
             the file is damaged, or was written by a fork whose {format} differs from ggml's"
        );
    }
    if let Some(last) = entries.last() {
        let needed = data_start.saturating_add(last.offset).saturating_add(last.size());
        ensure!(needed <= file_bytes, "the file is cut off: it has {file_bytes} of {needed} bytes; download it again");
    }
    Ok(())
}

struct Header<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl<'a> Header<'a> {
    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        let end = self.position + count;
        ensure!(end <= MAX_HEADER_BYTES, "the header is longer than the limit of {} MiB", MAX_HEADER_BYTES >> 20);
        let taken = self.bytes.get(self.position..end).ok_or_else(|| {
            anyhow!("the file is cut off inside its header, after {} bytes; download it again", self.bytes.len())
        })?;
        self.position = end;
        Ok(taken)
    }

    fn u32(&mut self) -> Result<u32> {
        Ok(u32::from_le_bytes(self.take(4)?.try_into()?))
    }

    fn u64(&mut self) -> Result<usize> {
        Ok(u64::from_le_bytes(self.take(8)?.try_into()?).try_into()?)
    }

    fn count(&mut self, what: &str, limit: usize) -> Result<usize> {
        let count = self.u64()?;
        ensure!(count <= limit, "the header claims {count} {what}, and the limit is {limit}; the file is damaged");
        Ok(count)
    }

    fn string(&mut self, limit: usize) -> Result<String> {
        let length = self.count("bytes in a string", limit)?;
        Ok(String::from_utf8_lossy(self.take(length)?).into_owned())
    }

    /// Names appear in messages, which must stay one line.
    fn name(&mut self) -> Result<String> {
        let name = self.string(MAX_NAME_BYTES)?;
        ensure!(!name.contains(char::is_control), "the name {name:?} has control characters; the file is damaged");
        Ok(name)
    }

    fn value(&mut self) -> Result<Value> {
        let scalar = |id| Scalar::from_id(id).ok_or_else(|| anyhow!("unknown value type {id}"));
        match self.u32()? {
            STRING_TYPE => Ok(Value::Text(self.string(MAX_STRING_BYTES)?)),
            ARRAY_TYPE => match (self.u32()?, self.count("elements in an array", MAX_ARRAY_LENGTH)?) {
                (STRING_TYPE, length) => {
                    Ok(Value::Texts((0..length).map(|_| self.string(MAX_STRING_BYTES)).collect::<Result<_>>()?))
                }
                (ARRAY_TYPE, _) => bail!("nested arrays are not supported"),
                (id, length) => Ok(Value::Numbers(scalar(id)?, self.take(length * scalar(id)?.bytes())?.to_vec())),
            },
            id => Ok(Value::Number(scalar(id)?, self.take(scalar(id)?.bytes())?.to_vec())),
        }
    }

    fn entry(&mut self) -> Result<Entry> {
        let name = self.name()?;
        let rank = self.u32()?;
        ensure!(rank <= MAX_RANK, "tensor {name} claims {rank} dimensions; the file is damaged");
        let mut dims = (0..rank).map(|_| self.u64()).collect::<Result<Vec<_>>>()?;
        dims.resize(dims.len().max(1), 1);
        let values = dims.iter().fold(1usize, |product, dim| product.saturating_mul(*dim));
        ensure!(
            (1..=MAX_TENSOR_VALUES).contains(&values),
            "tensor {name} claims the shape {dims:?}; the file is damaged"
        );
        let id = self.u32()?;
        let format =
            Format::from_ggml_id(id).ok_or_else(|| anyhow!("tensor {name} has the unknown tensor type {id}"))?;
        ensure!(
            dims[0].is_multiple_of(format.block_values()),
            "tensor {name} has rows of {} values, which are not whole blocks of {format}",
            dims[0]
        );
        Ok(Entry { name, dims, format, offset: self.u64()? })
    }
}
