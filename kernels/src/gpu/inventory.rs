//! Every card of the machine, whether or not it can be used.

use super::jit::Toolchain;
use super::{Tier, Tiers, Vendor};
use crate::{Error, Result};

pub struct FoundCard {
    pub vendor: Vendor,
    /// As `--gpu` counts.
    pub index: usize,
    /// Its name, memory and runtime, if it could be opened.
    pub about: Option<String>,
    /// These are 0 if it could not.
    pub sm_count: usize,
    pub free_vram: usize,
    pub unified_memory: bool,
    /// Its best kernel tier, or what keeps it from use.
    pub tier: Result<Tier>,
}

/// A card that lacks only its compiler counts as unusable.
pub fn inventory() -> Vec<FoundCard> {
    [Vendor::Cuda, Vendor::Hip].into_iter().flat_map(|vendor| examine_all(vendor, true)).collect()
}

/// The PCI domain, bus and device of the NVIDIA card that `--gpu` counts so.
pub fn cuda_bus_address(index: usize) -> Option<[u32; 3]> {
    super::driver::cuda::Cuda::bus_address(index)
}

/// Whether or not they have a compiler.
pub fn cards_of(vendor: Vendor) -> Vec<FoundCard> {
    examine_all(vendor, false)
}

fn examine_all(vendor: Vendor, needs_compiler: bool) -> Vec<FoundCard> {
    // Where the count fails, opening the first card tells why.
    let found = (0..vendor.count().unwrap_or(1).max(1)).map(|index| examine(vendor, index, needs_compiler));
    found.filter(|card| !matches!(card.tier, Err(Error::NoDevice(_)))).collect()
}

fn examine(vendor: Vendor, index: usize, needs_compiler: bool) -> FoundCard {
    let (mut about, mut sm_count, mut free_vram, mut unified_memory) = Default::default();
    let tier = vendor.connect(index, None).and_then(|driver| {
        let card = driver.card();
        (sm_count, free_vram, unified_memory) = (card.sm_count, driver.free_bytes()?, card.unified_memory);
        let (free, total) = (free_vram >> 20, driver.total_bytes()? >> 20);
        about = Some(format!("{} ({}), {free} of {total} MiB free, {}", card.name, card.architecture, card.runtime));
        Ok(if needs_compiler { Toolchain::for_card(card, Tiers::All)?.tier } else { Tier::of(&card.architecture)?.1 })
    });
    FoundCard { vendor, index, about, sm_count, free_vram, unified_memory, tier }
}
