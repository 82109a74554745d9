//! The safetensors files of a folder, mapped.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use strata_kernels::network::Bytes;
use strata_kernels::quant::Format;

use super::read_json;
use crate::weights::Store;
use crate::weights::folder::{has_extension, list};
use crate::weights::tensor::Tensor;

pub const INDEX: &str = "model.safetensors.index.json";

/// The language model's tensors under the names that `transformers` gives them, less the prefixes `model.` and
/// `language_model.`.
#[derive(Default)]
pub struct SafetensorsModel {
    pub tensors: BTreeMap<String, Tensor>,
    /// The vision encoder's, less the prefix `visual.`.
    pub visual: BTreeMap<String, Tensor>,
    /// Tensors of 64-bit integers, which hold constants and not weights.
    pub integers: BTreeMap<String, Vec<u64>>,
}

/// The files that hold the weights: those that the index in `folder` names, or else the one that needs no index.
pub fn weight_files(folder: &Path) -> Result<BTreeSet<String>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let path = folder.join(INDEX);
    if !path.exists() {
        return Ok(["model.safetensors".into()].into());
    }
    Ok(read_json::<Index>(&path)?.weight_map.into_values().collect())
}

/// Maps the files of `folder` into `store`.
pub(crate) fn read(folder: &Path, store: &mut Store) -> Result<SafetensorsModel> {
    let mut paths: Vec<_> = weight_files(folder)?.iter().map(|name| folder.join(name)).collect();
    if !folder.join(INDEX).exists() && !paths[0].exists() {
        paths = list(folder)?.into_iter().filter(|path| has_extension(path, "safetensors")).collect();
    }
    let mut model = SafetensorsModel::default();
    for path in paths {
        ensure!(path.exists(), "{}: this part of the checkpoint is missing", path.display());
        let added = store.map(&path).and_then(|mapping| model.add(&Bytes::new(mapping)));
        store.watch().vouch_for(added.with_context(|| path.display().to_string()))?;
    }
    Ok(model)
}

impl SafetensorsModel {
    fn add(&mut self, file: &Bytes) -> Result<()> {
        ensure!(!file.starts_with(b"version https://git-lfs"), "this is a Git LFS pointer; run `git lfs pull`");
        let (header_bytes, header) = SafeTensors::read_metadata(file).map_err(|error| match error {
            SafeTensorError::MetadataIncompleteBuffer | SafeTensorError::InvalidHeaderLength => {
                anyhow!("the file is cut off or damaged: its size disagrees with its header; download it again")
            }
            other => anyhow!("not a safetensors file: {other}"),
        })?;
        let data = file.slice(size_of::<u64>() + header_bytes..file.len());
        for (full_name, info) in header.tensors() {
            let name = full_name.trim_start_matches("model.").trim_start_matches("language_model.");
            if name.starts_with("mtp.") || name.ends_with("rotary_emb.inv_freq") {
                continue;
            }
            let bytes = data.slice(info.data_offsets.0..info.data_offsets.1);
            ensure!(!bytes.is_empty() && !info.shape.is_empty(), "tensor {full_name:?} has the shape {:?}", info.shape);
            let format = match info.dtype {
                Dtype::F32 => Format::F32,
                Dtype::F16 => Format::F16,
                Dtype::BF16 => Format::BF16,
                Dtype::I64 => {
                    self.integers
                        .insert(name.into(), bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect());
                    continue;
                }
                other => {
                    bail!("tensor {full_name:?} has the unknown tensor type {other}; Strata reads F32, F16 and BF16")
                }
            };
            let dims = info.shape.iter().rev().copied().collect();
            let (tensors, name) =
                name.strip_prefix("visual.").map_or((&mut self.tensors, name), |name| (&mut self.visual, name));
            let earlier = tensors.insert(name.into(), Tensor::new(dims, format, bytes));
            ensure!(earlier.is_none(), "tensor {full_name:?} is also in another file of the folder");
        }
        Ok(())
    }
}
