//! Vectors as arrays, which the compiler maps to whatever the target has.

use std::array::from_fn;
use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Sub};

use bytemuck::{bytes_of, cast};
use half::{bf16, f16};

use super::{Codes, Floats, Ints, Simd};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Portable;

impl Simd for Portable {
    type Floats = Lanes<f32>;
    type Ints = Lanes<u32>;
    type Codes = Lanes<u32>;

    #[inline(never)]
    fn enter<Result>(self, kernel: impl FnOnce() -> Result) -> Result {
        kernel()
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Lanes<Lane>([Lane; 8]);

impl<Lane: Copy> Lanes<Lane> {
    #[inline]
    fn zip(self, other: Self, combine: impl Fn(Lane, Lane) -> Lane) -> Self {
        Lanes(from_fn(|lane| combine(self.0[lane], other.0[lane])))
    }
}

impl Lanes<u32> {
    #[inline]
    fn zip_bytes(self, other: Self, combine: impl Fn(i8, i8) -> i8) -> Self {
        let (left, right): ([i8; 32], [i8; 32]) = (cast(self.0), cast(other.0));
        Lanes(cast::<[i8; 32], _>(from_fn(|byte| combine(left[byte], right[byte]))))
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl<Lane: Copy + $operator<Output = Lane>> $operator for Lanes<Lane> {
            type Output = Self;

            #[inline]
            fn $method(self, other: Self) -> Self {
                self.zip(other, Lane::$method)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div, BitAnd bitand, BitOr bitor, BitXor bitxor);

macro_rules! inline {
    ($($method:item)*) => { $(#[inline] $method)* };
}

impl Floats for Lanes<f32> {
    const LANES: usize = 8;

    inline! {
        unsafe fn read(from: *const f32) -> Self {
            // SAFETY: the caller vouches for the memory.
            Lanes(unsafe { from.cast::<[f32; 8]>().read_unaligned() })
        }
        unsafe fn read_f16(from: *const u8) -> Self {
            // SAFETY: the caller vouches for the memory.
            Lanes::<u32>::floats_from_f16(unsafe { from.cast::<[u16; 8]>().read_unaligned() })
        }
        unsafe fn read_bf16(from: *const u8) -> Self {
            // SAFETY: the caller vouches for the memory.
            Lanes(unsafe { from.cast::<[bf16; 8]>().read_unaligned() }.map(bf16::to_f32))
        }
        unsafe fn read_i8(from: *const u8) -> Self {
            // SAFETY: the caller vouches for the memory.
            Lanes(unsafe { from.cast::<[i8; 8]>().read() }.map(f32::from))
        }

        fn splat(value: f32) -> Self { Lanes([value; 8]) }
        fn splat_f16(bits: u16) -> Self { Lanes([f16::from_bits(bits).to_f32(); 8]) }
        fn store(self, to: &mut [f32]) { to[..8].copy_from_slice(&self.0) }
        fn store_f16(self, to: &mut [u8]) { to[..16].copy_from_slice(bytes_of(&self.0.map(f16::from_f32))) }
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            // Where the processor cannot fuse, `f32::mul_add` is a slow library call.
            if cfg!(target_arch = "aarch64") {
                Lanes(from_fn(|lane| self.0[lane].mul_add(factor.0[lane], addend.0[lane])))
            } else {
                self * factor + addend
            }
        }
        fn max(self, other: Self) -> Self { self.zip(other, |a, b| if a > b { a } else { b }) }
        fn min(self, other: Self) -> Self { self.zip(other, |a, b| if a < b { a } else { b }) }
        fn low_bits_as_exponent(self) -> Self { Lanes(self.0.map(|value| f32::from_bits(value.to_bits() << 23))) }
        fn sum(self) -> f32 {
            let four: [f32; 4] = from_fn(|lane| self.0[lane] + self.0[lane + 4]);
            (four[0] + four[2]) + (four[1] + four[3])
        }
        fn largest(self) -> f32 { self.0.into_iter().fold(f32::NEG_INFINITY, f32::max) }
        fn sums(vectors: [Self; 4]) -> [f32; 4] { vectors.map(Self::sum) }
    }
}

impl Ints for Lanes<u32> {
    type Floats = Lanes<f32>;
    const WIDE_SUMS: bool = true;
    const UNROLL: bool = false;

    inline! {
        unsafe fn read(from: *const u8) -> Self {
            // SAFETY: the caller vouches for the memory.
            Lanes(unsafe { from.cast::<[u32; 8]>().read_unaligned() })
        }

        fn splat(lane: u32) -> Self { Lanes([lane; 8]) }
        fn add(self, other: Self) -> Self { self.zip(other, u32::wrapping_add) }
        fn dot_bytes(self, unsigned: Self, signed: Self) -> Self {
            let words: [u16; 16] = cast(unsigned.0);
            let (even, odd) = (Lanes(cast(words.map(|word| word & 255))), Lanes(cast(words.map(|word| word >> 8))));
            let [signed_even, signed_odd] = signed.split_signed_bytes();
            self.dot_words(even, signed_even).dot_words(odd, signed_odd)
        }
        fn finish_dot(self) -> Self { self }
        fn dot_words(self, left: Self, right: Self) -> Self {
            let (left, right): ([i16; 16], [i16; 16]) = (cast(left.0), cast(right.0));
            let matmuls: [u32; 16] = from_fn(|at| i32::from(left[at]).wrapping_mul(right[at].into()) as u32);
            Ints::add(self, Lanes(from_fn(|lane| matmuls[2 * lane].wrapping_add(matmuls[2 * lane + 1]))))
        }
        fn to_floats(self) -> Lanes<f32> { Lanes(self.0.map(|lane| lane as i32 as f32)) }
    }
}

impl Codes for Lanes<u32> {
    inline! {
        fn from_lanes(lanes: [u32; 8]) -> Self { Lanes(lanes) }
        fn from_quarters(quarters: [u64; 4]) -> Self { Lanes(cast(quarters)) }
        fn from_sides(low: [u8; 16], high: [u8; 16]) -> Self { Lanes(cast([low, high])) }
        fn widen_bytes(bytes: [u8; 8]) -> Self { Lanes(bytes.map(u32::from)) }
        fn widen_words(bytes: [u8; 16]) -> Self { Lanes(cast::<_, [u16; 8]>(bytes).map(u32::from)) }
        fn floats_from_f16(bits: [u16; 8]) -> Lanes<f32> {
            use half::slice::HalfFloatSliceExt;
            let mut floats = [0.0; 8];
            bits.map(f16::from_bits).convert_to_f32_slice(&mut floats);
            Lanes(floats)
        }
        fn floats_from_diagonal(bytes: &[u8; 128]) -> Lanes<f32> {
            Self::floats_from_f16(from_fn(|word| u16::from_le_bytes([bytes[18 * word], bytes[18 * word + 1]])))
        }
        fn floats_from_bits(self) -> Lanes<f32> { Lanes(cast(self.0)) }
        fn bits_of(floats: Lanes<f32>) -> Self { Lanes(cast(floats.0)) }
        fn store(self, to: &mut [u8]) { to[..32].copy_from_slice(bytes_of(&self.0)) }
        fn narrow_to_bytes(vectors: [Self; 4]) -> Self {
            Lanes(cast(vectors.map(|vector| vector.0.map(|lane| lane as u8))))
        }
        fn round(floats: Lanes<f32>) -> Self {
            // Adding 1.5 * 2^23 leaves the nearest whole number in the lowest bits.
            const ROUNDER: f32 = 12_582_912.0;
            Lanes(floats.0.map(|value| (value + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits())))
        }

        fn shift_left(self, bits: usize) -> Self { Lanes(self.0.map(|lane| lane << bits)) }
        fn shift_right(self, bits: usize) -> Self { Lanes(self.0.map(|lane| lane >> bits)) }
        fn shift_right_signed(self, bits: usize) -> Self { Lanes(self.0.map(|lane| (lane as i32 >> bits) as u32)) }
        fn shift_lanes_right(self, bits: [u32; 8]) -> Self { self.zip(Lanes(bits), |lane, bits| lane >> bits) }
        fn split_signed_bytes(self) -> [Self; 2] {
            let words: [i16; 16] = cast(self.0);
            [Lanes(cast(words.map(|word| (word << 8) >> 8))), Lanes(cast(words.map(|word| word >> 8)))]
        }

        fn add_bytes(self, other: Self) -> Self { self.zip_bytes(other, i8::wrapping_add) }
        fn subtract_bytes(self, other: Self) -> Self { self.zip_bytes(other, i8::wrapping_sub) }
        fn equal_bytes(self, other: Self) -> Self { self.zip_bytes(other, |a, b| -i8::from(a == b)) }
        fn times_sign(self, other: Self) -> Self { self.zip_bytes(other, |a, b| a.wrapping_mul(b.signum())) }
        fn lookup(self, indices: Self) -> Self {
            let (table, indices): ([u8; 32], [u8; 32]) = (cast(self.0), cast(indices.0));
            Lanes(cast::<[u8; 32], _>(from_fn(|byte| table[(byte & 16) | usize::from(indices[byte] & 15)])))
        }

        fn add_neighbours(self, other: Self, _: bool) -> Self {
            let pick = |first: usize| Lanes(from_fn(|lane| [self, other][lane / 2 % 2].0[(lane & 4) + lane % 2 * 2 + first]));
            Ints::add(pick(0), pick(1))
        }
        fn transpose(rows: [Self; 8]) -> [Self; 8] { from_fn(|column| Lanes(from_fn(|row| rows[row].0[column]))) }
    }
}
