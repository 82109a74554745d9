//! The grids, cut into vectors that permutes can index. A weight is held as the number of its level.

use std::arch::x86_64::__m512i;

use crate::quant::grids::{self, IQ2_LEVELS, IQ3_S_LEVELS, IQ3_XXS_LEVELS};

/// `bytes!(at => value)` is a constant vector of 64 bytes.
macro_rules! bytes {
    ($at:ident => $value:expr) => {{
        let (mut bytes, mut $at) = ([0_u8; 64], 0_usize);
        while $at < 64 {
            bytes[$at] = ($value) as u8;
            $at += 1;
        }
        bytemuck::must_cast::<_, std::arch::x86_64::__m512i>(bytes)
    }};
}
pub(super) use bytes;

pub(super) static IQ2_XXS: [__m512i; 8] = octets(&grids::IQ2_XXS);
pub(super) static IQ2_XS: [__m512i; 16] = octets(&grids::IQ2_XS);
pub(super) static IQ2_S: [__m512i; 32] = octets(&grids::IQ2_S);
pub(super) static IQ3_XXS: [[__m512i; 4]; 2] = quartets(&grids::IQ3_XXS, IQ3_XXS_LEVELS);
pub(super) static IQ3_S: [[__m512i; 8]; 2] = quartets(&grids::IQ3_S, IQ3_S_LEVELS);

/// For each of the fields of `bits` bits in an index of six, 128 plus the level that it names.
pub(super) const fn levels_by_field<const FIELDS: usize>(levels: &[i8]) -> [__m512i; FIELDS] {
    let (mut tables, mut field, bits) = ([bytes!(_at => 0); FIELDS], 0, 6 / FIELDS);
    while field < FIELDS {
        tables[field] = bytes!(at => levels[(at >> (bits * field)) % (1 << bits) % levels.len()] as u8 ^ 128);
        field += 1;
    }
    tables
}

/// The levels' numbers for `count` weights of a point from `first` on, in fields of `bits` bits.
const fn numbers(point: u64, first: usize, count: usize, bits: usize, levels: &[i8]) -> usize {
    let (mut fields, mut weight) = (0, 0);
    while weight < count {
        let mut number = 0;
        while levels[number] != (point >> (8 * (first + weight))) as i8 {
            number += 1;
        }
        fields |= number << (bits * weight);
        weight += 1;
    }
    fields
}

/// A word for each point, with two bits for a weight.
const fn octets<const VECTORS: usize>(grid: &[u64]) -> [__m512i; VECTORS] {
    let (mut table, mut vector) = ([bytes!(_at => 0); VECTORS], 0);
    while vector < VECTORS {
        table[vector] = bytes!(at => numbers(grid[32 * vector + at / 2], at % 2 * 4, 4, 2, IQ2_LEVELS));
        vector += 1;
    }
    table
}

/// A byte for each point's first two weights, and one for its last two, with three bits for a weight.
const fn quartets<const VECTORS: usize>(grid: &[u32], levels: &[i8]) -> [[__m512i; VECTORS]; 2] {
    let (mut tables, mut index) = ([[bytes!(_at => 0); VECTORS]; 2], 0);
    while index < 2 * VECTORS {
        let (part, vector) = (index / VECTORS, index % VECTORS);
        tables[part][vector] = bytes!(at => numbers(grid[64 * vector + at] as u64, 2 * part, 2, 3, levels));
        index += 1;
    }
    tables
}
