//! Where things lie in the cache's pool, and how its RAM is spent. Pure.
//!
//! From the pool's bottom: rows of slots, each with one slot for every layer; the landing zone, for experts that a step needs
//! and that get no slot; and at the top a prompt chunk's scratch. So a larger chunk takes the last rows.

use std::ops::Range;

use crate::backend::{CacheFootprint, MAX_DECODE_ROWS, Offload};
use crate::gpu::driver::ALIGNMENT;
use crate::gpu::ops::moe::LayerShape;
use crate::gpu::plan::cached_ops;
use crate::network::Network;

#[derive(Clone, Debug)]
pub struct Layout {
    pub layers: Vec<LayerShape>,
    pub pool_bytes: usize,
    host_bytes: usize,
    streaming_tokens: usize,
    /// Whether a chunk guesses the next layer's experts.
    guesses: bool,
}

/// In experts. `homes.rs` explains the words.
#[derive(Clone, Copy, Debug)]
pub struct HostLayout {
    /// For each layer.
    pub homes: usize,
    pub anchors: usize,
    /// For all layers together: on their way from the file.
    pub transit: usize,
}

impl Layout {
    pub fn new(network: &Network, offload: &Offload) -> Layout {
        Layout {
            layers: cached_ops(network).map(|(_, op)| LayerShape::of(op)).collect(),
            pool_bytes: offload.pool_bytes / ALIGNMENT * ALIGNMENT,
            host_bytes: offload.host_bytes,
            streaming_tokens: offload.streaming_tokens.max(MAX_DECODE_ROWS + 1),
            guesses: offload.guesses,
        }
    }

    /// Whether a chunk uses so many experts that all are worth sending before their router has run.
    pub fn streams_all(&self, tokens: usize) -> bool {
        tokens >= self.streaming_tokens
    }

    /// Whether it sends any so: all, or those that it guesses.
    pub fn streams(&self, tokens: usize) -> bool {
        self.streams_all(tokens) || self.guesses && tokens > MAX_DECODE_ROWS
    }

    pub fn most(&self, of_layer: impl Fn(&LayerShape) -> usize) -> usize {
        self.layers.iter().map(of_layer).max().unwrap_or(0)
    }

    /// Where a layer's slot lies in a row; for the layer after the last, a row's length.
    pub fn column(&self, layer: usize) -> usize {
        self.layers[..layer].iter().map(|layer| layer.bytes).sum()
    }

    pub fn row_bytes(&self) -> usize {
        self.column(self.layers.len())
    }

    /// The landing zone for a step of `tokens`, with `slots` for each layer.
    pub fn landing(&self, tokens: usize, slots: usize) -> Range<usize> {
        let absent = |layer: &LayerShape| layer.experts.saturating_sub(slots);
        let bytes = if self.streams(tokens) {
            // A layer gets what was guessed and what was chosen.
            let most =
                |layer: &LayerShape| if self.streams_all(tokens) { usize::MAX } else { 2 * tokens * layer.chosen };
            // Half of the next layer arrives while this one is multiplied, and the rest during the dense work between.
            self.most(|layer| (3 * absent(layer).min(most(layer))).div_ceil(2) * layer.bytes)
        } else {
            self.most(|layer| absent(layer).min(tokens.max(MAX_DECODE_ROWS) * layer.chosen) * layer.bytes)
        };
        let start = slots * self.row_bytes();
        start..start + bytes
    }

    /// The most slots for each layer that leave room for a step of `tokens` and its scratch.
    pub fn slots(&self, tokens: usize, scratch_bytes: usize) -> Option<usize> {
        let fits = |&slots: &usize| self.landing(tokens, slots).end + scratch_bytes <= self.pool_bytes;
        (0..=self.most(|layer| layer.experts).min(self.pool_bytes / self.row_bytes().max(1))).rev().find(fits)
    }

    /// With as many homes as fit.
    pub fn host(&self) -> HostLayout {
        let (experts, slots) = (self.most(|layer| layer.experts), self.slots(MAX_DECODE_ROWS, 0).unwrap_or(0));
        // Misses and prefetches need slots whose experts may be replaced at once.
        let most_anchors = slots - (slots / 8).max(self.most(|layer| 2 * layer.chosen).min(slots.div_ceil(2)));
        let with_homes = |homes: usize| {
            let anchors = most_anchors.min(experts - homes);
            // A chunk reads the next layer's while it still has all of one layer's.
            HostLayout { homes, anchors, transit: self.least_host().transit + experts - homes - anchors }
        };
        let fits = |host: &HostLayout| self.bytes_of(*host) <= self.host_bytes;
        (0..=experts).rev().map(with_homes).find(fits).unwrap_or(self.least_host())
    }

    /// Room for all that a decode step's layer may miss.
    fn least_host(&self) -> HostLayout {
        let transit = self.most(|layer| layer.experts.min(MAX_DECODE_ROWS * layer.chosen));
        HostLayout { homes: 0, anchors: 0, transit }
    }

    fn bytes_of(&self, HostLayout { homes, transit, .. }: HostLayout) -> usize {
        let housed: usize = self.layers.iter().map(|layer| homes.min(layer.experts) * layer.bytes).sum();
        housed + transit * self.most(|layer| layer.bytes)
    }

    pub fn footprint(&self, chunk: usize, scratch_bytes: usize) -> CacheFootprint {
        let host = self.host();
        CacheFootprint {
            pool_bytes: self.pool_bytes,
            least_pool_bytes: self.landing(chunk, 0).end + scratch_bytes,
            expert_bytes: self.layers.iter().map(|layer| layer.experts * layer.bytes).sum(),
            host_bytes: self.bytes_of(host),
            least_host_bytes: self.bytes_of(self.least_host()),
            homes: host.homes,
            anchors: host.anchors,
            experts: self.most(|layer| layer.experts),
            slots: self.slots(MAX_DECODE_ROWS, 0).unwrap_or(0),
            prompt_slots: self.slots(chunk, scratch_bytes).unwrap_or(0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_step_up_to_the_largest_chunk_fits_in_the_least_pool_and_wastes_no_row() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let experts = random.usize(1..=512);
            let chosen = random.usize(1..=experts.min(32));
            let layers = (0..random.usize(1..50)).map(|_| LayerShape {
                experts,
                chosen,
                offsets: [0; 3],
                bytes: ALIGNMENT * random.usize(1..10_000),
            });
            let mut layout = Layout {
                layers: layers.collect(),
                pool_bytes: 0,
                host_bytes: random.usize(..1 << 34),
                streaming_tokens: 1024,
                guesses: random.bool(),
            };
            let (chunk, token_bytes) = (random.usize(1..5000), ALIGNMENT * random.usize(..2000));
            let least = layout.footprint(chunk, chunk * token_bytes).least_pool_bytes;
            layout.pool_bytes = least + if random.bool() { 0 } else { random.usize(..1 << 33) };

            let sizes = layout.footprint(chunk, chunk * token_bytes);
            assert!(sizes.host_bytes <= layout.host_bytes.max(sizes.least_host_bytes));
            assert!(sizes.anchors < sizes.slots.max(1) && sizes.homes + sizes.anchors <= experts);
            assert_eq!(sizes.homes == experts, sizes.expert_bytes + sizes.least_host_bytes <= layout.host_bytes);

            let tokens = random.usize(1..=chunk);
            let slots = layout.slots(tokens, tokens * token_bytes).unwrap();
            let (landing, room) = (layout.landing(tokens, slots), layout.pool_bytes - tokens * token_bytes);
            assert!(landing.end <= room);
            assert!(slots == experts || layout.landing(tokens, slots + 1).end > room);
            for layer in &layout.layers {
                let routers = 1 + usize::from(layout.streams(tokens));
                let needed =
                    if layout.streams_all(tokens) { experts } else { routers * tokens * chosen }.min(experts - slots);
                assert!(slots * layout.row_bytes() <= landing.start && needed * layer.bytes <= landing.len());
            }
        }
    }
}
