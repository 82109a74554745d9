//! The machine, as far as its system tells. Nothing here identifies one unit: no serial number, UUID or host name.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Machine {
    /// Such as `Linux 6.8.0 (Ubuntu 24.04)`.
    pub os: Option<String>,
    pub arch: Option<String>,
    pub cpu: Option<String>,
    pub cpu_cores: Option<u32>,
    /// Threads that this process may use.
    pub cpu_threads: Option<u32>,
    pub ram_mib: Option<u64>,
    pub ram_mt_per_s: Option<u32>,
    /// Every card, whether the run used it or not: [`super::Server::backend`] says which back end ran.
    pub gpus: Vec<Gpu>,
    /// The index in `gpus` of the first card that is sampled, and those of any others.
    pub gpu_index: Option<usize>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub further_gpu_indices: Vec<usize>,
    /// Where the model lies.
    pub model_disk: Option<Disk>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gpu {
    pub name: String,
    /// Such as `sm_90` or `gfx1031`.
    pub arch: Option<String>,
    pub vram_mib: Option<u64>,
    pub driver: Option<String>,
    /// The newest CUDA version that the driver runs.
    pub cuda: Option<String>,
    pub power_limit_w: Option<f64>,
    /// The best link that the card and its slot allow together. The link under load is in each [`super::Sample`].
    pub link: Option<Link>,
}

/// A PCIe link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    pub generation: u32,
    pub width: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Disk {
    /// `SSD` or `HDD`.
    pub kind: Option<String>,
    pub model: Option<String>,
    pub file_system: Option<String>,
}
