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

/// Tokens in a tile for 16-bit weights in 64 KiB.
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
        tiled::shares_a_launch(gemm) && tile_tokens(target, gemm).is_some()
    }

    fn launch(&self, builder: &mut Builder, gemm: &Gemm) -> Result<()> {
        let tokens = tile_tokens(builder.target, gemm).expect("the kernel has taken this GEMM");
        let Tiled { arguments, mut constants, tiles } = Tiled::new(builder, gemm, QUADS, tokens);
        let grid = Grid::new(tiles, 4 * QUADS).shared(shared_bytes(gemm.formats(), tokens));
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
        is_roomy(tier).then_some(Extras { two_terms: true, widest_stream_rank: usize::MAX, ..Extras::default() })
    }
}

/// With asynchronous copies and 99 KiB of shared memory, wide tiles pay, and every format has a tile that fits.
fn is_roomy(tier: Tier) -> bool {
    tier.includes_matrix()
}

/// Bytes between two rows of weights in shared memory. An odd count of 16 spreads the rows over the banks.
fn pitch(format: Format) -> usize {
    let aligned = format.block_bytes().is_multiple_of(16) || !format.is_quantized();
    16 * ((format.row_bytes(format.block_values().max(STEP)) + if aligned { 0 } else { 15 }).div_ceil(16) | 1)
}

/// Two stages of a tile's tokens, and one of its weights.
fn shared_bytes(formats: [Format; 2], tile_tokens: usize) -> usize {
    2 * tile_tokens * 2 * STEP + 2 * QUADS * (pitch(formats[0]) + pitch(formats[1]))
}

fn takes_wide_tiles(target: Target, formats: &[Format], other_bytes: usize) -> bool {
    let room = target.room_beside(format_bits(formats.iter().copied())) - other_bytes;
    is_roomy(target.tier) && formats.iter().all(|&format| shared_bytes([format; 2], WIDE_TILE) <= room)
}

/// The widest tile that fits and still gives each SM two blocks, or the one that the experts' tokens are cut into.
fn tile_tokens(target: Target, gemm: &Gemm) -> Option<usize> {
    let formats = gemm.formats();
    let fits = |&tokens: &usize| shared_bytes(formats, tokens) <= target.room_beside(format_bits(formats));
    if let Some(groups) = gemm.groups {
        return Some(groups.tiling.tokens).filter(fits);
    }
    let row_tiles: usize = gemm.matmuls.iter().map(|matmul| tiled::row_tiles(matmul, QUADS)).sum();
    let fills_the_card = row_tiles * gemm.input.splits * (gemm.tokens / WIDE_TILE) >= 2 * target.sm_count;
    let wide = (fills_the_card && takes_wide_tiles(target, &formats, 0)).then_some(WIDE_TILE);
    wide.into_iter().chain([NARROW_TILE, NARROWEST_TILE]).find(fits)
}
