//! The landing zone, as a step fills it. Pure.

use std::ops::Range;

use crate::gpu::driver::Address;

/// Streamed layers take turns at the zone's two ends and grow inwards, so that they overlap as late as can be.
#[derive(Default)]
pub struct Ring {
    zone: Range<Address>,
    from_top: bool,
    /// Bytes of the layer that arrives, and of the one before it while kernels may still read that.
    taken: usize,
    held: usize,
}

impl Ring {
    pub fn new(zone: Range<Address>) -> Ring {
        Ring { zone, ..Ring::default() }
    }

    /// Goes on to the next layer.
    pub fn turn(&mut self) {
        (self.held, self.taken, self.from_top) = (self.taken, 0, !self.from_top);
    }

    /// Nothing reads the layer before any more, or what is written from now on comes after that.
    pub fn release(&mut self) {
        self.held = 0;
    }

    pub fn room(&self) -> usize {
        (self.zone.end - self.zone.start) as usize - self.taken - self.held
    }

    /// Addresses for experts of `bytes` each. They rise with the experts' numbers, so that neighbours cross as one.
    pub fn take(&mut self, mut experts: Vec<usize>, bytes: usize) -> Vec<(usize, Address)> {
        let length = experts.len() * bytes;
        assert!(length <= self.room(), "the landing zone holds what any layer lacks");
        self.taken += length;
        let Range { start, end } = self.zone;
        let first = if self.from_top { end - self.taken as Address } else { start + (self.taken - length) as Address };
        experts.sort_unstable();
        experts.into_iter().zip((first..).step_by(bytes)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn experts_stay_in_the_zone_and_off_all_that_are_still_read() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut ring, mut layers) = (Ring::new(1000..1300), [Vec::<Range<Address>>::new(), Vec::new()]);
        for _ in 0..5000 {
            match random.u8(..6) {
                0 => {
                    ring.turn();
                    layers = [std::mem::take(&mut layers[1]), Vec::new()];
                }
                1 => {
                    ring.release();
                    layers[0].clear();
                }
                _ => {}
            }
            let used = layers.iter().flatten().map(|span| span.end - span.start).sum::<Address>();
            assert_eq!(ring.room(), 300 - used as usize);
            let bytes = random.usize(1..40);
            for (_, start) in ring.take((0..random.usize(..=ring.room() / bytes)).collect(), bytes) {
                let span = start..start + bytes as Address;
                assert!(1000 <= span.start && span.end <= 1300);
                assert!(layers.iter().flatten().all(|other| other.end <= span.start || span.end <= other.start));
                layers[1].push(span);
            }
        }
    }
}
