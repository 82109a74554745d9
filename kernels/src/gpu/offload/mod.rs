//! The expert cache: the hottest routed experts in slots of VRAM, the others in RAM or in their file. `docs/memory.md` explains it.
//!
//! Kernels find an expert through a table of addresses. A step goes on after each router only once every expert
//! that was chosen has its address and is on its way there. So no result depends on what the slots hold.

mod balance;
mod calibration;
mod chunk;
mod chunk_sharing;
mod decode;
mod handshake;
mod host_experts;
mod layout;
mod mailbox;
mod policy;
mod prefetch_budget;
mod readers;
mod refill;
mod ring;
mod shared_workers;
mod sharing;
mod supply;
#[cfg(test)]
pub mod tests;
mod transit;

use std::sync::Arc;
use std::time::Duration;

pub use balance::Balance;
pub use layout::Layout;
pub use mailbox::{Regions, allocate_mailbox};
pub use policy::Residents;

use super::driver::{Address, Driver, Stream};
use super::ops::moe::Mailbox;
use super::plan::{cached_ops, guessing_router};
use crate::backend::{MAX_DECODE_ROWS, Offload, Stage, Traffic};
use crate::cpu::ExpertLayer;
use crate::network::{Experts, Network};
use crate::{Error, Result};
use calibration::Calibration;
use chunk::Arrivals;
use chunk_sharing::ChunkSharing;
use handshake::Handshake;
use host_experts::HostExperts;
use layout::HostLayout;
pub use prefetch_budget::PrefetchBudget;
use ring::Ring;
use sharing::Sharing;
use transit::Transit;

/// Experts, and where each goes.
type Moves = Vec<(usize, Address)>;

struct Layer {
    host: HostExperts,
    residents: Residents,
    /// That decode runs on its input: its own, and the next layer's if that guesses.
    routers: usize,
    prefetch_budget: PrefetchBudget,
    first_slot: Address,
    row_bytes: usize,
    /// `[3, experts]` addresses on the card. Only the entries of a step's experts are kept right.
    table: Address,
    /// What held up the card longest when the last decode step reached this layer.
    held_up_by: Stage,
}

impl Layer {
    fn slot_address(&self, slot: usize) -> Address {
        self.first_slot + (slot * self.row_bytes) as Address
    }

    fn with_addresses(&self, seated: Vec<(usize, usize)>) -> Moves {
        seated.into_iter().map(|(expert, slot)| (expert, self.slot_address(slot))).collect()
    }

    fn residents_among(&self, experts: impl Iterator<Item = usize>) -> impl Iterator<Item = (usize, Address)> {
        experts.filter_map(|expert| Some((expert, self.slot_address(self.residents.slot(expert)?))))
    }
}

pub struct ExpertCache {
    driver: Arc<dyn Driver>,
    layout: Layout,
    layers: Vec<Layer>,
    /// The most that a layer has.
    anchors: usize,
    transit: Transit,
    /// What the readers had read when loading ended.
    loaded_bytes: u64,
    pool: Address,
    /// An expert of zeros, which stands in for those that the CPU takes.
    zeros: Address,
    mailbox: Mailbox,
    handshake: Handshake,
    runs_ahead: bool,
    sharing: Option<Sharing>,
    chunk_sharing: Option<ChunkSharing>,
    /// The landing zone of the step at hand.
    ring: Ring,
    /// The experts of the layer at hand that are in it, or on their way there.
    landed: Moves,
    arrivals: Arrivals,
    /// Of experts that a chunk sends before their router has run. The link rests for some microseconds after each such
    /// batch, and the last may hold up experts that are surely needed.
    batch_bytes: usize,
    /// The time of the chunks since the last decode step or refill.
    prompt_time: Duration,
    /// The CPU gets no share of the steps to come.
    pub all_on_card: bool,
    /// Without the disk's part.
    traffic: Traffic,
}

impl ExpertCache {
    /// Fills the slots too, so that the first prompt has less to fetch. See [`ExpertCache::batch_bytes`].
    pub fn load(
        driver: Arc<dyn Driver>,
        network: &Network,
        offload: &Offload,
        regions: Regions,
        mailbox: Mailbox,
        batch_bytes: usize,
    ) -> Result<ExpertCache> {
        let Regions { pool, zeros, tables } = regions;
        let layout = Layout::new(network, offload);
        let ops = || cached_ops(network).map(|(_, op)| op);
        let mut hosts: Vec<_> =
            ops().zip(&layout.layers).map(|(op, &shape)| HostExperts::new(shape, &op.routed)).collect();
        let HostLayout { homes, anchors, transit } = layout.host();
        // First, since nothing runs without it, and the system may pin no more after the homes.
        let transit = Transit::new(&driver, transit, layout.most(|layer| layer.bytes))?;
        host_experts::house_all(&mut hosts, homes, &*driver, &transit.readers)?;
        let runs_ahead = offload.run_ahead.is_some();
        let for_cpu = |(host, op): (&HostExperts, &Experts)| ExpertLayer {
            stacks: host.housed_stacks(&driver),
            norm: op.input.norm.clone(),
        };
        let for_cpu: Vec<_> = hosts.iter().zip(ops()).map(for_cpu).collect();
        // SAFETY: the least pool, which the caller has checked for, holds any one expert, and is still unused.
        let calibration = &mut unsafe { Calibration::new(&*driver, pool, &hosts, &for_cpu) };
        let sharing = offload.shares_decode().then(|| Sharing::new(offload, runs_ahead, &for_cpu, calibration));
        let chunk_sharing =
            offload.shares_prompts().then(|| ChunkSharing::new(offload, &for_cpu, mailbox.chunk, calibration));
        let (sharing, chunk_sharing) = (sharing.transpose()?, chunk_sharing.transpose()?);
        let layer = |(index, host): (usize, HostExperts)| Layer {
            residents: Residents::with_homes(host.shape.experts, host.homes, anchors),
            routers: 1 + usize::from(guessing_router(network, offload, index).is_some()),
            prefetch_budget: PrefetchBudget::default(),
            first_slot: pool + layout.column(index) as Address,
            row_bytes: layout.row_bytes(),
            table: tables[index],
            held_up_by: Stage::ExpertCache,
            host,
        };
        let layers = hosts.into_iter().enumerate().map(layer).collect();
        // SAFETY: the mailbox belongs to the driver, which the cache keeps.
        let handshake = unsafe { Handshake::new(mailbox.signals) };
        let (ring, landed, arrivals, prompt_time, traffic) = Default::default();
        let mut cache = ExpertCache {
            driver,
            layout,
            layers,
            anchors,
            transit,
            loaded_bytes: 0,
            pool,
            zeros,
            mailbox,
            handshake,
            runs_ahead,
            sharing,
            chunk_sharing,
            ring,
            landed,
            arrivals,
            prompt_time,
            batch_bytes,
            all_on_card: false,
            traffic,
        };
        cache.make_room(MAX_DECODE_ROWS, 0)?;
        for index in 0..cache.layers.len() {
            let seated = cache.layers[index].residents.fill();
            let moves = cache.layers[index].with_addresses(seated);
            cache.fetch(index, Stream::Compute, &moves)?;
            cache.clear_table(index)?;
        }
        cache.driver.synchronize()?;
        cache.transit.release(|_| true);
        cache.loaded_bytes = cache.transit.readers.bytes_read();
        Ok(cache)
    }

    pub fn traffic(&self) -> Traffic {
        Traffic { disk_bytes: self.transit.readers.bytes_read() - self.loaded_bytes, ..self.traffic }
    }

    /// Lends or takes back slots, for steps of `tokens`. Gives the address of their scratch. Slots come back empty.
    pub fn make_room(&mut self, tokens: usize, scratch_bytes: usize) -> Result<Address> {
        let Some(slots) = self.layout.slots(tokens, scratch_bytes) else {
            let (what, needed) =
                (format!("a step of {tokens} tokens"), self.layout.landing(tokens, 0).end + scratch_bytes);
            return Err(Error::OutOfMemory { what, memory: "the expert cache", needed, free: self.layout.pool_bytes });
        };
        self.end_trades()?;
        let landing = self.layout.landing(tokens, slots);
        self.ring = Ring::new(self.pool + landing.start as Address..self.pool + landing.end as Address);
        for layer in &mut self.layers {
            for (from, to) in layer.residents.resize(slots) {
                // SAFETY: these are two slots of this layer, and whatever reuses the old one is queued after this.
                unsafe { self.driver.copy(layer.slot_address(to), layer.slot_address(from), layer.host.shape.bytes)? };
            }
        }
        Ok(self.pool + (self.layout.pool_bytes - scratch_bytes) as Address)
    }

    /// Addresses for a step's misses: slots if they are hot enough, or else the landing zone.
    fn find_room(&mut self, index: usize, misses: &[usize]) -> Moves {
        let (layer, mut moves, mut passing) = (&mut self.layers[index], Vec::new(), Vec::new());
        for &expert in misses {
            match layer.residents.admit(expert) {
                Some(slot) => moves.push((expert, layer.slot_address(slot))),
                None => passing.push(expert),
            }
        }
        self.ring.turn();
        self.ring.release();
        self.landed = self.ring.take(passing, layer.host.shape.bytes);
        moves.extend(&self.landed);
        moves
    }

    /// Points all of a layer's experts at zeros, so that the table never holds a bad address.
    fn clear_table(&self, index: usize) -> Result<()> {
        let layer = &self.layers[index];
        let matrices = |&offset: &usize| vec![self.zeros + offset as Address; layer.host.shape.experts];
        let table: Vec<_> = layer.host.shape.offsets.iter().flat_map(matrices).collect();
        // SAFETY: the region was placed with three addresses for each expert.
        unsafe { self.driver.copy_in(layer.table, bytemuck::cast_slice(&table)) }
    }
}
