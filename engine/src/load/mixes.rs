//! Which of Flash-Next's published mixes suit a machine.

use anyhow::Result;
use strata_kernels::backend::Description;

use super::budget::MemoryBudget;
use super::split::WORKING_VRAM;
use crate::settings::Settings;

/// Hub ids, with the gigabytes of the dense weights and of the routed experts. The n-gram table stays on disk.
const PUBLISHED: [(&str, f64, f64); 5] = [
    ("ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF:Q2_0", 3.7, 34.0),
    ("ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF:IQ2_XS", 3.7, 35.5),
    ("ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF:IQ3_XXS", 4.1, 42.9),
    ("ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF:IQ3_S", 4.5, 50.3),
    ("unsloth/Qwen3.8-Flash-Next-GGUF:UD-Q4_K_XL", 5.5, 77.0),
];

/// An estimate from the files' sizes.
#[derive(Debug, PartialEq, serde::Serialize)]
pub struct MixFit {
    pub model: &'static str,
    /// It runs at all.
    pub runs: bool,
    /// Gigabytes of experts that are read from disk as they are needed.
    pub on_disk_gb: u32,
}

/// The smallest mix first.
pub fn mixes_on(device: &Description, settings: &Settings) -> Result<Vec<MixFit>> {
    Ok(mixes_within(MemoryBudget::of(device, settings)?))
}

fn mixes_within(budget: MemoryBudget) -> Vec<MixFit> {
    let fit = |(model, dense, experts): (&'static str, f64, f64)| {
        let left = (budget.bytes() as f64 - WORKING_VRAM as f64) / 1e9 - dense;
        let runs = left > 0.0 || matches!(budget, MemoryBudget::Ram(_));
        MixFit { model, runs, on_disk_gb: (experts - left - budget.pinnable() as f64 / 1e9).ceil() as u32 }
    };
    PUBLISHED.map(fit).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mix_fits_if_vram_and_ram_hold_its_experts_between_them() {
        let on_disk = |vram: usize, ram: usize| {
            let (free, ram) = (vram << 30, ram << 30);
            let budget = MemoryBudget::Vram { free, reserve: 0, cap: None, driver: 0, ram, pinnable: ram };
            Vec::from_iter(mixes_within(budget).iter().filter(|mix| mix.runs).map(|mix| mix.on_disk_gb))
        };
        assert_eq!(on_disk(15, 25), [0, 0, 7, 14, 42]);
        assert_eq!(on_disk(6, 57), [0, 0, 0]);
    }
}
