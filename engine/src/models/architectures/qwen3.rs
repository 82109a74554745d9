//! Qwen3: full attention with norms on its heads, and a dense feed-forward block.

use anyhow::Result;
use strata_kernels::network::Pairing;

use super::Architecture;
use crate::models::config::{AttentionForm, Config};
use crate::models::keys::{Blocks, Keys};
use crate::models::transformers::{ConfigJson, Dialect, TensorDialect, names};

pub const ARCHITECTURE: Architecture = Architecture {
    name: "qwen3",
    config,
    transformers: Dialect {
        model_type: "qwen3",
        config_json,
        tensors: TensorDialect { names: &[names::HEAD_NORMS, names::FEED_FORWARD], norms_less_one: false },
    },
};

pub const ATTENTION: AttentionForm = AttentionForm { pairing: Pairing::Halves, head_norms: true, output_gate: false };

fn config(keys: &Keys) -> Result<Config> {
    keys.config(Blocks {
        layers: keys.attention_layers()?,
        attention: ATTENTION,
        feed_forward_norm: "ffn_norm",
        feed_forward_width: keys.size("feed_forward_length")?,
        experts: None,
    })
}

fn config_json(json: &mut ConfigJson) -> Result<()> {
    json.rope(1.0)?;
    json.feed_forward()
}
