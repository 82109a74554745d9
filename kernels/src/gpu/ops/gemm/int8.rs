//! Quantized weights times int8 activations: on `mma.sync`, on RDNA4's WMMA, or else on packed dot products.

use super::GemmKernel;
use super::problem::{ExpertTiling, Gemm, Layout, RECORD_BYTES, RECORD_VALUES};
use super::tiled::{self, GemmArgs, NARROW_TILE, QUADS, STEP, Tiled, WIDE_TILE};
use crate::Result;
use crate::backend::Arithmetic;
use crate::gpu::jit::family;
use crate::gpu::ops::builder::Builder;
use crate::gpu::ops::resources::Weights;
use crate::gpu::ops::step::Grid;
use crate::gpu::ops::target::{Activations, Target, format_bits, most_skew};
use crate::gpu::tier::Tier;
use crate::quant::Format;

family!(FAMILY = "gemm/int8.cu", { gemm_int8(GemmArgs) });

/// Without asynchronous copies the next tokens wait in registers, which leaves room for the sums of this many.
const TURING_TILE: usize = 96;

/// Of a tile's list of tokens: an input row, an output row and a scale each.
const LISTED_BYTES: usize = 12;

pub struct Int8;
pub const KERNEL: Int8 = Int8;

/// Whether this matrix meets int8 activations, when its columns are cut into `splits`.
pub fn meets_int8(target: Target, weights: &Weights, splits: usize) -> bool {
    // Each half of a group of Q2_K has its own minimum, and a record has no sums for halves.
    let is_taken = weights.format.is_quantized() && weights.format != Format::Q2_K;
    target.activations == Activations::Int8 && is_taken && (weights.columns / splits).is_multiple_of(RECORD_VALUES)
}

/// The layout of records for these matrices of experts: `for_q2_0` where that can be read.
pub fn experts_records(target: Target, matrices: &[Weights], for_q2_0: Layout) -> Layout {
    let is_q2_0 = matrices.iter().all(|weights| weights.format == Format::Q2_0);
    if is_q2_0 && target.tier.has_mma() { for_q2_0 } else { Layout::Int8 }
}

impl GemmKernel for Int8 {
    fn runs_on(&self, _: Tier) -> bool {
        true
    }

    fn layouts(&self) -> &'static [Layout] {
        &[Layout::Int8, Layout::Int8Shuffled, Layout::Int8Whole]
    }

    fn takes(&self, _: Target, gemm: &Gemm) -> bool {
        tiled::shares_a_launch(gemm) && gemm.formats()[0] == gemm.formats()[1]
    }

    fn launch(&self, builder: &mut Builder, gemm: &Gemm) -> Result<()> {
        let block = Block::for_gemm(builder.target, gemm);
        let Tiled { arguments, mut constants, tiles } = Tiled::new(builder, gemm, block.quads, block.tokens);
        let grid = Grid::new(tiles, 4 * block.quads).shared(block.shared_bytes());
        let (columns, pieces) = slab(block.format);
        let layout = gemm.input.layout;
        constants.extend([("SHUFFLED", layout.is_shuffled().into()), ("WHOLE", (layout == Layout::Int8Whole).into())]);
        constants.extend([("SLAB_COLUMNS", columns), ("SLAB_PIECES", pieces), ("SHARED_BYTES", grid.shared)]);
        builder.launch((&FAMILY, "gemm_int8"), &constants, grid, &arguments, gemm.work().on(arithmetic(block.tier)))
    }

    fn expert_tiling(&self, target: Target, weights: [Weights; 3], tokens_each: usize) -> Option<ExpertTiling> {
        let tokens = if tokens_each >= NARROW_TILE / 2 { widest_tile(target.tier) } else { NARROW_TILE };
        // The tokens that a core of `int8_cores.cuh` skips at a time.
        let unit = if matches!(target.tier, Tier::Portable | Tier::Pascal) { 8 } else { 16 };
        let tiling = ExpertTiling { tokens, unit, layout: Layout::Int8 };
        weights.iter().all(|weights| meets_int8(target, weights, 1)).then_some(tiling)
    }
}

pub fn arithmetic(tier: Tier) -> Arithmetic {
    if tier.has_mma() || tier == Tier::Wmma12 { Arithmetic::Int8Matrix } else { Arithmetic::Int8Dot }
}

pub fn widest_tile(tier: Tier) -> usize {
    match tier {
        Tier::Matrix | Tier::Warpgroup => WIDE_TILE,
        Tier::Turing => TURING_TILE,
        _ => NARROW_TILE,
    }
}

/// The columns of a row that are staged at once, and the pieces of 16 bytes that hold them wherever they begin.
fn slab(format: Format) -> (usize, usize) {
    let columns = if format == Format::Q2_0 { 2 * STEP } else { format.block_values().max(STEP) };
    // A slab begins at a multiple of a record's or a block's bytes.
    let unit = format.row_bytes(format.block_values().max(RECORD_VALUES));
    (columns, (format.row_bytes(columns) + most_skew(unit)).div_ceil(16))
}

#[derive(Clone, Copy)]
struct Block {
    tier: Tier,
    format: Format,
    tokens: usize,
    quads: usize,
}

impl Block {
    /// Eight warps keep an SM busy. They come as two blocks where those fit, since one then multiplies while the other
    /// starts or stores.
    fn for_gemm(target: Target, gemm: &Gemm) -> Block {
        let (tier, format, widest) = (target.tier, gemm.formats()[0], widest_tile(target.tier));
        let row_tiles: usize = gemm.matmuls.iter().map(|matmul| tiled::row_tiles(matmul, QUADS)).sum();
        let fills_the_card = row_tiles * gemm.input.splits * (gemm.tokens / widest) >= 2 * target.sm_count;
        let own = if fills_the_card { widest } else { NARROW_TILE };
        let small =
            Block { tier, format, tokens: gemm.groups.map_or(own, |groups| groups.tiling.tokens), quads: QUADS };
        let (large, room) = (Block { quads: 2 * QUADS, ..small }, target.room_beside(format_bits([format])));
        let listed = LISTED_BYTES * small.tokens;
        if small.shared_bytes() > room {
            return Block { quads: QUADS / 2, ..small };
        }
        let fits_twice = 2 * (small.shared_bytes() + listed) + (target.shared_limit() - room) <= room;
        let is_large = small.tokens > NARROW_TILE && !fits_twice && large.shared_bytes() + listed / 3 <= room;
        if is_large { large } else { small }
    }

    fn shared_bytes(self) -> usize {
        let code_rounds = if self.tier.has_mma() { 1 } else { 4 };
        let unpacked = code_rounds * 8 * (STEP + 16) + 2 * 4 * 36 * size_of::<f32>();
        2 * self.tokens * RECORD_BYTES + self.quads / 8 * (32 * 16 * (slab(self.format).1 | 1) + unpacked)
    }
}
