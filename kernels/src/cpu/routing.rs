//! Chooses each token's experts, and groups the tokens by expert.

use std::ops::Range;

use super::matmuls::{Activations, Target, Weights, multiply};
use super::memory::Aligned;
use super::pool::Pool;
use crate::backend::all_finite;
use crate::network::Matrix;

/// A *slot* is one token with one of its experts. Slots are in order of expert, then of token.
#[derive(Default)]
pub(super) struct Routing {
    /// By slot.
    pub tokens: Vec<u32>,
    /// By slot: the weight of the expert's result.
    pub shares: Vec<f32>,
    /// Where each expert's slots end.
    ends: Vec<usize>,
    logits: Aligned<f32>,
    /// `[tokens, chosen]`: an expert, and its logit or later its share.
    choices: Vec<(u32, f32)>,
}

impl Routing {
    pub fn route(&mut self, pool: &mut Pool, input: &Activations, router: &Matrix, chosen: usize) {
        const TASK_TOKENS: usize = 16;
        let (tokens, experts) = (input.every_row().len(), router.rows);
        let logits = self.logits.reuse(tokens * experts);
        multiply(pool, input, &[(Weights::of(router), Target::store(logits, experts))], false);
        self.choices.resize(tokens * chosen, (0, 0.0));
        pool.for_chunks(&mut self.choices, TASK_TOKENS * chosen, |task, choices, _| {
            let logits = logits[task * TASK_TOKENS * experts..].chunks_exact(experts);
            choices.chunks_exact_mut(chosen).zip(logits).for_each(|(choices, logits)| choose(logits, choices));
        });

        // A counting sort: `ends` holds counts, then starts, and ends once every slot is placed.
        self.ends.clear();
        self.ends.resize(experts, 0);
        self.choices.iter().for_each(|&(expert, _)| self.ends[expert as usize] += 1);
        self.ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        self.tokens.resize(self.choices.len(), 0);
        self.shares.resize(self.choices.len(), 0.0);
        for (token, choices) in (0..).zip(self.choices.chunks_exact(chosen)) {
            for &(expert, share) in choices {
                let slot = &mut self.ends[expert as usize];
                (self.tokens[*slot], self.shares[*slot]) = (token, share);
                *slot += 1;
            }
        }
    }

    /// The experts that have tokens, with their slots.
    pub fn busy_experts(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let slots = self.ends.iter().scan(0, |start, &end| Some(std::mem::replace(start, end)..end));
        slots.enumerate().filter(|(_, slots)| !slots.is_empty())
    }
}

/// The best experts, the lower first in a tie, with the softmax of their logits.
fn choose(logits: &[f32], choices: &mut [(u32, f32)]) {
    let last = choices.len() - 1;
    for (expert, &logit) in logits.iter().enumerate() {
        if expert <= last || logit > choices[last].1 {
            let mut place = expert.min(last);
            while place > 0 && logit > choices[place - 1].1 {
                choices[place] = choices[place - 1];
                place -= 1;
            }
            choices[place] = (expert as u32, logit);
        }
    }
    // A NaN loses every comparison, but must spoil the result to be noticed.
    let best = if all_finite(logits) { choices[0].1 } else { f32::NAN };
    choices.iter_mut().for_each(|(_, logit)| *logit = (*logit - best).exp());
    let total: f32 = choices.iter().map(|(_, weight)| weight).sum();
    choices.iter_mut().for_each(|(_, weight)| *weight /= total);
}
