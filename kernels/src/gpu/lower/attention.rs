//! Attention over the paged KV cache.

use std::ops::Range;

use super::sparse_attention::UnionTiling;
use super::tiles::OPERAND_ALIGNMENT;
use super::{Launch, Lifetime, Lowering};
use crate::Result;
use crate::backend::KvType;
use crate::gpu::Tier;
use crate::gpu::abi::{Ptr, Rows, Scaling, StepRow, device_structs, family};
use crate::network::{Attention, Pairing};

family!(APPEND = "attention/append.cu", { append(AppendArgs) });
family!(ATTENTION = "attention/flash.cu", { attention(AttentionArgs), join_splits(AttentionArgs) });
family!(WARPGROUP_ATTENTION = "attention/hopper_flash.cu", { attention(AttentionArgs) });

/// More would take longer to join than they save.
const MOST_SPLITS: usize = 256;

device_structs! {
    /// `[sequences, per_sequence]`.
    #[derive(Default)]
    struct Pages {
        table: Ptr<i32>,
        per_sequence: i32,
    }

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
        /// `[rows, heads, width / 8, splits, 4]`: see `attention_splits.cuh`.
        partials: Ptr<u64>,
        splits: i32,
        heads: i32,
        first_row: i32,
        end_row: i32,
        scale: f32,
    }
}

/// The constants of `attention.cu` that the launcher chooses.
struct Tiling {
    single: bool,
    appends: bool,
    few_heads: bool,
    masked: bool,
    warpgroups: bool,
    warps: usize,
    tiles: usize,
    keys: usize,
}

impl Tiling {
    fn single(width: usize) -> Tiling {
        Tiling {
            single: true,
            appends: false,
            few_heads: false,
            masked: false,
            warpgroups: false,
            warps: 1,
            tiles: 1,
            keys: if width <= 64 { 64 } else { 32 },
        }
    }

    /// As large as the registers and the tier's shared memory allow.
    fn shared_keys(width: usize, selection: Selection, tier: Tier) -> Tiling {
        let (masked, portable) = (selection.mask.0 != 0, !tier.includes_matrix());
        let shared = Tiling { single: false, masked, ..Tiling::single(width) };
        // A tile's blocks must fit one word of the mask.
        if tier == Tier::Warpgroup && [64, 128, 256].contains(&width) && (!masked || selection.block_tokens > 1) {
            return Tiling { warpgroups: true, warps: 4, keys: 64, ..shared };
        }
        Tiling {
            warps: if portable && width > 128 { 2 } else { 4 },
            tiles: if width <= if portable { 64 } else { 128 } { 2 } else { 1 },
            keys: if width <= 64 && !masked { 64 } else { 32 },
            ..shared
        }
    }

    fn queries(&self) -> usize {
        16 * self.tiles * self.warps
    }

    fn constants(&self, width: usize, kv: KvType, spills: bool) -> [(&'static str, usize); 11] {
        [
            ("WIDTH", width),
            ("KV_INT8", (kv == KvType::Int8).into()),
            ("SPILLS", spills.into()),
            ("SINGLE", self.single.into()),
            ("APPENDS", self.appends.into()),
            ("FEW_HEADS", self.few_heads.into()),
            ("MASKED", self.masked.into()),
            ("WARPS", self.warps),
            ("TILES", self.tiles),
            ("KEYS", self.keys),
            ("SHARED_BYTES", self.launch([], width).shared),
        ]
    }

    fn launch<const N: usize>(&self, grid: [usize; N], width: usize) -> Launch {
        let (rows, launch) = (self.queries() + 2 * self.keys, Launch::new(grid, 32 * self.warps));
        if self.warpgroups {
            return launch.whole_sm(rows * width * size_of::<u16>() + OPERAND_ALIGNMENT);
        }
        launch.shared(rows * (width + 8) * size_of::<u16>())
    }
}

impl Lowering<'_> {
    pub(super) fn attention(&mut self, op: &Attention) -> Result<()> {
        let append = match self.appended.take() {
            Some(append) => append,
            None if self.attention_appends(op) => self.append_arguments(op, self.op, Lifetime::Op),
            None => self.append(op)?,
        };
        let arguments = AttentionArgs {
            append,
            cache: self.readable_cache(op, append.cache)?,
            selection: Selection::default(),
            gates: if op.gated { append.query } else { Rows::default() },
            // The next matmul would round it anyway.
            output: self.program.written(op.output, self.is_prompt()),
            steps: append.steps,
            queries: append.queries,
            partials: Ptr::default(),
            splits: 1,
            heads: append.heads,
            first_row: 0,
            end_row: self.rows as i32,
            scale: op.scale,
        };

        let runs = match &op.indexer {
            None => vec![(0..self.rows, Selection::default())],
            Some(indexer) => self.select(indexer, append.rope, self.masked_budgets(op))?,
        };
        for (rows, selection) in runs {
            let arguments =
                AttentionArgs { selection, first_row: rows.start as i32, end_row: rows.end as i32, ..arguments };
            if !self.is_prompt() { self.attend_in_splits(op, arguments) } else { self.attend(op, arguments, rows) }?;
        }
        Ok(())
    }

    /// It can then copy its first keys while the projection still runs, unless an indexer has yet to choose them.
    fn attention_appends(&self, op: &Attention) -> bool {
        !self.is_prompt() && op.indexer.is_none() && self.program.limits.kv == KvType::F16
    }

    /// Up to this many budgets into a prompt, it is faster to multiply all keys and mask most than to gather the chosen.
    fn masked_budgets(&self, op: &Attention) -> usize {
        if self.program.tier == Tier::Matrix && self.union_tiling(op).is_some() { 2 } else { 4 }
    }

    fn union_tiling(&self, op: &Attention) -> Option<UnionTiling> {
        UnionTiling::new(op, self.program.tier, self.program.limits.kv)
    }

    /// For the operation at `place`. Its queries are scratch of the operation at hand.
    pub(super) fn append_arguments(&mut self, op: &Attention, place: usize, queries: Lifetime) -> AppendArgs {
        AppendArgs {
            query: self.buffer(op.query),
            key: self.buffer(op.key),
            value: self.buffer(op.value),
            query_norm: self.scaling(op.query_norm.as_ref()),
            key_norm: self.scaling(op.key_norm.as_ref()),
            rope: Rotation {
                frequencies: self.program.vector(&op.rope.frequencies),
                pairs: op.rope.frequencies.len() as i32,
                magnitude: op.rope.magnitude,
                neighbours: op.rope.pairing == Pairing::Neighbours,
            },
            cache: self.kv_cache(op, place),
            steps: self.program.steps(),
            queries: self.scratch_for(queries, self.rows * op.heads * op.head_width),
            heads: op.heads as i32,
        }
    }

    fn append(&mut self, op: &Attention) -> Result<AppendArgs> {
        let (int8, arguments) =
            (self.program.limits.kv == KvType::Int8, self.append_arguments(op, self.op, Lifetime::Op));
        // In a prompt, narrow heads share a warp's work on the position.
        let suits =
            |heads: &usize| self.is_prompt() && heads * op.head_width <= 512 && op.kv_heads.is_multiple_of(*heads);
        let heads = [4, 2].into_iter().find(suits).unwrap_or(1);
        let launch = Launch::new([self.rows, (op.heads + 2 * op.kv_heads).div_ceil(8 * heads)], 256);
        let constants =
            [("WIDTH", op.head_width), ("KV_INT8", int8.into()), ("SPILLS", self.spills().into()), ("HEADS", heads)];
        self.launch((&APPEND, "append"), &constants, launch, &arguments)?;
        Ok(arguments)
    }

    fn attend(&mut self, op: &Attention, arguments: AttentionArgs, rows: Range<usize>) -> Result<()> {
        let (width, group) = (op.head_width, op.heads / op.kv_heads);
        let (tiling, launch);
        if arguments.selection.blocks.0 != 0 {
            if let Some(tiling) = self.union_tiling(op) {
                return self.attend_to_unions(op, arguments, tiling);
            }
            tiling = Tiling::single(width);
            launch = tiling.launch([1, op.kv_heads * group.div_ceil(tiling.queries()), rows.len()], width);
        } else {
            tiling = Tiling::shared_keys(width, arguments.selection, self.program.tier);
            launch = tiling.launch([op.kv_heads, (rows.len() * group).div_ceil(tiling.queries())], width);
        }
        let constants = tiling.constants(width, self.program.limits.kv, self.spills());
        let family = if tiling.warpgroups { &WARPGROUP_ATTENTION } else { &ATTENTION };
        self.launch((family, "attention"), &constants, launch, &arguments)
    }

    /// The splits do not depend on the row count, so a row gives the same bits alone and in a batch.
    /// A second launch joins them: within one, a block would wait for others that may not have started.
    fn attend_in_splits(&mut self, op: &Attention, arguments: AttentionArgs) -> Result<()> {
        let (width, selection) = (op.head_width, arguments.selection);
        let few_heads = op.heads / op.kv_heads <= 8;
        let tiling = Tiling { appends: self.attention_appends(op), few_heads, ..Tiling::single(width) };
        let most_keys = match selection.blocks.0 {
            0 => self.program.limits.context,
            _ => ((selection.budget + 1) * selection.block_tokens) as usize,
        };
        let runs = op.kv_heads * (op.heads / op.kv_heads).div_ceil(tiling.queries());
        let splits = (8 * self.program.sm_count / runs).min(most_keys.div_ceil(tiling.keys)).clamp(1, MOST_SPLITS);
        let constants = tiling.constants(width, self.program.limits.kv, self.spills());
        let partials = self.scratch(self.rows * op.heads * splits * width / 2);
        let arguments = AttentionArgs { splits: splits as i32, partials, ..arguments };
        let launch = tiling.launch([splits, runs, self.rows], width);
        self.launch((&ATTENTION, "attention"), &constants, launch, &arguments)?;
        let launch = Launch::new([width / 32, op.heads, self.rows], 128);
        self.launch((&ATTENTION, "join_splits"), &constants, launch, &arguments)
    }
}
