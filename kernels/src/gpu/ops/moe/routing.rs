//! The limits of the kernels that rank a router's logits.

use crate::Result;
use crate::gpu::ops::target::require;
use crate::network::Experts;

/// The constants of `moe/routing.cuh`.
pub fn constants(op: &Experts) -> Result<[(&'static str, usize); 2]> {
    let (chosen, experts) = (op.chosen, op.router.rows);
    require(chosen <= 32 && experts <= 512, || format!("at most 32 of 512 experts, not {chosen} of {experts}"))?;
    Ok([("CHOSEN", chosen), ("ROUTER_WARPS", experts.div_ceil(32))])
}
