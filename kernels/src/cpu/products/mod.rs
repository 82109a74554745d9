//! Matrix products. Weights are read where the file has them; nothing is repacked at load.
//!
//! Up to [`MAX_DECODE_ROWS`] tokens meet a row of weights at a time ([`dots`]), which is bound by memory. More tokens
//! meet a small transposed [`panel`] of 32 rows, in register [`tiles`]. No sum depends on how work is shared out.
//!
//! [`MAX_DECODE_ROWS`]: crate::backend::MAX_DECODE_ROWS

mod activations;
mod dots;
mod panel;
mod target;
mod tiles;

use std::ops::Range;

pub(super) use activations::{Activations, Writer};
pub(super) use target::Target;
pub(super) use tiles::{FloatRows, multiply_floats};

use super::Isa;
use super::math::round_to_f16;
use super::memory::Aligned;
use super::pool::Pool;
use super::simd::{Simd, dispatch};
use crate::network::{Matrix, Stack};
use crate::quant::Format;

/// The rows of weights in one task. It is a group of the next product's input.
pub(super) const TILE_ROWS: usize = 32;

/// One token's results for a tile's rows.
pub(super) type TileRow = [f32; TILE_ROWS];

/// The most tokens in one task. Packing a panel costs as much as about five tokens.
const TASK_TOKENS: usize = 512;

/// A borrowed `[rows, columns]` matrix.
#[derive(Clone, Copy)]
pub(super) struct Weights<'a> {
    bytes: &'a [u8],
    pub format: Format,
    pub rows: usize,
    row_bytes: usize,
}

impl<'a> Weights<'a> {
    pub fn of(matrix: &'a Matrix) -> Self {
        Weights { bytes: &matrix.bytes, format: matrix.format, rows: matrix.rows, row_bytes: matrix.row_bytes() }
    }

    pub fn of_expert(stack: &'a Stack, expert: usize) -> Self {
        let bytes = &stack.bytes[expert * stack.stride..][..stack.expert_bytes()];
        Weights { bytes, format: stack.format, rows: stack.rows, row_bytes: stack.format.row_bytes(stack.columns) }
    }

    /// `count` rows from `first` on, or as many as there are.
    pub fn slice(self, first: usize, count: usize) -> Self {
        let rows = count.min(self.rows - first);
        Weights { bytes: &self.bytes[first * self.row_bytes..][..rows * self.row_bytes], rows, ..self }
    }

    fn each_row(self) -> impl Iterator<Item = &'a [u8]> {
        self.bytes.chunks_exact(self.row_bytes)
    }
}

/// One thread's memory for products.
#[derive(Default)]
pub(super) struct Multiplier {
    panel: Aligned<panel::Panel>,
    unpacked: Aligned<dots::Unpacked>,
}

impl Multiplier {
    /// `results[t][r] = weights[r] . input[tokens[t]]`, for at most [`TILE_ROWS`] rows, on this thread alone.
    pub fn tile(&mut self, isa: Isa, weights: Weights, input: &Activations, tokens: &[u32], results: &mut [TileRow]) {
        assert!(weights.rows <= TILE_ROWS && tokens.len() == results.len());
        assert_eq!(weights.row_bytes, weights.format.row_bytes(input.columns()));
        if input.is_tiled() {
            results.fill([0.0; TILE_ROWS]);
            panel::multiply(isa, weights, input, tokens, results, self);
        } else {
            dots::multiply(isa, weights, input, tokens, results, &mut self.unpacked);
        }
    }
}

/// Sends each matrix's product with all of `input` to its target, as one job.
pub(super) fn multiply(pool: &mut Pool, input: &Activations, products: &[(Weights, Target)], f16_products: bool) {
    let (isa, tokens) = (pool.isa, input.every_row());
    let count_tiles = |rows: usize| products.iter().map(|(weights, _)| weights.rows.div_ceil(rows)).sum::<usize>();
    // A small matrix, such as a router, is cut finer, by tokens or by rows, until every thread has a few tasks.
    let cuts = (4 * pool.threads()).div_ceil(count_tiles(TILE_ROWS));
    let (task_rows, task_tokens) = match input.is_tiled() {
        true => (TILE_ROWS, tokens.len().div_ceil(cuts.max(tokens.len().div_ceil(TASK_TOKENS))).max(24)),
        false => (TILE_ROWS.div_ceil(cuts), tokens.len()),
    };
    let tiles = count_tiles(task_rows);
    pool.run(tiles * tokens.len().div_ceil(task_tokens), |task, scratch| {
        let first_token = task / tiles * task_tokens;
        let part: Range<usize> = first_token..tokens.len().min(first_token + task_tokens);
        let mut tile = task % tiles;
        for (weights, target) in products {
            if let Some(later) = tile.checked_sub(weights.rows.div_ceil(task_rows)) {
                tile = later;
                continue;
            }
            let (weights, results) = (weights.slice(tile * task_rows, task_rows), scratch.tiles[0].reuse(part.len()));
            scratch.multiplier.tile(isa, weights, input, &tokens[part], results);
            if f16_products {
                round_results(isa, results);
            }
            // SAFETY: no other task has these tokens and rows of this target.
            return unsafe { target.put(isa, first_token, tile * task_rows, weights.rows, results) };
        }
    });
}

/// What the f16 route does to a product's results.
pub(super) fn round_results(isa: Isa, results: &mut [TileRow]) {
    #[inline(always)]
    fn kernel<S: Simd>(_: S, values: &mut [f32]) {
        round_to_f16::<S::Floats>(values);
    }
    dispatch!(isa, kernel(results.as_flattened_mut()));
}
