//! What a layer's launches know of the expert cache.

use super::mailbox::Mailbox;
use crate::backend::Offload;
use crate::gpu::abi::Ptr;
use crate::gpu::driver::ALIGNMENT;
use crate::gpu::driver::Address;
use crate::gpu::memory::{Key, Kind};
use crate::gpu::ops::builder::Builder;
use crate::gpu::ops::resources::{Resources, Weights};
use crate::network::{Experts, Gated, Matrix};

#[derive(Clone, Copy)]
pub struct CachedLayer<'a> {
    /// Among the cache's layers.
    pub index: usize,
    pub offload: &'a Offload,
    pub mailbox: &'a Mailbox,
    /// The next layer's router, if it is to guess that layer's experts from this one's input.
    pub guessing_router: Option<&'a Matrix>,
}

/// One layer's experts. An expert is its gate, up and down matrices in a row, in pinned RAM as in VRAM.
#[derive(Clone, Copy, Debug)]
pub struct LayerShape {
    pub experts: usize,
    pub chosen: usize,
    /// Of the three matrices in an expert.
    pub offsets: [usize; 3],
    pub bytes: usize,
}

impl LayerShape {
    pub fn of(op: &Experts) -> LayerShape {
        let Gated { gate, up, down } = &op.routed;
        let [gate, up, down] = [gate, up, down].map(|stack| stack.expert_bytes().next_multiple_of(ALIGNMENT));
        LayerShape {
            experts: op.router.rows,
            chosen: op.chosen,
            offsets: [0, gate, gate + up],
            bytes: gate + up + down,
        }
    }

    /// How many of its likeliest experts a row's guess names. A warp lists them.
    pub fn guesses(&self) -> usize {
        (2 * self.chosen).min(self.experts).min(32)
    }
}

/// `[3, experts]` addresses, through which kernels find the gate, up and down matrices of the operation at `place`.
pub fn expert_table(resources: &mut Resources, place: usize, op: &Experts) -> Ptr<Address> {
    let bytes = 3 * op.router.rows * size_of::<Address>();
    Ptr::new(resources.memory.place(Key::OfOp("expert table", place), Kind::Scratch, bytes, || None))
}

/// The tables of the gate, up and down matrices.
pub fn routed_weights(builder: &mut Builder, op: &Experts, cached: Option<CachedLayer>) -> [Weights; 3] {
    let Gated { gate, up, down } = &op.routed;
    if cached.is_none() {
        return [gate, up, down].map(|stack| builder.resources.stack(stack));
    }
    let table = expert_table(builder.resources, builder.op, op);
    [(0, gate), (1, up), (2, down)].map(|(part, stack)| Weights {
        address: table.skip(part * stack.count).cast(),
        format: stack.format,
        rows: stack.rows,
        columns: stack.columns,
    })
}
