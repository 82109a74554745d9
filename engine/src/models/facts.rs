//! What the rest of the engine needs to know about a model.

use super::config::{Config, Layer};
use crate::weights::{NGRAM_TABLE, Weights, layer_of};

#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub architecture: String,
    pub layers: usize,
    pub vocabulary: usize,
    pub trained_context: usize,
    /// The model has state outside the KV pages, so a sequence can go back only to a checkpoint.
    pub recurrent: bool,
    pub has_experts: bool,
    /// A token takes about one expert in so many; 0 without experts.
    pub sparsity: usize,
    /// A draft block was loaded with the model.
    pub has_draft_block: bool,
    /// The number of weights, without the n-gram table and draft blocks.
    pub parameters: u64,
    /// The bytes of the weights that decoding one token reads: all dense ones, the head, and the chosen experts.
    pub bytes_per_token: u64,
    pub ngram_table_bytes: u64,
}

impl Facts {
    pub(super) fn of(weights: &Weights, config: &Config, vocabulary: usize) -> Facts {
        let mut facts = Facts {
            architecture: config.architecture.into(),
            layers: config.layers.len(),
            vocabulary,
            trained_context: config.trained_context,
            recurrent: config.ngram.is_some()
                || config.layers.iter().any(|layer| !matches!(layer, Layer::Attention(None))),
            has_experts: config.experts.is_some(),
            sparsity: config.experts.map_or(0, |experts| experts.count / experts.chosen),
            ..Facts::default()
        };
        for (name, tensor) in weights.tensors().filter(|(name, _)| layer_of(name) < Some(config.layers.len())) {
            let bytes = tensor.byte_count() as u64;
            if name == NGRAM_TABLE {
                facts.ngram_table_bytes = bytes;
                continue;
            }
            facts.parameters += (tensor.rows() * tensor.columns()) as u64;
            facts.bytes_per_token += match config.experts {
                Some(experts) if name.contains("_exps.") => bytes / experts.count as u64 * experts.chosen as u64,
                _ if name == "token_embd.weight" && weights.tensor("output.weight").is_some() => 0,
                _ => bytes,
            };
        }
        facts
    }
}
