//! Teacher forcing: a model's logits at every position of a given text, and how far two models' logits are apart.

use std::ops::Range;

use anyhow::Result;
use serde::Serialize;
use strata_kernels::backend::{Chunk, MAX_DECODE_ROWS, PrefillPath, Row, Sampling};

use super::model::Model;

/// How to feed one sequence.
pub struct Forcing<'a> {
    pub tokens: &'a [u32],
    /// The lengths of the prompt's chunks. The tokens after them are decoded one by one.
    pub chunks: &'a [usize],
    pub prefill_path: PrefillPath,
    /// The positions whose logits are wanted.
    pub scored: Range<usize>,
}

impl Forcing<'_> {
    /// Runs as sequence 0, and hands `visit` each scored position with its logits.
    pub fn run(&self, model: &mut Model, mut visit: impl FnMut(usize, &[f32]) -> Result<()>) -> Result<()> {
        let (vocabulary, greedy) = (model.facts().vocabulary, [Sampling::GREEDY; MAX_DECODE_ROWS]);
        model.map_all_pages()?;
        let mut start = 0;
        for length in self.chunks {
            model.prompt(&Chunk {
                prefill_path: self.prefill_path,
                ..Chunk::new(start, &self.tokens[start..start + length])
            })?;
            let end = self.scored.end.min(start + length);
            for first in (self.scored.start.max(start)..end).step_by(MAX_DECODE_ROWS) {
                let rows = MAX_DECODE_ROWS.min(end - first);
                model.head(first - start, &greedy[..rows])?;
                let logits = model.logits(0..rows)?;
                (first..).zip(logits.chunks(vocabulary)).try_for_each(|(position, row)| visit(position, row))?;
            }
            start += length;
        }
        for position in start..self.scored.end {
            model.decode(&[Row { sequence: 0, position, token: self.tokens[position] }], &greedy[..1])?;
            if self.scored.contains(&position) {
                visit(position, &model.logits(0..1)?)?;
            }
        }
        Ok(())
    }
}

/// Sums over positions. A logit that is not finite makes the figures NaN.
#[derive(Default)]
pub struct Tally {
    positions: usize,
    surprise: f64,
    divergences: Vec<f64>,
    same_best: usize,
    largest_error: f64,
    oracle_squares: f64,
}

#[derive(Debug, Serialize)]
pub struct Scores {
    pub positions: usize,
    pub perplexity: f64,
    #[serde(flatten)]
    pub distance: Option<Distance>,
}

/// From the oracle's distribution to the model's, in nats.
#[derive(Debug, Serialize)]
pub struct Distance {
    pub mean_kl: f64,
    pub p99_kl: f64,
    pub same_best_share: f64,
    /// The largest error of any logit, over the root mean square of the oracle's.
    pub largest_relative_error: f64,
}

impl Tally {
    pub fn add(&mut self, logits: &[f32], oracle: Option<&[f32]>, next_token: u32) {
        let (best, normaliser) = best_and_normaliser(logits);
        self.positions += 1;
        self.surprise += normaliser - f64::from(logits[next_token as usize]);
        let Some(oracle) = oracle else { return };
        let (oracle_best, oracle_normaliser) = best_and_normaliser(oracle);
        let mut divergence = 0.0;
        for (ours, theirs) in logits.iter().zip(oracle).map(|(ours, theirs)| (f64::from(*ours), f64::from(*theirs))) {
            divergence += (theirs - oracle_normaliser).exp() * (theirs - oracle_normaliser - ours + normaliser);
            self.largest_error = std::cmp::max_by(self.largest_error, (ours - theirs).abs(), f64::total_cmp);
            self.oracle_squares += theirs * theirs / oracle.len() as f64;
        }
        self.divergences.push(divergence);
        self.same_best += usize::from(best == oracle_best);
    }

    pub fn scores(mut self) -> Scores {
        let count = self.positions as f64;
        self.divergences.sort_by(f64::total_cmp);
        let distance = self.divergences.get(self.positions * 99 / 100).map(|p99_kl| Distance {
            mean_kl: self.divergences.iter().sum::<f64>() / count,
            p99_kl: *p99_kl,
            same_best_share: self.same_best as f64 / count,
            largest_relative_error: self.largest_error / (self.oracle_squares / count).sqrt(),
        });
        Scores { positions: self.positions, perplexity: (self.surprise / count).exp(), distance }
    }
}

/// The likeliest token, and the logarithm of the sum of all logits' exponentials.
fn best_and_normaliser(logits: &[f32]) -> (usize, f64) {
    let best = (1..logits.len()).fold(0, |best, token| if logits[token] > logits[best] { token } else { best });
    let sum: f64 = logits.iter().map(|logit| f64::from(logit - logits[best]).exp()).sum();
    (best, f64::from(logits[best]) + sum.ln())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scores_match_a_case_worked_by_hand() {
        let mut tally = Tally::default();
        tally.add(&[5.0, 5.0], Some(&[0.0, 3f32.ln()]), 1);
        let Scores { perplexity, distance: Some(distance), .. } = tally.scores() else { panic!("no distance") };
        assert!((perplexity - 2.0).abs() < 1e-6);
        assert!((distance.mean_kl - (0.25 * 0.5f64.ln() + 0.75 * 1.5f64.ln())).abs() < 1e-6);
        assert_eq!(distance.same_best_share, 0.0);
    }
}
