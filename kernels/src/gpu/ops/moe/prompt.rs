//! A prompt's experts: route in f32, group the tokens by expert, and run each group as tiles of a GEMM.

use super::cached::{CachedLayer, routed_weights};
use super::{chunk_handoff, routing};
use crate::Result;
use crate::backend::{Stage, Work};
use crate::gpu::abi::{Ptr, Rows, device_structs};
use crate::gpu::jit::family;
use crate::gpu::ops::builder::{Builder, Lifetime, Piece};
use crate::gpu::ops::gemm::{self, ExpertTile, ExpertTiling, GemmInput, Groups, Layout, Matmul, NARROW_TILE};
use crate::gpu::ops::row_args::Combine;
use crate::gpu::ops::rows::Forms;
use crate::gpu::ops::step::Grid;
use crate::gpu::ops::{dense, rows};
use crate::network::{Experts, Matrix};

family!(GROUPING = "moe/grouping.cu", { route(RouteArgs), cut_tiles(CutTilesArgs) });

/// Each expert's count has a cache line of its own, since additions to one line take turns.
const COUNTS_APART: usize = 32;

/// The first tokens of a chunk, from which the next layer's experts are guessed. So many show which get the most.
const GUESSING_TOKENS: usize = 1024;

device_structs! {
    struct RouteArgs {
        logits: Ptr<f32>,
        /// Of each assignment.
        weights: Ptr<f32>,
        /// `[experts, tokens]`, filled up to each expert's count.
        assignments: Ptr<i32>,
        counts: Ptr<i32>,
        experts: i32,
        tokens: i32,
        /// The weights are stored times this.
        scale: f32,
    }

    struct CutTilesArgs {
        counts: Ptr<i32>,
        /// Where not null, gets a copy of the counts.
        report: Ptr<u32>,
        tiles: Ptr<ExpertTile>,
        experts: i32,
        tokens: i32,
        tile_tokens: i32,
        /// Every tile but an expert's last has a multiple of this many tokens.
        unit: i32,
        tile_count: i32,
    }
}

/// The prepared input, with the router's logits and the shared expert's.
struct Routed {
    /// In the routed experts' layout.
    input: GemmInput,
    /// In the layout of dense GEMMs, for the shared expert.
    dense_input: GemmInput,
    /// As routers read it.
    exact: GemmInput,
    /// `[tokens, splits, experts]`, to be added up.
    logits: Ptr<f32>,
    splits: usize,
    shared_gate: Ptr<f32>,
}

pub fn prompt(builder: &mut Builder, op: &Experts, cached: Option<CachedLayer>) -> Result<()> {
    let weights = routed_weights(builder, op, cached);
    let tiling = gemm::expert_tiling(builder.target, weights, builder.rows * op.chosen / op.router.rows);
    builder.stage = Stage::Router;
    let shared = op.shared.as_ref().map(|shared| dense::gated_weights(builder, &shared.weights));
    let dense_forms = shared.map(|weights| Forms::of(builder, &weights[..2], 1)).unwrap_or_default();
    // Only a pass of its own makes whole records, and it cannot norm.
    let records = gemm::experts_records(builder.target, &weights[..2], Layout::Int8Whole);
    let layout = if tiling.layout == Layout::Int8 && op.input.norm.is_none() { records } else { tiling.layout };
    let routed = router_logits(builder, op, layout, dense_forms)?;
    let report = cached.map(|layer| layer.mailbox.counts.on_card()).unwrap_or_default();
    let (groups, part_weights) = group(builder, op, &routed, tiling, report)?;
    if let Some(layer) = cached {
        if let Some(router) = layer.guessing_router {
            guess(builder, op, router, &routed, tiling, layer.mailbox.guessed_counts.on_card())?;
        }
        let inputs = builder.buffer(op.input.buffer);
        chunk_handoff::give_inputs(builder, layer, groups, inputs)?;
    }
    builder.stage = Stage::RoutedExperts;
    let parts = dense::gated(builder, routed.input, weights, Some(groups), builder.prefill_path().fused_experts)?;
    builder.stage = Stage::SharedExpert;
    let shared = shared.map(|weights| dense::gated(builder, routed.dense_input, weights, None, true));
    let shared = shared.transpose()?.unwrap_or_default();
    if let Some(layer) = cached {
        chunk_handoff::take_results(builder, layer, groups, parts, dense::scale_of_parts(builder, tiling))?;
    }
    let (epilogue, shared_gate) = (builder.epilogue(&op.output, op.routed.down.rows), routed.shared_gate);
    let combine = Combine {
        parts,
        part_weights,
        shared,
        shared_gate,
        epilogue,
        part_count: op.chosen as i32,
        ..Combine::default()
    };
    builder.pieces.push(Piece::Combine(combine, op.output.buffer()));
    Ok(())
}

/// `layout` is the routed experts', and `dense_forms` are the shared one's.
fn router_logits(builder: &mut Builder, op: &Experts, layout: Layout, dense_forms: Forms) -> Result<Routed> {
    let (extras, tokens, columns) = (gemm::extras(builder.target), builder.rows, op.router.columns);
    // Only `route` adds up splits, so a shared expert's gate cannot have them.
    let small = op.router.rows <= 128 && columns.is_multiple_of(128) && op.shared.is_none();
    let splits = if small && extras.splits_small_matrices { 4 } else { 1 };
    let logits = builder.scratch_rows(Lifetime::Op, tokens * splits, op.router.rows, false);
    let mut matmuls = vec![Matmul::new(builder.resources.exact_matrix(&op.router), logits)];
    let mut shared_gate = Rows::default();
    if let Some(gate) = op.shared.as_ref().and_then(|shared| shared.gate.as_ref()) {
        shared_gate = builder.scratch_rows(Lifetime::Results, tokens, 1, false);
        matmuls.push(Matmul::new(builder.resources.exact_matrix(gate), shared_gate));
    }
    let exact =
        builder.scratch_rows(Lifetime::Op, tokens, columns * if extras.two_terms { 2 } else { 1 }, extras.two_terms);
    let is_int8 = layout == Layout::Int8;
    let halves = if is_int8 || layout == Layout::Int8Whole { dense_forms.halves } else { Some(layout) };
    let forms = Forms { halves, records: is_int8.then_some(layout).or(dense_forms.records), exact };
    let input = rows::prepare_streams(builder, op.input.buffer, op.input.norm.as_ref(), 1, forms)?;
    let first_term = GemmInput { rows: exact, layout: Layout::F16, ..input };
    let exact = if extras.two_terms { GemmInput { terms: 2, splits, ..first_term } } else { GemmInput::new(exact) };
    // In f32, the gate's one row would cost as much as a whole tile of the router's.
    let together = if extras.two_terms { matmuls.len() } else { 1 };
    matmuls.chunks(together).try_for_each(|matmuls| gemm::dense(builder, exact, matmuls))?;
    let dense_input = if layout == Layout::F16Interleaved { first_term } else { input };
    let input = match layout {
        Layout::Int8 => input,
        Layout::Int8Whole => {
            let source = builder.buffer(op.input.buffer);
            rows::with_records(builder, source, tokens, Some(layout))?
        }
        _ => GemmInput { records: Ptr::default(), ..input },
    };
    Ok(Routed { input, dense_input, exact, logits: logits.data.cast(), splits, shared_gate: shared_gate.data.cast() })
}

/// Reports how many tokens the next layer's `router` would give each of its experts on this layer's input.
fn guess(
    builder: &mut Builder,
    op: &Experts,
    router: &Matrix,
    routed: &Routed,
    tiling: ExpertTiling,
    report: Ptr<u32>,
) -> Result<()> {
    let tokens = builder.rows;
    builder.rows = tokens.min(GUESSING_TOKENS);
    let logits = builder.scratch_rows(Lifetime::Op, builder.rows * routed.splits, router.rows, false);
    let matmul = Matmul::new(builder.resources.exact_matrix(router), logits);
    gemm::dense(builder, routed.exact, &[matmul])?;
    group(builder, op, &Routed { logits: logits.data.cast(), ..*routed }, tiling, report)?;
    builder.rows = tokens;
    Ok(())
}

/// The groups, and each assignment's weight. Where `report` is not null, it gets each expert's count of tokens.
fn group(
    builder: &mut Builder,
    op: &Experts,
    routed: &Routed,
    tiling: ExpertTiling,
    report: Ptr<u32>,
) -> Result<(Groups, Ptr<f32>)> {
    let constants =
        [&routing::constants(op)?[..], &[("COUNTS_APART", COUNTS_APART), ("SPLITS", routed.splits)]].concat();
    let (tokens, experts, chosen) = (builder.rows, op.router.rows, op.chosen);
    let assigned = tokens * chosen;
    // Every expert may end with a tile that is not full.
    let most_tiles = |tile_tokens: usize| assigned / tile_tokens + experts.min(assigned);
    let route = RouteArgs {
        logits: routed.logits,
        weights: builder.scratch_for(Lifetime::Results, assigned),
        assignments: builder.scratch(experts * tokens),
        counts: builder.resources.counters("expert counts", experts * COUNTS_APART),
        experts: experts as i32,
        tokens: tokens as i32,
        scale: 1.0 / dense::scale_of_parts(builder, tiling),
    };
    let work = Work::moving((tokens * routed.splits * experts + 2 * assigned) * size_of::<f32>());
    builder.launch((&GROUPING, "route"), &constants, Grid::new([tokens.div_ceil(16)], 512), &route, work)?;
    let tile_count = most_tiles(tiling.tokens);
    let cut = CutTilesArgs {
        counts: route.counts,
        report,
        tiles: builder.scratch(most_tiles(NARROW_TILE)),
        experts: route.experts,
        tokens: route.tokens,
        tile_tokens: tiling.tokens as i32,
        unit: tiling.unit as i32,
        tile_count: tile_count as i32,
    };
    let work = Work::moving(tile_count * size_of::<ExpertTile>());
    builder.launch((&GROUPING, "cut_tiles"), &constants, Grid::new([1], experts.next_multiple_of(32)), &cut, work)?;
    let (tiles, assignments) = (cut.tiles, route.assignments);
    Ok((Groups { tiling, tiles, tile_count, assignments, outputs_per_input: chosen, chosen, experts }, route.weights))
}
