//! The fixed tables of the IQ and MXFP4 formats. They are constants of ggml (MIT licence, copyright the ggml authors).
//!
//! A grid point holds eight or four weights, one in each byte, the first in the lowest. `grids.bin`, which
//! `scripts/ggml_facts.py` writes, stores a point as a u16 of indices into the grid's few levels.

const PACKED: &[u8] = include_bytes!("grids.bin");
pub const IQ1_LEVELS: &[i8] = &[-1, 0, 1];
pub const IQ2_LEVELS: &[i8] = &[8, 25, 43];
pub const IQ3_XXS_LEVELS: &[i8] = &[4, 12, 20, 28, 36, 44, 52, 62];
pub const IQ3_S_LEVELS: &[i8] = &[1, 3, 5, 7, 9, 11, 13, 15];

pub static IQ2_XXS: [u64; 256] = unpack(0, 8, IQ2_LEVELS);
pub static IQ2_XS: [u64; 512] = unpack(256, 8, IQ2_LEVELS);
pub static IQ2_S: [u64; 1024] = unpack(768, 8, IQ2_LEVELS);
/// Signed bytes. IQ1_M uses it too.
pub static IQ1_S: [u64; 2048] = unpack(1792, 8, IQ1_LEVELS);
pub static IQ3_XXS: [u32; 256] = narrow(unpack(3840, 4, IQ3_XXS_LEVELS));
pub static IQ3_S: [u32; 512] = narrow(unpack(4096, 4, IQ3_S_LEVELS));

/// What the codes of IQ4_NL and IQ4_XS stand for.
pub const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// What the codes of MXFP4 stand for, in units of `2^(exponent - 128)`.
pub const MXFP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Eight sign bits from the seven that IQ2_XXS, IQ2_XS and IQ3_XXS store: the last makes the count of set bits even.
pub const fn signs(seven: u8) -> u8 {
    seven | ((seven.count_ones() as u8 & 1) << 7)
}

/// `POINTS` points of `width` weights, from point `first` of the file on.
const fn unpack<const POINTS: usize>(first: usize, width: usize, levels: &[i8]) -> [u64; POINTS] {
    let bits = 16 / width;
    let mut grid = [0; POINTS];
    let mut index = 0;
    while index < POINTS * width {
        let (point, weight) = (index / width, index % width);
        let byte = PACKED[2 * first + index * bits / 8];
        let level = levels[(byte as usize >> (index * bits % 8)) & ((1 << bits) - 1)];
        grid[point] |= (level as u8 as u64) << (8 * weight);
        index += 1;
    }
    grid
}

const fn narrow<const POINTS: usize>(wide: [u64; POINTS]) -> [u32; POINTS] {
    let mut grid = [0; POINTS];
    let mut point = 0;
    while point < POINTS {
        grid[point] = wide[point] as u32;
        point += 1;
    }
    grid
}
