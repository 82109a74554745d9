//! AMD's cards, through Linux's sysfs.

use std::path::{Path, PathBuf};

use super::{Card, link};
use crate::record::{Gpu, Link, Sample};

/// libdrm's table of names, which every Linux desktop has. Only server cards know their own.
const NAMES: &str = "/usr/share/libdrm/amdgpu.ids";

pub struct Radeon {
    /// The card's `device` folder.
    device: PathBuf,
    /// The compute driver's folder of nodes.
    topology: PathBuf,
}

pub fn radeons() -> Vec<Radeon> {
    radeons_in(Path::new("/sys/class/drm"), Path::new("/sys/class/kfd/kfd/topology/nodes"))
}

impl Card for Radeon {
    fn describe(&self) -> Gpu {
        describe_amd(&self.device, &self.topology)
    }

    fn sample(&self) -> Sample {
        sample_amd(&self.device)
    }

    fn serial_numbers(&self) -> Vec<String> {
        Vec::from_iter(text(&self.device.join("unique_id")))
    }
}

/// A line of the `table` has a device's id, its revision and its name. sysfs gives the two numbers with `0x`.
fn name_in(table: &str, id: &str, revision: &str) -> Option<String> {
    let is = |field: &str, number: &str| field.trim().eq_ignore_ascii_case(number.trim_start_matches("0x"));
    table.lines().find_map(|line| match line.splitn(3, ',').collect::<Vec<_>>()[..] {
        [own_id, own_revision, name] if is(own_id, id) && is(own_revision, revision) => Some(name.trim().into()),
        _ => None,
    })
}

/// In HIP's order, which is that of their nodes. Those that it does not know follow, largest first.
fn radeons_in(drm: &Path, topology: &Path) -> Vec<Radeon> {
    let is_card = |name: &str| name.strip_prefix("card").is_some_and(|number| number.parse::<u32>().is_ok());
    let entries = drm.read_dir().into_iter().flatten().flatten();
    let cards = entries.filter(|entry| is_card(&entry.file_name().to_string_lossy())).map(|e| e.path().join("device"));
    let mut cards: Vec<_> = cards.filter(|card| text(&card.join("vendor")).as_deref() == Some("0x1002")).collect();
    let node = |card: &Path| amd_node(card, topology).map_or(u32::MAX, |(number, _)| number);
    cards.sort_by_key(|card| (node(card), std::cmp::Reverse(number(&card.join("mem_info_vram_total"))), card.clone()));
    cards.into_iter().map(|device| Radeon { device, topology: topology.into() }).collect()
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
    let [id, revision] = ["device", "revision"].map(|file| text(&card.join(file)).unwrap_or_default());
    let by_id = || name_in(&text(Path::new(NAMES))?, &id, &revision);
    Gpu {
        name: text(&card.join("product_name")).or_else(by_id).unwrap_or_else(|| format!("AMD Radeon {id}")),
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
    fn a_gaming_card_is_named_by_its_id_and_revision() {
        let table = "# names\n1.0.0\n73DF,\tC0,\tAMD Radeon RX 6750 XT\n73DF,\tC1,\tAMD Radeon RX 6700 XT\n";
        assert_eq!(name_in(table, "0x73df", "0xc1").as_deref(), Some("AMD Radeon RX 6700 XT"));
        assert_eq!(name_in(table, "0x73df", "0xff"), None);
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
        let cards = radeons_in(drm.path(), &topology);
        let gpus: Vec<_> = cards.iter().map(Card::describe).collect();
        assert_eq!(gpus.iter().map(|gpu| gpu.vram_mib).collect::<Vec<_>>(), [Some(12272), Some(512), Some(16384)]);
        assert_eq!(gpus[0].arch.as_deref(), Some("gfx1031"));
        assert_eq!(gpus[0].link, Some(Link { generation: 3, width: 8 }));
        assert_eq!(cards[0].sample(), Sample { gpu_temperature_c: Some(61.0), ..Sample::default() });
    }
}
