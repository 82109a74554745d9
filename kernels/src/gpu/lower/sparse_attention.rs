//! A prompt's attention over lists of blocks, where consecutive tokens share what they read.

use super::attention::AttentionArgs;
use super::tiles::WHOLE_PROCESSOR_BYTES;
use super::{FIXED_SHARED_BYTES, Launch, Lowering};
use crate::Result;
use crate::backend::KvType;
use crate::gpu::Tier;
use crate::gpu::abi::{Ptr, device_structs, family};
use crate::network::Attention;

family!(SPARSE_ATTENTION = "sparse_attention", ["cache.cuh", "attention_tiles.cuh"], {
    unite_lists(SparseArgs), sparse_attention(SparseArgs)
});

/// Each has a warp. With heads of 256, their queries and outputs fill a processor's registers.
const TOKENS: usize = 8;

device_structs! {
    struct UnitedBlock {
        /// Of its first key, for the first KV head.
        slot: u32,
        /// The block's number times 256, plus a bit for each token that lists it.
        users: u32,
    }

    struct SparseArgs {
        attention: AttentionArgs,
        /// `[runs of tokens, most_united]`, in ascending order up to the run's count.
        united: Ptr<UnitedBlock>,
        counts: Ptr<i32>,
        most_united: i32,
    }
}

/// Of a block's keys and values in each of the kernel's two stages.
fn staged_bytes(op: &Attention, block_tokens: usize) -> usize {
    2 * 2 * block_tokens * (op.head_width + 8) * size_of::<u16>()
}

impl Lowering<'_> {
    /// How many blocks a stage holds, if tokens can share them: that takes asynchronous copies, and a block for each.
    pub(super) fn shared_blocks(&self, op: &Attention) -> Option<usize> {
        let tier = self.program.tier;
        let room = if tier == Tier::Warpgroup { WHOLE_PROCESSOR_BYTES } else { tier.shared_bytes() };
        let blocks = (room - FIXED_SHARED_BYTES) / staged_bytes(op, op.indexer.as_ref()?.block_tokens);
        (tier.includes_matrix() && self.program.limits.kv == KvType::F16 && blocks >= TOKENS).then(|| blocks.min(32))
    }

    pub(super) fn attend_to_unions(&mut self, op: &Attention, attention: AttentionArgs, blocks: usize) -> Result<()> {
        let runs = ((attention.end_row - attention.first_row) as usize).div_ceil(TOKENS);
        let block_tokens = attention.selection.block_tokens as usize;
        let most_united = TOKENS * (attention.selection.budget as usize + 1);
        let (united, counts) = (self.scratch(runs * most_united), self.scratch(runs));
        let arguments = SparseArgs { attention, united, counts, most_united: most_united as i32 };
        let constants = [
            ("WIDTH", op.head_width),
            ("SPILLS", self.spills().into()),
            ("BLOCK", block_tokens),
            ("WARPS", TOKENS),
            ("STAGE_BLOCKS", blocks),
            ("TILES", 1),
            ("KEYS", 32),
        ];
        self.launch((&SPARSE_ATTENTION, "unite_lists"), &constants, Launch::new([runs], 32 * TOKENS), &arguments)?;
        let grid = [runs, op.kv_heads * (op.heads / op.kv_heads).div_ceil(16)];
        let launch = Launch::new(grid, 32 * TOKENS).whole_processor(blocks * staged_bytes(op, block_tokens));
        self.launch((&SPARSE_ATTENTION, "sparse_attention"), &constants, launch, &arguments)
    }
}
