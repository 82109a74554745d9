//! AVX2 with FMA and F16C, and with or without AVX-VNNI. AVX-512 uses its 32-byte codes too, with VNNI's dot product.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Codes, Floats, Ints, Simd, intrinsics, operators};

/// How bytes are multiplied: in pairs, or by VNNI in the encoding of AVX or of AVX-512.
pub(crate) const PAIRS: u8 = 0;
pub(crate) const AVX_VNNI: u8 = 1;
pub(crate) const AVX512_VNNI: u8 = 2;

/// `DOT` is [`PAIRS`] or [`AVX_VNNI`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx2<const DOT: u8>(());

impl<const DOT: u8> Avx2<DOT> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
            && (DOT == PAIRS || is_x86_feature_detected!("avxvnni"));
        present.then_some(Avx2(()))
    }
}

impl<const DOT: u8> Simd for Avx2<DOT> {
    type Floats = F32x8;
    type Ints = I32x8<DOT>;
    type Codes = I32x8<DOT>;

    #[inline(always)]
    fn enter<Result>(self, kernel: impl FnOnce() -> Result) -> Result {
        #[target_feature(enable = "avx2,fma,f16c,bmi1,bmi2")]
        fn with_avx2<Result>(kernel: impl FnOnce() -> Result) -> Result {
            kernel()
        }
        #[target_feature(enable = "avx2,fma,f16c,bmi1,bmi2,avxvnni")]
        fn with_vnni<Result>(kernel: impl FnOnce() -> Result) -> Result {
            kernel()
        }
        // SAFETY: `detect` found these features.
        unsafe { if const { DOT == PAIRS } { with_avx2(kernel) } else { with_vnni(kernel) } }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct F32x8(pub(super) __m256);

operators!([] F32x8: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);

impl Floats for F32x8 {
    const LANES: usize = 8;

    intrinsics! {
        unsafe fn read(from: *const f32) -> Self { Self(_mm256_loadu_ps(from)) }
        unsafe fn read_f16(from: *const u8) -> Self { Self(_mm256_cvtph_ps(_mm_loadu_si128(from.cast()))) }
        unsafe fn read_bf16(from: *const u8) -> Self {
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())))))
        }
        unsafe fn read_i8(from: *const u8) -> Self {
            Self(_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast()))))
        }
    }

    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm256_set1_ps(value)) }
        fn splat_f16(bits: u16) -> Self { Self(_mm256_cvtph_ps(_mm_set1_epi16(bits as i16))) }
        fn store(self, to: &mut [f32]) { _mm256_storeu_ps(to[..8].as_mut_ptr(), self.0) }
        fn store_f16(self, to: &mut [u8]) {
            _mm_storeu_si128(to[..16].as_mut_ptr().cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0))
        }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm256_fmadd_ps(self.0, factor.0, addend.0)) }
        fn max(self, other: Self) -> Self { Self(_mm256_max_ps(self.0, other.0)) }
        fn min(self, other: Self) -> Self { Self(_mm256_min_ps(self.0, other.0)) }
        fn low_bits_as_exponent(self) -> Self {
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0))))
        }
        fn sum(self) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn largest(self) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
        fn sums(vectors: [Self; 4]) -> [f32; 4] {
            let [Self(a), Self(b), Self(c), Self(d)] = vectors;
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            let sides = _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xEE>(ab, cd));
            cast(_mm_add_ps(_mm256_castps256_ps128(sides), _mm256_extractf128_ps::<1>(sides)))
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct I32x8<const DOT: u8>(__m256i);

operators!([const DOT: u8] I32x8<DOT>:
    BitAnd bitand _mm256_and_si256, BitOr bitor _mm256_or_si256, BitXor bitxor _mm256_xor_si256);

impl<const DOT: u8> Ints for I32x8<DOT> {
    type Floats = F32x8;
    const WIDE_SUMS: bool = DOT != PAIRS;

    intrinsics! {
        unsafe fn read(from: *const u8) -> Self { Self(_mm256_loadu_si256(from.cast())) }
    }

    intrinsics! {
        fn splat(lane: u32) -> Self { Self(_mm256_set1_epi32(lane as i32)) }
        fn add(self, other: Self) -> Self { Self(_mm256_add_epi32(self.0, other.0)) }
        fn dot_bytes(self, unsigned: Self, signed: Self) -> Self {
            Self(match DOT {
                PAIRS => _mm256_add_epi16(self.0, _mm256_maddubs_epi16(unsigned.0, signed.0)),
                AVX_VNNI => _mm256_dpbusd_avx_epi32(self.0, unsigned.0, signed.0),
                _ => _mm256_dpbusd_epi32(self.0, unsigned.0, signed.0),
            })
        }
        fn finish_dot(self) -> Self {
            if DOT == PAIRS { Self(_mm256_madd_epi16(self.0, _mm256_set1_epi16(1))) } else { self }
        }
        fn dot_words(self, left: Self, right: Self) -> Self {
            Self(_mm256_add_epi32(self.0, _mm256_madd_epi16(left.0, right.0)))
        }
        fn to_floats(self) -> F32x8 { F32x8(_mm256_cvtepi32_ps(self.0)) }
        fn settle(self) -> Self { Self(opaque(self.0)) }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn opaque(mut vector: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) vector, options(nomem, nostack, preserves_flags)) };
    vector
}

impl<const DOT: u8> Codes for I32x8<DOT> {
    intrinsics! {
        fn from_lanes(lanes: [u32; 8]) -> Self {
            let [a, b, c, d, e, f, g, h] = cast::<_, [i32; 8]>(lanes);
            Self(_mm256_setr_epi32(a, b, c, d, e, f, g, h))
        }
        fn from_quarters(quarters: [u64; 4]) -> Self {
            let [a, b, c, d] = quarters;
            Self(_mm256_setr_epi64x(a as i64, b as i64, c as i64, d as i64))
        }
        fn from_sides(low: [u8; 16], high: [u8; 16]) -> Self { Self(_mm256_set_m128i(cast(high), cast(low))) }
        fn widen_bytes(bytes: [u8; 8]) -> Self {
            Self(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(i64::from_le_bytes(bytes))))
        }
        fn widen_words(bytes: [u8; 16]) -> Self { Self(_mm256_cvtepu16_epi32(cast(bytes))) }
        fn floats_from_f16(bits: [u16; 8]) -> F32x8 {
            let [a, b, c, d, e, f, g, h] = cast::<_, [i16; 8]>(bits);
            F32x8(_mm256_cvtph_ps(_mm_setr_epi16(a, b, c, d, e, f, g, h)))
        }
        fn floats_from_diagonal(bytes: &[u8; 128]) -> F32x8 {
            let [a, b, c, d] = cast::<_, [__m256i; 4]>(*bytes);
            let lanes = _mm256_blend_epi32::<0xCC>(_mm256_blend_epi32::<0x22>(a, b), _mm256_blend_epi32::<0x88>(c, d));
            let words = _mm_blend_epi16::<0xAA>(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256::<1>(lanes));
            F32x8(_mm256_cvtph_ps(words))
        }
        fn floats_from_bits(self) -> F32x8 { F32x8(_mm256_castsi256_ps(self.0)) }
        fn bits_of(floats: F32x8) -> Self { Self(_mm256_castps_si256(floats.0)) }
        fn store(self, to: &mut [u8]) { _mm256_storeu_si256(to[..32].as_mut_ptr().cast(), self.0) }
        fn narrow_to_bytes(vectors: [Self; 4]) -> Self {
            let [Self(a), Self(b), Self(c), Self(d)] = vectors;
            let by_sides = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
            Self(_mm256_permutevar8x32_epi32(by_sides, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)))
        }
        fn round(floats: F32x8) -> Self { Self(_mm256_cvtps_epi32(floats.0)) }

        fn shift_left(self, bits: usize) -> Self { Self(_mm256_sll_epi32(self.0, _mm_cvtsi32_si128(bits as i32))) }
        fn shift_right(self, bits: usize) -> Self { Self(_mm256_srl_epi32(self.0, _mm_cvtsi32_si128(bits as i32))) }
        fn shift_right_signed(self, bits: usize) -> Self {
            Self(_mm256_sra_epi32(self.0, _mm_cvtsi32_si128(bits as i32)))
        }
        fn shift_lanes_right(self, bits: [u32; 8]) -> Self { Self(_mm256_srlv_epi32(self.0, cast(bits))) }
        fn split_signed_bytes(self) -> [Self; 2] {
            [Self(_mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(self.0))), Self(_mm256_srai_epi16::<8>(self.0))]
        }

        fn add_bytes(self, other: Self) -> Self { Self(_mm256_add_epi8(self.0, other.0)) }
        fn subtract_bytes(self, other: Self) -> Self { Self(_mm256_sub_epi8(self.0, other.0)) }
        fn equal_bytes(self, other: Self) -> Self { Self(_mm256_cmpeq_epi8(self.0, other.0)) }
        fn times_sign(self, other: Self) -> Self { Self(_mm256_sign_epi8(self.0, other.0)) }
        fn lookup(self, indices: Self) -> Self { Self(_mm256_shuffle_epi8(self.0, indices.0)) }

        fn add_neighbours(self, other: Self, narrow: bool) -> Self {
            if narrow {
                return Self(_mm256_madd_epi16(_mm256_packs_epi32(self.0, other.0), _mm256_set1_epi16(1)));
            }
            let (a, b) = (_mm256_castsi256_ps(self.0), _mm256_castsi256_ps(other.0));
            let (even, odd) = (_mm256_shuffle_ps::<0x88>(a, b), _mm256_shuffle_ps::<0xDD>(a, b));
            Self(_mm256_add_epi32(_mm256_castps_si256(even), _mm256_castps_si256(odd)))
        }
        fn transpose(rows: [Self; 8]) -> [Self; 8] {
            // Four rows at a time within their sides, then the sides.
            let mut quads = [[_mm256_setzero_si256(); 4]; 2];
            for (quad, &[Self(a), Self(b), Self(c), Self(d)]) in quads.iter_mut().zip(rows.as_chunks().0) {
                let (low_ab, high_ab) = (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
                let (low_cd, high_cd) = (_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
                *quad = [
                    _mm256_unpacklo_epi64(low_ab, low_cd),
                    _mm256_unpackhi_epi64(low_ab, low_cd),
                    _mm256_unpacklo_epi64(high_ab, high_cd),
                    _mm256_unpackhi_epi64(high_ab, high_cd),
                ];
            }
            let mut columns = rows;
            for column in 0..4 {
                columns[column] = Self(_mm256_permute2x128_si256::<0x20>(quads[0][column], quads[1][column]));
                columns[column + 4] = Self(_mm256_permute2x128_si256::<0x31>(quads[0][column], quads[1][column]));
            }
            columns
        }
    }
}
