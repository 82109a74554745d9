//! A prompt's attention over lists of blocks, where consecutive tokens read the union of theirs once.

use super::args::AttentionArgs;
use super::kv_cache;
use super::tuning::{Tuning, Union};
use crate::Result;
use crate::backend::{KvType, Work};
use crate::gpu::abi::{Ptr, device_structs};
use crate::gpu::jit::Family;
use crate::gpu::jit::family;
use crate::gpu::ops::builder::Builder;
use crate::gpu::ops::step::Grid;
use crate::network::Attention;

family!(SPARSE = "attention/sparse.cu", { unite_lists(SparseArgs), sparse_attention(SparseArgs) });
family!(HOPPER_SPARSE = "attention/hopper_sparse.cu", { unite_lists(SparseArgs), sparse_attention(SparseArgs) });

const STAGES: usize = 2;

/// The kernels read only f16. With fewer tokens, widening an int8 cache for them can take longer than they save.
const FEWEST_WIDENING_TOKENS: usize = 128;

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
    /// With the shared memory that the stages take.
    union: Union,
    stage_blocks: usize,
}

impl UnionTiling {
    /// `None` without asynchronous copies of keys, or if a stage would hold under a block for each token.
    pub fn new(op: &Attention, tuning: Tuning, kv: KvType, tokens: usize) -> Option<UnionTiling> {
        let union = tuning.union.filter(|_| kv == KvType::F16 || tokens >= FEWEST_WIDENING_TOKENS)?;
        let block_bytes = STAGES * 2 * op.indexer.as_ref()?.block_tokens * (op.head_width + 8) * size_of::<u16>();
        let stage_blocks = ((union.shared_bytes - BOOKKEEPING_BYTES) / block_bytes).min(32);
        let union = Union { shared_bytes: stage_blocks * block_bytes + BOOKKEEPING_BYTES, ..union };
        let family = if tuning.wgmma { &HOPPER_SPARSE } else { &SPARSE };
        (stage_blocks >= union.tokens).then_some(UnionTiling { family, union, stage_blocks })
    }

    pub fn launch(&self, builder: &mut Builder, op: &Attention, attention: AttentionArgs, work: Work) -> Result<()> {
        let UnionTiling { family, union: Union { tokens, copiers, shared_bytes }, stage_blocks } = *self;
        let runs = ((attention.end_row - attention.first_row) as usize).div_ceil(tokens);
        let most_united = tokens * (attention.selection.budget as usize + 1);
        let (united, counts) = (builder.scratch(runs * most_united), builder.scratch(runs));
        let arguments = SparseArgs { attention, united, counts, most_united: most_united as i32 };
        let constants = [
            ("WIDTH", op.head_width),
            ("SPILLS", kv_cache::spills(builder).into()),
            ("BLOCK", attention.selection.block_tokens as usize),
            ("TOKENS", tokens),
            ("COPIERS", copiers),
            ("STAGES", STAGES),
            ("STAGE_BLOCKS", stage_blocks),
            ("TILES", 1),
            ("KEYS", 16),
            ("SHARED_BYTES", shared_bytes),
        ];

        let lists = Work::moving(runs * most_united * (size_of::<i32>() + size_of::<UnitedBlock>()));
        builder.launch((family, "unite_lists"), &constants, Grid::new([runs], 32 * tokens), &arguments, lists)?;
        let blocks = [runs, op.kv_heads * (op.heads / op.kv_heads).div_ceil(16)];
        let grid = Grid::new(blocks, 32 * (tokens + copiers)).whole_sm(shared_bytes);
        builder.launch((family, "sparse_attention"), &constants, grid, &arguments, work)
    }
}
