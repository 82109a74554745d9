//! Where a matmul's results go.

use super::TileRow;
use crate::cpu::Isa;
use crate::cpu::buffers::Buffers;
use crate::cpu::math::add_scaled;
use crate::cpu::memory::Disjoint;
use crate::cpu::simd::{Simd, dispatch};
use crate::network::Output;

/// Rows of `width` values, one for each token, which tasks fill piece by piece.
pub(in crate::cpu) struct Target<'a> {
    values: Disjoint<'a, f32>,
    width: usize,
    effect: Effect,
}

enum Effect {
    Store(f32),
    Add(f32),
    /// `weights` is `[tokens, streams]`.
    Inject {
        weights: Vec<f32>,
        streams: usize,
    },
}

impl<'a> Target<'a> {
    /// Overwrites `values`.
    pub fn store(values: &'a mut [f32], width: usize) -> Self {
        Target { values: Disjoint::new(values), width, effect: Effect::Store(1.0) }
    }

    /// The targets of outputs that change different buffers.
    pub fn of_outputs(buffers: &'a mut Buffers, outputs: &[Output]) -> Vec<Self> {
        let describe = |output: &Output| {
            let effect = match *output {
                Output::Store { scale, .. } => Effect::Store(scale),
                Output::Add { scale, .. } => Effect::Add(scale),
                Output::Inject { weights, .. } => {
                    Effect::Inject { weights: buffers.get(weights).to_vec(), streams: buffers.width(weights) }
                }
            };
            (buffers.width(output.buffer()), effect)
        };
        let effects: Vec<_> = outputs.iter().map(describe).collect();
        let values = buffers.list_mut(outputs.iter().map(Output::buffer));
        let target = |(values, (width, effect))| Target { values: Disjoint::new(values), width, effect };
        values.into_iter().zip(effects).map(target).collect()
    }

    /// Takes the first `count` values of each of `results` as those from `first` on, for consecutive tokens.
    ///
    /// # Safety
    /// No other thread may put any of the same values at the same time.
    pub unsafe fn put(&self, isa: Isa, first_token: usize, first: usize, count: usize, results: &[TileRow]) {
        dispatch!(isa, put(self, first_token, first, count, results));
    }
}

#[inline(always)]
fn put<S: Simd>(_: S, target: &Target, first_token: usize, first: usize, count: usize, results: &[TileRow]) {
    for (token, results) in (first_token..).zip(results) {
        // SAFETY: the caller of `Target::put` has these values alone.
        let part = |start: usize| unsafe { target.values.part(token * target.width + start + first, count) };
        match target.effect {
            Effect::Store(scale) => part(0).iter_mut().zip(results).for_each(|(value, result)| *value = scale * result),
            Effect::Add(scale) => add_scaled(part(0), scale, results),
            Effect::Inject { ref weights, streams } => {
                for stream in 0..streams {
                    add_scaled(part(target.width / streams * stream), weights[token * streams + stream], results);
                }
            }
        }
    }
}
