//! Cuts a prompt into chunks.

use strata_kernels::backend::STREAMING_TOKENS;

use crate::load::GRAIN_TOKENS;
use crate::settings::Settings;

#[derive(Clone, Copy, Debug)]
pub struct Planner {
    /// The most tokens in a chunk.
    pub largest: usize,
    pub equal: bool,
}

impl Planner {
    pub fn new(settings: &Settings, largest: usize) -> Self {
        Self { largest, equal: settings.equal_chunks() }
    }

    /// The size of each chunk, in order.
    pub fn chunks(&self, tokens: usize) -> Vec<usize> {
        // A short tail moves only the experts that it routes to: evening it out would add a streamed chunk.
        let (evens_out, mut left) = (self.equal && tokens % self.largest >= STREAMING_TOKENS, tokens);
        // The longer chunks come first, where attention costs least. Several cards wait for the slowest one.
        let take = |count: usize| {
            let even = left.div_ceil(count).next_multiple_of(GRAIN_TOKENS);
            let size = if evens_out { even } else { left }.min(self.largest).min(left);
            left -= size;
            size
        };
        (1..=tokens.div_ceil(self.largest)).rev().map(take).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_layouts() {
        let equal = |largest, tokens| Planner { largest, equal: true }.chunks(tokens);
        assert_eq!(equal(20_224, 22_588), [11_520, 11_068]);
        assert_eq!(equal(20_224, 26_637), [13_568, 13_069]);
        assert_eq!(equal(8_192, 20_000), [6_912, 6_656, 6_432]);
        assert_eq!(equal(5_120, 32_768), [4_864, 4_864, 4_608, 4_608, 4_608, 4_608, 4_608]);
        assert_eq!(equal(20_224, 40_587), [20_224, 20_224, 139]);
        assert_eq!(equal(8_192, 16_402), [8_192, 8_192, 18]);
        assert_eq!(equal(8_192, 4_096), [4_096]);
        assert_eq!(equal(8_192, 0), [0; 0]);
        assert_eq!(Planner { largest: 20_224, equal: false }.chunks(22_588), [20_224, 2_364]);
    }

    #[test]
    fn layouts_cover_the_prompt_within_the_limit_and_stream_no_more_than_the_plain_one() {
        let mut random = fastrand::Rng::with_seed(1);
        let streamed = |chunks: &[usize]| chunks.iter().filter(|&&size| size >= STREAMING_TOKENS).count();
        for _ in 0..20_000 {
            let largest = if random.bool() { 256 * random.usize(1..128) } else { random.usize(100..33_000) };
            let tokens = random.usize(1..=262_144);
            let [plain, equal] = [false, true].map(|equal| Planner { largest, equal }.chunks(tokens));
            for layout in [&plain, &equal] {
                assert_eq!(layout.iter().sum::<usize>(), tokens);
                assert!(layout.iter().all(|size| (1..=largest).contains(size)), "{layout:?} within {largest}");
            }
            assert_eq!(equal.len(), plain.len());
            assert!(streamed(&equal) <= streamed(&plain), "{equal:?} against {plain:?}");
        }
    }
}
