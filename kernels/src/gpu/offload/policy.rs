//! Which of a layer's experts have a slot. Pure.
//!
//! An expert's heat estimates its uses per token, from two decayed counts: a slow one for the conversation's subject,
//! and a fast one for the last few tokens. A prompt's routing counts as a reply's does, so it seeds both.

mod homes;

/// In tokens.
const HALF_LIVES: [f32; 2] = [256.0, 8.0];
const WEIGHTS: [f32; 2] = [1.0, 0.25];

/// How much hotter than a resident an expert must be to be worth a transfer of its own.
const PROMOTION_MARGIN: f32 = 1.5;

/// A colder expert is unlikely to be read in a reply's first hundred tokens, during which prefetching fills its slot.
const LEAST_REFILLED_HEAT: f32 = 0.01;

#[derive(Clone, Debug)]
pub struct Residents {
    /// By expert: the two decayed counts, and their weighted sum.
    rates: [Vec<f32>; 2],
    heat: Vec<f32>,
    /// By expert: the step at hand reads it, so it must stay where it is.
    busy: Vec<bool>,
    slot_of: Vec<Option<u16>>,
    /// By slot.
    holders: Vec<Option<u16>>,
    /// By expert: its place in RAM.
    home_of: Vec<Option<u16>>,
    most_anchors: usize,
    /// An anchor that is being copied to RAM, and its home to be.
    leaving: Option<(usize, usize)>,
}

impl Residents {
    /// With no slots, and all experts in RAM.
    pub fn new(experts: usize) -> Residents {
        Residents::with_homes(experts, experts, 0)
    }

    /// The first experts have the homes, in order.
    pub fn with_homes(experts: usize, homes: usize, most_anchors: usize) -> Residents {
        Residents {
            rates: [(); 2].map(|()| vec![0.0; experts]),
            heat: vec![0.0; experts],
            busy: vec![false; experts],
            slot_of: vec![None; experts],
            holders: Vec::new(),
            home_of: (0..experts).map(|expert| (expert < homes).then_some(expert as u16)).collect(),
            most_anchors,
            leaving: None,
        }
    }

    pub fn slot(&self, expert: usize) -> Option<usize> {
        self.slot_of[expert].map(usize::from)
    }

    /// Begins a step of `tokens`, of which `counts[e]` chose expert `e`. Its uses count as if evenly spread over it.
    pub fn observe(&mut self, counts: &[u32], tokens: usize) {
        self.heat.fill(0.0);
        for ((rates, half_life), weight) in self.rates.iter_mut().zip(HALF_LIVES).zip(WEIGHTS) {
            let kept = (-(tokens as f32) / half_life).exp2();
            let gain = (1.0 - kept) / tokens as f32;
            for ((rate, heat), &count) in rates.iter_mut().zip(&mut self.heat).zip(counts) {
                // Cut off before they become subnormal, which is slow.
                *rate = if *rate < 1e-12 { 0.0 } else { *rate * kept } + count as f32 * gain;
                *heat += weight * *rate;
            }
        }
        self.busy.iter_mut().zip(counts).for_each(|(busy, &count)| *busy = count > 0);
    }

    /// Ends the step: any resident may be replaced again.
    pub fn release(&mut self) {
        self.busy.fill(false);
    }

    /// The experts that the step reads.
    pub fn wanted(&self) -> impl Iterator<Item = usize> + use<'_> {
        (0..self.busy.len()).filter(|&expert| self.busy[expert])
    }

    pub fn absent(&self) -> impl Iterator<Item = usize> + use<'_> {
        (0..self.slot_of.len()).filter(|&expert| self.slot_of[expert].is_none())
    }

    /// The absent experts that RAM has.
    fn at_hand(&self) -> impl Iterator<Item = usize> + use<'_> {
        self.absent().filter(|&expert| self.home_of[expert].is_some())
    }

    /// The wanted experts that are absent, hottest first.
    pub fn misses(&self) -> Vec<usize> {
        self.hottest_first(self.wanted().filter(|&expert| self.slot_of[expert].is_none()))
    }

    pub fn hottest_first(&self, experts: impl Iterator<Item = usize>) -> Vec<usize> {
        let mut experts: Vec<usize> = experts.collect();
        experts.sort_by(|&a, &b| self.heat[b].total_cmp(&self.heat[a]));
        experts
    }

    /// A slot for an absent expert that crosses the link anyway: a free one, or that of a colder, idle resident.
    pub fn admit(&mut self, expert: usize) -> Option<usize> {
        self.replace(expert, (false, self.heat[expert]))
    }

    /// Between steps: up to `most` experts to fetch from RAM while the link is idle, with their new slots. Those that the next
    /// step is `likely` to read come first, in their order, and however cold; then any that are hot enough.
    pub fn prefetch(&mut self, likely: &[usize], most: usize) -> Vec<(usize, usize)> {
        self.release();
        likely.iter().for_each(|&expert| self.busy[expert] = true);
        let mut fetched = Vec::new();
        while fetched.len() < most {
            let guess = likely.iter().find(|&&expert| self.slot_of[expert].is_none() && self.home_of[expert].is_some());
            let Some((expert, heat)) = guess.map(|&expert| (expert, f32::INFINITY)).or_else(|| self.promotion()) else {
                break;
            };
            let Some(slot) = self.replace(expert, (false, heat)) else { break };
            self.busy[expert] = true;
            fetched.push((expert, slot));
        }
        fetched
    }

    /// The hottest absent expert, with the heat below which a resident makes way for it.
    fn promotion(&self) -> Option<(usize, f32)> {
        let hottest = self.at_hand().max_by_key(|&expert| self.heat[expert].to_bits())?;
        (self.heat[hottest] > 0.0).then(|| (hottest, self.heat[hottest] / PROMOTION_MARGIN))
    }

    pub fn free_slots(&self) -> impl Iterator<Item = usize> + use<'_> {
        (0..self.holders.len()).filter(|&slot| self.holders[slot].is_none())
    }

    /// Gives the free slots to as many experts as may be anchors, and then to the hottest in RAM. Lists those with their
    /// slots.
    pub fn fill(&mut self) -> Vec<(usize, usize)> {
        let anchors = self.absent().filter(|&expert| self.home_of[expert].is_none());
        let anchors = anchors.take(self.most_anchors.saturating_sub(self.anchors().count()));
        self.fill_with(&Vec::from_iter(anchors.chain(self.hottest_first(self.at_hand()))))
    }

    /// The absent experts in RAM that a reply is likely to read soon, hottest first: as many as there are free slots.
    pub fn worth_refilling(&self) -> Vec<usize> {
        let mut experts = self.hottest_first(self.at_hand().filter(|&expert| self.heat[expert] >= LEAST_REFILLED_HEAT));
        experts.truncate(self.free_slots().count());
        experts
    }

    /// Gives the free slots to the first of these absent experts.
    pub fn fill_with(&mut self, experts: &[usize]) -> Vec<(usize, usize)> {
        let filled: Vec<_> = experts.iter().copied().zip(self.free_slots()).collect();
        filled.iter().for_each(|&(expert, slot)| self.seat(expert, slot));
        filled
    }

    /// New slots are free. Where slots go, the anchors stay and then the hottest: this lists their moves, from slot to
    /// slot. No expert may be leaving.
    pub fn resize(&mut self, slots: usize) -> Vec<(usize, usize)> {
        assert!(self.leaving.is_none(), "a slot that is being read would move");
        self.release();
        let lost = self.holders.iter().skip(slots).flatten().map(|&expert| usize::from(expert));
        let mut displaced = self.hottest_first(lost);
        displaced.sort_by_key(|&expert| self.most_anchors > 0 && self.home_of[expert].is_some());
        self.holders.resize(slots, None);
        let mut moves = Vec::<(usize, usize)>::new();
        for expert in displaced {
            let from = self.slot_of[expert].take().map(usize::from);
            let rank = (self.home_of[expert].is_none(), self.heat[expert]);
            moves.extend(from.zip(self.replace(expert, rank)));
        }
        moves
    }

    fn residents(&self) -> impl Iterator<Item = usize> + use<'_> {
        self.holders.iter().flatten().map(|&holder| usize::from(holder))
    }

    /// Seats an expert in a free slot, or in that of the lowest idle resident if that is below `rank`. A rank is whether
    /// an expert is an anchor, and then its heat. While there are too many anchors, only heat counts.
    fn replace(&mut self, expert: usize, rank: (bool, f32)) -> Option<usize> {
        let slot = self.holders.iter().position(Option::is_none).or_else(|| {
            let spares_anchors = self.most_anchors > 0 && self.anchors().count() <= self.most_anchors;
            // Heat is never negative, so its bits have its order.
            let key = |(is_anchor, heat): (bool, f32)| (spares_anchors && is_anchor, heat.to_bits());
            let key_of = |held: usize| key((self.home_of[held].is_none(), self.heat[held]));
            let idle = self.residents().filter(|&held| !self.busy[held] && !self.is_leaving(held));
            let lowest = idle.min_by_key(|&held| key_of(held))?;
            (key_of(lowest) < key(rank)).then(|| self.slot(lowest))?
        })?;
        self.seat(expert, slot);
        Some(slot)
    }

    fn seat(&mut self, expert: usize, slot: usize) {
        if let Some(evicted) = self.holders[slot].replace(expert as u16) {
            self.slot_of[usize::from(evicted)] = None;
        }
        self.slot_of[expert] = Some(slot as u16);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn residents(cache: &Residents) -> Vec<usize> {
        (0..cache.heat.len()).filter(|&expert| cache.slot(expert).is_some()).collect()
    }

    #[test]
    fn a_prompt_seeds_the_slots_and_a_loan_takes_the_coldest() {
        let mut cache = Residents::new(6);
        cache.resize(2);
        cache.observe(&[10, 0, 500, 40, 0, 450], 1000);
        cache.fill();
        assert_eq!(residents(&cache), [2, 5]);
        cache.observe(&[900, 0, 100, 0, 0, 0], 1000);
        cache.resize(4);
        assert_eq!(cache.prefetch(&[], 1), [(0, 2)]);
        assert_eq!(cache.resize(2), [(2, 1)]);
        assert_eq!(residents(&cache), [0, 2]);
    }

    #[test]
    fn a_refill_takes_the_hottest_that_fit_and_none_that_was_seldom_used() {
        let mut cache = Residents::new(6);
        cache.resize(1);
        cache.observe(&[10, 5, 500, 40, 0, 450], 1000);
        cache.fill();
        let lists = [3, 6].map(|slots| (cache.resize(slots), cache.worth_refilling()).1);
        assert_eq!(lists, [vec![5, 3], vec![5, 3, 0]]);
    }

    #[test]
    fn a_stray_use_evicts_nothing_but_a_new_subject_does() {
        let mut cache = Residents::new(4);
        cache.resize(2);
        cache.observe(&[500, 500, 0, 0], 1000);
        cache.fill();
        let admitted = (0..100).position(|_| {
            cache.observe(&[0, 0, 1, 0], 1);
            cache.admit(2).is_some()
        });
        assert!(admitted.is_some_and(|step| step > 0), "{admitted:?}");
    }

    #[test]
    fn guesses_spare_each_other_and_wrong_ones_keep_to_the_same_slots() {
        let mut cache = Residents::new(8);
        cache.resize(4);
        cache.observe(&[100, 200, 300, 400, 1, 1, 1, 1], 1000);
        cache.fill();
        assert_eq!(cache.prefetch(&[4, 0, 5, 6], 2), [(4, 2), (5, 1)]);
        assert_eq!(cache.prefetch(&[6, 7], 2), [(6, 1), (7, 2)]);
        assert_eq!(residents(&cache), [0, 3, 6, 7]);
        assert_eq!(cache.prefetch(&[], 4), [(2, 1), (1, 2)]);
    }

    /// `contents` stands for the card's memory, and changes only by the moves that the policy lists.
    #[test]
    fn slots_hold_what_the_policy_says_and_a_step_keeps_what_it_reads() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut cache, mut contents) = (Residents::new(40), [usize::MAX; 50]);
        for _ in 0..5000 {
            if random.u8(..10) == 0 {
                cache.resize(random.usize(..50)).into_iter().for_each(|(from, to)| contents[to] = contents[from]);
            }
            if random.u8(..30) == 0 {
                cache.fill().into_iter().for_each(|(expert, slot)| contents[slot] = expert);
            }
            let counts: Vec<u32> = (0..40).map(|expert| u32::from(random.u32(..expert + 2) == 0)).collect();
            cache.observe(&counts, random.usize(1..4));
            let mut read: Vec<_> = cache.wanted().filter_map(|expert| Some((expert, cache.slot(expert)?))).collect();
            for expert in cache.misses() {
                read.extend(cache.admit(expert).inspect(|&slot| contents[slot] = expert).map(|slot| (expert, slot)));
            }
            assert!(read.iter().all(|&(expert, slot)| contents[slot] == expert));
            let likely: Vec<_> = (0..random.usize(..8)).map(|_| random.usize(..40)).collect();
            let fetched = cache.prefetch(&likely, random.usize(..6));
            // In any order, so no two may share a slot.
            fetched.iter().rev().for_each(|&(expert, slot)| contents[slot] = expert);
            assert!(residents(&cache).into_iter().all(|expert| contents[cache.slot(expert).unwrap()] == expert));
        }
    }
}
