//! Matmuls of quantized weights for a few tokens: each span is read once and unpacked in registers.

use std::ptr::null;
use std::slice::from_raw_parts;

use super::forms::{ByteSpan, Form, WordSpan};
use super::{STREAMS, Tile, TileRow};
use crate::backend::MAX_DECODE_ROWS;
use crate::cpu::Isa;
use crate::cpu::layouts::{Coding, Layout, SPAN, Scales, with_layout};
use crate::cpu::simd::{Codes, Floats, Ints, Simd, dispatch, prefetch};
use crate::quant::Format;

/// How many bytes ahead weights are asked for. The processor's own prefetching stops at the end of every page.
pub(super) const READ_AHEAD: usize = 2048;

/// The tiles have one format and one shape.
pub(super) fn multiply(isa: Isa, tiles: &[Tile], results: &mut [TileRow]) {
    let (format, spans) = (tiles[0].weights.format, tiles[0].input.columns().div_ceil(SPAN));
    let (mut inputs, form) = ([[null(); MAX_DECODE_ROWS]; STREAMS], Form::of(isa, format, false));
    let row_bytes = spans * input_span_bytes(Coding::of(format));
    for (Tile { input, tokens, .. }, inputs) in tiles.iter().zip(&mut inputs) {
        let all: &[u8] = input.in_form(form);
        for (input, &token) in inputs[..tokens.len()].iter_mut().zip(*tokens) {
            *input = all[token as usize * row_bytes..][..row_bytes].as_ptr();
        }
    }
    with_layout!(format, L => dispatch!(isa, multiply_rows::<L>(tiles, &inputs, spans, results)));
}

const fn input_span_bytes(coding: Coding) -> usize {
    if coding.fine { size_of::<WordSpan>() } else { size_of::<ByteSpan>() }
}

/// A tile's present row. Slices would cost the innermost loop a fifth of its time.
#[derive(Clone, Copy)]
struct Stream<F> {
    weights: *const u8,
    tokens: usize,
    inputs: [*const u8; MAX_DECODE_ROWS],
    sums: [F; MAX_DECODE_ROWS],
}

/// `inputs` points to `spans` spans for each token of each tile.
#[inline(always)]
fn multiply_rows<S: Simd, L: Layout>(
    _: S,
    tiles: &[Tile],
    inputs: &[[*const u8; MAX_DECODE_ROWS]; STREAMS],
    spans: usize,
    results: &mut [TileRow],
) {
    let (zero, mut spares) = (<S::Codes as Ints>::Floats::zero(), [const { Vec::new() }; STREAMS]);
    let mut streams = inputs.map(|inputs| Stream { weights: null(), tokens: 0, inputs, sums: [zero; _] });
    let streams = &mut streams[..tiles.len()];
    for row in 0..tiles[0].weights.rows {
        for ((stream, Tile { weights, tokens, .. }), spare) in streams.iter_mut().zip(tiles).zip(&mut spares) {
            stream.weights = weights.padded(row, 0, spans * L::SPAN_BYTES, spare).as_ptr();
            stream.tokens = tokens.len();
        }
        for span in 0..spans {
            for Stream { weights, tokens, inputs, sums } in &mut *streams {
                // SAFETY: the row has `spans` whole spans.
                let bytes = unsafe { from_raw_parts(weights.add(span * L::SPAN_BYTES), L::SPAN_BYTES) };
                let size = input_span_bytes(L::CODING);
                // SAFETY: so has each token's input.
                let input = |input: *const u8| unsafe { from_raw_parts(input.add(span * size), size) };
                prefetch(bytes, READ_AHEAD, L::SPAN_BYTES);
                let (codes, scales) = (L::all_codes::<S::Codes>(bytes), L::scales::<S::Codes>(bytes));
                if S::Codes::UNROLL && *tokens == 1 {
                    sums[0] = dot::<_, L>(codes, scales, input(inputs[0]), sums[0]);
                } else {
                    for (sum, &row) in sums.iter_mut().zip(&*inputs).take(*tokens) {
                        *sum = dot::<_, L>(codes, scales, input(row), *sum);
                    }
                }
            }
        }
        let mut results = results.iter_mut();
        for stream in &mut *streams {
            for (sum, results) in stream.sums[..stream.tokens].iter_mut().zip(&mut results) {
                results[row] = std::mem::replace(sum, zero).sum();
            }
        }
    }
}

/// Adds a span's matmuls to `sum`, each group's in its own lane.
#[inline(always)]
fn dot<C: Codes, L: Layout>(codes: [C; 8], scales: Scales<C::Floats>, input: &[u8], sum: C::Floats) -> C::Floats {
    // SAFETY: the bytes are a span of the coding's form, in a buffer of such spans.
    unsafe {
        match L::CODING.fine {
            true => dot_words(codes, scales.scales[0], &*input.as_ptr().cast(), sum),
            false => dot_bytes::<C, L>(codes, scales, &*input.as_ptr().cast(), sum),
        }
    }
}

#[inline(always)]
fn dot_words<C: Codes>(codes: [C; 8], scales: C::Floats, input: &WordSpan, sum: C::Floats) -> C::Floats {
    let mut pairs = [C::splat(0); 4];
    for (vector, (codes, values)) in codes.into_iter().zip(&input.codes).enumerate() {
        let ([even, odd], values) = (codes.split_signed_bytes(), bytemuck::bytes_of(values));
        pairs[vector / 2] = pairs[vector / 2].dot_words(even, C::load(values)).dot_words(odd, C::load(&values[32..]));
    }
    totals(pairs, 8, 255).mul_add(scales * C::Floats::load(&input.scales), sum)
}

#[inline(always)]
fn dot_bytes<C: Codes, L: Layout>(
    codes: [C; 8],
    scales: Scales<C::Floats>,
    input: &ByteSpan,
    sum: C::Floats,
) -> C::Floats {
    let (Scales { scales, offsets }, signed) = (scales, L::CODING.largest.is_none());
    let largest = L::CODING.largest.map_or(255, usize::from);
    // Whether a group's second half can be added to its first before they are widened.
    let chained = !L::CODING.halves && (C::WIDE_SUMS || fits_i16(4, largest));
    let mut halves = [[C::splat(0); 4]; 2];
    for pair in 0..4 {
        let first = matmuls(C::splat(0), codes[2 * pair], &input.codes[2 * pair], signed);
        let start = if chained { first } else { C::splat(0) };
        let second = matmuls(start, codes[2 * pair + 1], &input.codes[2 * pair + 1], signed).finish_dot();
        halves[0][pair] = match (chained, L::CODING.halves) {
            (true, _) => second,
            (false, false) => first.finish_dot().add(second),
            (false, true) => first.finish_dot(),
        };
        halves[1][pair] = second;
    }

    let input_scales = C::Floats::load(&input.scales);
    if L::CODING.halves {
        let scaled = totals(halves[1], 4, largest).mul_add(scales[1], totals(halves[0], 4, largest) * scales[0]);
        let sum = offsets[0].mul_add(Floats::load(&input.half_sums[0]), sum);
        return scaled.mul_add(input_scales, offsets[1].mul_add(Floats::load(&input.half_sums[1]), sum));
    }
    let sum = match (signed, C::WIDE_SUMS) {
        (false, _) => offsets[0].mul_add(Floats::load(&input.sums), sum),
        (true, true) => (scales[0] * Floats::splat(-128.0)).mul_add(Floats::load(&input.sums), sum),
        (true, false) => sum,
    };
    totals(halves[0], 8, largest).mul_add(scales[0] * input_scales, sum)
}

/// The instructions multiply unsigned by signed bytes. So signed codes are raised by 128, or where that would overflow,
/// hand their signs to the values.
#[inline(always)]
fn matmuls<C: Codes>(sums: C, codes: C, values: &[u8; 32], signed: bool) -> C {
    let values = C::load(values);
    match (signed, C::WIDE_SUMS) {
        (false, _) => sums.dot_bytes(codes, values),
        (true, true) => sums.dot_bytes(codes ^ C::splat_byte(128), values),
        (true, false) => sums.dot_bytes(codes.times_sign(codes), values.times_sign(codes)),
    }
}

#[inline(always)]
fn fits_i16(matmuls: usize, largest_code: usize) -> bool {
    matmuls * largest_code * 127 <= i16::MAX as usize
}

/// The sum of each side of four vectors, whose lanes hold `products` products each.
#[inline(always)]
fn totals<C: Codes>([a, b, c, d]: [C; 4], products: usize, largest_code: usize) -> C::Floats {
    let (narrow, still_narrow) = (fits_i16(products, largest_code), fits_i16(2 * products, largest_code));
    a.add_neighbours(b, narrow).add_neighbours(c.add_neighbours(d, narrow), still_narrow).to_floats()
}
