//! The n-gram embedding: a job over each token's streams for the gate, then one over channels for the convolution.

use std::ops::Range;

use super::math::{add_scaled, dot};
use super::memory::Disjoint;
use super::recurrent::{Run, Slots, Taps, reach};
use super::simd::{Simd, dispatch};
use super::step::Step;
use crate::network::{Ngram, Norm};

/// The state is the convolution's history, task by task.
const TASK_CHANNELS: usize = 256;

pub(super) fn state_values(op: &Ngram) -> usize {
    reach(&op.convolution) * op.convolution_norm.weight.len()
}

pub(super) fn ngram(op: &Ngram, step: &mut Step, taps: &Taps, slots: &mut Slots) {
    let (isa, runs, width) = (step.pool.isa, slots.begin(step.rows), step.buffers.width(op.value));
    let [streams, keys, values] = step.buffers.get_mut([op.streams, op.key, op.value]);
    let streams = Disjoint::new(streams);
    step.pool.for_chunks(keys, width, |task, key, _| {
        // SAFETY: each stream of each token has one task.
        let stream = unsafe { streams.part(task * width, width) };
        dispatch!(isa, add_gated(op, task % op.count, stream, key, &values[task / op.count * width..][..width]));
    });

    let (parts, states) = (taps.channels.div_ceil(TASK_CHANNELS), Disjoint::new(&mut slots.values));
    step.pool.run(runs.len() * parts, |task, _| {
        let (run, first) = (&runs[task / parts], task % parts * TASK_CHANNELS);
        let count = TASK_CHANNELS.min(taps.channels - first);
        // SAFETY: these channels of this sequence have one task.
        let history = unsafe { states.part(run.state + first * taps.reach, count * taps.reach) };
        let inputs = run.of(keys, taps.channels);
        dispatch!(isa, add_convolved(taps, run, history, inputs, first..first + count, &streams));
        taps.remember(history, inputs, first..first + count);
    });
}

/// Adds the gated value to one stream, and leaves the convolution's input in `key`.
#[inline(always)]
fn add_gated<S: Simd>(_: S, op: &Ngram, index: usize, stream: &mut [f32], key: &mut [f32], value: &[f32]) {
    let width = value.len();
    let own = index * width..(index + 1) * width;
    let norm_scale = |squares: f32, norm: &Norm| 1.0 / (squares / width as f32 + norm.epsilon).sqrt();
    let key_scale = norm_scale(dot::<S::Floats>(key, key), &op.key_norm);
    let query_scale = norm_scale(dot::<S::Floats>(stream, stream), &op.query_norm);
    let weights = op.key_norm.weight[own.clone()].iter().zip(&op.query_norm.weight[own.clone()]);
    for (key, (key_weight, query_weight)) in key.iter_mut().zip(weights) {
        *key *= key_scale * key_weight * query_weight;
    }
    let affinity = dot::<S::Floats>(key, stream) * query_scale / (width as f32).sqrt();
    let root = if affinity == 0.0 { 0.0 } else { affinity.abs().clamp(1e-6, f32::INFINITY).sqrt().copysign(affinity) };
    let gate = 1.0 / (1.0 + (-root).exp());
    add_scaled(stream, gate, value);

    let scale = gate * norm_scale(gate * gate * dot::<S::Floats>(value, value), &op.convolution_norm);
    for (input, (value, weight)) in key.iter_mut().zip(value.iter().zip(&op.convolution_norm.weight[own])) {
        *input = scale * value * weight;
    }
}

#[inline(always)]
fn add_convolved<S: Simd>(
    _: S,
    taps: &Taps,
    run: &Run,
    history: &[f32],
    inputs: &[f32],
    channels: Range<usize>,
    streams: &Disjoint<f32>,
) {
    let (first, count) = (channels.start, channels.len());
    let convolved = &mut [0.0; TASK_CHANNELS][..count];
    for (token, row) in run.rows.clone().enumerate() {
        taps.activate::<S::Floats>(history, inputs, token, first, convolved);
        // SAFETY: these channels of this sequence have one task.
        add_scaled(unsafe { streams.part(row * taps.channels + first, count) }, 1.0, convolved);
    }
}
