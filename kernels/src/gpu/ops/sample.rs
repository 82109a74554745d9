//! Picks tokens on the card, so that only they come back.

use super::builder::{Builder, moving};
use super::inputs::{self, Pick, TokenAdjustment};
use super::step::Grid;
use crate::Result;
use crate::backend::Work;
use crate::gpu::abi::{Ptr, device_structs};
use crate::gpu::jit::family;

family!(SAMPLE = "common/sample.cu", { summarise_logits(SampleArgs), pick_token(SampleArgs) });

/// Tokens that a warp sums up.
const SLICE: usize = 256;

/// What the kernel gives in place of a token, for a row with a logit that is not finite.
pub const NOT_FINITE: u32 = u32::MAX;

device_structs! {
    /// A slice's largest scaled logit, its odds relative to that, and the token that wins the draw in it.
    struct SliceSummary {
        top: f32,
        mass: f32,
        score: u32,
        token: u32,
    }

    struct SampleArgs {
        logits: Ptr<f32>,
        picks: Ptr<Pick>,
        adjustments: Ptr<TokenAdjustment>,
        /// The logits after adjustments and temperature, in whole slices.
        scaled: Ptr<f32>,
        summaries: Ptr<SliceSummary>,
        tokens: Ptr<u32>,
        vocabulary: i32,
    }
}

/// Leaves a token for each row of logits in `tokens`.
pub fn sample(builder: &mut Builder, tokens: Ptr<u32>) -> Result<()> {
    let (logits, rows) = (builder.buffer(builder.resources.network.logits), builder.rows);
    let slices = (logits.width as usize).div_ceil(SLICE);
    let arguments = SampleArgs {
        logits: logits.data.cast(),
        picks: inputs::picks(builder.resources),
        adjustments: inputs::adjustments(builder.resources),
        scaled: builder.scratch(rows * slices * SLICE),
        summaries: builder.scratch(rows * slices),
        tokens,
        vocabulary: logits.width,
    };
    let grid = Grid::new([slices.div_ceil(8), rows], 256);
    builder.launch((&SAMPLE, "summarise_logits"), &[], grid, &arguments, moving(2 * rows, &[logits]))?;
    let work = Work::moving(rows * slices * size_of::<SliceSummary>());
    builder.launch((&SAMPLE, "pick_token"), &[], Grid::new([rows], 1024), &arguments, work)
}
