//! Drafts by lookup: where the latest tokens have come before, what followed them then may follow now.
//!
//! No choice here depends on a clock, so a request takes the same passes, and rounds the same, every time.

/// Tokens in a key of the index, and so in the shortest match.
const KEY_TOKENS: usize = 3;
const INDEX_BITS: u32 = 16;
/// Earlier places of a key that are compared.
const CANDIDATES: usize = 8;
/// A match is measured up to this length.
const LONGEST_MATCH: usize = 48;

pub(super) struct Drafter {
    /// For each hash, the position just after the key's latest place, or 0.
    latest: Vec<u32>,
    /// For each indexed position, the one before it with the same hash, or 0.
    earlier: Vec<u32>,
    /// A match of `n` tokens is taken to go on with odds of `n` to `doubt`. Misses raise it, so drafting backs off.
    doubt: f32,
    /// The time that one more row adds to a pass, as a share of a pass of one row.
    row_cost: f32,
    /// The position after the last match, and the length of the history then.
    last_match: Option<(usize, usize)>,
}

impl Drafter {
    pub fn new(row_cost: f32, most_tokens: usize) -> Self {
        let mut earlier = Vec::with_capacity(most_tokens.max(KEY_TOKENS));
        earlier.resize(KEY_TOKENS, 0);
        Self { latest: vec![0; 1 << INDEX_BITS], earlier, doubt: 4.0, row_cost, last_match: None }
    }

    /// Appends up to `most` drafts to `history`, as many as should pay, and returns their count.
    pub fn draft(&mut self, history: &mut Vec<u32>, most: usize) -> usize {
        let Some((source, matched)) = self.longest_match(history) else { return 0 };
        self.last_match = Some((source, history.len()));
        // One more draft pays while its chance beats what the row's time would yield otherwise.
        let (mut count, mut chance, mut expected_tokens) = (0, 1.0, 1.0);
        while count < most {
            let length = (matched + count) as f32;
            chance *= length / (length + self.doubt);
            if chance <= self.row_cost * expected_tokens / (1.0 + self.row_cost * count as f32) {
                break;
            }
            expected_tokens += chance;
            history.push(history[source + count]);
            count += 1;
        }
        count
    }

    /// Learns from what really followed the last match, whether or not it was drafted.
    pub fn review(&mut self, history: &[u32]) {
        let Some((source, start)) = self.last_match.take() else { return };
        for (guess, token) in history[source..].iter().zip(&history[start..]) {
            self.doubt = if guess == token { (self.doubt * 0.9).max(0.5) } else { (self.doubt + 1.0).min(24.0) };
        }
    }

    /// The position after the best earlier match of the history's end, and the match's length.
    fn longest_match(&mut self, history: &[u32]) -> Option<(usize, usize)> {
        let hash = |end: usize| {
            let mix = |hash: u32, &token: &u32| (hash.rotate_left(11) ^ token).wrapping_mul(0x9E37_79B1);
            (history[end - KEY_TOKENS..end].iter().fold(0, mix) >> (32 - INDEX_BITS)) as usize
        };
        if history.len() <= KEY_TOKENS {
            return None;
        }
        for end in self.earlier.len()..history.len() {
            self.earlier.push(std::mem::replace(&mut self.latest[hash(end)], end as u32));
        }
        let first = self.latest[hash(history.len())] as usize;
        let places = std::iter::successors(Some(first), |&end| Some(self.earlier[end] as usize));
        let matched = |end: usize| {
            let pairs = history[..end].iter().rev().zip(history.iter().rev());
            pairs.take(LONGEST_MATCH).take_while(|(a, b)| a == b).count()
        };
        let matches = places.take_while(|&end| end > 0).take(CANDIDATES).map(|end| (end, matched(end)));
        matches.filter(|&(_, length)| length >= KEY_TOKENS).max_by_key(|&(end, length)| (length, end))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Passes and rows that it takes to write `reply`.
    fn play(prompt: &[u32], reply: &[u32]) -> (usize, usize) {
        let mut drafter = Drafter::new(0.3, 0);
        let (mut history, mut passes, mut rows) = (prompt.to_vec(), 0, 0);
        while let rest @ [_, ..] = &reply[history.len() - prompt.len()..] {
            let drafted = drafter.draft(&mut history, (rest.len() - 1).min(7));
            let drafts = history.split_off(history.len() - drafted);
            history.extend(&rest[..=drafts.iter().zip(rest).take_while(|(a, b)| a == b).count()]);
            drafter.review(&history);
            (passes, rows) = (passes + 1, rows + 1 + drafted);
        }
        (passes, rows)
    }

    #[test]
    fn a_copy_with_edits_takes_few_passes() {
        let mut random = fastrand::Rng::with_seed(1);
        let file: Vec<u32> = (0..1000).map(|_| random.u32(..50)).collect();
        let edited: Vec<u32> = (0..).zip(&file).map(|(index, &token)| token + u32::from(index % 100 == 99)).collect();
        let (passes, rows) = play(&file, &edited);
        assert!(passes < 220 && rows < 1100, "{passes} passes of {rows} rows");
    }

    #[test]
    fn drafting_backs_off_where_matches_are_chance() {
        let mut random = fastrand::Rng::with_seed(2);
        let text: Vec<u32> = (0..3000).map(|_| random.u32(..10)).collect();
        let (_, rows) = play(&text[..2000], &text[2000..]);
        assert!(rows < 1020, "{rows} rows");
    }
}
