//! Experts on Hopper's `wgmma`. Resident blocks draw tiles from a counter; one team of warps copies, and two multiply.

use std::cmp::Reverse;

use super::GemmKernel;
use super::problem::{ExpertTiling, Gemm, Layout};
use super::tiled::{self, GemmArgs, STEP, Tiled, WIDE_TILE};
use crate::Result;
use crate::gpu::jit::family;
use crate::gpu::jit::{grids, has_table};
use crate::gpu::ops::builder::Builder;
use crate::gpu::ops::resources::Weights;
use crate::gpu::ops::step::Grid;
use crate::gpu::ops::target::{OPERAND_ALIGNMENT, Target, WHOLE_SM_BYTES, format_bits, pieces_holding};
use crate::gpu::tier::Tier;
use crate::quant::Format;

family!(FAMILY = "gemm/hopper_experts.cu", { gemm_warpgroup(GemmArgs) });

/// Runs of four results in a tile.
const QUADS: usize = 64;

/// The most shared memory that a kernel can have in fixed arrays.
const MOST_FIXED_BYTES: usize = 48 << 10;

pub struct HopperExperts;
pub const KERNEL: HopperExperts = HopperExperts;

impl GemmKernel for HopperExperts {
    fn runs_on(&self, tier: Tier) -> bool {
        tier == Tier::Warpgroup
    }

    fn layouts(&self) -> &'static [Layout] {
        &[Layout::F16Interleaved]
    }

    fn takes(&self, _: Target, gemm: &Gemm) -> bool {
        tiled::shares_a_launch(gemm) && gemm.groups.is_some() && Ring::new(gemm.formats(), gemm.columns()).is_some()
    }

    fn launch(&self, builder: &mut Builder, gemm: &Gemm) -> Result<()> {
        let ring = Ring::new(gemm.formats(), gemm.columns()).expect("the kernel has taken this GEMM");
        let Tiled { mut arguments, mut constants, tiles } = Tiled::new(builder, gemm, QUADS, WIDE_TILE);
        arguments.counters = builder.resources.counters("drawn tiles", 2);
        let shared = ring.bytes(gemm.formats());
        constants.extend([
            ("SPAN", ring.span),
            ("STAGES", ring.stages),
            ("SHARED_BYTES", shared),
            ("TABLE_BYTES", ring.table_bytes),
        ]);
        let grid = Grid::new([builder.target.sm_count.min(tiles.iter().product())], 512).whole_sm(shared);
        builder.launch((&FAMILY, "gemm_warpgroup"), &constants, grid, &arguments, gemm.work())
    }

    fn expert_tiling(&self, _: Target, [gate, up, down]: [Weights; 3], _: usize) -> Option<ExpertTiling> {
        let fits = |pair: [Weights; 2]| Ring::new(pair.map(|weights| weights.format), pair[0].columns).is_some();
        let tiling = ExpertTiling { tokens: WIDE_TILE, unit: 16, layout: Layout::F16Interleaved };
        [[gate, up], [gate; 2], [up; 2], [down; 2]].into_iter().all(fits).then_some(tiling)
    }
}

/// Sizes of a format's table. The first holds one copy of the largest table, and the second a copy of the smallest for each lane.
const TABLE_BYTES: [usize; 2] = [16 << 10, 32 << 10];

/// How the kernel stages a matmul.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Ring {
    /// Steps whose weights are copied at once.
    span: usize,
    /// Steps of tokens.
    stages: usize,
    /// For each format that has a table of values.
    table_bytes: usize,
}

impl Ring {
    /// Three stages hide the copies. Beyond that, large tables gain most, and then long spans, which fetch fewer bytes twice.
    fn new(formats: [Format; 2], columns: usize) -> Option<Ring> {
        let rings = (1..=5).flat_map(|span| {
            (2..=4).flat_map(move |stages| TABLE_BYTES.map(|table_bytes| Ring { span, stages, table_bytes }))
        });
        let suits = |ring: Ring, format: Format| {
            format.is_quantized()
                && (ring.span * STEP).is_multiple_of(format.block_values())
                && ring.pieces(format) <= 16
        };
        let fitting = rings.filter(|&ring| {
            columns.is_multiple_of(ring.span * STEP)
                && formats.iter().all(|&format| suits(ring, format))
                && ring.fixed_bytes(formats) <= MOST_FIXED_BYTES
                && ring.bytes(formats) + ring.fixed_bytes(formats) <= WHOLE_SM_BYTES
        });
        let pieces_in_a_row = |ring: &Ring| ring.pieces(formats[0]) * columns / (ring.span * STEP);
        fitting.max_by_key(|ring| (ring.stages >= 3, ring.table_bytes, Reverse(pieces_in_a_row(ring)), ring.stages))
    }

    /// Of the formats' tables or grids.
    fn fixed_bytes(self, [first, second]: [Format; 2]) -> usize {
        let own = |format| if has_table(format) { self.table_bytes } else { grids::bytes(format_bits([format])) };
        own(first) + if second == first { 0 } else { own(second) }
    }

    /// Of 16 bytes, in a row's span.
    fn pieces(self, format: Format) -> usize {
        pieces_holding(format.row_bytes(self.span * STEP))
    }

    /// Of the kernel's `Pipeline`, with room to align it.
    fn bytes(self, formats: [Format; 2]) -> usize {
        let rows = (self.stages + self.span - 1).div_ceil(self.span) * 2 * QUADS;
        let weights: usize = formats.iter().map(|&format| rows * 16 * (self.pieces(format) | 1)).sum();
        let lists = 3 * (3 * WIDE_TILE * size_of::<u32>() + 64);
        self.stages * WIDE_TILE * 2 * STEP + weights + lists + 256 + OPERAND_ALIGNMENT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_quantized_format_has_a_ring_for_whole_steps_and_no_other() {
        for &format in Format::ALL {
            assert_eq!(Ring::new([format; 2], 2560).is_some(), format.is_quantized(), "{format}");
        }
        assert_eq!(Ring::new([Format::Q8_0; 2], 160), None);
        let chosen = |format, columns| {
            Ring::new([format; 2], columns).map(|ring| [ring.span, ring.stages, ring.table_bytes >> 10])
        };
        assert_eq!([chosen(Format::Q2_0, 2560), chosen(Format::Q2_0, 640)], [Some([4, 4, 32]), Some([5, 3, 32])]);
        assert_eq!(chosen(Format::IQ3_XXS, 2560), Some([2, 3, 32]));
        assert_eq!(Ring::new([Format::IQ2_S, Format::IQ3_XXS], 2560).unwrap().table_bytes, 16 << 10);
    }
}
