//! The file that `--mtp` names: a draft block alone, or a whole model that includes one.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::architectures::config_of;
use crate::weights::gguf::shards;
use crate::weights::{ARCHITECTURE_KEY, Weights, layer_of};

#[derive(Clone)]
pub struct DraftWeights {
    /// The draft block's file, whose tensors must have the model's dimensions.
    pub weights: Weights,
    /// The N of its tensors' prefix, `blk.N.`.
    pub layer: usize,
}

impl DraftWeights {
    /// Opens the file at `path` as the draft block of `model`.
    pub fn open(model: &Weights, path: &Path) -> Result<DraftWeights> {
        let (file, ours) = (path.display(), model.architecture());
        ensure!(
            config_of(model)?.takes_draft_block,
            "{file}: --mtp needs a qwen4exp model, such as Flash-Next, but {} is {ours}",
            model.name()
        );
        let weights = shards::open(path)?;
        let theirs: &str = weights.metadata().require(ARCHITECTURE_KEY).with_context(|| file.to_string())?;
        ensure!(theirs == ours, "{file}: its architecture is {theirs}, but the model's is {ours}");
        let names = weights.tensors().map(|(name, _)| name);
        let layer = names.filter(|name| name.contains(".nextn.")).filter_map(layer_of).min();
        let layer = layer.with_context(|| format!("{file}: it holds no draft block; give the model's mtp-*.gguf"))?;
        Ok(DraftWeights { weights, layer })
    }
}
