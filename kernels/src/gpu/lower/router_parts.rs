//! A small router whose matmul the projection before it makes, in a decode step of one row: see `router_parts.cuh`.

use super::Lowering;
use crate::gpu::abi::{Ptr, Scaling, device_structs};
use crate::gpu::memory::Key;
use crate::network::{Op, Output, Project};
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
    pub fn constants(&self) -> [(&'static str, usize); 2] {
        [("ROUTER_PARTS", self.count as usize), ("PARTED_EXPERTS", (self.experts as usize).next_multiple_of(32))]
    }
}

impl Lowering<'_> {
    /// Those that the projection's blocks can make for the next operation. A shared expert would still need the launch.
    pub(super) fn router_parts_of(&mut self, op: &Project) -> Option<RouterParts> {
        let network = self.program.network.clone();
        let (Op::Experts(next), [(_, Output::Add { buffer, .. })]) = (network.body.get(self.op + 1)?, &op.products[..])
        else {
            return None;
        };
        let (experts, columns) = (next.router.rows, next.router.columns);
        let count = self.program.sm_count.min(columns);
        let fits = experts <= MOST_EXPERTS && count <= MOST_PARTS && columns <= count * MOST_COLUMNS_IN_A_PART;
        let suits = *buffer == next.input.buffer && next.shared.is_none() && next.router.format == Format::F32;
        (self.rows == 1 && fits && suits).then(|| RouterParts {
            weights: self.program.matrix(&next.router).address.cast(),
            norm: self.scaling(next.input.norm.as_ref()),
            parts: self.program.zeros(Key::OfOp("router parts", count), (MOST_EXPERTS + 1) * MOST_PARTS),
            count: count as i32,
            experts: experts as i32,
            columns: columns as i32,
        })
    }
}
