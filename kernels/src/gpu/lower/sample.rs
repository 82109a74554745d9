//! Picks tokens on the card, so that only they come back.

use super::{Launch, Lowering};
use crate::Result;
use crate::backend::{Adjustment, Sampling};
use crate::gpu::abi::{Ptr, device_structs, family};

family!(SAMPLE = "common/sample.cu", { summarise_logits(SampleArgs), pick_token(SampleArgs) });

/// Tokens that a warp sums up.
const SLICE: usize = 256;

/// What the kernel gives in place of a token, for a row with a logit that is not finite.
pub const NOT_FINITE: u32 = u32::MAX;

device_structs! {
    /// One row's `Sampling`.
    #[derive(bytemuck::Pod, bytemuck::Zeroable)]
    struct Pick {
        seed: u64,
        temperature: f32,
        top_p: f32,
        min_p: f32,
        top_k: u32,
        first_adjustment: i32,
        adjustment_count: i32,
    }

    /// The layout of `Adjustment`.
    struct TokenAdjustment {
        token: u32,
        repeat_penalty: f32,
        offset: f32,
    }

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

const _: () = assert!(size_of::<TokenAdjustment>() == size_of::<Adjustment>());

impl Pick {
    /// Appends the sampling's adjustments to those of the step.
    pub fn new(sampling: &Sampling, adjustments: &mut Vec<Adjustment>) -> Pick {
        let &Sampling { temperature, top_k, top_p, min_p, seed, .. } = sampling;
        let (first_adjustment, adjustment_count) = (adjustments.len() as i32, sampling.adjustments.len() as i32);
        adjustments.extend(&sampling.adjustments);
        Pick {
            seed: if temperature == 0.0 { 0 } else { seed },
            temperature,
            top_p,
            min_p,
            top_k,
            first_adjustment,
            adjustment_count,
        }
    }
}

impl Lowering<'_> {
    pub(super) fn sample(&mut self) -> Result<()> {
        let logits = self.buffer(self.program.network.logits);
        let slices = (logits.width as usize).div_ceil(SLICE);
        let arguments = SampleArgs {
            logits: logits.data.cast(),
            picks: self.program.picks(),
            adjustments: self.program.adjustments(),
            scaled: self.scratch(self.rows * slices * SLICE),
            summaries: self.scratch(self.rows * slices),
            tokens: self.program.picked.on_card(),
            vocabulary: logits.width,
        };
        self.launch((&SAMPLE, "summarise_logits"), &[], Launch::new([slices.div_ceil(8), self.rows], 256), &arguments)?;
        self.launch((&SAMPLE, "pick_token"), &[], Launch::new([self.rows], 1024), &arguments)
    }
}
