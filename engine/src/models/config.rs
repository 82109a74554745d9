//! A model's dimensions and the form of its blocks. Everything after an architecture's own file reads only this.

use strata_kernels::network::{Activation, Pairing};

/// The most tokens in an n-gram.
pub const MAX_NGRAM: usize = 8;

#[derive(Clone, Debug)]
pub struct Config {
    /// The architecture's name, for messages and as the prefix of its keys. No code may branch on it.
    pub architecture: &'static str,
    /// The model's layers, without the draft blocks that may follow them in a file.
    pub layers: Vec<Layer>,
    pub width: usize,
    pub trained_context: usize,
    pub epsilon: f32,
    pub attention: AttentionConfig,
    /// The inner width of the dense feed-forward block, or of one routed expert.
    pub feed_forward_width: usize,
    pub experts: Option<ExpertsConfig>,
    /// The name of the norm before a layer's feed-forward block.
    pub feed_forward_norm: &'static str,
    pub hyper_connections: Option<HyperConnectionsConfig>,
    pub ngram: Option<NgramConfig>,
    /// Whether `--mtp` can add a draft block.
    pub takes_draft_block: bool,
    pub embedding_scale: f32,
    pub residual_scale: f32,
    /// The logits are divided by this.
    pub logit_scale: f32,
}

#[derive(Clone, Copy, Debug)]
pub enum Layer {
    Attention(Option<IndexerConfig>),
    DeltaNet(DeltaNetConfig),
}

#[derive(Clone, Debug)]
pub struct AttentionConfig {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_width: usize,
    pub scale: f32,
    /// The leading values of a head that the rope turns.
    pub rotated: usize,
    pub rope_base: f32,
    pub rope_scaling: RopeScaling,
    pub form: AttentionForm,
}

/// The choices in attention that no key records.
#[derive(Clone, Copy, Debug)]
pub struct AttentionForm {
    /// Which two values of a head the rope turns together, in a GGUF file's order.
    pub pairing: Pairing,
    /// Each head of the queries and keys is normed before the rope.
    pub head_norms: bool,
    /// The query matrix has twice the rows, and the added half gates the output.
    pub output_gate: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum RopeScaling {
    Linear { factor: f32 },
    Yarn { factor: f32, original_context: usize, fast_turns: f32, slow_turns: f32, attention_factor: f32 },
}

#[derive(Clone, Copy, Debug)]
pub struct IndexerConfig {
    pub heads: usize,
    pub width: usize,
    pub block_tokens: usize,
    pub budget_tokens: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct DeltaNetConfig {
    pub key_heads: usize,
    pub value_heads: usize,
    pub head_width: usize,
    pub taps: usize,
    pub gate_activation: Activation,
}

impl DeltaNetConfig {
    pub fn value_width(&self) -> usize {
        self.value_heads * self.head_width
    }

    /// The width of the queries, keys and values together.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.head_width + self.value_width()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct ExpertsConfig {
    pub count: usize,
    pub chosen: usize,
    pub shared: Option<SharedExpertConfig>,
}

/// An expert that every token takes.
#[derive(Clone, Copy, Debug)]
pub struct SharedExpertConfig {
    pub width: usize,
    /// A learnt gate scales its output.
    pub gated: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct HyperConnectionsConfig {
    /// The number of residual streams.
    pub count: usize,
    /// The inner width of a hyper-connection's down and up matrices.
    pub rank: usize,
}

#[derive(Clone, Debug)]
pub struct NgramConfig {
    pub layer: usize,
    /// The hash's multipliers: one for the present token and one for each predecessor.
    pub multipliers: Vec<u64>,
    /// The first row and the number of rows of each head; those of the shortest n-gram come first.
    pub heads: Vec<(u64, u64)>,
    pub row_width: usize,
    pub taps: usize,
    /// The token that hides what came before it.
    pub separator: u32,
}

impl NgramConfig {
    pub fn table_rows(&self) -> u64 {
        self.heads.iter().map(|(first, count)| first.saturating_add(*count)).max().unwrap_or(0)
    }

    pub fn embedding_width(&self) -> usize {
        self.heads.len() * self.row_width
    }
}

impl Config {
    /// The indexer of the first sparse attention layer.
    pub fn indexer(&self) -> Option<IndexerConfig> {
        self.layers.iter().find_map(|layer| if let Layer::Attention(indexer) = layer { *indexer } else { None })
    }

    /// The width of all residual streams together.
    pub fn residual_width(&self) -> usize {
        self.width * self.hyper_connections.map_or(1, |hyper| hyper.count)
    }
}
