//! The grids of the IQ formats, as kernels keep them in shared memory.

use std::sync::LazyLock;

use crate::quant::Format;
use crate::quant::grids::{self, IQ1_LEVELS, IQ2_LEVELS};

/// A point of four values is a word of their bytes. One of eight is half a word, whose nibble `i` holds the numbers of
/// the levels of values `i` and `i + 4`.
pub fn words(format: Format) -> Vec<u32> {
    let (points, levels): (&[u64], _) = match format {
        Format::IQ3_XXS => return grids::IQ3_XXS.into(),
        Format::IQ3_S => return grids::IQ3_S.into(),
        Format::IQ1_S | Format::IQ1_M => (&grids::IQ1_S, IQ1_LEVELS),
        Format::IQ2_XXS => (&grids::IQ2_XXS, IQ2_LEVELS),
        Format::IQ2_XS => (&grids::IQ2_XS, IQ2_LEVELS),
        Format::IQ2_S => (&grids::IQ2_S, IQ2_LEVELS),
        _ => return Vec::new(),
    };
    let number = |byte: u8| levels.iter().position(|&level| level as u8 == byte).expect("a value is a level") as u32;
    let pack = |point: u64| {
        (0..).zip(point.to_le_bytes()).map(|(i, byte)| number(byte) << (i % 4 * 4 + i / 4 * 2)).sum::<u32>()
    };
    points.chunks(2).map(|pair| pack(pair[0]) | pack(pair[1]) << 16).collect()
}

/// The shared memory that a kernel takes for the grids of these formats, given as a bit each.
pub fn bytes(formats: usize) -> usize {
    static BYTES: LazyLock<Vec<usize>> =
        LazyLock::new(|| Format::ALL.iter().map(|&format| size_of_val(&words(format)[..])).collect());
    BYTES.iter().enumerate().map(|(bit, bytes)| bytes * (formats >> bit & 1)).sum()
}
