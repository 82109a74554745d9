//! Dense int8 GEMMs of a long chunk, whose weights are first unpacked to scratch.

use super::problem::{Gemm, Layout, RECORD_BYTES, RECORD_VALUES};
use super::tiled::{GemmArgs, QUADS, STEP, Tiled};
use super::{GemmKernel, int8};
use crate::Result;
use crate::backend::Work;
use crate::gpu::abi::{Ptr, device_structs};
use crate::gpu::jit::family;
use crate::gpu::memory::{Key, Kind};
use crate::gpu::ops::builder::Builder;
use crate::gpu::ops::step::Grid;
use crate::gpu::ops::target::Target;
use crate::gpu::tier::Tier;

family!(FAMILY = "gemm/int8_long.cu", { unpack_strips(LongGemmArgs), gemm_int8_long(LongGemmArgs) });

/// With fewer, the scratch's trip through VRAM costs more than unpacking for each tile.
const FEWEST_TOKENS: usize = 768;

/// A warp's 32 rows in the columns of one record.
const STRIP_BYTES: usize = 32 * RECORD_BYTES;

device_structs! {
    struct LongGemmArgs {
        gemm: GemmArgs,
        /// `[splits, warps' rows, records]`.
        strips: Ptr<u8>,
    }
}

pub struct Int8Long;
pub const KERNEL: Int8Long = Int8Long;

/// The layout of records in which dense matmuls of so many tokens are quickest.
pub fn dense_records(tokens: usize) -> Layout {
    if tokens >= FEWEST_TOKENS { Layout::Int8ByColumn } else { Layout::Int8 }
}

impl GemmKernel for Int8Long {
    fn runs_on(&self, _: Tier) -> bool {
        true
    }

    fn layouts(&self) -> &'static [Layout] {
        &[Layout::Int8ByColumn]
    }

    fn takes(&self, target: Target, gemm: &Gemm) -> bool {
        int8::KERNEL.takes(target, gemm) && gemm.groups.is_none()
    }

    fn launch(&self, builder: &mut Builder, gemm: &Gemm) -> Result<()> {
        let (tokens, columns) = (int8::widest_tile(builder.target.tier), gemm.columns());
        let Tiled { arguments, mut constants, tiles } = Tiled::new(builder, gemm, QUADS, tokens);
        let (warps, [row_tiles, _, splits]) = (QUADS / 8, tiles);
        let bytes = splits * row_tiles * warps * (columns / RECORD_VALUES) * STRIP_BYTES;
        let strips = builder.resources.chunk_memory().place(Key::Named("strips"), Kind::Scratch, bytes, || None);
        let arguments = LongGemmArgs { gemm: arguments, strips: Ptr::new(strips) };
        let shared = 2 * (tokens * RECORD_BYTES + warps * STRIP_BYTES);
        constants.push(("SHARED_BYTES", shared));

        let matrices = gemm.matmuls.iter().flat_map(|matmul| [matmul.weights].into_iter().chain(matmul.up));
        let work = matrices.map(|weights| weights.work(0)).sum::<Work>() + Work::moving(bytes);
        let grid = Grid::new([row_tiles, columns.div_ceil(STEP), splits], 32 * warps);
        builder.launch((&FAMILY, "unpack_strips"), &constants, grid, &arguments, work)?;
        let grid = Grid::new(tiles, 32 * warps).shared(shared);
        let work = gemm.work().on(int8::arithmetic(builder.target.tier));
        builder.launch((&FAMILY, "gemm_int8_long"), &constants, grid, &arguments, work)
    }
}
