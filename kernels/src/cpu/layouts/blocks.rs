//! Formats with blocks of 32 or 64 weights. `quant::decode` states their fields.

use std::array::from_fn;

use super::{Coding, Scales, bit_mask, bytes_at, layout, nibbles, sides, table, u16_at};
use crate::cpu::simd::{Codes, Floats};
use crate::quant::grids::{IQ4_LEVELS, MXFP4_LEVELS};

/// For each group, the f16 that is `at` bytes into its block. A block has `bytes` bytes and `groups` groups.
#[inline(always)]
fn block_factors<C: Codes>(span: &[u8], bytes: usize, groups: usize, at: usize) -> C::Floats {
    C::floats_from_f16(from_fn(|group| u16_at(span, group / groups * bytes + at)))
}

/// Blocks with four bytes of fifth bits at `at`, then the nibbles.
#[inline(always)]
fn five_bits<C: Codes>(span: &[u8], at: usize, bytes: usize, pair: usize, half: usize) -> C {
    nibbles::<C>(span, at + 4, bytes, pair, half) | (bit_mask::<C>(span, at, bytes, pair, half) & C::splat_byte(16))
}

layout! {
    Q4_0, Coding::up_to(15).around(8);

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        Scales::centred::<Self>(C::floats_from_diagonal(&bytes_at(span, 0)))
    }

    fn codes<C: Codes>(span: &[u8], pair: usize, half: usize) -> C {
        nibbles(span, 2, 18, pair, half)
    }
}

layout! {
    Q4_1, Coding::up_to(15);

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        Scales::with_offsets(block_factors::<C>(span, 20, 1, 0), block_factors::<C>(span, 20, 1, 2))
    }

    fn codes<C: Codes>(span: &[u8], pair: usize, half: usize) -> C {
        nibbles(span, 4, 20, pair, half)
    }
}

layout! {
    Q5_0, Coding::up_to(31).around(16);

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        Scales::centred::<Self>(block_factors::<C>(span, 22, 1, 0))
    }

    fn codes<C: Codes>(span: &[u8], pair: usize, half: usize) -> C {
        five_bits(span, 2, 22, pair, half)
    }
}

layout! {
    Q5_1, Coding::up_to(31);

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        Scales::with_offsets(block_factors::<C>(span, 24, 1, 0), block_factors::<C>(span, 24, 1, 2))
    }

    fn codes<C: Codes>(span: &[u8], pair: usize, half: usize) -> C {
        five_bits(span, 4, 24, pair, half)
    }
}

layout! {
    Q8_0, Coding { fine: true, ..Coding::SIGNED };

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        Scales::centred::<Self>(block_factors::<C>(span, 34, 1, 0))
    }

    fn codes<C: Codes>(span: &[u8], pair: usize, half: usize) -> C {
        sides(span, 34 * pair + 2 + 16 * half, 4 * 34)
    }
}

layout! {
    // In the weights' own order the codes would take three times the work, so the activations are reordered instead.
    Q2_0, Coding { planar: true, ..Coding::up_to(3).around(1) };

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        Scales::centred::<Self>(block_factors::<C>(span, 18, 2, 0))
    }

    fn codes<C: Codes>(span: &[u8], pair: usize, half: usize) -> C {
        let at = pair / 2 * 18 + 2 + pair % 2 * 8;
        let [low, high] = [at, at + 2 * 18].map(|at| u64::from_le_bytes(bytes_at(span, at)));
        let shifts = [0, 0, 2, 2, 0, 0, 2, 2].map(|shift| shift + 4 * half as u32);
        C::from_quarters([low, low, high, high]).shift_lanes_right(shifts) & C::splat_byte(3)
    }
}

layout! {
    IQ4_NL, Coding::SIGNED;

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        Scales::centred::<Self>(C::floats_from_diagonal(&bytes_at(span, 0)))
    }

    fn codes<C: Codes>(span: &[u8], pair: usize, half: usize) -> C {
        table::<C>(IQ4_LEVELS).lookup(nibbles(span, 2, 18, pair, half))
    }
}

layout! {
    MXFP4, Coding::up_to(24).around(12);

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        let exponents = from_fn(|group| span[17 * group]);
        // 2^(exponent - 128). The smallest, 3e-39, becomes 0; the largest is cut so that 12 times it stays finite.
        let doubled = C::widen_bytes(exponents).shift_left(23).floats_from_bits();
        Scales::centred::<Self>((doubled * C::Floats::splat(0.5)).min(C::Floats::splat(f32::MAX / 16.0)))
    }

    fn codes<C: Codes>(span: &[u8], pair: usize, half: usize) -> C {
        table::<C>(MXFP4_LEVELS).add_bytes(C::splat_byte(Self::ZERO)).lookup(nibbles(span, 1, 17, pair, half))
    }
}
