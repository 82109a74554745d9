//! The hyper-connection of residual streams. The up matmul's results are used tile by tile and never stored.

use super::Isa;
use super::math::dot;
use super::matmuls::{Activations, TILE_ROWS, Target, Tile, TileRow, Weights, multiply, multiply_tiles, round_results};
use super::memory::Aligned;
use super::scratch::Scratch;
use super::simd::{Floats, Simd, dispatch};
use super::step::Step;
use crate::network::HyperConnection;

/// The most tokens in a task of the up matmul.
const TASK_TOKENS: usize = 256;

/// Memory that all hyper-connections share.
#[derive(Default)]
pub(super) struct Workspace {
    /// `[tokens, count]`: what the norm multiplies each stream by, before its weight.
    scales: Vec<f32>,
    /// `[tokens, rank]`.
    low_rank: Aligned<f32>,
    activated: Activations,
}

/// For each token of a chunk.
pub(super) fn workspace_bytes(isa: Isa, op: &HyperConnection) -> usize {
    let inputs = [&op.down, &op.up].map(|matrix| Activations::row_bytes(isa, matrix.columns, matrix.format));
    inputs.iter().sum::<usize>() + (op.count + op.down.rows) * size_of::<f32>()
}

pub(super) fn hyper_connection(op: &HyperConnection, step: &mut Step, workspace: &mut Workspace) {
    read_streams(op, step, &mut workspace.scales);
    project_down(op, step, workspace);

    let (isa, f16_products) = (step.pool.isa, step.prefill_path.f16_products);
    let (tokens, width) = (workspace.activated.every_row(), step.buffers.width(op.output));
    let [streams, output] = step.buffers.get_mut([op.streams, op.output]);
    let (normed, output) = (Normed { op, streams, scales: &workspace.scales }, Target::store(output, width));
    let (tiles, parts) = (width / TILE_ROWS, tokens.len().div_ceil(TASK_TOKENS));
    let task_tokens = tokens.len().div_ceil(parts);
    step.pool.run(tiles * parts, |task, Scratch { panel, tiles: [sums, results, _], .. }| {
        let (first, first_token) = (task % tiles * TILE_ROWS, task / tiles * task_tokens);
        let tokens = &tokens[first_token..tokens.len().min(first_token + task_tokens)];
        let (sums, results) = (sums.reuse(tokens.len()), results.reuse(op.count * tokens.len()));
        sums.fill([0.0; TILE_ROWS]);
        let up = |stream: usize| Weights::of(&op.up).slice(stream * width + first, TILE_ROWS);
        let input = &workspace.activated;
        multiply_tiles(isa, (0..op.count).map(|stream| Tile { weights: up(stream), input, tokens }), results, panel);
        if f16_products {
            round_results(isa, results);
        }
        for (stream, results) in results.chunks_exact(tokens.len()).enumerate() {
            dispatch!(isa, add_stream(&normed, first_token, stream, first, results, sums));
        }
        // SAFETY: no other task has these tokens and outputs.
        unsafe { output.put(isa, first_token, first, TILE_ROWS, sums) };
    });
}

/// Makes the normed streams the step's input.
fn read_streams(op: &HyperConnection, step: &mut Step, scales: &mut Vec<f32>) {
    let (isa, tokens, width) = (step.pool.isa, step.buffers.rows(), step.buffers.width(op.output));
    let formats = [op.down.format, op.inject.as_ref().map_or(op.down.format, |(matrix, _)| matrix.format)];
    let writer = step.input.reshape(isa, tokens, op.down.columns, tokens, &formats);
    let streams = step.buffers.get(op.streams);
    scales.resize(tokens * op.count, 0.0);
    step.pool.for_chunks(scales, 1, |task, scale, scratch| {
        let (first, normed) = (task % op.count * width, scratch.floats.reuse(width));
        let (stream, weight) = (&streams[task * width..][..width], &op.norm.weight[first..]);
        scale[0] = dispatch!(isa, normalise_into(stream, weight, op.norm.epsilon, normed));
        // SAFETY: each stream of each token has one task.
        unsafe { writer.put(task / op.count, first, normed, width) };
    });
}

#[inline(always)]
fn normalise_into<S: Simd>(_: S, stream: &[f32], weight: &[f32], epsilon: f32, normed: &mut [f32]) -> f32 {
    let scale = 1.0 / (dot::<S::Floats>(stream, stream) / stream.len() as f32 + epsilon).sqrt();
    for (normed, (value, weight)) in normed.iter_mut().zip(stream.iter().zip(weight)) {
        *normed = value * scale * weight;
    }
    scale
}

/// Makes the up matmul's input, and the stream weights.
fn project_down(op: &HyperConnection, step: &mut Step, Workspace { low_rank, activated, .. }: &mut Workspace) {
    const TASK_ROWS: usize = 16;
    let (isa, tokens, rank, count) = (step.pool.isa, step.buffers.rows(), op.down.rows, op.count as f32);
    let low_rank = low_rank.reuse(tokens * rank);
    let mut stream_weights = step.buffers.list_mut(op.inject.iter().map(|(_, buffer)| *buffer));
    let mut matmuls = vec![(Weights::of(&op.down), Target::store(low_rank, rank))];
    let injects = op.inject.iter().zip(&mut stream_weights);
    matmuls.extend(injects.map(|((matrix, _), weights)| (Weights::of(matrix), Target::store(weights, op.count))));
    multiply(step.pool, step.input, &matmuls, step.prefill_path.f16_products);
    stream_weights.into_iter().flatten().for_each(|weight| *weight = 2.0 / (1.0 + (-*weight / count).exp()));

    let writer = activated.reshape(isa, tokens, rank, tokens, &[op.up.format]);
    step.pool.for_chunks(low_rank, TASK_ROWS * rank, |task, values, _| {
        dispatch!(isa, activate(values, 1.0 / count));
        // SAFETY: each row belongs to one task.
        unsafe { writer.put(task * TASK_ROWS, 0, values, rank) };
    });
}

#[inline(always)]
fn activate<S: Simd>(_: S, values: &mut [f32], scale: f32) {
    for values in values.chunks_exact_mut(S::Floats::LANES) {
        (S::Floats::load(values) * S::Floats::splat(scale)).silu().store(values);
    }
}

/// The normed streams, which are cheaper to work out again than to keep.
struct Normed<'a> {
    op: &'a HyperConnection,
    streams: &'a [f32],
    scales: &'a [f32],
}

/// Adds one stream's share of the mean, for a tile of values from `first` on.
#[inline(always)]
fn add_stream<S: Simd>(
    _: S,
    &Normed { op, streams, scales }: &Normed,
    first_token: usize,
    stream: usize,
    first: usize,
    results: &[TileRow],
    sums: &mut [TileRow],
) {
    let (wide, share) = (op.up.rows, 1.0 / op.count as f32);
    let first = wide / op.count * stream + first;
    let weights = &op.norm.weight[first..][..TILE_ROWS];
    for (token, (results, sums)) in (first_token..).zip(results.iter().zip(sums)) {
        let values = &streams[token * wide + first..][..TILE_ROWS];
        let scale = S::Floats::splat(scales[token * op.count + stream] * share);
        for at in (0..TILE_ROWS).step_by(S::Floats::LANES) {
            let normed = S::Floats::load(&values[at..]) * scale * S::Floats::load(&weights[at..]);
            let gate = S::Floats::load(&results[at..]).sigmoid();
            gate.mul_add(normed, S::Floats::load(&sums[at..])).store(&mut sums[at..]);
        }
    }
}
