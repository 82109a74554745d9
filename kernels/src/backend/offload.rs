//! What the engine and a card say to each other about experts that do not all fit in VRAM.

use std::ops::{AddAssign, Sub};
use std::time::Duration;

/// A chunk of this many tokens or more streams absent experts before their router has run, and its cost grows slowly.
pub const STREAMING_TOKENS: usize = 1024;

/// How long a card that runs ahead waits for a host that has stalled.
pub const RUN_AHEAD_TIMEOUT: Duration = Duration::from_secs(30);

/// Keeps the hottest routed experts in VRAM, and the others in RAM as far as they fit there.
#[derive(Clone, Copy, Debug, Default)]
pub struct Offload {
    /// VRAM for the cache's slots, from which a prompt chunk borrows its scratch.
    pub pool_bytes: usize,
    /// The most RAM to pin for experts. At least [`CacheFootprint::least_host_bytes`] are pinned all the same.
    pub host_bytes: usize,
    /// A chunk of this many tokens or more streams: see [`STREAMING_TOKENS`].
    pub streaming_tokens: usize,
    /// The share of a decode step's misses that the CPU takes; by measured rates if `None`.
    pub cpu_share: Option<f32>,
    /// The same for the absent experts that a prompt chunk chooses.
    pub prompt_cpu_share: Option<f32>,
    pub threads: Option<usize>,
    /// The most tasks that a phase of the CPU's work is cut into.
    pub pool_tasks: Option<usize>,
    /// In decode, fetches the experts that the next layer is likely to choose.
    pub guesses: bool,
    /// Queues a decode step whole. Its kernels wait this long for each answer of the host.
    pub run_ahead: Option<Duration>,
}

impl Offload {
    /// Whether the CPU may take any of a decode step's misses.
    pub fn shares_decode(&self) -> bool {
        self.cpu_share != Some(0.0)
    }

    /// Whether the CPU may take any of a chunk's absent experts.
    pub fn shares_prompts(&self) -> bool {
        self.prompt_cpu_share != Some(0.0)
    }
}

/// The sizes of an expert cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheFootprint {
    pub pool_bytes: usize,
    /// The smallest pool with which the largest chunk can run.
    pub least_pool_bytes: usize,
    /// Of all routed experts.
    pub expert_bytes: usize,
    /// Of pinned RAM, and the least with which a step can run.
    pub host_bytes: usize,
    pub least_host_bytes: usize,
    /// Experts in a layer.
    pub experts: usize,
    /// How many of them the pool holds while decoding, and during the largest chunk.
    pub slots: usize,
    pub prompt_slots: usize,
    /// How many of them RAM holds, and how many of the others stay in slots.
    pub homes: usize,
    pub anchors: usize,
}

impl CacheFootprint {
    /// The caches of two cards as one: their bytes together, and the counts of the layers that have the fewest.
    pub fn and(self, other: CacheFootprint) -> CacheFootprint {
        CacheFootprint {
            pool_bytes: self.pool_bytes + other.pool_bytes,
            least_pool_bytes: self.least_pool_bytes + other.least_pool_bytes,
            expert_bytes: self.expert_bytes + other.expert_bytes,
            host_bytes: self.host_bytes + other.host_bytes,
            least_host_bytes: self.least_host_bytes + other.least_host_bytes,
            ..if (self.homes + self.anchors, self.slots) <= (other.homes + other.anchors, other.slots) {
                self
            } else {
                other
            }
        }
    }

    /// A layer's experts that are only in their file, while decoding.
    pub fn on_disk(&self) -> usize {
        self.experts - self.homes - self.anchors
    }
}

/// What an expert cache has done. An expert that several rows of a decode step choose is one use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Uses in decode steps: found in VRAM, fetched over the link, and computed by the CPU.
    pub hits: u64,
    pub link_misses: u64,
    pub cpu_misses: u64,
    /// Experts that the CPU multiplied for prompt chunks.
    pub prompt_cpu_experts: u64,
    /// Experts' bytes that went over the link.
    pub prompt_bytes: u64,
    pub decode_bytes: u64,
    /// Experts' bytes that were asked of their file.
    pub disk_bytes: u64,
}

impl Traffic {
    pub fn misses(&self) -> u64 {
        self.link_misses + self.cpu_misses
    }

    pub fn hit_rate(&self) -> Option<f64> {
        fraction(self.hits, self.hits + self.misses())
    }

    /// Of the misses.
    pub fn cpu_share(&self) -> Option<f64> {
        fraction(self.cpu_misses, self.misses())
    }

    fn combine(self, other: Traffic, combine: fn(u64, u64) -> u64) -> Traffic {
        Traffic {
            hits: combine(self.hits, other.hits),
            link_misses: combine(self.link_misses, other.link_misses),
            cpu_misses: combine(self.cpu_misses, other.cpu_misses),
            prompt_cpu_experts: combine(self.prompt_cpu_experts, other.prompt_cpu_experts),
            prompt_bytes: combine(self.prompt_bytes, other.prompt_bytes),
            decode_bytes: combine(self.decode_bytes, other.decode_bytes),
            disk_bytes: combine(self.disk_bytes, other.disk_bytes),
        }
    }
}

fn fraction(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, other: Traffic) {
        *self = self.combine(other, |sum, more| sum + more);
    }
}

impl Sub for Traffic {
    type Output = Traffic;

    fn sub(self, earlier: Traffic) -> Traffic {
        self.combine(earlier, |now, then| now - then)
    }
}
