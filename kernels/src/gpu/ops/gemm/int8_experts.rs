//! Q2_0 experts in int8, from Ampere on. Resident blocks draw tiles from a counter; some warps copy, and eight multiply.

use super::problem::{ExpertTiling, Gemm, Layout, RECORD_BYTES, RECORD_VALUES};
use super::tiled::{GemmArgs, STEP, Tiled};
use super::{GemmKernel, int8};
use crate::Result;
use crate::backend::Arithmetic;
use crate::gpu::jit::family;
use crate::gpu::ops::builder::Builder;
use crate::gpu::ops::resources::Weights;
use crate::gpu::ops::step::Grid;
use crate::gpu::ops::target::{Target, pieces_holding};
use crate::gpu::tier::Tier;
use crate::quant::Format;

family!(FAMILY = "gemm/int8_experts.cu", { gemm_int8_experts(GemmArgs) });

/// Twelve warps leave each the registers for the sums of this many tokens.
const TILE_TOKENS: usize = 80;
const THREADS: usize = 384;

/// Runs of four results in a tile.
const QUADS: usize = 64;

/// Steps in the ring.
const STAGES: usize = 3;

/// Of the rows' scales, the tiles' lists and the barriers.
const OTHER_BYTES: usize = 6 << 10;

pub struct Int8Experts;
pub const KERNEL: Int8Experts = Int8Experts;

/// Whole steps of Q2_0, in whole warps' rows.
fn suits(weights: &Weights) -> bool {
    weights.format == Format::Q2_0 && weights.columns.is_multiple_of(STEP) && weights.rows.is_multiple_of(32)
}

impl GemmKernel for Int8Experts {
    fn runs_on(&self, tier: Tier) -> bool {
        tier.includes_matrix()
    }

    fn layouts(&self) -> &'static [Layout] {
        &[Layout::Int8Shuffled, Layout::Int8Whole]
    }

    fn takes(&self, target: Target, gemm: &Gemm) -> bool {
        let is_narrow = gemm.groups.is_some_and(|groups| groups.tiling.tokens <= TILE_TOKENS);
        is_narrow && int8::KERNEL.takes(target, gemm) && gemm.matmuls.iter().all(|matmul| suits(&matmul.weights))
    }

    fn launch(&self, builder: &mut Builder, gemm: &Gemm) -> Result<()> {
        let tokens = gemm.groups.expect("the kernel has taken this GEMM").tiling.tokens;
        let Tiled { mut arguments, mut constants, tiles } = Tiled::new(builder, gemm, QUADS, tokens);
        arguments.counters = builder.resources.counters("drawn tiles", 2);
        // Longer spans fetch fewer bytes twice.
        let span = if gemm.columns().is_multiple_of(2 * STEP) { 2 } else { 1 };
        let rows = (STAGES + span - 1).div_ceil(span) * 4 * QUADS;
        let weights = rows * 16 * pieces_holding(Format::Q2_0.row_bytes(span * STEP));
        let shared = STAGES * tokens * STEP / RECORD_VALUES * RECORD_BYTES + weights + OTHER_BYTES;
        constants.extend([("SPAN", span), ("STAGES", STAGES), ("SHARED_BYTES", shared)]);
        constants.push(("WHOLE", (gemm.input.layout == Layout::Int8Whole).into()));
        let grid = Grid::new([builder.target.sm_count.min(tiles.iter().product())], THREADS).shared(shared);
        let work = gemm.work().on(Arithmetic::Int8Matrix);
        builder.launch((&FAMILY, "gemm_int8_experts"), &constants, grid, &arguments, work)
    }

    fn expert_tiling(&self, target: Target, weights: [Weights; 3], _: usize) -> Option<ExpertTiling> {
        let tiling = ExpertTiling { tokens: TILE_TOKENS, unit: 16, layout: Layout::Int8 };
        let is_int8 = weights.iter().all(|weights| int8::meets_int8(target, weights, 1));
        (is_int8 && weights[..2].iter().all(suits)).then_some(tiling)
    }
}
