//! A model's dimensions, read from its metadata and checked once.

use anyhow::{Result, bail, ensure};

use super::architecture::Architecture;
use super::metadata::{FromValue, Metadata};

const MAX_LAYERS: usize = 1024;
/// Keeps the product of any three dimensions inside 64 bits.
const MAX_DIMENSION: usize = 1 << 20;
/// The longest n-gram.
pub const MAX_NGRAM: usize = 8;

#[derive(Clone, Debug)]
pub struct Config {
    pub architecture: Architecture,
    /// Without the draft blocks that may follow them.
    pub layers: Vec<Layer>,
    pub width: usize,
    pub trained_context: usize,
    pub epsilon: f32,
    pub attention: AttentionConfig,
    /// Of the dense feed-forward block, or of one routed expert.
    pub feed_forward_width: usize,
    pub experts: Option<ExpertsConfig>,
    pub streams: Option<StreamsConfig>,
    pub ngram: Option<NgramConfig>,
    pub embedding_scale: f32,
    pub residual_scale: f32,
    /// Divides the logits.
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
}

impl DeltaNetConfig {
    pub fn value_width(&self) -> usize {
        self.value_heads * self.head_width
    }

    /// Queries, keys and values together.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.head_width + self.value_width()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct ExpertsConfig {
    pub count: usize,
    pub chosen: usize,
    pub shared_width: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub struct StreamsConfig {
    pub count: usize,
    /// Of the mixer's two matrices.
    pub rank: usize,
}

#[derive(Clone, Debug)]
pub struct NgramConfig {
    pub layer: usize,
    /// One for the present token and each predecessor.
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
    pub fn read(metadata: &Metadata) -> Result<Config> {
        let architecture = Architecture::from_name(metadata.require("general.architecture")?)?;
        let keys = Keys { metadata, architecture };
        let width = keys.size("embedding_length")?;
        let trained_context: usize = keys.require("context_length")?;
        ensure!(trained_context > 0, "the key {} is 0", architecture.key("context_length"));
        let experts = keys.experts()?;
        let feed_forward_width = match experts {
            Some(_) if architecture.is_qwen() => keys.size("expert_feed_forward_length")?,
            _ => keys.size("feed_forward_length")?,
        };
        let streams = match architecture {
            Architecture::Qwen4Exp => Some(StreamsConfig {
                count: keys.size("hyper_connection.count")?,
                rank: keys.size("hyper_connection.low_rank")?,
            }),
            _ => None,
        };
        let layers = keys.layers()?;
        Ok(Config {
            architecture,
            width,
            trained_context,
            epsilon: keys.require("attention.layer_norm_rms_epsilon")?,
            attention: keys.attention(width, trained_context)?,
            feed_forward_width,
            experts,
            ngram: if streams.is_some() { keys.ngram(layers.len())? } else { None },
            streams,
            layers,
            embedding_scale: keys.factor("embedding_scale", 1.0)?,
            residual_scale: keys.factor("residual_scale", 1.0)?,
            logit_scale: keys.factor("logit_scale", 1.0)?,
        })
    }

    /// That of the first sparse attention layer.
    pub fn indexer(&self) -> Option<IndexerConfig> {
        self.layers.iter().find_map(|layer| if let Layer::Attention(indexer) = layer { *indexer } else { None })
    }

    /// Of all residual streams together.
    pub fn residual_width(&self) -> usize {
        self.width * self.streams.map_or(1, |streams| streams.count)
    }
}

/// The keys under an architecture's prefix.
struct Keys<'a> {
    metadata: &'a Metadata,
    architecture: Architecture,
}

impl<'a> Keys<'a> {
    fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&self.architecture.key(key))
    }

    fn require<T: FromValue<'a>>(&self, key: &str) -> Result<T> {
        self.metadata.require(&self.architecture.key(key))
    }

    fn within(&self, key: &str, least: usize, most: usize) -> Result<usize> {
        let (value, key) = (self.require(key)?, self.architecture.key(key));
        ensure!((least..=most).contains(&value), "the key {key} is {value}, but must be from {least} to {most}");
        Ok(value)
    }

    fn size(&self, key: &str) -> Result<usize> {
        self.within(key, 1, MAX_DIMENSION)
    }

    /// Writers use 0 and absence alike for what a model lacks.
    fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        self.get::<usize>(key)?.filter(|value| *value > 0).map(|_| self.size(key)).transpose()
    }

    fn factor(&self, key: &str, default: f32) -> Result<f32> {
        let value = self.get(key)?.filter(|value| *value != 0.0).unwrap_or(default);
        ensure!(
            value.is_finite() && value > 0.0,
            "the key {} is {value}, but must be positive",
            self.architecture.key(key)
        );
        Ok(value)
    }

    fn per_layer<T>(&self, key: &str, layers: usize) -> Result<Option<Vec<T>>>
    where
        Vec<T>: FromValue<'a>,
    {
        let values: Option<Vec<T>> = self.get(key)?;
        let length = values.as_ref().map_or(layers, Vec::len);
        ensure!(length >= layers, "the key {} has {length} values for {layers} layers", self.architecture.key(key));
        Ok(values)
    }

    fn layers(&self) -> Result<Vec<Layer>> {
        let drafts = self.optional_size("nextn_predict_layers")?.unwrap_or(0);
        let count = self.within("block_count", drafts + 1, MAX_LAYERS)? - drafts;
        if !self.architecture.is_hybrid() {
            return Ok(vec![Layer::Attention(None); count]);
        }
        let recurrent = match self.per_layer("attention.recurrent_layers", count)? {
            Some(recurrent) => recurrent,
            None => {
                let interval = self.optional_size("full_attention_interval")?.unwrap_or(4);
                (1..=count).map(|number| number % interval != 0).collect()
            }
        };
        let block_tokens = match self.architecture {
            Architecture::Qwen4Exp => self.per_layer::<usize>("attention.compress_ratios", count)?,
            _ => None,
        };
        let delta_net = self.delta_net()?;
        let layer = |index: usize| match block_tokens.as_ref().map_or(0, |tokens| tokens[index]) {
            _ if recurrent[index] => Ok(Layer::DeltaNet(delta_net)),
            0 => Ok(Layer::Attention(None)),
            block_tokens => Ok(Layer::Attention(Some(IndexerConfig {
                heads: self.size("attention.indexer.head_count")?,
                width: self.size("attention.indexer.key_length")?,
                block_tokens,
                budget_tokens: self.within("attention.indexer.top_k", block_tokens, MAX_DIMENSION)?,
            }))),
        };
        (0..count).map(layer).collect()
    }

    fn delta_net(&self) -> Result<DeltaNetConfig> {
        let config = DeltaNetConfig {
            key_heads: self.size("ssm.group_count")?,
            value_heads: self.size("ssm.time_step_rank")?,
            head_width: self.size("ssm.state_size")?,
            taps: self.size("ssm.conv_kernel")?,
        };
        ensure!(
            config.value_width() == self.size("ssm.inner_size")? && config.value_heads.is_multiple_of(config.key_heads),
            "the delta net's value heads must be as wide as its key heads, and a multiple of them in number"
        );
        Ok(config)
    }

    fn attention(&self, width: usize, trained_context: usize) -> Result<AttentionConfig> {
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
        })
    }

    fn experts(&self) -> Result<Option<ExpertsConfig>> {
        if !self.architecture.needs_experts() && self.optional_size("expert_count")?.is_none() {
            return Ok(None);
        }
        let count = self.size("expert_count")?;
        let chosen = self.within("expert_used_count", 1, count)?;
        let shared_width = match self.architecture {
            Architecture::Qwen35Moe | Architecture::Qwen4Exp => Some(self.size("expert_shared_feed_forward_length")?),
            Architecture::GraniteMoe => self.optional_size("expert_shared_feed_forward_length")?,
            _ => None,
        };
        Ok(Some(ExpertsConfig { count, chosen, shared_width }))
    }

    fn ngram(&self, layers: usize) -> Result<Option<NgramConfig>> {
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
                self.architecture.key(key),
                values.len()
            );
            Ok(values)
        };
        let counts = array("ple.head_vocab_sizes", heads)?;
        ensure!(!counts.contains(&0), "the key {} has a 0", self.architecture.key("ple.head_vocab_sizes"));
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
