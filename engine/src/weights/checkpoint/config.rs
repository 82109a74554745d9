//! From config.json to GGUF's keys.

use std::f32::consts::TAU;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value as Json;

use super::{read_json, token_ids};
use crate::weights::config::AttentionConfig;
use crate::weights::{Architecture, Metadata, Tensor, Value};

pub struct Described {
    pub architecture: Architecture,
    pub metadata: Metadata,
    /// The head is the embedding.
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

pub fn read(folder: &Path) -> Result<Described> {
    let path = folder.join("config.json");
    describe(&read_json(&path)?).with_context(|| path.display().to_string())
}

fn describe(root: &Json) -> Result<Described> {
    let model_type = root["model_type"].as_str().ok_or_else(|| anyhow!("the key model_type is missing"))?;
    let architecture = Architecture::from_model_type(model_type)?;
    ensure!(
        root["quantization_config"].is_null(),
        "quantized checkpoints are not supported; use the original or a GGUF"
    );
    let json = root.get("text_config").unwrap_or(root);
    let mut keys = Translation { json, architecture, metadata: Metadata::default() };
    keys.metadata.set("general.architecture", architecture.name());
    keys.metadata.set("general.type", "model");
    let head_width = keys.common()?;
    let rope_bands = keys.rope(head_width)?;
    keys.feed_forward()?;
    if architecture.is_hybrid() {
        keys.layers()?;
    }
    if architecture == Architecture::Qwen4Exp {
        keys.streams_and_ngram()?;
    }
    let tied = json["tie_word_embeddings"].as_bool().or(root["tie_word_embeddings"].as_bool()).unwrap_or(false);
    Ok(Described { architecture, metadata: keys.metadata, tied, rope_bands })
}

fn count(json: &Json, key: &str) -> Result<u32> {
    ensure!(!json[key].is_null(), "the key {key} is missing");
    let count = json[key].as_u64().and_then(|count| count.try_into().ok()).filter(|count| *count > 0);
    count.ok_or_else(|| anyhow!("the key {key} is {}, but must be a positive 32-bit integer", json[key]))
}

fn real(json: &Json, key: &str) -> Result<f32> {
    json[key].as_f64().map(|value| value as f32).ok_or_else(|| anyhow!("the key {key} is missing or not a number"))
}

struct Translation<'a> {
    json: &'a Json,
    architecture: Architecture,
    metadata: Metadata,
}

impl Translation<'_> {
    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.set(self.architecture.key(key), value);
    }

    fn counts(&mut self, pairs: &[(&str, &str)]) -> Result<()> {
        pairs.iter().try_for_each(|(theirs, ours)| count(self.json, theirs).map(|count| self.set(ours, count)))
    }

    fn count_or(&self, key: &str, default: u32) -> Result<u32> {
        if self.json[key].is_null() { Ok(default) } else { count(self.json, key) }
    }

    /// Refuses a variant whose mathematics GGUF cannot record.
    fn expect(&self, key: &str, supported: impl Into<Json>) -> Result<()> {
        let (found, supported) = (&self.json[key], supported.into());
        ensure!(found.is_null() || *found == supported, "the key {key} is {found}, and only {supported} is supported");
        Ok(())
    }

    /// Returns the width of a head.
    fn common(&mut self) -> Result<u32> {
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
        let head_width = self.count_or("head_dim", count(self.json, "hidden_size")? / heads)?;
        self.set("attention.head_count_kv", self.count_or("num_key_value_heads", heads)?);
        self.set("attention.key_length", head_width);
        self.set("attention.value_length", head_width);
        self.set("attention.layer_norm_rms_epsilon", real(self.json, "rms_norm_eps")?);
        if self.architecture == Architecture::GraniteMoe {
            self.set("attention.scale", real(self.json, "attention_multiplier")?);
            self.set("embedding_scale", real(self.json, "embedding_multiplier")?);
            self.set("residual_scale", real(self.json, "residual_multiplier")?);
            self.set("logit_scale", real(self.json, "logits_scaling")?);
        }
        Ok(head_width)
    }

    fn rope(&mut self, head_width: u32) -> Result<Option<RopeBands>> {
        // transformers 5 keeps all of this in rope_parameters; version 4 spread it over rope_scaling and the top level.
        let json = self.json;
        let rope = if json["rope_parameters"].is_null() { &json["rope_scaling"] } else { &json["rope_parameters"] };
        let either = |key| real(rope, key).or_else(|_| real(json, key));
        let share = either("partial_rotary_factor").unwrap_or(if self.architecture.is_hybrid() { 0.25 } else { 1.0 });
        let rotated = (head_width as f32 * share) as u32;
        self.set("rope.freq_base", either("rope_theta").unwrap_or(10_000.0));
        self.set("rope.dimension_count", rotated);
        if self.architecture.is_hybrid() {
            // Only images use the sections, but llama.cpp needs the key.
            let mut sections: Vec<i32> =
                serde_json::from_value(rope["mrope_section"].clone()).unwrap_or(vec![11, 11, 10]);
            sections.resize(4, 0);
            self.set("rope.dimension_sections", sections);
        }
        match rope["rope_type"].as_str().or(rope["type"].as_str()).unwrap_or("default") {
            "default" => {}
            "llama3" => {
                return Ok(Some(RopeBands {
                    factor: real(rope, "factor")?,
                    original_context: real(rope, "original_max_position_embeddings")?,
                    slow_turns: real(rope, "low_freq_factor")?,
                    fast_turns: real(rope, "high_freq_factor")?,
                }));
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
        Ok(None)
    }

    fn feed_forward(&mut self) -> Result<()> {
        if self.architecture != Architecture::Qwen4Exp && !self.json["intermediate_size"].is_null() {
            self.counts(&[("intermediate_size", "feed_forward_length")])?;
        }
        if !self.architecture.needs_experts() {
            return Ok(());
        }
        self.expect("norm_topk_prob", true)?;
        let spelling = if self.json["num_local_experts"].is_null() { "num_experts" } else { "num_local_experts" };
        self.counts(&[(spelling, "expert_count"), ("num_experts_per_tok", "expert_used_count")])?;
        if self.architecture.is_qwen() {
            self.counts(&[("moe_intermediate_size", "expert_feed_forward_length")])?;
        }
        if self.architecture.is_hybrid() {
            self.counts(&[("shared_expert_intermediate_size", "expert_shared_feed_forward_length")])?;
        }
        Ok(())
    }

    fn layers(&mut self) -> Result<()> {
        self.counts(&[
            ("linear_conv_kernel_dim", "ssm.conv_kernel"),
            ("linear_key_head_dim", "ssm.state_size"),
            ("linear_num_key_heads", "ssm.group_count"),
            ("linear_num_value_heads", "ssm.time_step_rank"),
        ])?;
        let value_heads = count(self.json, "linear_num_value_heads")?;
        self.set("ssm.inner_size", count(self.json, "linear_value_head_dim")?.saturating_mul(value_heads));
        let interval = self.count_or("full_attention_interval", 4)?;
        self.set("full_attention_interval", interval);
        // Config refuses more layers than this bound leaves.
        let layers = count(self.json, "num_hidden_layers")?.min(u16::MAX.into());
        let recurrent: Vec<bool> = match self.json["layer_types"].as_array() {
            Some(types) => types.iter().map(|kind| kind == "linear_attention").collect(),
            None => (1..=layers).map(|number| number % interval != 0).collect(),
        };
        if self.architecture == Architecture::Qwen4Exp && !self.json["indexer_budget"].is_null() {
            self.counts(&[
                ("indexer_n_heads", "attention.indexer.head_count"),
                ("indexer_head_dim", "attention.indexer.key_length"),
                ("indexer_budget", "attention.indexer.top_k"),
            ])?;
            let ratio = count(self.json, "indexer_compress_ratio")? as i32;
            let ratios: Vec<i32> = recurrent.iter().map(|recurrent| if *recurrent { 0 } else { ratio }).collect();
            self.set("attention.compress_ratios", ratios);
        }
        self.set("attention.recurrent_layers", recurrent);
        Ok(())
    }

    fn streams_and_ngram(&mut self) -> Result<()> {
        ensure!(self.json["output_gate_type"] == "sigmoid", "the key output_gate_type must be \"sigmoid\"");
        self.counts(&[("hc_count", "hyper_connection.count"), ("hc_lowrank", "hyper_connection.low_rank")])?;
        // config.json counts layers from 1.
        let layers: Vec<i32> =
            token_ids(&self.json["ple_layer_ids"]).iter().map(|id| id.wrapping_sub(1) as i32).collect();
        if layers.is_empty() {
            return Ok(());
        }
        self.set("ple.layers", layers);
        self.counts(&[
            ("ngram_size", "ple.ngram_size"),
            ("heads_per_ngram", "ple.heads_per_ngram"),
            ("ple_conv_kernel_size", "ple.conv_kernel"),
        ])?;
        let separator = token_ids(&self.json["eos_token_id"]).first().copied();
        self.set("ple.eos_token_id", separator.ok_or_else(|| anyhow!("the key eos_token_id is missing"))?);
        Ok(())
    }
}
