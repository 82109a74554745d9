//! The experts' ways between their file, RAM and the card.

use std::{ptr, slice};

use super::ExpertCache;
use super::transit::Passenger;
use crate::Result;
use crate::gpu::driver::{Address, Stream};

impl ExpertCache {
    /// Where a layer's expert lies in pinned RAM, if it does.
    pub(super) fn source(&self, index: usize, expert: usize) -> Option<Address> {
        let layer = &self.layers[index];
        let home = layer.residents.home(expert).map(|home| layer.host.home_address(home));
        home.or_else(|| self.transit.arrived(index, expert))
    }

    /// Starts to read the first of these experts that have no home, as far as there is room. Says whether all found it.
    pub(super) fn request(&mut self, index: usize, experts: &[usize]) -> bool {
        let layer = &self.layers[index];
        let mut homeless = experts.iter().filter(|&&expert| layer.residents.home(expert).is_none());
        homeless.all(|&expert| self.transit.request(index, &layer.host, expert))
    }

    /// Frees the places in transit of those that are `done` with, and gives homes to those of them that deserve one. No
    /// transfer may still read them, or their layers' homes.
    pub(super) fn retire(&mut self, done: impl Fn(&Passenger) -> bool) {
        for Passenger { layer, expert, address, .. } in self.transit.release(done) {
            let layer = &mut self.layers[layer];
            let Some(home) = layer.residents.house(expert).map(|home| layer.host.home_address(home)) else { continue };
            // SAFETY: both places hold an expert of this layer, and nothing else uses either.
            unsafe { ptr::copy_nonoverlapping(address as *const u8, home as *mut u8, layer.host.shape.bytes) };
        }
    }

    /// Brings all of a decode layer's misses to RAM, and starts on the next layer's `likely` experts. No transfer may be
    /// under way.
    pub(super) fn gather(&mut self, index: usize, misses: &[usize], likely: &[usize]) -> Result<()> {
        if self.transit.is_empty() && self.layers[index].host.homes == self.layers[index].host.shape.experts {
            return Ok(());
        }
        self.retire(|passenger| passenger.layer != index || !misses.contains(&passenger.expert));
        if !self.request(index, misses) {
            self.transit.await_cancelled();
            assert!(self.request(index, misses), "the transit holds all that a decode layer can miss");
        }
        let next = (index + 1) % self.layers.len();
        let absent = likely.iter().copied().filter(|&expert| self.layers[next].residents.slot(expert).is_none());
        self.request(next, &absent.collect::<Vec<_>>());
        let mut homeless = misses.iter().filter(|&&expert| self.layers[index].residents.home(expert).is_none());
        homeless.try_for_each(|&expert| self.transit.wait(index, expert).map(drop))
    }

    /// Queues a copy of each expert to its address, and returns the bytes that it moves. It waits for those that must
    /// first be read, and if the transit cannot hold them all, for the card too.
    pub(super) fn fetch(&mut self, index: usize, stream: Stream, moves: &[(usize, Address)]) -> Result<u64> {
        let (mut ready, mut unread) = (Vec::new(), Vec::new());
        for &(expert, to) in moves {
            match self.source(index, expert) {
                Some(from) => ready.push((from, to)),
                None => unread.push((expert, to)),
            }
        }
        self.send(index, stream, &ready)?;
        while !unread.is_empty() {
            let host = &self.layers[index].host;
            let coming: Vec<_> =
                unread.extract_if(.., |&mut (expert, _)| self.transit.request(index, host, expert)).collect();
            for (expert, to) in coming {
                // The policy has seated experts that will now never arrive.
                let from = self.transit.wait(index, expert).inspect_err(|_| self.handshake.abandon())?;
                self.send(index, stream, &[(from, to)])?;
            }
            if !unread.is_empty() {
                self.driver.order(Stream::Copy, Stream::Compute)?;
                self.driver.synchronize()?;
                self.transit.release(|_| true);
                self.transit.await_cancelled();
            }
        }
        Ok((moves.len() * self.layers[index].host.shape.bytes) as u64)
    }

    /// From pinned RAM to the card. Homes that are neighbours on both sides cross as one.
    fn send(&self, index: usize, stream: Stream, copies: &[(Address, Address)]) -> Result<()> {
        let host = &self.layers[index].host;
        let bytes = host.shape.bytes as Address;
        let mut runs = copies.chunk_by(|&(from, to), &next| {
            next == (from + bytes, to + bytes) && host.houses(from) && host.houses(next.0)
        });
        // SAFETY: each source holds an expert until its layer is retired. Each target is a slot that the policy has just
        // given to that expert, or inside the landing zone, which the layout sizes for any step.
        runs.try_for_each(|run| unsafe {
            let from = slice::from_raw_parts(run[0].0 as *const u8, run.len() * host.shape.bytes);
            self.driver.send(stream, run[0].1, from)
        })
    }

    /// Between steps: has each layer's least used anchor written back, unless the last ones are still on their way.
    pub(super) fn trade_anchors(&mut self) -> Result<()> {
        if self.anchors == 0 || !self.driver.is_idle(Stream::Back)? {
            return Ok(());
        }
        for layer in &mut self.layers {
            layer.residents.end_trade();
            let Some((slot, home)) = layer.residents.begin_trade() else { continue };
            let (to, from) = (layer.host.home_address(home), layer.slot_address(slot));
            // SAFETY: the card is idle, and until the trade has ended the policy keeps the slot and gives nobody the home.
            unsafe { self.driver.write_back(to, from, layer.host.shape.bytes)? };
        }
        Ok(())
    }

    pub(super) fn end_trades(&mut self) -> Result<()> {
        while self.anchors > 0 && !self.driver.is_idle(Stream::Back)? {}
        self.layers.iter_mut().for_each(|layer| layer.residents.end_trade());
        Ok(())
    }
}
