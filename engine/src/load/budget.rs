//! The memory that a model may take, and what to say when that is too little.

use anyhow::Result;
use strata_kernels::backend::{Description, Footprint, KvType, Limits};
use strata_kernels::gpu;

use super::ram::{Ram, UNPINNED_RAM, ram};
use super::sizes::{mib, parts};
use crate::settings::{Prefill, Settings};

/// The memory that a model may take on its device. All sizes are in bytes.
#[derive(Clone, Copy, Debug)]
pub enum MemoryBudget {
    /// The RAM that is available to a model on the CPU. Weights need not fit, since they are mapped.
    Ram(usize),
    Vram {
        free: usize,
        reserve: usize,
        /// The value of `--vram-budget-mib`.
        cap: Option<usize>,
        /// The VRAM that the driver takes, which counts against `cap`.
        driver: usize,
        /// The host's RAM that this card's part of the model may use, and how much of that it may pin.
        ram: usize,
        pinnable: usize,
    },
}

impl MemoryBudget {
    pub fn of(device: &Description, settings: &Settings) -> Result<MemoryBudget> {
        let (ram, ram_budget) = (ram()?, settings.ram_budget_mib.map(|mib| mib << 20));
        let Some(reported) = device.free_vram else { return Ok(MemoryBudget::Ram(ram.usable(ram_budget))) };
        let pinnable = ram.pinnable(ram_budget, gpu::has_windows_driver());
        let free = if device.unified_memory { free_when_unified(reported, ram) } else { reported };
        let cap = settings.vram_budget_mib.map(|mib| mib << 20);
        let takes_ram = device.unified_memory && reported <= ram.total;
        Ok(MemoryBudget::Vram {
            free,
            reserve: settings.vram_reserve_mib(device) << 20,
            cap,
            driver: device.driver_vram,
            ram: ram.usable(ram_budget),
            pinnable: pinnable.saturating_sub(if takes_ram { free.min(cap.unwrap_or(free)) } else { 0 }),
        })
    }

    /// For one of the `parts` that share a card, with this fraction of the host's RAM.
    pub(super) fn shared(mut self, parts: usize, ram_share: f64) -> MemoryBudget {
        if let MemoryBudget::Vram { free, ram, pinnable, .. } = &mut self {
            *free /= parts;
            [*ram, *pinnable] = [*ram, *pinnable].map(|bytes| (bytes as f64 * ram_share) as usize);
        }
        self
    }

    pub(super) fn pinnable(self) -> usize {
        if let MemoryBudget::Vram { pinnable, .. } = self { pinnable } else { 0 }
    }

    pub fn bytes(self) -> usize {
        match self {
            MemoryBudget::Ram(available) => available,
            MemoryBudget::Vram { free, reserve, cap, driver, .. } => {
                free.saturating_sub(reserve).min(cap.map_or(usize::MAX, |cap| cap.saturating_sub(driver)))
            }
        }
    }

    pub(super) fn needed(self, footprint: &Footprint) -> usize {
        footprint.total() - if let MemoryBudget::Ram(_) = self { footprint.weights } else { 0 }
    }

    pub(super) fn holds(self, footprint: &Footprint) -> bool {
        self.needed(footprint) <= self.bytes()
    }

    /// The error for a footprint that the budget does not hold. It names only the flags that could close the gap.
    pub(super) fn refusal(self, limits: &Limits, footprint: &Footprint, settings: &Settings) -> String {
        let (needed, available) = (self.needed(footprint), self.bytes());
        let (gap, scratch) = (needed - available, footprint.cache.map_or(footprint.scratch, |cache| cache.pool_bytes));
        let mut remedies = Vec::new();
        let mut suggest = |helps: bool, remedy: &str| remedies.extend(helps.then(|| remedy.to_owned()));
        suggest(footprint.kv > gap, "a smaller --max-context");
        suggest(limits.kv == KvType::F16 && footprint.kv * 2 / 5 > gap, "--kv int8");
        suggest(matches!(settings.prefill, Prefill::Pinned(_)) && scratch > gap, "a smaller --prefill");
        suggest(limits.sequences > 1 && footprint.kv + footprint.state > gap, "a smaller --batch");
        let memory = match self {
            MemoryBudget::Ram(_) => {
                suggest(settings.ram_budget_mib.is_some_and(|mib| mib << 20 < needed), "a larger --ram-budget-mib");
                "RAM beside its weights"
            }
            MemoryBudget::Vram { free, reserve, cap, driver, .. } => {
                suggest(footprint.kv * 3 / 4 > gap, "a smaller --kv-resident");
                let within_budget = cap.is_none_or(|cap| needed + driver <= cap);
                let larger_budget = format!("a --vram-budget-mib of {} or more", (needed + driver).div_ceil(1 << 20));
                suggest(!within_budget && needed + reserve <= free, &larger_budget);
                suggest(within_budget && needed <= free, "a smaller --vram-reserve-mib");
                suggest(true, "--backend cpu");
                "VRAM"
            }
        };
        suggest(true, "a smaller model");
        format!(
            "with a context of {} tokens the model needs {} of {memory} ({}), but only {} is available{}; try {}",
            limits.context,
            mib(needed),
            parts(footprint),
            mib(available),
            self.beside_driver(),
            remedies.join(", or ")
        )
    }

    /// The end of a sentence that gives [`MemoryBudget::bytes`].
    pub(super) fn beside_driver(self) -> String {
        match self {
            MemoryBudget::Vram { cap: Some(_), driver, .. } => format!(" beside the driver's {}", mib(driver)),
            _ => String::new(),
        }
    }
}

/// A card that takes its memory from the system's reports its own limit, whatever other programs hold. One that reports
/// more than the system has was given RAM of its own by the firmware.
fn free_when_unified(reported: usize, ram: Ram) -> usize {
    if reported > ram.total { reported } else { reported.min(ram.available.saturating_sub(UNPINNED_RAM)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_that_shares_the_ram_gets_only_what_other_programs_leave() {
        let gib = |reported: usize, total: usize, available: usize| {
            free_when_unified(reported << 30, Ram { total: total << 30, available: available << 30 }) >> 30
        };
        assert_eq!([gib(62, 124, 120), gib(120, 124, 90), gib(62, 124, 2)], [62, 87, 0]);
        assert_eq!(gib(96, 31, 20), 96);
    }
}
