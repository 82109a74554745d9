//! The way of a prompt chunk's rows to the experts that the CPU takes, and back.

use super::cached::CachedLayer;
use crate::Result;
use crate::backend::{Stage, Work};
use crate::gpu::abi::{Ptr, Rows, device_structs};
use crate::gpu::jit::family;
use crate::gpu::ops::builder::Builder;
use crate::gpu::ops::gemm::Groups;
use crate::gpu::ops::step::{Grid, Label, Launch, Step, Wait};
use crate::gpu::ops::target::require;

family!(CHUNK_HANDOFF = "moe/chunk_handoff.cu", { give_inputs(ChunkRowsArgs), take_results(ChunkRowsArgs) });

device_structs! {
    struct ChunkRowsArgs {
        places: Ptr<u32>,
        assignments: Ptr<i32>,
        on_card: Rows,
        on_host: Rows,
        chosen: i32,
    }
}

/// Comes after the routing, and before the experts are multiplied. `inputs` has a row for each token.
pub fn give_inputs(builder: &mut Builder, layer: CachedLayer, groups: Groups, inputs: Rows) -> Result<()> {
    builder.push(Step::Wait(Wait::Routed(layer.index)));
    pass_rows(builder, "give_inputs", layer, groups, inputs, layer.mailbox.chunk.inputs.on_card())?;
    builder.push(Step::Wait(Wait::Given(layer.index)));
    Ok(())
}

/// Comes after the card's experts. `results` has a row for each assignment.
pub fn take_results(builder: &mut Builder, layer: CachedLayer, groups: Groups, results: Rows) -> Result<()> {
    builder.push(Step::Wait(Wait::Multiplied(layer.index)));
    pass_rows(builder, "take_results", layer, groups, results, layer.mailbox.chunk.results.on_card())
}

fn pass_rows(
    builder: &mut Builder,
    kernel: &'static str,
    layer: CachedLayer,
    groups: Groups,
    on_card: Rows,
    on_host: Ptr<f32>,
) -> Result<()> {
    if !layer.offload.shares_prompts() {
        return Ok(());
    }
    require(on_card.width % 4 == 0, || format!("experts whose widths 4 divides, not {}", on_card.width))?;
    let arguments = ChunkRowsArgs {
        places: layer.mailbox.chunk.places.on_card(),
        assignments: groups.assignments,
        on_card,
        on_host: Rows { data: on_host.cast(), width: on_card.width, half: false },
        chosen: groups.chosen as i32,
    };
    let label = Label::new(Stage::CpuExperts, builder.op, Work::default());
    builder.push(Step::LaunchForCpuRows(Launch::new(
        (&CHUNK_HANDOFF, kernel),
        &[],
        Grid::new([1], 256),
        &arguments,
        label,
    )));
    Ok(())
}
