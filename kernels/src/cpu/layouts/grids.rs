//! Formats that index a grid of points. `quant::decode` states their fields.

use std::array::from_fn;

use super::{Coding, Scales, bit_mask, bytes_at, factor_at, lane_field, layout, u16_at, u32_at};
use crate::cpu::simd::{Codes, Floats};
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

/// The signs in the XXS formats' word: seven bits for each quarter of a group.
#[inline(always)]
fn seven_bit_signs<C: Codes>(word: u32) -> C {
    C::from_quarters(from_fn(|quarter| SIGN_MASKS[(word >> (7 * quarter)) as usize & 127]))
}

/// `(2 * field + 1) * factor`.
#[inline(always)]
fn odd_multiples<C: Codes>(fields: C, factor: C::Floats) -> C::Floats {
    fields.to_floats().mul_add(factor + factor, factor)
}

/// IQ2_XS and IQ2_S: a byte at `at` for each group, with a scale for each half.
#[inline(always)]
fn nibble_scales<C: Codes>(span: &[u8], at: usize) -> Scales<C::Floats> {
    let (fields, factor) = (C::widen_bytes(bytes_at(span, at)), factor_at::<C>(span, 0) * C::Floats::splat(0.125));
    let scales = [odd_multiples(lane_field(fields, 0, 4), factor), odd_multiples(fields.shift_right(4), factor)];
    Scales::centred_halves(scales, 43)
}

/// IQ1 points as 0, 1 and 2: a low byte each at `at`, and three high bits every `step` bits of `high`.
#[inline(always)]
fn ternary<C: Codes>(span: &[u8], at: usize, high: u16, step: usize) -> C {
    let point = |quarter: usize| usize::from(span[at + quarter]) | (usize::from((high >> (step * quarter)) & 7) << 8);
    C::from_quarters(from_fn(|quarter| grids::IQ1_S[point(quarter)])).add_bytes(C::splat_byte(1))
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

    fn codes<C: Codes>(span: &[u8], group: usize) -> C {
        ternary(span, 2 + 4 * group, u16_at(span, 34 + 2 * group), 3)
    }
}

layout! {
    // The shift by an eighth changes within a half, so codes count in eighths.
    IQ1_M, Coding::up_to(18).in_halves();

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        let [a, b, c, d]: [u16; 4] = from_fn(|word| u16_at(span, 48 + 2 * word));
        let factor = (a >> 12) | (b >> 12 << 4) | (c >> 12 << 8) | (d >> 12 << 12);
        let factor = C::Floats::splat_f16(factor) * C::Floats::splat(0.125);
        let fields = C::widen_words(bytemuck::cast([a, a >> 6, b, b >> 6, c, c >> 6, d, d >> 6]));
        let (first, second) = (lane_field(fields, 0, 3), lane_field(fields, 3, 3));
        Scales::centred_halves([odd_multiples(first, factor), odd_multiples(second, factor)], 9)
    }

    fn codes<C: Codes>(span: &[u8], group: usize) -> C {
        const ONES: u64 = u64::from_ne_bytes([1; 8]);
        let high = u16_at(span, 32 + 2 * group);
        let own_byte = C::splat(high.into()).lookup(C::from_quarters([0, 0, ONES, ONES]));
        let upwards = (own_byte & C::from_quarters([8 * ONES, 128 * ONES, 8 * ONES, 128 * ONES])).equal_bytes(C::splat(0));
        ternary::<C>(span, 4 * group, high, 4).shift_left(3) | (upwards & C::splat_byte(2))
    }
}

layout! {
    IQ2_XXS, Coding::up_to(86);

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        let fields = C::widen_bytes(from_fn(|group| span[9 + 8 * group])).shift_right(4);
        Scales::centred(odd_multiples(fields, factor_at::<C>(span, 0) * C::Floats::splat(0.125)), 43)
    }

    fn codes<C: Codes>(span: &[u8], group: usize) -> C {
        let points: [u8; 4] = bytes_at(span, 2 + 8 * group);
        let magnitudes = C::from_quarters(from_fn(|quarter| grids::IQ2_XXS[usize::from(points[quarter])]));
        signed(magnitudes, seven_bit_signs(u32_at(span, 6 + 8 * group)), 43)
    }
}

layout! {
    IQ2_XS, Coding::up_to(86).in_halves();

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        nibble_scales::<C>(span, 66)
    }

    fn codes<C: Codes>(span: &[u8], group: usize) -> C {
        let words: [usize; 4] = from_fn(|quarter| u16_at(span, 2 + 8 * group + 2 * quarter).into());
        let magnitudes = C::from_quarters(from_fn(|quarter| grids::IQ2_XS[words[quarter] & 511]));
        signed(magnitudes, C::from_quarters(from_fn(|quarter| SIGN_MASKS[words[quarter] >> 9])), 43)
    }
}

layout! {
    IQ2_S, Coding::up_to(86).in_halves();

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        nibble_scales::<C>(span, 74)
    }

    fn codes<C: Codes>(span: &[u8], group: usize) -> C {
        let (low, high) = (bytes_at::<4>(span, 2 + 4 * group), usize::from(span[66 + group]));
        let point = |quarter: usize| usize::from(low[quarter]) | ((high << (8 - 2 * quarter)) & 0x300);
        let magnitudes = C::from_quarters(from_fn(|quarter| grids::IQ2_S[point(quarter)]));
        signed(magnitudes, bit_mask(u32_at(span, 34 + 4 * group)), 43)
    }
}

layout! {
    IQ3_XXS, Coding::up_to(124);

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        let fields = C::load(&span[66..]).shift_right(28);
        Scales::centred(odd_multiples(fields, factor_at::<C>(span, 0) * C::Floats::splat(0.25)), 62)
    }

    fn codes<C: Codes>(span: &[u8], group: usize) -> C {
        let points = &span[2 + 8 * group..][..8];
        let magnitudes = C::from_lanes(from_fn(|lane| grids::IQ3_XXS[usize::from(points[lane])]));
        signed(magnitudes, seven_bit_signs(u32_at(span, 66 + 4 * group)), 62)
    }
}

layout! {
    IQ3_S, Coding::up_to(30);

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        let fields = C::splat(u32_at(span, 106)).shift_lanes_right([0, 4, 8, 12, 16, 20, 24, 28]) & C::splat(15);
        Scales::centred(odd_multiples(fields, factor_at::<C>(span, 0)), 15)
    }

    fn codes<C: Codes>(span: &[u8], group: usize) -> C {
        let (low, high) = (&span[2 + 8 * group..][..8], usize::from(span[66 + group]));
        let point = |lane: usize| usize::from(low[lane]) | ((high << (8 - lane)) & 0x100);
        let magnitudes = C::from_lanes(from_fn(|lane| grids::IQ3_S[point(lane)]));
        signed(magnitudes, bit_mask(u32_at(span, 74 + 4 * group)), 15)
    }
}
