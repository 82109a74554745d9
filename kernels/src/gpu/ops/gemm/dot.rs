//! Packed dot products, which every card has. It takes f32 inputs too.

use super::GemmKernel;
use super::problem::{Gemm, Layout};
use super::tiled::{self, GemmArgs, NARROW_TILE, QUADS, Tiled};
use crate::Result;
use crate::backend::Arithmetic;
use crate::gpu::jit::family;
use crate::gpu::ops::builder::Builder;
use crate::gpu::ops::step::Grid;
use crate::gpu::ops::target::Target;
use crate::gpu::tier::Tier;

family!(FAMILY = "gemm/dot.cu", { gemm_portable(GemmArgs) });

pub struct Dot;
pub const KERNEL: Dot = Dot;

impl GemmKernel for Dot {
    fn runs_on(&self, _: Tier) -> bool {
        true
    }

    fn layouts(&self) -> &'static [Layout] {
        &[Layout::F16, Layout::F32]
    }

    fn takes(&self, _: Target, gemm: &Gemm) -> bool {
        tiled::is_plain(gemm)
    }

    fn launch(&self, builder: &mut Builder, gemm: &Gemm) -> Result<()> {
        let Tiled { arguments, mut constants, tiles } = Tiled::new(builder, gemm, QUADS, NARROW_TILE);
        constants.push(("EXACT", (gemm.input.layout == Layout::F32).into()));
        builder.launch(
            (&FAMILY, "gemm_portable"),
            &constants,
            Grid::new(tiles, 256),
            &arguments,
            gemm.work().on(Arithmetic::Float),
        )
    }
}
