//! Attention among all patches of an image. As in a prompt's, a lane is a query.

use crate::cpu::Scratch;
use crate::cpu::attention::{COUNTING, Softmax};
use crate::cpu::matmuls::{FloatRows, TILE_ROWS, multiply_floats};
use crate::cpu::memory::Disjoint;
use crate::cpu::pool::Pool;
use crate::network::{Encoder, TokenGrid};

/// Keys that a panel of queries meets at a time, and the panels that share them.
const KEYS: usize = 96;
const TASK_PANELS: usize = 4;

/// For each patch, the cosines of its pairs' angles and then their sines.
pub(super) fn turns(encoder: &Encoder, grid: TokenGrid) -> Vec<f32> {
    let of_patch = |patch| {
        let on_axis = |place: usize| encoder.frequencies.iter().map(move |frequency| place as f32 * frequency);
        let angles = grid.place_of(patch).into_iter().flat_map(on_axis);
        angles.clone().map(f32::cos).chain(angles.map(f32::sin))
    };
    (0..grid.patches()).flat_map(of_patch).collect()
}

/// `by_head` is room for `qkv` as `[(query, key, value), heads, patches, head width]`.
pub(super) fn attend(
    pool: &mut Pool,
    width: usize,
    turns: &[f32],
    qkv: &[f32],
    by_head: &mut [f32],
    output: &mut [f32],
) {
    let (isa, patches) = (pool.isa, turns.len() / width);
    let heads = output.len() / turns.len();
    pool.for_chunks(by_head, patches * width, |head, rows, _| {
        let scale = if head < heads { (width as f32).sqrt().recip() } else { 1.0 };
        for (patch, row) in rows.chunks_exact_mut(width).enumerate() {
            row.copy_from_slice(&qkv[(3 * heads * patch + head) * width..][..width]);
            if head < 2 * heads {
                let (cosines, sines) = turns[patch * width..][..width].split_at(width / 2);
                let (firsts, seconds) = row.split_at_mut(width / 2);
                for ((a, b), (cos, sin)) in firsts.iter_mut().zip(seconds).zip(cosines.iter().zip(sines)) {
                    (*a, *b) = (scale * (*a * cos - *b * sin), scale * (*b * cos + *a * sin));
                }
            }
        }
    });

    let (tasks, output) = (patches.div_ceil(TASK_PANELS * TILE_ROWS), Disjoint::new(output));
    pool.run(heads * tasks, |task, Scratch { tiles: [memory, scores, _], .. }| {
        let (head, first) = (task / tasks, task % tasks * TASK_PANELS * TILE_ROWS);
        let [queries, keys, values] =
            [0, 1, 2].map(|side| &by_head[(side * heads + head) * patches * width..][..patches * width]);
        let memory = memory.reuse(TASK_PANELS * 2 * width);
        memory.fill([0.0; TILE_ROWS]);
        let mut panels = Vec::with_capacity(TASK_PANELS);
        for (queries, memory) in queries[first * width..].chunks(TILE_ROWS * width).zip(memory.chunks_mut(2 * width)) {
            let (steps, sums) = memory.split_at_mut(width);
            for (lane, query) in queries.chunks_exact(width).enumerate() {
                steps.iter_mut().zip(query).for_each(|(step, &value)| step[lane] = value);
            }
            panels.push((steps, sums, Softmax::new()));
        }
        for (keys, values) in keys.chunks(KEYS * width).zip(values.chunks(KEYS * width)) {
            let by_key = FloatRows { values: keys, picks: &COUNTING, row_stride: width, step_stride: 1 };
            let by_column = FloatRows { values, picks: &COUNTING, row_stride: 1, step_stride: width };
            for (steps, sums, softmax) in &mut panels {
                let scores = scores.reuse(keys.len() / width);
                multiply_floats(isa, &by_key, steps, TILE_ROWS, None, scores);
                let keep = softmax.weigh(isa, scores);
                multiply_floats(isa, &by_column, scores, TILE_ROWS, Some(&keep), sums);
            }
        }
        let lanes = panels.iter().flat_map(|panel| (0..TILE_ROWS).map(move |lane| (panel, lane)));
        for (patch, ((_, sums, softmax), lane)) in (first..patches).zip(lanes) {
            // SAFETY: a head of a patch is in one task.
            let (row, scale) =
                (unsafe { output.part((patch * heads + head) * width, width) }, softmax.totals[lane].recip());
            row.iter_mut().zip(sums.iter()).for_each(|(value, sums)| *value = sums[lane] * scale);
        }
    });
}
