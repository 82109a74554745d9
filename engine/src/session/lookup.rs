//! Drafts by lookup: where the latest tokens have come before, what followed them then may follow now.

/// Tokens in a key of the index, and so in the shortest match.
const KEY_TOKENS: usize = 3;
const INDEX_BITS: u32 = 16;
/// Earlier places of a key that are compared.
const CANDIDATES: usize = 8;
/// A match is measured up to this length.
const LONGEST_MATCH: usize = 48;

pub(super) struct Lookup {
    /// For each hash, the position just after the key's latest place, or 0.
    latest: Vec<u32>,
    /// For each indexed position, the one before it with the same hash, or 0.
    earlier: Vec<u32>,
    /// A match of `n` tokens is taken to go on with odds of `n` to `doubt`. Misses raise it, so drafting backs off.
    doubt: f32,
    /// The position after the last match, and the length of the history then.
    last_match: Option<(usize, usize)>,
}

impl Lookup {
    pub fn new(most_tokens: usize) -> Self {
        let mut earlier = Vec::with_capacity(most_tokens.max(KEY_TOKENS));
        earlier.resize(KEY_TOKENS, 0);
        Self { latest: vec![0; 1 << INDEX_BITS], earlier, doubt: 4.0, last_match: None }
    }

    /// Where the guesses begin in `history`, and the chance of each, given those before it.
    pub fn find(&mut self, history: &[u32]) -> Option<(usize, impl Fn(usize) -> f32 + use<>)> {
        let (source, matched) = self.longest_match(history)?;
        self.last_match = Some((source, history.len()));
        let doubt = self.doubt;
        Some((source, move |draft| (matched + draft) as f32 / ((matched + draft) as f32 + doubt)))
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
