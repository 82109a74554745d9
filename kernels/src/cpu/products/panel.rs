//! Products for many tokens: 32 rows of weights are unpacked, a span at a time, into a panel that stays in the first
//! cache while every token passes by. In a panel a lane is a row, so that no sum runs across a vector.

use bytemuck::{Pod, Zeroable, bytes_of};

use super::activations::{Activations, Form};
use super::dots::{Spans, Unpacked, load_weights, unpack};
use super::tiles::{FloatRows, Tokens, multiply_codes, multiply_floats};
use super::{Multiplier, TILE_ROWS, TileRow, Weights};
use crate::cpu::Isa;
use crate::cpu::layouts::{Coding, GROUP, SPAN, SPAN_GROUPS};
use crate::cpu::simd::{Codes, Floats, Ints, Simd, dispatch, prefetch};
use crate::quant::Format;

const STEPS: usize = 128;

/// A *step* holds 32 bits of each row: four byte codes, two word codes, or one f32. A *unit* is the codes that share a
/// scale: a group or half of one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Panel {
    pub steps: [TileRow; STEPS],
    /// By unit.
    pub scales: [TileRow; 2 * SPAN_GROUPS],
    pub offsets: [TileRow; 2 * SPAN_GROUPS],
}

/// Adds to the results.
pub(super) fn multiply(
    isa: Isa,
    weights: Weights,
    input: &Activations,
    tokens: &[u32],
    results: &mut [TileRow],
    memory: &mut Multiplier,
) {
    let (panel, format) = (&mut memory.panel.reuse(1)[0], weights.format);
    let form = Form::of(isa, format, true);
    if form == Form::Floats {
        return multiply_unquantized(isa, weights, input, tokens, results, panel);
    }
    let (unpacked, coding) = (&mut memory.unpacked.reuse(8).as_chunks_mut::<8>().0[0], Coding::of(format));
    let spans = input.columns().div_ceil(SPAN);
    for span in 0..spans {
        let groups = SPAN_GROUPS.min(input.columns() / GROUP - span * SPAN_GROUPS);
        for first in (0..weights.rows).step_by(8) {
            let (eight, stride) = (weights.slice(first, 8), weights.row_bytes);
            // The same thread is likely to get the next tile.
            let ahead = TILE_ROWS * stride;
            let column = Spans { bytes: &eight.bytes[format.row_bytes(span * SPAN)..], stride, groups, step: 0, ahead };
            unpack(isa, format, &column, &mut unpacked[..eight.rows]);
            dispatch!(isa, pack_codes(unpacked, coding, groups, first, panel));
        }
        let tokens = Tokens { input, form, tokens, span, spans };
        multiply_codes(isa, coding, panel, groups, weights.rows, &tokens, results);
    }
}

/// Vector `index` of the same field of eight spans, transposed.
#[inline(always)]
fn transposed<C: Codes, T: Pod>(unpacked: &[Unpacked; 8], field: impl Fn(&Unpacked) -> &T) -> [C; 8] {
    let mut rows = [C::splat(0); 8];
    for (row, span) in rows.iter_mut().zip(unpacked) {
        *row = C::load(bytes_of(field(span)));
    }
    C::transpose(rows)
}

/// Fills the lanes from `first` on.
#[inline(always)]
fn pack_codes<S: Simd>(_: S, unpacked: &[Unpacked; 8], coding: Coding, groups: usize, first: usize, panel: &mut Panel) {
    let (signed, wide_sums) = (coding.largest.is_none(), S::Ints::WIDE_SUMS);
    assert!(first <= TILE_ROWS - 8 && groups <= SPAN_GROUPS);
    for group in 0..groups {
        let steps = transposed::<S::Codes, _>(unpacked, |span| &span.codes[group]);
        if signed && !wide_sums {
            for (codes, pair) in steps.into_iter().zip(panel.steps[16 * group..][..16].chunks_exact_mut(2)) {
                let [even, odd] = codes.split_signed_bytes();
                even.floats_from_bits().store(&mut pair[0][first..]);
                odd.floats_from_bits().store(&mut pair[1][first..]);
            }
        } else {
            let to_unsigned = S::Codes::splat_byte(if signed { 128 } else { 0 });
            for (codes, step) in steps.into_iter().zip(&mut panel.steps[8 * group..][..8]) {
                (codes ^ to_unsigned).floats_from_bits().store(&mut step[first..]);
            }
        }
    }
    let halves = 1 + usize::from(coding.halves);
    for half in 0..halves {
        let scales = transposed::<S::Codes, _>(unpacked, |span| &span.scales[half]);
        let offsets = transposed::<S::Codes, _>(unpacked, |span| &span.offsets[half]);
        for group in 0..SPAN_GROUPS {
            let scales = scales[group].floats_from_bits();
            let offsets = if signed { scales * Floats::splat(-128.0) } else { offsets[group].floats_from_bits() };
            scales.store(&mut panel.scales[halves * group + half][first..]);
            offsets.store(&mut panel.offsets[halves * group + half][first..]);
        }
    }
}

fn multiply_unquantized(
    isa: Isa,
    weights: Weights,
    input: &Activations,
    tokens: &[u32],
    results: &mut [TileRow],
    panel: &mut Panel,
) {
    let (columns, values) = (input.columns(), input.in_form::<f32>(Form::Floats));
    for first in (0..columns).step_by(STEPS) {
        let steps = &mut panel.steps[..STEPS.min(columns - first)];
        match weights.format {
            Format::F16 => dispatch!(isa, pack_floats::<{ Format::F16 as u8 }>(weights, first, steps)),
            Format::BF16 => dispatch!(isa, pack_floats::<{ Format::BF16 as u8 }>(weights, first, steps)),
            _ => dispatch!(isa, pack_floats::<{ Format::F32 as u8 }>(weights, first, steps)),
        }
        let rows = FloatRows { values: &values[first..], picks: tokens, row_stride: columns, step_stride: 1 };
        multiply_floats(isa, &rows, steps, weights.rows, Some(&[1.0; TILE_ROWS]), results);
    }
}

/// Lanes beyond the last row repeat it, so that no stale bits are taken for slow subnormal numbers.
#[inline(always)]
fn pack_floats<S: Simd, const FORMAT: u8>(_: S, weights: Weights, first_column: usize, steps: &mut [TileRow]) {
    let (start, length) = (weights.format.row_bytes(first_column), weights.format.row_bytes(steps.len()));
    for first in (0..TILE_ROWS).step_by(8) {
        let row =
            |lane: usize| &weights.bytes[(first + lane).min(weights.rows - 1) * weights.row_bytes + start..][..length];
        let rows: [&[u8]; 8] = std::array::from_fn(row);
        rows.iter().for_each(|row| prefetch(row, TILE_ROWS * weights.row_bytes, length));
        for (index, steps) in steps.chunks_exact_mut(8).enumerate() {
            let mut vectors = [S::Codes::splat(0); 8];
            for (vector, row) in vectors.iter_mut().zip(rows) {
                *vector = S::Codes::bits_of(load_weights::<_, FORMAT>(row, index));
            }
            for (vector, step) in S::Codes::transpose(vectors).into_iter().zip(steps) {
                vector.floats_from_bits().store(&mut step[first..]);
            }
        }
    }
}
