//! The rope's cosines and sines for the rows of a step, made once for all layers that turn alike.

use crate::backend::{CallValidator, Row};
use crate::cpu::pool::Pool;
use crate::network::{Pairing, Rope};

#[derive(Default)]
pub(in crate::cpu) struct Turns {
    rope: Option<Rope>,
    positions: Vec<[usize; 3]>,
    /// For each row, the factors of the turned values themselves, then those of their partners.
    factors: Vec<f32>,
}

impl Turns {
    pub fn prepare(&mut self, pool: &mut Pool, rope: &Rope, rows: &[Row], validator: &CallValidator) {
        const TASK_ROWS: usize = 16;
        let same = |old: &Rope| {
            (old.pairing, old.magnitude) == (rope.pairing, rope.magnitude) && old.frequencies == rope.frequencies
        };
        let positions = rows.iter().map(|row| validator.rope(row.sequence).at(row.position));
        if self.rope.as_ref().is_some_and(same) && positions.clone().eq(self.positions.iter().copied()) {
            return;
        }
        (self.rope, self.positions) = (Some(rope.clone()), positions.collect());
        let pairs = rope.frequencies.len();
        self.factors.resize(rows.len() * 4 * pairs, 0.0);
        pool.for_chunks(&mut self.factors, TASK_ROWS * 4 * pairs.max(1), |task, factors, _| {
            for (factors, axes) in factors.chunks_exact_mut(4 * pairs).zip(&self.positions[task * TASK_ROWS..]) {
                let (own, partner) = factors.split_at_mut(2 * pairs);
                for (pair, frequency) in rope.frequencies.iter().enumerate() {
                    let (first, second) = match rope.pairing {
                        Pairing::Neighbours => (2 * pair, 2 * pair + 1),
                        Pairing::Halves => (pair, pair + pairs),
                    };
                    let (sin, cos) = (axes[pair % 3] as f32 * frequency).sin_cos();
                    (own[first], own[second]) = (rope.magnitude * cos, rope.magnitude * cos);
                    (partner[first], partner[second]) = (-rope.magnitude * sin, rope.magnitude * sin);
                }
            }
        });
    }

    /// Turns a head of the token in `row`.
    #[inline(always)]
    pub fn turn(&self, row: usize, head: &mut [f32]) {
        let rope = self.rope.as_ref().expect("the turns are prepared");
        let pairs = rope.frequencies.len();
        let (own, partner) = self.factors[row * 4 * pairs..][..4 * pairs].split_at(2 * pairs);
        match rope.pairing {
            Pairing::Neighbours => {
                let factors = own.as_chunks::<2>().0.iter().zip(partner.as_chunks::<2>().0);
                for ([a, b], (own, partner)) in head.as_chunks_mut().0.iter_mut().zip(factors) {
                    (*a, *b) = (*a * own[0] + *b * partner[0], *b * own[1] + *a * partner[1]);
                }
            }
            Pairing::Halves => {
                let (firsts, seconds) = head.split_at_mut(pairs);
                for ((a, b), (cos, sin)) in firsts.iter_mut().zip(seconds).zip(own.iter().zip(&partner[pairs..])) {
                    (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                }
            }
        }
    }
}
