//! Qwen3.5: gated delta nets with gated attention in every fourth layer, and a dense feed-forward block.

use anyhow::Result;
use strata_kernels::network::{Activation, Pairing};

use super::Architecture;
use crate::models::config::{AttentionForm, Config};
use crate::models::keys::{Blocks, Keys};
use crate::models::transformers::{ConfigJson, Dialect, TensorDialect, names};

pub const ARCHITECTURE: Architecture = Architecture {
    name: "qwen35",
    config,
    transformers: Dialect {
        model_type: "qwen3_5",
        config_json,
        tensors: TensorDialect {
            names: &[names::HEAD_NORMS, names::DELTA_NET, names::FEED_FORWARD],
            norms_less_one: true,
        },
    },
};

pub const ATTENTION: AttentionForm = AttentionForm { pairing: Pairing::Halves, head_norms: true, output_gate: true };

fn config(keys: &Keys) -> Result<Config> {
    keys.config(Blocks {
        layers: keys.hybrid_layers(Activation::Silu)?,
        attention: ATTENTION,
        feed_forward_norm: "post_attention_norm",
        feed_forward_width: keys.size("feed_forward_length")?,
        experts: None,
    })
}

fn config_json(json: &mut ConfigJson) -> Result<()> {
    translate_layers(json)?;
    json.feed_forward()
}

/// Translates the rope and the delta nets. Returns for each layer whether it is a delta net.
pub fn translate_layers(json: &mut ConfigJson) -> Result<Vec<bool>> {
    json.rope(0.25)?;
    // Only images use the rope's sections, but llama.cpp needs the key.
    let mut sections: Vec<i32> =
        serde_json::from_value(json.rope_parameters()["mrope_section"].clone()).unwrap_or(vec![11, 11, 10]);
    sections.resize(4, 0);
    json.set("rope.dimension_sections", sections);

    json.counts(&[
        ("linear_conv_kernel_dim", "ssm.conv_kernel"),
        ("linear_key_head_dim", "ssm.state_size"),
        ("linear_num_key_heads", "ssm.group_count"),
        ("linear_num_value_heads", "ssm.time_step_rank"),
    ])?;
    let value_heads = json.count("linear_num_value_heads")?;
    json.set("ssm.inner_size", json.count("linear_value_head_dim")?.saturating_mul(value_heads));
    let interval = json.count_or("full_attention_interval", 4)?;
    json.set("full_attention_interval", interval);
    // The bound only keeps the list short: a model of so many layers is refused when its GGUF keys are read.
    let layers = json.count("num_hidden_layers")?.min(u16::MAX.into());
    let recurrent: Vec<bool> = match json.json["layer_types"].as_array() {
        Some(types) => types.iter().map(|kind| kind == "linear_attention").collect(),
        None => (1..=layers).map(|number| number % interval != 0).collect(),
    };
    json.set("attention.recurrent_layers", recurrent.clone());
    Ok(recurrent)
}
