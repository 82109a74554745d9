//! The card that launches are sized for.

use crate::gpu::jit::grids;
use crate::gpu::tier::Tier;
use crate::quant::Format;
use crate::{Error, Result};

/// The shared memory that is left for a kernel's fixed arrays when its launcher fills the rest.
const FIXED_SHARED_BYTES: usize = 1024;

/// The most shared memory that a block can have on Hopper.
pub const WHOLE_SM_BYTES: usize = 227 << 10;

/// What Hopper's kernels may skip of their shared memory, to align the operands of `wgmma`.
pub const OPERAND_ALIGNMENT: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub tier: Tier,
    pub sm_count: usize,
}

impl Target {
    /// The dynamic shared memory that a block may take.
    pub fn shared_limit(self) -> usize {
        self.tier.shared_bytes() - FIXED_SHARED_BYTES
    }

    /// The dynamic shared memory that is left beside the lookup grids of these [`format_bits`].
    pub fn room_beside(self, formats: usize) -> usize {
        self.shared_limit() - grids::bytes(formats)
    }
}

/// A set of formats, as the kernels' constant `FORMATS` has it.
pub fn format_bits(formats: impl IntoIterator<Item = Format>) -> usize {
    formats.into_iter().fold(0, |bits, format| bits | 1 << format as usize)
}

/// Aligned pieces of 16 bytes that hold a run of this length, which begins at any multiple of it.
pub fn pieces_holding(bytes: usize) -> usize {
    let most_skew = 16 - (1 << bytes.trailing_zeros().min(4));
    (bytes + most_skew).div_ceil(16)
}

/// Refuses a network that is beyond a kernel's limit.
pub fn require(holds: bool, limit: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Unsupported(format!("the GPU kernels need {}", limit()))) }
}
