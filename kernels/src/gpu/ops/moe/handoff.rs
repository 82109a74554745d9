//! The kernels by which a decode step gives its routing to the expert cache, and takes the experts from it.

use super::cached::{CachedLayer, LayerShape, expert_table};
use super::mailbox::{Choice, Mailbox, Placement, Progress, Signals};
use crate::Result;
use crate::backend::{Stage, Work};
use crate::gpu::abi::{Epilogue, Ptr, Rows, device_structs};
use crate::gpu::jit::family;
use crate::gpu::ops::builder::Builder;
use crate::gpu::ops::gemv::THREADS;
use crate::gpu::ops::gemv::router_parts::RouterParts;
use crate::gpu::ops::step::{self, Constants, Grid, Step};
use crate::network::Experts;

family!(HANDOFF = "moe/handoff.cu", {
    announce(AnnounceArgs), take_placements(TakePlacementsArgs), fetch(FetchArgs), add_results(AddResultsArgs)
});

/// So many blocks have a megabyte on its way, which fills the link.
const FETCH_BLOCKS: usize = 32;

device_structs! {
    struct Wait {
        signals: Ptr<Signals>,
        /// Of `served`.
        stage: u32,
        /// How long the card waits before it gives the step up.
        milliseconds: u32,
    }

    struct AnnounceArgs {
        /// In f32.
        source: Rows,
        logits: Ptr<f32>,
        router: RouterParts,
        choices: Ptr<Choice>,
        /// `[rows, chosen]`, in VRAM.
        chosen: Ptr<i32>,
        inputs: Ptr<f32>,
        signals: Ptr<Signals>,
        experts: i32,
        /// For each row.
        guesses: i32,
        layer: u32,
    }

    struct TakePlacementsArgs {
        offered: Wait,
        placed: Wait,
        offers: Ptr<u64>,
        chosen: Ptr<i32>,
        placements: Ptr<Placement>,
        copy: Ptr<Placement>,
        table: Ptr<u64>,
        /// Gets one of the kernels' `Results`.
        results: Ptr<u64>,
        /// Of an expert's three matrices.
        offsets: [u64; 3],
        count: i32,
        experts: i32,
        fetch_follows: bool,
    }

    struct FetchArgs {
        placements: Ptr<Placement>,
        count: i32,
        /// Of 16 bytes in an expert.
        pieces: u32,
    }

    struct AddResultsArgs {
        wait: Wait,
        /// As `take_placements` left it. The first block to arrive tells the others here when the host has signalled.
        state: Ptr<u64>,
        results: Ptr<f32>,
        epilogue: Epilogue,
    }
}

fn wait(layer: CachedLayer, progress: Progress) -> Wait {
    let milliseconds = layer.offload.run_ahead.unwrap_or_default().as_millis() as u32;
    Wait { signals: layer.mailbox.signals, stage: progress.served(layer.index), milliseconds }
}

fn results_state(builder: &mut Builder) -> Ptr<u64> {
    builder.resources.named("state of results", 1)
}

/// After these launches the layer's table has the address of every expert that was chosen.
pub fn place_experts(
    builder: &mut Builder,
    op: &Experts,
    layer: CachedLayer,
    source: Rows,
    logits: Ptr<f32>,
    router: RouterParts,
    constants: Constants,
) -> Result<()> {
    let Mailbox { choices, offers, inputs, placements, signals, .. } = *layer.mailbox;
    let (shape, count, buffer) = (LayerShape::of(op), builder.rows * op.chosen, layer.index % 2);
    let (experts, chosen) = (shape.experts as i32, builder.scratch(count));
    let arguments = AnnounceArgs {
        source,
        logits,
        router,
        choices: choices[buffer].on_card(),
        chosen,
        inputs: inputs.on_card(),
        signals,
        experts,
        guesses: shape.guesses() as i32,
        layer: layer.index as u32,
    };
    builder.stage = Stage::ExpertCache;
    let grid = Grid::new([builder.rows, 1 + usize::from(layer.guessing_router.is_some())], THREADS);
    builder.launch((&HANDOFF, "announce"), constants, grid, &arguments, Work::default())?;
    builder.push(Step::Wait(step::Wait::Routed(layer.index)));

    let arguments = TakePlacementsArgs {
        offered: wait(layer, Progress::Offered),
        placed: wait(layer, Progress::Placed),
        offers: offers[buffer].on_card(),
        chosen,
        placements: placements.on_card(),
        copy: builder.scratch(count),
        table: expert_table(builder.resources, builder.op, op),
        results: results_state(builder),
        offsets: shape.offsets.map(|offset| offset as u64),
        count: count as i32,
        experts,
        fetch_follows: layer.offload.run_ahead.is_some(),
    };
    builder.launch((&HANDOFF, "take_placements"), constants, Grid::new([1], 256), &arguments, Work::default())?;
    if !arguments.fetch_follows {
        return Ok(());
    }
    builder.stage = Stage::Link;
    let arguments = FetchArgs { placements: arguments.copy, count: count as i32, pieces: (shape.bytes / 16) as u32 };
    let grid = Grid::new([builder.target.sm_count.clamp(1, FETCH_BLOCKS)], 512);
    builder.launch((&HANDOFF, "fetch"), constants, grid, &arguments, Work::default())
}

/// Adds the experts that the CPU took, if it may take any, to where the card's have gone.
pub fn add_cpu_results(
    builder: &mut Builder,
    layer: CachedLayer,
    epilogue: Epilogue,
    constants: Constants,
) -> Result<()> {
    if !layer.offload.shares_decode() {
        return Ok(());
    }
    let arguments = AddResultsArgs {
        wait: wait(layer, Progress::Multiplied),
        state: results_state(builder),
        results: layer.mailbox.results.on_card(),
        epilogue: Epilogue { adds: true, ..epilogue },
    };
    builder.stage = Stage::CpuExperts;
    let grid = Grid::new([(epilogue.width as usize).div_ceil(256), builder.rows], 256);
    builder.launch((&HANDOFF, "add_results"), constants, grid, &arguments, Work::default())
}
