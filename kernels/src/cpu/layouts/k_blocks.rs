//! Formats whose block is a span, with small integer scales inside it. `quant::decode` states their fields.

use super::{Coding, Scales, bytes_at, factor_at, lane_field, layout, nibbles, sides, table, u16_at, u32_at};
use crate::cpu::simd::{Codes, Floats};
use crate::quant::grids::IQ4_LEVELS;

/// `width` bits of each byte, from bit `first` on, moved to bit `to`.
#[inline(always)]
fn byte_field<C: Codes>(bytes: C, first: usize, width: usize, to: usize) -> C {
    let moved = if first >= to { bytes.shift_right(first - to) } else { bytes.shift_left(to - first) };
    moved & C::splat_byte(((1 << width) - 1) << to)
}

/// One bit a weight in the 32 bytes at `at`, moved to bit `to`.
#[inline(always)]
fn one_bit<C: Codes>(span: &[u8], at: usize, pair: usize, half: usize, to: usize) -> C {
    byte_field(sides::<C>(span, at + 16 * half, 0).shift_lanes_right([0, 0, 0, 0, 4, 4, 4, 4]), pair, 1, to)
}

/// Two bits a weight in the 64 bytes at `at`, moved to bit `to`.
#[inline(always)]
fn two_bits<C: Codes>(span: &[u8], at: usize, pair: usize, half: usize, to: usize) -> C {
    byte_field(sides(span, at + 16 * half, 32), 2 * pair, 2, to)
}

/// Four bits a weight in the 128 bytes at `at`.
#[inline(always)]
fn four_bits<C: Codes>(span: &[u8], at: usize, pair: usize, half: usize) -> C {
    byte_field(sides(span, at + pair / 2 * 32 + 16 * half, 64), pair % 2 * 4, 4, 0)
}

/// Q4_K and Q5_K: two factors, then 6-bit scales and offsets in three words.
#[inline(always)]
fn six_bit_scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
    let rest = u32_at(span, 12);
    let join = |own: u32, rest: u32| {
        let last_four = (rest & 0x0F0F_0F0F) | ((own >> 2) & 0x3030_3030);
        (u64::from(own & 0x3F3F_3F3F) | (u64::from(last_four) << 32)).to_le_bytes()
    };
    let scales = C::widen_bytes(join(u32_at(span, 4), rest)).to_floats();
    let offsets = C::widen_bytes(join(u32_at(span, 8), rest >> 4)).to_floats();
    let negated_factor = C::Floats::splat_f16(u16_at(span, 2) ^ 0x8000);
    Scales::with_offsets(scales * factor_at::<C>(span, 0), offsets * negated_factor)
}

layout! {
    Q2_K, Coding::up_to(3).in_halves();

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        let fields = C::widen_words(bytes_at(span, 0));
        let (factor, negated_factor) = (factor_at::<C>(span, 80), C::Floats::splat_f16(u16_at(span, 82) ^ 0x8000));
        Scales {
            scales: [lane_field(fields, 0, 4).to_floats() * factor, lane_field(fields, 8, 4).to_floats() * factor],
            offsets: [
                lane_field(fields, 4, 4).to_floats() * negated_factor,
                fields.shift_right(12).to_floats() * negated_factor,
            ],
        }
    }

    fn codes<C: Codes>(span: &[u8], pair: usize, half: usize) -> C {
        two_bits(span, 16, pair, half, 0)
    }
}

layout! {
    Q3_K, Coding::up_to(7).around(4).in_halves();

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        // A lane takes the two bytes that hold its halves' fields.
        let low = u64::from_le_bytes(bytes_at(span, 96));
        let low = C::widen_words(bytemuck::cast([low, low >> 4])) & C::splat(0x0F0F);
        let high = C::splat(u32_at(span, 104)).shift_lanes_right([0, 16, 2, 18, 4, 20, 6, 22]) & C::splat(0x0303);
        let fields = low | high.shift_left(4);
        let (factor, bias) = (factor_at::<C>(span, 108), C::Floats::splat(32.0));
        let (first, second) = (lane_field(fields, 0, 8).to_floats(), fields.shift_right(8).to_floats());
        Scales::centred_halves::<Self>([(first - bias) * factor, (second - bias) * factor])
    }

    fn codes<C: Codes>(span: &[u8], pair: usize, half: usize) -> C {
        two_bits::<C>(span, 32, pair, half, 0) | one_bit(span, 0, pair, half, 2)
    }
}

layout! {
    Q4_K, Coding::up_to(15);

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        six_bit_scales::<C>(span)
    }

    fn codes<C: Codes>(span: &[u8], pair: usize, half: usize) -> C {
        four_bits(span, 16, pair, half)
    }
}

layout! {
    Q5_K, Coding::up_to(31);

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        six_bit_scales::<C>(span)
    }

    fn codes<C: Codes>(span: &[u8], pair: usize, half: usize) -> C {
        four_bits::<C>(span, 48, pair, half) | one_bit(span, 16, pair, half, 4)
    }
}

layout! {
    Q6_K, Coding::up_to(63).around(32).in_halves();

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        let (fields, factor) = (C::widen_words(bytes_at(span, 192)), factor_at::<C>(span, 208));
        let first = fields.shift_left(24).shift_right_signed(24).to_floats();
        let second = fields.shift_left(16).shift_right_signed(24).to_floats();
        Scales::centred_halves::<Self>([first * factor, second * factor])
    }

    fn codes<C: Codes>(span: &[u8], pair: usize, half: usize) -> C {
        let low = byte_field::<C>(sides(span, pair % 2 * 32 + 16 * half, 64), pair / 2 * 4, 4, 0);
        low | two_bits(span, 128, pair, half, 4)
    }
}

layout! {
    IQ4_XS, Coding::SIGNED;

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        let low = C::splat(u32_at(span, 4)).shift_lanes_right([0, 4, 8, 12, 16, 20, 24, 28]) & C::splat(15);
        let high = C::splat(u32::from(u16_at(span, 2)) << 4).shift_lanes_right([0, 2, 4, 6, 8, 10, 12, 14]);
        let scales = (low | (high & C::splat(48))).to_floats() - C::Floats::splat(32.0);
        Scales::centred::<Self>(scales * factor_at::<C>(span, 0))
    }

    fn codes<C: Codes>(span: &[u8], pair: usize, half: usize) -> C {
        table::<C>(IQ4_LEVELS).lookup(nibbles(span, 8, 16, pair, half))
    }
}
