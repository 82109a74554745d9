//! Attention a row at a time, straight from the cache. The heads that share a KV head read it together.

use std::array::from_fn;
use std::ops::Range;

use super::cache::{group_bytes, load};
use super::{Layer, Selection};
use crate::cpu::layouts::GROUP;
use crate::cpu::math::{add_scaled, largest};
use crate::cpu::memory::Aligned;
use crate::cpu::pool::Pool;
use crate::cpu::simd::{Floats, Simd, dispatch, prefetch};
use crate::cpu::{Isa, Scratch};

/// A decode row's positions are cut into pieces, by their count alone, so that more threads than KV heads have work.
const PIECE_POSITIONS: usize = 256;
const MOST_PIECES: usize = 32;

/// Positions whose keys or values stay in the first cache while all heads use them.
const BATCH: usize = 16;

/// A head's share of a piece is its weighted values, then its largest score, its total weight and padding.
const SHARE_EXTRA: usize = 16;

/// The positions that a row sees: those of some blocks, then a run.
struct Visible<'a> {
    blocks: &'a [u32],
    block_tokens: usize,
    run: Range<usize>,
}

impl<'a> Visible<'a> {
    fn of(layer: &Layer, selection: Option<&Selection<'a>>, row: usize) -> Self {
        let end = layer.rows[row].position + 1;
        match selection {
            Some(&Selection { blocks, block_tokens, budget_blocks }) if end / block_tokens > budget_blocks => {
                let blocks = &blocks[row * budget_blocks..][..budget_blocks];
                Visible { blocks, block_tokens, run: end - end % block_tokens..end }
            }
            _ => Visible { blocks: &[], block_tokens: 1, run: 0..end },
        }
    }

    fn count(&self) -> usize {
        self.blocks.len() * self.block_tokens + self.run.len()
    }

    fn position(&self, index: usize) -> usize {
        match index.checked_sub(self.blocks.len() * self.block_tokens) {
            Some(index) => self.run.start + index,
            // Blocks divide a page, so their length is a power of two.
            None => {
                let block = self.blocks[index >> self.block_tokens.trailing_zeros()] as usize;
                block * self.block_tokens + (index & (self.block_tokens - 1))
            }
        }
    }
}

/// Some of the positions that one row's heads see of one KV head.
struct Piece {
    row: usize,
    kv_head: usize,
    indices: Range<usize>,
}

/// For a decode step.
pub(super) fn attend_in_pieces(
    layer: &Layer,
    pool: &mut Pool,
    selection: Option<&Selection>,
    memory: &mut Aligned<f32>,
) {
    let (isa, mut pieces) = (pool.isa, Vec::new());
    for row in 0..layer.rows.len() {
        let count = Visible::of(layer, selection, row).count();
        let length = count.div_ceil(count.div_ceil(PIECE_POSITIONS).min(MOST_PIECES));
        for kv_head in 0..layer.op.kv_heads {
            let piece = |first: usize| Piece { row, kv_head, indices: first..count.min(first + length) };
            pieces.extend((0..count).step_by(length).map(piece));
        }
    }
    let piece_values = layer.group() * (layer.op.head_width + SHARE_EXTRA);
    let mut shares = memory.reuse(pieces.len() * piece_values);
    pool.for_chunks(shares, piece_values, |task, shares, scratch| {
        attend_piece(isa, layer, selection, &pieces[task], shares, scratch);
    });
    for pieces in pieces.chunk_by(|_, next| next.indices.start > 0) {
        let own = shares.split_off_mut(..pieces.len() * piece_values).expect("every piece has its shares");
        dispatch!(isa, merge(layer, &pieces[0], own));
    }
}

/// For rows of a prompt, which are many enough to keep all threads busy.
pub(super) fn attend_whole(layer: &Layer, pool: &mut Pool, selection: Option<&Selection>, rows: Range<usize>) {
    let isa = pool.isa;
    pool.run(layer.op.kv_heads * rows.len(), |task, scratch| {
        let row = rows.start + task % rows.len();
        let piece = Piece { row, kv_head: task / rows.len(), indices: 0..Visible::of(layer, selection, row).count() };
        let mut shares = vec![0.0; layer.group() * (layer.op.head_width + SHARE_EXTRA)];
        attend_piece(isa, layer, selection, &piece, &mut shares, scratch);
        dispatch!(isa, merge(layer, &piece, &mut shares));
    });
}

/// Adds up the shares of all pieces of a row and KV head, and finishes its heads.
#[inline(always)]
fn merge<S: Simd>(_: S, layer: &Layer, piece: &Piece, shares: &mut [f32]) {
    let (width, group) = (layer.op.head_width, layer.group());
    for head in 0..group {
        let shares = shares.chunks_exact(width + SHARE_EXTRA).skip(head).step_by(group);
        let largest = shares.clone().map(|share| share[width]).fold(f32::MIN, f32::max);
        let (sums, mut total) = (&mut [0.0; 256][..width], 0.0);
        for share in shares {
            let shrink = (share[width] - largest).exp();
            add_scaled(sums, shrink, share);
            total += shrink * share[width + 1];
        }
        // SAFETY: each row and KV head is merged once.
        unsafe { layer.finish::<S::Floats>(piece.row, piece.kv_head * group + head, sums, total) };
    }
}

fn attend_piece(
    isa: Isa,
    layer: &Layer,
    selection: Option<&Selection>,
    piece: &Piece,
    shares: &mut [f32],
    Scratch { offsets, floats, .. }: &mut Scratch,
) {
    let (visible, pages) =
        (Visible::of(layer, selection, piece.row), layer.ledger.pages(layer.rows[piece.row].sequence));
    let (shape, padded) = (layer.cache.shape, piece.indices.len().next_multiple_of(BATCH));
    offsets.clear();
    offsets.extend(piece.indices.clone().map(|index| shape.key_offset(pages, piece.kv_head, visible.position(index))));
    offsets.resize(padded, offsets[0]);
    let scores = floats.reuse(layer.group() * padded);
    match shape.int8 {
        true => dispatch!(isa, attend_offsets::<true>(layer, piece, offsets, scores, shares)),
        false => dispatch!(isa, attend_offsets::<false>(layer, piece, offsets, scores, shares)),
    }
}

/// Covers a group's heads with tiles of three, two or one.
macro_rules! in_head_tiles {
    ($group:expr, $first:ident, $size:ident $body:block) => {
        let mut $first = 0;
        while $first < $group {
            in_head_tiles!(@by $group - $first, $first, $size $body; 1 => 1, 2 | 4 => 2, _ => 3);
        }
    };
    (@by $left:expr, $first:ident, $size:ident $body:block; $($pattern:pat => $heads:literal),*) => {
        match $left {
            $($pattern => {
                const $size: usize = $heads;
                $body
                $first += $heads;
            })*
        }
    };
}

/// `offsets` are those of the piece's keys, padded to whole batches, and `scores` is `[group, offsets]`.
#[inline(always)]
fn attend_offsets<S: Simd, const INT8: bool>(
    _: S,
    layer: &Layer,
    piece: &Piece,
    offsets: &[usize],
    scores: &mut [f32],
    shares: &mut [f32],
) {
    let (width, group, shape, padded) = (layer.op.head_width, layer.group(), layer.cache.shape, offsets.len());
    let (keys, values) = (&*layer.cache.bytes, &layer.cache.bytes[shape.value_distance()..]);
    // Reading runs a batch ahead, from the keys on into the values.
    let mut ahead = offsets.iter().copied().chain(offsets.iter().map(|offset| offset + shape.value_distance()));
    let mut read_ahead = |count: usize| ahead.by_ref().take(count).for_each(|at| prefetch(keys, at, shape.row_bytes));
    read_ahead(BATCH);

    for (first, offsets) in (0..).step_by(4).zip(offsets.as_chunks::<4>().0) {
        read_ahead(4);
        let keys = offsets.map(|offset| &keys[offset..][..shape.row_bytes]);
        in_head_tiles!(group, head, HEADS {
            let queries = from_fn(|index| &layer.query_and_gate(piece.row, piece.kv_head * group + head + index)[..width]);
            for (index, four) in score::<S::Floats, INT8, HEADS>(queries, keys).into_iter().enumerate() {
                scores[(head + index) * padded + first..][..4].copy_from_slice(&four);
            }
        });
    }

    shares.fill(0.0);
    for (scores, share) in scores.chunks_exact_mut(padded).zip(shares.chunks_exact_mut(width + SHARE_EXTRA)) {
        scores[piece.indices.len()..].fill(f32::NEG_INFINITY);
        let (largest, mut total) = (largest::<S::Floats>(scores), S::Floats::zero());
        for scores in scores.chunks_exact_mut(S::Floats::LANES) {
            let weights = (S::Floats::load(scores) - S::Floats::splat(largest)).exp();
            weights.store(scores);
            total = total + weights;
        }
        (share[width], share[width + 1]) = (largest, total.sum());
    }

    for (first, offsets) in (0..).step_by(BATCH).zip(offsets.as_chunks::<BATCH>().0) {
        read_ahead(BATCH);
        in_head_tiles!(group, head, HEADS {
            let weights = from_fn(|index| &scores[(head + index) * padded + first..].as_chunks().0[0]);
            let shares = &mut shares[head * (width + SHARE_EXTRA)..];
            add_values::<S::Floats, INT8, HEADS>(values, offsets, weights, shares, width);
        });
    }
}

#[inline(always)]
fn score<F: Floats, const INT8: bool, const HEADS: usize>(
    queries: [&[f32]; HEADS],
    keys: [&[u8]; 4],
) -> [[f32; 4]; HEADS] {
    let mut sums = [[F::zero(); 4]; HEADS];
    for group in 0..queries[0].len() / GROUP {
        let queries = queries.map(|query| &query.as_chunks::<GROUP>().0[group]);
        let keys = keys.map(|key| &key[group * group_bytes(INT8)..][..group_bytes(INT8)]);
        for index in 0..GROUP / F::LANES {
            for (position, key) in keys.into_iter().enumerate() {
                let key = load::<F, INT8>(key, index);
                for (sums, query) in sums.iter_mut().zip(queries) {
                    sums[position] = key.mul_add(F::load(&query[index * F::LANES..]), sums[position]);
                }
            }
        }
    }
    let mut scores = [[0.0; 4]; HEADS];
    for (scores, sums) in scores.iter_mut().zip(sums) {
        *scores = F::sums(sums);
    }
    scores
}

#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn add_values<F: Floats, const INT8: bool, const HEADS: usize>(
    values: &[u8],
    offsets: &[usize; BATCH],
    weights: [&[f32; BATCH]; HEADS],
    shares: &mut [f32],
    width: usize,
) {
    let vectors = GROUP / F::LANES;
    for group in 0..width / GROUP {
        let (mut sums, values) = ([[F::zero(); 4]; HEADS], &values[group * group_bytes(INT8)..]);
        for position in 0..BATCH {
            let value = &values[offsets[position]..][..group_bytes(INT8)];
            for index in 0..vectors {
                let value = load::<F, INT8>(value, index);
                for head in 0..HEADS {
                    sums[head][index] = value.mul_add(F::splat(weights[head][position]), sums[head][index]);
                }
            }
        }
        for head in 0..HEADS {
            let share = &mut shares[head * (width + SHARE_EXTRA) + group * GROUP..][..GROUP];
            for index in 0..vectors {
                (F::load(&share[index * F::LANES..]) + sums[head][index]).store(&mut share[index * F::LANES..]);
            }
        }
    }
}
