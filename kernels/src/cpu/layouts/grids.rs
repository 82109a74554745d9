//! Formats that index a grid of points. `quant::decode` states their fields.

use std::array::from_fn;

use super::{Coding, ONES, Scales, bit_mask, bytes_at, factor_at, lane_field, layout, sides, u16_at, u32_at};
use crate::cpu::simd::{Codes, Floats, unrolled};
use crate::quant::grids;

/// For seven sign bits, 255 in each of the eight bytes that is negated.
static SIGN_MASKS: [u64; 128] = {
    let mut masks = [0; 128];
    let mut index = 0;
    while index < 128 * 8 {
        let negated = (grids::signs((index / 8) as u8) >> (index % 8)) & 1;
        masks[index / 8] |= (negated as u64 * 255) << (index % 8 * 8);
        index += 1;
    }
    masks
};

/// `zero` plus or, where the mask is set, minus the magnitudes.
#[inline(always)]
fn signed<C: Codes>(magnitudes: C, mask: C, zero: u8) -> C {
    (magnitudes ^ mask).subtract_bytes(mask).add_bytes(C::splat_byte(zero))
}

/// A vector of four points of eight weights. `point` gets a group, and which of the group's four points it is.
#[inline(always)]
fn octets<C: Codes>(pair: usize, half: usize, point: impl Fn(usize, usize) -> u64) -> C {
    let (first, other) = (2 * half, pair + 4);
    C::from_quarters([point(pair, first), point(pair, first + 1), point(other, first), point(other, first + 1)])
}

/// Likewise for points of four weights, of which a group has eight.
#[inline(always)]
fn quartets<C: Codes>(pair: usize, half: usize, point: impl Fn(usize, usize) -> u32) -> C {
    let mut lanes = [0; 8];
    unrolled!(C::UNROLL, lane {
        lanes[lane] = point(pair + lane / 4 * 4, 4 * half + lane % 4);
    });
    C::from_lanes(lanes)
}

/// The XXS formats have a word for each group, `stride` apart from `at` on, with seven sign bits for eight weights.
#[inline(always)]
fn seven_bit_signs<C: Codes>(span: &[u8], at: usize, stride: usize, pair: usize, half: usize) -> C {
    octets(pair, half, |group, index| SIGN_MASKS[(u32_at(span, at + stride * group) >> (7 * index)) as usize & 127])
}

/// `(2 * field + 1) * factor`.
#[inline(always)]
fn odd_multiples<C: Codes>(fields: C, factor: C::Floats) -> C::Floats {
    fields.to_floats().mul_add(factor + factor, factor)
}

/// IQ2_XS and IQ2_S: a byte at `at` for each group, with a scale for each half.
#[inline(always)]
fn nibble_scales<C: Codes>(span: &[u8], at: usize) -> [C::Floats; 2] {
    let (fields, factor) = (C::widen_bytes(bytes_at(span, at)), factor_at::<C>(span, 0) * C::Floats::splat(0.125));
    [odd_multiples(lane_field(fields, 0, 4), factor), odd_multiples(fields.shift_right(4), factor)]
}

/// IQ1 points as 0, 1 and 2. Their indices' low bytes are at `low`. Each group has a u16 from `high` on, with three
/// high bits every `step` bits.
#[inline(always)]
fn ternary<C: Codes>(span: &[u8], low: usize, high: usize, step: usize, pair: usize, half: usize) -> C {
    let points: C = octets(pair, half, |group, index| {
        let high = usize::from(u16_at(span, high + 2 * group) >> (step * index)) & 7;
        grids::IQ1_S[usize::from(span[low + 4 * group + index]) | (high << 8)]
    });
    points.add_bytes(C::splat_byte(1))
}

layout! {
    IQ1_S, Coding::up_to(2);

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        let words = C::widen_words(bytes_at(span, 34));
        let scales = odd_multiples(lane_field(words, 12, 3), factor_at::<C>(span, 0));
        // The points' bias of 1, and their shift by an eighth up or down.
        let shifts = words.shift_right(15).to_floats().mul_add(C::Floats::splat(-0.25), C::Floats::splat(-0.875));
        Scales::with_offsets(scales, scales * shifts)
    }

    fn codes<C: Codes>(span: &[u8], pair: usize, half: usize) -> C {
        ternary(span, 2, 34, 3, pair, half)
    }
}

layout! {
    // The shift by an eighth changes within a half, so codes count in eighths.
    IQ1_M, Coding::up_to(18).around(9).in_halves();

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        let [a, b, c, d]: [u16; 4] = from_fn(|word| u16_at(span, 48 + 2 * word));
        let factor = (a >> 12) | (b >> 12 << 4) | (c >> 12 << 8) | (d >> 12 << 12);
        let factor = C::Floats::splat_f16(factor) * C::Floats::splat(0.125);
        let fields = C::widen_words(bytemuck::cast([a, a >> 6, b, b >> 6, c, c >> 6, d, d >> 6]));
        let (first, second) = (lane_field(fields, 0, 3), lane_field(fields, 3, 3));
        Scales::centred_halves::<Self>([odd_multiples(first, factor), odd_multiples(second, factor)])
    }

    fn codes<C: Codes>(span: &[u8], pair: usize, half: usize) -> C {
        let own_byte = C::splat_byte((2 * pair + half) as u8).add_bytes(C::from_quarters([0, 0, 8 * ONES, 8 * ONES]));
        let own_bit = C::from_quarters([8 * ONES, 128 * ONES, 8 * ONES, 128 * ONES]);
        let upwards = (sides::<C>(span, 32, 0).lookup(own_byte) & own_bit).equal_bytes(C::splat(0));
        ternary::<C>(span, 0, 32, 4, pair, half).shift_left(3) | (upwards & C::splat_byte(2))
    }
}

layout! {
    IQ2_XXS, Coding::up_to(86).around(43);

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        let fields = C::widen_bytes(from_fn(|group| span[9 + 8 * group])).shift_right(4);
        Scales::centred::<Self>(odd_multiples(fields, factor_at::<C>(span, 0) * C::Floats::splat(0.125)))
    }

    fn codes<C: Codes>(span: &[u8], pair: usize, half: usize) -> C {
        let magnitudes = octets(pair, half, |group, index| grids::IQ2_XXS[usize::from(span[2 + 8 * group + index])]);
        signed(magnitudes, seven_bit_signs(span, 6, 8, pair, half), Self::ZERO)
    }
}

layout! {
    IQ2_XS, Coding::up_to(86).around(43).in_halves();

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        Scales::centred_halves::<Self>(nibble_scales::<C>(span, 66))
    }

    fn codes<C: Codes>(span: &[u8], pair: usize, half: usize) -> C {
        let word = |group: usize, index: usize| usize::from(u16_at(span, 2 + 8 * group + 2 * index));
        let magnitudes = octets(pair, half, |group, index| grids::IQ2_XS[word(group, index) & 511]);
        signed(magnitudes, octets(pair, half, |group, index| SIGN_MASKS[word(group, index) >> 9]), Self::ZERO)
    }
}

layout! {
    IQ2_S, Coding::up_to(86).around(43).in_halves();

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        Scales::centred_halves::<Self>(nibble_scales::<C>(span, 74))
    }

    fn codes<C: Codes>(span: &[u8], pair: usize, half: usize) -> C {
        let magnitudes = octets(pair, half, |group, index| {
            let high = (usize::from(span[66 + group]) << (8 - 2 * index)) & 0x300;
            grids::IQ2_S[usize::from(span[2 + 4 * group + index]) | high]
        });
        signed(magnitudes, bit_mask(span, 34, 4, pair, half), Self::ZERO)
    }
}

layout! {
    IQ3_XXS, Coding::up_to(124).around(62);

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        let fields = C::load(&span[66..]).shift_right(28);
        Scales::centred::<Self>(odd_multiples(fields, factor_at::<C>(span, 0) * C::Floats::splat(0.25)))
    }

    fn codes<C: Codes>(span: &[u8], pair: usize, half: usize) -> C {
        let magnitudes = quartets(pair, half, |group, index| grids::IQ3_XXS[usize::from(span[2 + 8 * group + index])]);
        signed(magnitudes, seven_bit_signs(span, 66, 4, pair, half), Self::ZERO)
    }
}

layout! {
    IQ3_S, Coding::up_to(30).around(15);

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        let fields = C::splat(u32_at(span, 106)).shift_lanes_right([0, 4, 8, 12, 16, 20, 24, 28]) & C::splat(15);
        Scales::centred::<Self>(odd_multiples(fields, factor_at::<C>(span, 0)))
    }

    fn codes<C: Codes>(span: &[u8], pair: usize, half: usize) -> C {
        let magnitudes = quartets(pair, half, |group, index| {
            let high = (usize::from(span[66 + group]) << (8 - index)) & 0x100;
            grids::IQ3_S[usize::from(span[2 + 8 * group + index]) | high]
        });
        signed(magnitudes, bit_mask(span, 74, 4, pair, half), Self::ZERO)
    }
}
