//! The query heads that share a KV head attend together to a list of positions, straight from the cache.

use std::array::from_fn;

use super::KvCache;
use super::cache::{group_bytes, read};
use crate::cpu::Isa;
use crate::cpu::layouts::GROUP;
use crate::cpu::math::largest;
use crate::cpu::simd::{Floats, Simd, dispatch, prefetch};

/// Positions whose values stay in the first cache while all heads use them.
pub(super) const BATCH: usize = 16;

/// How many bytes ahead keys and values are asked for, in whole batches.
const READ_AHEAD: usize = 8192;

/// A head's *share* is its weighted values, then its largest score, its total weight and padding.
pub(super) const SHARE_EXTRA: usize = 16;

pub(super) struct Heads<'a> {
    pub cache: &'a KvCache,
    pub queries: &'a [&'a [f32]],
    /// Those of `count` keys in the cache, then of any others up to a whole batch.
    pub offsets: &'a [usize],
    pub count: usize,
}

/// Fills a share for each head. `scores` is room for `[heads, offsets]`.
pub(super) fn attend_offsets(isa: Isa, heads: &Heads, scores: &mut [f32], shares: &mut [f32]) {
    let KvCache { shape, bytes } = heads.cache;
    // The kernels rely on these for every key, value and query that they read.
    assert!(heads.offsets.iter().all(|offset| offset + shape.value_distance() + shape.row_bytes <= bytes.len()));
    assert!(heads.queries.iter().all(|query| query.len() == shape.head_width));
    match shape.int8 {
        true => dispatch!(isa, attend::<true>(heads, scores, shares)),
        false => dispatch!(isa, attend::<false>(heads, scores, shares)),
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

#[inline(always)]
fn attend<S: Simd, const INT8: bool>(_: S, heads: &Heads, scores: &mut [f32], shares: &mut [f32]) {
    let &Heads { cache: &KvCache { shape, ref bytes }, queries, offsets, count } = heads;
    let (keys, values, padded) = (&**bytes, &bytes[shape.value_distance()..], offsets.len());
    let share_length = shape.head_width + SHARE_EXTRA;
    let ahead = (READ_AHEAD / shape.row_bytes).next_multiple_of(BATCH).min(padded);
    for (first, four) in (0..).step_by(4).zip(offsets.as_chunks::<4>().0) {
        let (later, at) = if first + ahead < padded { (keys, first + ahead) } else { (values, first + ahead - padded) };
        offsets[at..][..4].iter().for_each(|&offset| prefetch(later, offset, shape.row_bytes));
        let keys = four.map(|offset| keys.as_ptr().wrapping_add(offset));
        in_head_tiles!(queries.len(), head, HEADS {
            let queries = from_fn(|index| queries[head + index]);
            for (index, four) in score::<S::Floats, INT8, HEADS>(queries, keys).into_iter().enumerate() {
                scores[(head + index) * padded + first..][..4].copy_from_slice(&four);
            }
        });
    }

    shares.fill(0.0);
    for (scores, share) in scores.chunks_exact_mut(padded).zip(shares.chunks_exact_mut(share_length)) {
        scores[count..].fill(f32::NEG_INFINITY);
        let (largest, mut total) = (largest::<S::Floats>(scores), S::Floats::zero());
        for scores in scores.chunks_exact_mut(S::Floats::LANES) {
            let weights = (S::Floats::load(scores) - S::Floats::splat(largest)).exp();
            weights.store(scores);
            total = total + weights;
        }
        (share[shape.head_width], share[shape.head_width + 1]) = (largest, total.sum());
    }

    let batches = offsets.as_chunks::<BATCH>().0;
    for (index, batch) in batches.iter().enumerate() {
        let later = batches.get(index + ahead / BATCH).unwrap_or(batch);
        let batch = Batch { values, offsets: batch, later, width: shape.head_width };
        in_head_tiles!(queries.len(), head, HEADS {
            let weights = from_fn(|own| &scores[(head + own) * padded..].as_chunks().0[index]);
            add_values::<S::Floats, INT8, HEADS>(&batch, weights, &mut shares[head * share_length..]);
        });
    }
}

#[inline(always)]
fn score<F: Floats, const INT8: bool, const HEADS: usize>(
    queries: [&[f32]; HEADS],
    keys: [*const u8; 4],
) -> [[f32; 4]; HEADS] {
    let mut sums = [[F::zero(); 4]; HEADS];
    for group in 0..queries[0].len() / GROUP {
        for index in 0..GROUP / F::LANES {
            for (position, key) in keys.into_iter().enumerate() {
                // SAFETY: `attend_offsets` checked that keys and queries are whole.
                let key = unsafe { read::<F, INT8>(key, group, index) };
                for (sums, query) in sums.iter_mut().zip(queries) {
                    // SAFETY: likewise.
                    let query = unsafe { F::read(query.as_ptr().add(group * GROUP + index * F::LANES)) };
                    sums[position] = key.mul_add(query, sums[position]);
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

struct Batch<'a> {
    values: &'a [u8],
    offsets: &'a [usize; BATCH],
    later: &'a [usize; BATCH],
    width: usize,
}

#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn add_values<F: Floats, const INT8: bool, const HEADS: usize>(
    &Batch { values, offsets, later, width }: &Batch,
    weights: [&[f32; BATCH]; HEADS],
    shares: &mut [f32],
) {
    let vectors = GROUP / F::LANES;
    for group in 0..width / GROUP {
        let mut sums = [[F::zero(); 4]; HEADS];
        for position in 0..BATCH {
            prefetch(values, later[position] + group * group_bytes(INT8), 1);
            for index in 0..vectors {
                // SAFETY: `attend_offsets` checked that values are whole.
                let value = unsafe { read::<F, INT8>(values.as_ptr().add(offsets[position]), group, index) };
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
