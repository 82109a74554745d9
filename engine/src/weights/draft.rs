//! The file that `--mtp` names: a draft block alone, or a whole model that includes one.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::gguf::shards;
use super::{Architecture, Weights, layer_of};

pub struct DraftWeights {
    /// With the model's dimensions, which its tensors must have.
    pub weights: Weights,
    /// The N of its tensors' prefix, `blk.N.`.
    pub layer: usize,
}

impl Weights {
    pub fn open_draft(&self, path: &Path) -> Result<DraftWeights> {
        let (file, ours) = (path.display(), self.architecture());
        ensure!(
            self.config.architecture == Architecture::Qwen4Exp,
            "{file}: --mtp needs a qwen4exp model, such as Flash-Next, but {} is {ours}",
            self.name
        );
        let (_, metadata, store) = shards::read_set(path)?;
        let theirs: &str = metadata.require("general.architecture").with_context(|| file.to_string())?;
        ensure!(theirs == ours, "{file}: its architecture is {theirs}, but the model's is {ours}");
        let layer =
            store.tensors.keys().filter(|name| name.contains(".nextn.")).filter_map(|name| layer_of(name)).min();
        let layer = layer.with_context(|| format!("{file}: it holds no draft block; give the model's mtp-*.gguf"))?;
        let (name, config) = (self.name.clone(), self.config.clone());
        Ok(DraftWeights { weights: Weights { name, path: path.into(), metadata, config, store }, layer })
    }
}
