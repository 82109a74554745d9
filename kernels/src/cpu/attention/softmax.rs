//! A softmax that takes its scores a tile of keys at a time, for 32 queries side by side.

use crate::cpu::Isa;
use crate::cpu::matmuls::{TILE_ROWS, TileRow};
use crate::cpu::simd::{Floats, Simd, dispatch};

pub(in crate::cpu) struct Softmax {
    largest: TileRow,
    /// Of the weights, each of which is `exp(score - largest)`.
    pub totals: TileRow,
}

impl Softmax {
    pub fn new() -> Softmax {
        Softmax { largest: [f32::MIN; TILE_ROWS], totals: [0.0; TILE_ROWS] }
    }

    /// Turns scores into weights, and returns what the earlier weights shrink by.
    pub fn weigh(&mut self, isa: Isa, scores: &mut [TileRow]) -> TileRow {
        dispatch!(isa, weigh(self, scores))
    }
}

#[inline(always)]
fn weigh<S: Simd>(_: S, softmax: &mut Softmax, scores: &mut [TileRow]) -> TileRow {
    let mut keep = [0.0; TILE_ROWS];
    for lane in (0..TILE_ROWS).step_by(S::Floats::LANES) {
        let before = S::Floats::load(&softmax.largest[lane..]);
        let mut largest = before;
        for scores in &*scores {
            largest = largest.max(S::Floats::load(&scores[lane..]));
        }
        let mut total = S::Floats::zero();
        for scores in &mut *scores {
            let weights = (S::Floats::load(&scores[lane..]) - largest).exp();
            weights.store(&mut scores[lane..]);
            total = total + weights;
        }
        let shrink = (before - largest).exp();
        S::Floats::load(&softmax.totals[lane..]).mul_add(shrink, total).store(&mut softmax.totals[lane..]);
        largest.store(&mut softmax.largest[lane..]);
        shrink.store(&mut keep[lane..]);
    }
    keep
}
