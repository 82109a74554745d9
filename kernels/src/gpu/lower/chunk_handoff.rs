//! The way of a prompt chunk's rows to the experts that the CPU takes, and back.

use super::gemm::Groups;
use super::{Launch, Lowering, require};
use crate::Result;
use crate::backend::Offload;
use crate::gpu::abi::{Ptr, Rows, device_structs, family};
use crate::gpu::driver::Driver;
use crate::gpu::pinned::{FromCard, ToCard};
use crate::network::Experts;

family!(CHUNK_HANDOFF = "moe/chunk_handoff.cu", { give_inputs(ChunkRowsArgs), take_results(ChunkRowsArgs) });

/// Of the inputs, and of the results: 3,276 of Flash-Next's rows, which is about what 16 cores do while a layer streams.
const MOST_BYTES: usize = 32 << 20;

device_structs! {
    struct ChunkRowsArgs {
        places: Ptr<u32>,
        assignments: Ptr<i32>,
        on_card: Rows,
        on_host: Rows,
        chosen: i32,
    }
}

/// Pinned memory with a row for each token of each of the CPU's experts, expert after expert. It serves each layer in turn.
#[derive(Clone, Copy, Default)]
pub struct ChunkRows {
    /// Where each row is in the card's `[experts, tokens]` lists of assignments.
    pub places: ToCard<u32>,
    /// Before any norm.
    pub inputs: FromCard<f32>,
    /// Not yet weighted.
    pub results: ToCard<f32>,
}

impl ChunkRows {
    /// For a chunk with at most `assignments` in a layer, and rows of at most `width` values.
    pub fn allocate(driver: &dyn Driver, offload: &Offload, assignments: usize, width: usize) -> Result<ChunkRows> {
        if !shares_chunks(offload) {
            return Ok(ChunkRows::default());
        }
        let capacity = (MOST_BYTES / size_of::<f32>() / width).min(assignments);
        Ok(ChunkRows {
            places: ToCard::allocate(driver, capacity)?,
            inputs: FromCard::allocate(driver, capacity * width)?,
            results: ToCard::allocate(driver, capacity * width)?,
        })
    }

    /// In rows; 0 if the CPU takes no part in prompts.
    pub fn capacity(&self) -> usize {
        self.places.capacity()
    }
}

fn shares_chunks(offload: &Offload) -> bool {
    offload.prompt_cpu_share != Some(0.0)
}

impl Lowering<'_> {
    pub(super) fn give_cpu_inputs(&mut self, op: &Experts, groups: Groups) -> Result<()> {
        let inputs = self.buffer(op.input.buffer);
        self.pass_rows("give_inputs", groups, inputs, self.program.mailbox.chunk.inputs.on_card())
    }

    /// `parts` has a row for each assignment.
    pub(super) fn take_cpu_results(&mut self, groups: Groups, parts: Rows) -> Result<()> {
        self.pass_rows("take_results", groups, parts, self.program.mailbox.chunk.results.on_card())
    }

    fn pass_rows(&mut self, entry: &str, groups: Groups, on_card: Rows, on_host: Ptr<f32>) -> Result<()> {
        let shares = self.program.limits.offload.as_ref().is_some_and(shares_chunks) && self.cached_layer().is_some();
        let rows = self.queue.cpu_rows();
        if !shares || rows == 0 {
            return Ok(());
        }
        require(on_card.width % 4 == 0, || format!("experts whose widths 4 divides, not {}", on_card.width))?;
        let arguments = ChunkRowsArgs {
            places: self.program.mailbox.chunk.places.on_card(),
            assignments: groups.assignments,
            on_card,
            on_host: Rows { data: on_host.cast(), width: on_card.width, half: false },
            chosen: groups.outputs_per_input as i32,
        };
        self.launch((&CHUNK_HANDOFF, entry), &[], Launch::new([rows], 256), &arguments)
    }
}
