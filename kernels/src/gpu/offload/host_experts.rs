//! The experts in RAM.

use std::num::NonZero;
use std::sync::Arc;
use std::{slice, thread};

use super::readers::{Piece, Readers};
use crate::Result;
use crate::gpu::driver::{Address, Driver};
use crate::gpu::ops::moe::LayerShape;
use crate::gpu::upload::MOST_THREADS;
use crate::network::{Bytes, Gated, Stack, Storage};

struct Pinned {
    address: Address,
    length: usize,
    _owner: Arc<dyn Driver>,
}

impl Storage for Pinned {
    fn bytes(&self) -> &[u8] {
        // SAFETY: all of it was written at load, a home is written again only while nothing reads it, and its owner is
        // kept alive.
        unsafe { slice::from_raw_parts(self.address as *const u8, self.length) }
    }
}

/// One layer's experts.
pub struct HostExperts {
    pub shape: LayerShape,
    /// As the network has them.
    pub stacks: Gated<Stack>,
    /// Of pinned RAM: each holds a whole expert, and they follow each other.
    pub homes: usize,
    first_home: Address,
}

impl HostExperts {
    /// With no homes yet.
    pub fn new(shape: LayerShape, stacks: &Gated<Stack>) -> HostExperts {
        HostExperts { shape, stacks: stacks.clone(), homes: 0, first_home: 0 }
    }

    pub fn home_address(&self, home: usize) -> Address {
        assert!(home < self.homes, "the layer has {} homes", self.homes);
        self.first_home + (home * self.shape.bytes) as Address
    }

    pub fn houses(&self, address: Address) -> bool {
        (self.first_home..self.first_home + (self.homes * self.shape.bytes) as Address).contains(&address)
    }

    /// The reads that bring a whole expert to `address`.
    pub fn pieces(&self, expert: usize, address: Address) -> [Piece; 3] {
        let (LayerShape { offsets, bytes, .. }, Gated { gate, up, down }) = (self.shape, &self.stacks);
        let ends = [offsets[1], offsets[2], bytes];
        std::array::from_fn(|part| Piece {
            from: [gate, up, down][part].expert(expert).bytes,
            to: address + offsets[part] as Address,
            room: ends[part] - offsets[part],
        })
    }

    /// The stacks in which an expert's number is its home.
    pub fn housed_stacks(&self, owner: &Arc<dyn Driver>) -> Gated<Stack> {
        let (LayerShape { offsets, bytes: stride, .. }, Gated { gate, up, down }) = (self.shape, &self.stacks);
        if self.homes == 0 {
            return self.stacks.clone();
        }
        let length = self.homes * stride;
        let pinned = Bytes::new(Arc::new(Pinned { address: self.first_home, length, _owner: owner.clone() }));
        let housed =
            |stack: &Stack, start| Stack { bytes: pinned.slice(start..length), stride, count: self.homes, ..*stack };
        Gated { gate: housed(gate, offsets[0]), up: housed(up, offsets[1]), down: housed(down, offsets[2]) }
    }
}

/// Pins `homes` for each layer, and reads its first experts into them. A layer for which the system refuses gets none,
/// which is slower but as right.
pub fn house_all(hosts: &mut [HostExperts], homes: usize, driver: &dyn Driver, readers: &Readers) -> Result<()> {
    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(MOST_THREADS);
    let (layers, each) = (hosts.len(), hosts.len().div_ceil(threads).max(1));
    let house = |host: &mut HostExperts| -> Result<Vec<_>> {
        let homes = homes.min(host.shape.experts);
        if homes > 0 {
            (host.first_home, host.homes) = (driver.allocate_pinned(homes * host.shape.bytes)?, homes);
        }
        // SAFETY: the homes are new, and are not used before the readings have been waited for.
        Ok((0..homes).map(|expert| unsafe { readers.read(host.pieces(expert, host.home_address(expert))) }).collect())
    };
    let outcomes: Vec<_> = thread::scope(|scope| {
        let start = |hosts| scope.spawn(|| <[_]>::iter_mut(hosts).map(&house).collect::<Vec<_>>());
        let workers: Vec<_> = hosts.chunks_mut(each).map(start).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("a loading thread panicked")).collect()
    });
    let refusals: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
    if let Some(cause) = refusals.first() {
        let count = refusals.len();
        tracing::warn!("{cause}: the experts of {count} of {layers} layers are read from their file, which is slower");
    }
    let readings = || outcomes.iter().flatten().flatten();
    readings().try_for_each(|reading| reading.wait()).inspect_err(|_| readings().for_each(|reading| reading.cancel()))
}
