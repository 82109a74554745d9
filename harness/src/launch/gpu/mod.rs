//! The machine's cards, and which of them are sampled. Any one fact of a card may be missing.

mod nvml;
mod sysfs;
#[cfg(windows)]
mod wddm;

use std::sync::Mutex;

pub use sysfs::text;

use crate::record::{Gpu, Link, Sample, Server};

trait Card: Send + Sync {
    fn describe(&self) -> Gpu;

    fn sample(&self) -> Sample;

    /// The texts that identify this very card.
    fn serial_numbers(&self) -> Vec<String> {
        Vec::new()
    }

    /// Its PCI domain, bus and device.
    fn bus_address(&self) -> Option<[u32; 3]> {
        None
    }
}

pub struct Cards {
    /// NVIDIA's, and then AMD's.
    cards: Vec<Box<dyn Card>>,
    nvidia_count: usize,
    /// Indices into `cards`.
    watched: Mutex<Vec<usize>>,
}

impl Cards {
    /// Watches `gpus`, or else the first. They count as an engine does: among the cards that the environment leaves visible.
    pub fn open(gpus: &[usize]) -> Self {
        let mut cards = Vec::from_iter(nvml::nvidia_cards().into_iter().map(|card| Box::new(card) as Box<dyn Card>));
        let nvidia_count = cards.len();
        cards.extend(sysfs::radeons().into_iter().map(|card| Box::new(card) as _));
        #[cfg(windows)]
        cards.extend(wddm::radeons().into_iter().map(|card| Box::new(card) as _));
        let cards = Self { cards, nvidia_count, watched: Mutex::default() };
        cards.watch(if gpus.is_empty() { &[0] } else { gpus }, false);
        cards
    }

    /// Watches the cards that a server says it uses, if it says so.
    pub fn follow(&self, server: &Server) {
        let is_amd = server.backend.as_deref() == Some("hip");
        if is_amd && cfg!(windows) {
            // Nothing tells HIP's order there.
            let is_named =
                |&index: &usize| server.device.iter().any(|name| name.contains(&self.cards[index].describe().name));
            *self.watched() = (self.nvidia_count..self.cards.len()).filter(is_named).collect();
        } else if !server.gpus.is_empty() {
            self.watch(&server.gpus, is_amd);
        }
    }

    fn watched(&self) -> std::sync::MutexGuard<'_, Vec<usize>> {
        self.watched.lock().expect("no holder of this lock panics")
    }

    fn watch(&self, gpus: &[usize], is_amd: bool) {
        // CUDA counts the fastest card first, and NVML goes by the bus.
        let by_bus = |gpu: usize| {
            let address = (!is_amd && self.nvidia_count > 1).then(|| strata_engine::load::cuda_bus_address(gpu))??;
            self.cards.iter().position(|card| card.bus_address() == Some(address))
        };
        let by_order =
            |gpu| physical_index(gpu, |name| std::env::var(name).ok()) + usize::from(is_amd) * self.nvidia_count;
        let mut watched = Vec::new();
        for index in gpus.iter().map(|&gpu| by_bus(gpu).unwrap_or_else(|| by_order(gpu))) {
            if index < self.cards.len() && !watched.contains(&index) {
                watched.push(index);
            }
        }
        *self.watched() = watched;
    }

    /// All cards, and which of them are watched.
    pub fn describe(&self) -> (Vec<Gpu>, Vec<usize>) {
        (self.cards.iter().map(|card| card.describe()).collect(), self.watched().clone())
    }

    pub fn serial_numbers(&self) -> Vec<String> {
        self.cards.iter().flat_map(|card| card.serial_numbers()).collect()
    }

    /// The watched cards' part of a sample.
    pub fn sample(&self) -> Sample {
        let mut cards: Vec<Sample> = self.watched().iter().map(|&index| self.cards[index].sample()).collect();
        if cards.len() < 2 {
            return cards.pop().unwrap_or_default();
        }
        Sample {
            vram_mib: cards.iter().map(|card| card.vram_mib).sum(),
            gpu_power_w: cards.iter().map(|card| card.gpu_power_w).sum(),
            gpu_temperature_c: cards.iter().filter_map(|card| card.gpu_temperature_c).reduce(f64::max),
            cards: cards.clone(),
            ..cards.remove(0)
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

fn link(generation: Option<u32>, width: Option<u32>) -> Option<Link> {
    Some(Link { generation: generation?, width: width? }).filter(|link| link.generation > 0 && link.width > 0)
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

    /// Its number of MiB, of watts and of degrees.
    struct Fixed(u8);

    impl Card for Fixed {
        fn describe(&self) -> Gpu {
            Gpu::default()
        }

        fn sample(&self) -> Sample {
            let (vram_mib, degrees) = (Some(self.0.into()), Some(self.0.into()));
            Sample { vram_mib, gpu_power_w: degrees, gpu_temperature_c: degrees, ..Sample::default() }
        }
    }

    #[test]
    fn a_sample_has_each_card_that_the_server_uses_once_and_their_totals() {
        let cards = [1, 20, 40].map(|number| Box::new(Fixed(number)) as Box<dyn Card>).into();
        let cards = Cards { cards, nvidia_count: 1, watched: vec![0].into() };
        cards.follow(&Server::default());
        assert_eq!(cards.sample(), Fixed(1).sample());
        cards.follow(&Server { backend: Some("hip".into()), gpus: vec![1, 0, 1], ..Server::default() });
        let Sample { vram_mib, gpu_power_w, gpu_temperature_c, cards: each, .. } = cards.sample();
        assert_eq!((vram_mib, gpu_power_w, gpu_temperature_c), (Some(60), Some(60.0), Some(40.0)));
        assert_eq!((each, cards.describe().1), (vec![Fixed(40).sample(), Fixed(20).sample()], vec![2, 1]));
    }
}
