//! Unquantized matrices of up to four rows, which would leave the other kernels' tiles nearly empty.

use super::GemmKernel;
use super::problem::{Gemm, Layout, Matmul};
use super::tiled::{self, GemmArgs, Tiled};
use crate::Result;
use crate::backend::Arithmetic;
use crate::gpu::jit::family;
use crate::gpu::ops::builder::Builder;
use crate::gpu::ops::step::Grid;
use crate::gpu::ops::target::Target;
use crate::gpu::tier::Tier;
use crate::quant::Format;

family!(FAMILY = "gemm/few_rows.cu", { gemm_few_rows(GemmArgs) });

const TILE_TOKENS: usize = 32;

pub struct FewRows;
pub const KERNEL: FewRows = FewRows;

impl GemmKernel for FewRows {
    fn runs_on(&self, _: Tier) -> bool {
        true
    }

    fn layouts(&self) -> &'static [Layout] {
        &[Layout::F16, Layout::F32]
    }

    fn takes(&self, _: Target, gemm: &Gemm) -> bool {
        let is_few =
            |matmul: &Matmul| matmul.weights.rows <= 4 && !matmul.weights.format.is_quantized() && matmul.up.is_none();
        tiled::is_plain(gemm) && gemm.groups.is_none() && gemm.matmuls.iter().all(is_few)
    }

    fn launch(&self, builder: &mut Builder, gemm: &Gemm) -> Result<()> {
        let Tiled { arguments, mut constants, tiles } = Tiled::new(builder, gemm, 1, TILE_TOKENS);
        let input = if gemm.input.layout == Layout::F32 { Format::F32 } else { Format::F16 };
        constants.push(("INPUT_FORMAT", input as usize));
        let work = gemm.work().on(Arithmetic::Float);
        builder.launch((&FAMILY, "gemm_few_rows"), &constants, Grid::new(tiles, 256), &arguments, work)
    }
}
