//! Causal attention over KV pages, and the indexer that makes it sparse.

use super::Run;
use super::math::{add_scaled, best, dot, multiply, normalise, sigmoid, softmax};
use super::matmul::Math;
use super::rows::{Buffers, Rows};
use crate::backend::PAGE_TOKENS;
use crate::network::{Attention, Indexer, Norm, Op, Pairing, Rope};

/// What one attention keeps in the KV pages.
#[derive(Clone, Default)]
pub struct KvCache {
    keys: Paged,
    values: Paged,
    /// The indexer's, each at the position of its block's first token.
    block_keys: Paged,
}

impl KvCache {
    pub fn copy_page(&mut self, from: usize, to: usize) {
        for Paged(rows) in [&mut self.keys, &mut self.values, &mut self.block_keys] {
            rows.resize(rows.len().max((from.max(to) + 1) * PAGE_TOKENS), Vec::new());
            (0..PAGE_TOKENS).for_each(|row| rows[to * PAGE_TOKENS + row] = rows[from * PAGE_TOKENS + row].clone());
        }
    }

    pub fn page(&mut self, page: usize) -> impl Iterator<Item = &mut Vec<f32>> {
        [&mut self.keys, &mut self.values, &mut self.block_keys].into_iter().flat_map(move |Paged(rows)| {
            rows.resize(rows.len().max((page + 1) * PAGE_TOKENS), Vec::new());
            &mut rows[page * PAGE_TOKENS..][..PAGE_TOKENS]
        })
    }

    pub fn values_per_token(op: &Op) -> usize {
        let Op::Attention(op) = op else { return 0 };
        2 * op.kv_heads * op.head_width + op.indexer.as_ref().map_or(0, |indexer| indexer.width / indexer.block_tokens)
    }
}

/// A row for each position of each page, allocated when it is written.
#[derive(Clone, Default)]
struct Paged(Vec<Vec<f32>>);

impl Paged {
    fn index(pages: &[u32], position: usize) -> usize {
        pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS
    }

    fn store(&mut self, pages: &[u32], position: usize, row: &[f32]) {
        let index = Paged::index(pages, position);
        self.0.resize(self.0.len().max(index + 1), Vec::new());
        self.0[index] = row.to_vec();
    }

    /// One head of a row. That of a position which was never written is empty, and so acts as zeros.
    fn head(&self, pages: &[u32], position: usize, head: usize, width: usize) -> &[f32] {
        let row = self.0.get(Paged::index(pages, position));
        row.and_then(|row| row.get(head * width..(head + 1) * width)).unwrap_or_default()
    }
}

pub fn attend(op: &Attention, buffers: &mut Buffers, mut run: Run, cache: &mut KvCache, math: Math) {
    let (width, group) = (op.head_width, op.heads / op.kv_heads);
    let [queries, mut keys, values] = [op.query, op.key, op.value].map(|buffer| buffers.get(buffer, run.rows.clone()));
    for (position, (key, value)) in (run.start..).zip(keys.iter_mut().zip(values.iter())) {
        let axes = run.rope.at(position);
        key.chunks_exact_mut(width).for_each(|head| norm_and_turn(head, op.key_norm.as_ref(), &op.rope, axes));
        cache.keys.store(run.pages, position, key);
        cache.values.store(run.pages, position, value);
    }
    let indexer = op.indexer.as_ref().map(|indexer| {
        pool_keys(indexer, &op.rope, &buffers.get(indexer.key, run.rows.clone()), &mut run, cache);
        (indexer, buffers.get(indexer.query, run.rows.clone()))
    });

    let work = queries.values.len() * (run.start + queries.count());
    let outputs = math.in_parallel(queries.count(), work, |token| {
        let position = run.start + token;
        let visible = match &indexer {
            Some((indexer, queries)) => select(indexer, &op.rope, queries.row(token), position, &run, cache),
            None => (0..=position).collect(),
        };
        let mut output = Rows::zeros(op.heads, width);
        let heads = queries.row(token).chunks_exact(queries.width / op.heads);
        for (head, (query_and_gate, output)) in heads.zip(output.iter_mut()).enumerate() {
            let (mut query, gate) = (query_and_gate[..width].to_vec(), &query_and_gate[width..]);
            norm_and_turn(&mut query, op.query_norm.as_ref(), &op.rope, run.rope.at(position));
            let score = |&seen| op.scale * dot(&query, cache.keys.head(run.pages, seen, head / group, width));
            for (&seen, weight) in visible.iter().zip(softmax(visible.iter().map(score).collect())) {
                add_scaled(output, weight, cache.values.head(run.pages, seen, head / group, width));
            }
            output.iter_mut().zip(gate).for_each(|(output, &gate)| *output *= sigmoid(gate));
        }
        output.values
    });
    buffers.set(op.output, run.rows.start, &Rows { width: op.heads * width, values: outputs.concat() });
}

/// `axes` are the token's [`crate::backend::RopePositions`].
pub fn norm_and_turn(head: &mut [f32], norm: Option<&Norm>, rope: &Rope, axes: [usize; 3]) {
    if let Some(norm) = norm {
        normalise(head, &norm.weight, norm.epsilon);
    }
    for (pair, frequency) in rope.frequencies.iter().enumerate() {
        let (first, second) = match rope.pairing {
            Pairing::Neighbours => (2 * pair, 2 * pair + 1),
            Pairing::Halves => (pair, pair + rope.frequencies.len()),
        };
        let (sin, cos) = (axes[pair % 3] as f32 * frequency).sin_cos();
        let (a, b) = (head[first], head[second]);
        head[first] = rope.magnitude * (a * cos - b * sin);
        head[second] = rope.magnitude * (b * cos + a * sin);
    }
}

/// Stores the key of each block that these tokens complete. The state sums the raw keys of the open block.
fn pool_keys(indexer: &Indexer, rope: &Rope, raw_keys: &Rows, run: &mut Run, cache: &mut KvCache) {
    let sum = &mut run.state.sums;
    for (position, raw_key) in (run.start..).zip(raw_keys.iter()) {
        sum.resize(indexer.width, 0.0);
        add_scaled(sum, 1.0, raw_key);
        if (position + 1).is_multiple_of(indexer.block_tokens) {
            let (mut key, first) = (std::mem::take(sum), position + 1 - indexer.block_tokens);
            multiply(&mut key, 1.0 / indexer.block_tokens as f32);
            norm_and_turn(&mut key, Some(&indexer.key_norm), rope, run.rope.at(first));
            cache.block_keys.store(run.pages, first, &key);
        }
    }
}

/// The positions that a token sees.
fn select(indexer: &Indexer, rope: &Rope, query: &[f32], position: usize, run: &Run, cache: &KvCache) -> Vec<usize> {
    let &Indexer { width, block_tokens, budget_blocks, .. } = indexer;
    let mut heads = Rows { width, values: query.to_vec() };
    heads.iter_mut().for_each(|head| norm_and_turn(head, Some(&indexer.query_norm), rope, run.rope.at(position)));
    let score = |block| -> f32 {
        let key = cache.block_keys.head(run.pages, block * block_tokens, 0, width);
        heads.iter().map(|head| dot(head, key).max(0.0)).sum()
    };
    let blocks = (position + 1) / block_tokens;
    let chosen = best(&(0..blocks).map(score).collect::<Vec<_>>(), budget_blocks);
    let tokens = chosen.into_iter().flat_map(|block| block * block_tokens..(block + 1) * block_tokens);
    tokens.chain(blocks * block_tokens..=position).collect()
}
