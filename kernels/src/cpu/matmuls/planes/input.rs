//! Whole rows of activations as planes. A row's codes and scales are those of the general code, in a fifth of its time.

use std::arch::x86_64::*;

use bytemuck::{cast, cast_ref};

use super::tables::bytes;
use crate::cpu::Isa;
use crate::cpu::layouts::{SPAN, SPAN_GROUPS};
use crate::cpu::matmuls::forms::{LEAST_BOUND, PlaneSpan};

pub(in crate::cpu::matmuls) fn quantize_row(isa: Isa, values: &[f32], spans: &mut [PlaneSpan]) {
    assert!(isa.has_byte_permutes());
    let (whole, rest) = values.as_chunks();
    let mut last = [0.0; SPAN];
    last[..rest.len()].copy_from_slice(rest);
    for (span, values) in spans.iter_mut().zip(whole.iter().chain([&last])) {
        // SAFETY: the processor has the instructions.
        *span = unsafe { quantize(values) };
    }
}

with_byte_permutes! {
    fn quantize(values: &[f32; SPAN]) -> PlaneSpan {
        let halves = cast_ref::<_, [[f32; 16]; 2 * SPAN_GROUPS]>(values);
        let mut largest = [0.0; 2 * SPAN_GROUPS];
        for (largest, group) in largest.chunks_exact_mut(2).zip(halves.chunks_exact(2)) {
            // A NaN becomes infinite here, and a NaN again in the scale.
            let magnitudes = |half: usize| _mm512_min_ps(_mm512_abs_ps(cast(group[half])), _mm512_set1_ps(f32::INFINITY));
            largest.fill(_mm512_reduce_max_ps(_mm512_max_ps(magnitudes(0), magnitudes(1))));
        }
        let largest = _mm512_max_ps(cast(largest), _mm512_set1_ps(LEAST_BOUND));
        let inverses: [f32; 16] = cast(_mm512_div_ps(_mm512_set1_ps(127.0), largest));

        // Packing mixes four halves: lane `i` of 128 bits has values `4 * i` to `4 * i + 3` of each in turn.
        let mut quarters = [_mm512_setzero_si512(); 4];
        for (quarter, packed) in quarters.iter_mut().enumerate() {
            let codes = |half: usize| {
                let at = 4 * quarter + half;
                _mm512_cvtps_epi32(_mm512_mul_ps(cast(halves[at]), _mm512_set1_ps(inverses[at])))
            };
            *packed = _mm512_packs_epi16(_mm512_packs_epi32(codes(0), codes(1)), _mm512_packs_epi32(codes(2), codes(3)));
        }
        let (mut planes, mut sums) = ([_mm512_setzero_si512(); 4], _mm512_setzero_si512());
        for (index, plane) in planes.iter_mut().enumerate() {
            let places = const { bytes!(at => at / 16 % 2 * 64 + at % 4 * 16 + at / 4 % 4 * 4) };
            let places = _mm512_add_epi8(places, _mm512_set1_epi8(index as i8));
            let pick = |first: usize| _mm512_permutex2var_epi8(quarters[first], places, quarters[first + 1]);
            *plane = _mm512_mask_blend_epi32(0xFF00, pick(0), pick(2));
            sums = _mm512_dpbusd_epi32(sums, _mm512_set1_epi8(i8::MIN), *plane);
        }
        PlaneSpan {
            planes: cast(planes),
            scales: cast(_mm512_fmadd_ps(largest, _mm512_setzero_ps(), _mm512_mul_ps(largest, _mm512_set1_ps(1.0 / 127.0)))),
            starts: cast(_mm512_sub_epi32(_mm512_setzero_si512(), sums)),
        }
    }
}
