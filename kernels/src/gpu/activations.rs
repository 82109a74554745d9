//! Chooses between int8 and f16 for a prompt by timing both, once for each card, tier and compiler.

use super::Gpu;
use super::ops::{Activations, Target};
use crate::{Result, conformance};

/// Enough to fill the largest card.
const TOKENS: usize = 2048;

/// f16 stays if it takes at most this share of int8's time. Where the trial was a tie, all of Flash-Next was 7% faster in int8.
const MARGIN: f64 = 0.97;

pub fn fastest(gpu: &Gpu) -> Result<Activations> {
    let time = |activations| {
        let gpu = Gpu { target: Target { activations, ..gpu.target }, ..gpu.clone() };
        conformance::time_layer(&gpu, TOKENS)
    };
    let key =
        format!("{} {} {:?}", env!("CARGO_PKG_VERSION"), gpu.description.name, (gpu.target.tier, gpu.target.sm_count));
    let stored = gpu.toolchain.remembered("activations", &key, || {
        let (int8, f16) = (time(Activations::Int8)?, time(Activations::F16)?);
        tracing::info!("a trial of a prompt's matmuls takes {int8:.2?} in int8, and {f16:.2?} in f16");
        Ok(vec![u8::from(f16 > int8.mul_f64(MARGIN))])
    })?;
    Ok(if stored == [1] { Activations::Int8 } else { Activations::F16 })
}
