//! Matmuls for many tokens: 32 rows of weights are unpacked, a span at a time, into a panel that stays in the first
//! cache while every token passes by. In a panel a lane is a row, so that no sum runs across a vector.

use super::float_dots::load_weights;
use super::forms::Form;
use super::tiles::{FloatRows, PANEL_STEPS, Panel, multiply_codes, multiply_floats};
use super::{TILE_ROWS, Tile, TileRow, Weights};
use crate::cpu::Isa;
use crate::cpu::layouts::{Coding, Layout, SPAN, Scales, with_layout};
use crate::cpu::simd::{Codes, Floats, Ints, Simd, dispatch, prefetch};
use crate::quant::Format;

/// A span of eight rows: `[vector, row]`. The span's codes are followed by its [`Scales`].
#[derive(Clone, Copy)]
#[repr(align(32))]
struct Unpacked([[[f32; 8]; 8]; 12]);

const SCALES: usize = 8;
const OFFSETS: usize = 10;

pub(super) fn multiply(isa: Isa, tile: &Tile, results: &mut [TileRow], panel: &mut Panel) {
    let format = tile.weights.format;
    results.fill([0.0; TILE_ROWS]);
    if !format.is_quantized() {
        return multiply_unquantized(isa, tile, results, panel);
    }
    let (mut unpacked, coding) = (Unpacked([[[0.0; 8]; 8]; 12]), Coding::of(format));
    for span in 0..tile.input.columns().div_ceil(SPAN) {
        for first in (0..tile.weights.rows).step_by(8) {
            with_layout!(format, L => dispatch!(isa, unpack::<L>(tile.weights.slice(first, 8), span, &mut unpacked)));
            dispatch!(isa, pack_codes(&unpacked, coding, first, panel));
        }
        multiply_codes(isa, panel, tile, span, results);
    }
}

#[inline(always)]
fn unpack<S: Simd, L: Layout>(_: S, weights: Weights, span: usize, Unpacked(vectors): &mut Unpacked) {
    let mut spare = Vec::new();
    for row in 0..weights.rows.min(8) {
        let bytes = weights.padded(row, span * L::SPAN_BYTES, L::SPAN_BYTES, &mut spare);
        // The same thread is likely to get the next tile.
        prefetch(bytes, TILE_ROWS * weights.row_bytes, L::SPAN_BYTES);
        for (codes, vector) in L::all_codes::<S::Codes>(bytes).into_iter().zip(&mut *vectors) {
            codes.floats_from_bits().store(&mut vector[row]);
        }
        let Scales { scales, offsets } = L::scales::<S::Codes>(bytes);
        for half in 0..1 + usize::from(L::CODING.halves) {
            scales[half].store(&mut vectors[SCALES + half][row]);
            if L::CODING.zero.is_none() {
                offsets[half].store(&mut vectors[OFFSETS + half][row]);
            }
        }
    }
}

#[inline(always)]
fn transposed<C: Codes>(rows: &[[f32; 8]; 8]) -> [C; 8] {
    let mut vectors = [C::splat(0); 8];
    for (vector, row) in vectors.iter_mut().zip(rows) {
        *vector = C::bits_of(Floats::load(row));
    }
    C::transpose(vectors)
}

/// Fills the lanes from `first` on. The steps are in the order of the span's codes.
#[inline(always)]
fn pack_codes<S: Simd>(_: S, Unpacked(vectors): &Unpacked, coding: Coding, first: usize, panel: &mut Panel) {
    let signed = coding.largest.is_none();
    assert!(first <= TILE_ROWS - 8);
    for (index, vector) in vectors[..SCALES].iter().enumerate() {
        let steps = transposed::<S::Codes>(vector);
        if coding.tiles_meet_words(S::Ints::WIDE_SUMS) {
            for (codes, pair) in steps.into_iter().zip(panel.steps[16 * index..][..16].chunks_exact_mut(2)) {
                let [even, odd] = codes.split_signed_bytes();
                even.floats_from_bits().store(&mut pair[0][first..]);
                odd.floats_from_bits().store(&mut pair[1][first..]);
            }
        } else {
            let to_unsigned = S::Codes::splat_byte(if signed { 128 } else { 0 });
            for (codes, step) in steps.into_iter().zip(&mut panel.steps[8 * index..][..8]) {
                (codes ^ to_unsigned).floats_from_bits().store(&mut step[first..]);
            }
        }
    }
    let halves = 1 + usize::from(coding.halves);
    for half in 0..halves {
        let fields = [(SCALES, &mut panel.scales), (OFFSETS, &mut panel.offsets)];
        for (field, units) in fields.into_iter().take(1 + usize::from(coding.zero.is_none())) {
            for (group, lanes) in transposed::<S::Codes>(&vectors[field + half]).into_iter().enumerate() {
                lanes.floats_from_bits().store(&mut units[halves * group + half][first..]);
            }
        }
    }
}

fn multiply_unquantized(isa: Isa, &Tile { weights, input, tokens }: &Tile, results: &mut [TileRow], panel: &mut Panel) {
    let (columns, values) = (input.columns(), input.in_form::<f32>(Form::Floats));
    for first in (0..columns).step_by(PANEL_STEPS) {
        let steps = &mut panel.steps[..PANEL_STEPS.min(columns - first)];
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
