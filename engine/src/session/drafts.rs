//! Chooses a pass's drafts: from a lookup in the text, from the model's draft block, or none, by which should pay most.

use super::costs::Costs;
use super::lookup::Lookup;
use crate::images::is_image_token;

pub(super) struct Drafter {
    lookup: Lookup,
    block: Option<BlockRecord>,
    /// For a reply that must repeat: costs that no clock has changed, so that it takes the same passes, and rounds the
    /// same, every time.
    fixed_costs: Option<Costs>,
    /// The drafts that the block is to make for this pass.
    pub block_drafts: usize,
}

/// How the draft block has done of late.
#[derive(Clone, Copy)]
pub struct BlockRecord {
    hits: f32,
    misses: f32,
}

impl BlockRecord {
    pub const FRESH: BlockRecord = BlockRecord { hits: 3.0, misses: 1.0 };

    pub fn note(&mut self, drafted: usize, accepted: usize) {
        let BlockRecord { hits, misses } = *self;
        *self = match drafted {
            // A block that rests gets another try after a while.
            0 => BlockRecord {
                hits: hits + 0.01 * (BlockRecord::FRESH.hits - hits),
                misses: misses + 0.01 * (BlockRecord::FRESH.misses - misses),
            },
            _ => {
                BlockRecord { hits: 0.9 * hits + accepted as f32, misses: 0.9 * misses + f32::from(accepted < drafted) }
            }
        };
    }

    /// [`best_count`] for the block's drafts, in a pass that `batch` replies share.
    pub fn plan(&self, most: usize, costs: &Costs, batch: usize) -> (usize, f32) {
        best_count(most, |count| costs.of_drafts(batch, count, count), |_| self.hits / (self.hits + self.misses))
    }
}

/// How many of the vocabulary's first tokens the draft block needs to score after `history`: the fewest eighths that hold
/// 99% of the latest tokens. Tokenizers number frequent tokens first, and the head is most of a draft step's bytes.
pub fn draft_vocabulary(history: &[u32], vocabulary: usize) -> usize {
    const LATEST: usize = 512;
    // A template's control tokens often come last, and are too few in a reply to be worth the whole head.
    let (eighth, control) = (vocabulary.div_ceil(8), vocabulary - vocabulary / 256);
    let (latest, mut counts) = (&history[history.len().saturating_sub(LATEST)..], [0; 8]);
    latest
        .iter()
        .map(|&token| token as usize)
        .filter(|&token| token < control)
        .for_each(|token| counts[token / eighth] += 1);
    let suffices = |&eighths: &usize| counts[eighths..].iter().sum::<usize>() <= latest.len() / 100;
    (1..8).find(suffices).map_or(vocabulary, |eighths| eighths * eighth)
}

/// How many drafts pay best, and the tokens that the time of a plain pass then yields.
fn best_count(most: usize, time_of: impl Fn(usize) -> f32, chance_of: impl Fn(usize) -> f32) -> (usize, f32) {
    let (mut best, mut chance, mut tokens) = ((0, 1.0), 1.0, 1.0);
    for count in 1..=most {
        chance *= chance_of(count - 1);
        tokens += chance;
        let rate = tokens / time_of(count);
        if rate > best.1 {
            best = (count, rate);
        }
    }
    best
}

impl Drafter {
    pub fn new(fixed_costs: Option<Costs>, most_tokens: usize, has_block: bool) -> Self {
        let block = has_block.then_some(BlockRecord::FRESH);
        Self { lookup: Lookup::new(most_tokens), block, fixed_costs, block_drafts: 0 }
    }

    /// Either appends up to `most` drafts to `history`, or sets [`Drafter::block_drafts`]. `batch` replies share the pass.
    pub fn draft(&mut self, history: &mut Vec<u32>, most: usize, measured: &Costs, batch: usize) {
        let costs = self.fixed_costs.as_ref().unwrap_or(measured);
        let (block_drafts, block_rate) = self.block.map_or((0, 1.0), |record| record.plan(most, costs, batch));
        self.block_drafts = block_drafts;
        if let Some((source, chance_of)) = self.lookup.find(history)
            && let (count, rate) = best_count(most, |count| costs.of_drafts(batch, count, 0), chance_of)
            && rate > block_rate
        {
            self.block_drafts = 0;
            for place in source..source + count {
                if is_image_token(history[place]) {
                    break;
                }
                history.push(history[place]);
            }
        }
    }

    /// Learns from a pass, after which `history` has the `accepted` drafts and one more token.
    pub fn review(&mut self, history: &[u32], accepted: usize) {
        self.lookup.review(history);
        self.block.iter_mut().for_each(|record| record.note(self.block_drafts, accepted));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Default)]
    struct Work {
        passes: usize,
        rows: usize,
        steps: usize,
    }

    /// What it takes to write `reply`, with a draft block that is right this often.
    fn play(prompt: &[u32], reply: &[u32], block: Option<f32>) -> Work {
        let (mut drafter, mut random) = (Drafter::new(None, 0, block.is_some()), fastrand::Rng::with_seed(3));
        let (mut history, mut work) = (prompt.to_vec(), Work::default());
        while let rest @ [_, ..] = &reply[history.len() - prompt.len()..] {
            let length = history.len();
            drafter.draft(&mut history, (rest.len() - 1).min(7), &Costs::linear(0.3, 0.1), 1);
            let guess = |token: &u32| token + u32::from(Some(random.f32()) >= block);
            history.extend(rest[..drafter.block_drafts].iter().map(guess));
            let drafts = history.split_off(length);
            let accepted = drafts.iter().zip(rest).take_while(|(a, b)| a == b).count();
            history.extend(&rest[..=accepted]);
            work = Work {
                passes: work.passes + 1,
                rows: work.rows + 1 + drafts.len(),
                steps: work.steps + drafter.block_drafts,
            };
            drafter.review(&history, accepted);
        }
        work
    }

    #[test]
    fn a_copy_with_edits_takes_few_passes_and_little_of_the_block() {
        let mut random = fastrand::Rng::with_seed(1);
        let file: Vec<u32> = (0..1000).map(|_| random.u32(..50)).collect();
        let edited: Vec<u32> = (0..).zip(&file).map(|(index, &token)| token + u32::from(index % 100 == 99)).collect();
        for block in [None, Some(0.7)] {
            let work = play(&file, &edited, block);
            assert!(work.passes < 220 && work.rows < 1100 && work.steps < 100, "{work:?}");
        }
    }

    #[test]
    fn lookup_backs_off_where_matches_are_chance() {
        let mut random = fastrand::Rng::with_seed(2);
        let text: Vec<u32> = (0..3000).map(|_| random.u32(..10)).collect();
        let work = play(&text[..2000], &text[2000..], None);
        assert!(work.rows < 1020, "{work:?}");
    }

    #[test]
    fn cheaper_rows_bring_more_drafts_unless_the_reply_must_repeat() {
        let count = |fixed, row| {
            let mut drafter = Drafter::new(fixed, 0, true);
            drafter.draft(&mut vec![1], 7, &Costs::linear(row, 0.05), 1);
            drafter.block_drafts
        };
        assert_eq!([0.9, 0.45, 0.1].map(|row| count(None, row)), [0, 1, 4]);
        assert_eq!([0.9, 0.1].map(|row| count(Some(Costs::linear(0.45, 0.05)), row)), [1, 1]);
    }

    #[test]
    fn the_drafts_vocabulary_follows_the_text_but_for_strays_and_control_tokens() {
        let mut history = Vec::from_iter((0..1000).map(|index| index * 2 % 1900));
        history.extend([7999; 20].into_iter().chain([6500; 5]));
        assert_eq!(draft_vocabulary(&history, 8000), 2000);
        history.push(4500);
        assert_eq!(draft_vocabulary(&history, 8000), 5000);
        history.extend([7500; 6]);
        assert_eq!(draft_vocabulary(&history, 8000), 8000);
        history.extend([3; 512]);
        assert_eq!(draft_vocabulary(&history, 8000), 1000);
    }

    #[test]
    fn a_good_block_drafts_deep_and_a_useless_one_costs_under_three_percent() {
        let text: Vec<u32> = (0..1000).collect();
        let [good, useless] = [0.9, 0.0].map(|chance| play(&[], &text, Some(chance)));
        assert!(good.passes < 350, "{good:?}");
        assert!(useless.steps > 10 && useless.steps as f32 * 0.4 < 30.0, "{useless:?}");
    }
}
