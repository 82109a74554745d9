//! The tiles of a prompt's matmuls, and the shared memory that they take.

use std::cmp::Reverse;

use super::Lowering;
use super::program::{Weights, format_bits};
use crate::gpu::Tier;
use crate::gpu::jit::{grids, has_table};
use crate::quant::Format;

/// Runs of four results in a tile.
pub const QUADS: usize = 32;
pub const WARPGROUP_QUADS: usize = 64;

/// Tokens in a tile. The wide one unpacks each weight half as often.
pub const NARROW_TILE: usize = 64;
pub const WIDE_TILE: usize = 128;

/// For 16-bit weights in 64 KiB.
pub const NARROWEST_TILE: usize = 32;

/// Columns that the matrix units take at a time.
const STEP: usize = 128;

/// The most that a block can have on Hopper.
pub const WHOLE_SM_BYTES: usize = 227 << 10;

/// The most of it in a kernel's fixed arrays.
const MOST_FIXED_BYTES: usize = 48 << 10;

/// What `operand_memory` of `platform_hopper.cuh` may skip.
pub const OPERAND_ALIGNMENT: usize = 1024;

/// Aligned pieces of 16 bytes that hold a run of this length, which begins at any multiple of it.
pub fn pieces_holding(bytes: usize) -> usize {
    let most_skew = 16 - (1 << bytes.trailing_zeros().min(4));
    (bytes + most_skew).div_ceil(16)
}

/// `Slab::PITCH` of `gemm_matrix.cu`.
fn pitch(format: Format) -> usize {
    let aligned = format.block_bytes().is_multiple_of(16) || !format.is_quantized();
    16 * ((format.row_bytes(format.block_values().max(STEP)) + if aligned { 0 } else { 15 }).div_ceil(16) | 1)
}

pub fn matrix_bytes(formats: [Format; 2], tile_tokens: usize) -> usize {
    2 * tile_tokens * 2 * STEP + 2 * QUADS * (pitch(formats[0]) + pitch(formats[1]))
}

/// The first holds one copy of the largest table, and the second a copy of the smallest for each lane.
const TABLE_BYTES: [usize; 2] = [16 << 10, 32 << 10];

/// How `gemm_warpgroup.cu` stages a matmul.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ring {
    /// Steps whose weights are copied at once.
    pub span: usize,
    /// Steps of tokens.
    pub stages: usize,
    /// For each format that has a table of values.
    pub table_bytes: usize,
}

impl Ring {
    /// Three stages hide the copies. Beyond that, large tables gain most, and then long spans, which fetch fewer bytes twice.
    pub fn new(formats: [Format; 2], columns: usize) -> Option<Ring> {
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

    /// `PairRing::PIECES`.
    fn pieces(self, format: Format) -> usize {
        pieces_holding(format.row_bytes(self.span * STEP))
    }

    /// `Pipeline`, with room to align it.
    pub fn bytes(self, formats: [Format; 2]) -> usize {
        let rows = (self.stages + self.span - 1).div_ceil(self.span) * 2 * WARPGROUP_QUADS;
        let weights: usize = formats.iter().map(|&format| rows * 16 * (self.pieces(format) | 1)).sum();
        let lists = 3 * (3 * WIDE_TILE * size_of::<u32>() + 64);
        self.stages * WIDE_TILE * 2 * STEP + weights + lists + 256 + OPERAND_ALIGNMENT
    }
}

/// How the tokens of each expert are cut into tiles.
#[derive(Clone, Copy)]
pub struct ExpertTiling {
    pub tokens: usize,
    /// The matmul skips work in runs of this many tokens.
    pub unit: usize,
    /// For the warpgroup kernel.
    pub ordered: bool,
}

impl Lowering<'_> {
    /// Whether the card can run `gemm_matrix.cu` on such tiles.
    pub(super) fn fits_matrix_units(&self, formats: [Format; 2], tile_tokens: usize) -> bool {
        self.program.tier.has_mma() && matrix_bytes(formats, tile_tokens) <= self.room_beside(format_bits(formats))
    }

    pub(super) fn takes_wide_tiles(&self, formats: &[Format], grouped: bool) -> bool {
        // A list of output rows goes beyond what is set aside for fixed arrays.
        let room = self.room_beside(format_bits(formats.iter().copied()))
            - if grouped { WIDE_TILE * size_of::<i32>() } else { 0 };
        self.program.tier.includes_matrix()
            && formats.iter().all(|&format| matrix_bytes([format; 2], WIDE_TILE) <= room)
    }

    pub(super) fn expert_tiling(&self, [gate, up, down]: [Weights; 3], tokens_each: usize) -> ExpertTiling {
        let pairs = [[gate, up], [gate; 2], [up; 2], [down; 2]];
        let fits = |pair: &[Weights; 2]| Ring::new(pair.map(|weights| weights.format), pair[0].columns).is_some();
        if self.program.tier == Tier::Warpgroup && pairs.iter().all(fits) {
            return ExpertTiling { tokens: WIDE_TILE, unit: 16, ordered: true };
        }
        let formats = [gate.format, up.format, down.format];
        let wide = tokens_each >= NARROW_TILE * 3 / 4 && self.takes_wide_tiles(&formats, true);
        let tokens = if wide { WIDE_TILE } else { NARROW_TILE };
        ExpertTiling { tokens, unit: tokens / 4, ordered: false }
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
