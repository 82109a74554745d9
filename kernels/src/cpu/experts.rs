//! Feed-forward blocks. A dense one is a lone expert that every token takes.
//!
//! A first job makes the hidden values, 32 of one expert to a task. In a second, a task makes 32 outputs of every token
//! and adds up the experts in a fixed order, so that no two threads add to one value.

use std::ops::Range;

use super::math::add_scaled;
use super::matmuls::{
    Activations, TILE_ROWS, Target, Tile, TileRow, Weights, Writer, multiply, multiply_tiles, round_results,
    tiles_together,
};
use super::memory::{Aligned, Disjoint};
use super::routing::Routing;
use super::simd::{Floats, Simd, dispatch};
use super::step::Step;
use super::{Isa, Scratch};
use crate::backend::{Stage, Work};
use crate::network::{Experts, FeedForward, Gated, Matrix, Output, Stack};
use crate::quant::Format;

/// Memory that all feed-forward blocks share.
#[derive(Default)]
pub(super) struct Workspace {
    routing: Routing,
    /// The shared expert's weight for each token.
    shares: Vec<f32>,
    hidden: Hidden,
}

#[derive(Default)]
struct Hidden {
    /// By slot for the routed experts, and by token for the shared one.
    values: [Activations; 2],
    /// The plain prefill path's gate and up matmuls, task after task.
    matmuls: Aligned<TileRow>,
}

/// An expert with its tokens.
struct Expert<'a> {
    weights: Gated<Weights<'a>>,
    tokens: &'a [u32],
    shares: &'a [f32],
    /// Which of [`Hidden::values`] it has, and which rows.
    hidden: usize,
    slots: Range<usize>,
}

impl<'a> Expert<'a> {
    /// `tokens` and `shares` are those of all slots.
    fn routed(
        stacks: &'a Gated<Stack>,
        expert: usize,
        slots: Range<usize>,
        tokens: &'a [u32],
        shares: &'a [f32],
    ) -> Self {
        let [gate, up, down] = [&stacks.gate, &stacks.up, &stacks.down].map(|stack| Weights::of_expert(stack, expert));
        let (tokens, shares) = (&tokens[slots.clone()], &shares[slots.clone()]);
        Expert { weights: Gated { gate, up, down }, tokens, shares, hidden: 0, slots }
    }

    fn shared(Gated { gate, up, down }: &'a Gated<Matrix>, tokens: &'a [u32], shares: &'a [f32]) -> Self {
        let weights = Gated { gate: Weights::of(gate), up: Weights::of(up), down: Weights::of(down) };
        Expert { weights, tokens, shares, hidden: 1, slots: 0..tokens.len() }
    }
}

pub(super) fn feed_forward(op: &FeedForward, step: &mut Step, workspace: &mut Workspace) {
    step.read_input(&op.input, &[op.weights.gate.format, op.weights.up.format]);
    let tokens = step.input.every_row().to_vec();
    workspace.shares.clear();
    workspace.shares.resize(tokens.len(), 1.0);
    run(step, &[Expert::shared(&op.weights, &tokens, &workspace.shares)], true, &op.output, &mut workspace.hidden);
}

/// The router is not quantized: [`widen_router`] saw to that.
pub(super) fn experts(op: &Experts, step: &mut Step, Workspace { routing, shares, hidden }: &mut Workspace) {
    let Gated { gate, up, .. } = &op.routed;
    let mut formats = vec![op.router.format, gate.format, up.format];
    if let Some(shared) = &op.shared {
        formats.extend([&shared.weights.gate, &shared.weights.up].into_iter().chain(&shared.gate).map(|m| m.format));
    }
    step.read_input(&op.input, &formats);
    routing.route(step.pool, step.input, &op.router, op.chosen);
    let (router, rows) = (&op.router, step.buffers.rows());
    step.stopwatch
        .end_part(Some(Stage::Router), "route", || Work::matmul(router.format, router.rows, router.columns, rows));
    let expert = |(expert, slots)| Expert::routed(&op.routed, expert, slots, &routing.tokens, &routing.shares);
    let tokens = step.input.every_row().to_vec();
    let mut experts: Vec<_> = routing.busy_experts().map(expert).collect();
    if let Some(shared) = &op.shared {
        shares.clear();
        shares.resize(tokens.len(), 1.0);
        if let Some(gate) = &shared.gate {
            multiply(
                step.pool,
                step.input,
                &[(Weights::of(gate), Target::store(shares, 1))],
                step.prefill_path.f16_products,
            );
            shares.iter_mut().for_each(|share| *share = 1.0 / (1.0 + (-*share).exp()));
        }
        experts.push(Expert::shared(&shared.weights, &tokens, shares));
    }
    run(step, &experts, step.prefill_path.fused_experts, &op.output, hidden);
}

/// A router must meet unrounded inputs, which quantized weights never do.
pub(super) fn widen_router(router: &mut Matrix) {
    if router.format.is_quantized() {
        let mut values = vec![0.0; router.rows * router.columns];
        router.format.decode(&router.bytes, &mut values);
        (router.bytes, router.format) = (bytemuck::cast_slice(&values).to_vec().into(), Format::F32);
    }
}

fn run(step: &mut Step, experts: &[Expert], fused: bool, output: &Output, hidden: &mut Hidden) {
    let (isa, f16_products, tokens) = (step.pool.isa, step.prefill_path.f16_products, step.input.every_row().len());
    make_hidden(step, experts, fused, hidden);
    step.stopwatch.end_part(None, "gate_up", || work(experts, |all| &all.gate) + work(experts, |all| &all.up));
    let (together, outputs) = (tiles_together(step.input), experts[0].weights.down.rows);
    let target = &Target::of_outputs(step.buffers, &[*output])[0];
    step.pool.run(outputs.div_ceil(TILE_ROWS), |tile, Scratch { panel, tiles: [sums, results, _], .. }| {
        let (first, sums) = (tile * TILE_ROWS, sums.reuse(tokens));
        sums.fill([0.0; TILE_ROWS]);
        for experts in experts.chunks(together) {
            let tiles = experts.iter().map(|Expert { weights, hidden: kind, slots, .. }| {
                let (weights, input) = (weights.down.slice(first, TILE_ROWS), &hidden.values[*kind]);
                Tile { weights, input, tokens: &input.every_row()[slots.clone()] }
            });
            let results = results.reuse(experts.iter().map(|expert| expert.tokens.len()).sum());
            multiply_tiles(isa, tiles, results, panel);
            if f16_products {
                round_results(isa, results);
            }
            dispatch!(isa, add_shares(sums, experts, results));
        }
        // SAFETY: no other task has these outputs.
        unsafe { target.put(isa, 0, first, TILE_ROWS.min(outputs - first), sums) };
    });
    step.stopwatch.end_part(None, "down", || work(experts, |all| &all.down));
}

/// What one of the three matmuls takes in all these experts. A shared expert shares its jobs with the routed ones, so a
/// profile cannot tell them apart.
fn work<'a>(experts: &[Expert<'a>], matrix: impl for<'b> Fn(&'b Gated<Weights<'a>>) -> &'b Weights<'a>) -> Work {
    let matmul = |expert: &Expert<'a>| {
        let weights = matrix(&expert.weights);
        Work::matmul(weights.format, weights.rows, weights.columns(), expert.tokens.len())
    };
    experts.iter().map(matmul).sum()
}

/// 32 hidden values of one expert.
struct Piece<'a> {
    expert: &'a Expert<'a>,
    first: usize,
    /// Where its gate's and its up matrix's matmuls are in [`Hidden::matmuls`].
    matmuls: Range<usize>,
}

fn make_hidden(step: &mut Step, experts: &[Expert], fused: bool, Hidden { values, matmuls }: &mut Hidden) {
    let (isa, input, f16_products) = (step.pool.isa, &*step.input, step.prefill_path.f16_products);
    let mut kinds = 0..;
    let writers = values.each_mut().map(|values| {
        let kind = kinds.next();
        let Expert { weights, slots, .. } = experts.iter().rfind(|expert| Some(expert.hidden) == kind)?;
        Some(values.reshape(isa, slots.end, weights.gate.rows, input.every_row().len(), &[weights.down.format]))
    });
    let (mut pieces, mut total) = (Vec::with_capacity(experts.len() * experts[0].weights.gate.rows / TILE_ROWS), 0);
    for expert in experts {
        for first in (0..expert.weights.gate.rows).step_by(TILE_ROWS) {
            pieces.push(Piece { expert, first, matmuls: total..total + 2 * expert.tokens.len() });
            total += 2 * expert.tokens.len();
        }
    }

    // The plain prefill path keeps every matmul, and activates them in a job of its own.
    let matmuls = Disjoint::new(matmuls.reuse(if fused { 0 } else { total }));
    // SAFETY: pieces do not overlap, and in each job a piece has one task.
    let kept = |piece: &Piece| unsafe { matmuls.part(piece.matmuls.start, piece.matmuls.len()) };
    // A few pieces go one to a task, so that no thread is left without.
    let together = if pieces.len() < 4 * step.pool.threads() { 1 } else { tiles_together(input).div_ceil(2) };
    let tasks = pieces.len().div_ceil(together);
    step.pool.run(tasks, |task, scratch| {
        let own = pieces[task..].iter().step_by(tasks);
        let tiles = own.clone().flat_map(|&Piece { expert: &Expert { ref weights, tokens, .. }, first, .. }| {
            [weights.gate, weights.up].map(|weights| Tile { weights: weights.slice(first, TILE_ROWS), input, tokens })
        });
        let mut results = scratch.tiles[0].reuse(own.clone().map(|piece| piece.matmuls.len()).sum());
        multiply_tiles(isa, tiles, results, &mut scratch.panel);
        if f16_products {
            round_results(isa, results);
        }
        for piece in own {
            let both = results.split_off_mut(..piece.matmuls.len()).expect("every piece has results");
            if fused { finish_piece(isa, piece, both, &writers) } else { kept(piece).copy_from_slice(both) }
        }
    });
    if !fused {
        step.pool.run(pieces.len(), |task, _| finish_piece(isa, &pieces[task], kept(&pieces[task]), &writers));
    }
}

/// `both` is the gate's matmuls, then the up matrix's.
fn finish_piece(isa: Isa, &Piece { expert, first, .. }: &Piece, both: &mut [TileRow], writers: &[Option<Writer>; 2]) {
    let (gates, ups) = both.as_flattened_mut().split_at_mut(expert.tokens.len() * TILE_ROWS);
    dispatch!(isa, activate(gates, ups));
    let writer = writers[expert.hidden].as_ref().expect("an expert has hidden values");
    // SAFETY: no other piece has these slots and columns.
    unsafe { writer.put(expert.slots.start, first, gates, TILE_ROWS) };
}

#[inline(always)]
pub(super) fn activate<S: Simd>(_: S, gates: &mut [f32], ups: &[f32]) {
    for (gate, up) in gates.chunks_exact_mut(S::Floats::LANES).zip(ups.chunks_exact(S::Floats::LANES)) {
        (S::Floats::load(gate).silu() * S::Floats::load(up)).store(gate);
    }
}

#[inline(always)]
fn add_shares<S: Simd>(_: S, sums: &mut [TileRow], experts: &[Expert], results: &[TileRow]) {
    let mut results = results.iter();
    for expert in experts {
        for ((&token, &share), results) in expert.tokens.iter().zip(expert.shares).zip(&mut results) {
            add_scaled(&mut sums[token as usize], share, &{ *results });
        }
    }
}
