//! Matmuls of unquantized weights for a few tokens.

use super::dots::READ_AHEAD;
use super::forms::Form;
use super::{STREAMS, Tile, TileRow};
use crate::backend::MAX_DECODE_ROWS;
use crate::cpu::Isa;
use crate::cpu::layouts::{GROUP, SPAN};
use crate::cpu::simd::{Floats, Simd, dispatch, prefetch};
use crate::quant::Format;

/// The tiles have one format and one shape.
pub(super) fn multiply(isa: Isa, tiles: &[Tile], results: &mut [TileRow]) {
    match tiles[0].weights.format {
        Format::F16 => dispatch!(isa, multiply_rows::<{ Format::F16 as u8 }>(tiles, results)),
        Format::BF16 => dispatch!(isa, multiply_rows::<{ Format::BF16 as u8 }>(tiles, results)),
        _ => dispatch!(isa, multiply_rows::<{ Format::F32 as u8 }>(tiles, results)),
    }
}

/// Vector `index` of unquantized weights. `FORMAT` is a [`Format`] as a number.
#[inline(always)]
pub(super) fn load_weights<F: Floats, const FORMAT: u8>(bytes: &[u8], index: usize) -> F {
    let format = const { Format::ALL[FORMAT as usize] };
    let from = bytes[format.row_bytes(index * F::LANES)..][..format.row_bytes(F::LANES)].as_ptr();
    // SAFETY: the slice has just been checked to hold a vector of this format.
    unsafe {
        match format {
            Format::F16 => F::read_f16(from),
            Format::BF16 => F::read_bf16(from),
            _ => F::read(from.cast()),
        }
    }
}

#[inline(always)]
fn multiply_rows<S: Simd, const FORMAT: u8>(_: S, tiles: &[Tile], results: &mut [TileRow]) {
    let (format, columns) = (const { Format::ALL[FORMAT as usize] }, tiles[0].input.columns());
    let mut inputs = [&[][..]; STREAMS];
    inputs.iter_mut().zip(tiles).for_each(|(values, tile)| *values = tile.input.in_form(Form::Floats));
    let mut sums = [S::Floats::zero(); STREAMS * MAX_DECODE_ROWS];
    for row in 0..tiles[0].weights.rows {
        for first in (0..columns).step_by(SPAN) {
            let (length, mut sums) = (SPAN.min(columns - first), sums.iter_mut());
            for (Tile { weights, tokens, .. }, input) in tiles.iter().zip(inputs) {
                let start = row * weights.row_bytes + format.row_bytes(first);
                let bytes = &weights.bytes[start..][..format.row_bytes(length)];
                for (&token, sum) in tokens.iter().zip(&mut sums) {
                    *sum = *sum + dot::<S::Floats, FORMAT>(bytes, &input[token as usize * columns + first..][..length]);
                }
            }
        }
        for (sum, results) in sums.iter_mut().zip(&mut *results) {
            results[row] = std::mem::replace(sum, Floats::zero()).sum();
        }
    }
}

#[inline(always)]
fn dot<F: Floats, const FORMAT: u8>(bytes: &[u8], values: &[f32]) -> F {
    let (group_bytes, mut sums) = (const { Format::ALL[FORMAT as usize].row_bytes(GROUP) }, [F::zero(); 2]);
    for (group, values) in bytes.chunks_exact(group_bytes).zip(values.as_chunks::<GROUP>().0) {
        prefetch(group, READ_AHEAD, group_bytes);
        for index in 0..GROUP / F::LANES {
            let weights = load_weights::<F, FORMAT>(group, index);
            sums[index % 2] = weights.mul_add(F::load(&values[index * F::LANES..]), sums[index % 2]);
        }
    }
    sums[0] + sums[1]
}
