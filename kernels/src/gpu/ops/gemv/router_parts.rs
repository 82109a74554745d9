//! A small router with no launch of its own, in a decode step of one row. Each block of the projection before it
//! multiplies the values that it has made, and the experts' kernels add up those parts.

use crate::gpu::abi::{Ptr, Scaling, device_structs};
use crate::gpu::memory::Key;
use crate::gpu::ops::builder::Builder;
use crate::gpu::ops::target::Target;
use crate::network::{Experts, Matrix};
use crate::quant::Format;

/// Beyond these, adding up the parts would take more registers than the experts' kernels have left.
const MOST_EXPERTS: usize = 64;
const MOST_PARTS: usize = 192;

const MOST_COLUMNS_IN_A_PART: usize = 32;

device_structs! {
    /// By default, the router has a launch of its own.
    #[derive(Default)]
    struct RouterParts {
        /// `[experts, columns]`.
        weights: Ptr<f32>,
        norm: Scaling,
        parts: Ptr<f32>,
        count: i32,
        experts: i32,
        columns: i32,
    }
}

impl RouterParts {
    /// Whether a router is small enough.
    pub fn fit(target: Target, router: &Matrix) -> bool {
        let count = target.sm_count.min(router.columns);
        let small =
            router.rows <= MOST_EXPERTS && count <= MOST_PARTS && router.columns <= count * MOST_COLUMNS_IN_A_PART;
        small && router.format == Format::F32
    }

    pub fn new(builder: &mut Builder, op: &Experts) -> RouterParts {
        let count = builder.target.sm_count.min(op.router.columns);
        RouterParts {
            weights: builder.resources.matrix(&op.router).address.cast(),
            norm: builder.scaling(op.input.norm.as_ref()),
            parts: builder.resources.zeros(Key::OfOp("router parts", count), (MOST_EXPERTS + 1) * MOST_PARTS),
            count: count as i32,
            experts: op.router.rows as i32,
            columns: op.router.columns as i32,
        }
    }

    pub fn constants(&self) -> [(&'static str, usize); 2] {
        [("ROUTER_PARTS", self.count as usize), ("PARTED_EXPERTS", (self.experts as usize).next_multiple_of(32))]
    }
}
