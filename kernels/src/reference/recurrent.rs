//! The delta net, the n-gram embedding and the join, a token at a time.

use super::Run;
use super::math::{add_scaled, dot, multiply, normalise, sigmoid, silu, softplus};
use super::matmul::Math;
use super::rows::{Buffers, Rows};
use crate::network::{Activation, Convolution, DeltaNet, Join, Network, Ngram, Op};

/// What one operation remembers of one sequence outside the KV pages. Empty stands for zeros.
#[derive(Clone, Default)]
pub struct State {
    /// The last inputs of a convolution or a join, `[tokens, channels]`.
    pub history: Vec<f32>,
    /// A delta net's `[value_heads, key, value]`, or the indexer's open block.
    pub sums: Vec<f32>,
}

impl State {
    pub fn values(op: &Op, network: &Network) -> usize {
        match op {
            Op::DeltaNet(op) => reach(&op.convolution) * network.width(op.qkv) + op.value_heads * op.head_width.pow(2),
            Op::Ngram(op) => reach(&op.convolution) * network.width(op.streams),
            Op::Join(op) => network.width(op.source),
            Op::Attention(op) => op.indexer.as_ref().map_or(0, |indexer| indexer.width),
            _ => 0,
        }
    }
}

/// How many tokens back the first tap is.
fn reach(convolution: &Convolution) -> usize {
    (convolution.taps - 1) * convolution.dilation
}

fn convolve(convolution: &Convolution, input: &Rows, history: &mut Vec<f32>) -> Rows {
    history.resize(reach(convolution) * input.width, 0.0);
    let padded = Rows { width: input.width, values: [&history[..], &input.values].concat() };
    let mut output = Rows::zeros(input.count(), input.width);
    for (token, output) in output.iter_mut().enumerate() {
        for tap in 0..convolution.taps {
            let weights = convolution.weights.chunks_exact(convolution.taps).map(|channel| channel[tap]);
            let inputs = padded.row(token + tap * convolution.dilation);
            output.iter_mut().zip(weights.zip(inputs)).for_each(|(sum, (weight, input))| *sum += weight * input);
        }
    }
    history.copy_from_slice(&padded.values[input.values.len()..]);
    output
}

pub fn delta_net(op: &DeltaNet, buffers: &mut Buffers, run: Run, math: Math) {
    let &DeltaNet { key_heads, value_heads, head_width: width, .. } = op;
    let [qkv, gate, alpha, beta] =
        [op.qkv, op.gate, op.alpha, op.beta].map(|buffer| buffers.get(buffer, run.rows.clone()));
    let qkv = convolve(&op.convolution, &qkv, &mut run.state.history).map(silu);
    let activation = match op.gate_activation {
        Activation::Sigmoid => sigmoid,
        Activation::Silu => silu,
    };
    run.state.sums.resize(value_heads * width * width, 0.0);

    let heads = math.in_parallel(value_heads, 4 * width * gate.values.len(), |head| {
        let mut state = Rows { width, values: run.state.sums[head * width * width..][..width * width].to_vec() };
        let mut outputs = Rows::zeros(qkv.count(), width);
        for (token, output) in outputs.iter_mut().enumerate() {
            let part = |index: usize| &qkv.row(token)[index * width..][..width];
            let query = with_length(part(head % key_heads), 1.0 / (width as f32).sqrt());
            let key = with_length(part(key_heads + head % key_heads), 1.0);
            let decay = (op.decay[head] * softplus(alpha.row(token)[head] + op.alpha_bias[head])).exp();
            multiply(&mut state.values, decay);

            let mut correction = part(2 * key_heads + head).to_vec();
            state.iter().zip(&key).for_each(|(row, key)| add_scaled(&mut correction, -key, row));
            multiply(&mut correction, sigmoid(beta.row(token)[head]));
            state.iter_mut().zip(&key).for_each(|(row, &key)| add_scaled(row, key, &correction));

            state.iter().zip(&query).for_each(|(row, &query)| add_scaled(output, query, row));
            normalise(output, &op.norm.weight, op.norm.epsilon);
        }
        (state.values, outputs)
    });
    let (states, outputs): (Vec<_>, Vec<_>) = heads.into_iter().unzip();
    run.state.sums = states.concat();
    buffers.set(op.output, run.rows.start, &Rows::join(&outputs).zip(&gate, |output, gate| output * activation(gate)));
}

fn with_length(vector: &[f32], length: f32) -> Vec<f32> {
    let scale = length / (dot(vector, vector) + 1e-6).sqrt();
    vector.iter().map(|value| value * scale).collect()
}

pub fn ngram(op: &Ngram, buffers: &mut Buffers, run: Run) {
    let [streams, keys, values] = [op.streams, op.key, op.value].map(|buffer| buffers.get(buffer, run.rows.clone()));
    let (keys, queries) = (keys.normed(&op.key_norm, op.count), streams.clone().normed(&op.query_norm, op.count));
    let width = values.width;
    let mut gated = Rows::zeros(streams.count(), streams.width);
    let pairs = keys.values.chunks_exact(width).zip(queries.values.chunks_exact(width));
    for (stream, (gated, (key, query))) in gated.values.chunks_exact_mut(width).zip(pairs).enumerate() {
        let affinity = dot(key, query) / (width as f32).sqrt();
        let sign = if affinity == 0.0 { 0.0 } else { affinity.signum() };
        add_scaled(
            gated,
            sigmoid(sign * affinity.abs().clamp(1e-6, f32::INFINITY).sqrt()),
            values.row(stream / op.count),
        );
    }
    let normed = gated.clone().normed(&op.convolution_norm, op.count);
    let embedding = gated.zip(&convolve(&op.convolution, &normed, &mut run.state.history), |u, mixed| u + silu(mixed));
    buffers.set(op.streams, run.rows.start, &streams.zip(&embedding, |stream, embedding| stream + embedding));
}

pub fn join(op: &Join, buffers: &mut Buffers, run: Run, math: Math) {
    let [source, embedding] = [op.source, op.embedding].map(|buffer| buffers.get(buffer, run.rows.clone()));
    run.state.history.resize(source.width, 0.0);
    let mut values = [&run.state.history[..], &source.values].concat();
    run.state.history = values.split_off(source.values.len());
    let before = Rows { width: source.width, values }.normed(&op.norm, op.count);
    let embedding = embedding.normed(&op.embedding_norm, 1);

    let streams = before.values.chunks_exact(embedding.width).enumerate();
    let values = streams.flat_map(|(index, stream)| [embedding.row(index / op.count), stream].concat()).collect();
    let matmul = Math { f16_products: false, ..math }.matmul(&op.matrix, &Rows { width: op.matrix.columns, values });
    buffers.set(op.streams, run.rows.start, &Rows { width: source.width, ..matmul });
}
