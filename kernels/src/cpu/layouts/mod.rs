//! Every quantized format in one form: a weight is `scale * code + offset`, with a byte for its code.
//!
//! A *group* is 32 weights of a row. A *span* is eight groups, whose scales fill one vector. Its codes fill eight:
//! vector `2 * pair + half` has one half of group `pair` on its low side, and the same half of group `pair + 4` on its
//! high side. So no sum crosses sides, and the eight groups' sums end up in the lanes of their scales.

mod blocks;
mod grids;
mod k_blocks;

pub(super) use blocks::*;
pub(super) use grids::*;
pub(super) use k_blocks::*;

use super::simd::{Codes, Floats, unrolled};
use crate::quant::Format;

pub(super) const GROUP: usize = 32;
pub(super) const SPAN_GROUPS: usize = 8;
pub(super) const SPAN: usize = SPAN_GROUPS * GROUP;

/// What the kernels must know of a format's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Coding {
    /// The largest code, at most 127; `None` where codes are signed bytes, which have no offset.
    pub largest: Option<u8>,
    /// The code that stands for 0, if it is the same in every group. An offset is then minus that times the scale.
    pub zero: Option<u8>,
    /// Each half of a group has its own scale and offset.
    pub halves: bool,
    /// Code `8 * p + i` of a group is its weight `4 * i + p`.
    pub planar: bool,
    /// The codes are so fine that int8 activations would err more than they do, so they meet int16.
    pub fine: bool,
}

impl Coding {
    const SIGNED: Coding = Coding { largest: None, zero: Some(0), halves: false, planar: false, fine: false };

    const fn up_to(largest: u8) -> Coding {
        Coding { largest: Some(largest), zero: None, ..Coding::SIGNED }
    }

    const fn around(self, zero: u8) -> Coding {
        Coding { zero: Some(zero), ..self }
    }

    const fn in_halves(self) -> Coding {
        Coding { halves: true, ..self }
    }

    /// Whether a prompt's activations are int16, where bytes are summed in 32 bits or not.
    pub const fn tiles_meet_words(self, wide_sums: bool) -> bool {
        self.fine || self.largest.is_none() && !wide_sums
    }

    /// [`Coding::zero`] among unsigned bytes, which signed codes become when they are raised by 128.
    pub const fn unsigned_zero(self) -> Option<u8> {
        if self.largest.is_none() { Some(128) } else { self.zero }
    }

    /// Panics if the format is not quantized.
    pub fn of(format: Format) -> Coding {
        with_layout!(format, L => L::CODING)
    }
}

/// A lane for each group of a span, for first halves and for second halves.
#[derive(Clone, Copy)]
pub(super) struct Scales<F> {
    pub scales: [F; 2],
    pub offsets: [F; 2],
}

impl<F: Floats> Scales<F> {
    #[inline(always)]
    fn with_offsets(scales: F, offsets: F) -> Self {
        Scales { scales: [scales; 2], offsets: [offsets; 2] }
    }

    #[inline(always)]
    fn centred<L: Layout>(scales: F) -> Self {
        Scales::centred_halves::<L>([scales; 2])
    }

    #[inline(always)]
    fn centred_halves<L: Layout>(scales: [F; 2]) -> Self {
        let shift = F::splat(-f32::from(L::ZERO));
        Scales { scales, offsets: [scales[0] * shift, scales[1] * shift] }
    }
}

/// Which of a span's 16 runs of 16 codes is a half of a group.
#[inline(always)]
pub(super) const fn side_of(group: usize, half: usize) -> usize {
    group % 4 * 4 + half * 2 + group / 4
}

/// How a format's span is unpacked. A span of a constant length costs no bounds checks.
pub(super) trait Layout {
    const SPAN_BYTES: usize;
    const CODING: Coding;
    /// Only a layout with a [`Coding::zero`] can name this.
    const ZERO: u8 = Self::CODING.zero.unwrap();

    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats>;
    fn codes<C: Codes>(span: &[u8], pair: usize, half: usize) -> C;

    #[inline(always)]
    fn all_codes<C: Codes>(span: &[u8]) -> [C; 8] {
        let mut codes = [C::splat(0); 8];
        unrolled!(C::UNROLL, vector {
            codes[vector] = Self::codes(span, vector / 2, vector % 2);
        });
        codes
    }
}

/// Evaluates `body` with the type `name` set to the layout of a quantized format.
macro_rules! with_layout {
    ($format:expr, $name:ident => $body:expr) => {
        $crate::cpu::layouts::with_layout!(@arms $format, $name => $body;
            Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_0 Q2_K Q3_K Q4_K Q5_K Q6_K
            IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS MXFP4)
    };
    (@arms $format:expr, $name:ident => $body:expr; $($layout:ident)*) => {
        match $format {
            $(Format::$layout => {
                type $name = $crate::cpu::layouts::$layout;
                $body
            })*
            Format::F32 | Format::F16 | Format::BF16 => unreachable!("floats have no codes"),
        }
    };
}
pub(super) use with_layout;

/// Declares the layout of the format of the same name.
macro_rules! layout {
    ($name:ident, $coding:expr; $($method:item)*) => {
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        pub(in crate::cpu) struct $name;

        impl super::Layout for $name {
            const SPAN_BYTES: usize = crate::quant::Format::$name.row_bytes(super::SPAN);
            const CODING: super::Coding = $coding;
            $(#[inline(always)] $method)*
        }
    };
}
use layout;

#[inline(always)]
fn bytes_at<const LENGTH: usize>(span: &[u8], at: usize) -> [u8; LENGTH] {
    *span[at..].first_chunk().expect("a field lies inside its block")
}

#[inline(always)]
fn u16_at(span: &[u8], at: usize) -> u16 {
    u16::from_le_bytes(bytes_at(span, at))
}

#[inline(always)]
fn u32_at(span: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(bytes_at(span, at))
}

/// The f16 at `at`, in every lane.
#[inline(always)]
fn factor_at<C: Codes>(span: &[u8], at: usize) -> C::Floats {
    C::Floats::splat_f16(u16_at(span, at))
}

/// `width` bits of each lane, from bit `first` on.
#[inline(always)]
fn lane_field<C: Codes>(lanes: C, first: usize, width: usize) -> C {
    lanes.shift_right(first) & C::splat((1 << width) - 1)
}

/// The 16 bytes at `at`, and those `distance` bytes later.
#[inline(always)]
fn sides<C: Codes>(span: &[u8], at: usize, distance: usize) -> C {
    C::from_sides(bytes_at(span, at), bytes_at(span, at + distance))
}

/// Groups of 16 bytes, `stride` apart from `at` on, that have their first halves in the low nibbles.
#[inline(always)]
fn nibbles<C: Codes>(span: &[u8], at: usize, stride: usize, pair: usize, half: usize) -> C {
    sides::<C>(span, at + stride * pair, 4 * stride).shift_right(4 * half) & C::splat_byte(15)
}

/// 1 in each of eight bytes.
const ONES: u64 = u64::from_ne_bytes([1; 8]);

/// Groups of 32 bits, `stride` apart from `at` on: 255 in each byte whose bit is set.
#[inline(always)]
fn bit_mask<C: Codes>(span: &[u8], at: usize, stride: usize, pair: usize, half: usize) -> C {
    let (low, high) = (u32_at(span, at + stride * pair), u32_at(span, at + stride * (pair + 4)));
    let (first, own_bit) = (2 * half as u64 * ONES, C::from_quarters([0x8040_2010_0804_0201; 4]));
    let own_byte = C::from_quarters([first, first + ONES, first, first + ONES]);
    (C::from_lanes([low, low, low, low, high, high, high, high]).lookup(own_byte) & own_bit).equal_bytes(own_bit)
}

#[inline(always)]
fn table<C: Codes>(levels: [i8; 16]) -> C {
    C::from_sides(bytemuck::cast(levels), bytemuck::cast(levels))
}
