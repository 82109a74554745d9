//! Attention over the paged KV cache: [`tiled`] for the tokens of a prompt, and [`rows`] for a few tokens or for
//! tokens that each see their own choice of positions.

mod cache;
mod heads;
mod rope;
mod rows;
mod tiled;

pub(super) use cache::KvCache;
pub(super) use rope::Turns;

use super::math::normalise;
use super::memory::{Aligned, Disjoint};
use super::simd::{Floats, Simd, dispatch};
use super::step::Step;
use crate::backend::{CallValidator, MAX_DECODE_ROWS, Row};
use crate::network::Attention;

/// What an indexer chose for each row of a step.
pub(super) struct Selection<'a> {
    /// `[rows, budget_blocks]`. A row uses as many as it has whole blocks, if those are fewer.
    pub blocks: &'a [u32],
    pub block_tokens: usize,
    pub budget_blocks: usize,
}

/// Memory that all attention layers share.
#[derive(Default)]
pub(super) struct Workspace {
    pub turns: Turns,
    pieces: Aligned<f32>,
}

/// One layer's attention, once its keys and values are in the cache.
struct Layer<'a> {
    op: &'a Attention,
    cache: &'a KvCache,
    validator: &'a CallValidator,
    rows: &'a [Row],
    /// Normed, turned and scaled.
    queries: &'a [f32],
    output: Disjoint<'a, f32>,
}

impl Layer<'_> {
    /// The query heads that share a KV head.
    fn group(&self) -> usize {
        self.op.heads / self.op.kv_heads
    }

    /// A head's query, followed by its gate if it has one.
    #[inline(always)]
    fn query_and_gate(&self, row: usize, head: usize) -> &[f32] {
        let width = self.op.head_width << usize::from(self.op.gated);
        &self.queries[(row * self.op.heads + head) * width..][..width]
    }

    /// Writes a head's result, which is `sums / total`, gated.
    ///
    /// # Safety
    /// No other thread may finish the same head of the same row.
    #[inline(always)]
    unsafe fn finish<F: Floats>(&self, row: usize, head: usize, sums: &[f32], total: f32) {
        let (width, scale) = (self.op.head_width, F::splat(1.0 / total));
        // SAFETY: the caller has this head alone.
        let output = unsafe { self.output.part((row * self.op.heads + head) * width, width) };
        let gate = &self.query_and_gate(row, head)[width..];
        for at in (0..width).step_by(F::LANES) {
            let mean = F::load(&sums[at..]) * scale;
            if self.op.gated { mean * F::load(&gate[at..]).sigmoid() } else { mean }.store(&mut output[at..]);
        }
    }
}

pub(super) fn attend(
    op: &Attention,
    step: &mut Step,
    cache: &mut KvCache,
    selection: Option<&Selection>,
    workspace: &mut Workspace,
) {
    const TASK_ROWS: usize = 8;
    let (isa, rows, validator) = (step.pool.isa, step.rows, step.validator);
    workspace.turns.prepare(step.pool, &op.rope, rows, validator);
    let query_width = step.buffers.width(op.query);
    let [queries, keys, values, output] = step.buffers.get_mut([op.query, op.key, op.value, op.output]);
    let inputs = Inputs { op, turns: &workspace.turns, keys, values, cache: cache.writer(), validator };
    step.pool.for_chunks(queries, TASK_ROWS * query_width, |task, queries, _| {
        for (row, queries) in (task * TASK_ROWS..).zip(queries.chunks_exact_mut(query_width)) {
            dispatch!(isa, prepare_row(&inputs, row, &rows[row], queries));
        }
    });

    let layer = Layer { op, cache, validator, rows, queries, output: Disjoint::new(output) };
    if rows.len() <= MAX_DECODE_ROWS {
        return rows::attend_in_pieces(&layer, step.pool, selection, &mut workspace.pieces);
    }
    let sees_all = |row: &Row| selection.is_none_or(|all| (row.position + 1) / all.block_tokens <= all.budget_blocks);
    let dense_rows = rows.partition_point(sees_all);
    tiled::attend(&layer, step.pool, dense_rows);
    rows::attend_whole(&layer, step.pool, selection, dense_rows..rows.len());
}

struct Inputs<'a> {
    op: &'a Attention,
    turns: &'a Turns,
    keys: &'a [f32],
    values: &'a [f32],
    cache: cache::Writer<'a>,
    validator: &'a CallValidator,
}

/// Readies a row's queries in place, and appends its keys and values to the cache.
#[inline(always)]
fn prepare_row<S: Simd>(_: S, inputs: &Inputs, index: usize, row: &Row, queries: &mut [f32]) {
    let (op, width) = (inputs.op, inputs.op.head_width);
    for query_and_gate in queries.chunks_exact_mut(width << usize::from(op.gated)) {
        let query = &mut query_and_gate[..width];
        if let Some(norm) = &op.query_norm {
            normalise::<S::Floats>(query, &norm.weight, norm.epsilon);
        }
        inputs.turns.turn(index, query);
        query.iter_mut().for_each(|value| *value *= op.scale);
    }
    let key = &mut [0.0; 256][..width];
    for head in 0..op.kv_heads {
        let start = (index * op.kv_heads + head) * width;
        key.copy_from_slice(&inputs.keys[start..][..width]);
        if let Some(norm) = &op.key_norm {
            normalise::<S::Floats>(key, &norm.weight, norm.epsilon);
        }
        inputs.turns.turn(index, key);
        let (pages, value) = (inputs.validator.pages(row.sequence), &inputs.values[start..][..width]);
        // SAFETY: the rows of a step are different positions, and a page that is being filled has one sequence.
        unsafe { inputs.cache.put::<S::Floats>(pages, head, row.position, key, value) };
    }
}
