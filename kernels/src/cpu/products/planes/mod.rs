//! Products of the smallest formats for a few tokens, with AVX-512's byte permutes.
//!
//! Without those, these formats take far longer to unpack than to fetch. Here a span is four *planes* of 64 bytes: byte
//! `i` of plane `p` is 128 plus the span's weight `4 * i + p`, in units of its scale. So each lane of 32 bits sums one
//! half of a group.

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

use bytemuck::cast;

use super::activations::{Form, PlaneSpan};
use super::dots::READ_AHEAD;
use super::{Tile, TileRow};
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
            other => unreachable!("{other} has no planes"),
        }
    }

    /// Takes two rows of each tile in turn. One row alone is a chain of instructions that wait for each other.
    fn multiply_tiles<const BYTES: usize>(
        tiles: &[Tile],
        results: &mut [TileRow],
        unpack: impl Fn(&[u8; BYTES]) -> Unpacked,
    ) {
        let (rows, spans) = (tiles[0].weights.rows, tiles[0].input.columns().div_ceil(SPAN));
        let (zeros, [mut upper_spare, mut lower_spare]) = ([_mm512_setzero_ps(); 2], [Vec::new(), Vec::new()]);
        let mut sums = [zeros; MAX_DECODE_ROWS];
        for row in (0..rows).step_by(2) {
            let (mut results, next) = (results.iter_mut(), (rows - 1).min(row + 1));
            for Tile { weights, input, tokens } in tiles {
                let upper = weights.padded(row, 0, spans * BYTES, &mut upper_spare);
                let lower = weights.padded(next, 0, spans * BYTES, &mut lower_spare);
                let (inputs, sums): (&[PlaneSpan], _) = (input.in_form(Form::Planes), &mut sums[..tokens.len()]);
                let unpack_both = |span: usize| {
                    prefetch(upper, 2 * (weights.row_bytes + span * BYTES) + READ_AHEAD, 2 * BYTES);
                    [unpack(&upper.as_chunks().0[span]), unpack(&lower.as_chunks().0[span])]
                };
                if let &&[token] = tokens {
                    // A lone token's sums stay in registers.
                    let mut own = zeros;
                    for (span, input) in inputs[token as usize * spans..][..spans].iter().enumerate() {
                        add_dots(&unpack_both(span), input, &mut own);
                    }
                    sums[0] = own;
                } else {
                    for span in 0..spans {
                        let both = unpack_both(span);
                        for (sums, &token) in sums.iter_mut().zip(*tokens) {
                            add_dots(&both, &inputs[token as usize * spans + span], sums);
                        }
                    }
                }
                for (sums, results) in sums.iter_mut().zip(&mut results) {
                    let [upper, lower] = std::mem::replace(sums, zeros);
                    (results[row], results[next]) = (_mm512_reduce_add_ps(upper), _mm512_reduce_add_ps(lower));
                }
            }
        }
    }

    fn add_dots(rows: &[Unpacked; 2], input: &PlaneSpan, sums: &mut [__m512; 2]) {
        for (Unpacked { planes, scales }, sum) in rows.iter().zip(sums) {
            let mut totals = cast(input.starts);
            for (&weights, values) in planes.iter().zip(input.planes) {
                totals = _mm512_dpbusd_epi32(totals, weights, cast(values));
            }
            *sum = _mm512_fmadd_ps(_mm512_cvtepi32_ps(totals), _mm512_mul_ps(*scales, cast(input.scales)), *sum);
        }
    }
}
