//! A prompt chunk behind the cache.
//!
//! After a layer's router, the CPU takes the absent experts with the fewest tokens, and the others that have any cross the
//! link. A long chunk keeps the link busy before that too, with the experts that are likeliest to be worth it.

use std::collections::HashMap;

use super::{ExpertCache, Moves};
use crate::Result;
use crate::cpu::Load;
use crate::gpu::driver::Stream;

/// The absent experts of a chunk's layer.
#[derive(Default)]
pub struct Arrivals {
    /// Not sent yet, while the router is still to run: the hottest first.
    waiting: Vec<usize>,
    /// Sent after the router.
    due: Moves,
    on_cpu: Vec<Load>,
}

impl ExpertCache {
    pub fn begin_chunk(&mut self, tokens: usize) -> Result<()> {
        self.handshake.check()?;
        (self.arrivals, self.landed) = Default::default();
        if !self.layout.streams(tokens) {
            return Ok(());
        }
        self.driver.order(Stream::Compute, Stream::Copy)?;
        self.begin_streaming(0);
        self.ring.release();
        self.send_behind(0)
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
        let (layer, arrivals) = (&mut self.layers[index], &mut self.arrivals);
        let mut unsent = self.mailbox.counts.read(layer.host.shape.experts);
        layer.residents.observe(&unsent, tokens);
        self.landed.iter().for_each(|&(expert, _)| unsent[expert] = 0);
        let misses = layer.residents.misses().into_iter().rev();
        let mut loads: Vec<_> =
            misses.map(|expert| Load { expert, rows: unsent[expert] as usize }).filter(|load| load.rows > 0).collect();
        loads.sort_by_key(|load| load.rows);
        // Decode hardly changes the slots of a layer that is not pinned, so the chunk must seed them.
        let kept = if layer.host.is_pinned() { 0 } else { layer.residents.promotable_misses() };
        let offered = &loads[..loads.len().saturating_sub(kept)];
        let sharing = self.chunk_sharing.as_ref().filter(|_| !self.all_on_card);
        let taken = sharing.map_or(0, |sharing| sharing.count(index, offered));
        let for_link: Vec<_> = loads.drain(taken..).rev().map(|load| load.expert).collect();
        (arrivals.on_cpu, arrivals.waiting) = (loads, Vec::new());
        self.traffic.prompt_cpu_experts += taken as u64;

        let streams = self.layout.streams(tokens);
        self.arrivals.due =
            if streams { self.find_streaming_room(index, &for_link) } else { self.find_room(index, &for_link) };
        // First, since a driver may hold the host up until the link has moved all that came before.
        self.send_table(index)?;
        if streams {
            self.traffic.prompt_bytes += self.fetch(index, Stream::Copy, &self.arrivals.due)?;
        }
        let places = |load: &Load| (load.expert * tokens..).take(load.rows);
        self.mailbox.chunk.places.write(self.arrivals.on_cpu.iter().flat_map(places).map(|place| place as u32));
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
        self.traffic.prompt_bytes += self.fetch(index, Stream::Compute, &self.arrivals.due)?;
        Ok(())
    }

    /// Once a layer's matmuls are queued: keeps the hottest of the experts that passed, has the CPU multiply its own,
    /// and starts to stream the next layer.
    pub fn leave_layer(&mut self, index: usize, tokens: usize) -> Result<()> {
        self.keep_hottest(index)?;
        let (next, streams) = (index + 1, self.layout.streams(tokens) && index + 1 < self.layers.len());
        if streams {
            self.begin_streaming(next);
            self.send_behind(next)?;
        }
        if let Some(sharing) = self.chunk_sharing.as_mut().filter(|_| !self.all_on_card) {
            // SAFETY: the inputs have arrived, and the kernel that reads the results is not queued yet.
            unsafe { sharing.multiply(index, &self.arrivals.on_cpu) };
        }
        if streams {
            self.stream_while_busy(next)?;
            // Either the matmuls have ended, or nothing is left to send before they have.
            self.ring.release();
            self.send_behind(next)?;
        }
        Ok(())
    }

    fn keep_hottest(&mut self, index: usize) -> Result<()> {
        let (layer, landed) = (&mut self.layers[index], std::mem::take(&mut self.landed));
        layer.residents.release();
        let addresses: HashMap<_, _> = landed.iter().copied().collect();
        for expert in layer.residents.hottest_first(landed.iter().map(|&(expert, _)| expert)) {
            let Some(slot) = layer.residents.admit(expert) else { break };
            // SAFETY: from the landing zone to a slot, behind the matmuls that read either.
            unsafe { self.driver.copy(layer.slot_address(slot), addresses[&expert], layer.host.shape.bytes)? };
        }
        Ok(())
    }

    fn begin_streaming(&mut self, index: usize) {
        let residents = &self.layers[index].residents;
        self.arrivals.waiting = residents.hottest_first(residents.absent());
        self.ring.turn();
    }

    /// Keeps the link busy with the layer's waiting experts, until the card has done what is queued or all are sent.
    fn stream_while_busy(&mut self, index: usize) -> Result<()> {
        while !self.arrivals.waiting.is_empty() && !self.driver.is_idle(Stream::Compute)? {
            if self.driver.is_idle(Stream::Copy)? {
                self.send_batch(index)?;
            }
        }
        Ok(())
    }

    /// Gives the link a batch for the time that the host is busy with other things, unless that would hold it up.
    fn send_behind(&mut self, index: usize) -> Result<()> {
        if self.layers[index].host.is_pinned() { self.send_batch(index) } else { Ok(()) }
    }

    fn send_batch(&mut self, index: usize) -> Result<()> {
        let (layer, waiting) = (&self.layers[index], &mut self.arrivals.waiting);
        let bytes = layer.host.shape.bytes;
        let room = layer.residents.free_slots().count() + self.ring.room() / bytes;
        let count = self.batch_bytes.div_ceil(bytes).min(room).min(waiting.len());
        let batch: Vec<_> = waiting.drain(..count).collect();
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
