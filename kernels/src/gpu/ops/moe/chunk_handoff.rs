//! A prompt chunk behind the expert cache: where its experts lie, and the way of its rows to the CPU's experts and back.

use super::cached::{CachedLayer, LayerShape, expert_table};
use super::mailbox::Placement;
use crate::Result;
use crate::backend::{Stage, Work};
use crate::gpu::abi::{Ptr, Rows, device_structs};
use crate::gpu::jit::family;
use crate::gpu::ops::builder::Builder;
use crate::gpu::ops::gemm::Groups;
use crate::gpu::ops::step::{Grid, Label, Launch, Step, Wait};
use crate::gpu::ops::target::require;
use crate::network::Op;

family!(CHUNK_HANDOFF = "moe/chunk_handoff.cu", {
    take_places(PlacesArgs), keep_experts(PlacesArgs), give_inputs(ChunkRowsArgs), take_results(ChunkRowsArgs)
});

/// Blocks that share the copy of an expert.
const KEEP_BLOCKS: usize = 4;

device_structs! {
    struct PlacesArgs {
        on_host: Ptr<Placement>,
        on_card: Ptr<Placement>,
        table: Ptr<u64>,
        /// Of an expert's three matrices.
        offsets: [u64; 3],
        experts: i32,
        /// Of 16 bytes in an expert.
        pieces: u32,
    }

    struct ChunkRowsArgs {
        places: Ptr<u32>,
        assignments: Ptr<i32>,
        on_card: Rows,
        on_host: Rows,
        chosen: i32,
        /// Of the results on the card.
        scale: f32,
    }
}

/// Comes after the routing, and before the experts are multiplied. `inputs` has a row for each token.
pub fn give_inputs(builder: &mut Builder, layer: CachedLayer, groups: Groups, inputs: Rows) -> Result<()> {
    builder.push(Step::Wait(Wait::Routed(layer.index)));
    place(builder, "take_places", layer, Grid::new([1], 256))?;
    pass_rows(builder, "give_inputs", layer, groups, inputs, layer.mailbox.chunk.inputs.on_card(), 1.0)?;
    builder.push(Step::Wait(Wait::Given(layer.index)));
    Ok(())
}

/// Comes after the card's experts. `results` has a row for each assignment, times `scale`.
pub fn take_results(
    builder: &mut Builder,
    layer: CachedLayer,
    groups: Groups,
    results: Rows,
    scale: f32,
) -> Result<()> {
    place(builder, "keep_experts", layer, Grid::new([groups.experts, KEEP_BLOCKS], 256))?;
    builder.push(Step::Wait(Wait::Multiplied(layer.index)));
    pass_rows(builder, "take_results", layer, groups, results, layer.mailbox.chunk.results.on_card(), scale)
}

fn place(builder: &mut Builder, kernel: &'static str, layer: CachedLayer, grid: Grid) -> Result<()> {
    let network = builder.resources.network.clone();
    let Op::Experts(op) = &network.body[builder.op] else { unreachable!("a cached layer is experts of the body") };
    let shape = LayerShape::of(op);
    let arguments = PlacesArgs {
        on_host: layer.mailbox.expert_places.on_card(),
        on_card: builder.resources.named("places of experts", shape.experts),
        table: expert_table(builder.resources, builder.op, op),
        offsets: shape.offsets.map(|offset| offset as u64),
        experts: shape.experts as i32,
        pieces: (shape.bytes / 16) as u32,
    };
    let label = Label::new(Stage::ExpertCache, builder.op, Work::default());
    builder.launch_labelled((&CHUNK_HANDOFF, kernel), &[], grid, &arguments, label)
}

fn pass_rows(
    builder: &mut Builder,
    kernel: &'static str,
    layer: CachedLayer,
    groups: Groups,
    on_card: Rows,
    on_host: Ptr<f32>,
    scale: f32,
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
        scale,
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
