//! A decode step behind the cache: the host places each layer's experts as soon as the card has chosen them.
//!
//! A step that runs ahead is one graph, whose kernels wait for the host if a layer has misses, and fetch those
//! themselves. Otherwise it has a graph up to each router, and the driver copies the misses in between. Either way the
//! link is idle while the dense weights are multiplied, so it then brings the experts that the next layer is likely to
//! choose. So is the CPU, which reads the next likeliest into its caches.

use std::time::Duration;

use super::sharing::Sharing;
use super::{ExpertCache, Residents};
use crate::Result;
use crate::backend::Stage;
use crate::cpu::Assignment;
use crate::gpu::driver::{Graph, Stream};
use crate::gpu::ops::moe::{Choice, Placement, Progress};
use crate::network::Gated;

impl ExpertCache {
    /// Whether a decode step is one graph. Otherwise it is cut after each router.
    pub fn runs_ahead(&self) -> bool {
        self.runs_ahead
    }

    /// What the card waited for after a layer's router, in the last decode step.
    pub fn held_up_by(&self, layer: usize) -> Stage {
        self.layers[layer].held_up_by
    }

    /// Runs a step of `rows`, and waits for it.
    pub fn decode(&mut self, segments: &[Graph], rows: usize) -> Result<()> {
        self.prompt_time = Duration::ZERO;
        let (mut sharing, shares) = (self.sharing.take(), !self.all_on_card);
        let outcome = self.handshake.pace(|| {
            self.trade_anchors()?;
            self.driver.replay(segments[0])?;
            for index in 0..self.layers.len() {
                self.serve_rows(index, rows, sharing.as_mut().filter(|_| shares))?;
                segments.get(index + 1).map_or(Ok(()), |&next| self.driver.replay(next))?;
            }
            // Whatever follows finds the experts that this step prefetched.
            self.driver.order(Stream::Copy, Stream::Compute)?;
            self.driver.synchronize()
        });
        self.sharing = sharing;
        outcome
    }

    /// Waits for the experts that were prefetched for a layer, offers the card all that it has, and waits for its choices.
    fn await_layer(&mut self, index: usize, rows: usize) -> Result<()> {
        let (layer, mut late) = (&mut self.layers[index], false);
        while !self.driver.is_idle(Stream::Copy)? {
            late |= self.handshake.has_choices(index, layer.routers, rows);
        }
        layer.prefetch_budget.settle(late);
        if !self.runs_ahead {
            return self.driver.synchronize();
        }
        if !self.handshake.has_choices(index, 1, rows) {
            // The card has left the layer before the last, which had this buffer.
            let offer = |expert| layer.residents.slot(expert).map_or(0, |slot| layer.slot_address(slot));
            self.mailbox.offers[index % 2].write((0..layer.host.shape.experts).map(offer));
            self.handshake.signal(index, Progress::Offered);
        }
        self.handshake.await_choices(&*self.driver, index, layer.routers, rows)
    }

    fn serve_rows(&mut self, index: usize, rows: usize, mut sharing: Option<&mut Sharing>) -> Result<()> {
        self.await_layer(index, rows)?;
        let (shape, routers) = (self.layers[index].host.shape, self.layers[index].routers);
        let count = rows * (shape.chosen + (routers - 1) * shape.guesses());
        // The card writes these again only after the next layer's first signal, or after it has given the step up.
        let announced = self.mailbox.choices[index % 2].read(count);
        self.handshake.check()?;
        let (choices, guesses) = announced.split_at(rows * shape.chosen);
        let mut wanted = Vec::from_iter(choices.iter().map(|choice| choice.expert as usize));
        wanted.sort_unstable();
        wanted.dedup();
        let residents = &self.layers[index].residents;
        let mut for_link =
            residents.hottest_first(wanted.iter().copied().filter(|&expert| residents.slot(expert).is_none()));
        // A wrong guess would keep the disk from a miss, so only the better half of the guesses is read.
        self.gather(index, &for_link, &by_rank(guesses, rows, shape.chosen / 2))?;
        let residents = &self.layers[index].residents;
        let from_file: Vec<_> = for_link.extract_if(.., |&mut expert| residents.home(expert).is_none()).collect();
        let for_cpu = sharing.as_mut().map_or(Vec::new(), |sharing| sharing.take(index, wanted.len(), &mut for_link));
        let work = assignments(choices, shape.chosen, &for_cpu, residents);
        for_link.extend(from_file);

        self.layers[index].held_up_by = match (for_cpu.len(), for_link.len()) {
            (0, 0) => Stage::ExpertCache,
            (0, _) => Stage::Link,
            _ => Stage::CpuExperts,
        };

        let next = (index + 1) % self.layers.len();
        let (mailbox, Gated { gate, down, .. }) = (self.mailbox, &self.layers[index].host.stacks);
        let (input_width, result_width) = (gate.columns, down.rows);
        let mut hand_over = || {
            // The link's misses need this step's heat to find room. Without them, the card need not wait for it.
            if !for_link.is_empty() {
                self.observe(index, choices, rows);
            }
            self.place(index, choices.len(), &wanted, &for_link, &for_cpu)?;
            self.handshake.signal(index, Progress::Placed);
            if for_link.is_empty() {
                self.observe(index, choices, rows);
            }
            // Prefetches follow the misses over the link: in the stream's order, or by the time that the CPU takes.
            // If the CPU has all the misses, that time is free for one more, unless even one comes late.
            if !self.runs_ahead {
                self.prefetch(next, &by_rank(guesses, rows, shape.chosen))?;
            } else if for_link.is_empty() && !for_cpu.is_empty() {
                let most = self.layers[next].prefetch_budget.experts().min(1);
                self.send_likely(next, &by_rank(guesses, rows, shape.chosen), most)?;
            }
            Ok::<_, crate::Error>(())
        };
        match sharing.as_mut().filter(|_| !for_cpu.is_empty()) {
            // Without work for the CPU the card does not wait, and may soon be writing the next inputs.
            None => hand_over()?,
            Some(sharing) => {
                // A copy, since a card that gives the step up goes on to write the next layer's.
                let inputs = mailbox.inputs.read(rows * input_width);
                // SAFETY: the card reads the results only after the signal, or in a step that has failed.
                let results = unsafe { mailbox.results.fill(rows * result_width) };
                sharing.multiply(index, &inputs, &work, results, hand_over)?;
            }
        }
        self.handshake.signal(index, Progress::Multiplied);
        if self.runs_ahead {
            self.prefetch(next, &by_rank(guesses, rows, shape.chosen))?;
        }
        if let Some(sharing) = sharing {
            let residents = &self.layers[next].residents;
            let likely = by_rank(guesses, rows, shape.guesses()).into_iter();
            sharing.expect(
                next,
                likely
                    .filter(|&expert| residents.slot(expert).is_none())
                    .filter_map(|expert| Some((expert, residents.home(expert)?))),
            );
        }
        Ok(())
    }

    fn observe(&mut self, index: usize, choices: &[Choice], rows: usize) {
        let layer = &mut self.layers[index];
        let mut counts = vec![0; layer.host.shape.experts];
        choices.iter().for_each(|choice| counts[choice.expert as usize] += 1);
        layer.residents.observe(&counts, rows);
    }

    /// Fills the mailbox's `count` placements with the experts that the step wants.
    fn place(
        &mut self,
        index: usize,
        count: usize,
        wanted: &[usize],
        for_link: &[usize],
        for_cpu: &[usize],
    ) -> Result<()> {
        let hits: Vec<_> = self.layers[index].residents_among(wanted.iter().copied()).collect();
        let moves = self.find_room(index, for_link);
        if !self.runs_ahead {
            self.fetch(index, Stream::Compute, &moves)?;
        }

        let host = &self.layers[index].host;
        let source = |expert: usize| self.source(index, expert).filter(|_| self.runs_ahead).unwrap_or(0);
        let at = |expert: usize, to| Placement { to, expert: expert as i32, ..Placement::default() };
        let moved = moves.iter().map(|&(expert, to)| Placement { from: source(expert), ..at(expert, to) });
        let left = for_cpu.iter().map(|&expert| Placement { on_cpu: true, ..at(expert, self.zeros) });
        let all = moved.chain(hits.iter().map(|&(expert, to)| at(expert, to))).chain(left);
        self.mailbox.placements.write(all.chain(std::iter::repeat(Placement::default())).take(count));

        self.traffic.hits += hits.len() as u64;
        self.traffic.link_misses += moves.len() as u64;
        self.traffic.cpu_misses += for_cpu.len() as u64;
        self.traffic.decode_bytes += (moves.len() * host.shape.bytes) as u64;
        Ok(())
    }

    fn prefetch(&mut self, index: usize, likely: &[usize]) -> Result<()> {
        let count = self.send_likely(index, likely, self.layers[index].prefetch_budget.experts())?;
        self.layers[index].prefetch_budget.spend(count);
        Ok(())
    }

    /// Says how many it sent. No kernel reads the layer's slots before [`ExpertCache::await_layer`].
    fn send_likely(&mut self, index: usize, likely: &[usize], most: usize) -> Result<usize> {
        if self.layers.len() == 1 {
            // Its own kernels are still to come.
            return Ok(0);
        }
        let layer = &mut self.layers[index];
        let fetched = layer.residents.prefetch(likely, most);
        let moves = layer.with_addresses(fetched);
        if !self.runs_ahead && !moves.is_empty() {
            self.driver.order(Stream::Compute, Stream::Copy)?;
        }
        self.traffic.decode_bytes += self.fetch(index, Stream::Copy, &moves)?;
        Ok(moves.len())
    }
}

/// Of `[rows, chosen]` choices, those of each of these experts in turn, which are named by their homes.
fn assignments(choices: &[Choice], chosen: usize, experts: &[usize], residents: &Residents) -> Vec<Assignment> {
    let of_expert = |&expert: &usize| {
        let own = choices.iter().enumerate().filter(move |(_, choice)| choice.expert as usize == expert);
        let expert = residents.home(expert).expect("the CPU takes only experts with a home");
        own.map(move |(at, choice)| Assignment { expert, token: (at / chosen) as u32, weight: choice.weight })
    };
    experts.iter().flat_map(of_expert).collect()
}

/// The experts of each row's best `ranks` guesses, if there are any. Every row's best comes before any row's second.
fn by_rank(guesses: &[Choice], rows: usize, ranks: usize) -> Vec<usize> {
    let each = guesses.len() / rows;
    let of_rank = |rank: usize| (0..rows).map(move |row| guesses[row * each + rank].expert as usize);
    (0..ranks.min(each)).flat_map(of_rank).collect()
}
