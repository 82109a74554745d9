//! The innermost loops of prompts: two vectors of a panel's rows times a few tokens, summed in registers.
//!
//! Tiles of six tokens are no faster than four, and spreading a tile's prefetches over its loop gains nothing.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable, cast_slice};

use super::forms::{ByteSpan, Form, WordSpan};
use super::{TILE_ROWS, Tile, TileRow};
use crate::cpu::Isa;
use crate::cpu::layouts::{Coding, GROUP, SPAN, SPAN_GROUPS, side_of};
use crate::cpu::simd::{Floats, Ints, Simd, dispatch, prefetch, unrolled};

/// Covers `0..count` with tiles of the given sizes, the largest first.
macro_rules! in_tiles {
    ($count:expr, $first:ident, $size:ident in [$($sizes:literal),*] $body:block) => {
        let mut $first = 0;
        $(while $count - $first >= $sizes {
            const $size: usize = $sizes;
            $body
            $first += $sizes;
        })*
    };
}

pub(in crate::cpu) use in_tiles;

pub(super) const PANEL_STEPS: usize = 128;

/// A *step* holds 32 bits of each row: four byte codes, two word codes, or one f32. A *unit* is the codes that share a
/// scale: a group or half of one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Panel {
    pub steps: [TileRow; PANEL_STEPS],
    /// By unit.
    pub scales: [TileRow; 2 * SPAN_GROUPS],
    /// By unit, for codes without a [`Coding::zero`].
    pub offsets: [TileRow; 2 * SPAN_GROUPS],
}

/// A span of activations, as a tile reads it. Its codes come first, in the order of the panel's steps.
trait Span: Pod {
    const WORDS: bool;
    fn scale(&self, group: usize) -> f32;
    /// Of one half of each group, or of the whole groups.
    fn sums(&self, half: Option<usize>) -> &[f32; SPAN_GROUPS];
}

impl Span for ByteSpan {
    const WORDS: bool = false;

    #[inline(always)]
    fn scale(&self, group: usize) -> f32 {
        self.scales[group]
    }

    #[inline(always)]
    fn sums(&self, half: Option<usize>) -> &[f32; SPAN_GROUPS] {
        half.map_or(&self.sums, |half| &self.half_sums[half])
    }
}

impl Span for WordSpan {
    const WORDS: bool = true;

    #[inline(always)]
    fn scale(&self, group: usize) -> f32 {
        self.scales[group]
    }

    /// Signed codes have no offset to multiply.
    #[inline(always)]
    fn sums(&self, _: Option<usize>) -> &[f32; SPAN_GROUPS] {
        &[0.0; SPAN_GROUPS]
    }
}

/// Adds the products of a panel, which holds one span of the tile's weights, to the results.
pub(super) fn multiply_codes(isa: Isa, panel: &Panel, tile: &Tile, span: usize, results: &mut [TileRow]) {
    let (coding, form) = (Coding::of(tile.weights.format), Form::of(isa, tile.weights.format, true));
    macro_rules! with {
        ($span:ident, $steps:literal, $depth:literal) => {
            dispatch!(isa, code_tiles::<$span, $steps, $depth>(panel, tile, form, span, results))
        };
    }
    // The depth is how many steps fit a 16-bit sum: each adds up to 2 * 127 * the largest code.
    match (coding.halves, if isa.has_wide_sums() && !coding.fine { Some(0) } else { coding.largest }) {
        (_, None) => with!(WordSpan, 8, 8),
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
    &Tile { weights, input, tokens }: &Tile,
    form: Form,
    span: usize,
    results: &mut [TileRow],
) {
    if const { S::Ints::WIDE_SUMS && DEPTH < STEPS } {
        unreachable!("only narrow sums need this kernel");
    }
    let (all, spans): (&[X], _) = (&input.in_form(form)[span..], input.columns().div_ceil(SPAN));
    let (groups, halves) = (SPAN_GROUPS.min((input.columns() - span * SPAN) / GROUP), STEPS == 4);
    // With a fixed zero, the offset joins the sum before the weights' scale does, which saves a multiplication.
    let zero = Coding::of(weights.format).unsigned_zero();
    let shift = <S::Codes as Ints>::Floats::splat(zero.map_or(1.0, |zero| -f32::from(zero)));
    in_tiles!(tokens.len(), first, TOKENS in [4, 2, 1] {
        for &later in tokens[first + TOKENS..].iter().take(TOKENS) {
            prefetch(cast_slice(all), later as usize * spans * size_of::<X>(), size_of::<X>());
        }
        let inputs: [&X; TOKENS] = from_fn(|token| &all[tokens[first + token] as usize * spans]);
        let mut input_sums = [[[0.0; SPAN_GROUPS]; 2]; TOKENS];
        for (sums, input) in input_sums.iter_mut().zip(inputs) {
            for (half, sums) in sums.iter_mut().enumerate().take(1 + usize::from(halves)) {
                (shift * Floats::load(input.sums(halves.then_some(half)))).store(sums);
            }
        }
        let (centred, results) = (zero.is_some(), &mut results[first..]);
        for lane in (0..weights.rows).step_by(2 * S::Floats::LANES) {
            code_tile::<S::Ints, X, STEPS, DEPTH, TOKENS>(panel, groups, centred, lane, inputs, &input_sums, results);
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

/// A unit has `STEPS` steps of bytes, or twice as many of words. `input_sums` is `[token, half, group]`; if the codes are
/// `centred`, it has been multiplied by minus their zero, and the panel has no offsets.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn code_tile<I: Ints, X: Span, const STEPS: usize, const DEPTH: usize, const TOKENS: usize>(
    panel: &Panel,
    groups: usize,
    centred: bool,
    lane: usize,
    inputs: [&X; TOKENS],
    input_sums: &[[[f32; SPAN_GROUPS]; 2]; TOKENS],
    results: &mut [TileRow],
) {
    let (halves, lanes, results) = (STEPS == 4, I::Floats::LANES, &mut results[..TOKENS]);
    assert!(groups <= SPAN_GROUPS && lane <= TILE_ROWS - 2 * lanes);
    let width = 1 + usize::from(X::WORDS);
    let mut pairs = [[I::Floats::zero(); 2]; TOKENS];
    for token in 0..TOKENS {
        pairs[token] = load_pair(&results[token], lane);
    }
    for unit in 0..groups << usize::from(halves) {
        let first = 4 * width * if halves { side_of(unit / 2, unit % 2) } else { side_of(unit, 0) };
        let (mut totals, mut sums) = ([[I::splat(0); 2]; TOKENS], [[I::splat(0); 2]; TOKENS]);
        unrolled!(I::UNROLL, index {
            if index < STEPS {
                for word in 0..width {
                    let step = first + width * (4 * side_of(0, index / 4) + index % 4) + word;
                    // SAFETY: the step is one of eight groups', and the lanes were checked above.
                    unsafe { add_step::<I, X, TOKENS>(panel, step, lane, inputs, &mut sums) };
                }
                if (index + 1).is_multiple_of(DEPTH) {
                    for (total, sum) in totals.as_flattened_mut().iter_mut().zip(sums.as_flattened_mut()) {
                        *total = total.add(if X::WORDS { *sum } else { sum.finish_dot() }).settle();
                        *sum = I::splat(0);
                    }
                }
            }
        });
        let (group, half) = if halves { (unit / 2, unit % 2) } else { (unit, 0) };
        let scales = load_pair(&panel.scales[unit], lane);
        for token in 0..TOKENS {
            let (scale, sum) =
                (I::Floats::splat(inputs[token].scale(group)), Floats::splat(input_sums[token][half][group]));
            for side in 0..2 {
                let (total, result) = (totals[token][side].to_floats(), pairs[token][side]);
                pairs[token][side] = if X::WORDS {
                    (total * scale).mul_add(scales[side], result)
                } else if centred {
                    total.mul_add(scale, sum).mul_add(scales[side], result)
                } else {
                    let offsets = load_pair::<I::Floats>(&panel.offsets[unit], lane);
                    offsets[side].mul_add(sum, (total * scale).mul_add(scales[side], result))
                };
            }
        }
    }
    for token in 0..TOKENS {
        store_pair(pairs[token], &mut results[token], lane);
    }
}

/// # Safety
/// The step must be one of the span's, and two vectors must fit from `lane` on.
#[inline(always)]
unsafe fn add_step<I: Ints, X: Span, const TOKENS: usize>(
    panel: &Panel,
    step: usize,
    lane: usize,
    inputs: [&X; TOKENS],
    sums: &mut [[I; 2]; TOKENS],
) {
    let weights = panel.steps.as_ptr().wrapping_add(step).cast::<f32>().wrapping_add(lane);
    // SAFETY: a panel has room for every step of a span.
    let weights = unsafe { [I::read(weights.cast()), I::read(weights.wrapping_add(I::Floats::LANES).cast())] };
    for (sums, input) in sums.iter_mut().zip(inputs) {
        // SAFETY: a span begins with 32 bits of codes for each step, and is aligned for them.
        let codes = I::splat(unsafe { *std::ptr::from_ref(input).cast::<u32>().wrapping_add(step) });
        for (sum, weights) in sums.iter_mut().zip(weights) {
            *sum = if X::WORDS { sum.dot_words(weights, codes) } else { sum.dot_bytes(weights, codes) }.settle();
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
