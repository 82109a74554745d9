//! The machine's fixed facts.

use std::path::Path;

use sysinfo::{CpuRefreshKind, DiskKind, DiskRefreshKind, Disks, MemoryRefreshKind, RefreshKind, System};

use super::Cards;
use super::gpu::text;
use crate::record::{Disk, Machine};

pub fn describe_machine(cards: &Cards, model: Option<&Path>) -> Machine {
    let wanted =
        RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()).with_memory(MemoryRefreshKind::everything());
    let system = System::new_with_specifics(wanted).ok();
    let brand = system.as_ref().and_then(|system| Some(system.cpus().first()?.brand().trim().to_owned()));
    let (gpus, watched) = cards.describe();
    Machine {
        os: operating_system(),
        arch: Some(System::cpu_arch()),
        cpu: brand.filter(|brand| !brand.is_empty()),
        cpu_cores: System::physical_core_count().ok().map(|cores| cores as u32),
        cpu_threads: std::thread::available_parallelism().ok().map(|threads| threads.get() as u32),
        ram_mib: system.map(|system| system.total_memory() >> 20).filter(|&mib| mib > 0),
        ram_mt_per_s: text(Path::new("/run/udev/data/+dmi:id")).and_then(|facts| ram_speed(&facts)),
        gpus,
        gpu_index: watched.first().copied(),
        further_gpu_indices: watched.into_iter().skip(1).collect(),
        model_disk: model.and_then(disk_of),
    }
}

fn operating_system() -> Option<String> {
    let kernel = System::kernel_long_version().ok()?;
    Some(match (System::name(), System::os_version()) {
        (Ok(name), Ok(version)) => format!("{kernel} ({name} {version})"),
        _ => kernel,
    })
}

/// The slowest module, from udev's copy of the firmware's table, which needs no root.
fn ram_speed(facts: &str) -> Option<u32> {
    facts.lines().filter_map(|line| line.split_once("_CONFIGURED_SPEED_MTS=")?.1.parse().ok()).min()
}

fn disk_of(model: &Path) -> Option<Disk> {
    let model = if cfg!(windows) { std::path::absolute(model) } else { model.canonicalize() }.ok()?;
    let disks = Disks::new_with_refreshed_list_specifics(DiskRefreshKind::nothing().with_kind()).ok()?;
    let holders = disks.iter().filter(|disk| model.starts_with(disk.mount_point()));
    let disk = holders.max_by_key(|disk| disk.mount_point().as_os_str().len())?;
    let kind = match disk.kind() {
        DiskKind::SSD => Some("SSD".into()),
        DiskKind::HDD => Some("HDD".into()),
        DiskKind::Unknown(_) => None,
    };
    let block = Path::new("/sys/class/block").join(Path::new(disk.name()).file_name().unwrap_or_default());
    let model = ["device/model", "../device/model"].iter().find_map(|file| text(&block.join(file)));
    Some(Disk { kind, model, file_system: Some(disk.file_system().to_string_lossy().into()) })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_configured_speed_counts_and_not_the_rated_one() {
        let facts = "E:MEMORY_DEVICE_0_SPEED_MTS=3600\nE:MEMORY_DEVICE_0_CONFIGURED_SPEED_MTS=2133\nE:OTHER=1";
        assert_eq!(super::ram_speed(facts), Some(2133));
    }
}
