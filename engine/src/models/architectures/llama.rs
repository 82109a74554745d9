//! Llama and its kin, such as SmolLM2: full attention, and a dense feed-forward block or, as in Mixtral, experts.

use anyhow::Result;
use strata_kernels::network::Pairing;

use super::Architecture;
use crate::models::config::{AttentionForm, Config};
use crate::models::keys::{Blocks, Keys};
use crate::models::transformers::{ConfigJson, Dialect, TensorDialect, names};

pub const ARCHITECTURE: Architecture = Architecture {
    name: "llama",
    config,
    transformers: Dialect {
        model_type: "llama",
        config_json,
        tensors: TensorDialect { names: &[names::FEED_FORWARD], norms_less_one: false },
    },
};

pub const ATTENTION: AttentionForm =
    AttentionForm { pairing: Pairing::Neighbours, head_norms: false, output_gate: false };

fn config(keys: &Keys) -> Result<Config> {
    keys.config(Blocks {
        layers: keys.attention_layers()?,
        attention: ATTENTION,
        feed_forward_norm: "ffn_norm",
        feed_forward_width: keys.size("feed_forward_length")?,
        experts: keys.optional_experts()?,
    })
}

fn config_json(json: &mut ConfigJson) -> Result<()> {
    json.rope(1.0)?;
    json.feed_forward()
}
