//! Embeddings and projections.

use super::matmuls::{Target, Weights, multiply};
use super::step::Step;
use crate::network::{Embed, Project, Unpack};

const TASK_ROWS: usize = 8;

pub(super) fn embed(op: &Embed, step: &mut Step) {
    let (width, rows) = (step.buffers.width(op.output), step.rows);
    let [output] = step.buffers.get_mut([op.output]);
    step.pool.for_chunks(output, TASK_ROWS * width, |task, output, _| {
        for (output, row) in output.chunks_exact_mut(width).zip(&rows[task * TASK_ROWS..]) {
            let (first, copies) = output.split_at_mut(op.table.columns);
            op.table.format.decode(op.table.row(row.token as usize), first);
            first.iter_mut().for_each(|value| *value *= op.scale);
            copies.chunks_exact_mut(first.len()).for_each(|copy| copy.copy_from_slice(first));
        }
    });
}

pub(super) fn unpack(op: &Unpack, step: &mut Step) {
    let (packed_width, width) = (step.buffers.width(op.packed), step.buffers.width(op.output));
    let [packed, output] = step.buffers.get_mut([op.packed, op.output]);
    step.pool.for_chunks(output, TASK_ROWS * width, |task, output, _| {
        let rows = packed.chunks_exact(packed_width).skip(task * TASK_ROWS);
        for (output, packed) in output.chunks_exact_mut(width).zip(rows) {
            op.format.decode(&bytemuck::cast_slice(packed)[..op.format.row_bytes(width)], output);
        }
    });
}

pub(super) fn project(op: &Project, step: &mut Step) {
    let (formats, outputs): (Vec<_>, Vec<_>) =
        op.matmuls.iter().map(|(matrix, output)| (matrix.format, *output)).unzip();
    step.read_input(&op.input, &formats);
    let matrices = op.matmuls.iter().map(|(matrix, _)| Weights::of(matrix));
    let matmuls: Vec<_> = matrices.zip(Target::of_outputs(step.buffers, &outputs)).collect();
    multiply(step.pool, step.input, &matmuls, step.prefill_path.f16_products);
}
