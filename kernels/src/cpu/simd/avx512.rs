//! AVX-512 with VNNI.

use std::arch::x86_64::*;

use super::avx2::{Avx2, F32x8, I32x8};
use super::{Floats, Ints, Simd, intrinsics, operators};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx512 {
    byte_permutes: bool,
}

impl Avx512 {
    pub fn detect() -> Option<Avx512> {
        let present = Avx2::<{ super::avx2::PAIRS }>::detect().is_some()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Avx512 { byte_permutes: false })
    }

    pub fn with_byte_permutes(self) -> Option<Avx512> {
        is_x86_feature_detected!("avx512vbmi").then_some(Avx512 { byte_permutes: true })
    }

    pub fn has_byte_permutes(self) -> bool {
        self.byte_permutes
    }
}

impl Simd for Avx512 {
    type Floats = F32x16;
    type Ints = I32x16;
    type Codes = I32x8<{ super::avx2::AVX512_VNNI }>;

    #[inline(always)]
    fn enter<Result>(self, kernel: impl FnOnce() -> Result) -> Result {
        #[target_feature(enable = "avx2,fma,f16c,bmi1,bmi2,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn with_avx512<Result>(kernel: impl FnOnce() -> Result) -> Result {
            kernel()
        }
        // SAFETY: `detect` found these features.
        unsafe { with_avx512(kernel) }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct F32x16(__m512);

operators!([] F32x16: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

impl F32x16 {
    intrinsics! {
        fn add_halves(self) -> F32x8 {
            F32x8(_mm256_add_ps(_mm512_castps512_ps256(self.0), _mm512_extractf32x8_ps::<1>(self.0)))
        }
    }
}

impl Floats for F32x16 {
    const LANES: usize = 16;

    intrinsics! {
        unsafe fn read(from: *const f32) -> Self { Self(_mm512_loadu_ps(from)) }
        unsafe fn read_f16(from: *const u8) -> Self { Self(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))) }
        unsafe fn read_bf16(from: *const u8) -> Self {
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())))))
        }
        unsafe fn read_i8(from: *const u8) -> Self {
            Self(_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()))))
        }
    }

    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        fn splat_f16(bits: u16) -> Self { Self(_mm512_cvtph_ps(_mm256_set1_epi16(bits as i16))) }
        fn store(self, to: &mut [f32]) { _mm512_storeu_ps(to[..16].as_mut_ptr(), self.0) }
        fn store_f16(self, to: &mut [u8]) {
            _mm256_storeu_si256(to[..32].as_mut_ptr().cast(), _mm512_cvtps_ph::<_MM_FROUND_CUR_DIRECTION>(self.0))
        }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
        fn max(self, other: Self) -> Self { Self(_mm512_max_ps(self.0, other.0)) }
        fn min(self, other: Self) -> Self { Self(_mm512_min_ps(self.0, other.0)) }
        fn low_bits_as_exponent(self) -> Self {
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))))
        }
        fn largest(self) -> f32 {
            F32x8(_mm256_max_ps(_mm512_castps512_ps256(self.0), _mm512_extractf32x8_ps::<1>(self.0))).largest()
        }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        self.add_halves().sum()
    }

    #[inline(always)]
    fn sums([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        F32x8::sums([a.add_halves(), b.add_halves(), c.add_halves(), d.add_halves()])
    }
}

#[derive(Clone, Copy)]
pub(crate) struct I32x16(__m512i);

impl Ints for I32x16 {
    type Floats = F32x16;
    const WIDE_SUMS: bool = true;

    intrinsics! {
        unsafe fn read(from: *const u8) -> Self { Self(_mm512_loadu_si512(from.cast())) }
    }

    intrinsics! {
        fn splat(lane: u32) -> Self { Self(_mm512_set1_epi32(lane as i32)) }
        fn add(self, other: Self) -> Self { Self(_mm512_add_epi32(self.0, other.0)) }
        fn dot_bytes(self, unsigned: Self, signed: Self) -> Self {
            Self(_mm512_dpbusd_epi32(self.0, unsigned.0, signed.0))
        }
        fn dot_words(self, left: Self, right: Self) -> Self { Self(_mm512_dpwssd_epi32(self.0, left.0, right.0)) }
        fn to_floats(self) -> F32x16 { F32x16(_mm512_cvtepi32_ps(self.0)) }
        fn settle(self) -> Self { Self(opaque(self.0)) }
    }

    #[inline(always)]
    fn finish_dot(self) -> Self {
        self
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn opaque(mut vector: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {0} */", inout(zmm_reg) vector, options(nomem, nostack, preserves_flags)) };
    vector
}
