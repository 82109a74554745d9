//! Formats with blocks of 32 or 64 weights. `quant::decode` states their fields.

use super::{Coding, Scales, bit_mask, bytes_at, layout, levels, nibbles, u16_at, u32_at};
use crate::cpu::simd::{Codes, Floats, unrolled};
use crate::quant::grids::{IQ4_LEVELS, MXFP4_LEVELS};

/// For each group, the f16 that is `at` bytes into its block. A block has `bytes` bytes and `groups` groups.
#[inline(always)]
fn block_factors<C: Codes>(span: &[u8], bytes: usize, groups: usize, at: usize) -> C::Floats {
    let mut bits = [0; 8];
    unrolled!(group in [0, 1, 2, 3, 4, 5, 6, 7] {
        let field = group / groups * bytes + at;
        if field + 2 <= span.len() {
            bits[group] = u16_at(span, field);
        }
    });
    C::floats_from_f16(bits)
}

/// Four bytes of fifth bits at `at`, then the nibbles.
#[inline(always)]
fn five_bits<C: Codes>(span: &[u8], at: usize) -> C {
    nibbles::<C>(span, at + 4) | (bit_mask::<C>(u32_at(span, at)) & C::splat_byte(16))
}

layout! {
    Q4_0, Coding::up_to(15);

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        Scales::centred(block_factors::<C>(span, 18, 1, 0), 8)
    }

    fn codes<C: Codes>(span: &[u8], group: usize) -> C {
        nibbles(span, 18 * group + 2)
    }
}

layout! {
    Q4_1, Coding::up_to(15);

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        Scales::with_offsets(block_factors::<C>(span, 20, 1, 0), block_factors::<C>(span, 20, 1, 2))
    }

    fn codes<C: Codes>(span: &[u8], group: usize) -> C {
        nibbles(span, 20 * group + 4)
    }
}

layout! {
    Q5_0, Coding::up_to(31);

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        Scales::centred(block_factors::<C>(span, 22, 1, 0), 16)
    }

    fn codes<C: Codes>(span: &[u8], group: usize) -> C {
        five_bits(span, 22 * group + 2)
    }
}

layout! {
    Q5_1, Coding::up_to(31);

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        Scales::with_offsets(block_factors::<C>(span, 24, 1, 0), block_factors::<C>(span, 24, 1, 2))
    }

    fn codes<C: Codes>(span: &[u8], group: usize) -> C {
        five_bits(span, 24 * group + 4)
    }
}

layout! {
    Q8_0, Coding::SIGNED;

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        Scales::centred(block_factors::<C>(span, 34, 1, 0), 0)
    }

    fn codes<C: Codes>(span: &[u8], group: usize) -> C {
        C::load(&span[34 * group + 2..])
    }
}

layout! {
    // In the weights' own order the codes would take three times the work, so the activations are reordered instead.
    Q2_0, Coding { planar: true, ..Coding::up_to(3) };

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        Scales::centred(block_factors::<C>(span, 18, 2, 0), 1)
    }

    fn codes<C: Codes>(span: &[u8], group: usize) -> C {
        let packed = u64::from_le_bytes(bytes_at(span, group / 2 * 18 + 2 + group % 2 * 8));
        C::from_quarters([packed; 4]).shift_lanes_right([0, 0, 2, 2, 4, 4, 6, 6]) & C::splat_byte(3)
    }
}

layout! {
    IQ4_NL, Coding::SIGNED;

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        Scales::centred(block_factors::<C>(span, 18, 1, 0), 0)
    }

    fn codes<C: Codes>(span: &[u8], group: usize) -> C {
        levels(IQ4_LEVELS, nibbles(span, 18 * group + 2))
    }
}

layout! {
    MXFP4, Coding::up_to(24);

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        let mut exponents = [0; 8];
        unrolled!(group in [0, 1, 2, 3, 4, 5, 6, 7] {
            exponents[group] = span.get(17 * group).copied().unwrap_or(0);
        });
        // 2^(exponent - 128). The smallest, 3e-39, becomes 0; the largest is cut so that 12 times it stays finite.
        let doubled = C::widen_bytes(exponents).shift_left(23).floats_from_bits();
        Scales::centred((doubled * C::Floats::splat(0.5)).min(C::Floats::splat(f32::MAX / 16.0)), 12)
    }

    fn codes<C: Codes>(span: &[u8], group: usize) -> C {
        let raised = C::from_side(&bytemuck::cast(MXFP4_LEVELS)).add_bytes(C::splat_byte(12));
        raised.lookup(nibbles(span, 17 * group + 1))
    }
}
