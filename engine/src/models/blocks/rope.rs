//! The rope's frequencies, with whatever scaling the model has folded in.

use std::f64::consts::TAU;

use anyhow::Result;
use strata_kernels::network::Rope;

use crate::models::builder::Builder;
use crate::models::config::RopeScaling;

impl Builder<'_> {
    pub fn rope(&mut self) -> Result<Rope> {
        let attention = &self.config.attention;
        let (pairs, base) = (attention.rotated / 2, f64::from(attention.rope_base));
        let divisors = self.has("rope_freqs").then(|| self.vector("rope_freqs", &[pairs])).transpose()?;
        // What scaling multiplies a pair's frequency by.
        let slowing = |pair: usize| match attention.rope_scaling {
            RopeScaling::Linear { factor } => f64::from(factor).recip(),
            RopeScaling::Yarn { factor, original_context, fast_turns, slow_turns, .. } => {
                // Pairs that turn often in the original context keep their speed; those that hardly turn are stretched.
                let pair_with =
                    |turns: f32| pairs as f64 * (original_context as f64 / TAU / f64::from(turns)).log(base);
                let first = pair_with(fast_turns).floor().max(0.0);
                let last = pair_with(slow_turns).ceil().min((attention.rotated - 1) as f64);
                let stretched = ((pair as f64 - first) / (last - first).max(1e-3)).clamp(0.0, 1.0);
                1.0 - stretched + stretched / f64::from(factor)
            }
        };
        let frequency = |pair: usize| {
            let divisor = divisors.as_ref().map_or(1.0, |divisors| f64::from(divisors[pair]));
            (base.powf(-(pair as f64) / pairs as f64) * slowing(pair) / divisor) as f32
        };
        Ok(Rope {
            pairing: attention.form.pairing,
            frequencies: (0..pairs).map(frequency).collect(),
            magnitude: match attention.rope_scaling {
                RopeScaling::Linear { .. } => 1.0,
                RopeScaling::Yarn { factor, attention_factor, .. } => {
                    attention_factor * (1.0 + 0.1 * factor.max(1.0).ln())
                }
            },
        })
    }
}
