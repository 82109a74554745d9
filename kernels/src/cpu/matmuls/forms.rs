//! The forms that activations are quantized to, and which one a format of weights meets.

use bytemuck::{Pod, Zeroable};

use crate::cpu::Isa;
use crate::cpu::layouts::{Coding, GROUP, SPAN, SPAN_GROUPS};
use crate::quant::Format;

/// A group's largest magnitude counts as at least this, which keeps its inverse finite.
pub(super) const LEAST_BOUND: f32 = 1e-20;

/// 256 activations as int8, in the order of a span of weights. Groups beyond a row's end have scales and sums of 0.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ByteSpan {
    pub codes: [[u8; GROUP]; SPAN_GROUPS],
    pub scales: [f32; SPAN_GROUPS],
    /// Of the rounded values, which is what the weights' offsets multiply.
    pub sums: [f32; SPAN_GROUPS],
    pub half_sums: [[f32; SPAN_GROUPS]; 2],
}

/// 256 activations as int16, in the pairs that `Codes::split_signed_bytes` makes: the first and third of every four,
/// and the second and fourth.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct WordSpan {
    pub codes: [[i16; GROUP]; SPAN_GROUPS],
    pub scales: [f32; SPAN_GROUPS],
}

/// 256 activations as int8: byte `i` of plane `p` is value `4 * i + p`. The other fields go by halves of groups.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct PlaneSpan {
    pub planes: [[u8; SPAN / 4]; 4],
    pub scales: [f32; 2 * SPAN_GROUPS],
    /// -128 times the sum of the codes, which takes back what the weights were raised by.
    pub starts: [i32; 2 * SPAN_GROUPS],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Floats,
    Bytes,
    /// Bytes in the order of [`Coding::planar`].
    Planar,
    /// For tiles of fine weights, and on AVX2 of all signed ones, whose products with bytes would overflow its 16-bit
    /// sums. The two kinds of pair alternate.
    Words,
    /// For fine weights and a few tokens. Each vector of codes has a vector of each kind of pair.
    SplitWords,
    /// For the smallest weights and a few tokens, where the processor can permute bytes.
    Planes,
}

pub(super) const FORMS: usize = 6;

impl Form {
    pub const ALL: [Form; FORMS] =
        [Form::Floats, Form::Bytes, Form::Planar, Form::Words, Form::SplitWords, Form::Planes];

    pub fn of(isa: Isa, format: Format, tiled: bool) -> Form {
        use Format::{IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, IQ4_NL, Q2_0};
        if !tiled
            && isa.has_byte_permutes()
            && matches!(format, Q2_0 | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S | IQ4_NL)
        {
            return Form::Planes;
        }
        match format.is_quantized().then(|| Coding::of(format)) {
            None => Form::Floats,
            Some(Coding { planar: true, .. }) => Form::Planar,
            Some(coding) if tiled && coding.tiles_meet_words(isa.has_wide_sums()) => Form::Words,
            Some(Coding { fine: true, .. }) => Form::SplitWords,
            Some(_) => Form::Bytes,
        }
    }

    pub fn row_bytes(self, columns: usize) -> usize {
        match self {
            Form::Floats => columns * size_of::<f32>(),
            Form::Bytes | Form::Planar => columns.div_ceil(SPAN) * size_of::<ByteSpan>(),
            Form::Words | Form::SplitWords => columns.div_ceil(SPAN) * size_of::<WordSpan>(),
            Form::Planes => columns.div_ceil(SPAN) * size_of::<PlaneSpan>(),
        }
    }
}
