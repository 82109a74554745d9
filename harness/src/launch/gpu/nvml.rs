//! NVIDIA's cards, through NVML.

use std::sync::Arc;

use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use nvml_wrapper::{Device, Nvml};

use super::{Card, link};
use crate::record::{Gpu, Sample};

pub struct NvidiaCard {
    nvml: Arc<Nvml>,
    index: u32,
}

/// In the order of their places on the bus.
pub fn nvidia_cards() -> Vec<NvidiaCard> {
    let Ok(nvml) = Nvml::init().map(Arc::new) else { return Vec::new() };
    let cards = (0..nvml.device_count().unwrap_or(0)).map(|index| NvidiaCard { nvml: nvml.clone(), index });
    cards.filter(|card| card.device().is_some()).collect()
}

impl NvidiaCard {
    fn device(&self) -> Option<Device<'_>> {
        self.nvml.device_by_index(self.index).ok()
    }
}

impl Card for NvidiaCard {
    fn describe(&self) -> Gpu {
        self.device().map(|card| describe(&card)).unwrap_or_default()
    }

    fn sample(&self) -> Sample {
        self.device().map(|card| sample(&card)).unwrap_or_default()
    }

    fn serial_numbers(&self) -> Vec<String> {
        self.device().into_iter().flat_map(|card| [card.serial().ok(), card.uuid().ok()]).flatten().collect()
    }

    fn bus_address(&self) -> Option<[u32; 3]> {
        self.device()?.pci_info().ok().map(|pci| [pci.domain, pci.bus, pci.device])
    }
}

fn describe(card: &Device) -> Gpu {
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

fn sample(card: &Device) -> Sample {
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
