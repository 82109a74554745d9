//! A prompt's attention over lists of blocks, where consecutive tokens share what they read.

use super::attention::AttentionArgs;
use super::tiles::WHOLE_SM_BYTES;
use super::{Launch, Lowering};
use crate::Result;
use crate::backend::KvType;
use crate::gpu::Tier;
use crate::gpu::abi::{Ptr, device_structs, family};
use crate::gpu::jit::Family;
use crate::network::Attention;

family!(SPARSE_ATTENTION = "attention/sparse.cu", { unite_lists(SparseArgs), sparse_attention(SparseArgs) });
family!(WARPGROUP_SPARSE_ATTENTION = "attention/hopper_sparse.cu", {
    unite_lists(SparseArgs), sparse_attention(SparseArgs)
});

const STAGES: usize = 2;

/// Of the kernel's `Ring`, beside its rows.
const BOOKKEEPING_BYTES: usize = 2048;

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

/// How an SM is filled.
pub struct UnionTiling {
    family: &'static Family,
    /// Each has a warp. With heads of 256, its queries and outputs take nearly all the registers that one can have.
    tokens: usize,
    copiers: usize,
    stage_blocks: usize,
    shared_bytes: usize,
}

impl UnionTiling {
    /// `None` without asynchronous copies of keys, or if a stage would hold under a block for each token.
    pub fn new(op: &Attention, tier: Tier, kv: KvType) -> Option<UnionTiling> {
        // Hopper's warps can give each other registers.
        let (family, tokens, copiers, room) = match (tier, kv) {
            (Tier::Warpgroup, KvType::F16) => (&WARPGROUP_SPARSE_ATTENTION, 8, 4, WHOLE_SM_BYTES),
            (Tier::Matrix, KvType::F16) => (&SPARSE_ATTENTION, 6, 2, tier.shared_bytes()),
            _ => return None,
        };
        let block_bytes = STAGES * 2 * op.indexer.as_ref()?.block_tokens * (op.head_width + 8) * size_of::<u16>();
        let stage_blocks = ((room - BOOKKEEPING_BYTES) / block_bytes).min(32);
        let shared_bytes = stage_blocks * block_bytes + BOOKKEEPING_BYTES;
        (stage_blocks >= tokens).then_some(UnionTiling { family, tokens, copiers, stage_blocks, shared_bytes })
    }
}

impl Lowering<'_> {
    pub(super) fn attend_to_unions(
        &mut self,
        op: &Attention,
        attention: AttentionArgs,
        tiling: UnionTiling,
    ) -> Result<()> {
        let UnionTiling { family, tokens, copiers, stage_blocks, shared_bytes } = tiling;
        let runs = ((attention.end_row - attention.first_row) as usize).div_ceil(tokens);
        let most_united = tokens * (attention.selection.budget as usize + 1);
        let (united, counts) = (self.scratch(runs * most_united), self.scratch(runs));
        let arguments = SparseArgs { attention, united, counts, most_united: most_united as i32 };
        let constants = [
            ("WIDTH", op.head_width),
            ("SPILLS", self.spills().into()),
            ("BLOCK", attention.selection.block_tokens as usize),
            ("TOKENS", tokens),
            ("COPIERS", copiers),
            ("STAGES", STAGES),
            ("STAGE_BLOCKS", stage_blocks),
            ("TILES", 1),
            ("KEYS", 16),
            ("SHARED_BYTES", shared_bytes),
        ];
        self.launch((family, "unite_lists"), &constants, Launch::new([runs], 32 * tokens), &arguments)?;
        let grid = [runs, op.kv_heads * (op.heads / op.kv_heads).div_ceil(16)];
        let launch = Launch::new(grid, 32 * (tokens + copiers)).whole_sm(shared_bytes);
        self.launch((family, "sparse_attention"), &constants, launch, &arguments)
    }
}
