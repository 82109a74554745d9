//! What each policy costs in a session's replies, with every miss on the link. A prompt rearranges a cache for free,
//! since its experts pass through the card anyway.

use std::cmp::Reverse;

use strata_kernels::gpu::Residents;

use crate::{Routing, Traces, Turn};

/// What the link is taken to bring before each layer.
const PREFETCHED: usize = 2;

#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub misses: usize,
    /// The number of experts that crossed the link, those fetched ahead of need included.
    pub moved: usize,
}

impl Cost {
    fn miss(&mut self, count: usize) {
        self.misses += count;
        self.moved += count;
    }
}

/// The costs of Strata's policy with guesses and without, LRU, the hottest set and the optimum.
pub fn costs(traces: &Traces, turns: &[Turn], slots: usize) -> [Cost; 5] {
    let mut costs = [Cost::default(); 5];
    for index in 0..turns[0].prompt[0].len() {
        let layer = Layer { traces, turns, index, slots };
        let [guessing, plain, lru, hottest, optimum] = &mut costs;
        layer.strata(guessing, true);
        layer.strata(plain, false);
        layer.lru(lru);
        layer.hottest(hottest);
        layer.optimum(optimum);
    }
    costs
}

struct Layer<'a> {
    traces: &'a Traces,
    turns: &'a [Turn],
    index: usize,
    slots: usize,
}

impl Layer<'_> {
    fn counts<'a>(&self, tokens: impl IntoIterator<Item = &'a Routing>) -> Vec<u32> {
        let mut counts = vec![0; self.traces.experts];
        tokens.into_iter().flat_map(|token| &token[self.index]).for_each(|&expert| counts[expert] += 1);
        counts
    }

    fn absent(&self, held: &[usize], token: &Routing) -> Vec<usize> {
        token[self.index].iter().copied().filter(|expert| !held.contains(expert)).collect()
    }

    fn strata(&self, cost: &mut Cost, guessing: bool) {
        let mut cache = Residents::new(self.traces.experts);
        cache.resize(self.slots);
        for Turn { prompt, reply, guesses } in self.turns {
            cache.observe(&self.counts(prompt), prompt.len());
            let passed = cache.misses();
            cache.release();
            passed.into_iter().for_each(|expert| _ = cache.admit(expert));
            for (token, guess) in reply.iter().zip(guesses) {
                cost.moved += cache.prefetch(if guessing { &guess[self.index] } else { &[] }, PREFETCHED).len();
                cache.observe(&self.counts([token]), 1);
                for expert in cache.misses() {
                    cache.admit(expert);
                    cost.miss(1);
                }
            }
        }
    }

    fn lru(&self, cost: &mut Cost) {
        let mut held = Vec::new();
        for Turn { prompt, reply, .. } in self.turns {
            for (position, token) in prompt.iter().chain(reply).enumerate() {
                cost.miss(if position < prompt.len() { 0 } else { self.absent(&held, token).len() });
                held.retain(|expert| !token[self.index].contains(expert));
                held.splice(0..0, token[self.index].iter().copied());
                held.truncate(self.slots);
            }
        }
    }

    /// One set for all sessions, chosen with hindsight.
    fn hottest(&self, cost: &mut Cost) {
        let counts = self.counts(self.traces.sessions.iter().flat_map(|(_, turns)| turns).flat_map(|turn| &turn.reply));
        let mut held = Vec::from_iter(0..counts.len());
        held.sort_by_key(|&expert| Reverse(counts[expert]));
        for token in self.turns.iter().flat_map(|turn| &turn.reply) {
            cost.miss(self.absent(&held[..self.slots], token).len());
        }
    }

    /// Belady's rule: keep what is needed soonest.
    fn optimum(&self, cost: &mut Cost) {
        for Turn { reply, .. } in self.turns {
            let mut held = Vec::from_iter(0..self.traces.experts);
            for (position, token) in reply.iter().enumerate() {
                let wait =
                    |expert: &usize| reply[position..].iter().position(|later| later[self.index].contains(expert));
                held.sort_by_cached_key(|expert| wait(expert).unwrap_or(usize::MAX));
                held.truncate(self.slots);
                let absent = self.absent(&held, token);
                cost.miss(absent.len());
                held.extend(absent);
            }
        }
    }
}
