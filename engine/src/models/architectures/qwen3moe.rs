//! Qwen3's mixture of experts: Qwen3's attention, and routed experts without a shared one.

use anyhow::Result;

use super::{Architecture, qwen3};
use crate::models::config::Config;
use crate::models::keys::{Blocks, Keys};
use crate::models::transformers::{ConfigJson, Dialect, TensorDialect, names};

pub const ARCHITECTURE: Architecture = Architecture {
    name: "qwen3moe",
    config,
    transformers: Dialect {
        model_type: "qwen3_moe",
        config_json,
        tensors: TensorDialect { names: &[names::HEAD_NORMS, names::EXPERTS], norms_less_one: false },
    },
};

fn config(keys: &Keys) -> Result<Config> {
    keys.config(Blocks {
        layers: keys.attention_layers()?,
        attention: qwen3::ATTENTION,
        feed_forward_norm: "ffn_norm",
        feed_forward_width: keys.size("expert_feed_forward_length")?,
        experts: Some(keys.experts(None)?),
    })
}

fn config_json(json: &mut ConfigJson) -> Result<()> {
    json.rope(1.0)?;
    json.feed_forward()?;
    json.experts()?;
    json.counts(&[("moe_intermediate_size", "expert_feed_forward_length")])
}
