//! Each format's span as planes. `quant::decode` states their fields.

use std::arch::x86_64::*;

use bytemuck::{Pod, pod_read_unaligned};

use super::tables::{self, bytes, levels_by_field};
use crate::quant::grids::{self, IQ2_LEVELS, IQ3_S_LEVELS, IQ3_XXS_LEVELS, IQ4_LEVELS};

pub(super) struct Unpacked {
    pub planes: [__m512i; 4],
    /// For each half of a group.
    pub scales: __m512,
}

#[inline(always)]
fn field<T: Pod>(span: &[u8], at: usize) -> T {
    pod_read_unaligned(&span[at..at + size_of::<T>()])
}

with_byte_permutes! {
    pub(super) fn q2_0(span: &[u8; 72]) -> Unpacked {
        // Four blocks of 18 bytes. The last one's codes come from a second vector, which starts 8 bytes later.
        let (front, back) = (field(span, 0), field(span, 8));
        let places = const { bytes!(at => at / 16 * 18 + 2 + at % 16 + at / 48 * (64 - 8)) };
        let codes = _mm512_permutex2var_epi8(front, places, back);
        let factors = _mm512_permutexvar_epi8(const { bytes!(at => at / 8 * 18 + at % 2) }, front);
        Unpacked {
            planes: two_bit_planes(codes, const { levels_by_field(&[-1, 0, 1, 2]) }),
            scales: _mm512_cvtph_ps(_mm512_castsi512_si256(factors)),
        }
    }

    pub(super) fn iq2_xxs(span: &[u8; 66]) -> Unpacked {
        let groups = field(span, 2);
        let indices = _mm512_multishift_epi64_epi8(const { bytes!(at => at % 8 / 2 * 8) }, groups);
        let signs = _mm512_multishift_epi64_epi8(const { bytes!(at => 32 + at % 8 / 2 * 7) }, groups);
        Unpacked {
            planes: signed(octets(&tables::IQ2_XXS, indices), with_parity(signs)),
            scales: odd_multiples(groups, const { bytes!(_at => 60) }, span, 0.125),
        }
    }

    pub(super) fn iq2_xs(span: &[u8; 74]) -> Unpacked {
        let words = field(span, 2);
        let signs = _mm512_multishift_epi64_epi8(const { bytes!(at => at % 8 / 2 * 16 + 9) }, words);
        Unpacked {
            planes: signed(octets(&tables::IQ2_XS, words), with_parity(signs)),
            scales: odd_multiples(_mm512_set1_epi64(field(span, 66)), const { bytes!(at => at) }, span, 0.125),
        }
    }

    pub(super) fn iq2_s(span: &[u8; 82]) -> Unpacked {
        let (low, high) = (_mm512_cvtepu8_epi16(field(span, 2)), _mm512_set1_epi64(field(span, 66)));
        let odd_bytes = 0xAAAA_AAAA_AAAA_AAAA;
        let indices = _mm512_mask_multishift_epi64_epi8(low, odd_bytes, const { bytes!(at => at / 2 * 2) }, high);
        Unpacked {
            planes: signed(octets(&tables::IQ2_S, indices), doubled(field(span, 34))),
            scales: odd_multiples(_mm512_set1_epi64(field(span, 74)), const { bytes!(at => at) }, span, 0.125),
        }
    }

    pub(super) fn iq3_xxs(span: &[u8; 98]) -> Unpacked {
        let groups = _mm512_cvtepu32_epi64(field(span, 66));
        let signs = _mm512_multishift_epi64_epi8(const { bytes!(at => at % 8 / 2 * 7) }, groups);
        let magnitudes = quartets(&tables::IQ3_XXS, field(span, 2), 0, const { levels_by_field(IQ3_XXS_LEVELS) });
        Unpacked {
            planes: signed(magnitudes, with_parity(signs)),
            scales: odd_multiples(groups, const { bytes!(_at => 28) }, span, 0.25),
        }
    }

    pub(super) fn iq3_s(span: &[u8; 110]) -> Unpacked {
        let (indices, ninth_bits) = (field(span, 2), field(span, 66));
        let magnitudes = quartets(&tables::IQ3_S, indices, ninth_bits, const { levels_by_field(IQ3_S_LEVELS) });
        Unpacked {
            planes: signed(magnitudes, doubled(field(span, 74))),
            scales: odd_multiples(_mm512_set1_epi32(field(span, 106)), const { bytes!(at => at / 8 * 4) }, span, 1.0),
        }
    }

    pub(super) fn iq4_nl(span: &[u8; 144]) -> Unpacked {
        // Eight blocks of 18 bytes. Each gets 64 bits of a vector: a byte for each of two planes and four weights of a half.
        let (front, middle, back) = (field(span, 0), field(span, 64), field(span, 80));
        let gather = |first_plane: i8| {
            let places = const { bytes!(at => at / 8 * 18 + 2 + at % 4 * 4 + at / 4 % 2 - at / 56 * 80) };
            let places = _mm512_add_epi8(places, _mm512_set1_epi8(first_plane));
            _mm512_mask_permutexvar_epi8(_mm512_permutex2var_epi8(front, places, middle), 0xFF << 56, places, back)
        };
        let levels = const { bytes!(at => (IQ4_LEVELS[at % 16] as i32 + 128) as usize) };
        let plane = |codes, bits| _mm512_permutexvar_epi8(_mm512_multishift_epi64_epi8(bits, codes), levels);
        let [first, second] = const { [bytes!(at => at % 4 * 8 + at / 4 % 2 * 4), bytes!(at => 32 + at % 4 * 8 + at / 4 % 2 * 4)] };
        let (low, high) = (gather(0), gather(2));
        let factors = _mm512_permutex2var_epi8(front, const { bytes!(at => at / 4 * 18 + at % 2) }, middle);
        Unpacked {
            planes: [plane(low, first), plane(low, second), plane(high, first), plane(high, second)],
            scales: _mm512_cvtph_ps(_mm512_castsi512_si256(factors)),
        }
    }

    /// A byte of `fields` numbers the levels of four weights.
    fn two_bit_planes(fields: __m512i, [first, second, third]: [__m512i; 3]) -> [__m512i; 4] {
        let level = |fields, table| _mm512_permutexvar_epi8(fields, table);
        let last_field = _mm512_srli_epi16::<6>(fields);
        [level(fields, first), level(fields, second), level(fields, third), level(last_field, first)]
    }

    /// The points of eight weights that the words name. Bits beyond the table's size do not count.
    fn octets<const VECTORS: usize>(table: &[__m512i; VECTORS], indices: __m512i) -> [__m512i; 4] {
        // A permute picks among 64 points, and each further bit of an index halves the candidates.
        let mut found = *table;
        for pair in 0..VECTORS / 2 {
            found[pair] = _mm512_permutex2var_epi16(table[2 * pair], indices, table[2 * pair + 1]);
        }
        for bit in 0..(VECTORS / 2).ilog2() {
            let upper = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(64 << bit));
            for pair in 0..VECTORS >> (bit + 2) {
                found[pair] = _mm512_mask_blend_epi16(upper, found[2 * pair], found[2 * pair + 1]);
            }
        }
        two_bit_planes(found[0], const { levels_by_field(IQ2_LEVELS) })
    }

    /// The points of four weights that the bytes name, with their ninth bits where the tables have 512 points.
    fn quartets<const VECTORS: usize>(
        tables: &[[__m512i; VECTORS]; 2],
        indices: __m512i,
        ninth_bits: __mmask64,
        levels: [__m512i; 2],
    ) -> [__m512i; 4] {
        let eighth_bits = _mm512_movepi8_mask(indices);
        let among_256 = |table: &[__m512i]| {
            let among_128 = |first: usize| _mm512_permutex2var_epi8(table[first], indices, table[first + 1]);
            _mm512_mask_blend_epi8(eighth_bits, among_128(0), among_128(2))
        };
        let mut planes = [indices; 4];
        for (table, planes) in tables.iter().zip(planes.as_chunks_mut::<2>().0) {
            let fields = match VECTORS {
                4 => among_256(table),
                _ => _mm512_mask_blend_epi8(ninth_bits, among_256(table), among_256(&table[4..])),
            };
            *planes = [_mm512_permutexvar_epi8(fields, levels[0]), _mm512_permutexvar_epi8(fields, levels[1])];
        }
        planes
    }

    /// Each of 32 bytes, twice.
    fn doubled(bytes: __m256i) -> __m512i {
        _mm512_permutexvar_epi8(const { bytes!(at => at / 2) }, _mm512_castsi256_si512(bytes))
    }

    /// Eight signs from the lowest seven bits of each byte.
    fn with_parity(signs: __m512i) -> __m512i {
        let [low, high] = const { [bytes!(at => grids::signs(at as u8)), bytes!(at => grids::signs(64 + at as u8))] };
        _mm512_permutex2var_epi8(low, signs, high)
    }

    /// Both bytes of a word of `signs` have the bits of the word's eight weights.
    fn signed(mut planes: [__m512i; 4], signs: __m512i) -> [__m512i; 4] {
        for (index, plane) in planes.iter_mut().enumerate() {
            let negative = _mm512_test_epi8_mask(signs, _mm512_set1_epi16((0x1001_u16 << index) as i16));
            // In a byte, 0 - (128 + m) is 128 - m.
            *plane = _mm512_mask_sub_epi8(*plane, negative, _mm512_setzero_si512(), *plane);
        }
        planes
    }

    /// `(2 * nibble + 1) * unit` times the span's f16. A lane's first byte of `shifts` finds its nibble in its 64 bits.
    fn odd_multiples(fields: __m512i, shifts: __m512i, span: &[u8], unit: f32) -> __m512 {
        let nibbles = _mm512_multishift_epi64_epi8(shifts, fields);
        let multiples: [f32; 16] = std::array::from_fn(|nibble| (2 * nibble + 1) as f32 * unit);
        let factor = _mm512_cvtph_ps(_mm256_set1_epi16(field(span, 0)));
        _mm512_mul_ps(_mm512_permutexvar_ps(nibbles, bytemuck::cast(multiples)), factor)
    }
}
