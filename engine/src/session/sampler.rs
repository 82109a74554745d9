//! Turns a request's parameters and history into the [`Sampling`] of each pick.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use strata_kernels::backend::{Adjustment, Sampling};
use strata_kernels::reference::sample;

use crate::chat::Guide;
use crate::images::is_image_token;
use crate::settings::Defaults;
use crate::weights::Metadata;

#[derive(Clone, Debug)]
pub struct SamplingOptions {
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    /// On the last `repeat_last_n` tokens of prompt and reply.
    pub repeat_penalty: f32,
    pub repeat_last_n: usize,
    /// This and the next are on the reply's tokens.
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub logit_bias: Vec<(u32, f32)>,
    /// End tokens are banned until the reply is this long.
    pub min_tokens: usize,
    pub seed: u64,
}

impl Default for SamplingOptions {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repeat_penalty: 1.0,
            repeat_last_n: 64,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            min_tokens: 0,
            seed: 0,
        }
    }
}

impl SamplingOptions {
    /// What the user has `chosen`, and else whatever sensible values the model's file gives.
    pub(super) fn advised(metadata: &Metadata, chosen: &Defaults) -> Result<Self> {
        let advice = |name: &str, most: f32| -> Result<Option<f32>> {
            Ok(metadata.get::<f32>(&format!("general.sampling.{name}"))?.filter(|value| (0.0..=most).contains(value)))
        };
        let usual = Self::default();
        let top_k = metadata.get::<i32>("general.sampling.top_k")?.map(|count| count.max(0) as u32);
        Ok(Self {
            temperature: chosen.temperature.or(advice("temp", 100.0)?).unwrap_or(usual.temperature),
            top_k: chosen.top_k.or(top_k).unwrap_or(usual.top_k),
            top_p: chosen.top_p.or(advice("top_p", 1.0)?.filter(|&share| share > 0.0)).unwrap_or(usual.top_p),
            min_p: chosen.min_p.or(advice("min_p", 1.0)?).unwrap_or(usual.min_p),
            ..usual
        })
    }
}

/// A pick depends only on the tokens before it, never on what shared its pass. So batches and drafts change no reply.
pub(super) struct Sampler {
    options: SamplingOptions,
    end_tokens: Vec<u32>,
    prompt_tokens: usize,
    /// How often each token is among the reply's first `counted`; kept only under a penalty.
    counts: BTreeMap<u32, u32>,
    counted: usize,
}

impl Sampler {
    pub fn new(options: SamplingOptions, end_tokens: Vec<u32>, prompt_tokens: usize) -> Self {
        Self { options, end_tokens, prompt_tokens, counts: BTreeMap::new(), counted: 0 }
    }

    fn counts_tokens(&self) -> bool {
        self.options.presence_penalty != 0.0 || self.options.frequency_penalty != 0.0
    }

    /// Notes the reply's next token.
    pub fn accept(&mut self, token: u32) {
        self.counted += 1;
        if self.counts_tokens() {
            *self.counts.entry(token).or_default() += 1;
        }
    }

    /// For the token after `history`: the prompt, the accepted tokens, then any drafts.
    pub fn sampling(&self, history: &[u32]) -> Sampling {
        let &SamplingOptions { temperature, top_k, top_p, min_p, seed, .. } = &self.options;
        let pick = (history.len() - self.prompt_tokens) as u64;
        let seed = fastrand::Rng::with_seed(seed ^ pick.wrapping_mul(0xD1B5_4A32_D192_ED03)).u64(..);
        Sampling { adjustments: self.adjustments(history), temperature, top_k, top_p, min_p, seed }
    }

    fn adjustments(&self, history: &[u32]) -> Vec<Adjustment> {
        let (options, reply) = (&self.options, &history[self.prompt_tokens..]);
        let offset = |(token, offset)| Adjustment { token, repeat_penalty: 1.0, offset };
        let mut all: Vec<Adjustment> = options.logit_bias.iter().copied().map(offset).collect();
        if reply.len() < options.min_tokens {
            all.extend(self.end_tokens.iter().map(|&token| offset((token, f32::NEG_INFINITY))));
        }
        if self.counts_tokens() {
            let mut counts = self.counts.clone();
            reply[self.counted..].iter().for_each(|&draft| *counts.entry(draft).or_default() += 1);
            let penalty = |count: u32| options.presence_penalty + options.frequency_penalty * count as f32;
            all.extend(counts.into_iter().map(|(token, count)| offset((token, -penalty(count)))));
        }
        if options.repeat_penalty != 1.0 {
            let recent = &history[history.len().saturating_sub(options.repeat_last_n)..];
            let repeat_penalty = options.repeat_penalty;
            let words = recent.iter().filter(|&&token| !is_image_token(token));
            all.extend(words.map(|&token| Adjustment { token, repeat_penalty, offset: 0.0 }));
        }
        // The sort is stable, so a token's repeat penalty comes after its offsets.
        all.sort_by_key(|adjustment| adjustment.token);
        all.dedup_by(|later, kept| {
            let same = later.token == kept.token;
            if same {
                *kept = Adjustment { offset: kept.offset + later.offset, ..*later };
            }
            same
        });
        all
    }
}

/// Picks among the tokens that `guide` allows, and moves it on. The noise is that of the pick that it refused, so
/// the result is what masking first would give, but for the cuts of top-k, top-p and min-p.
pub(super) fn pick_again(mut logits: Vec<f32>, sampling: Sampling, guide: &mut Guide) -> Result<u32> {
    guide.mask(&mut logits)?;
    // Where the request bans all that the grammar allows, the grammar wins.
    let unadjusted = Sampling { adjustments: Vec::new(), ..sampling };
    for sampling in [sampling, unadjusted] {
        let token = sample(&logits, &sampling);
        if logits[token as usize].is_finite() && guide.accept(token)? {
            return Ok(token);
        }
    }
    bail!("no token can go on with it")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn penalties_bias_and_bans_join_into_one_adjustment_for_each_token() {
        let options = SamplingOptions {
            repeat_penalty: 1.5,
            repeat_last_n: 4,
            presence_penalty: 1.0,
            frequency_penalty: 0.25,
            logit_bias: vec![(7, 10.0)],
            min_tokens: 4,
            ..Default::default()
        };
        let mut sampler = Sampler::new(options, vec![0], 2);
        sampler.accept(7);
        sampler.accept(8);
        let adjustments = |history: &[u32]| -> Vec<_> {
            sampler.sampling(history).adjustments.iter().map(|a| (a.token, a.repeat_penalty, a.offset)).collect()
        };
        let with_one_draft = [(0, 1.0, f32::NEG_INFINITY), (6, 1.5, 0.0), (7, 1.5, 8.5), (8, 1.5, -1.25)];
        assert_eq!(adjustments(&[5, 6, 7, 8, 7]), with_one_draft);
        assert_eq!(adjustments(&[5, 6, 7, 8, 7, 7]), [(7, 1.5, 8.25), (8, 1.5, -1.25)]);
    }
}
