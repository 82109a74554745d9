//! Joins neighbouring symbols, best pair first, in O(n log n).

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// A longer run with no word break is merged in parts of this size, which bounds the time and memory that it takes.
const LONGEST_RUN_BYTES: usize = 256 << 10;

/// Bytes `start..end` of a word, and their token if they have one.
#[derive(Clone, Copy)]
pub struct Symbol {
    pub start: usize,
    pub end: usize,
    pub token: Option<u32>,
}

/// What two symbols become. The lowest rank goes first, and the leftmost of equal ranks.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Join {
    pub rank: u32,
    pub token: u32,
}

pub fn bounded_runs(mut word: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let run;
        (run, word) = word.split_at(word.floor_char_boundary(LONGEST_RUN_BYTES));
        Some(run).filter(|run| !run.is_empty())
    })
}

/// Merges in place until `join` knows no pair.
pub fn merge(symbols: &mut Vec<Symbol>, join: impl Fn(&Symbol, &Symbol) -> Option<Join>) {
    let count = symbols.len();
    // (previous, next); an index of `count` or more is none.
    let mut links: Vec<(usize, usize)> = (0..count).map(|index| (index.wrapping_sub(1), index + 1)).collect();
    let offer = |symbols: &[Symbol], left: usize, right: usize| {
        let Join { rank, token } = join(symbols.get(left)?, symbols.get(right)?)?;
        Some(Reverse((rank, left, symbols[right].end, token)))
    };
    let mut offers: BinaryHeap<_> = (1..count).filter_map(|right| offer(symbols, right - 1, right)).collect();
    while let Some(Reverse((_, left, end, token))) = offers.pop() {
        let (previous, right) = links[left];
        // Stale if either symbol has been swallowed or has grown since.
        if symbols.get(right).is_none_or(|symbol| symbol.end != end) {
            continue;
        }
        let next = links[right].1;
        symbols[left].end = end;
        symbols[left].token = Some(token);
        symbols[right].end = symbols[right].start;
        links[left].1 = next;
        links[right].1 = count;
        if next < count {
            links[next].0 = left;
        }
        offers.extend(offer(symbols, previous, left));
        offers.extend(offer(symbols, left, next));
    }
    symbols.retain(|symbol| symbol.start < symbol.end);
}
