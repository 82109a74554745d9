//! The host's memory.

use anyhow::{Result, ensure};
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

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

pub(super) fn ram() -> Result<Ram> {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()))?;
    // A container's cached file pages can be reclaimed, so only its resident memory counts as taken.
    let in_container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    Ok(Ram { total: system.total_memory() as usize, available: system.available_memory().min(in_container) as usize })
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
