//! The keys and tensors of an mmproj file.

use anyhow::{Result, ensure};
use strata_kernels::network::GROUP_PATCHES;

use crate::weights::{ARCHITECTURE_KEY, Metadata};

const PROJECTOR: &str = "qwen3vl_merger";

/// An encoder's dimensions, as an mmproj file's keys give them.
#[derive(Clone, Copy, Debug)]
pub struct VisionConfig {
    pub blocks: u32,
    pub width: u32,
    pub hidden: u32,
    pub heads: u32,
    pub patch_side: u32,
    /// Of the table of positions.
    pub side: u32,
    /// The language model's width.
    pub output_width: u32,
}

pub(super) fn key(name: &str) -> String {
    format!("clip.vision.{name}")
}

impl VisionConfig {
    pub(super) fn read(metadata: &Metadata) -> Result<VisionConfig> {
        ensure!(
            metadata.get(ARCHITECTURE_KEY)? == Some("clip"),
            "this is no vision encoder; give the model's mmproj file"
        );
        let projector: &str = metadata.require("clip.projector_type")?;
        ensure!(projector == PROJECTOR, "it is another model's: its projector is {projector}, not {PROJECTOR}");
        let count = |name: &str| {
            let count: u32 = metadata.require(&key(name))?;
            ensure!((1..=1 << 16).contains(&count), "{} is {count}", key(name));
            Ok(count)
        };
        ensure!(count("spatial_merge_size")? == 2, "it does not merge two by two patches");
        Ok(VisionConfig {
            blocks: count("block_count")?,
            width: count("embedding_length")?,
            hidden: count("feed_forward_length")?,
            heads: count("attention.head_count")?,
            patch_side: count("patch_size")?,
            side: count("image_size")? / count("patch_size")?,
            output_width: count("projection_dim")?,
        })
    }

    /// An mmproj file's keys, with the usual values for all but these dimensions.
    pub fn metadata(&self, model_name: &str) -> Metadata {
        let mut metadata = Metadata::default();
        let texts = [(ARCHITECTURE_KEY, "clip"), ("general.type", "mmproj"), ("clip.projector_type", PROJECTOR)];
        texts.into_iter().chain([("general.name", model_name)]).for_each(|(key, text)| metadata.set(key, text));
        ["clip.has_vision_encoder", "clip.use_gelu"].into_iter().for_each(|key| metadata.set(key, true));
        let counts = [
            ("block_count", self.blocks),
            ("embedding_length", self.width),
            ("feed_forward_length", self.hidden),
            ("attention.head_count", self.heads),
            ("patch_size", self.patch_side),
            ("image_size", self.patch_side.saturating_mul(self.side)),
            ("projection_dim", self.output_width),
            ("spatial_merge_size", 2),
        ];
        counts.into_iter().for_each(|(name, count)| metadata.set(key(name), count));
        metadata.set(key("attention.layer_norm_epsilon"), 1e-6_f32);
        ["image_mean", "image_std"].into_iter().for_each(|name| metadata.set(key(name), vec![0.5_f32; 3]));
        metadata
    }

    /// Every tensor's name and dimensions.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let [width, hidden, patch, side, output] =
            [self.width, self.hidden, self.patch_side, self.side, self.output_width].map(|count| count as usize);
        let mut tensors = vec![
            ("v.patch_embd.weight.1".into(), vec![patch, patch, 3, width]),
            ("v.position_embd.weight".into(), vec![width, side * side]),
        ];
        let mut with_bias = |stem: &str, dims: &[usize]| {
            tensors.push((format!("{stem}.weight"), dims.to_vec()));
            tensors.push((format!("{stem}.bias"), vec![dims[dims.len() - 1]]));
        };
        with_bias("v.patch_embd", &[patch, patch, 3, width]);
        for block in 0..self.blocks {
            let parts: [(&str, &[usize]); 6] = [
                ("ln1", &[width]),
                ("attn_qkv", &[width, 3 * width]),
                ("attn_out", &[width, width]),
                ("ln2", &[width]),
                ("ffn_up", &[width, hidden]),
                ("ffn_down", &[hidden, width]),
            ];
            parts.into_iter().for_each(|(part, dims)| with_bias(&format!("v.blk.{block}.{part}"), dims));
        }
        with_bias("v.post_ln", &[width]);
        with_bias("mm.0", &[GROUP_PATCHES * width; 2]);
        with_bias("mm.2", &[GROUP_PATCHES * width, output]);
        tensors
    }
}
