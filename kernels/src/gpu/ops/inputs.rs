//! What the host sends to the card for each step, so that launches need hold no token, position or setting.

use super::resources::Resources;
use crate::backend::{Adjustment, MAX_DECODE_ROWS, PAGE_TOKENS, Sampling};
use crate::gpu::abi::{Ptr, StepRow, device_structs};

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

    /// The page tables: `[sequences, per_sequence]`.
    #[derive(Default)]
    struct Pages {
        table: Ptr<i32>,
        per_sequence: i32,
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

/// [`MAX_DECODE_ROWS`] picks, and then the step's rows, so that one copy brings both.
pub fn picks(resources: &mut Resources) -> Ptr<Pick> {
    let bytes = MAX_DECODE_ROWS * size_of::<Pick>() + resources.limits.buffer_rows() * size_of::<StepRow>();
    resources.named::<u8>("picks and steps", bytes).cast()
}

pub fn step_rows(resources: &mut Resources) -> Ptr<StepRow> {
    picks(resources).skip(MAX_DECODE_ROWS).cast()
}

pub fn adjustments(resources: &mut Resources) -> Ptr<TokenAdjustment> {
    resources.named("adjustments", MAX_DECODE_ROWS * resources.network.width(resources.network.logits))
}

pub fn page_tables(resources: &mut Resources) -> Pages {
    let per_sequence = resources.limits.context.div_ceil(PAGE_TOKENS);
    Pages {
        table: resources.named("pages", resources.limits.sequences * per_sequence),
        per_sequence: per_sequence as i32,
    }
}
