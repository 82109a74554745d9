//! The indexer of sparse attention: it keeps a pooled key for each block, and selects the blocks that a token sees.

use std::array::from_fn;

use half::f16;

use super::attention::{Selection, Turns};
use super::math::{F16_LIMIT, add_scaled, normalise};
use super::memory::{Aligned, Disjoint};
use super::recurrent::Slots;
use super::simd::{Floats, Simd, dispatch};
use super::step::Step;
use crate::Result;
use crate::backend::{Limits, PAGE_TOKENS, Row};
use crate::network::{Indexer, Norm, Rope};

/// Keys are stored in groups of this many blocks, `[width, GROUP_BLOCKS]`, so that each lane scores a block.
const GROUP_BLOCKS: usize = 32;

/// Rows that are scored and then selected for together. It bounds the memory for scores.
const BATCH_ROWS: usize = 128;

/// Rows that meet a page's keys in one task.
const TASK_ROWS: usize = 16;

pub(super) struct Keys {
    /// Group by group, for each page.
    pooled: Aligned<f16>,
    page_values: usize,
    /// The sum of the raw keys of each sequence's open block.
    pub open: Slots,
}

impl Keys {
    pub fn page_bytes(op: &Indexer) -> usize {
        (PAGE_TOKENS / op.block_tokens).next_multiple_of(GROUP_BLOCKS) * op.width * size_of::<f16>()
    }

    pub fn new(op: &Indexer, limits: &Limits) -> Result<Keys> {
        let page_values = Keys::page_bytes(op) / size_of::<f16>();
        let pooled = Aligned::try_zeroed(page_values.saturating_mul(limits.pages), "one layer's indexer keys")?;
        Ok(Keys { pooled, page_values, open: Slots::new(op.width, limits)? })
    }

    pub fn page(&mut self, page: usize) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.pooled[page * self.page_values..][..self.page_values])
    }

    pub fn copy_page(&mut self, from: usize, to: usize) {
        self.pooled.copy_within(from * self.page_values..(from + 1) * self.page_values, to * self.page_values);
    }

    /// Stores the key of each block that the step completes.
    fn append(&mut self, op: &Indexer, rope: &Rope, step: &mut Step, turns: &mut Turns) {
        let [raw_keys] = step.buffers.get_mut([op.key]);
        // The first token of each such block. The blocks' means take the place of the first raw keys.
        let mut blocks = Vec::new();
        for run in self.open.begin(step.rows) {
            let sum = &mut self.open.values[run.state..][..op.width];
            for (index, row) in run.rows.clone().zip(&step.rows[run.rows]) {
                add_scaled(sum, 1.0 / op.block_tokens as f32, &raw_keys[index * op.width..][..op.width]);
                if (row.position + 1).is_multiple_of(op.block_tokens) {
                    raw_keys[blocks.len() * op.width..][..op.width].copy_from_slice(sum);
                    sum.fill(0.0);
                    blocks.push(Row { position: row.position + 1 - op.block_tokens, ..*row });
                }
            }
        }
        turns.prepare(step.pool, rope, &blocks, step.validator);
        for (index, (first, key)) in blocks.iter().zip(raw_keys.chunks_exact_mut(op.width)).enumerate() {
            dispatch!(step.pool.isa, norm_and_turn(key, &op.key_norm, turns, index));
            let page = step.validator.pages(first.sequence)[first.position / PAGE_TOKENS] as usize;
            let block = first.position % PAGE_TOKENS / op.block_tokens;
            let group = &mut self.pooled[page * self.page_values + block / GROUP_BLOCKS * GROUP_BLOCKS * op.width..];
            for (lanes, value) in group.chunks_exact_mut(GROUP_BLOCKS).zip(key) {
                lanes[block % GROUP_BLOCKS] = f16::from_f32(value.clamp(-F16_LIMIT, F16_LIMIT));
            }
        }
    }
}

/// Memory that all indexers share.
#[derive(Default)]
pub(super) struct Workspace {
    block_turns: Turns,
    /// For each row of a batch, the scores of whole pages.
    scores: Aligned<f32>,
    chosen: Aligned<u32>,
}

/// The most that the workspace takes.
pub(super) fn workspace_bytes(op: &Indexer, limits: &Limits) -> usize {
    let (blocks, rows) = (limits.context.next_multiple_of(PAGE_TOKENS) / op.block_tokens, limits.buffer_rows());
    (blocks * rows.min(BATCH_ROWS) + op.budget_blocks.min(blocks) * rows) * size_of::<f32>()
}

/// `None` if every row sees all its blocks. `turns` is attention's, which needs the same.
pub(super) fn select<'a>(
    op: &Indexer,
    rope: &Rope,
    step: &mut Step,
    keys: &mut Keys,
    turns: &mut Turns,
    Workspace { block_turns, scores, chosen }: &'a mut Workspace,
) -> Option<Selection<'a>> {
    keys.append(op, rope, step, block_turns);
    let &Indexer { block_tokens, budget_blocks, .. } = op;
    let (isa, rows, validator, page_blocks) = (step.pool.isa, step.rows, step.validator, PAGE_TOKENS / block_tokens);
    // The blocks that a row chooses from: none, if it sees them all.
    let candidates =
        |row: usize| Some((rows[row].position + 1) / block_tokens).filter(|&blocks| blocks > budget_blocks);
    let first_row = (0..rows.len()).find(|&row| candidates(row).is_some())?;

    turns.prepare(step.pool, rope, rows, validator);
    let ([queries], query_values) = (step.buffers.get_mut([op.query]), op.heads * op.width);
    step.pool.for_chunks(queries, TASK_ROWS * query_values, |task, queries, _| {
        for (index, head) in queries.chunks_exact_mut(op.width).enumerate() {
            dispatch!(isa, norm_and_turn(head, &op.query_norm, turns, task * TASK_ROWS + index / op.heads));
        }
    });

    let chosen = chosen.reuse(rows.len() * budget_blocks);
    for start in (first_row..rows.len()).step_by(BATCH_ROWS) {
        let batch = start..rows.len().min(start + BATCH_ROWS);
        let pages = batch.clone().filter_map(candidates).max().unwrap_or(0).div_ceil(page_blocks);
        let (row_scores, parts) = (pages * page_blocks, batch.len().div_ceil(TASK_ROWS));
        let scores = scores.reuse(batch.len() * row_scores);
        let shared_scores = Disjoint::new(scores);
        step.pool.run(pages * parts, |task, _| {
            let (page, first) = (task / parts, task / parts * page_blocks);
            let own_rows = batch.clone().skip(task % parts * TASK_ROWS).take(TASK_ROWS);
            for row in own_rows.filter(|&row| candidates(row).is_some_and(|blocks| blocks > first)) {
                let pooled = &keys.pooled[validator.pages(rows[row].sequence)[page] as usize * keys.page_values..];
                // SAFETY: each page of each row has one task.
                let scores = unsafe { shared_scores.part((row - start) * row_scores + first, page_blocks) };
                dispatch!(isa, score_page(&queries[row * query_values..][..query_values], op.width, pooled, scores));
            }
        });
        let chosen = &mut chosen[batch.start * budget_blocks..batch.end * budget_blocks];
        step.pool.for_chunks(chosen, budget_blocks, |index, chosen, scratch| {
            if let Some(blocks) = candidates(start + index) {
                choose(&scores[index * row_scores..][..blocks], scratch.floats.reuse(blocks), chosen);
            }
        });
    }
    Some(Selection { blocks: chosen, block_tokens, budget_blocks })
}

#[inline(always)]
fn norm_and_turn<S: Simd>(_: S, head: &mut [f32], norm: &Norm, turns: &Turns, row: usize) {
    normalise::<S::Floats>(head, &norm.weight, norm.epsilon);
    turns.turn(row, head);
}

#[inline(always)]
fn score_page<S: Simd>(_: S, query: &[f32], width: usize, pooled: &[f16], scores: &mut [f32]) {
    for (scores, group) in scores.chunks_mut(GROUP_BLOCKS).zip(pooled.chunks_exact(width * GROUP_BLOCKS)) {
        let (mut sums, group) = ([0.0; GROUP_BLOCKS], group.as_chunks().0);
        let fours = query.chunks_exact(4 * width);
        for head in fours.remainder().chunks_exact(width) {
            add_heads::<S::Floats, 1>(head, group, &mut sums);
        }
        for four in fours {
            add_heads::<S::Floats, 4>(four, group, &mut sums);
        }
        scores.copy_from_slice(&sums[..scores.len()]);
    }
}

#[inline(always)]
fn add_heads<F: Floats, const HEADS: usize>(
    query: &[f32],
    group: &[[f16; GROUP_BLOCKS]],
    scores: &mut [f32; GROUP_BLOCKS],
) {
    let heads: [&[f32]; HEADS] = from_fn(|head| &query[head * group.len()..][..group.len()]);
    for first in (0..GROUP_BLOCKS).step_by(2 * F::LANES) {
        let mut matmuls = [[F::zero(); 2]; HEADS];
        for (at, lanes) in group.iter().enumerate() {
            let (left, right) = lanes[first..][..2 * F::LANES].split_at(F::LANES);
            // SAFETY: each slice holds a vector of f16s.
            let (left, right) = unsafe { (F::read_f16(left.as_ptr().cast()), F::read_f16(right.as_ptr().cast())) };
            for (matmuls, head) in matmuls.iter_mut().zip(heads) {
                let factor = F::splat(head[at]);
                *matmuls = [left.mul_add(factor, matmuls[0]), right.mul_add(factor, matmuls[1])];
            }
        }
        for (side, scores) in scores[first..][..2 * F::LANES].chunks_exact_mut(F::LANES).enumerate() {
            for matmuls in matmuls {
                (F::load(scores) + matmuls[side].max(F::zero())).store(scores);
            }
        }
    }
}

/// The best blocks, in rising order. Scores are never negative or NaN, so their bits order them.
fn choose(scores: &[f32], spare: &mut [f32], chosen: &mut [u32]) {
    spare.copy_from_slice(scores);
    let bits: &mut [u32] = bytemuck::cast_slice_mut(spare);
    let (_, &mut cut, above) = bits.select_nth_unstable(scores.len() - chosen.len());
    let mut ties = 1 + above.iter().filter(|&&bits| bits == cut).count();
    let mut count = 0;
    for (block, score) in (0..).zip(scores) {
        let Some(next) = chosen.get_mut(count) else { return };
        // Without a branch, which would be mispredicted for about every block that is chosen.
        let tied = score.to_bits() == cut && ties > 0;
        *next = block;
        count += usize::from(tied | (score.to_bits() > cut));
        ties -= usize::from(tied);
    }
}
