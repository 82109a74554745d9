//! Vectors as traits, so that each kernel is written once for every instruction set.
//!
//! A kernel is an `#[inline(always)]` function whose first type parameter is a [`Simd`], and [`dispatch`] compiles and
//! calls it for the instruction set in use. All that it calls with vectors must be `#[inline(always)]` too, and no
//! closure should hold vector code: either would be compiled without the instructions.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod isa;
mod portable;

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Sub};

pub use isa::Isa;
pub(crate) use isa::{Kind, dispatch};

/// The vector types of one instruction set. A value of it proves that the processor has the instructions, and the
/// types can be named only through one.
pub(crate) trait Simd: Copy {
    type Floats: Floats;
    type Ints: Ints<Floats = Self::Floats>;
    /// 32 bytes in every instruction set, since that is a group of weights.
    type Codes: Codes;

    /// Runs `kernel` in a function that is compiled with these instructions.
    fn enter<Result>(self, kernel: impl FnOnce() -> Result) -> Result;
}

/// 8 or 16 lanes of f32.
pub(crate) trait Floats:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const LANES: usize;

    fn splat(value: f32) -> Self;
    fn splat_f16(bits: u16) -> Self;
    /// # Safety
    /// `LANES` values must be readable at `from`, in any alignment. So for the other `read`s.
    unsafe fn read(from: *const f32) -> Self;
    unsafe fn read_f16(from: *const u8) -> Self;
    unsafe fn read_bf16(from: *const u8) -> Self;
    unsafe fn read_i8(from: *const u8) -> Self;
    /// Fills the first `LANES` values.
    fn store(self, to: &mut [f32]);
    /// Fills the first `2 * LANES` bytes.
    fn store_f16(self, to: &mut [u8]);
    /// `self * factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// `other` if either is NaN, as for `min`.
    fn max(self, other: Self) -> Self;
    fn min(self, other: Self) -> Self;
    /// Moves the lowest bits of each lane into its exponent.
    fn low_bits_as_exponent(self) -> Self;
    fn sum(self) -> f32;
    fn largest(self) -> f32;
    fn sums(vectors: [Self; 4]) -> [f32; 4];

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    /// The first `LANES` values.
    #[inline(always)]
    fn load(from: &[f32]) -> Self {
        // SAFETY: the slice has just been checked to be long enough.
        unsafe { Self::read(from[..Self::LANES].as_ptr()) }
    }

    #[inline(always)]
    fn clamp(self, least: f32, most: f32) -> Self {
        Self::splat(most).min(Self::splat(least).max(self))
    }

    /// Within 3e-7 of the true value. It is exactly 0 below -87.7, and infinite above 88.4.
    #[inline(always)]
    fn exp(self) -> Self {
        // Adding 1.5 * 2^23 rounds to a whole number in the lowest bits; 127 is the exponent's bias.
        const ROUNDER: f32 = 12_582_912.0 + 127.0;
        // ln 2 in two parts, the first so short that its multiples are exact.
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

        let x = self.clamp(-88.0, 89.0);
        let rounded = x.mul_add(Self::splat(std::f32::consts::LOG2_E), Self::splat(ROUNDER));
        let power = rounded - Self::splat(ROUNDER);
        let rest = power.mul_add(Self::splat(-LN_2_LOW), power.mul_add(Self::splat(-LN_2_HIGH), x));
        let mut series = Self::splat(1.0 / 720.0);
        for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = series.mul_add(rest, Self::splat(coefficient));
        }
        series * rounded.low_bits_as_exponent()
    }

    #[inline(always)]
    fn sigmoid(self) -> Self {
        Self::splat(1.0) / (Self::splat(1.0) + (Self::zero() - self).exp())
    }

    #[inline(always)]
    fn silu(self) -> Self {
        self / (Self::splat(1.0) + (Self::zero() - self).exp())
    }
}

/// Lanes of 32 bits, as many as its floats have.
pub(crate) trait Ints: Copy {
    type Floats: Floats;
    /// Whether [`Ints::dot_bytes`] sums in 32 bits. If not, each half of a lane sums two products a call in 16 bits,
    /// which the caller must keep from overflowing.
    const WIDE_SUMS: bool;
    /// Whether code for special cases is worth its time to compile.
    const UNROLL: bool = true;

    fn splat(lane: u32) -> Self;
    /// # Safety
    /// A whole vector must be readable at `from`, in any alignment.
    unsafe fn read(from: *const u8) -> Self;
    fn add(self, other: Self) -> Self;
    /// Adds to each lane the four products of its unsigned and its signed bytes.
    fn dot_bytes(self, unsigned: Self, signed: Self) -> Self;
    /// Makes what [`Ints::dot_bytes`] has summed an i32.
    fn finish_dot(self) -> Self;
    /// Adds to each i32 the two products of its lanes' i16s.
    fn dot_words(self, left: Self, right: Self) -> Self;
    fn to_floats(self) -> Self::Floats;

    /// The same value, in a register now. Otherwise the compiler reorders long integer sums and runs out of registers.
    #[inline(always)]
    fn settle(self) -> Self {
        self
    }
}

/// 32 bytes, or eight lanes of 32 bits, or two sides of 16 bytes.
pub(crate) trait Codes: Ints + BitAnd<Output = Self> + BitOr<Output = Self> + BitXor<Output = Self> {
    fn from_lanes(lanes: [u32; 8]) -> Self;
    fn from_quarters(quarters: [u64; 4]) -> Self;
    fn from_sides(low: [u8; 16], high: [u8; 16]) -> Self;
    /// A lane from each u8.
    fn widen_bytes(bytes: [u8; 8]) -> Self;
    /// A lane from each u16.
    fn widen_words(bytes: [u8; 16]) -> Self;
    fn floats_from_f16(bits: [u16; 8]) -> Self::Floats;
    /// The f16s that begin eight blocks of 18 bytes: word `i` of the `i`th 16 bytes.
    fn floats_from_diagonal(bytes: &[u8; 128]) -> Self::Floats;
    fn floats_from_bits(self) -> Self::Floats;
    fn bits_of(floats: Self::Floats) -> Self;
    /// Fills the first 32 bytes.
    fn store(self, to: &mut [u8]);
    /// The lanes of four vectors as signed bytes, which they must fit.
    fn narrow_to_bytes(vectors: [Self; 4]) -> Self;
    fn round(floats: Self::Floats) -> Self;

    fn shift_left(self, bits: usize) -> Self;
    fn shift_right(self, bits: usize) -> Self;
    fn shift_right_signed(self, bits: usize) -> Self;
    fn shift_lanes_right(self, bits: [u32; 8]) -> Self;
    /// Bytes 0 and 2 of each lane as two i16s, then bytes 1 and 3.
    fn split_signed_bytes(self) -> [Self; 2];

    fn add_bytes(self, other: Self) -> Self;
    fn subtract_bytes(self, other: Self) -> Self;
    /// 255 where bytes are equal, and 0 elsewhere.
    fn equal_bytes(self, other: Self) -> Self;
    /// Each byte times -1, 0 or 1, by the sign of the other's.
    fn times_sign(self, other: Self) -> Self;
    /// Each index, below 16, picks a byte from its own side.
    fn lookup(self, indices: Self) -> Self;

    /// On each side, the sums of neighbouring lanes: two of `self`, then two of `other`. It is quicker if all lanes are
    /// `narrow`, and so fit an i16.
    fn add_neighbours(self, other: Self, narrow: bool) -> Self;
    fn transpose(rows: [Self; 8]) -> [Self; 8];

    /// The first 32 bytes.
    #[inline(always)]
    fn load(from: &[u8]) -> Self {
        // SAFETY: the slice has just been checked to be long enough.
        unsafe { Self::read(from[..32].as_ptr()) }
    }

    #[inline(always)]
    fn splat_byte(byte: u8) -> Self {
        Self::splat(u32::from_ne_bytes([byte; 4]))
    }
}

/// `for name in 0..8`, written out if `unroll` is true. The compiler does not unroll long bodies by itself.
macro_rules! unrolled {
    ($unroll:expr, $name:ident $body:block) => {
        if const { $unroll } {
            unrolled!(@each $name $body 0 1 2 3 4 5 6 7);
        } else {
            #[allow(clippy::needless_range_loop)]
            for $name in 0..8_usize $body
        }
    };
    (@each $name:ident $body:block $($value:literal)*) => {
        $({
            let $name: usize = $value;
            $body
        })*
    };
}
pub(crate) use unrolled;

/// Asks for the cache lines of `length` bytes, `ahead` bytes after the start of `bytes`. They need not exist.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub fn prefetch(bytes: &[u8], ahead: usize, length: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in 0..length.div_ceil(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 has the instruction, and it never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(bytes.as_ptr().wrapping_add(ahead).wrapping_add(64 * line).cast()) };
    }
}

/// Asks for a line in the second-level cache. It need not exist.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub fn prefetch_far(address: usize) {
    // SAFETY: as above.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(std::ptr::without_provenance(address));
    }
}

/// Methods whose bodies are intrinsics of the instruction set that their type stands for.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($(fn $name:ident($($parameters:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name($($parameters)*) $(-> $result)? {
            // SAFETY: the type can be named only where the processor has its instructions, and memory is reached only
            // through slices of a checked length.
            unsafe { $body }
        }
    )*};
    ($(unsafe fn $name:ident($($parameters:tt)*) -> Self $body:block)*) => {$(
        #[inline(always)]
        unsafe fn $name($($parameters)*) -> Self {
            // SAFETY: the processor has the instructions, and the caller vouches for the memory.
            unsafe { $body }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
use intrinsics;

#[cfg(target_arch = "x86_64")]
macro_rules! operators {
    (@one [$($generics:tt)*] $vector:ty, $operator:ident $method:ident $intrinsic:ident) => {
        impl<$($generics)*> std::ops::$operator for $vector {
            type Output = Self;
            super::intrinsics! {
                fn $method(self, other: Self) -> Self { Self($intrinsic(self.0, other.0)) }
            }
        }
    };
    ($generics:tt $vector:ty: $($operator:ident $method:ident $intrinsic:ident),*) => {
        $(super::operators!(@one $generics $vector, $operator $method $intrinsic);)*
    };
}
#[cfg(target_arch = "x86_64")]
use operators;
