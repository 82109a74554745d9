//! A matmul's input, in the forms that its matrices' formats need.

use std::array::from_fn;
use std::mem::offset_of;

use bytemuck::{Pod, bytes_of, cast};

use super::forms::{ByteSpan, FORMS, Form, LEAST_BOUND, PlaneSpan, WordSpan};
use crate::backend::MAX_DECODE_ROWS;
use crate::cpu::Isa;
use crate::cpu::layouts::{GROUP, SPAN, SPAN_GROUPS, side_of};
use crate::cpu::math::normalise;
use crate::cpu::memory::{Aligned, Disjoint};
use crate::cpu::pool::Pool;
use crate::cpu::simd::{Codes, Floats, Simd, dispatch};
use crate::network::Norm;
use crate::quant::Format;

/// `[rows, columns]`. Its memory is kept from one use to the next.
#[derive(Default)]
pub(in crate::cpu) struct Activations {
    rows: usize,
    columns: usize,
    tiled: bool,
    /// By [`Form`]; those that are not needed are empty.
    forms: [Aligned<u8>; FORMS],
    counting: Vec<u32>,
}

impl Activations {
    /// Takes rows of `columns` values, normed if there is a norm, as the input of matrices in these formats.
    pub fn fill(&mut self, pool: &mut Pool, values: &[f32], columns: usize, norm: Option<&Norm>, formats: &[Format]) {
        const TASK_ROWS: usize = 4;
        let (isa, rows) = (pool.isa, values.len() / columns);
        let writer = self.reshape(isa, rows, columns, rows, formats);
        pool.run(rows.div_ceil(TASK_ROWS), |task, scratch| {
            for (row, values) in values.chunks_exact(columns).enumerate().skip(task * TASK_ROWS).take(TASK_ROWS) {
                // SAFETY: each row belongs to one task.
                unsafe { writer.put_normed(row, values, norm, &mut scratch.floats) };
            }
        });
    }

    /// Makes room for rows that tasks then write. `step_rows` picks the kernels, so that they are the same for all of a
    /// step's matmuls, however few tokens an expert gets.
    pub fn reshape(
        &mut self,
        isa: Isa,
        rows: usize,
        columns: usize,
        step_rows: usize,
        formats: &[Format],
    ) -> Writer<'_> {
        assert!(columns.is_multiple_of(GROUP));
        let tiled = step_rows > MAX_DECODE_ROWS;
        (self.rows, self.columns, self.tiled) = (rows, columns, tiled);
        self.counting.extend(self.counting.len() as u32..rows as u32);
        let mut needed = [false; FORMS];
        formats.iter().for_each(|&format| needed[Form::of(isa, format, tiled) as usize] = true);
        for (form, bytes) in Form::ALL.into_iter().zip(&mut self.forms) {
            bytes.reuse(if needed[form as usize] { rows * form.row_bytes(columns) } else { 0 });
        }
        let forms = self.forms.each_mut().map(|bytes| (!bytes.is_empty()).then(|| Disjoint::new(bytes)));
        Writer { isa, columns, forms }
    }

    /// The bytes that a row takes in a prompt.
    pub fn row_bytes(isa: Isa, columns: usize, format: Format) -> usize {
        Form::of(isa, format, true).row_bytes(columns)
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn is_tiled(&self) -> bool {
        self.tiled
    }

    /// `0..rows`, as a list of tokens.
    pub fn every_row(&self) -> &[u32] {
        &self.counting[..self.rows]
    }

    /// All rows in a form, as f32s or as spans.
    pub(super) fn in_form<T: Pod>(&self, form: Form) -> &[T] {
        bytemuck::cast_slice(&self.forms[form as usize])
    }
}

#[inline(always)]
fn normalise_row<S: Simd>(_: S, values: &mut [f32], norm: &Norm) {
    normalise::<S::Floats>(values, &norm.weight, norm.epsilon);
}

pub(in crate::cpu) struct Writer<'a> {
    isa: Isa,
    columns: usize,
    forms: [Option<Disjoint<'a, u8>>; FORMS],
}

impl Writer<'_> {
    /// Writes `values`, `width` to a row, from a row and a column on. The column and the width are multiples of 32.
    ///
    /// # Safety
    /// No other thread may put any of the same values at the same time.
    pub unsafe fn put(&self, first_row: usize, first_column: usize, values: &[f32], width: usize) {
        assert!(first_column + width <= self.columns);
        dispatch!(self.isa, put(self, first_row, first_column, values, width));
    }

    /// Writes a whole row, normed if there is a norm.
    ///
    /// # Safety
    /// As for [`Writer::put`].
    pub unsafe fn put_normed<'a>(
        &self,
        row: usize,
        mut values: &'a [f32],
        norm: Option<&Norm>,
        spare: &'a mut Aligned<f32>,
    ) {
        if let Some(norm) = norm {
            let normed = spare.reuse(self.columns);
            normed.copy_from_slice(values);
            dispatch!(self.isa, normalise_row(normed, norm));
            values = normed;
        }
        // SAFETY: the caller has the row alone.
        unsafe { self.put(row, 0, values, self.columns) };
    }
}

#[inline(always)]
fn put<S: Simd>(_: S, writer: &Writer, first_row: usize, first_column: usize, values: &[f32], width: usize) {
    for (form, bytes) in Form::ALL.into_iter().zip(&writer.forms) {
        let Some(bytes) = bytes else { continue };
        for (row, values) in (first_row..).zip(values.chunks_exact(width)) {
            let row_start = row * form.row_bytes(writer.columns);
            #[cfg(target_arch = "x86_64")]
            if form == Form::Planes && width == writer.columns {
                // SAFETY: the caller of `Writer::put` has the row alone.
                let spans = unsafe { bytes.part(row_start, form.row_bytes(width)) };
                super::planes::quantize_row(writer.isa, values, bytemuck::cast_slice_mut(spans));
                continue;
            }
            for (group, values) in (first_column / GROUP..).zip(values.as_chunks().0) {
                let ends_row = (group + 1) * GROUP == writer.columns;
                let start = row_start + form.row_bytes(group / SPAN_GROUPS * SPAN);
                let place = Place { bytes, start, group: group % SPAN_GROUPS, ends_row };
                match form {
                    Form::Floats => place.write(place.group * size_of_val(values), bytes_of(values)),
                    Form::Bytes | Form::Planar => put_bytes::<S::Codes>(&place, values, form == Form::Planar),
                    Form::Words | Form::SplitWords => put_words::<S::Codes>(&place, values, form == Form::SplitWords),
                    Form::Planes => put_planes::<S::Codes>(&place, values),
                }
            }
        }
    }
}

/// A group in the span that begins at `start`. Other threads may be writing the span's other groups.
struct Place<'a> {
    bytes: &'a Disjoint<'a, u8>,
    start: usize,
    group: usize,
    ends_row: bool,
}

impl Place<'_> {
    #[inline(always)]
    fn write(&self, at: usize, bytes: &[u8]) {
        // SAFETY: the caller of `Writer::put` has this group alone, and only the group's own fields are written.
        unsafe { self.bytes.part(self.start + at, bytes.len()) }.copy_from_slice(bytes);
    }

    #[inline(always)]
    fn write_codes(&self, codes: &[u8]) {
        for (half, codes) in codes.chunks_exact(codes.len() / 2).enumerate() {
            self.write(side_of(self.group, half) * codes.len(), codes);
        }
    }

    /// Sets the group's lane of a field. A row's last group clears the lanes after it.
    #[inline(always)]
    fn write_lane<Lane: Pod>(&self, field: usize, value: Lane) {
        let write = |lane: usize, value: Lane| self.write(field + lane * size_of::<Lane>(), bytes_of(&value));
        write(self.group, value);
        if self.ends_row {
            (self.group + 1..SPAN_GROUPS).for_each(|lane| write(lane, Lane::zeroed()));
        }
    }
}

/// A scale, and the whole numbers up to `most` whose multiples of it are nearest to the values.
#[inline(always)]
fn quantize<C: Codes>(values: &[f32; GROUP], most: f32) -> (f32, [C; 4]) {
    let mut codes = [C::splat(0); 4];
    let mut largest = C::Floats::zero();
    for quarter in values.chunks_exact(8) {
        let magnitudes = (C::bits_of(C::Floats::load(quarter)) & C::splat(u32::MAX >> 1)).floats_from_bits();
        // A NaN becomes infinite here, since `max` would drop it.
        largest = largest.max(magnitudes.min(C::Floats::splat(f32::INFINITY)));
    }
    let largest = largest.largest().max(LEAST_BOUND);
    let inverse = C::Floats::splat(most / largest);
    for (codes, quarter) in codes.iter_mut().zip(values.chunks_exact(8)) {
        *codes = C::round(C::Floats::load(quarter) * inverse);
    }
    // No code can hold a NaN or an infinity, so the second term makes the scale a NaN for either.
    (largest * (1.0 / most) + largest * 0.0, codes)
}

#[inline(always)]
fn put_bytes<C: Codes>(place: &Place, values: &[f32; GROUP], planar: bool) {
    let (scale, [a, b, c, d]) = quantize::<C>(values, 127.0);
    let mut codes = [0; GROUP];
    C::narrow_to_bytes([a, b, c, d]).store(&mut codes);
    if planar {
        place.write_codes(&from_fn::<_, GROUP, _>(|byte| codes[byte % 8 * 4 + byte / 8]));
    } else {
        place.write_codes(&codes);
    }
    let zero = C::Floats::zero();
    let [first, second, ..] = C::Floats::sums([a.add(b).to_floats(), c.add(d).to_floats(), zero, zero]);
    place.write_lane(offset_of!(ByteSpan, scales), scale);
    place.write_lane(offset_of!(ByteSpan, sums), scale * (first + second));
    place.write_lane(offset_of!(ByteSpan, half_sums), scale * first);
    place.write_lane(offset_of!(ByteSpan, half_sums) + size_of::<[f32; SPAN_GROUPS]>(), scale * second);
}

#[inline(always)]
fn put_planes<C: Codes>(place: &Place, values: &[f32; GROUP]) {
    let (scale, vectors) = quantize::<C>(values, 127.0);
    let mut codes = [0; GROUP];
    C::narrow_to_bytes(vectors).store(&mut codes);
    for plane in 0..4 {
        place.write(plane * SPAN / 4 + place.group * 8, &from_fn::<_, 8, _>(|byte| codes[4 * byte + plane]));
    }
    let sums = cast::<_, [[i8; 16]; 2]>(codes).map(|half| half.into_iter().map(i32::from).sum::<i32>());
    place.write_lane(offset_of!(PlaneSpan, scales), [scale; 2]);
    place.write_lane(offset_of!(PlaneSpan, starts), sums.map(|sum| -128 * sum));
}

#[inline(always)]
fn put_words<C: Codes>(place: &Place, values: &[f32; GROUP], split: bool) {
    let (scale, vectors) = quantize::<C>(values, 32767.0);
    let mut lanes = [[0; 32]; 4];
    for (vector, lanes) in vectors.into_iter().zip(&mut lanes) {
        vector.store(lanes);
    }
    if split {
        for (half, codes) in cast::<_, [[i32; 16]; 2]>(lanes).iter().enumerate() {
            let side = side_of(place.group, half);
            for kind in 0..2 {
                let pairs: [i16; 8] = from_fn(|index| codes[2 * index + kind] as i16);
                place.write(side / 2 * 64 + kind * 32 + side % 2 * 16, bytes_of(&pairs));
            }
        }
    } else {
        let codes = cast::<_, [[i32; 4]; 8]>(lanes).map(|[a, b, c, d]| [a as i16, c as i16, b as i16, d as i16]);
        place.write_codes(bytes_of(&codes));
    }
    place.write_lane(offset_of!(WordSpan, scales), scale);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_the_same_whole_and_group_by_group() {
        let mut random = fastrand::Rng::with_seed(1);
        let sizes = [1.0, 0.0, 1e-30, 1e30, 3.0, 1e-3, 7.0, 100.0];
        let values: Vec<f32> = (0..2 * SPAN).map(|at| (random.f32() - 0.5) * sizes[at / GROUP % 8]).collect();
        for isa in Isa::available() {
            let [whole, by_groups] = [values.len(), GROUP].map(|width| {
                let mut input = Activations::default();
                let writer = input.reshape(isa, 1, values.len(), 1, &[Format::Q2_0]);
                for (index, part) in values.chunks(width).enumerate() {
                    // SAFETY: there is one thread.
                    unsafe { writer.put(0, index * width, part, width) };
                }
                input.in_form::<u8>(Form::of(isa, Format::Q2_0, false)).to_vec()
            });
            assert_eq!(whole, by_groups, "{isa}");
        }
    }
}
