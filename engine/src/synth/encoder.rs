//! A vision encoder with random weights, as an mmproj file.

use strata_kernels::quant::Format;

use crate::models::VisionConfig;
use crate::weights::{Metadata, Recipe, SYNTHETIC_KEY};

/// Flash-Next's tower, or for a tiny model a tiny one.
pub(super) fn recipes(model_name: &str, model_width: usize, seed: u64) -> (Metadata, Vec<Recipe>) {
    let output_width = model_width as u32;
    let real =
        VisionConfig { blocks: 27, width: 1152, hidden: 4304, heads: 16, patch_side: 16, side: 48, output_width };
    let config = if model_width >= 1024 {
        real
    } else {
        VisionConfig { blocks: 2, width: 64, hidden: 80, heads: 4, side: 6, ..real }
    };
    let mut metadata = config.metadata(model_name);
    metadata.set(SYNTHETIC_KEY, true);
    let recipe = |((name, dims), index): ((String, Vec<usize>), u64)| {
        let (is_matrix, is_norm) =
            (dims.len() == 2 && !name.contains("position"), dims.len() == 1 && name.ends_with("weight"));
        let inputs: usize = dims[..dims.len() - 1].iter().product();
        let (format, rms) = match dims.len() {
            1 => (Format::F32, 0.1),
            _ => (if is_matrix { Format::BF16 } else { Format::F32 }, (inputs as f32).sqrt().recip()),
        };
        let fill = move |rows: std::ops::Range<usize>, bytes: &mut [u8]| {
            format.fill_random(bytes, rms, seed.wrapping_mul(1 << 44) ^ index << 32 ^ rows.start as u64);
            for value in bytes.as_chunks_mut().0.iter_mut().filter(|_| is_norm) {
                *value = (1.0 + f32::from_le_bytes(*value)).to_le_bytes();
            }
        };
        Recipe { name, dims, format, fill: Box::new(fill) }
    };
    (metadata, config.tensors().into_iter().zip(0..).map(recipe).collect())
}
