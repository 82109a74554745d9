//! The encoder's weights as they cross the link. On the card, zeros fill each dimension to its [`padded`] size.
//!
//! A small image takes less time to encode than they do to arrive, so bf16 travels *packed*, in 10 bits. Each 32 values share
//! a power of two, and keep their sign, 2 bits of exponent and all 7 of mantissa. So only values under a quarter of the
//! largest can be rounded, by at most 1/1024 of it. The planes are `[values]` of each code's upper 8 bits,
//! `[values / 4]` with the lower 2, and `[values / 32]` exponent fields of an f32.

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::gpu::driver::ALIGNMENT;
use crate::gpu::tier::Tier;
use crate::network::{Matrix, Vector};
use crate::quant::Format;

const GROUP: usize = 32;

/// Matrices take whole groups of columns, so a matmul's outputs are filled up for the next one too.
pub(super) fn padded(count: usize) -> usize {
    count.next_multiple_of(GROUP)
}

pub(super) fn padded_values(matrix: &Matrix) -> usize {
    padded(matrix.rows) * padded(matrix.columns)
}

pub enum Cargo {
    Vector(Vector),
    /// As f16.
    Halves(Matrix),
    Packed(Matrix),
}

impl Cargo {
    /// Hopper's GEMM fetches its weights while the kernel before it still runs, so none may write them there.
    pub(super) fn of(matrix: &Matrix, tier: Tier) -> Cargo {
        let packs = matrix.format == Format::BF16 && tier != Tier::Warpgroup;
        if packs { Cargo::Packed(matrix.clone()) } else { Cargo::Halves(matrix.clone()) }
    }

    pub fn bytes(&self) -> usize {
        let bytes = match self {
            Cargo::Vector(values) => padded(values.len()) * size_of::<f32>(),
            Cargo::Halves(matrix) => padded_values(matrix) * size_of::<f16>(),
            Cargo::Packed(matrix) => padded_values(matrix) / GROUP * (GROUP + GROUP / 4 + 1),
        };
        bytes.next_multiple_of(ALIGNMENT)
    }

    /// Fills its [`Cargo::bytes`], which are aligned.
    pub fn write(&self, to: &mut [u8]) {
        to.fill(0);
        match self {
            Cargo::Vector(values) => to[..size_of_val(&**values)].copy_from_slice(bytemuck::cast_slice(values)),
            Cargo::Halves(matrix) => {
                let halves: &mut [f16] = bytemuck::cast_slice_mut(to);
                for_rows(matrix, |at, values| halves[at..][..values.len()].convert_from_f32_slice(values));
            }
            Cargo::Packed(matrix) => {
                let (upper, rest) = to.split_at_mut(padded_values(matrix));
                let (lower, exponents) = rest.split_at_mut(upper.len() / 4);
                let (upper, lower) = (upper.as_chunks_mut().0, lower.as_chunks_mut().0);
                for_rows(matrix, |at, values| {
                    for (group, values) in (at / GROUP..).zip(values.as_chunks().0) {
                        (upper[group], lower[group], exponents[group]) = pack(values);
                    }
                });
            }
        }
    }
}

/// Gives each padded row, with the place of its first value.
fn for_rows(matrix: &Matrix, mut take: impl FnMut(usize, &[f32])) {
    let mut values = vec![0.0; padded(matrix.columns)];
    for row in 0..matrix.rows {
        matrix.format.decode(matrix.row(row), &mut values[..matrix.columns]);
        take(row * values.len(), &values);
    }
    matrix.bytes.release();
}

/// With `e` the exponent field of the largest value, a code of `m` and exponent `x` stands for `m * 2^(e - 136)` if `x` is 0,
/// and otherwise for `(128 + m) * 2^(e + x - 137)`, as the bits of an f16 would.
fn pack(values: &[f32; GROUP]) -> ([u8; GROUP], [u8; GROUP / 4], u8) {
    // Adding this rounds to a whole number in the lowest bits.
    const ROUNDER: f32 = 12_582_912.0;
    let largest = values.iter().fold(16, |largest, value| largest.max(value.abs().to_bits() >> 23));
    let per_step = f32::from_bits((127 + 136 - largest) << 23);
    let codes = values.map(|value| {
        let (bits, least_whole) = (value.abs().to_bits() >> 16, (largest - 2) << 7);
        let steps = (value.abs() * per_step + ROUNDER).to_bits() & 0xFF;
        (if bits >= least_whole { bits - least_whole + 128 } else { steps }) | value.to_bits() >> 31 << 9
    });
    let lower = |four: &[u32; 4]| (0..4).fold(0, |byte, at| byte | (four[at] & 3) << (2 * at)) as u8;
    (codes.map(|code| (code >> 2) as u8), std::array::from_fn(|at| lower(&codes.as_chunks().0[at])), largest as u8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packing_keeps_large_values_exactly_and_moves_the_others_by_half_a_step() {
        let (mut bytes, mut values) = ([0; 2 * 4096], [0.0; 4096]);
        Format::BF16.fill_random(&mut bytes, 0.02, 1);
        Format::BF16.decode(&bytes, &mut values);
        for group in values.as_chunks().0 {
            let ((upper, lower, exponent), largest) = (pack(group), group.iter().fold(0.0, |a, b| b.abs().max(a)));
            for (at, value) in group.iter().enumerate() {
                let code = u16::from(upper[at]) << 2 | u16::from(lower[at / 4] >> (at % 4 * 2) & 3);
                let back = f16::from_bits(code >> 9 << 15 | (code & 511) << 3).to_f32()
                    * 2_f32.powi(i32::from(exponent) - 115);
                assert!(back == *value || value.abs() < largest / 4.0, "{value} became {back}");
                assert!((back - value).abs() <= largest / 1024.0, "{value} became {back} beside {largest}");
            }
        }
    }
}
