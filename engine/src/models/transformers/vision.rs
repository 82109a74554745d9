//! Translates a checkpoint's vision encoder to the keys and tensors of an mmproj file.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value as Json;

use crate::models::vision_config::VisionConfig;
use crate::weights::{Metadata, Tensor};

/// A part of a tensor's name in a checkpoint, and in an mmproj file.
const NAMES: [(&str, &str); 12] = [
    ("patch_embed.proj", "v.patch_embd"),
    ("pos_embed", "v.position_embd"),
    ("blocks.", "v.blk."),
    ("norm1", "ln1"),
    ("norm2", "ln2"),
    ("attn.qkv", "attn_qkv"),
    ("attn.proj", "attn_out"),
    ("mlp.linear_fc1", "ffn_up"),
    ("mlp.linear_fc2", "ffn_down"),
    ("merger.norm", "v.post_ln"),
    ("merger.linear_fc1", "mm.0"),
    ("merger.linear_fc2", "mm.2"),
];

#[derive(Deserialize)]
struct ConfigJson {
    depth: u32,
    hidden_size: u32,
    intermediate_size: u32,
    num_heads: u32,
    patch_size: u32,
    spatial_merge_size: u32,
    num_position_embeddings: u32,
    out_hidden_size: u32,
    hidden_act: String,
}

/// `config` is config.json's `vision_config`, and `preprocessor` is preprocessor_config.json, or null.
pub fn describe_encoder(config: &Json, preprocessor: &Json, model_name: &str) -> Result<Metadata> {
    let json = ConfigJson::deserialize(config).context("config.json's vision_config")?;
    ensure!(json.hidden_act == "gelu_pytorch_tanh", "the vision encoder's activation {} is unknown", json.hidden_act);
    let config = VisionConfig {
        blocks: json.depth,
        width: json.hidden_size,
        hidden: json.intermediate_size,
        heads: json.num_heads,
        patch_side: json.patch_size,
        side: json.num_position_embeddings.isqrt(),
        output_width: json.out_hidden_size,
    };
    let mut metadata = config.metadata(model_name);
    metadata.set("clip.vision.spatial_merge_size", json.spatial_merge_size);
    for name in ["image_mean", "image_std"] {
        if let Ok(values) = Vec::<f32>::deserialize(&preprocessor[name]) {
            metadata.set(format!("clip.vision.{name}"), values);
        }
    }
    if let Ok(pixels) = u32::deserialize(&preprocessor["size"]["shortest_edge"]) {
        metadata.set("clip.vision.image_min_pixels", pixels);
    }
    Ok(metadata)
}

/// `saved` has the names after `visual.`.
pub fn translate_encoder(saved: BTreeMap<String, Tensor>) -> BTreeMap<String, Tensor> {
    let mut tensors = BTreeMap::new();
    for (name, tensor) in saved {
        let name = NAMES.iter().fold(name, |name, (theirs, ours)| name.replace(theirs, ours));
        // The two frames of the patches' kernel become two tensors.
        let [columns, rows, 2, channels, outputs] = tensor.dims[..] else {
            tensors.insert(name, tensor);
            continue;
        };
        for (frame, suffix) in ["", ".1"].into_iter().enumerate() {
            let planes =
                (0..channels * outputs).map(|plane| (2 * plane + frame) * rows..(2 * plane + frame + 1) * rows);
            let mut kernel = tensor.gather_rows(planes);
            kernel.dims = vec![columns, rows, channels, outputs];
            tensors.insert(format!("{name}{suffix}"), kernel);
        }
    }
    tensors
}
