//! Qwen3.5's and Qwen3.6's mixture of experts: Qwen3.5's layers, with routed experts and a gated shared one.

use anyhow::Result;
use strata_kernels::network::Activation;

use super::{Architecture, qwen35};
use crate::models::config::{Config, Layer, SharedExpertConfig};
use crate::models::keys::{Blocks, Keys};
use crate::models::transformers::{ConfigJson, Dialect, TensorDialect, names};

pub const ARCHITECTURE: Architecture = Architecture {
    name: "qwen35moe",
    config,
    transformers: Dialect {
        model_type: "qwen3_5_moe",
        config_json,
        tensors: TensorDialect {
            names: &[names::HEAD_NORMS, names::DELTA_NET, names::EXPERTS, names::SHARED_EXPERT],
            norms_less_one: true,
        },
    },
};

fn config(keys: &Keys) -> Result<Config> {
    config_with(keys, keys.hybrid_layers(Activation::Silu)?)
}

/// A model of these `layers`, with this architecture's attention and experts.
pub fn config_with(keys: &Keys, layers: Vec<Layer>) -> Result<Config> {
    let shared = SharedExpertConfig { width: keys.size("expert_shared_feed_forward_length")?, gated: true };
    keys.config(Blocks {
        layers,
        attention: qwen35::ATTENTION,
        feed_forward_norm: "post_attention_norm",
        feed_forward_width: keys.size("expert_feed_forward_length")?,
        experts: Some(keys.experts(Some(shared))?),
    })
}

fn config_json(json: &mut ConfigJson) -> Result<()> {
    qwen35::translate_layers(json)?;
    json.feed_forward()?;
    translate_experts(json)
}

pub fn translate_experts(json: &mut ConfigJson) -> Result<()> {
    json.experts()?;
    json.counts(&[
        ("moe_intermediate_size", "expert_feed_forward_length"),
        ("shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
    ])
}
