//! Pinned RAM for the experts that have no home, between their file and the card. All layers share it.

use std::sync::Arc;

use super::host_experts::HostExperts;
use super::readers::{Readers, Reading};
use crate::Result;
use crate::gpu::driver::{Address, Driver};

pub struct Passenger {
    pub layer: usize,
    pub expert: usize,
    pub address: Address,
    reading: Arc<Reading>,
}

pub struct Transit {
    pub readers: Readers,
    free: Vec<Address>,
    passengers: Vec<Passenger>,
}

impl Transit {
    /// With so many `places` of `bytes` each.
    pub fn new(driver: &Arc<dyn Driver>, places: usize, bytes: usize) -> Result<Transit> {
        let free = (driver.allocate_pinned(places * bytes)?..).step_by(bytes).take(places).collect();
        Ok(Transit { readers: Readers::start(driver.clone())?, free, passengers: Vec::new() })
    }

    pub fn is_empty(&self) -> bool {
        self.passengers.is_empty()
    }

    fn find(&self, layer: usize, expert: usize) -> Option<&Passenger> {
        let is_it = |own: &&Passenger| (own.layer, own.expert) == (layer, expert) && !own.reading.is_cancelled();
        self.passengers.iter().find(is_it)
    }

    /// Starts to read an expert if there is room, and says whether it is now here or on its way.
    pub fn request(&mut self, layer: usize, host: &HostExperts, expert: usize) -> bool {
        if self.find(layer, expert).is_some() {
            return true;
        }
        let Some(address) = self.free.pop() else { return false };
        // SAFETY: a free place is unused, and holds any layer's expert.
        let reading = unsafe { self.readers.read(host.pieces(expert, address)) };
        self.passengers.push(Passenger { layer, expert, address, reading });
        true
    }

    /// Where the expert lies, if all of it has arrived.
    pub fn arrived(&self, layer: usize, expert: usize) -> Option<Address> {
        self.find(layer, expert).filter(|passenger| passenger.reading.is_whole()).map(|passenger| passenger.address)
    }

    /// For an expert that has been requested.
    pub fn wait(&self, layer: usize, expert: usize) -> Result<Address> {
        let passenger = self.find(layer, expert).expect("the expert has been requested");
        passenger.reading.wait().map(|()| passenger.address)
    }

    /// Frees the places of those that are `done` with, and that no transfer may still read. Those that have arrived are
    /// returned, and can be copied until the next request. The others are cancelled, and freed by a later call.
    pub fn release(&mut self, done: impl Fn(&Passenger) -> bool) -> Vec<Passenger> {
        let leaves = |passenger: &mut Passenger| {
            let (is_done, has_ended) = (done(passenger), passenger.reading.has_ended());
            if is_done && !has_ended {
                passenger.reading.cancel();
            }
            has_ended && (is_done || passenger.reading.is_cancelled())
        };
        let mut left: Vec<_> = self.passengers.extract_if(.., leaves).collect();
        self.free.extend(left.iter().map(|passenger| passenger.address));
        left.retain(|passenger| passenger.reading.is_whole());
        left
    }

    /// Frees the places of all that were cancelled.
    pub fn await_cancelled(&mut self) {
        // An expert that is no longer wanted may fail to be read.
        self.passengers.iter().filter(|own| own.reading.is_cancelled()).for_each(|own| _ = own.reading.wait());
        self.release(|_| false);
    }
}
