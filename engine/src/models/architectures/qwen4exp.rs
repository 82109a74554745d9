//! Flash-Next: Qwen3.5's mixture of experts, with sparse attention, hyper-connections and an n-gram embedding.

use anyhow::{Context, Result, ensure};
use strata_kernels::network::Activation;

use super::{Architecture, qwen35, qwen35moe};
use crate::models::config::{Config, HyperConnectionsConfig};
use crate::models::keys::Keys;
use crate::models::transformers::names::{self, Names};
use crate::models::transformers::{ConfigJson, Dialect, TensorDialect};
use crate::weights::safetensors::token_ids;

pub const ARCHITECTURE: Architecture = Architecture {
    name: "qwen4exp",
    config,
    transformers: Dialect {
        model_type: "qwen4_exp",
        config_json,
        tensors: TensorDialect {
            names: &[
                names::HEAD_NORMS,
                names::DELTA_NET,
                names::EXPERTS,
                names::SHARED_EXPERT,
                INDEXER,
                HYPER_CONNECTIONS,
                NGRAM,
            ],
            norms_less_one: true,
        },
    },
};

/// The indexer, which chooses the blocks of tokens that sparse attention reads.
const INDEXER: Names = &[
    ("self_attn.indexer.index_qk_proj", "indexer.qk_proj"),
    ("self_attn.indexer.q_layernorm", "indexer.q_norm"),
    ("self_attn.indexer.k_layernorm", "indexer.k_norm"),
];

/// The hyper-connections around attention and the experts, and the one before the output head.
const HYPER_CONNECTIONS: Names = &[
    ("attn_hyper_connection.hc_norm", "hc_attn_norm"),
    ("attn_hyper_connection.input_mix_weight_down", "hc_attn_down"),
    ("attn_hyper_connection.input_mix_weight_up", "hc_attn_up"),
    ("attn_hyper_connection.block_inject_weight", "hc_attn_inject"),
    ("mlp_hyper_connection.hc_norm", "hc_ffn_norm"),
    ("mlp_hyper_connection.input_mix_weight_down", "hc_ffn_down"),
    ("mlp_hyper_connection.input_mix_weight_up", "hc_ffn_up"),
    ("mlp_hyper_connection.block_inject_weight", "hc_ffn_inject"),
    ("hyper_connection_mixer.hc_norm", "output_hc_norm"),
    ("hyper_connection_mixer.input_mix_weight_down", "output_hc_down"),
    ("hyper_connection_mixer.input_mix_weight_up", "output_hc_up"),
];

/// The n-gram embedding, without its table.
const NGRAM: Names = &[
    ("ple.key_proj", "ple_key"),
    ("ple.value_proj", "ple_value"),
    ("ple.norm_key", "ple_norm_key"),
    ("ple.norm_query", "ple_norm_query"),
    ("ple.norm_conv", "ple_norm_conv"),
    ("ple.conv1d", "ple_conv1d"),
];

fn config(keys: &Keys) -> Result<Config> {
    let layers = keys.with_indexers(keys.hybrid_layers(Activation::Sigmoid)?)?;
    Ok(Config {
        hyper_connections: Some(HyperConnectionsConfig {
            count: keys.size("hyper_connection.count")?,
            rank: keys.size("hyper_connection.low_rank")?,
        }),
        ngram: keys.ngram(layers.len())?,
        takes_draft_block: true,
        ..qwen35moe::config_with(keys, layers)?
    })
}

fn config_json(json: &mut ConfigJson) -> Result<()> {
    let recurrent = qwen35::translate_layers(json)?;
    qwen35moe::translate_experts(json)?;
    translate_indexer(json, &recurrent)?;
    ensure!(json.json["output_gate_type"] == "sigmoid", "the key output_gate_type must be \"sigmoid\"");
    json.counts(&[("hc_count", "hyper_connection.count"), ("hc_lowrank", "hyper_connection.low_rank")])?;
    translate_ngram(json)
}

/// `recurrent` marks the delta nets' layers, which have no indexer.
fn translate_indexer(json: &mut ConfigJson, recurrent: &[bool]) -> Result<()> {
    if json.json["indexer_budget"].is_null() {
        return Ok(());
    }
    json.counts(&[
        ("indexer_n_heads", "attention.indexer.head_count"),
        ("indexer_head_dim", "attention.indexer.key_length"),
        ("indexer_budget", "attention.indexer.top_k"),
    ])?;
    let ratio = json.count("indexer_compress_ratio")? as i32;
    let ratios: Vec<i32> = recurrent.iter().map(|recurrent| if *recurrent { 0 } else { ratio }).collect();
    json.set("attention.compress_ratios", ratios);
    Ok(())
}

fn translate_ngram(json: &mut ConfigJson) -> Result<()> {
    // config.json counts layers from 1.
    let layers: Vec<i32> = token_ids(&json.json["ple_layer_ids"]).iter().map(|id| id.wrapping_sub(1) as i32).collect();
    if layers.is_empty() {
        return Ok(());
    }
    json.set("ple.layers", layers);
    json.counts(&[
        ("ngram_size", "ple.ngram_size"),
        ("heads_per_ngram", "ple.heads_per_ngram"),
        ("ple_conv_kernel_size", "ple.conv_kernel"),
    ])?;
    let separator = token_ids(&json.json["eos_token_id"]).first().copied();
    json.set("ple.eos_token_id", separator.context("the key eos_token_id is missing")?);
    Ok(())
}
