//! Products for a few tokens: each row of weights is read once, in order, at the speed of memory.

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable, bytes_of};

use super::activations::{Activations, ByteSpan, Form};
use super::{TileRow, Weights};
use crate::cpu::Isa;
use crate::cpu::layouts::{Coding, GROUP, Layout, SPAN, SPAN_GROUPS, Scales, with_layout};
use crate::cpu::memory::Aligned;
use crate::cpu::simd::{Codes, Floats, Ints, Simd, dispatch, prefetch, unrolled};
use crate::quant::Format;

/// How many bytes ahead weights are asked for. The processor's own prefetching stops at the end of every page.
const READ_AHEAD: usize = 2048;

/// A span of weights in any format, unpacked for several tokens to use.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Unpacked {
    pub codes: [[u8; GROUP]; SPAN_GROUPS],
    pub scales: [[f32; SPAN_GROUPS]; 2],
    pub offsets: [[f32; SPAN_GROUPS]; 2],
}

/// [`Unpacked`] as a layout. Dot products do not depend on how large codes are.
struct Plain<const SIGNED: bool, const HALVES: bool>;

impl<const SIGNED: bool, const HALVES: bool> Layout for Plain<SIGNED, HALVES> {
    const SPAN_BYTES: usize = size_of::<Unpacked>();
    const CODING: Coding = Coding { largest: if SIGNED { None } else { Some(127) }, halves: HALVES, planar: false };

    #[inline(always)]
    fn scales<C: Codes>(span: &[u8]) -> Scales<C::Floats> {
        let mut fields = [C::Floats::zero(); 4];
        for (field, bytes) in fields.iter_mut().zip(span[offset_of!(Unpacked, scales)..].chunks_exact(32)) {
            *field = C::load(bytes).floats_from_bits();
        }
        Scales { scales: [fields[0], fields[usize::from(HALVES)]], offsets: [fields[2], fields[3]] }
    }

    #[inline(always)]
    fn codes<C: Codes>(span: &[u8], group: usize) -> C {
        C::load(&span[GROUP * group..])
    }
}

pub(super) fn multiply(
    isa: Isa,
    weights: Weights,
    input: &Activations,
    tokens: &[u32],
    results: &mut [TileRow],
    unpacked: &mut Aligned<Unpacked>,
) {
    match weights.format {
        Format::F32 => return dispatch!(isa, float_rows::<{ Format::F32 as u8 }>(weights, input, tokens, results)),
        Format::F16 => return dispatch!(isa, float_rows::<{ Format::F16 as u8 }>(weights, input, tokens, results)),
        Format::BF16 => return dispatch!(isa, float_rows::<{ Format::BF16 as u8 }>(weights, input, tokens, results)),
        _ => {}
    }
    let (spans, groups) = (input.columns().div_ceil(SPAN), input.columns() / GROUP);
    let all_inputs: &[ByteSpan] = input.in_form(Form::of(isa, weights.format, false));
    if let ([token], [results]) = (tokens, &mut *results) {
        let input = &all_inputs[*token as usize * spans..][..spans];
        return with_layout!(weights.format, L => dispatch!(isa, one_token::<L>(weights, groups, input, results)));
    }
    let (unpacked, coding) = (unpacked.reuse(spans), Coding::of(weights.format));
    for (row, bytes) in weights.each_row().enumerate() {
        let stride = weights.format.row_bytes(SPAN);
        unpack(isa, weights.format, &Spans { bytes, stride, groups, step: SPAN_GROUPS, ahead: READ_AHEAD }, unpacked);
        let many = Many { unpacked, all_inputs, tokens, row };
        match coding {
            Coding { largest: None, .. } => dispatch!(isa, many_tokens::<true, false>(many, results)),
            Coding { halves: true, .. } => dispatch!(isa, many_tokens::<false, true>(many, results)),
            Coding { halves: false, .. } => dispatch!(isa, many_tokens::<false, false>(many, results)),
        }
    }
}

/// Sums of a row: of its even groups, its odd groups, and its offsets.
type Sums<C> = [<C as Ints>::Floats; 3];

#[inline(always)]
fn one_token<S: Simd, L: Layout>(_: S, weights: Weights, groups: usize, input: &[ByteSpan], results: &mut TileRow) {
    for (row, result) in weights.each_row().zip(results) {
        let mut sums = [Floats::zero(); 3];
        let spans = row.chunks_exact(L::SPAN_BYTES);
        let rest = spans.remainder();
        for (span, input) in spans.zip(input) {
            prefetch(span, READ_AHEAD, L::SPAN_BYTES);
            dot_span::<S::Codes, L>(span, SPAN_GROUPS, input, &mut sums);
        }
        if L::SHORT_SPANS && !rest.is_empty() {
            prefetch(rest, READ_AHEAD, L::SPAN_BYTES);
            dot_span::<S::Codes, L>(rest, groups % SPAN_GROUPS, &input[groups / SPAN_GROUPS], &mut sums);
        }
        *result = (sums[0] + sums[1] + sums[2]).sum();
    }
}

#[derive(Clone, Copy)]
struct Many<'a> {
    unpacked: &'a [Unpacked],
    all_inputs: &'a [ByteSpan],
    tokens: &'a [u32],
    row: usize,
}

/// Gives each token the very sums that [`one_token`] would.
#[inline(always)]
fn many_tokens<S: Simd, const SIGNED: bool, const HALVES: bool>(_: S, many: Many, results: &mut [TileRow]) {
    for (&token, results) in many.tokens.iter().zip(results) {
        let mut sums = [Floats::zero(); 3];
        for (span, input) in many.unpacked.iter().zip(&many.all_inputs[token as usize * many.unpacked.len()..]) {
            dot_span::<S::Codes, Plain<SIGNED, HALVES>>(bytes_of(span), SPAN_GROUPS, input, &mut sums);
        }
        results[many.row] = (sums[0] + sums[1] + sums[2]).sum();
    }
}

#[inline(always)]
fn dot_span<C: Codes, L: Layout>(span: &[u8], groups: usize, input: &ByteSpan, sums: &mut Sums<C>) {
    let Scales { scales, offsets } = L::scales::<C>(span);
    let signed = L::CODING.largest.is_none();
    if L::CODING.halves {
        sums[2] = offsets[0].mul_add(C::Floats::load(&input.half_sums[0]), sums[2]);
        sums[2] = offsets[1].mul_add(C::Floats::load(&input.half_sums[1]), sums[2]);
    } else if !signed {
        sums[2] = offsets[0].mul_add(C::Floats::load(&input.sums), sums[2]);
    } else if C::WIDE_SUMS {
        sums[2] = (scales[0] * C::Floats::splat(-128.0)).mul_add(C::Floats::load(&input.sums), sums[2]);
    }
    // A group's two halves are the two sides of its vector, and their scales must be too.
    let input_scales = C::Floats::load(&input.scales);
    let scales = C::exchange_sides([scales[0] * input_scales, scales[1] * input_scales]);
    unrolled!(group in [0, 1, 2, 3, 4, 5, 6, 7] {
        if group < groups {
            let (codes, values) = (L::codes::<C>(span, group), C::load(&input.codes[group]));
            // The instructions multiply unsigned by signed bytes.
            let (codes, values) = match (signed, C::WIDE_SUMS) {
                (false, _) => (codes, values),
                (true, true) => (codes ^ C::splat_byte(128), values),
                (true, false) => (codes.times_sign(codes), values.times_sign(codes)),
            };
            let products = C::splat(0).dot_bytes(codes, values).finish_dot().to_floats();
            sums[group % 2] = products.mul_add(C::spread(scales[group / 4], group % 4), sums[group % 2]);
        }
    });
}

/// Spans that are `stride` bytes apart: along a row, or down a column of rows.
pub(super) struct Spans<'a> {
    pub bytes: &'a [u8],
    pub stride: usize,
    /// The groups from the first span to the end of its row, and how many fewer each next span has.
    pub groups: usize,
    pub step: usize,
    /// How far ahead of each span to prefetch.
    pub ahead: usize,
}

pub(super) fn unpack(isa: Isa, format: Format, spans: &Spans, unpacked: &mut [Unpacked]) {
    with_layout!(format, L => dispatch!(isa, unpack_spans::<L>(spans, unpacked)));
}

#[inline(always)]
fn unpack_spans<S: Simd, L: Layout>(_: S, spans: &Spans, unpacked: &mut [Unpacked]) {
    for (index, unpacked) in unpacked.iter_mut().enumerate() {
        let (span, groups) = (&spans.bytes[index * spans.stride..], spans.groups - index * spans.step);
        prefetch(span, spans.ahead, L::SPAN_BYTES);
        if L::SHORT_SPANS && groups < SPAN_GROUPS {
            unpack_span::<S::Codes, L>(&span[..L::SPAN_BYTES * groups / SPAN_GROUPS], groups, unpacked);
        } else {
            unpack_span::<S::Codes, L>(&span[..L::SPAN_BYTES], SPAN_GROUPS, unpacked);
        }
    }
}

/// Missing groups keep their old codes, under scales of 0.
#[inline(always)]
fn unpack_span<C: Codes, L: Layout>(span: &[u8], groups: usize, unpacked: &mut Unpacked) {
    let Scales { scales, offsets } = L::scales::<C>(span);
    for half in 0..1 + usize::from(L::CODING.halves) {
        scales[half].store(&mut unpacked.scales[half]);
        offsets[half].store(&mut unpacked.offsets[half]);
    }
    unrolled!(group in [0, 1, 2, 3, 4, 5, 6, 7] {
        if group < groups {
            L::codes::<C>(span, group).store(&mut unpacked.codes[group]);
        }
    });
}

/// Vector `index` of unquantized weights. `FORMAT` is a [`Format`] as a number.
#[inline(always)]
pub(super) fn load_weights<F: Floats, const FORMAT: u8>(bytes: &[u8], index: usize) -> F {
    let length = F::LANES * Format::ALL[FORMAT as usize].block_bytes();
    let from = bytes[index * length..][..length].as_ptr();
    // SAFETY: the slice has just been checked to hold a vector of this format.
    unsafe {
        match Format::ALL[FORMAT as usize] {
            Format::F16 => F::read_f16(from),
            Format::BF16 => F::read_bf16(from),
            _ => F::read(from.cast()),
        }
    }
}

#[inline(always)]
fn float_rows<S: Simd, const FORMAT: u8>(
    _: S,
    weights: Weights,
    input: &Activations,
    tokens: &[u32],
    results: &mut [TileRow],
) {
    let (columns, all_inputs) = (input.columns(), input.in_form::<f32>(Form::Floats));
    let (group_bytes, lanes) = (Format::ALL[FORMAT as usize].row_bytes(GROUP), S::Floats::LANES);
    for (row, bytes) in weights.each_row().enumerate() {
        for (&token, results) in tokens.iter().zip(&mut *results) {
            let input = all_inputs[token as usize * columns..].as_chunks::<GROUP>().0;
            let mut sums = [S::Floats::zero(); 4];
            for (group, input) in bytes.chunks_exact(group_bytes).zip(input) {
                prefetch(group, READ_AHEAD, group_bytes);
                for (index, sum) in sums[..GROUP / lanes].iter_mut().enumerate() {
                    let weights = load_weights::<S::Floats, FORMAT>(group, index);
                    *sum = weights.mul_add(S::Floats::load(&input[index * lanes..]), *sum);
                }
            }
            results[row] = ((sums[0] + sums[1]) + (sums[2] + sums[3])).sum();
        }
    }
}
