//! The expert cache: all routed experts in RAM, the hottest in slots of VRAM. `docs/memory.md` explains it.
//!
//! Kernels find an expert through a table of addresses. A step stops after each router, and goes on once every expert
//! that was chosen has its address and is on its way there. So no result depends on what the slots hold.

mod host;
mod layout;
mod policy;
mod sharing;
#[cfg(test)]
pub mod tests;

use std::ops::Range;
use std::sync::Arc;

pub use layout::{Layout, cached_ops};
pub use policy::Residents;

use super::driver::{Address, Driver, Lane};
use super::lower::{CacheRegions, Mailbox};
use crate::backend::{MAX_DECODE_ROWS, Offload, Traffic};
use crate::cpu::Assignment;
use crate::network::{Experts, Network, Norm};
use crate::{Error, Result};
use host::Home;
use sharing::Sharing;

/// A layer that is not pinned promotes an expert only once in this many decode steps, since the host waits for it.
const UNPINNED_PROMOTION_STEPS: usize = 8;

struct Layer {
    home: Home,
    /// Of the operation's input.
    norm: Option<Norm>,
    residents: Residents,
    first_slot: Address,
    row_bytes: usize,
    /// `[3, experts]`, as the card has it unless `changed`. Only the entries of a step's experts are kept right.
    table: Vec<Address>,
    table_address: Address,
    changed: bool,
}

impl Layer {
    fn slot_address(&self, slot: usize) -> Address {
        self.first_slot + (slot * self.row_bytes) as Address
    }

    fn fill(&mut self) -> Vec<(usize, Address)> {
        self.residents.fill().into_iter().map(|(expert, slot)| (expert, self.slot_address(slot))).collect()
    }

    fn point_matrices(&mut self, expert: usize, addresses: [Address; 3]) {
        for (entry, address) in self.table[expert..].iter_mut().step_by(self.home.shape.experts).zip(addresses) {
            self.changed |= std::mem::replace(entry, address) != address;
        }
    }

    fn point(&mut self, expert: usize, address: Address) {
        self.point_matrices(expert, self.home.shape.offsets.map(|offset| address + offset as Address));
    }

    /// Points the step's resident experts at their slots, and sends the table. The compute lane is idle.
    fn send_table(&mut self, driver: &dyn Driver) -> Result<()> {
        for expert in self.residents.wanted().collect::<Vec<_>>() {
            if let Some(slot) = self.residents.slot(expert) {
                self.point(expert, self.slot_address(slot));
            }
        }
        if !std::mem::take(&mut self.changed) {
            return Ok(());
        }
        // SAFETY: the region was placed with three addresses for each expert.
        unsafe { driver.copy_in(self.table_address, bytemuck::cast_slice(&self.table)) }
    }
}

pub struct Cache {
    driver: Arc<dyn Driver>,
    layout: Layout,
    layers: Vec<Layer>,
    pool: Address,
    /// A matrix of zeros, which stands in for the experts that the CPU takes.
    zeros: Address,
    mailbox: Mailbox,
    sharing: Option<Sharing>,
    /// In the pool, for the step at hand.
    landing: Range<usize>,
    /// The experts that are in the landing zone or on their way there, by rising number and address.
    landed: Vec<(usize, Address)>,
    decode_steps: usize,
    pub traffic: Traffic,
}

impl Cache {
    /// Fills the slots too, so that the first prompt has less to fetch.
    pub fn load(driver: Arc<dyn Driver>, network: &Network, offload: &Offload, regions: CacheRegions) -> Result<Cache> {
        let CacheRegions { pool, zeros, tables, mailbox } = regions;
        let layout = Layout::new(network, offload);
        let ops = || cached_ops(network).map(|(_, op)| op);
        let mut homes: Vec<_> = ops().zip(&layout.layers).map(|(op, &shape)| Home::new(shape, &op.routed)).collect();
        if offload.pins {
            host::pin_all(&mut homes, &driver);
        }
        // SAFETY: the least pool, which the caller has checked for, holds any one expert, and is still unused.
        let share = || unsafe { Sharing::new(offload, &homes, &*driver, pool) };
        let sharing = mailbox.serves_cpu().then(share).transpose()?;
        let layer = |(index, (home, op)): (usize, (Home, &Experts))| Layer {
            norm: op.input.norm.clone(),
            residents: Residents::new(home.shape.experts),
            first_slot: pool + layout.column(index) as Address,
            row_bytes: layout.row_bytes(),
            table: vec![zeros; 3 * home.shape.experts],
            table_address: tables[index],
            changed: true,
            home,
        };
        let layers = homes.into_iter().zip(ops()).enumerate().map(layer).collect();
        let (landing, landed, traffic) = Default::default();
        let mut cache =
            Cache { driver, layout, layers, pool, zeros, mailbox, sharing, landing, landed, decode_steps: 0, traffic };
        cache.make_room(MAX_DECODE_ROWS, 0)?;
        for index in 0..cache.layers.len() {
            let moves = cache.layers[index].fill();
            cache.fetch(index, Lane::Compute, &moves)?;
        }
        cache.driver.synchronize()?;
        Ok(cache)
    }

    pub fn layers(&self) -> usize {
        self.layers.len()
    }

    /// Lends or takes back slots, for steps of `tokens`. Gives the address of their scratch.
    pub fn make_room(&mut self, tokens: usize, scratch_bytes: usize) -> Result<Address> {
        let Some(slots) = self.layout.slots(tokens, scratch_bytes) else {
            let (what, needed) =
                (format!("a step of {tokens} tokens"), self.layout.landing(tokens, 0).end + scratch_bytes);
            return Err(Error::OutOfMemory { what, memory: "the expert cache", needed, free: self.layout.pool_bytes });
        };
        self.landing = self.layout.landing(tokens, slots);
        for layer in &mut self.layers {
            for (from, to) in layer.residents.resize(slots) {
                // SAFETY: these are two slots of this layer, and whatever reuses the old one is queued after this.
                unsafe { self.driver.copy(layer.slot_address(to), layer.slot_address(from), layer.home.shape.bytes)? };
            }
        }
        Ok(self.pool + (self.layout.pool_bytes - scratch_bytes) as Address)
    }

    /// Returns the bytes that it moves.
    fn fetch(&self, layer: usize, lane: Lane, moves: &[(usize, Address)]) -> Result<u64> {
        let home = &self.layers[layer].home;
        // SAFETY: each address is of a slot that the policy has just given to its expert, or inside the landing zone,
        // which the layout sizes for any step.
        unsafe { home.send(&*self.driver, lane, moves)? };
        Ok((moves.len() * home.shape.bytes) as u64)
    }

    /// Fetches a step's misses ahead of its kernels: to slots if they are hot enough, or else to the landing zone.
    fn fetch_misses(&mut self, index: usize, misses: &[usize]) -> Result<u64> {
        let (layer, mut moves, mut passing) = (&mut self.layers[index], Vec::new(), Vec::new());
        for &expert in misses {
            match layer.residents.admit(expert) {
                Some(slot) => moves.push((expert, layer.slot_address(slot))),
                None => passing.push(expert),
            }
        }
        passing.sort_unstable();
        let span = layout::ring_span(&self.landing, 0, passing.len() * layer.home.shape.bytes);
        self.landed = places(passing, self.pool, span, layer.home.shape.bytes);
        self.landed.iter().for_each(|&(expert, address)| layer.point(expert, address));
        layer.send_table(&*self.driver)?;
        moves.extend(&self.landed);
        self.fetch(index, Lane::Compute, &moves)
    }

    /// Waits for a layer's router, and sees to the experts that the `rows` of a decode step chose.
    pub fn serve_rows(&mut self, index: usize, rows: usize) -> Result<()> {
        self.driver.synchronize()?;
        let (mailbox, layer) = (self.mailbox, &mut self.layers[index]);
        let (shape, stacks) = (layer.home.shape, &layer.home.stacks);
        let (columns, outputs) = (stacks.gate.columns, stacks.down.rows);
        // SAFETY: the mailbox is sized for any layer and step, and no kernel runs until this function has returned.
        let choices = unsafe { mailbox.choices.on_host(rows * shape.chosen) };
        let mut counts = vec![0; shape.experts];
        choices.iter().for_each(|choice| counts[choice.expert as usize] += 1);
        layer.residents.observe(&counts, rows);

        // The link takes the hottest misses, since those may stay.
        let misses = layer.residents.misses();
        let taken = self.sharing.as_ref().map_or(0, |sharing| sharing.taken(index, misses.len()));
        let (for_link, for_cpu) = misses.split_at(misses.len() - taken);
        for_cpu.iter().for_each(|&expert| layer.point_matrices(expert, [self.zeros; 3]));
        self.traffic.hits += (layer.residents.wanted().count() - misses.len()) as u64;
        self.traffic.link_misses += for_link.len() as u64;
        self.traffic.cpu_misses += for_cpu.len() as u64;
        self.traffic.decode_bytes += self.fetch_misses(index, for_link)?;
        self.promote(index)?;

        let Some(sharing) = &mut self.sharing else { return Ok(()) };
        let assignments_of = |&expert: &usize| {
            let own = choices.iter().enumerate().filter(move |(_, choice)| choice.expert as usize == expert);
            own.map(move |(at, choice)| Assignment { expert, token: (at / shape.chosen) as u32, weight: choice.weight })
        };
        let (layer, work) = (&self.layers[index], for_cpu.iter().flat_map(assignments_of).collect::<Vec<_>>());
        // SAFETY: as above.
        let (inputs, results) =
            unsafe { (mailbox.inputs.on_host(rows * columns), mailbox.results.on_host(rows * outputs)) };
        sharing.workers.run(&layer.home.stacks, layer.norm.as_ref(), inputs, &work, results);
        Ok(())
    }

    /// The link is idle while the dense weights are multiplied, which is about long enough for one expert.
    fn promote(&mut self, index: usize) -> Result<()> {
        if !self.layers[index].home.is_pinned() && !(self.decode_steps + index).is_multiple_of(UNPINNED_PROMOTION_STEPS)
        {
            return Ok(());
        }
        let Some((expert, slot)) = self.layers[index].residents.promote() else { return Ok(()) };
        self.driver.order(Lane::Compute, Lane::Copy)?;
        self.traffic.decode_bytes +=
            self.fetch(index, Lane::Copy, &[(expert, self.layers[index].slot_address(slot))])?;
        Ok(())
    }

    /// Whatever follows a decode step finds the experts that it promoted.
    pub fn end_decode(&mut self) -> Result<()> {
        self.decode_steps += 1;
        self.driver.order(Lane::Copy, Lane::Compute)
    }

    pub fn begin_chunk(&mut self, tokens: usize) -> Result<()> {
        if !self.layout.streams(tokens) {
            return Ok(());
        }
        self.driver.order(Lane::Compute, Lane::Copy)?;
        self.stream(0, 0..0)
    }

    /// Waits for a layer's router, and sees to the experts that a chunk of `tokens` chose.
    pub fn serve_chunk(&mut self, index: usize, tokens: usize) -> Result<()> {
        self.driver.synchronize()?;
        let layer = &mut self.layers[index];
        // SAFETY: the mailbox is sized for any layer, and no kernel runs.
        layer.residents.observe(unsafe { self.mailbox.counts.on_host(layer.home.shape.experts) }, tokens);
        if self.layout.streams(tokens) {
            self.landed.iter().for_each(|&(expert, address)| layer.point(expert, address));
            layer.send_table(&*self.driver)?;
            return self.driver.order(Lane::Copy, Lane::Compute);
        }
        let misses = layer.residents.misses();
        self.traffic.prompt_bytes += self.fetch_misses(index, &misses)?;
        Ok(())
    }

    /// Once a layer's products are queued: keeps the hottest of the experts that passed, and streams the next layer.
    pub fn leave_layer(&mut self, index: usize, tokens: usize) -> Result<()> {
        let (layer, landed) = (&mut self.layers[index], std::mem::take(&mut self.landed));
        let bytes = layer.home.shape.bytes;
        layer.residents.release();
        for expert in layer.residents.hottest_first(landed.iter().map(|&(expert, _)| expert)) {
            let Some(slot) = layer.residents.admit(expert) else { break };
            let (_, from) = landed[landed.partition_point(|&(other, _)| other < expert)];
            // SAFETY: from the landing zone to a slot, behind the products that read either.
            unsafe { self.driver.copy(layer.slot_address(slot), from, bytes)? };
        }
        if !self.layout.streams(tokens) || index + 1 == self.layers.len() {
            return Ok(());
        }
        let start = landed.first().map_or(0, |&(_, address)| address);
        self.stream(index + 1, start..start + (landed.len() * bytes) as Address)
    }

    /// Queues all that a layer lacks on the copy lane. Of the pool, queued kernels read only slots and `in_use`.
    fn stream(&mut self, index: usize, in_use: Range<Address>) -> Result<()> {
        let layer = &mut self.layers[index];
        let (mut early, bytes) = (layer.fill(), layer.home.shape.bytes);
        let absent: Vec<_> = layer.residents.absent().collect();
        let span = layout::ring_span(&self.landing, index, absent.len() * bytes);
        self.landed = places(absent, self.pool, span, bytes);
        let must_wait =
            |&(_, address): &(usize, Address)| address < in_use.end && in_use.start < address + bytes as Address;
        let (late, free): (Vec<_>, Vec<_>) = self.landed.iter().copied().partition(must_wait);
        early.extend(free);
        self.traffic.prompt_bytes += self.fetch(index, Lane::Copy, &early)?;
        self.driver.order(Lane::Compute, Lane::Copy)?;
        self.traffic.prompt_bytes += self.fetch(index, Lane::Copy, &late)?;
        Ok(())
    }
}

/// Experts of `bytes` each, one after another in a span of the pool.
fn places(experts: Vec<usize>, pool: Address, span: Range<usize>, bytes: usize) -> Vec<(usize, Address)> {
    experts.into_iter().zip(span.step_by(bytes).map(|offset| pool + offset as Address)).collect()
}
