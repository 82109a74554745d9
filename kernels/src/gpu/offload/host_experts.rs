//! The experts in RAM, and their way to the card.

use std::num::NonZero;
use std::sync::Arc;
use std::{ptr, slice, thread};

use crate::Result;
use crate::gpu::driver::{Address, Driver, Stream};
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
        // SAFETY: all of it was written before this was made, nothing writes it later, and its owner is kept alive.
        unsafe { slice::from_raw_parts(self.address as *const u8, self.length) }
    }
}

/// One layer's experts.
pub struct HostExperts {
    pub shape: LayerShape,
    pub stacks: Gated<Stack>,
    /// The same memory as `stacks`, if that is pinned: whole experts, one after another.
    pinned: Option<Bytes>,
}

impl HostExperts {
    pub fn new(shape: LayerShape, stacks: &Gated<Stack>) -> HostExperts {
        HostExperts { shape, stacks: stacks.clone(), pinned: None }
    }

    /// If not, sending holds up the host for about as long as the transfer takes.
    pub fn is_pinned(&self) -> bool {
        self.pinned.is_some()
    }

    /// Where kernels can read the whole expert.
    pub fn pinned_address(&self, expert: usize) -> Option<Address> {
        self.pinned.as_ref().map(|pinned| pinned[expert * self.shape.bytes..].as_ptr() as Address)
    }

    fn pin(&mut self, driver: &Arc<dyn Driver>) -> Result<()> {
        let LayerShape { experts, offsets, bytes: stride, .. } = self.shape;
        let (address, length) = (driver.allocate_pinned(experts * stride)?, experts * stride);
        let Gated { gate, up, down } = &mut self.stacks;
        let (stacks, ends) = ([gate, up, down], [offsets[1], offsets[2], stride]);
        for ((stack, start), end) in stacks.iter().zip(offsets).zip(ends) {
            for expert in 0..experts {
                let (from, to) = (stack.expert(expert).bytes, (address as usize + expert * stride + start) as *mut u8);
                // SAFETY: the shape gives this matrix `start..end` of each expert, which is no less than its bytes.
                unsafe {
                    ptr::copy_nonoverlapping(from.as_ptr(), to, from.len());
                    to.add(from.len()).write_bytes(0, end - start - from.len());
                }
            }
            stack.bytes.release();
        }
        let pinned = Bytes::new(Arc::new(Pinned { address, length, _owner: driver.clone() }));
        for (stack, start) in stacks.into_iter().zip(offsets) {
            (stack.bytes, stack.stride) = (pinned.slice(start..length), stride);
        }
        self.pinned = Some(pinned);
        Ok(())
    }

    /// Queues a copy of each expert to its address; of neighbours on both sides, as one.
    ///
    /// # Safety
    /// Each address has room for an expert, and nothing else uses that until the stream has been waited for.
    pub unsafe fn send(&self, driver: &dyn Driver, stream: Stream, moves: &[(usize, Address)]) -> Result<()> {
        let LayerShape { offsets, bytes, .. } = self.shape;
        // SAFETY: the caller vouches for the addresses, and the experts never change.
        let send = |to: Address, from: &[u8]| unsafe { driver.send(stream, to, from) };
        let Some(pinned) = &self.pinned else {
            let Gated { gate, up, down } = &self.stacks;
            return moves.iter().try_for_each(|&(expert, to)| {
                let mut parts = [gate, up, down].into_iter().zip(offsets);
                parts.try_for_each(|(stack, offset)| send(to + offset as Address, &stack.expert(expert).bytes))
            });
        };
        let mut runs = moves.chunk_by(|&(expert, to), &next| next == (expert + 1, to + bytes as Address));
        runs.try_for_each(|run| send(run[0].1, &pinned[run[0].0 * bytes..][..run.len() * bytes]))
    }
}

/// Pins as many layers as the system allows. The others stay where they are, which is slower but as right.
pub fn pin_all(hosts: &mut [HostExperts], driver: &Arc<dyn Driver>) {
    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(MOST_THREADS);
    let (layers, each) = (hosts.len(), hosts.len().div_ceil(threads).max(1));
    let refusals: Vec<_> = thread::scope(|scope| {
        let pin =
            |hosts: &mut [HostExperts]| hosts.iter_mut().filter_map(|host| host.pin(driver).err()).collect::<Vec<_>>();
        let workers: Vec<_> = hosts.chunks_mut(each).map(|hosts| scope.spawn(move || pin(hosts))).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("a loading thread panicked")).collect()
    });
    if let Some(cause) = refusals.first() {
        let count = refusals.len();
        tracing::warn!(
            "{cause}: the experts of {count} of {layers} layers are not pinned, so they reach the card slowly"
        );
    }
}
