//! The structs that attention's kernels share.

use crate::gpu::abi::{Ptr, Rows, Scaling, StepRow, device_structs};
use crate::gpu::ops::inputs::Pages;

device_structs! {
    /// Keys, then values. Int8 has an f16 scale for every 32 values.
    #[derive(Default)]
    struct KvCache {
        data: [Ptr<u8>; 2],
        scales: [Ptr<u16>; 2],
        /// The same for the slots from `resident_slots` on.
        spilled_data: [Ptr<u8>; 2],
        spilled_scales: [Ptr<u16>; 2],
        resident_slots: u32,
        pages: Pages,
        kv_heads: i32,
    }

    #[derive(Default)]
    struct Rotation {
        frequencies: Ptr<f32>,
        pairs: i32,
        magnitude: f32,
        neighbours: bool,
    }

    /// The blocks of tokens that each row sees; all of them if both pointers are null.
    #[derive(Default)]
    struct Selection {
        /// `[rows, budget + 1]`.
        blocks: Ptr<i32>,
        /// `[rows, mask_words]`.
        mask: Ptr<u32>,
        mask_words: i32,
        budget: i32,
        block_tokens: i32,
        /// The logarithm of `block_tokens`.
        block_bits: i32,
    }

    #[derive(Default)]
    struct AppendArgs {
        query: Rows,
        key: Rows,
        value: Rows,
        query_norm: Scaling,
        key_norm: Scaling,
        rope: Rotation,
        cache: KvCache,
        steps: Ptr<StepRow>,
        /// `[rows, heads, width]`.
        queries: Ptr<u16>,
        heads: i32,
    }

    struct AttentionArgs {
        /// For the kernel that appends too.
        append: AppendArgs,
        cache: KvCache,
        selection: Selection,
        /// The buffer of queries and gates, or null.
        gates: Rows,
        output: Rows,
        steps: Ptr<StepRow>,
        queries: Ptr<u16>,
        /// `[rows, heads, width / 8, splits, 4]`: see `attention/splits.cuh`.
        partials: Ptr<u64>,
        splits: i32,
        heads: i32,
        first_row: i32,
        end_row: i32,
        scale: f32,
    }
}

impl Selection {
    /// The most keys that a row sees.
    pub fn most_keys(&self) -> usize {
        let is_sparse = self.blocks.0 != 0 || self.mask.0 != 0;
        if is_sparse { ((self.budget + 1) * self.block_tokens) as usize } else { usize::MAX }
    }
}
