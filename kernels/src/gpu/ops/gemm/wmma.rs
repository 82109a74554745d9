//! The matrix units of AMD's RDNA3 and RDNA4.

use super::GemmKernel;
use super::problem::{Gemm, Layout};
use super::tiled::{self, GemmArgs, NARROW_TILE, QUADS, Tiled};
use crate::Result;
use crate::gpu::jit::family;
use crate::gpu::ops::builder::Builder;
use crate::gpu::ops::step::Grid;
use crate::gpu::ops::target::Target;
use crate::gpu::tier::Tier;

family!(FAMILY = "gemm/wmma.cu", { gemm_wmma(GemmArgs) });

pub struct Wmma;
pub const KERNEL: Wmma = Wmma;

impl GemmKernel for Wmma {
    fn runs_on(&self, tier: Tier) -> bool {
        tier.wmma() != 0
    }

    fn layouts(&self) -> &'static [Layout] {
        &[Layout::F16]
    }

    fn takes(&self, _: Target, gemm: &Gemm) -> bool {
        tiled::is_plain(gemm)
    }

    fn launch(&self, builder: &mut Builder, gemm: &Gemm) -> Result<()> {
        let Tiled { arguments, constants, tiles } = Tiled::new(builder, gemm, QUADS, NARROW_TILE);
        builder.launch((&FAMILY, "gemm_wmma"), &constants, Grid::new(tiles, 256), &arguments, gemm.work())
    }
}
