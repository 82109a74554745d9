//! The innermost loops of prompts: two vectors of a panel's rows times a few tokens, summed in registers.

use std::array::from_fn;

use bytemuck::{Pod, bytes_of};

use super::activations::{Activations, ByteSpan, Form, WordSpan};
use super::panel::Panel;
use super::{TILE_ROWS, TileRow};
use crate::cpu::Isa;
use crate::cpu::layouts::{Coding, SPAN_GROUPS};
use crate::cpu::simd::{Floats, Ints, Simd, dispatch, prefetch};

/// Covers `0..count` with tiles of the given sizes, the largest first.
macro_rules! in_tiles {
    ($count:expr, $first:ident, $size:ident in [$($sizes:literal),*] $body:block) => {
        let mut $first = 0;
        $(while $first + $sizes <= $count {
            const $size: usize = $sizes;
            $body
            $first += $sizes;
        })*
    };
}

/// One span of some of the input's rows.
pub(super) struct Tokens<'a> {
    pub input: &'a Activations,
    pub form: Form,
    pub tokens: &'a [u32],
    pub span: usize,
    /// In a row.
    pub spans: usize,
}

/// A span of activations, as a tile reads it. Its codes come first, in the order of the panel's steps.
trait Span: Pod {
    const WORDS: bool;
    fn scale(&self, group: usize) -> f32;
    fn sum(&self, unit: usize, halves: bool) -> f32;
}

impl Span for ByteSpan {
    const WORDS: bool = false;

    #[inline(always)]
    fn scale(&self, group: usize) -> f32 {
        self.scales[group]
    }

    #[inline(always)]
    fn sum(&self, unit: usize, halves: bool) -> f32 {
        if halves { self.half_sums[unit % 2][unit / 2] } else { self.sums[unit] }
    }
}

impl Span for WordSpan {
    const WORDS: bool = true;

    #[inline(always)]
    fn scale(&self, group: usize) -> f32 {
        self.scales[group]
    }

    fn sum(&self, _: usize, _: bool) -> f32 {
        unreachable!("signed codes have no offset")
    }
}

/// Adds the products of a panel's first `groups` groups and `rows` rows to the results.
pub(super) fn multiply_codes(
    isa: Isa,
    coding: Coding,
    panel: &Panel,
    groups: usize,
    rows: usize,
    tokens: &Tokens,
    results: &mut [TileRow],
) {
    macro_rules! with {
        ($span:ident, $steps:literal, $depth:literal) => {
            dispatch!(isa, code_tiles::<$span, $steps, $depth>(panel, groups, rows, tokens, results))
        };
    }
    // The depth is how many steps fit a 16-bit sum: each adds up to 2 * 127 * the largest code.
    match (coding.halves, coding.largest) {
        _ if tokens.form == Form::Words => with!(WordSpan, 16, 16),
        (false, Some(..=16)) => with!(ByteSpan, 8, 8),
        (false, Some(..=32)) => with!(ByteSpan, 8, 4),
        (false, _) => with!(ByteSpan, 8, 1),
        (true, Some(..=32)) => with!(ByteSpan, 4, 4),
        (true, Some(..=64)) => with!(ByteSpan, 4, 2),
        (true, _) => with!(ByteSpan, 4, 1),
    }
}

#[inline(always)]
fn code_tiles<S: Simd, X: Span, const STEPS: usize, const DEPTH: usize>(
    _: S,
    panel: &Panel,
    groups: usize,
    rows: usize,
    &Tokens { input, form, tokens, span, spans }: &Tokens,
    results: &mut [TileRow],
) {
    if X::WORDS && S::Ints::WIDE_SUMS {
        unreachable!("only narrow sums need words");
    }
    let all: &[X] = input.in_form(form);
    let span_of = |token: u32| &all[token as usize * spans + span];
    in_tiles!(tokens.len(), first, TOKENS in [4, 2, 1] {
        for &later in tokens[first + TOKENS..].iter().take(TOKENS) {
            prefetch(bytes_of(span_of(later)), 0, size_of::<X>());
        }
        let inputs: [&X; TOKENS] = from_fn(|token| span_of(tokens[first + token]));
        for lane in (0..rows).step_by(2 * S::Floats::LANES) {
            code_tile::<S::Ints, X, STEPS, DEPTH, TOKENS>(panel, groups, lane, inputs, &mut results[first..]);
        }
    });
}

#[inline(always)]
fn load_pair<F: Floats>(row: &TileRow, lane: usize) -> [F; 2] {
    [F::load(&row[lane..]), F::load(&row[lane + F::LANES..])]
}

#[inline(always)]
fn store_pair<F: Floats>(pair: [F; 2], row: &mut TileRow, lane: usize) {
    pair[0].store(&mut row[lane..]);
    pair[1].store(&mut row[lane + F::LANES..]);
}

/// A unit has `STEPS` steps.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn code_tile<I: Ints, X: Span, const STEPS: usize, const DEPTH: usize, const TOKENS: usize>(
    panel: &Panel,
    groups: usize,
    lane: usize,
    inputs: [&X; TOKENS],
    results: &mut [TileRow],
) {
    let (halves, lanes, results) = (STEPS == 4, I::Floats::LANES, &mut results[..TOKENS]);
    assert!(groups <= SPAN_GROUPS && lane <= TILE_ROWS - 2 * lanes);
    let depth = if I::WIDE_SUMS { STEPS } else { DEPTH };
    for unit in 0..groups << usize::from(halves) {
        let mut totals = [[I::splat(0); 2]; TOKENS];
        for run in 0..STEPS / depth {
            let mut sums = [[I::splat(0); 2]; TOKENS];
            for step in 0..depth {
                let step = unit * STEPS + run * depth + step;
                // SAFETY: a panel has the steps of eight groups, and a span their codes; the lanes were checked above.
                let (weights, codes) = unsafe {
                    let weights = panel.steps.as_ptr().add(step).cast::<f32>().add(lane);
                    let codes = |token: usize| (&raw const *inputs[token]).cast::<u32>().add(step).read_unaligned();
                    ([I::read(weights.cast()), I::read(weights.add(lanes).cast())], codes)
                };
                for token in 0..TOKENS {
                    let codes = I::splat(codes(token));
                    for (sum, weights) in sums[token].iter_mut().zip(weights) {
                        *sum = if X::WORDS { sum.dot_words(weights, codes) } else { sum.dot_bytes(weights, codes) };
                        *sum = sum.settle();
                    }
                }
            }
            for (total, sum) in totals.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
                *total = total.add(if X::WORDS { *sum } else { sum.finish_dot() });
            }
        }
        let (scales, offsets) =
            (load_pair(&panel.scales[unit], lane), load_pair::<I::Floats>(&panel.offsets[unit], lane));
        for token in 0..TOKENS {
            let scale = I::Floats::splat(inputs[token].scale(unit >> usize::from(halves)));
            let mut pair = load_pair(&results[token], lane);
            for side in 0..2 {
                pair[side] = (totals[token][side].to_floats() * scale).mul_add(scales[side], pair[side]);
                if !X::WORDS {
                    pair[side] = offsets[side].mul_add(Floats::splat(inputs[token].sum(unit, halves)), pair[side]);
                }
            }
            store_pair(pair, &mut results[token], lane);
        }
    }
}

/// Value `step` of row `i` is `values[picks[i] * row_stride + step * step_stride]`.
pub(in crate::cpu) struct FloatRows<'a> {
    pub values: &'a [f32],
    pub picks: &'a [u32],
    pub row_stride: usize,
    pub step_stride: usize,
}

/// `results[i][lane] = keep[lane] * results[i][lane] + sum over steps of rows[i][step] * steps[step][lane]`, for at
/// least the first `lanes` lanes. Without `keep`, the old results are not read.
pub(in crate::cpu) fn multiply_floats(
    isa: Isa,
    rows: &FloatRows,
    steps: &[TileRow],
    lanes: usize,
    keep: Option<&TileRow>,
    results: &mut [TileRow],
) {
    dispatch!(isa, float_tiles(rows, steps, lanes, keep, results));
}

#[inline(always)]
fn float_tiles<S: Simd>(
    _: S,
    rows: &FloatRows,
    steps: &[TileRow],
    lanes: usize,
    keep: Option<&TileRow>,
    results: &mut [TileRow],
) {
    let reach = (steps.len() - 1) * rows.step_stride + 1;
    in_tiles!(results.len(), first, ROWS in [6, 4, 1] {
        let inputs: [_; ROWS] = from_fn(|row| &rows.values[rows.picks[first + row] as usize * rows.row_stride..][..reach]);
        for lane in (0..lanes).step_by(2 * S::Floats::LANES) {
            float_tile::<S::Floats, ROWS>(inputs, rows.step_stride, steps, lane, keep, &mut results[first..]);
        }
    });
}

#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn float_tile<F: Floats, const ROWS: usize>(
    inputs: [&[f32]; ROWS],
    stride: usize,
    steps: &[TileRow],
    lane: usize,
    keep: Option<&TileRow>,
    results: &mut [TileRow],
) {
    assert!(lane <= TILE_ROWS - 2 * F::LANES);
    let (mut sums, results) = ([[F::zero(); 2]; ROWS], &mut results[..ROWS]);
    if let Some(keep) = keep {
        let keep = load_pair::<F>(keep, lane);
        for row in 0..ROWS {
            let old = load_pair::<F>(&results[row], lane);
            sums[row] = [old[0] * keep[0], old[1] * keep[1]];
        }
    }
    for (index, step) in steps.iter().enumerate() {
        let [low, high] = load_pair::<F>(step, lane);
        for row in 0..ROWS {
            // SAFETY: `float_tiles` cut each input to reach the last step.
            let value = F::splat(unsafe { *inputs[row].get_unchecked(index * stride) });
            sums[row] = [low.mul_add(value, sums[row][0]), high.mul_add(value, sums[row][1])];
        }
    }
    for row in 0..ROWS {
        store_pair(sums[row], &mut results[row], lane);
    }
}
