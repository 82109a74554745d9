//! The start of a draft block: each stream of each token becomes a row of one matmul.

use super::matmuls::{Activations, Target, Weights, multiply};
use super::memory::Aligned;
use super::recurrent::Slots;
use super::step::Step;
use crate::cpu::Isa;
use crate::network::Join;
use crate::reference::normalise;

/// For each token of a chunk.
pub(super) fn workspace_bytes(isa: Isa, op: &Join) -> usize {
    let columns = op.matrix.columns;
    op.count * (columns * size_of::<f32>() + Activations::row_bytes(isa, columns, op.matrix.format))
}

/// A slot holds its sequence's last row of the source.
pub(super) fn join(op: &Join, step: &mut Step, slots: &mut Slots, pairs: &mut Aligned<f32>) {
    let (width, wide) = (op.matrix.rows, slots.length);
    let pairs = pairs.reuse(step.rows.len() * 2 * wide);
    let [source, embeddings, streams] = step.buffers.get_mut([op.source, op.embedding, op.streams]);
    for run in slots.begin(step.rows) {
        let last = &mut slots.values[run.state..][..wide];
        for row in run.rows {
            for (stream, pair) in pairs[2 * row * wide..][..2 * wide].chunks_exact_mut(2 * width).enumerate() {
                let (embedding, before) = pair.split_at_mut(width);
                embedding.copy_from_slice(&embeddings[row * width..][..width]);
                normalise(embedding, &op.embedding_norm.weight, op.embedding_norm.epsilon);
                before.copy_from_slice(&last[stream * width..][..width]);
                normalise(before, &op.norm.weight[stream * width..][..width], op.norm.epsilon);
            }
            last.copy_from_slice(&source[row * wide..][..wide]);
        }
    }
    step.input.fill(step.pool, pairs, 2 * width, None, &[op.matrix.format]);
    multiply(step.pool, step.input, &[(Weights::of(&op.matrix), Target::store(streams, width))], false);
}
