//! The memory that a vision encoder borrows while it runs.

use std::sync::Arc;

use crate::Result;
use crate::backend::PrefillPath;
use crate::gpu::driver::Address;
use crate::gpu::memory::Memory;
use crate::gpu::ops::encoder::{self, EncoderPlan, EncoderStage};
use crate::gpu::ops::{BorrowedScratch, Builder, Pass, Resources, Target};
use crate::network::{Encoder, TokenGrid};

pub struct EncoderLayout {
    encoder: Arc<Encoder>,
    /// Sized for the largest image.
    memory: Memory,
    slot_bytes: usize,
    /// Of all stages.
    pub cargo_bytes: usize,
}

impl EncoderLayout {
    /// For images of up to `most_tokens`, by a dry run, whose plan it gives too.
    pub fn new(
        encoder: Arc<Encoder>,
        most_tokens: usize,
        resources: &mut Resources,
        target: Target,
    ) -> Result<(EncoderLayout, EncoderPlan)> {
        let largest = TokenGrid { rows: 1, columns: most_tokens };
        let mut layout = EncoderLayout { encoder, memory: Memory::new(false), slot_bytes: 0, cargo_bytes: 0 };
        let sizes = Vec::from_iter(layout.plan(largest, resources, target)?.stages.iter().map(EncoderStage::bytes));
        (layout.cargo_bytes, layout.slot_bytes) = (sizes.iter().sum(), sizes.into_iter().max().unwrap_or(0));
        layout.plan(largest, resources, target).map(|plan| (layout, plan))
    }

    pub fn bytes(&self) -> usize {
        self.memory.bytes()
    }

    /// `address` has room for [`EncoderLayout::bytes`].
    pub fn plan_at(
        &mut self,
        address: Address,
        grid: TokenGrid,
        resources: &mut Resources,
        target: Target,
    ) -> Result<EncoderPlan> {
        self.memory.lay_out(address);
        self.plan(grid, resources, target)
    }

    /// Launchers take their scratch from what a chunk has borrowed, so this memory stands in for that meanwhile.
    fn plan(&mut self, grid: TokenGrid, resources: &mut Resources, target: Target) -> Result<EncoderPlan> {
        let (rows, pass) = (grid.patches(), Pass::Prompt { start: 0, prefill_path: PrefillPath::default(), tail: 0 });
        let old = resources.borrowed.replace(BorrowedScratch { rows, memory: std::mem::take(&mut self.memory) });
        let plan =
            encoder::plan(&mut Builder::new(resources, target, 0, pass, rows), &self.encoder, grid, self.slot_bytes);
        self.memory = std::mem::replace(&mut resources.borrowed, old).expect("it was just set").memory;
        plan
    }
}
