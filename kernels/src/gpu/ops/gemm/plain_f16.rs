//! `mma.sync` for large matmuls of f16 weights, on NVIDIA's cards from RTX 30 on.

use super::GemmKernel;
use super::problem::{Gemm, Layout, Matmul};
use super::tiled::{self, GemmArgs, QUADS, Tiled, WIDE_TILE};
use crate::Result;
use crate::gpu::jit::family;
use crate::gpu::ops::builder::Builder;
use crate::gpu::ops::step::Grid;
use crate::gpu::ops::target::Target;
use crate::gpu::tier::Tier;
use crate::quant::Format;

family!(FAMILY = "gemm/plain_f16.cu", { gemm_plain(GemmArgs) });

/// Three stages, each with 64 columns of a tile's rows and of its tokens.
const SHARED_BYTES: usize = 3 * (4 * QUADS + WIDE_TILE) * 64 * size_of::<u16>();

pub struct PlainF16;
pub const KERNEL: PlainF16 = PlainF16;

impl GemmKernel for PlainF16 {
    fn runs_on(&self, tier: Tier) -> bool {
        tier.includes_matrix()
    }

    fn layouts(&self) -> &'static [Layout] {
        &[Layout::F16]
    }

    /// With fewer tokens or rows than a tile has, smaller tiles waste less.
    fn takes(&self, _: Target, gemm: &Gemm) -> bool {
        let suits = |matmul: &Matmul| matmul.formats() == (Format::F16, None) && matmul.weights.rows >= 4 * QUADS;
        let is_large = gemm.tokens >= WIDE_TILE && gemm.matmuls.iter().all(suits);
        is_large && tiled::is_plain(gemm) && gemm.groups.is_none() && gemm.input.splits == 1
    }

    fn launch(&self, builder: &mut Builder, gemm: &Gemm) -> Result<()> {
        let Tiled { arguments, mut constants, tiles } = Tiled::new(builder, gemm, QUADS, WIDE_TILE);
        constants.push(("SHARED_BYTES", SHARED_BYTES));
        let grid = Grid::new(tiles, 128).shared(SHARED_BYTES);
        builder.launch((&FAMILY, "gemm_plain"), &constants, grid, &arguments, gemm.work())
    }
}
