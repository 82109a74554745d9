//! The operations without state.

use std::ops::Range;

use super::math::{add_scaled, best, multiply, sigmoid, silu, softmax};
use super::matmul::Math;
use super::rows::{Buffers, Rows};
use crate::backend::Row;
use crate::network::{Embed, Experts, Gated, HyperConnection, Matrix, Op, SharedExpert};

pub fn embed(op: &Embed, buffers: &mut Buffers, rows: Range<usize>, tokens: &[Row]) {
    let mut output = Rows::zeros(rows.len(), buffers.width(op.output));
    for (output, row) in output.iter_mut().zip(tokens) {
        for copy in output.chunks_exact_mut(op.table.columns) {
            op.table.format.decode(op.table.row(row.token as usize), copy);
        }
        multiply(output, op.scale);
    }
    buffers.set(op.output, rows.start, &output);
}

/// Any operation that may stand in the head.
pub fn run(op: &Op, buffers: &mut Buffers, rows: Range<usize>, math: Math) {
    match op {
        Op::Unpack(op) => {
            let mut output = Rows::zeros(rows.len(), buffers.width(op.output));
            for (output, packed) in output.iter_mut().zip(buffers.get(op.packed, rows.clone()).iter()) {
                op.format.decode(&bytemuck::cast_slice(packed)[..op.format.row_bytes(output.len())], output);
            }
            buffers.set(op.output, rows.start, &output);
        }
        Op::Project(op) => {
            let input = buffers.input(&op.input, rows.clone());
            for (matrix, output) in &op.matmuls {
                buffers.output(output, rows.clone(), math.matmul(matrix, &input));
            }
        }
        Op::FeedForward(op) => {
            let input = buffers.input(&op.input, rows.clone());
            buffers.output(&op.output, rows, gated(&op.weights, &input, math));
        }
        Op::Experts(op) => {
            let input = buffers.input(&op.input, rows.clone());
            buffers.output(&op.output, rows, experts(op, &input, math));
        }
        Op::HyperConnection(op) => mix(op, buffers, rows, math),
        _ => unreachable!("it needs a sequence"),
    }
}

fn gated(weights: &Gated<Matrix>, input: &Rows, math: Math) -> Rows {
    let (gate, up) = (math.matmul(&weights.gate, input), math.matmul(&weights.up, input));
    math.matmul(&weights.down, &gate.zip(&up, |gate, up| silu(gate) * up))
}

fn experts(op: &Experts, input: &Rows, math: Math) -> Rows {
    // For each expert, the tokens that chose it and their weights.
    let mut routes = vec![Vec::new(); op.router.rows];
    for (token, logits) in (Math { f16_products: false, ..math }).matmul(&op.router, input).iter().enumerate() {
        let chosen = best(logits, op.chosen);
        let weights = softmax(chosen.iter().map(|&expert| logits[expert]).collect());
        for (expert, weight) in chosen.into_iter().zip(weights) {
            routes[expert].push((token, weight));
        }
    }
    let routes: Vec<_> = routes.into_iter().enumerate().filter(|(_, tokens)| !tokens.is_empty()).collect();

    let Gated { gate, up, down } = &op.routed;
    let results = math.in_parallel(routes.len(), 3 * op.chosen * gate.rows * input.values.len(), |index| {
        let (expert, ref tokens) = routes[index];
        let weights = Gated { gate: gate.expert(expert), up: up.expert(expert), down: down.expert(expert) };
        let values = tokens.iter().flat_map(|&(token, _)| input.row(token)).copied().collect();
        gated(&weights, &Rows { width: input.width, values }, Math { threads: 1, ..math })
    });
    let mut sum = Rows::zeros(input.count(), down.rows);
    for ((_, tokens), results) in routes.iter().zip(&results) {
        for (&(token, weight), result) in tokens.iter().zip(results.iter()) {
            add_scaled(sum.row_mut(token), weight, result);
        }
    }

    if let Some(SharedExpert { weights, gate }) = &op.shared {
        let gates = gate.as_ref().map(|gate| math.matmul(gate, input).map(sigmoid));
        for (token, result) in gated(weights, input, math).iter().enumerate() {
            add_scaled(sum.row_mut(token), gates.as_ref().map_or(1.0, |gates| gates.values[token]), result);
        }
    }
    sum
}

fn mix(op: &HyperConnection, buffers: &mut Buffers, rows: Range<usize>, math: Math) {
    let count = op.count as f32;
    let normed = buffers.get(op.streams, rows.clone()).normed(&op.norm, op.count);
    let low_rank = math.matmul(&op.down, &normed).map(|x| silu(x / count));
    let weighted = math.matmul(&op.up, &low_rank).zip(&normed, |x, normed| sigmoid(x) * normed);
    let mut output = Rows::zeros(rows.len(), normed.width / op.count);
    for (mean, streams) in output.iter_mut().zip(weighted.iter()) {
        streams.chunks_exact(mean.len()).for_each(|stream| add_scaled(mean, 1.0 / count, stream));
    }
    buffers.set(op.output, rows.start, &output);
    if let Some((matrix, weights)) = &op.inject {
        buffers.set(*weights, rows.start, &math.matmul(matrix, &normed).map(|x| 2.0 * sigmoid(x / count)));
    }
}
