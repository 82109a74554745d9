//! From the tensors of `transformers` to GGUF's: other names, and in places another order of rows or other values.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, anyhow, ensure};
use strata_kernels::network::Pairing;

use super::names::{self, Names};
use crate::models::config::{Config, DeltaNetConfig, Layer};
use crate::weights::safetensors::SafetensorsModel;
use crate::weights::{Metadata, NGRAM_TABLE, Tensor};

/// How an architecture's tensors are named and stored in safetensors.
pub struct TensorDialect {
    /// The names of its blocks' tensors, beyond [`names::COMMON`]. A tensor with any other name is refused.
    pub names: &'static [Names],
    /// The files hold a norm's weight less one, except in a delta net's output norm.
    pub norms_less_one: bool,
}

/// Sets GGUF's keys for the n-gram hash's constants, which safetensors keep as tensors.
pub fn describe_ngram_table(model: &SafetensorsModel, architecture: &str, metadata: &mut Metadata) -> Result<()> {
    let Some((_, table)) = model.tensors.iter().find(|(name, _)| name.contains(".ngram_embedding.")) else {
        return Ok(());
    };
    metadata.set(format!("{architecture}.embedding_length_per_layer_input"), u32::try_from(table.columns())?);
    for (suffix, key) in [
        ("layer_multipliers", "ple.layer_multipliers"),
        ("ngram_heads_offsets", "ple.head_offsets"),
        ("ngram_heads_vocab_sizes", "ple.head_vocab_sizes"),
    ] {
        let found = model.integers.iter().find(|(name, _)| name.ends_with(suffix));
        let (_, values) = found.ok_or_else(|| anyhow!("tensor ple_embedding.{suffix} is missing"))?;
        metadata.set(format!("{architecture}.{key}"), values.clone());
    }
    Ok(())
}

/// With `tied`, the output head is the embedding table, and a copy of it in the files is left out.
pub fn translate_tensors(
    saved: BTreeMap<String, Tensor>,
    dialect: &TensorDialect,
    config: &Config,
    tied: bool,
) -> Result<BTreeMap<String, Tensor>> {
    let mut tensors = BTreeMap::new();
    for (name, tensor) in join_numbered(saved)? {
        let stem = name.strip_suffix(".weight").unwrap_or(&name);
        let inside_layer = stem.strip_prefix("layers.").and_then(|rest| rest.split_once('.'));
        let (layer, stem) = inside_layer.map_or((None, stem), |(layer, stem)| (layer.parse::<usize>().ok(), stem));
        if stem == "ple.ple_embedding.ngram_embedding" {
            tensors.insert(NGRAM_TABLE.into(), tensor);
            continue;
        }
        let kind = layer.and_then(|layer| config.layers.get(layer)).copied();
        let stem = rename(stem, dialect, config).filter(|_| kind.is_some() == inside_layer.is_some());
        let stem =
            stem.ok_or_else(|| anyhow!("tensor {name:?} has no place in the model that config.json describes"))?;
        for (stem, tensor) in
            rearrange(stem, tensor, kind, dialect, config).with_context(|| format!("tensor {name}"))?
        {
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

fn rename(stem: &str, dialect: &TensorDialect, config: &Config) -> Option<&'static str> {
    if stem == "post_attention_layernorm" {
        return Some(config.feed_forward_norm);
    }
    let mut pairs = dialect.names.iter().copied().flatten().chain(names::COMMON);
    pairs.find(|(theirs, _)| *theirs == stem).map(|(_, ours)| *ours)
}

/// Stacks `experts.N.*` and `ngram_embedding.shard_N.*`, which safetensors store one by one.
fn join_numbered(saved: BTreeMap<String, Tensor>) -> Result<BTreeMap<String, Tensor>> {
    let mut groups: BTreeMap<String, BTreeMap<usize, Tensor>> = BTreeMap::new();
    let mut tensors = BTreeMap::new();
    for (name, tensor) in saved {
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
    dialect: &TensorDialect,
    config: &Config,
) -> Result<Vec<(&'a str, Tensor)>> {
    let turns_neighbours = matches!(config.attention.form.pairing, Pairing::Neighbours);
    let squeezed = tensor.dims.iter().copied().filter(|dim| *dim != 1).collect::<Vec<_>>();
    let tensor = match (stem, layer) {
        ("indexer.qk_proj", Some(Layer::Attention(Some(indexer)))) => {
            let queries = indexer.heads * indexer.width;
            expect_rows(&tensor, queries + indexer.width)?;
            let (query, key) = (tensor.slice_rows(0..queries), tensor.slice_rows(queries..tensor.rows()));
            return Ok(vec![("indexer.q_proj", query), ("indexer.k_proj", key)]);
        }
        ("attn_q", _) if turns_neighbours => interleave_halves(&tensor, config.attention.heads, config)?,
        ("attn_k", _) if turns_neighbours => interleave_halves(&tensor, config.attention.kv_heads, config)?,
        ("ple_conv1d" | "ffn_gate_inp_shexp", _) if !squeezed.is_empty() => reshape(&tensor, squeezed),
        _ if dialect.norms_less_one && stem.contains("norm") && stem != "ssm_norm" => {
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

/// Reorders rows for a rope that turns neighbours. `transformers` turns value `i` of a head with `i + width / 2`.
fn interleave_halves(tensor: &Tensor, heads: usize, config: &Config) -> Result<Tensor> {
    let width = config.attention.head_width;
    expect_rows(tensor, heads * width)?;
    let source = |row: usize| row / width * width + row % width / 2 + row % 2 * (width / 2);
    Ok(tensor.gather_rows((0..tensor.rows()).map(|row| source(row)..source(row) + 1)))
}

/// In safetensors the value heads of one key head are adjacent; in GGUF, value head `j` has key head `j % key_heads`.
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
