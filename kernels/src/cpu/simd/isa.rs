//! Finds the instruction sets of this processor, and calls a kernel with one of them.

use std::fmt;

use super::portable::Portable;
use super::{Ints, Simd};
#[cfg(target_arch = "x86_64")]
use super::{
    avx2::{AVX_VNNI, Avx2, PAIRS},
    avx512::Avx512,
};

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(pub(crate) Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2<PAIRS>),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(Avx2<AVX_VNNI>),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
}

impl Isa {
    /// The fastest comes first, and the portable code last.
    pub fn available() -> Vec<Isa> {
        let kinds = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().and_then(Avx512::with_byte_permutes).map(Kind::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Kind::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Kind::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Kind::Avx2),
            Some(Kind::Portable(Portable)),
        ];
        kinds.into_iter().flatten().map(Isa).collect()
    }

    /// [`Ints::WIDE_SUMS`].
    pub(crate) fn has_wide_sums(self) -> bool {
        fn kernel<S: Simd>(_: S) -> bool {
            S::Ints::WIDE_SUMS
        }
        dispatch!(self, kernel())
    }

    /// Whether it is AVX-512 with VBMI.
    pub(crate) fn has_byte_permutes(self) -> bool {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(simd) => simd.has_byte_permutes(),
            _ => false,
        }
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            Kind::Portable(_) => "portable",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Kind::AvxVnni(_) => "avx-vnni",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(simd) if simd.has_byte_permutes() => "avx512-vbmi",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(_) => "avx512-vnni",
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// `dispatch!(isa, kernel::<A>(b))` calls `fn kernel<S: Simd, A>(_: S, b)`, compiled for `isa`.
macro_rules! dispatch {
    ($isa:expr, $kernel:ident $(::<$($generic:tt),*>)? ($($argument:expr),* $(,)?)) => {{
        use $crate::cpu::simd::{Kind, Simd};
        match $isa.0 {
            Kind::Portable(simd) => {
                Simd::enter(simd, #[inline(always)] || $kernel::<_, $($($generic),*)?>(simd, $($argument),*))
            }
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(simd) => {
                Simd::enter(simd, #[inline(always)] || $kernel::<_, $($($generic),*)?>(simd, $($argument),*))
            }
            #[cfg(target_arch = "x86_64")]
            Kind::AvxVnni(simd) => {
                Simd::enter(simd, #[inline(always)] || $kernel::<_, $($($generic),*)?>(simd, $($argument),*))
            }
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(simd) => {
                Simd::enter(simd, #[inline(always)] || $kernel::<_, $($($generic),*)?>(simd, $($argument),*))
            }
        }
    }};
}
pub(crate) use dispatch;
