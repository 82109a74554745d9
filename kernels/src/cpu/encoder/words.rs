//! Products of 16-bit integers, for all of the encoder's matmuls. They run twice as fast as f32 where the processor has VNNI,
//! and round less than bf16 does. Each user picks its largest codes so that a sum fits 32 bits.

use crate::cpu::matmuls::{TILE_ROWS, TileRow, in_tiles};
use crate::cpu::simd::{Floats, Ints, Simd, prefetch};

/// Adding this to a small float rounds it to a whole number in the lowest bits.
pub(super) const ROUNDER: f32 = 12_582_912.0;

/// Two codes for each of 32 lanes.
pub(super) type Step = [[i16; 2]; TILE_ROWS];

/// Returns the scale. The codes beyond the values become 0.
#[inline(always)]
pub(super) fn quantize(values: &[f32], largest_code: f32, codes: &mut [i16]) -> f32 {
    // By their bits, among which a NaN is the largest. No code can hold it, so the scale must.
    let bits = values.iter().fold(1e-20_f32.to_bits(), |largest, value| largest.max(value.abs().to_bits()));
    let factor = largest_code / f32::from_bits(bits);
    codes.iter_mut().zip(values).for_each(|(code, value)| *code = (value * factor + ROUNDER).to_bits() as i16);
    codes[values.len()..].fill(0);
    factor.recip()
}

/// `lanes[lane] . rows[row]`, for every lane and row.
pub(super) struct Product<'a> {
    pub steps: &'a [Step],
    pub lane_scales: &'a TileRow,
    /// A row starts every `stride` codes.
    pub rows: &'a [i16],
    pub stride: usize,
    pub row_scales: &'a [f32],
    /// What is needed next, to be fetched meanwhile.
    pub next: &'a [u8],
}

/// `results[row][lane] = keep[lane] * results[row][lane] + the product`. Without `keep`, the old results are not read.
#[inline(always)]
pub(super) fn multiply<S: Simd>(_: S, product: &Product, keep: Option<&TileRow>, results: &mut [TileRow]) {
    let share = product.next.len().div_ceil(results.len());
    in_tiles!(results.len(), first, ROWS in [6, 4, 1] {
        prefetch(product.next, first * share, ROWS * share);
        for lane in (0..TILE_ROWS).step_by(2 * S::Floats::LANES) {
            multiply_tile::<S::Ints, ROWS>(product, first, lane, keep, &mut results[first..]);
        }
    });
}

#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn multiply_tile<I: Ints, const ROWS: usize>(
    &Product { steps, lane_scales, rows, stride, row_scales, .. }: &Product,
    first: usize,
    lane: usize,
    keep: Option<&TileRow>,
    results: &mut [TileRow],
) {
    let (lanes, row_scales, results) = (I::Floats::LANES, &row_scales[first..][..ROWS], &mut results[..ROWS]);
    let rows = &rows[first * stride..][..ROWS * stride];
    assert!(2 * steps.len() <= stride && lane <= TILE_ROWS - 2 * lanes);
    let mut sums = [[I::splat(0); 2]; ROWS];
    for (index, step) in steps.iter().enumerate() {
        let from = step.as_ptr().wrapping_add(lane);
        // SAFETY: two vectors fit from `lane` on.
        let pair = unsafe { [I::read(from.cast()), I::read(from.wrapping_add(lanes).cast())] };
        for row in 0..ROWS {
            // SAFETY: a row has two codes for each step.
            let codes = I::splat(unsafe { rows.as_ptr().add(row * stride + 2 * index).cast::<u32>().read_unaligned() });
            for side in 0..2 {
                sums[row][side] = sums[row][side].dot_words(pair[side], codes).settle();
            }
        }
    }
    for side in 0..2 {
        let at = lane + side * lanes;
        let scales = I::Floats::load(&lane_scales[at..]);
        for row in 0..ROWS {
            let (product, result) = (sums[row][side].to_floats() * scales, &mut results[row][at..]);
            let scale = Floats::splat(row_scales[row]);
            match keep {
                Some(keep) => product.mul_add(scale, I::Floats::load(result) * Floats::load(&keep[at..])).store(result),
                None => (product * scale).store(result),
            }
        }
    }
}
