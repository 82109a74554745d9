//! Reads and checks the GGUF keys under an architecture's prefix, with a reader for each kind of block.

use anyhow::{Result, bail, ensure};
use strata_kernels::network::Activation;

use super::config::{
    AttentionConfig, AttentionForm, Config, DeltaNetConfig, ExpertsConfig, IndexerConfig, Layer, MAX_NGRAM,
    NgramConfig, RopeScaling, SharedExpertConfig,
};
use crate::weights::{FromValue, Metadata};

const MAX_LAYERS: usize = 1024;
/// Keeps the product of any three dimensions inside 64 bits.
const MAX_DIMENSION: usize = 1 << 20;

/// What every architecture must say of its blocks. There is no default, so that none takes another's form unasked.
pub struct Blocks {
    pub layers: Vec<Layer>,
    pub attention: AttentionForm,
    /// The name of the norm before a layer's feed-forward block.
    pub feed_forward_norm: &'static str,
    /// The inner width of the dense feed-forward block, or of one routed expert.
    pub feed_forward_width: usize,
    pub experts: Option<ExpertsConfig>,
}

/// The keys under an architecture's prefix.
pub struct Keys<'a> {
    pub metadata: &'a Metadata,
    pub architecture: &'static str,
}

impl<'a> Keys<'a> {
    /// A model of these blocks with one residual stream, and with the dimensions that all architectures have.
    pub fn config(&self, blocks: Blocks) -> Result<Config> {
        let Blocks { layers, attention, feed_forward_norm, feed_forward_width, experts } = blocks;
        let width = self.size("embedding_length")?;
        let trained_context: usize = self.require("context_length")?;
        ensure!(trained_context > 0, "the key {} is 0", self.full_name("context_length"));
        Ok(Config {
            architecture: self.architecture,
            layers,
            width,
            trained_context,
            epsilon: self.require("attention.layer_norm_rms_epsilon")?,
            attention: self.attention(attention, width, trained_context)?,
            feed_forward_width,
            experts,
            feed_forward_norm,
            hyper_connections: None,
            ngram: None,
            takes_draft_block: false,
            embedding_scale: self.factor("embedding_scale", 1.0)?,
            residual_scale: self.factor("residual_scale", 1.0)?,
            logit_scale: self.factor("logit_scale", 1.0)?,
        })
    }

    fn full_name(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&self.full_name(key))
    }

    fn require<T: FromValue<'a>>(&self, key: &str) -> Result<T> {
        self.metadata.require(&self.full_name(key))
    }

    fn within(&self, key: &str, least: usize, most: usize) -> Result<usize> {
        let (value, key) = (self.require(key)?, self.full_name(key));
        ensure!((least..=most).contains(&value), "the key {key} is {value}, but must be from {least} to {most}");
        Ok(value)
    }

    /// A dimension that the file must give.
    pub fn size(&self, key: &str) -> Result<usize> {
        self.within(key, 1, MAX_DIMENSION)
    }

    /// A dimension that a model may lack, which writers mark with 0 or by leaving the key out.
    pub fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        self.get::<usize>(key)?.filter(|value| *value > 0).map(|_| self.size(key)).transpose()
    }

    fn factor(&self, key: &str, default: f32) -> Result<f32> {
        let value = self.get(key)?.filter(|value| *value != 0.0).unwrap_or(default);
        ensure!(value.is_finite() && value > 0.0, "the key {} is {value}, but must be positive", self.full_name(key));
        Ok(value)
    }

    fn per_layer<T>(&self, key: &str, layers: usize) -> Result<Option<Vec<T>>>
    where
        Vec<T>: FromValue<'a>,
    {
        let values: Option<Vec<T>> = self.get(key)?;
        let length = values.as_ref().map_or(layers, Vec::len);
        ensure!(length >= layers, "the key {} has {length} values for {layers} layers", self.full_name(key));
        Ok(values)
    }

    /// The number of layers, without the draft blocks that may follow them.
    fn layer_count(&self) -> Result<usize> {
        let drafts = self.optional_size("nextn_predict_layers")?.unwrap_or(0);
        Ok(self.within("block_count", drafts + 1, MAX_LAYERS)? - drafts)
    }

    /// Full attention in every layer.
    pub fn attention_layers(&self) -> Result<Vec<Layer>> {
        Ok(vec![Layer::Attention(None); self.layer_count()?])
    }

    /// Gated delta nets, with full attention in the layers that the keys name, by default every fourth.
    pub fn hybrid_layers(&self, gate_activation: Activation) -> Result<Vec<Layer>> {
        let count = self.layer_count()?;
        let recurrent = match self.per_layer("attention.recurrent_layers", count)? {
            Some(recurrent) => recurrent,
            None => {
                let interval = self.optional_size("full_attention_interval")?.unwrap_or(4);
                (1..=count).map(|number| number % interval != 0).collect()
            }
        };
        let delta_net = Layer::DeltaNet(self.delta_net(gate_activation)?);
        Ok((0..count).map(|index| if recurrent[index] { delta_net } else { Layer::Attention(None) }).collect())
    }

    /// Makes attention sparse in those of `layers` for which the keys give the size of an indexer's block.
    pub fn with_indexers(&self, mut layers: Vec<Layer>) -> Result<Vec<Layer>> {
        let block_sizes = self.per_layer::<usize>("attention.compress_ratios", layers.len())?.unwrap_or_default();
        for (layer, block_tokens) in layers.iter_mut().zip(block_sizes) {
            if let Layer::Attention(indexer) = layer
                && block_tokens > 0
            {
                *indexer = Some(IndexerConfig {
                    heads: self.size("attention.indexer.head_count")?,
                    width: self.size("attention.indexer.key_length")?,
                    block_tokens,
                    budget_tokens: self.within("attention.indexer.top_k", block_tokens, MAX_DIMENSION)?,
                });
            }
        }
        Ok(layers)
    }

    fn delta_net(&self, gate_activation: Activation) -> Result<DeltaNetConfig> {
        let config = DeltaNetConfig {
            key_heads: self.size("ssm.group_count")?,
            value_heads: self.size("ssm.time_step_rank")?,
            head_width: self.size("ssm.state_size")?,
            taps: self.size("ssm.conv_kernel")?,
            gate_activation,
        };
        ensure!(
            config.value_width() == self.size("ssm.inner_size")? && config.value_heads.is_multiple_of(config.key_heads),
            "the delta net's value heads must be as wide as its key heads, and a multiple of them in number"
        );
        Ok(config)
    }

    fn attention(&self, form: AttentionForm, width: usize, trained_context: usize) -> Result<AttentionConfig> {
        let heads = self.within("attention.head_count", 1, width)?;
        let head_width = self.optional_size("attention.key_length")?.unwrap_or(width / heads);
        let value_width = self.optional_size("attention.value_length")?.unwrap_or(head_width);
        ensure!(
            value_width == head_width,
            "keys of width {head_width} with values of width {value_width} are not supported"
        );
        let rotated = self.optional_size("rope.dimension_count")?.unwrap_or(head_width);
        ensure!(
            rotated <= head_width && rotated % 2 == 0,
            "the rope cannot turn {rotated} of a head's {head_width} values"
        );
        let factor = self.factor("rope.scaling.factor", self.factor("rope.scale_linear", 1.0)?)?;
        let rope_scaling = match self.get("rope.scaling.type")?.unwrap_or("linear") {
            "none" => RopeScaling::Linear { factor: 1.0 },
            "linear" => RopeScaling::Linear { factor },
            "yarn" => RopeScaling::Yarn {
                factor,
                original_context: self
                    .optional_size("rope.scaling.original_context_length")?
                    .unwrap_or(trained_context),
                fast_turns: self.factor("rope.scaling.yarn_beta_fast", 32.0)?,
                slow_turns: self.factor("rope.scaling.yarn_beta_slow", 1.0)?,
                attention_factor: self.factor("rope.scaling.attn_factor", 1.0)?,
            },
            other => bail!("rope scaling of the type {other:?} is not supported"),
        };
        Ok(AttentionConfig {
            heads,
            kv_heads: self.optional_size("attention.head_count_kv")?.unwrap_or(heads),
            head_width,
            scale: self.factor("attention.scale", (head_width as f32).sqrt().recip())?,
            rotated,
            rope_base: self.factor("rope.freq_base", 10_000.0)?,
            rope_scaling,
            form,
        })
    }

    pub fn experts(&self, shared: Option<SharedExpertConfig>) -> Result<ExpertsConfig> {
        let count = self.size("expert_count")?;
        Ok(ExpertsConfig { count, chosen: self.within("expert_used_count", 1, count)?, shared })
    }

    /// Routed experts without a shared one, or `None` if the file has no experts.
    pub fn optional_experts(&self) -> Result<Option<ExpertsConfig>> {
        self.optional_size("expert_count")?.map(|_| self.experts(None)).transpose()
    }

    /// The n-gram embedding of a model of so many `layers`, if the file has one.
    pub fn ngram(&self, layers: usize) -> Result<Option<NgramConfig>> {
        let layer = match self.get::<Vec<usize>>("ple.layers")?.unwrap_or_default()[..] {
            [] => return Ok(None),
            [layer] if layer < layers => layer,
            ref other => bail!("the n-gram embedding must be in one of the {layers} layers, not in {other:?}"),
        };
        let size = self.within("ple.ngram_size", 2, MAX_NGRAM)?;
        let heads = (size - 1) * self.size("ple.heads_per_ngram")?;
        let array = |key: &str, length: usize| {
            let values: Vec<u64> = self.require(key)?;
            ensure!(
                values.len() == length,
                "the key {} has {} values, not {length}",
                self.full_name(key),
                values.len()
            );
            Ok(values)
        };
        let counts = array("ple.head_vocab_sizes", heads)?;
        ensure!(!counts.contains(&0), "the key {} has a 0", self.full_name("ple.head_vocab_sizes"));
        Ok(Some(NgramConfig {
            layer,
            multipliers: array("ple.layer_multipliers", size)?,
            heads: array("ple.head_offsets", heads)?.into_iter().zip(counts).collect(),
            row_width: self.size("embedding_length_per_layer_input")?,
            taps: self.size("ple.conv_kernel")?,
            separator: self.require("ple.eos_token_id")?,
        }))
    }
}
