//! A prompt chunk behind the cache.
//!
//! After a layer's router, the CPU takes the absent experts with the fewest tokens, and the others that have any cross the
//! link. The link is busy before that too, with the experts that the layer's router has guessed from the layer before, those
//! with the most tokens first. In a long chunk, all others follow. Those that are only in their file are read in the same
//! order.

use std::cmp::Reverse;
use std::time::Instant;

use super::chunk_sharing::ChunkSharing;
use super::{ExpertCache, Moves};
use crate::Result;
use crate::cpu::Load;
use crate::gpu::driver::Stream;
use crate::gpu::ops::moe::Placement;

/// The absent experts of a chunk's layer.
#[derive(Default)]
pub struct Arrivals {
    /// Not sent yet, while the router is still to run: the likeliest first.
    waiting: Vec<usize>,
    /// Of a chunk that does not stream: sent once the CPU has its inputs.
    due: Moves,
    /// By their homes.
    on_cpu: Vec<Load>,
    /// The same by their numbers.
    cpu_experts: Vec<usize>,
    /// The tokens that are guessed for each expert of the next layer. Empty without a guess.
    guessed: Vec<u32>,
    /// When the chunk began.
    began: Option<Instant>,
}

impl ExpertCache {
    pub fn begin_chunk(&mut self, tokens: usize) -> Result<()> {
        self.handshake.check()?;
        self.arrivals = Arrivals { began: Some(Instant::now()), ..Arrivals::default() };
        self.landed.clear();
        self.retire(|_| true);
        self.chunk_sharing.iter_mut().for_each(ChunkSharing::begin_chunk);
        if !self.layout.streams(tokens) {
            return Ok(());
        }
        self.driver.order(Stream::Compute, Stream::Copy)?;
        self.begin_streaming(0, tokens);
        self.ring.release();
        self.send_batch(0, 0)
    }

    /// Of the layer at hand, from [`ExpertCache::divide_layer`] on.
    pub fn cpu_rows(&self) -> usize {
        self.arrivals.on_cpu.iter().map(|load| load.rows).sum()
    }

    /// Waits for a layer's router, and divides the absent experts that a chunk of `tokens` chose.
    pub fn divide_layer(&mut self, index: usize, tokens: usize) -> Result<()> {
        self.stream_while_busy(index)?;
        self.driver.synchronize()?;
        self.ring.release();
        self.retire(|passenger| passenger.layer != index);
        let (layer, arrivals) = (&mut self.layers[index], &mut self.arrivals);
        let mut unsent = self.mailbox.counts.read(layer.host.shape.experts);
        arrivals.guessed = self.mailbox.guessed_counts.read(if layer.routers > 1 { unsent.len() } else { 0 });
        layer.residents.observe(&unsent, tokens);
        self.landed.iter().for_each(|&(expert, _)| unsent[expert] = 0);
        let misses = layer.residents.misses().into_iter().rev();
        let mut loads: Vec<_> =
            misses.map(|expert| Load { expert, rows: unsent[expert] as usize }).filter(|load| load.rows > 0).collect();
        loads.sort_by_key(|load| load.rows);
        let housed = |load: &Load| Some(Load { expert: layer.residents.home(load.expert)?, ..*load });
        let mut offered: Vec<_> = loads.iter().filter_map(housed).collect();
        let sharing = self.chunk_sharing.as_ref().filter(|_| !self.all_on_card);
        let taken = sharing.map_or(0, |sharing| sharing.count(index, &offered));
        offered.truncate(taken);
        let on_cpu = loads.extract_if(.., |load| housed(load).is_some()).take(taken);
        (arrivals.cpu_experts, arrivals.on_cpu) = (on_cpu.map(|load| load.expert).collect(), offered);
        let for_link: Vec<_> = loads.iter().rev().map(|load| load.expert).collect();
        let never_sent = std::mem::take(&mut arrivals.waiting);
        self.transit.release(|passenger| never_sent.contains(&passenger.expert) && unsent[passenger.expert] == 0);
        self.traffic.prompt_cpu_experts += taken as u64;

        let streams = self.layout.streams(tokens);
        if streams {
            let moves = self.find_streaming_room(index, &for_link);
            self.traffic.prompt_bytes += self.fetch(index, Stream::Copy, &moves)?;
        } else {
            self.arrivals.due = self.find_room(index, &for_link);
        }
        self.place_experts(index);
        let places = |(expert, load): (&usize, &Load)| (expert * tokens..).take(load.rows);
        let on_cpu = self.arrivals.cpu_experts.iter().zip(&self.arrivals.on_cpu);
        self.mailbox.chunk.places.write(on_cpu.flat_map(places).map(|place| place as u32));
        Ok(())
    }

    /// Waits for the CPU's inputs. What is queued next finds the card's experts.
    pub fn supply_layer(&mut self, index: usize, tokens: usize) -> Result<()> {
        if !self.arrivals.on_cpu.is_empty() {
            self.driver.synchronize()?;
        }
        if self.layout.streams(tokens) {
            return self.driver.order(Stream::Copy, Stream::Compute);
        }
        let due = std::mem::take(&mut self.arrivals.due);
        self.traffic.prompt_bytes += self.fetch(index, Stream::Compute, &due)?;
        Ok(())
    }

    /// Once a layer's matmuls are queued: has the CPU multiply its own experts, and starts to stream the next layer.
    pub fn leave_layer(&mut self, index: usize, tokens: usize) -> Result<()> {
        let (next, streams) = (index + 1, self.layout.streams(tokens) && index + 1 < self.layers.len());
        let has_share = !self.all_on_card && !self.arrivals.on_cpu.is_empty();
        if streams {
            self.begin_streaming(next, tokens);
            let is_guessed = has_share && !self.arrivals.guessed.is_empty();
            let sharing = self.chunk_sharing.as_ref().filter(|_| is_guessed);
            self.send_batch(next, sharing.map_or(0, |sharing| sharing.spare_transfers(next)))?;
        }
        if let Some(sharing) = self.chunk_sharing.as_mut().filter(|_| !self.all_on_card) {
            // SAFETY: the inputs have arrived, and the kernel that reads the results is not queued yet.
            let took = unsafe { sharing.multiply(index, &self.arrivals.on_cpu) };
            if has_share {
                sharing.note_finish(took, self.driver.is_idle(Stream::Compute)?);
            }
        }
        if streams {
            self.stream_while_busy(next)?;
            // Either the matmuls have ended, or nothing is left to send before they have.
            self.ring.release();
            self.send_batch(next, 0)?;
        }
        if next == self.layers.len() {
            self.prompt_time += self.arrivals.began.map(|began| began.elapsed()).unwrap_or_default();
        }
        Ok(())
    }

    /// Tells the card where the wanted experts lie, with zeros for the others, and which of those in the landing zone
    /// are hot enough to get a slot after the matmuls.
    fn place_experts(&mut self, index: usize) {
        let (layer, landed) = (&mut self.layers[index], std::mem::take(&mut self.landed));
        let mut places = vec![Placement { from: self.zeros, ..Placement::default() }; layer.host.shape.experts];
        let lying = layer.residents_among(layer.residents.wanted()).chain(landed.iter().copied());
        lying.for_each(|(expert, at)| places[expert].from = at);
        layer.residents.release();
        for expert in layer.residents.hottest_first(landed.iter().map(|&(expert, _)| expert)) {
            let Some(slot) = layer.residents.admit(expert) else { break };
            places[expert].to = layer.slot_address(slot);
        }
        self.mailbox.expert_places.write(places);
    }

    fn begin_streaming(&mut self, index: usize, tokens: usize) {
        let (residents, guessed) = (&self.layers[index].residents, &self.arrivals.guessed);
        let tokens_of = |expert: &usize| guessed.get(*expert).copied().unwrap_or(0);
        let streams_all = self.layout.streams_all(tokens);
        let mut waiting =
            residents.hottest_first(residents.absent().filter(|expert| streams_all || tokens_of(expert) > 0));
        waiting.sort_by_key(|expert| Reverse(tokens_of(expert)));
        // The landing zone of a short chunk has room for so many.
        waiting.truncate(if streams_all { usize::MAX } else { tokens * self.layers[index].host.shape.chosen });
        self.request(index, &waiting);
        self.arrivals.waiting = waiting;
        self.ring.turn();
    }

    /// Keeps the link busy with the layer's waiting experts, until the card has done what is queued or all are sent.
    fn stream_while_busy(&mut self, index: usize) -> Result<()> {
        while !self.arrivals.waiting.is_empty() && !self.driver.is_idle(Stream::Compute)? {
            if self.driver.is_idle(Stream::Copy)? {
                self.send_batch(index, 0)?;
            }
        }
        Ok(())
    }

    /// Gives the link a batch and `more` experts, of those that are in RAM, for the time that the host is busy.
    fn send_batch(&mut self, index: usize, more: usize) -> Result<()> {
        let (layer, mut waiting) = (&self.layers[index], std::mem::take(&mut self.arrivals.waiting));
        let bytes = layer.host.shape.bytes;
        let room = layer.residents.free_slots().count() + self.ring.room() / bytes;
        let count = (self.batch_bytes.div_ceil(bytes) + more).min(room);
        let batch: Vec<_> =
            waiting.extract_if(.., |&mut expert| self.source(index, expert).is_some()).take(count).collect();
        self.arrivals.waiting = waiting;
        let moves = self.find_streaming_room(index, &batch);
        self.traffic.prompt_bytes += self.fetch(index, Stream::Copy, &moves)?;
        Ok(())
    }

    /// Free slots for the first of these experts, and the ring for the rest. It has no room for more than that.
    fn find_streaming_room(&mut self, index: usize, experts: &[usize]) -> Moves {
        let layer = &mut self.layers[index];
        let seated = layer.residents.fill_with(experts);
        let landed = self.ring.take(experts[seated.len()..].to_vec(), layer.host.shape.bytes);
        self.landed.extend(&landed);
        [layer.with_addresses(seated), landed].concat()
    }
}
