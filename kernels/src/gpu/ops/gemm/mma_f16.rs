//! `mma.sync` with f16 inputs and f32 sums, on NVIDIA's cards from RTX 20 on.

use super::problem::{ExpertTiling, Gemm, Layout};
use super::tiled::{self, GemmArgs, NARROW_TILE, QUADS, STEP, Tiled, WIDE_TILE};
use super::{Extras, GemmKernel};
use crate::Result;
use crate::gpu::jit::family;
use crate::gpu::ops::builder::Builder;
use crate::gpu::ops::resources::Weights;
use crate::gpu::ops::step::Grid;
use crate::gpu::ops::target::{Target, format_bits};
use crate::gpu::tier::Tier;
use crate::quant::Format;

family!(FAMILY = "gemm/mma_f16.cu", { gemm_matrix(GemmArgs) });

/// Tokens in a tile for unquantized weights in 64 KiB.
const NARROWEST_TILE: usize = 32;

pub struct MmaF16;
pub const KERNEL: MmaF16 = MmaF16;

impl GemmKernel for MmaF16 {
    fn runs_on(&self, tier: Tier) -> bool {
        tier.has_mma()
    }

    fn layouts(&self) -> &'static [Layout] {
        &[Layout::F16]
    }

    fn takes(&self, target: Target, gemm: &Gemm) -> bool {
        tiled::shares_a_launch(gemm) && tile(target, gemm).is_some()
    }

    fn launch(&self, builder: &mut Builder, gemm: &Gemm) -> Result<()> {
        let [quads, tokens] = tile(builder.target, gemm).expect("the kernel has taken this GEMM");
        let Tiled { arguments, mut constants, tiles } = Tiled::new(builder, gemm, quads, tokens);
        let grid = Grid::new(tiles, 4 * quads).shared(shared_bytes(gemm.formats(), [quads, tokens]));
        constants.push(("SHARED_BYTES", grid.shared));
        builder.launch((&FAMILY, "gemm_matrix"), &constants, grid, &arguments, gemm.work())
    }

    fn expert_tiling(&self, target: Target, weights: [Weights; 3], tokens_each: usize) -> Option<ExpertTiling> {
        // The list of output rows goes beyond what is set aside for fixed arrays.
        let fits = takes_wide_tiles(target, &weights.map(|weights| weights.format), WIDE_TILE * size_of::<i32>());
        let wide = ExpertTiling { tokens: WIDE_TILE, unit: WIDE_TILE / 4, layout: Layout::F16 };
        (tokens_each >= NARROW_TILE * 3 / 4 && fits).then_some(wide)
    }

    fn extras(&self, tier: Tier) -> Option<Extras> {
        // In Turing's 64 KiB, unquantized weights get such narrow tiles that one pass in f32 is faster than two in f16.
        Some(Extras { two_terms: tier.includes_matrix(), widest_stream_rank: usize::MAX, ..Extras::default() })
    }
}

/// Bytes between two rows of weights in shared memory. An odd count of 16 spreads the rows over the banks.
fn pitch(format: Format) -> usize {
    let aligned = format.block_bytes().is_multiple_of(16) || !format.is_quantized();
    16 * ((format.row_bytes(format.block_values().max(STEP)) + if aligned { 0 } else { 15 }).div_ceil(16) | 1)
}

/// Two stages of a tile's tokens, and one of its weights.
fn shared_bytes(formats: [Format; 2], [quads, tokens]: [usize; 2]) -> usize {
    2 * tokens * 2 * STEP + 2 * quads * (pitch(formats[0]) + pitch(formats[1]))
}

/// Without asynchronous copies, wide tiles do not pay.
fn takes_wide_tiles(target: Target, formats: &[Format], other_bytes: usize) -> bool {
    let room = target.room_beside(format_bits(formats.iter().copied())) - other_bytes;
    target.tier.includes_matrix() && formats.iter().all(|&format| shared_bytes([format; 2], [QUADS, WIDE_TILE]) <= room)
}

/// The quads and tokens of the widest tile that fits and still gives each SM two blocks, or of the one that the experts'
/// tokens are cut into.
fn tile(target: Target, gemm: &Gemm) -> Option<[usize; 2]> {
    let formats = gemm.formats();
    let fits = |&tile: &[usize; 2]| shared_bytes(formats, tile) <= target.room_beside(format_bits(formats));
    if let Some(groups) = gemm.groups {
        return Some([QUADS, groups.tiling.tokens]).filter(fits);
    }
    let row_tiles: usize = gemm.matmuls.iter().map(|matmul| tiled::row_tiles(matmul, QUADS)).sum();
    let fills_the_card = row_tiles * gemm.input.splits * (gemm.tokens / WIDE_TILE) >= 2 * target.sm_count;
    let wide = (fills_the_card && takes_wide_tiles(target, &formats, 0)).then_some([QUADS, WIDE_TILE]);
    // Gates have a few rows, so their time is that of reading the input, which many small blocks hide best.
    let is_gate = gemm.matmuls.iter().all(|matmul| tiled::row_tiles(matmul, QUADS / 2) == 1);
    let usual = wide.into_iter().chain([[QUADS, NARROW_TILE], [QUADS, NARROWEST_TILE]]).filter(|_| !is_gate);
    usual.chain([[QUADS / 2, NARROWEST_TILE]]).find(fits)
}
