//! Flash attention for a prompt. A lane is a query, so the softmax needs no sum across a vector, and keys and values
//! are used in the order in which the cache holds them.

use std::ops::Range;

use super::Layer;
use super::cache::read;
use crate::cpu::layouts::GROUP;
use crate::cpu::matmuls::{FloatRows, TILE_ROWS, TileRow, multiply_floats};
use crate::cpu::pool::Pool;
use crate::cpu::simd::{Floats, Simd, dispatch, prefetch};
use crate::cpu::{Isa, Scratch};

/// Positions that are widened to f32 together.
const KEYS: usize = 96;
/// The panels of 32 queries that share those.
const TASK_PANELS: usize = 4;

static COUNTING: [u32; 256] = {
    let (mut numbers, mut index) = ([0; 256], 0);
    while index < 256 {
        numbers[index] = index as u32;
        index += 1;
    }
    numbers
};

/// Attends for the first `rows` rows, which are consecutive positions of one sequence.
pub(super) fn attend(layer: &Layer, pool: &mut Pool, rows: usize) {
    const TASK_QUERIES: usize = TASK_PANELS * TILE_ROWS;
    let (isa, queries) = (pool.isa, rows * layer.group());
    let tasks = queries.div_ceil(TASK_QUERIES);
    pool.run(layer.op.kv_heads * tasks, |task, scratch| {
        // Later queries take longer, so they go first.
        let first = (tasks - 1 - task % tasks) * TASK_QUERIES;
        attend_queries(isa, layer, task / tasks, first..queries.min(first + TASK_QUERIES), scratch);
    });
}

/// Up to 32 queries of one KV head. Query `q` is head `q % group` of that KV head, in row `q / group`.
struct Panel<'a> {
    kv_head: usize,
    queries: Range<usize>,
    /// `[head_width]`, as is `sums`.
    steps: &'a mut [TileRow],
    /// The values, weighted by `exp(score - largest)`.
    sums: &'a mut [TileRow],
    largest: TileRow,
    /// Of the weights.
    totals: TileRow,
}

impl Panel<'_> {
    /// The row and the head of each lane.
    fn heads(&self, layer: &Layer) -> impl Iterator<Item = (usize, usize)> + use<> {
        let (group, kv_head) = (layer.group(), self.kv_head);
        self.queries.clone().map(move |query| (query / group, kv_head * group + query % group))
    }
}

fn attend_queries(isa: Isa, layer: &Layer, kv_head: usize, queries: Range<usize>, scratch: &mut Scratch) {
    let (width, position) = (layer.op.head_width, |query: usize| layer.rows[query / layer.group()].position);
    let Scratch { tiles: [memory, scores, _], floats, .. } = scratch;
    let (keys, values) = floats.reuse(2 * KEYS * width).split_at_mut(KEYS * width);
    let memory = memory.reuse(TASK_PANELS * 2 * width);
    memory.fill([0.0; TILE_ROWS]);
    let mut panels = Vec::with_capacity(TASK_PANELS);
    for (first, memory) in queries.clone().step_by(TILE_ROWS).zip(memory.chunks_exact_mut(2 * width)) {
        let ((steps, sums), queries) = (memory.split_at_mut(width), first..queries.end.min(first + TILE_ROWS));
        let panel = Panel { kv_head, queries, steps, sums, largest: [f32::MIN; TILE_ROWS], totals: [0.0; TILE_ROWS] };
        for (lane, (row, head)) in panel.heads(layer).enumerate() {
            panel.steps.iter_mut().zip(layer.query_and_gate(row, head)).for_each(|(step, &value)| step[lane] = value);
        }
        panels.push(panel);
    }

    let end = position(queries.end - 1) + 1;
    for first in (0..end).step_by(KEYS) {
        let positions = first..end.min(first + KEYS);
        match layer.cache.shape.int8 {
            true => dispatch!(isa, widen::<true>(layer, kv_head, positions, keys, values)),
            false => dispatch!(isa, widen::<false>(layer, kv_head, positions, keys, values)),
        }
        for panel in panels.iter_mut().filter(|panel| position(panel.queries.end - 1) >= first) {
            let (scores, lanes) =
                (scores.reuse(KEYS.min(position(panel.queries.end - 1) + 1 - first)), panel.queries.len());
            let by_key = FloatRows { values: keys, picks: &COUNTING, row_stride: width, step_stride: 1 };
            multiply_floats(isa, &by_key, panel.steps, TILE_ROWS, None, scores);
            if position(panel.queries.start) + 1 < first + scores.len() {
                for (lane, query) in panel.queries.clone().enumerate() {
                    let future = &mut scores[..].iter_mut().skip((position(query) + 1).saturating_sub(first));
                    future.for_each(|scores| scores[lane] = f32::NEG_INFINITY);
                }
            }
            let keep = dispatch!(isa, weigh(panel, scores));
            let by_column = FloatRows { values, picks: &COUNTING, row_stride: 1, step_stride: width };
            multiply_floats(isa, &by_column, scores, lanes, Some(&keep), panel.sums);
        }
    }
    for panel in &panels {
        dispatch!(isa, finish(layer, panel, &mut keys[..width]));
    }
}

#[inline(always)]
fn widen<S: Simd, const INT8: bool>(
    _: S,
    layer: &Layer,
    kv_head: usize,
    positions: Range<usize>,
    keys: &mut [f32],
    values: &mut [f32],
) {
    let (width, shape, bytes) = (layer.op.head_width, layer.cache.shape, &*layer.cache.bytes);
    let pages = layer.validator.pages(layer.rows[0].sequence);
    for (distance, floats) in [(0, keys), (shape.value_distance(), values)] {
        for (position, floats) in positions.clone().zip(floats.chunks_exact_mut(width)) {
            let row = &bytes[shape.key_offset(pages, kv_head, position) + distance..][..shape.row_bytes];
            prefetch(row, 8 * shape.row_bytes, shape.row_bytes);
            for (group, floats) in floats.chunks_exact_mut(GROUP).enumerate() {
                for (index, floats) in floats.chunks_exact_mut(S::Floats::LANES).enumerate() {
                    // SAFETY: the row has as many values as `floats`.
                    unsafe { read::<S::Floats, INT8>(row.as_ptr(), group, index) }.store(floats);
                }
            }
        }
    }
}

/// Turns scores into weights, and returns what the earlier weights shrink by.
#[inline(always)]
fn weigh<S: Simd>(_: S, panel: &mut Panel, scores: &mut [TileRow]) -> TileRow {
    let mut keep = [0.0; TILE_ROWS];
    for lane in (0..TILE_ROWS).step_by(S::Floats::LANES) {
        let before = S::Floats::load(&panel.largest[lane..]);
        let mut largest = before;
        for scores in &*scores {
            largest = largest.max(S::Floats::load(&scores[lane..]));
        }
        let mut total = S::Floats::zero();
        for scores in &mut *scores {
            let weights = (S::Floats::load(&scores[lane..]) - largest).exp();
            weights.store(&mut scores[lane..]);
            total = total + weights;
        }
        let shrink = (before - largest).exp();
        S::Floats::load(&panel.totals[lane..]).mul_add(shrink, total).store(&mut panel.totals[lane..]);
        largest.store(&mut panel.largest[lane..]);
        shrink.store(&mut keep[lane..]);
    }
    keep
}

#[inline(always)]
fn finish<S: Simd>(_: S, layer: &Layer, panel: &Panel, sums: &mut [f32]) {
    for (lane, (row, head)) in panel.heads(layer).enumerate() {
        sums.iter_mut().zip(&*panel.sums).for_each(|(sum, step)| *sum = step[lane]);
        // SAFETY: a query is in one panel.
        unsafe { layer.finish::<S::Floats>(row, head, sums, panel.totals[lane]) };
    }
}
