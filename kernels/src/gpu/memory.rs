//! The regions of device memory that a network needs, and the one arena that holds them.
//!
//! Launchers ask for a region where they use it. A dry run, which plans every kind of pass, collects
//! the requests; after [`Memory::allocate`] the same requests give real addresses.

use std::collections::HashMap;

use super::driver::{ALIGNMENT, Address, Driver};
use super::upload::{self, Contents};
use crate::backend::{Footprint, Part};
use crate::{Error, Result};

/// Kernels fetch weights in whole steps of 128 values, so they may read this much beyond the last row.
const SLACK: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    /// By the host address and length of its bytes, so that tied weights are held once.
    Weights(&'static str, (usize, usize)),
    /// Owned by the operation at this index of the body.
    OfOp(&'static str, usize),
    Buffer(usize),
    Named(&'static str),
    /// The n-th piece of an operation's scratch, where each has its own allocation.
    Piece(usize, usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Weights,
    /// With this many bytes for each page.
    Kv(usize),
    /// With this many bytes for each state slot.
    State(usize),
    Scratch,
    /// The expert cache's.
    Pool,
}

impl Kind {
    pub fn page_bytes(self) -> Option<usize> {
        if let Kind::Kv(bytes) = self { Some(bytes) } else { None }
    }

    pub fn slot_bytes(self) -> Option<usize> {
        if let Kind::State(bytes) = self { Some(bytes) } else { None }
    }
}

struct Region {
    kind: Kind,
    bytes: usize,
    address: Address,
    contents: Option<Contents>,
    /// Pinned RAM in which the region goes on.
    spill_address: Address,
    spill_bytes: usize,
}

impl Region {
    fn padded(&self) -> usize {
        (self.bytes + SLACK).next_multiple_of(ALIGNMENT)
    }
}

#[derive(Default)]
pub struct Memory {
    index: HashMap<Key, usize>,
    regions: Vec<Region>,
    allocated: bool,
    /// Gives every region and every piece of scratch its own allocation, so that a memory checker sees their ends.
    pub separate: bool,
}

impl Memory {
    pub fn new(separate: bool) -> Memory {
        Memory { separate, ..Memory::default() }
    }

    /// A region of at least `bytes`. Panics if the dry run did not see as large a request.
    pub fn place(
        &mut self,
        key: Key,
        kind: Kind,
        bytes: usize,
        contents: impl FnOnce() -> Option<Contents>,
    ) -> Address {
        if self.allocated {
            let region = self.index.get(&key).map(|&index| &self.regions[index]).filter(|region| region.bytes >= bytes);
            return region.unwrap_or_else(|| panic!("the dry run missed {bytes} bytes of {key:?}")).address;
        }
        let index = *self.index.entry(key).or_insert_with(|| {
            let (address, contents) = (ALIGNMENT as Address, contents());
            self.regions.push(Region { kind, bytes, address, contents, spill_address: 0, spill_bytes: 0 });
            self.regions.len() - 1
        });
        let region = &mut self.regions[index];
        region.bytes = region.bytes.max(bytes);
        region.address
    }

    /// Lets a region that was placed go on for `bytes` in pinned RAM, and gives the address there.
    pub fn spill(&mut self, key: Key, bytes: usize) -> Address {
        let region = &mut self.regions[self.index[&key]];
        assert!(!self.allocated || region.spill_bytes == bytes, "the dry run missed {bytes} bytes of {key:?}");
        region.spill_bytes = bytes;
        region.spill_address
    }

    pub fn bytes(&self) -> usize {
        self.regions.iter().map(Region::padded).sum()
    }

    /// Without the expert cache's pool.
    pub fn footprint(&self) -> Footprint {
        let mut footprint = Footprint::default();
        for region in &self.regions {
            let (part, bytes) = match region.kind {
                Kind::Weights => (&mut footprint.weights, region.padded()),
                Kind::Kv(_) => (&mut footprint.kv, region.padded()),
                Kind::State(_) => (&mut footprint.state, region.padded()),
                Kind::Scratch => (&mut footprint.scratch, region.padded()),
                Kind::Pool => (&mut footprint.scratch, region.padded() - region.bytes),
            };
            *part += bytes;
            match region.kind {
                Kind::State(_) => footprint.spilled_state += region.spill_bytes,
                _ => footprint.spilled_kv += region.spill_bytes,
            }
        }
        footprint
    }

    /// Ends the dry run: allocates, and uploads the contents.
    pub fn allocate(&mut self, driver: &dyn Driver) -> Result<()> {
        let mut next = if self.separate { 0 } else { driver.allocate(self.bytes())? };
        for region in &mut self.regions {
            let slack = if region.kind == Kind::Weights { SLACK } else { 0 };
            region.address = if self.separate { driver.allocate((region.bytes + slack).max(1))? } else { next };
            next += region.padded() as Address;
            if region.spill_bytes > 0 {
                let (what, remedy) = match region.kind {
                    Kind::State(_) => ("checkpoints", "try --cache-mib 0"),
                    _ => ("the KV cache", "keep more of it with --kv-resident"),
                };
                let refused = |error| Error::Device(format!("cannot pin RAM for {what} ({error}); {remedy}"));
                region.spill_address = driver.allocate_pinned(region.spill_bytes).map_err(refused)?;
            }
        }
        self.allocated = true;
        let filled =
            self.regions.iter_mut().filter_map(|region| Some((region.address, region.contents.take()?))).collect();
        // SAFETY: each region was placed with the size of its contents, and nothing has been launched.
        unsafe { upload::upload(driver, filled) }
    }

    /// Ends the dry run of regions that have no contents, in [`Memory::bytes`] that belong to another arena.
    pub fn lay_out(&mut self, mut next: Address) {
        for region in &mut self.regions {
            region.address = next;
            next += region.padded() as Address;
        }
        self.allocated = true;
    }

    /// The address and the bytes that a part has in each region.
    pub fn pieces(&self, part: Part) -> Vec<(Address, usize)> {
        let (units, index) = match part {
            Part::Page(page) => (self.units(Kind::page_bytes), page as usize),
            Part::State(slot) => (self.units(Kind::slot_bytes), slot),
        };
        units.map(|units| (units.address(index), units.bytes)).collect()
    }

    /// The regions for which `unit` gives the size of a page or slot.
    pub fn units(&self, unit: fn(Kind) -> Option<usize>) -> impl Iterator<Item = Units<'_>> {
        self.regions.iter().filter_map(move |region| Some(Units { region, bytes: unit(region.kind)? }))
    }
}

/// A region's pages or slots.
pub struct Units<'a> {
    region: &'a Region,
    /// Of each.
    pub bytes: usize,
}

impl Units<'_> {
    pub fn address(&self, index: usize) -> Address {
        let (region, start) = (self.region, index * self.bytes);
        assert!(start + self.bytes <= region.bytes + region.spill_bytes, "the call validator checks pages and slots");
        match start.checked_sub(region.bytes) {
            Some(beyond) => region.spill_address + beyond as Address,
            None => region.address + start as Address,
        }
    }
}
