//! From config.json to GGUF's keys.

use std::f32::consts::TAU;

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::Value as Json;

use crate::models::config::AttentionConfig;
use crate::weights::{ARCHITECTURE_KEY, Metadata, Tensor, Value};

/// What a config.json says, in GGUF's terms.
pub struct Described {
    pub architecture: &'static str,
    pub metadata: Metadata,
    /// The output head shares the embedding table.
    pub tied: bool,
    pub rope_bands: Option<RopeBands>,
}

/// Llama 3's rope scaling, which GGUF stores as a tensor: slow pairs are stretched, fast ones are not.
pub struct RopeBands {
    factor: f32,
    original_context: f32,
    slow_turns: f32,
    fast_turns: f32,
}

impl RopeBands {
    pub fn divisors(&self, attention: &AttentionConfig) -> Tensor {
        let pairs = attention.rotated / 2;
        let divisor = |pair: usize| {
            let turns = self.original_context / TAU / attention.rope_base.powf(pair as f32 / pairs as f32);
            let kept = ((turns - self.slow_turns) / (self.fast_turns - self.slow_turns)).clamp(0.0, 1.0);
            ((1.0 - kept) / self.factor + kept).recip()
        };
        Tensor::from_values(vec![pairs], &(0..pairs).map(divisor).collect::<Vec<_>>())
    }
}

/// Translates the keys that all architectures have, and then the architecture's own with `own_keys`.
pub fn translate_config(
    root: &Json,
    architecture: &'static str,
    own_keys: fn(&mut ConfigJson) -> Result<()>,
) -> Result<Described> {
    ensure!(
        root["quantization_config"].is_null(),
        "quantized checkpoints are not supported; use the original or a GGUF"
    );
    let json = root.get("text_config").unwrap_or(root);
    let mut keys = ConfigJson { json, architecture, metadata: Metadata::default(), rope_bands: None };
    keys.metadata.set(ARCHITECTURE_KEY, architecture);
    keys.metadata.set("general.type", "model");
    keys.common()?;
    own_keys(&mut keys)?;
    let tied = json["tie_word_embeddings"].as_bool().or(root["tie_word_embeddings"].as_bool()).unwrap_or(false);
    Ok(Described { architecture, metadata: keys.metadata, tied, rope_bands: keys.rope_bands })
}

fn count(json: &Json, key: &str) -> Result<u32> {
    ensure!(!json[key].is_null(), "the key {key} is missing");
    let count = json[key].as_u64().and_then(|count| count.try_into().ok()).filter(|count| *count > 0);
    count.ok_or_else(|| anyhow!("the key {key} is {}, but must be a positive 32-bit integer", json[key]))
}

fn real(json: &Json, key: &str) -> Result<f32> {
    json[key].as_f64().map(|value| value as f32).ok_or_else(|| anyhow!("the key {key} is missing or not a number"))
}

/// A config.json that is being translated.
pub struct ConfigJson<'a> {
    /// The language model's keys.
    pub json: &'a Json,
    architecture: &'static str,
    metadata: Metadata,
    rope_bands: Option<RopeBands>,
}

impl<'a> ConfigJson<'a> {
    /// Sets a GGUF key under the architecture's prefix.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.set(format!("{}.{key}", self.architecture), value);
    }

    /// Copies positive integers. Each pair is a key of config.json and its GGUF key.
    pub fn counts(&mut self, pairs: &[(&str, &str)]) -> Result<()> {
        pairs.iter().try_for_each(|(theirs, ours)| count(self.json, theirs).map(|count| self.set(ours, count)))
    }

    /// Copies real numbers. Each pair is a key of config.json and its GGUF key.
    pub fn reals(&mut self, pairs: &[(&str, &str)]) -> Result<()> {
        pairs.iter().try_for_each(|(theirs, ours)| real(self.json, theirs).map(|real| self.set(ours, real)))
    }

    pub fn count(&self, key: &str) -> Result<u32> {
        count(self.json, key)
    }

    pub fn count_or(&self, key: &str, default: u32) -> Result<u32> {
        if self.json[key].is_null() { Ok(default) } else { count(self.json, key) }
    }

    /// Refuses a variant whose mathematics GGUF cannot record.
    fn expect(&self, key: &str, supported: impl Into<Json>) -> Result<()> {
        let (found, supported) = (&self.json[key], supported.into());
        ensure!(found.is_null() || *found == supported, "the key {key} is {found}, and only {supported} is supported");
        Ok(())
    }

    fn common(&mut self) -> Result<()> {
        self.expect("hidden_act", "silu")?;
        for key in ["attention_bias", "mlp_bias", "use_sliding_window"] {
            self.expect(key, false)?;
        }
        self.counts(&[
            ("num_hidden_layers", "block_count"),
            ("max_position_embeddings", "context_length"),
            ("hidden_size", "embedding_length"),
            ("num_attention_heads", "attention.head_count"),
            ("vocab_size", "vocab_size"),
        ])?;
        let heads = count(self.json, "num_attention_heads")?;
        let head_width = self.head_width()?;
        self.set("attention.head_count_kv", self.count_or("num_key_value_heads", heads)?);
        self.set("attention.key_length", head_width);
        self.set("attention.value_length", head_width);
        self.set("attention.layer_norm_rms_epsilon", real(self.json, "rms_norm_eps")?);
        Ok(())
    }

    fn head_width(&self) -> Result<u32> {
        self.count_or("head_dim", self.count("hidden_size")? / self.count("num_attention_heads")?)
    }

    /// transformers 5 keeps the rope in `rope_parameters`; version 4 spread it over `rope_scaling` and the top level.
    pub fn rope_parameters(&self) -> &'a Json {
        let json = self.json;
        if json["rope_parameters"].is_null() { &json["rope_scaling"] } else { &json["rope_parameters"] }
    }

    /// Translates the rope, which turns `usual_share` of a head unless config.json gives another share.
    pub fn rope(&mut self, usual_share: f32) -> Result<()> {
        let (json, rope) = (self.json, self.rope_parameters());
        let either = |key| real(rope, key).or_else(|_| real(json, key));
        let rotated = (self.head_width()? as f32 * either("partial_rotary_factor").unwrap_or(usual_share)) as u32;
        self.set("rope.freq_base", either("rope_theta").unwrap_or(10_000.0));
        self.set("rope.dimension_count", rotated);
        match rope["rope_type"].as_str().or(rope["type"].as_str()).unwrap_or("default") {
            "default" => {}
            "llama3" => {
                self.rope_bands = Some(RopeBands {
                    factor: real(rope, "factor")?,
                    original_context: real(rope, "original_max_position_embeddings")?,
                    slow_turns: real(rope, "low_freq_factor")?,
                    fast_turns: real(rope, "high_freq_factor")?,
                });
            }
            kind @ ("linear" | "yarn") => {
                let factor = real(rope, "factor")?;
                self.set("rope.scaling.type", kind);
                self.set("rope.scaling.factor", factor);
                if let Ok(context) = count(rope, "original_max_position_embeddings") {
                    self.set("rope.scaling.original_context_length", context);
                }
                for speed in ["beta_fast", "beta_slow"] {
                    if let Ok(turns) = real(rope, speed) {
                        self.set(&format!("rope.scaling.yarn_{speed}"), turns);
                    }
                }
                if let Ok(magnitude) = real(rope, "attention_factor") {
                    self.set("rope.scaling.attn_factor", magnitude / (1.0 + 0.1 * factor.ln()));
                }
            }
            other => bail!("rope scaling of the type {other:?} is not supported"),
        }
        Ok(())
    }

    /// Translates the width of the feed-forward block, if config.json gives one.
    pub fn feed_forward(&mut self) -> Result<()> {
        if self.json["intermediate_size"].is_null() {
            return Ok(());
        }
        self.counts(&[("intermediate_size", "feed_forward_length")])
    }

    /// Translates the number of routed experts, and how many of them a token takes.
    pub fn experts(&mut self) -> Result<()> {
        self.expect("norm_topk_prob", true)?;
        let spelling = if self.json["num_local_experts"].is_null() { "num_experts" } else { "num_local_experts" };
        self.counts(&[(spelling, "expert_count"), ("num_experts_per_tok", "expert_used_count")])
    }
}
