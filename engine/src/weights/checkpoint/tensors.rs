//! From a checkpoint's tensors to GGUF's: other names, and in places another order of rows or other values.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, anyhow, ensure};

use crate::weights::config::{DeltaNetConfig, Layer};
use crate::weights::{Config, NGRAM_TABLE, Tensor};

/// Checkpoint name and GGUF name, both without `.weight` and, inside a layer, without the layer's prefix.
const NAMES: &[(&str, &str)] = &[
    ("embed_tokens", "token_embd"),
    ("lm_head", "output"),
    ("norm", "output_norm"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.indexer.index_qk_proj", "indexer.qk_proj"),
    ("self_attn.indexer.q_layernorm", "indexer.q_norm"),
    ("self_attn.indexer.k_layernorm", "indexer.k_norm"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps"),
    ("mlp.experts.gate_proj", "ffn_gate_exps"),
    ("mlp.experts.up_proj", "ffn_up_exps"),
    ("mlp.experts.down_proj", "ffn_down_exps"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("block_sparse_moe.router.layer", "ffn_gate_inp"),
    ("block_sparse_moe.router", "ffn_gate_inp"),
    ("block_sparse_moe.input_linear", "ffn_gate_up_exps"),
    ("block_sparse_moe.experts.gate_up_proj", "ffn_gate_up_exps"),
    ("block_sparse_moe.output_linear", "ffn_down_exps"),
    ("block_sparse_moe.experts.down_proj", "ffn_down_exps"),
    ("ple.key_proj", "ple_key"),
    ("ple.value_proj", "ple_value"),
    ("ple.norm_key", "ple_norm_key"),
    ("ple.norm_query", "ple_norm_query"),
    ("ple.norm_conv", "ple_norm_conv"),
    ("ple.conv1d", "ple_conv1d"),
];
const MIXERS: [(&str, &str); 3] =
    [("attn_hyper_connection", "hc_attn"), ("mlp_hyper_connection", "hc_ffn"), ("hyper_connection_mixer", "output_hc")];
const MIXER_PARTS: [(&str, &str); 4] = [
    ("hc_norm", "norm"),
    ("input_mix_weight_down", "down"),
    ("input_mix_weight_up", "up"),
    ("block_inject_weight", "inject"),
];

pub fn translate(
    checkpoint: BTreeMap<String, Tensor>,
    config: &Config,
    tied: bool,
) -> Result<BTreeMap<String, Tensor>> {
    let mut tensors = BTreeMap::new();
    for (name, tensor) in join_numbered(checkpoint)? {
        let stem = name.strip_suffix(".weight").unwrap_or(&name);
        let inside_layer = stem.strip_prefix("layers.").and_then(|rest| rest.split_once('.'));
        let (layer, stem) = inside_layer.map_or((None, stem), |(layer, stem)| (layer.parse::<usize>().ok(), stem));
        if stem == "ple.ple_embedding.ngram_embedding" {
            tensors.insert(NGRAM_TABLE.into(), tensor);
            continue;
        }
        let kind = layer.and_then(|layer| config.layers.get(layer)).copied();
        let stem = rename(stem, config).filter(|_| kind.is_some() == inside_layer.is_some());
        let stem =
            stem.ok_or_else(|| anyhow!("tensor {name:?} has no place in the model that config.json describes"))?;
        for (stem, tensor) in rearrange(&stem, tensor, kind, config).with_context(|| format!("tensor {name}"))? {
            let prefix = layer.map_or(String::new(), |layer| format!("blk.{layer}."));
            let suffix = if matches!(stem, "ssm_a" | "ssm_dt.bias") { "" } else { ".weight" };
            tensors.insert(format!("{prefix}{stem}{suffix}"), tensor);
        }
    }
    if tied {
        tensors.remove("output.weight");
    }
    ensure!(tied || tensors.contains_key("output.weight"), "tensor lm_head.weight is missing");
    Ok(tensors)
}

fn rename(stem: &str, config: &Config) -> Option<String> {
    let find = |table: &[(&str, &'static str)], name: &str| table.iter().find(|pair| pair.0 == name).map(|pair| pair.1);
    if stem == "post_attention_layernorm" {
        return Some(config.architecture.feed_forward_norm().into());
    }
    find(NAMES, stem).map(String::from).or_else(|| {
        let (mixer, part) = stem.split_once('.')?;
        Some(format!("{}_{}", find(&MIXERS, mixer)?, find(&MIXER_PARTS, part)?))
    })
}

/// Stacks `experts.N.*` and `ngram_embedding.shard_N.*`, which a checkpoint stores one by one.
fn join_numbered(checkpoint: BTreeMap<String, Tensor>) -> Result<BTreeMap<String, Tensor>> {
    let mut groups: BTreeMap<String, BTreeMap<usize, Tensor>> = BTreeMap::new();
    let mut tensors = BTreeMap::new();
    for (name, tensor) in checkpoint {
        let numbered = [(".experts.", ".experts."), (".shard_", ".")].into_iter().find_map(|(marker, joint)| {
            let (before, rest) = name.split_once(marker)?;
            let (number, after) = rest.split_once('.')?;
            Some((format!("{before}{joint}{after}"), number.parse().ok()?))
        });
        match numbered {
            Some((group, number)) => groups.entry(group).or_default().insert(number, tensor),
            None => tensors.insert(name, tensor),
        };
    }
    for (name, group) in groups {
        ensure!(group.keys().copied().eq(0..group.len()), "a part of tensor {name:?} is missing");
        let parts: Vec<_> = group.into_values().collect();
        let is_stack = name.contains(".experts.");
        let fits = |part: &Tensor| {
            (part.format, part.columns()) == (parts[0].format, parts[0].columns())
                && (!is_stack || part.dims == parts[0].dims)
        };
        ensure!(parts.iter().all(fits), "the parts of tensor {name:?} differ in shape or type");
        let mut joined = Tensor::join(&parts);
        if is_stack {
            joined.dims = vec![parts[0].columns(), parts[0].rows(), parts.len()];
        }
        tensors.insert(name, joined);
    }
    Ok(tensors)
}

fn rearrange<'a>(
    stem: &'a str,
    tensor: Tensor,
    layer: Option<Layer>,
    config: &Config,
) -> Result<Vec<(&'a str, Tensor)>> {
    let architecture = config.architecture;
    let squeezed = tensor.dims.iter().copied().filter(|dim| *dim != 1).collect::<Vec<_>>();
    let tensor = match (stem, layer) {
        ("indexer.qk_proj", Some(Layer::Attention(Some(indexer)))) => {
            let queries = indexer.heads * indexer.width;
            expect_rows(&tensor, queries + indexer.width)?;
            let (query, key) = (tensor.slice_rows(0..queries), tensor.slice_rows(queries..tensor.rows()));
            return Ok(vec![("indexer.q_proj", query), ("indexer.k_proj", key)]);
        }
        ("attn_q", _) if !architecture.is_qwen() => interleave_halves(&tensor, config.attention.heads, config)?,
        ("attn_k", _) if !architecture.is_qwen() => interleave_halves(&tensor, config.attention.kv_heads, config)?,
        ("ple_conv1d" | "ffn_gate_inp_shexp", _) if !squeezed.is_empty() => reshape(&tensor, squeezed),
        // These checkpoints store a norm's weight less one.
        _ if architecture.is_hybrid() && stem.contains("norm") && stem != "ssm_norm" => {
            map(&tensor, |weight| weight + 1.0)
        }
        (_, Some(Layer::DeltaNet(net))) => reorder_value_heads(stem, tensor, net)?,
        _ => tensor,
    };
    Ok(vec![(stem, tensor)])
}

fn expect_rows(tensor: &Tensor, rows: usize) -> Result<()> {
    ensure!(tensor.rows() == rows, "it has {} rows, but config.json calls for {rows}", tensor.rows());
    Ok(())
}

fn map(tensor: &Tensor, change: impl Fn(f32) -> f32) -> Tensor {
    Tensor::from_values(tensor.dims.clone(), &tensor.values().into_iter().map(change).collect::<Vec<_>>())
}

fn reshape(tensor: &Tensor, dims: Vec<usize>) -> Tensor {
    Tensor::new(dims, tensor.format, tensor.contiguous())
}

/// A checkpoint's rope turns value `i` of a head with `i + width / 2`; these architectures' GGUFs turn neighbours.
fn interleave_halves(tensor: &Tensor, heads: usize, config: &Config) -> Result<Tensor> {
    let width = config.attention.head_width;
    expect_rows(tensor, heads * width)?;
    let source = |row: usize| row / width * width + row % width / 2 + row % 2 * (width / 2);
    Ok(tensor.gather_rows((0..tensor.rows()).map(|row| source(row)..source(row) + 1)))
}

/// In a checkpoint the value heads of one key head are adjacent; in GGUF, value head `j` has key head `j % key_heads`.
fn reorder_value_heads(stem: &str, tensor: Tensor, net: DeltaNetConfig) -> Result<Tensor> {
    let heads = move |start: usize, size: usize| {
        (0..net.value_heads).map(move |head| -> Range<usize> {
            let source = head % net.key_heads * (net.value_heads / net.key_heads) + head / net.key_heads;
            start + source * size..start + (source + 1) * size
        })
    };
    let by_rows = |start: usize, size: usize| {
        expect_rows(&tensor, start + net.value_heads * size)?;
        Ok(tensor.gather_rows(std::iter::once(0..start).filter(|run| !run.is_empty()).chain(heads(start, size))))
    };
    let by_columns = |size: usize| {
        let columns = net.value_heads * size;
        ensure!(
            tensor.columns() == columns,
            "it has {} columns, but config.json calls for {columns}",
            tensor.columns()
        );
        let mut bytes = Vec::with_capacity(tensor.byte_count());
        for row in (0..tensor.rows()).map(|row| tensor.row(row)) {
            heads(0, tensor.format.row_bytes(size)).for_each(|run| bytes.extend_from_slice(&row[run]));
        }
        tensor.release();
        Ok(Tensor::new(tensor.dims.clone(), tensor.format, bytes.into()))
    };
    match stem {
        "attn_qkv" | "ssm_conv1d" => by_rows(net.channels() - net.value_width(), net.head_width),
        "attn_gate" => by_rows(0, net.head_width),
        "ssm_alpha" | "ssm_beta" => by_rows(0, 1),
        "ssm_out" => by_columns(net.head_width),
        "ssm_dt.bias" => by_columns(1),
        "ssm_a" => Ok(map(&by_columns(1)?, |log| -log.exp())),
        _ => Ok(tensor),
    }
}
