//! Opens the device that `--backend` asks for.

use anyhow::{Result, bail};
use strata_kernels::backend::Device;
use strata_kernels::reference::Reference;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::settings::{BackendChoice, Settings};

pub fn open_device(settings: &Settings) -> Result<Box<dyn Device>> {
    match settings.backend {
        BackendChoice::Reference | BackendChoice::Auto | BackendChoice::Cpu => Ok(Box::new(Reference)),
        BackendChoice::Cuda | BackendChoice::Hip => bail!("this build has no GPU back end"),
    }
}

/// What this process could still take, within its container's limit if it has one.
pub(super) fn available_ram() -> Result<usize> {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()))?;
    // A container's cached file pages can be reclaimed, so only its resident memory counts as taken.
    let in_container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    Ok(system.available_memory().min(in_container) as usize)
}
