//! Memory that idle workers fetch into their caches, each the same share of every range.
//!
//! Nothing is read through these addresses, so they may be stale, or mixed from two lists.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::memory::CACHE_LINE;
use super::simd::prefetch_far;

/// Four experts' matrices. A core reads under 5 GB/s while all read, so more would seldom arrive in time.
const MOST_RANGES: usize = 12;

/// A worker looks for new work after so many.
const STRETCH_BYTES: usize = 1024;

#[derive(Default)]
pub(super) struct ReadAhead {
    /// Starts and lengths. A length of 0 ends the list.
    ranges: [[AtomicUsize; 2]; MOST_RANGES],
}

impl ReadAhead {
    /// Replaces the list, and says how many ranges it took.
    pub fn set<'a>(&self, ranges: impl IntoIterator<Item = &'a [u8]>) -> usize {
        let mut count = 0;
        for ([start, length], range) in self.ranges.iter().zip(ranges) {
            start.store(range.as_ptr().addr(), Relaxed);
            length.store(range.len(), Relaxed);
            count += 1;
        }
        if let Some([_, length]) = self.ranges.get(count) {
            length.store(0, Relaxed);
        }
        count
    }

    /// Fetches a worker's shares, or stops once it is `needed` elsewhere.
    pub fn fetch(&self, worker: usize, workers: usize, needed: impl Fn() -> bool) {
        for stretch in self.stretches(worker, workers).take_while(|_| !needed()) {
            stretch.step_by(CACHE_LINE).for_each(prefetch_far);
        }
    }

    fn stretches(&self, worker: usize, workers: usize) -> impl Iterator<Item = Range<usize>> {
        let ranges = self.ranges.iter().map(|range| range.each_ref().map(|field| field.load(Relaxed)));
        ranges.take_while(|&[_, length]| length > 0).flat_map(move |[start, length]| {
            let [first, end] = [worker, worker + 1].map(|worker| start + length * worker / workers);
            (first - first % CACHE_LINE..end).step_by(STRETCH_BYTES).map(move |at| at..end.min(at + STRETCH_BYTES))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_workers_shares_are_the_lines_of_the_latest_list() {
        let (bytes, list) = (vec![0; 100_000], ReadAhead::default());
        assert_eq!(list.set(bytes.chunks(1000)), MOST_RANGES);
        let ranges = [&bytes[50_001..70_000], &bytes[90_000..90_003]];
        assert_eq!(list.set(ranges), 2);
        let fetched =
            (0..7).flat_map(|worker| list.stretches(worker, 7)).flat_map(|stretch| stretch.step_by(CACHE_LINE));
        let wanted = ranges.into_iter().flatten().map(|byte| (&raw const *byte).addr() / CACHE_LINE * CACHE_LINE);
        assert_eq!(BTreeSet::from_iter(fetched), BTreeSet::from_iter(wanted));
    }
}
