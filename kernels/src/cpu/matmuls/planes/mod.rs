//! Matmuls of the smallest formats for a few tokens, with AVX-512's byte permutes.
//!
//! Without those, these formats take far longer to unpack than to fetch. Here a span is four *planes* of 64 bytes: byte
//! `i` of plane `p` is 128 plus the span's weight `4 * i + p`, in units of its scale. So each lane of 32 bits sums one
//! half of a group.
//!
//! IQ1's grid is too large to hold in vectors, so it takes the general code.

/// Compiles functions with the instructions that [`Isa::has_byte_permutes`] vouches for.
macro_rules! with_byte_permutes {
    ($($function:item)*) => {$(
        #[inline]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi")]
        $function
    )*};
}

mod formats;
mod input;
mod tables;

use std::arch::x86_64::*;
use std::array::from_fn;

use bytemuck::cast;

use super::dots::READ_AHEAD;
use super::forms::{Form, PlaneSpan};
use super::{BAND_ROWS, STREAMS, Tile, TileRow, Weights};
use crate::backend::MAX_DECODE_ROWS;
use crate::cpu::Isa;
use crate::cpu::layouts::SPAN;
use crate::cpu::simd::prefetch;
use crate::quant::Format;
use formats::Unpacked;
pub(super) use input::quantize_row;

/// The tiles have one shape, and one format whose input is in [`Form::Planes`].
pub(super) fn multiply(isa: Isa, tiles: &[Tile], results: &mut [TileRow]) {
    assert!(isa.has_byte_permutes());
    // SAFETY: the processor has the instructions.
    unsafe { multiply_format(tiles, results) }
}

with_byte_permutes! {
    fn multiply_format(tiles: &[Tile], results: &mut [TileRow]) {
        match tiles[0].weights.format {
            Format::Q2_0 => multiply_tiles(tiles, results, |span| formats::q2_0(span)),
            Format::IQ2_XXS => multiply_tiles(tiles, results, |span| formats::iq2_xxs(span)),
            Format::IQ2_XS => multiply_tiles(tiles, results, |span| formats::iq2_xs(span)),
            Format::IQ2_S => multiply_tiles(tiles, results, |span| formats::iq2_s(span)),
            Format::IQ3_XXS => multiply_tiles(tiles, results, |span| formats::iq3_xxs(span)),
            Format::IQ3_S => multiply_tiles(tiles, results, |span| formats::iq3_s(span)),
            Format::IQ4_NL => multiply_tiles(tiles, results, |span| formats::iq4_nl(span)),
            other => unreachable!("{other} has no planes"),
        }
    }

    /// Takes a band of each tile in turn. One row alone is a chain of instructions that wait for each other.
    fn multiply_tiles<const BYTES: usize>(
        tiles: &[Tile],
        results: &mut [TileRow],
        unpack: impl Fn(&[u8; BYTES]) -> Unpacked,
    ) {
        let (Weights { rows, row_bytes, .. }, spans) = (tiles[0].weights, tiles[0].input.columns().div_ceil(SPAN));
        let inputs: [&[PlaneSpan]; STREAMS] = from_fn(|at| tiles.get(at).map_or(&[][..], |tile| tile.input.in_form(Form::Planes)));
        let (zeros, mut spare) = ([_mm512_setzero_ps(); BAND_ROWS], Vec::new());
        for first in (0..rows).step_by(BAND_ROWS) {
            let mut results = results.iter_mut().map(|results| &mut results.as_chunks_mut().0[first / BAND_ROWS]);
            for (Tile { weights, tokens, .. }, inputs) in tiles.iter().zip(inputs) {
                let band = weights.padded(first, 0, (BAND_ROWS - 1) * row_bytes + spans * BYTES, &mut spare);
                let look_ahead = |span: usize| prefetch(band, BAND_ROWS * (row_bytes + span * BYTES) + READ_AHEAD, BAND_ROWS * BYTES);
                // SAFETY: the band has `spans` whole spans from the start of each row.
                let unpack = |row: usize, span: usize| unpack(unsafe { &*band.as_ptr().add(row * row_bytes + span * BYTES).cast() });
                if let &&[token] = tokens {
                    // A lone token's sums stay in registers.
                    let mut sums = zeros;
                    for (span, input) in inputs[token as usize * spans..][..spans].iter().enumerate() {
                        look_ahead(span);
                        for (row, sum) in sums.iter_mut().enumerate() {
                            *sum = add_dot(&unpack(row, span), input, *sum);
                        }
                    }
                    *results.next().expect("every token has a result") = totals(sums);
                    continue;
                }
                let mut sums = [zeros; MAX_DECODE_ROWS];
                for span in 0..spans {
                    look_ahead(span);
                    for row in (0..BAND_ROWS).step_by(2) {
                        let both = [unpack(row, span), unpack(row + 1, span)];
                        for (sums, &token) in sums.iter_mut().zip(*tokens) {
                            let input = &inputs[token as usize * spans + span];
                            (sums[row], sums[row + 1]) = (add_dot(&both[0], input, sums[row]), add_dot(&both[1], input, sums[row + 1]));
                        }
                    }
                }
                sums[..tokens.len()].iter().zip(&mut results).for_each(|(&sums, results)| *results = totals(sums));
            }
        }
    }

    fn add_dot(Unpacked { planes, scales }: &Unpacked, input: &PlaneSpan, sum: __m512) -> __m512 {
        let mut totals = cast(input.starts);
        for (&weights, values) in planes.iter().zip(input.planes) {
            totals = _mm512_dpbusd_epi32(totals, weights, cast(values));
        }
        _mm512_fmadd_ps(_mm512_cvtepi32_ps(totals), _mm512_mul_ps(*scales, cast(input.scales)), sum)
    }

    /// The sum of each vector's lanes, all in the same order.
    fn totals([a, b, c, d]: [__m512; BAND_ROWS]) -> [f32; BAND_ROWS] {
        let halves = |x, y| _mm512_add_ps(_mm512_shuffle_f32x4::<0x44>(x, y), _mm512_shuffle_f32x4::<0xEE>(x, y));
        let (front, back) = (halves(a, b), halves(c, d));
        let fours = _mm512_add_ps(_mm512_shuffle_f32x4::<0x88>(front, back), _mm512_shuffle_f32x4::<0xDD>(front, back));
        let twos = _mm512_add_ps(fours, _mm512_permute_ps::<0x4E>(fours));
        let ones = _mm512_add_ps(twos, _mm512_permute_ps::<0xB1>(twos));
        cast(_mm512_castps512_ps128(_mm512_maskz_compress_ps(0x1111, ones)))
    }
}
