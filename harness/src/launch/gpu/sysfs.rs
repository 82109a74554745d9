//! Cards: NVIDIA's through NVML, and AMD's through Linux's sysfs. Any one fact may be missing.

use std::path::{Path, PathBuf};

use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use nvml_wrapper::{Device, Nvml};

use crate::record::{Gpu, Link, Sample};

pub struct Cards {
    nvml: Option<Nvml>,
    /// Each AMD card's `device` folder.
    amd: Vec<PathBuf>,
    /// The compute driver's folder of nodes.
    topology: PathBuf,
    /// An index into NVIDIA's cards followed by AMD's.
    watched: usize,
}

impl Cards {
    /// `gpu` counts as an engine does: among the cards that the environment leaves visible.
    pub fn open(gpu: Option<usize>) -> Self {
        let watched = physical_index(gpu.unwrap_or(0), |name| std::env::var(name).ok());
        let topology = PathBuf::from("/sys/class/kfd/kfd/topology/nodes");
        Self { nvml: Nvml::init().ok(), amd: amd_cards(Path::new("/sys/class/drm"), &topology), topology, watched }
    }

    fn nvidia(&self) -> Vec<Device<'_>> {
        let Some(nvml) = &self.nvml else { return Vec::new() };
        (0..nvml.device_count().unwrap_or(0)).filter_map(|index| nvml.device_by_index(index).ok()).collect()
    }

    /// All cards, and which one is watched.
    pub fn describe(&self) -> (Vec<Gpu>, Option<usize>) {
        let amd = self.amd.iter().map(|card| describe_amd(card, &self.topology));
        let gpus: Vec<Gpu> = self.nvidia().iter().map(describe_nvidia).chain(amd).collect();
        let watched = Some(self.watched).filter(|&index| index < gpus.len());
        (gpus, watched)
    }

    /// The texts that identify these very cards.
    pub fn serial_numbers(&self) -> Vec<String> {
        let nvidia = self.nvidia().into_iter().flat_map(|card| [card.serial().ok(), card.uuid().ok()]);
        nvidia.chain(self.amd.iter().map(|card| text(&card.join("unique_id")))).flatten().collect()
    }

    /// The watched card's part of a sample.
    pub fn sample(&self) -> Sample {
        let nvidia = self.nvidia();
        match nvidia.get(self.watched) {
            Some(card) => sample_nvidia(card),
            None => self.amd.get(self.watched - nvidia.len()).map(|card| sample_amd(card)).unwrap_or_default(),
        }
    }
}

/// CUDA's or HIP's list chooses among the cards that ROCr's leaves.
fn physical_index(gpu: usize, variable: impl Fn(&str) -> Option<String>) -> usize {
    let through = |index: usize, list: Option<String>| {
        list.and_then(|list| list.split(',').nth(index)?.trim().parse().ok()).unwrap_or(index)
    };
    let outer = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"].into_iter().find_map(&variable);
    through(through(gpu, outer), variable("ROCR_VISIBLE_DEVICES"))
}

fn describe_nvidia(card: &Device) -> Gpu {
    Gpu {
        name: card.name().unwrap_or("NVIDIA GPU".into()),
        arch: card.cuda_compute_capability().ok().map(|level| format!("sm_{}{}", level.major, level.minor)),
        vram_mib: card.memory_info().ok().map(|memory| memory.total >> 20),
        driver: card.nvml().sys_driver_version().ok(),
        cuda: card.nvml().sys_cuda_driver_version().ok().map(|code| format!("{}.{}", code / 1000, code % 1000 / 10)),
        power_limit_w: card.enforced_power_limit().ok().map(|milliwatts| f64::from(milliwatts) / 1e3),
        link: link(card.max_pcie_link_gen().ok(), card.max_pcie_link_width().ok()),
    }
}

fn sample_nvidia(card: &Device) -> Sample {
    Sample {
        vram_mib: card.memory_info().ok().map(|memory| memory.used >> 20),
        gpu_clock_mhz: card.clock_info(Clock::SM).ok(),
        vram_clock_mhz: card.clock_info(Clock::Memory).ok(),
        gpu_temperature_c: card.temperature(TemperatureSensor::Gpu).ok().map(f64::from),
        gpu_power_w: card.power_usage().ok().map(|milliwatts| f64::from(milliwatts / 1000)),
        link: link(card.current_pcie_link_gen().ok(), card.current_pcie_link_width().ok()),
        ..Sample::default()
    }
}

fn link(generation: Option<u32>, width: Option<u32>) -> Option<Link> {
    Some(Link { generation: generation?, width: width? }).filter(|link| link.generation > 0 && link.width > 0)
}

/// In HIP's order, which is that of their nodes. Those that it does not know follow, largest first.
fn amd_cards(drm: &Path, topology: &Path) -> Vec<PathBuf> {
    let is_card = |name: &str| name.strip_prefix("card").is_some_and(|number| number.parse::<u32>().is_ok());
    let entries = drm.read_dir().into_iter().flatten().flatten();
    let cards = entries.filter(|entry| is_card(&entry.file_name().to_string_lossy())).map(|e| e.path().join("device"));
    let mut cards: Vec<_> = cards.filter(|card| text(&card.join("vendor")).as_deref() == Some("0x1002")).collect();
    let node = |card: &Path| amd_node(card, topology).map_or(u32::MAX, |(number, _)| number);
    cards.sort_by_key(|card| (node(card), std::cmp::Reverse(number(&card.join("mem_info_vram_total"))), card.clone()));
    cards
}

fn describe_amd(card: &Path, topology: &Path) -> Gpu {
    let driver = text(Path::new("/sys/module/amdgpu/version")).or_else(|| sysinfo::System::kernel_version().ok());
    // In the engine's order. A default that the variables overrule would be another ROCm's version.
    let prefixes: Vec<_> = ["HIP_PATH", "ROCM_PATH"].into_iter().filter_map(std::env::var_os).collect();
    let prefixes = if prefixes.is_empty() { vec!["/opt/rocm".into()] } else { prefixes };
    let rocm = prefixes
        .iter()
        .find_map(|prefix| text(&Path::new(prefix).join(".info/version")))
        .map(|version| format!(", ROCm {version}"));
    let by_id = || format!("AMD Radeon {}", text(&card.join("device")).unwrap_or_default());
    Gpu {
        name: text(&card.join("product_name")).unwrap_or_else(by_id),
        vram_mib: number(&card.join("mem_info_vram_total")).map(|bytes| bytes >> 20),
        arch: amd_node(card, topology).map(|(_, architecture)| architecture),
        driver: driver.map(|driver| driver + &rocm.unwrap_or_default()),
        power_limit_w: sensor(card, "power1_cap").map(|microwatts| (microwatts / 1_000_000) as f64),
        link: amd_link(card, "max"),
        ..Gpu::default()
    }
}

/// The number of the node with the card's render device, and its architecture, whatever an override says.
fn amd_node(card: &Path, topology: &Path) -> Option<(u32, String)> {
    topology.read_dir().ok()?.flatten().find_map(|node| {
        let properties = text(&node.path().join("properties"))?;
        let value = |key| properties.lines().find_map(|line| line.strip_prefix(key)?.trim().parse::<u32>().ok());
        let (render, version) = (format!("drm/renderD{}", value("drm_render_minor")?), value("gfx_target_version")?);
        let architecture = format!("gfx{}{:x}{:x}", version / 10_000, version / 100 % 100, version % 100);
        card.join(render).exists().then_some((node.file_name().to_str()?.parse().ok()?, architecture))
    })
}

fn sample_amd(card: &Path) -> Sample {
    let megahertz = |name| sensor(card, name).map(|hertz| (hertz / 1_000_000) as u32);
    let microwatts = sensor(card, "power1_average").or_else(|| sensor(card, "power1_input"));
    Sample {
        vram_mib: number(&card.join("mem_info_vram_used")).map(|bytes| bytes >> 20),
        gpu_clock_mhz: megahertz("freq1_input"),
        vram_clock_mhz: megahertz("freq2_input"),
        gpu_temperature_c: sensor(card, "temp1_input").map(|thousandths| thousandths as f64 / 1e3),
        gpu_power_w: microwatts.map(|microwatts| (microwatts / 1_000_000) as f64),
        link: amd_link(card, "current"),
        ..Sample::default()
    }
}

/// A Radeon sits behind a switch of its own, whose inner link is always the widest. The slot's link is the slowest
/// on the way to the processor.
fn amd_link(card: &Path, state: &str) -> Option<Link> {
    let hop = |device: &Path| {
        let speed = text(&device.join(format!("{state}_link_speed")))?;
        let generation = ["2.5", "5", "8", "16", "32", "64"].iter().position(|rate| speed.starts_with(rate))?;
        link(Some(generation as u32 + 1), number(&device.join(format!("{state}_link_width"))).map(|lanes| lanes as u32))
    };
    let slower = |a: Link, b: Link| Link { generation: a.generation.min(b.generation), width: a.width.min(b.width) };
    card.canonicalize().ok()?.ancestors().filter_map(hop).reduce(slower)
}

fn sensor(card: &Path, name: &str) -> Option<u64> {
    card.join("hwmon").read_dir().ok()?.flatten().find_map(|monitor| number(&monitor.path().join(name)))
}

pub fn text(path: &Path) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().to_owned()).filter(|text| !text.is_empty())
}

fn number(path: &Path) -> Option<u64> {
    text(path)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_watched_card_is_the_one_that_the_variables_leave_at_its_index() {
        let variable = |name: &str| match name {
            "HIP_VISIBLE_DEVICES" => Some("1, 0".into()),
            "ROCR_VISIBLE_DEVICES" => Some("2,3".into()),
            _ => None,
        };
        assert_eq!([physical_index(0, variable), physical_index(1, variable), physical_index(1, |_| None)], [3, 2, 1]);
    }

    #[test]
    fn radeons_are_read_from_sysfs_in_the_order_that_hip_gives_them() {
        let drm = tempfile::tempdir().unwrap();
        for (path, content) in [
            ("card0/device/vendor", "0x1002"),
            ("card0/device/mem_info_vram_total", "536870912"),
            ("card0/device/drm/renderD128/dev", "226:128"),
            ("card2/device/vendor", "0x1002"),
            ("card2/device/mem_info_vram_total", "17179869184"),
            ("card1/max_link_speed", "8.0 GT/s PCIe"),
            ("card1/max_link_width", "8"),
            ("card1/device/vendor", "0x1002"),
            ("card1/device/mem_info_vram_total", "12868124672"),
            ("card1/device/max_link_speed", "16.0 GT/s PCIe"),
            ("card1/device/max_link_width", "16"),
            ("card1/device/hwmon/hwmon3/temp1_input", "61000"),
            ("card1/device/drm/renderD129/dev", "226:129"),
            ("nodes/10/properties", "gfx_target_version 100306\ndrm_render_minor 128"),
            ("nodes/2/properties", "gfx_target_version 100301\ndrm_render_minor 129"),
            ("card1-DP-1/device/vendor", "0x1002"),
        ] {
            let path = drm.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{content}\n")).unwrap();
        }
        let topology = drm.path().join("nodes");
        let cards = Cards { nvml: None, amd: amd_cards(drm.path(), &topology), topology, watched: 0 };
        let (gpus, _) = cards.describe();
        assert_eq!(gpus.iter().map(|gpu| gpu.vram_mib).collect::<Vec<_>>(), [Some(12272), Some(512), Some(16384)]);
        assert_eq!(gpus[0].arch.as_deref(), Some("gfx1031"));
        assert_eq!(gpus[0].link, Some(Link { generation: 3, width: 8 }));
        assert_eq!(cards.sample(), Sample { gpu_temperature_c: Some(61.0), ..Sample::default() });
    }
}
