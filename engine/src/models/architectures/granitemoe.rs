//! Granite's mixture of experts: Llama's attention, with scales on the embedding, the residual and the logits.

use anyhow::Result;

use super::{Architecture, llama};
use crate::models::config::{Config, SharedExpertConfig};
use crate::models::keys::{Blocks, Keys};
use crate::models::transformers::names::Names;
use crate::models::transformers::{ConfigJson, Dialect, TensorDialect};

pub const ARCHITECTURE: Architecture = Architecture {
    name: "granitemoe",
    config,
    transformers: Dialect {
        model_type: "granitemoe",
        config_json,
        tensors: TensorDialect { names: &[EXPERTS], norms_less_one: false },
    },
};

/// The router and the routed experts, under the names of transformers 4 and of transformers 5.
const EXPERTS: Names = &[
    ("block_sparse_moe.router.layer", "ffn_gate_inp"),
    ("block_sparse_moe.router", "ffn_gate_inp"),
    ("block_sparse_moe.input_linear", "ffn_gate_up_exps"),
    ("block_sparse_moe.experts.gate_up_proj", "ffn_gate_up_exps"),
    ("block_sparse_moe.output_linear", "ffn_down_exps"),
    ("block_sparse_moe.experts.down_proj", "ffn_down_exps"),
];

fn config(keys: &Keys) -> Result<Config> {
    let shared_width = keys.optional_size("expert_shared_feed_forward_length")?;
    keys.config(Blocks {
        layers: keys.attention_layers()?,
        attention: llama::ATTENTION,
        feed_forward_norm: "ffn_norm",
        feed_forward_width: keys.size("feed_forward_length")?,
        experts: Some(keys.experts(shared_width.map(|width| SharedExpertConfig { width, gated: false }))?),
    })
}

fn config_json(json: &mut ConfigJson) -> Result<()> {
    json.reals(&[
        ("attention_multiplier", "attention.scale"),
        ("embedding_multiplier", "embedding_scale"),
        ("residual_multiplier", "residual_scale"),
        ("logits_scaling", "logit_scale"),
    ])?;
    json.rope(1.0)?;
    json.feed_forward()?;
    json.experts()
}
