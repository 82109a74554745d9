//! Builds the vision encoder that an mmproj file describes: Qwen3-VL's tower, without its "deepstack" taps.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use strata_kernels::network::{
    Encoder, EncoderBlock, GROUP_PATCHES, Gelu, LayerNorm, Linear, Matrix, Perceptron, Vector,
};
use strata_kernels::quant::Format;

use super::architectures::config_of;
use super::vision_config::{VisionConfig, key};
use crate::images::{END_NAME, PAD_NAME, Preprocessing, START_NAME};
use crate::weights::{Tensor, Weights};

const ROPE_BASE: f32 = 1e4;
/// The checkpoints' own. llama.cpp's converter leaves it out.
const LEAST_PIXELS: usize = 65_536;

/// All that a model needs to see.
#[derive(Clone)]
pub struct Vision {
    pub encoder: Arc<Encoder>,
    pub preprocessing: Preprocessing,
    /// What the language model reads as an image's tokens, wherever it looks at ids.
    pub pad_token: u32,
}

/// Whether a model's rope has the three axes that images need, and its pairs take them in turn.
pub fn takes_images(model: &Weights) -> bool {
    let sections = model.metadata().get::<Vec<u32>>(&format!("{}.rope.dimension_sections", model.architecture()));
    let Some(&[time, row, column, ..]) = sections.as_ref().ok().and_then(Option::as_deref) else { return false };
    let pairs = time.saturating_add(row).saturating_add(column);
    column > 0 && [time, row, column] == [pairs.div_ceil(3), pairs.saturating_add(1) / 3, pairs / 3]
}

impl Vision {
    /// `mmproj` as the encoder of `model`, for images of at most so many tokens. It reads none of the large matrices.
    pub fn new(model: &Weights, mmproj: &Weights, most_tokens: usize) -> Result<Vision> {
        Vision::build(model, mmproj, most_tokens).with_context(|| mmproj.path().display().to_string())
    }

    fn build(model: &Weights, mmproj: &Weights, most_tokens: usize) -> Result<Vision> {
        let (metadata, name) = (mmproj.metadata(), model.name());
        let config = VisionConfig::read(metadata)?;
        ensure!(takes_images(model), "{name} takes no images; Flash-Next and the Qwen3.5 family do");
        let (theirs, ours) = (config.output_width as usize, config_of(model)?.width);
        ensure!(
            theirs == ours,
            "it is another model's: its tokens have {theirs} values, and those of {name} have {ours}"
        );
        check_tensors(mmproj, &config)?;

        let tokens: &[String] = model.metadata().get("tokenizer.ggml.tokens")?.unwrap_or_default();
        let id = |wanted| {
            tokens.iter().rposition(|token| token == wanted).with_context(|| format!("{name} has no token {wanted}"))
        };
        let (_, pad_token, _) = (id(START_NAME)?, id(PAD_NAME)? as u32, id(END_NAME)?);

        let channels = |name: &str| -> Result<[f32; 3]> {
            let values = metadata.require::<Vec<f32>>(&key(name))?.try_into().ok();
            let values: [f32; 3] = values.with_context(|| format!("{} does not have three values", key(name)))?;
            Ok(values.map(|share| 255.0 * share))
        };
        let token_pixels = GROUP_PATCHES * (config.patch_side as usize).pow(2);
        let least_pixels =
            metadata.get::<u32>(&key("image_min_pixels"))?.map_or(LEAST_PIXELS, |pixels| pixels as usize);
        let preprocessing = Preprocessing {
            patch_side: config.patch_side as usize,
            least_tokens: (least_pixels / token_pixels).clamp(1, most_tokens),
            most_tokens,
        };
        let (means, factors) = (channels("image_mean")?, channels("image_std")?.map(f32::recip));
        let epsilon = metadata.require(&key("attention.layer_norm_epsilon"))?;
        let tensors = Tensors { mmproj, epsilon, means, factors };
        Ok(Vision { encoder: tensors.encoder(&config, most_tokens).into(), preprocessing, pad_token })
    }
}

fn check_tensors(mmproj: &Weights, config: &VisionConfig) -> Result<()> {
    let wanted = config.tensors();
    let names: BTreeSet<&str> = wanted.iter().map(|(name, _)| name.as_str()).collect();
    if let Some((name, _)) = mmproj.tensors().find(|(name, _)| !names.contains(name)) {
        bail!("it is another model's: tensor {name:?} has no place in this encoder");
    }
    wanted.iter().try_for_each(|(name, dims)| {
        let tensor = mmproj.tensor(name).with_context(|| format!("tensor {name} is missing"))?;
        ensure!(tensor.has_dims(dims), "tensor {name} is {:?}, not {dims:?}", tensor.dims);
        Ok(())
    })
}

/// A file whose tensors have been checked.
struct Tensors<'a> {
    mmproj: &'a Weights,
    epsilon: f32,
    means: [f32; 3],
    factors: [f32; 3],
}

impl Tensors<'_> {
    fn get(&self, name: &str) -> &Tensor {
        self.mmproj.tensor(name).expect("the tensors were checked")
    }

    fn vector(&self, stem: &str, suffix: &str) -> Vector {
        self.get(&format!("{stem}.{suffix}")).values().into()
    }

    fn linear(&self, stem: &str) -> Linear {
        let tensor = self.get(&format!("{stem}.weight"));
        let matrix = Matrix {
            bytes: tensor.contiguous(),
            format: tensor.format,
            rows: tensor.rows(),
            columns: tensor.columns(),
        };
        Linear { matrix, bias: self.vector(stem, "bias") }
    }

    fn norm(&self, stem: &str) -> LayerNorm {
        LayerNorm { weight: self.vector(stem, "weight"), bias: self.vector(stem, "bias"), epsilon: self.epsilon }
    }

    fn encoder(&self, config: &VisionConfig, most_tokens: usize) -> Encoder {
        // The embedding takes two frames of a video, and a still image is both.
        let [first, second] = ["weight", "weight.1"].map(|frame| self.vector("v.patch_embd", frame));
        let sums = Vec::from_iter(first.iter().zip(second.iter()).flat_map(|(a, b)| (a + b).to_le_bytes()));
        let (rows, quarter) = (config.width as usize, config.width / config.heads / 4);
        let matrix = Matrix { bytes: sums.into(), format: Format::F32, rows, columns: first.len() / rows };
        let perceptron = |[norm, up, down]: [String; 3], gelu| Perceptron {
            norm: self.norm(&norm),
            up: self.linear(&up),
            gelu,
            down: self.linear(&down),
        };
        let block = |index: u32| {
            let stem = |part| format!("v.blk.{index}.{part}");
            EncoderBlock {
                norm: self.norm(&stem("ln1")),
                qkv: self.linear(&stem("attn_qkv")),
                output: self.linear(&stem("attn_out")),
                feed_forward: perceptron(["ln2", "ffn_up", "ffn_down"].map(stem), Gelu::Tanh),
            }
        };
        Encoder {
            means: self.means,
            factors: self.factors,
            embedding: Linear { matrix, bias: self.vector("v.patch_embd", "bias") },
            positions: self.vector("v.position_embd", "weight"),
            blocks: (0..config.blocks).map(block).collect(),
            merger: perceptron(["v.post_ln", "mm.0", "mm.2"].map(String::from), Gelu::Exact),
            heads: config.heads as usize,
            frequencies: (0..quarter).map(|pair| ROPE_BASE.powf(-(pair as f32) / quarter as f32)).collect(),
            most_tokens,
        }
    }
}
