//! Which of a layer's experts have a *home*, a place in RAM, where RAM cannot hold them all. Pure.
//!
//! An *anchor* is a resident with no home, so it keeps its slot. The hottest residents should be the anchors, since they
//! would stay anyway. An expert with neither a slot nor a home is read from its file.

use super::{PROMOTION_MARGIN, Residents};

/// How many times an anchor's uses a resident must have had of late, to trade places with it.
const TRADE_MARGIN: f32 = 2.0;

impl Residents {
    pub fn home(&self, expert: usize) -> Option<usize> {
        self.home_of[expert].map(usize::from)
    }

    pub(super) fn is_leaving(&self, expert: usize) -> bool {
        self.leaving.is_some_and(|(leaving, _)| leaving == expert)
    }

    pub(super) fn anchors(&self) -> impl Iterator<Item = usize> + use<'_> {
        self.residents().filter(|&expert| self.home_of[expert].is_none() && !self.is_leaving(expert))
    }

    /// The resident that misses its home least. The slow count decides, since an anchor is slow to move.
    fn best_anchor(&self) -> Option<usize> {
        let housed = self.residents().filter(|&expert| self.home_of[expert].is_some());
        housed.max_by_key(|&expert| self.rates[0][expert].to_bits())
    }

    /// A home for an expert that has been read from its file, if it needs and deserves one: that of a resident which may
    /// become an anchor, or else that of a much colder absent expert.
    pub fn house(&mut self, expert: usize) -> Option<usize> {
        let anchors = self.anchors().count();
        let stays = self.slot_of[expert].is_some() && anchors <= self.most_anchors;
        if stays || self.home_of[expert].is_some() || self.is_leaving(expert) {
            return None;
        }
        let giver = self.best_anchor().filter(|_| anchors < self.most_anchors).or_else(|| {
            let coldest = self.at_hand().min_by_key(|&other| self.heat[other].to_bits())?;
            (PROMOTION_MARGIN * self.heat[coldest] < self.heat[expert]).then_some(coldest)
        })?;
        self.home_of[expert] = self.home_of[giver].take();
        self.home(expert)
    }

    /// Lets the least used anchor have the home of a resident that is used far more. Gives the slot to copy from, and
    /// that home. [`Residents::end_trade`] must come between two calls.
    pub fn begin_trade(&mut self) -> Option<(usize, usize)> {
        let uses = |expert: usize| self.rates[0][expert];
        let (cold, hot) = (self.anchors().min_by_key(|&expert| uses(expert).to_bits())?, self.best_anchor()?);
        if uses(hot) <= TRADE_MARGIN * uses(cold) {
            return None;
        }
        let home = usize::from(self.home_of[hot].take()?);
        self.leaving = Some((cold, home));
        Some((self.slot(cold)?, home))
    }

    /// The copy has arrived, if there was one.
    pub fn end_trade(&mut self) {
        if let Some((expert, home)) = self.leaving.take() {
            self.home_of[expert] = Some(home as u16);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EXPERTS: usize = 40;
    const SLOTS: usize = 16;

    /// `slots` and `homes` stand for the memory, and change only by the moves that the policy lists.
    struct Machine {
        policy: Residents,
        slots: [usize; SLOTS],
        homes: Vec<usize>,
        /// The slot and the home of a copy that is under way.
        trade: Option<(usize, usize)>,
        disk_reads: usize,
        misses: usize,
    }

    impl Machine {
        fn new(homes: usize, anchors: usize) -> Machine {
            let (mut policy, mut slots) = (Residents::with_homes(EXPERTS, homes, anchors), [usize::MAX; SLOTS]);
            policy.resize(SLOTS);
            policy.fill().into_iter().for_each(|(expert, slot)| slots[slot] = expert);
            Machine { policy, slots, homes: (0..homes).collect(), trade: None, disk_reads: 0, misses: 0 }
        }

        fn end_trade(&mut self) {
            self.trade.take().into_iter().for_each(|(slot, home)| self.homes[home] = self.slots[slot]);
            self.policy.end_trade();
        }

        fn resize(&mut self, slots: usize) {
            self.end_trade();
            self.policy.resize(slots).into_iter().for_each(|(from, to)| self.slots[to] = self.slots[from]);
        }

        /// Three uses, mostly of the experts that follow `subject`.
        fn step(&mut self, random: &mut fastrand::Rng, subject: usize) {
            self.end_trade();
            self.trade = self.policy.begin_trade();
            self.trade.iter().for_each(|&(_, home)| self.homes[home] = usize::MAX);
            let mut counts = [0; EXPERTS];
            for _ in 0..3 {
                let reach = if random.u8(..10) == 0 { EXPERTS } else { 12 };
                counts[(subject + random.usize(..reach)) % EXPERTS] = 1;
            }
            self.policy.observe(&counts, 1);
            let misses = self.policy.misses();
            let read: Vec<_> = misses.iter().copied().filter(|&expert| self.policy.home(expert).is_none()).collect();
            (self.misses, self.disk_reads) = (self.misses + misses.len(), self.disk_reads + read.len());
            for expert in misses {
                self.policy.admit(expert).into_iter().for_each(|slot| self.slots[slot] = expert);
            }
            for expert in read {
                self.policy.house(expert).into_iter().for_each(|home| self.homes[home] = expert);
            }
            for (expert, slot) in self.policy.prefetch(&[random.usize(..EXPERTS)], 2) {
                self.slots[slot] = self.homes[self.policy.home(expert).unwrap()];
            }
            for expert in 0..EXPERTS {
                assert!(self.policy.slot(expert).is_none_or(|slot| self.slots[slot] == expert));
                assert!(self.policy.home(expert).is_none_or(|home| self.homes[home] == expert));
            }
            assert_eq!(self.policy.home_of.iter().flatten().count() + self.trade.iter().count(), self.homes.len());
        }
    }

    /// Over changing subjects, each of which begins with a chunk that leaves so many slots.
    fn run(homes: usize, anchors: usize, prompt_slots: usize) -> Machine {
        let (mut machine, mut random) = (Machine::new(homes, anchors), fastrand::Rng::with_seed(1));
        for subject in [0, 25, 10, 30] {
            machine.resize(prompt_slots);
            machine.step(&mut random, subject);
            machine.resize(SLOTS);
            (0..1500).for_each(|_| machine.step(&mut random, subject));
        }
        machine
    }

    #[test]
    fn with_homes_and_anchors_for_all_nothing_is_read_and_the_anchors_follow_the_subject() {
        let (ample, little) = (run(EXPERTS, 0, 12), run(28, 12, 12));
        assert_eq!(little.disk_reads, 0);
        // Anchors that never moved would miss half of the 18,000 uses.
        assert!(little.misses < 2 * ample.misses && ample.misses < 2000, "{} against {}", little.misses, ample.misses);
    }

    #[test]
    fn anchors_that_a_chunk_displaces_are_read_once_and_then_have_a_place_again() {
        assert!((1..=4 * 10).contains(&run(28, 12, 2).disk_reads));
    }

    #[test]
    fn only_cold_experts_stay_in_the_file() {
        // A tenth of the uses are strays, and 18 of the 40 experts have no place.
        let reads = run(10, 12, 4).disk_reads;
        assert!((400..1200).contains(&reads), "{reads}");
        assert!(run(0, 0, 0).disk_reads > reads);
    }
}
