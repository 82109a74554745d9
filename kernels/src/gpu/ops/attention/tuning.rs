//! All that attention's kernels choose by the card's tier.

use crate::gpu::ops::target::WHOLE_SM_BYTES;
use crate::gpu::tier::Tier;

#[derive(Clone, Copy)]
pub struct Tuning {
    /// Hopper's kernels run.
    pub wgmma: bool,
    /// There are asynchronous copies and 99 KiB of shared memory.
    pub roomy: bool,
    /// How sparse attention's neighbouring tokens share their reads, if they can.
    pub union: Option<Union>,
    /// Up to this many budgets into a prompt, multiplying all keys and masking most is faster than sharing reads.
    pub masked_budgets: usize,
}

#[derive(Clone, Copy)]
pub struct Union {
    /// Each has a warp. With heads of 256, its queries and outputs take nearly all the registers that one can have.
    pub tokens: usize,
    /// Warps that only copy.
    pub copiers: usize,
    pub shared_bytes: usize,
}

/// Up to this many budgets into a prompt, masking is faster than each token's gathering its own blocks.
pub const MASKED_BUDGETS: usize = 4;

impl Tuning {
    pub fn of(tier: Tier) -> Tuning {
        let plain = Tuning { wgmma: false, roomy: false, union: None, masked_budgets: MASKED_BUDGETS };
        match tier {
            // Hopper's warps can give each other registers.
            Tier::Warpgroup => {
                let union = Some(Union { tokens: 8, copiers: 4, shared_bytes: WHOLE_SM_BYTES });
                Tuning { wgmma: true, roomy: true, union, ..plain }
            }
            Tier::Matrix => {
                let union = Some(Union { tokens: 6, copiers: 2, shared_bytes: tier.shared_bytes() });
                Tuning { roomy: true, union, masked_budgets: 2, ..plain }
            }
            Tier::Portable | Tier::Pascal | Tier::Turing | Tier::Wmma11 | Tier::Wmma12 => plain,
        }
    }
}
