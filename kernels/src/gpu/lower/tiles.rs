//! The tiles of a prompt's products, and the shared memory that they take.

use super::Lowering;
use crate::gpu::Tier;
use crate::quant::Format;

/// Runs of four results in a tile.
pub const QUADS: usize = 32;
pub const WARPGROUP_QUADS: usize = 64;

/// Tokens in a tile. The wide one unpacks each weight half as often.
pub const NARROW_TILE: usize = 64;
pub const WIDE_TILE: usize = 128;

/// Columns that the matrix units take at a time.
const STEP: usize = 128;

/// The most that a block can have on Hopper.
pub const WHOLE_PROCESSOR_BYTES: usize = 227 << 10;

/// What `operand_memory` of `platform_hopper.cuh` may skip.
pub const OPERAND_ALIGNMENT: usize = 1024;

/// `Slab::PITCH` of `gemm_steps.cuh`.
fn pitch(format: Format) -> usize {
    let aligned = format.block_bytes().is_multiple_of(16) || !format.is_quantized();
    16 * ((format.row_bytes(format.block_values().max(STEP)) + if aligned { 0 } else { 15 }).div_ceil(16) | 1)
}

pub fn matrix_bytes(formats: [Format; 2], tile_tokens: usize) -> usize {
    2 * tile_tokens * 2 * STEP + 2 * QUADS * (pitch(formats[0]) + pitch(formats[1]))
}

/// `Pipeline` of `gemm_warpgroup.cu`, with room to align it.
pub fn warpgroup_bytes(formats: [Format; 2], stages: usize) -> usize {
    let ring = |format: Format| {
        let steps = format.block_values().div_ceil(STEP);
        (stages + steps - 1).div_ceil(steps) * 2 * WARPGROUP_QUADS * pitch(format)
    };
    let lists = (stages + 2) * (3 * WIDE_TILE * size_of::<u32>() + 64);
    stages * WIDE_TILE * 2 * STEP + ring(formats[0]) + ring(formats[1]) + lists + 256 + OPERAND_ALIGNMENT
}

/// How the tokens of each expert are cut into tiles.
#[derive(Clone, Copy)]
pub struct ExpertTiling {
    pub tokens: usize,
    /// The product skips work in runs of this many tokens.
    pub unit: usize,
}

impl Lowering<'_> {
    /// The depth of the warpgroup kernel's ring, or `None` where that kernel cannot be used.
    pub(super) fn warpgroup_stages(&self, formats: [Format; 2]) -> Option<usize> {
        let fits = |&stages: &usize| warpgroup_bytes(formats, stages) <= WHOLE_PROCESSOR_BYTES;
        (2..=4).rev().find(fits).filter(|_| self.program.tier == Tier::Warpgroup && !formats.contains(&Format::F32))
    }

    pub(super) fn takes_wide_tiles(&self, formats: &[Format], grouped: bool) -> bool {
        // A list of output rows goes beyond what is set aside for fixed arrays.
        let room = self.shared_limit() - if grouped { WIDE_TILE * size_of::<i32>() } else { 0 };
        self.program.tier.has_mma() && formats.iter().all(|&format| matrix_bytes([format; 2], WIDE_TILE) <= room)
    }

    pub(super) fn expert_tiling(&self, formats: [Format; 3], tokens_each: usize) -> ExpertTiling {
        if formats.iter().all(|&format| self.warpgroup_stages([format; 2]).is_some()) {
            return ExpertTiling { tokens: WIDE_TILE, unit: 16 };
        }
        let wide = tokens_each >= NARROW_TILE * 3 / 4 && self.takes_wide_tiles(&formats, true);
        let tokens = if wide { WIDE_TILE } else { NARROW_TILE };
        ExpertTiling { tokens, unit: tokens / 4 }
    }
}
