//! The host's memory.

use anyhow::{Result, ensure};
use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

use super::sizes::mib;
use crate::weights::{NGRAM_TABLE, Weights};

/// The sizes of the host's RAM, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Ram {
    pub total: usize,
    /// What this process could still take, within its container's limit if it has one.
    pub available: usize,
}

/// What pinned memory must leave to the rest of the engine and to the system.
pub(super) const UNPINNED_RAM: usize = 3 << 30;

/// The engine's part of that.
const ENGINE_RAM: usize = 1 << 30;

/// Of the RAM, where Windows' driver pins it. That refuses at somewhat under a half, and then fails later allocations too.
const WINDOWS_PINNED_PERCENT: usize = 40;

impl Ram {
    /// What is available within `budget`.
    pub fn usable(self, budget: Option<usize>) -> usize {
        self.available.min(budget.unwrap_or(usize::MAX))
    }

    /// The part of that which may be pinned.
    pub fn pinnable(self, budget: Option<usize>, has_windows_driver: bool) -> usize {
        let by_driver = if has_windows_driver { self.total / 100 * WINDOWS_PINNED_PERCENT } else { usize::MAX };
        let by_budget = budget.map_or(usize::MAX, |budget| budget.saturating_sub(ENGINE_RAM));
        self.available.saturating_sub(UNPINNED_RAM).min(by_budget).min(by_driver)
    }
}

pub(super) fn ram() -> Result<Ram> {
    let mut system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()))?;
    let own = sysinfo::Pid::from_u32(std::process::id());
    let _ = system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, ProcessRefreshKind::nothing());
    // A container's or a service's cached file pages can be reclaimed, so only its resident memory counts as taken.
    let limits = [system.cgroup_limits(), system.process(own).and_then(|process| process.cgroup_limits())];
    let left = limits.into_iter().flatten().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    Ok(Ram {
        total: system.total_memory() as usize,
        available: left.fold(system.available_memory(), u64::min) as usize,
    })
}

/// Loading copies what a folder stores in another order than GGUF, such as experts that are tensors of their own.
pub fn check_copies_fit(weights: &Weights) -> Result<()> {
    let copied = weights.tensors().filter(|(name, tensor)| *name != NGRAM_TABLE && !tensor.is_contiguous());
    let (needed, available) = (copied.map(|(_, tensor)| tensor.byte_count()).sum(), ram()?.available);
    ensure!(
        needed <= available,
        "{}: rearranging its tensors needs {} of RAM, but only {} is available; make a GGUF with `strata convert`",
        weights.path().display(),
        mib(needed),
        mib(available)
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pinning_stops_short_of_the_system_the_budget_and_windows() {
        let gib = |budget: Option<usize>, windows| {
            Ram { total: 63 << 30, available: 55 << 30 }.pinnable(budget.map(|gib| gib << 30), windows) >> 30
        };
        assert_eq!([gib(None, false), gib(Some(20), false), gib(Some(99), false), gib(None, true)], [52, 19, 52, 25]);
    }
}
