//! A model's metadata and tensors, from wherever it is kept, always in GGUF's terms. Internal.

mod architecture;
mod bus_error;
mod checkpoint;
pub mod config;
pub mod convert;
mod draft;
pub mod gguf;
pub mod hub;
pub mod mapping;
mod metadata;
mod progress;
mod source;
pub mod synth;
mod tensor;
mod watch;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use strata_kernels::quant::Format;

pub use architecture::Architecture;
pub use config::Config;
pub use draft::DraftWeights;
use mapping::Mapping;
pub use metadata::{Metadata, Value};
pub use source::{open, open_original};
pub use tensor::{Recipe, Tensor};
pub use watch::Watch;

/// True in a file whose weights are random.
const SYNTHETIC_KEY: &str = "strata.synthetic";
/// The name of the type or mix of types that Strata stored a file in.
const MIX_KEY: &str = "strata.mix";
const FILE_TYPE_KEY: &str = "general.file_type";
/// The n-gram table, which is looked up on the host and never loaded.
pub const NGRAM_TABLE: &str = "per_layer_token_embd.weight";

/// The values of `tokenizer.ggml.token_type`.
pub mod token_type {
    pub const NORMAL: i32 = 1;
    pub const CONTROL: i32 = 3;
    pub const USER_DEFINED: i32 = 4;
    pub const UNUSED: i32 = 5;
    pub const BYTE: i32 = 6;
}

pub struct Weights {
    name: String,
    path: PathBuf,
    metadata: Metadata,
    config: Config,
    store: Store,
}

/// Tensors by name, and the files that they lie in.
#[derive(Default)]
struct Store {
    tensors: BTreeMap<String, Tensor>,
    files: Vec<(PathBuf, Arc<Mapping>)>,
}

impl Store {
    fn map(&mut self, path: &Path) -> Result<Arc<Mapping>> {
        let mapping = Mapping::open(path)?;
        self.files.push((path.into(), mapping.clone()));
        Ok(mapping)
    }

    fn watch(&self) -> Watch {
        Watch::new(self.files.iter().map(|(_, mapping)| mapping.watched.clone()))
    }
}

impl Weights {
    fn new(name: &str, path: &Path, metadata: Metadata, store: Store) -> Result<Weights> {
        let config = check_is_model(&metadata, &store).and_then(|()| Config::read(&metadata));
        let config = config.with_context(|| path.display().to_string())?;
        Ok(Weights { name: name.into(), path: path.into(), metadata, config, store })
    }

    /// The hub id, or the name of the file or folder.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The file, its first shard, or the folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn architecture(&self) -> &'static str {
        self.config.architecture.name()
    }

    pub fn is_synthetic(&self) -> bool {
        matches!(self.metadata.get(SYNTHETIC_KEY), Ok(Some(true)))
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.store.tensors.get(name)
    }

    pub fn tensors(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.store.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    pub fn files(&self) -> &[(PathBuf, Arc<Mapping>)] {
        &self.store.files
    }

    /// Tells whether these weights' files have changed since they were opened. It keeps no page of them in memory.
    pub fn watch(&self) -> Watch {
        self.store.watch()
    }

    /// The file that holds a tensor, for messages.
    pub fn origin(&self, tensor: &Tensor) -> &Path {
        let holder = self.files().iter().find(|(_, mapping)| tensor.pieces().any(|piece| mapping.holds(piece)));
        holder.map_or(&self.path, |(path, _)| path)
    }

    pub fn file_bytes(&self) -> u64 {
        self.files().iter().map(|(_, mapping)| strata_kernels::network::Storage::bytes(&**mapping).len() as u64).sum()
    }

    /// The mix that Strata wrote, or else the format that holds the most weights.
    pub fn quantization(&self) -> String {
        // `llama-quantize` copies our key into a file of other formats, but rewrites ggml's.
        let file_type = self.metadata.get::<u32>(FILE_TYPE_KEY).ok().flatten();
        if let Ok(Some(mix)) = self.metadata.get::<&str>(MIX_KEY)
            && (file_type.is_none() || file_type == Format::from_name(mix).map(convert::file_type))
        {
            return mix.into();
        }
        let mut values = BTreeMap::new();
        for (_, tensor) in self.tensors().filter(|(name, _)| *name != NGRAM_TABLE) {
            *values.entry(tensor.format).or_insert(0) += tensor.rows() * tensor.columns();
        }
        values.into_iter().max_by_key(|(_, count)| *count).map_or("none", |(format, _)| format.name()).into()
    }
}

/// The layer that a tensor named `blk.N.…` belongs to.
pub fn layer_of(tensor_name: &str) -> Option<usize> {
    tensor_name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
}

/// Refuses the other files that are published beside a model.
fn check_is_model(metadata: &Metadata, store: &Store) -> Result<()> {
    match (metadata.get("general.type")?, metadata.get("general.architecture")?) {
        (Some("mmproj"), _) | (_, Some("clip")) => bail!("this is a vision projector; give the language model's file"),
        (Some(kind @ ("adapter" | "imatrix")), _) => bail!("this is an {kind} file; give the language model's file"),
        _ => {}
    }
    let names = || store.tensors.keys();
    let only_drafts = names().any(|name| name.contains(".nextn.")) && !names().any(|name| layer_of(name) == Some(0));
    ensure!(!only_drafts, "this is an MTP file, which holds only a draft block; give it as --mtp, beside the model");
    Ok(())
}
