//! The gated delta net in its chunked form, as one job with a task for each value head.
//!
//! A chunk reads the state `S` once for all its keys and queries, solves for its corrections, and writes `S` once:
//! with `D[t][s]` the decay between two tokens and `D[t]` that since the chunk began,
//!
//! ```text
//! c[t] = beta[t] (v[t] - D[t] S^T k[t] - sum over s < t of D[t][s] (k[t] . k[s]) c[s])
//! o[t] = D[t] S^T q[t] + sum over s <= t of D[t][s] (q[t] . k[s]) c[s]
//! S    = D[last] S + sum over s of D[last][s] k[s] c[s]^T
//! ```
//!
//! Chunks are only four tokens long. That fills the vector registers, and longer ones would save no arithmetic on `S`
//! while their triangular part grows.

use std::array::from_fn;

use super::math::{dot, normalise};
use super::memory::Disjoint;
use super::recurrent::{Run, Slots, Taps, reach};
use super::simd::{Floats, Simd, dispatch, prefetch};
use super::step::Step;
use crate::network::{Activation, DeltaNet};

const CHUNK_TOKENS: usize = 4;
const WIDEST_HEAD: usize = 128;

/// A decay below `exp` of this leaves nothing that f32 could see, and counts as 0, so that none is subnormal.
const LEAST_LOG_DECAY: f32 = -18.0;

/// A value head's state is `S`, in strips that are two vectors of values wide, then the convolution's history of its
/// query, key and value. Heads that share a key head each convolve it, so that no task waits for another.
fn head_state_values(op: &DeltaNet) -> usize {
    (op.head_width + 3 * reach(&op.convolution)) * op.head_width
}

pub(super) fn state_values(op: &DeltaNet) -> usize {
    op.value_heads * head_state_values(op)
}

pub(super) fn delta_net(op: &DeltaNet, step: &mut Step, taps: &Taps, slots: &mut Slots) {
    let (isa, runs, length) = (step.pool.isa, slots.begin(step.rows), head_state_values(op));
    let [qkv, gate, alpha, beta, output] = step.buffers.get_mut([op.qkv, op.gate, op.alpha, op.beta, op.output]);
    let layer = Layer { op, taps, qkv, gate, alpha, beta, output: Disjoint::new(output) };
    let states = Disjoint::new(&mut slots.values);
    step.pool.run(runs.len() * op.value_heads, |task, _| {
        let (run, head) = (&runs[task / op.value_heads], task % op.value_heads);
        // SAFETY: each head of each sequence has one task.
        let state = unsafe { states.part(run.state + head * length, length) };
        dispatch!(isa, run_head(&layer, run, head, state));
    });
}

struct Layer<'a> {
    op: &'a DeltaNet,
    taps: &'a Taps,
    qkv: &'a [f32],
    gate: &'a [f32],
    alpha: &'a [f32],
    beta: &'a [f32],
    output: Disjoint<'a, f32>,
}

/// One token of one head, after the convolution.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Token {
    query: [f32; WIDEST_HEAD],
    key: [f32; WIDEST_HEAD],
    /// The output takes its place.
    value: [f32; WIDEST_HEAD],
    decay: f32,
    beta: f32,
}

#[inline(always)]
fn run_head<S: Simd>(_: S, layer: &Layer, run: &Run, head: usize, state: &mut [f32]) {
    let (Layer { op, taps, .. }, width) = (layer, layer.op.head_width);
    let (matrix, histories) = state.split_at_mut(width * width);
    let (key_head, history_values) = (head % op.key_heads, taps.reach * width);
    let first_channels = [key_head, op.key_heads + key_head, 2 * op.key_heads + head].map(|index| index * width);
    let inputs = run.of(layer.qkv, taps.channels);

    let empty = [0.0; WIDEST_HEAD];
    let mut chunk = [Token { query: empty, key: empty, value: empty, decay: 0.0, beta: 0.0 }; CHUNK_TOKENS];
    for start in (0..run.rows.len()).step_by(CHUNK_TOKENS) {
        let tokens = &mut chunk[..CHUNK_TOKENS.min(run.rows.len() - start)];
        for (index, token) in (start..).zip(tokens.iter_mut()) {
            for (part, values) in [&mut token.query, &mut token.key, &mut token.value].into_iter().enumerate() {
                let (history, first) = (&histories[part * history_values..][..history_values], first_channels[part]);
                taps.activate::<S::Floats>(history, inputs, index, first, &mut values[..width]);
                if index + CHUNK_TOKENS < run.rows.len() {
                    // Rows are too far apart for the processor to guess the next.
                    let next = &inputs[(index + CHUNK_TOKENS) * taps.channels + first..];
                    prefetch(bytemuck::cast_slice(next), 0, width * size_of::<f32>());
                }
            }
            prepare::<S::Floats>(layer, run.rows.start + index, head, token);
        }
        if let Ok(whole) = tokens.try_into() {
            advance::<S::Floats, CHUNK_TOKENS>(matrix, width, whole);
        } else {
            for token in tokens.iter_mut() {
                advance::<S::Floats, 1>(matrix, width, std::array::from_mut(token));
            }
        }
        for (row, token) in (run.rows.start + start..).zip(tokens) {
            // SAFETY: each head of each sequence has one task.
            let output = unsafe { layer.output.part((row * op.value_heads + head) * width, width) };
            let gate = &layer.gate[(row * op.value_heads + head) * width..][..width];
            finish::<S::Floats>(op, &mut token.value[..width], gate, output);
        }
    }
    for (part, first) in first_channels.into_iter().enumerate() {
        taps.remember(&mut histories[part * history_values..][..history_values], inputs, first..first + width);
    }
}

#[inline(always)]
fn prepare<F: Floats>(layer: &Layer, row: usize, head: usize, token: &mut Token) {
    let (op, width) = (layer.op, layer.op.head_width);
    prefetch(bytemuck::cast_slice(&layer.gate[(row * op.value_heads + head) * width..]), 0, width * size_of::<f32>());
    for (values, length) in [(&mut token.query[..width], 1.0 / (width as f32).sqrt()), (&mut token.key[..width], 1.0)] {
        let scale = length / (dot::<F>(values, values) + 1e-6).sqrt();
        values.iter_mut().for_each(|value| *value *= scale);
    }
    let alpha = layer.alpha[row * op.value_heads + head] + op.alpha_bias[head];
    let log_decay = op.decay[head] * (alpha.max(0.0) + (-alpha.abs()).exp().ln_1p());
    token.decay = if log_decay < LEAST_LOG_DECAY { 0.0 } else { log_decay.exp() };
    token.beta = 1.0 / (1.0 + (-layer.beta[row * op.value_heads + head]).exp());
}

#[inline(always)]
fn finish<F: Floats>(op: &DeltaNet, values: &mut [f32], gate: &[f32], output: &mut [f32]) {
    normalise::<F>(values, &op.norm.weight, op.norm.epsilon);
    for at in (0..values.len()).step_by(F::LANES) {
        let gate = match op.gate_activation {
            Activation::Sigmoid => F::load(&gate[at..]).sigmoid(),
            Activation::Silu => F::load(&gate[at..]).silu(),
        };
        (F::load(&values[at..]) * gate).store(&mut output[at..]);
    }
}

/// The module's formulas, a strip at a time, so that a strip is written while it is still in the first cache.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn advance<F: Floats, const TOKENS: usize>(matrix: &mut [f32], width: usize, tokens: &mut [Token; TOKENS]) {
    // After token `t`: `decay` is `D[t]`, and `decays[s]` is `D[t][s]`.
    let (mut decay, mut decays) = (1.0, [1.0; TOKENS]);
    let (mut since_start, mut key_links, mut query_links) =
        ([0.0; TOKENS], [[0.0; TOKENS]; TOKENS], [[0.0; TOKENS]; TOKENS]);
    for t in 0..TOKENS {
        decay *= tokens[t].decay;
        since_start[t] = decay;
        for s in 0..t {
            decays[s] *= tokens[t].decay;
            key_links[t][s] = -decays[s] * dot::<F>(&tokens[t].key[..width], &tokens[s].key[..width]);
        }
        for s in 0..=t {
            query_links[t][s] = decays[s] * dot::<F>(&tokens[t].query[..width], &tokens[s].key[..width]);
        }
    }

    for (index, strip) in matrix.chunks_exact_mut(2 * F::LANES * width).enumerate() {
        let (mut corrections, mut outputs) = ([[F::zero(); 2]; TOKENS], [[F::zero(); 2]; TOKENS]);
        if TOKENS == 1 {
            // Together, since so few sums would wait for each other.
            [corrections[0], outputs[0]] = read::<F, 2>(strip, [&tokens[0].key, &tokens[0].query]);
        } else {
            corrections = read::<F, TOKENS>(strip, from_fn(|t| &tokens[t].key));
            outputs = read::<F, TOKENS>(strip, from_fn(|t| &tokens[t].query));
        }
        for side in 0..2 {
            for t in 0..TOKENS {
                let value = &mut tokens[t].value[(2 * index + side) * F::LANES..];
                let mut correction = corrections[t][side].mul_add(F::splat(-since_start[t]), F::load(value));
                for s in 0..t {
                    correction = corrections[s][side].mul_add(F::splat(key_links[t][s]), correction);
                }
                corrections[t][side] = correction * F::splat(tokens[t].beta);
                let mut output = outputs[t][side] * F::splat(since_start[t]);
                for s in 0..=t {
                    output = corrections[s][side].mul_add(F::splat(query_links[t][s]), output);
                }
                output.store(value);
            }
            for s in 0..TOKENS {
                corrections[s][side] = corrections[s][side] * F::splat(decays[s]);
            }
        }
        write::<F, TOKENS>(strip, decay, from_fn(|t| &tokens[t].key), corrections);
    }
}

/// `S^T x` for each of the vectors.
#[inline(always)]
fn read<F: Floats, const COUNT: usize>(strip: &[f32], vectors: [&[f32; WIDEST_HEAD]; COUNT]) -> [[F; 2]; COUNT] {
    let mut sums = [[F::zero(); 2]; COUNT];
    for (at, row) in (0..WIDEST_HEAD).zip(strip.chunks_exact(2 * F::LANES)) {
        let (left, right) = (F::load(row), F::load(&row[F::LANES..]));
        for (sums, vector) in sums.iter_mut().zip(vectors) {
            let factor = F::splat(vector[at]);
            *sums = [left.mul_add(factor, sums[0]), right.mul_add(factor, sums[1])];
        }
    }
    sums
}

/// `S = decay S + sum of key correction^T`.
#[inline(always)]
fn write<F: Floats, const COUNT: usize>(
    strip: &mut [f32],
    decay: f32,
    keys: [&[f32; WIDEST_HEAD]; COUNT],
    corrections: [[F; 2]; COUNT],
) {
    let (decay, strip_bytes) = (F::splat(decay), size_of_val(strip));
    for (at, row) in (0..WIDEST_HEAD).zip(strip.chunks_exact_mut(2 * F::LANES)) {
        if COUNT == 1 {
            // In a decode step the next strip is still in memory.
            prefetch(bytemuck::cast_slice(row), strip_bytes, size_of_val(row));
        }
        let (mut left, mut right) = (F::load(row) * decay, F::load(&row[F::LANES..]) * decay);
        for (correction, key) in corrections.into_iter().zip(keys) {
            let factor = F::splat(key[at]);
            (left, right) = (correction[0].mul_add(factor, left), correction[1].mul_add(factor, right));
        }
        left.store(row);
        right.store(&mut row[F::LANES..]);
    }
}
