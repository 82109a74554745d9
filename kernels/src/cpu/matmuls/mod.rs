//! Matmuls. Weights are read where the file has them; nothing is repacked at load.
//!
//! Up to [`MAX_DECODE_ROWS`] tokens meet a row of weights at a time ([`dots`]), which is bound by memory. More tokens
//! meet a small transposed [`panel`] of 32 rows, in register [`tiles`]. No sum depends on how work is shared out.
//!
//! [`MAX_DECODE_ROWS`]: crate::backend::MAX_DECODE_ROWS

mod activations;
mod dots;
mod float_dots;
mod forms;
mod panel;
#[cfg(target_arch = "x86_64")]
mod planes;
mod target;
mod tiles;

pub(super) use super::scratch::{TILE_ROWS, TileRow};
pub(super) use activations::{Activations, Writer};
pub(super) use target::Target;
pub(super) use tiles::{FloatRows, in_tiles, multiply_floats};

use super::Isa;
use super::math::round_to_f16;
use super::memory::Aligned;
use super::pool::Pool;
use super::simd::{Simd, dispatch};
use crate::network::{Matrix, Stack};
use crate::quant::Format;
#[cfg(target_arch = "x86_64")]
use forms::Form;

/// The kernels for a few tokens may multiply up to a multiple of this many rows.
pub(super) const BAND_ROWS: usize = 4;

/// The most tokens in one task. Packing a panel costs as much as about five tokens.
const TASK_TOKENS: usize = 512;

/// How many distant runs of weights a thread reads in turn when it has few tokens. The processor fetches each run ahead
/// by itself, and four together get a third more of the memory's bandwidth than one.
const STREAMS: usize = 4;

/// A borrowed `[rows, columns]` matrix.
#[derive(Clone, Copy)]
pub(super) struct Weights<'a> {
    /// Up to the end of the whole matrix.
    bytes: &'a [u8],
    pub format: Format,
    pub rows: usize,
    row_bytes: usize,
}

impl<'a> Weights<'a> {
    pub fn columns(&self) -> usize {
        let block_values = self.format.block_values();
        self.row_bytes / self.format.row_bytes(block_values) * block_values
    }

    pub fn of(matrix: &'a Matrix) -> Self {
        Weights { bytes: &matrix.bytes, format: matrix.format, rows: matrix.rows, row_bytes: matrix.row_bytes() }
    }

    pub fn of_expert(stack: &'a Stack, expert: usize) -> Self {
        let bytes = &stack.bytes[expert * stack.stride..][..stack.expert_bytes()];
        Weights { bytes, format: stack.format, rows: stack.rows, row_bytes: stack.format.row_bytes(stack.columns) }
    }

    pub fn bytes(self) -> &'a [u8] {
        &self.bytes[..self.rows * self.row_bytes]
    }

    /// `count` rows from `first` on, or as many as there are.
    pub fn slice(self, first: usize, count: usize) -> Self {
        Weights { bytes: &self.bytes[first * self.row_bytes..], rows: count.min(self.rows - first), ..self }
    }

    /// `length` bytes from `start` of a row on. Kernels take whole spans, even where a row ends sooner: the rest, which
    /// meets inputs of zero, is the start of the next row, or zeros in `spare` after the last.
    #[inline(always)]
    fn padded<'b>(&self, row: usize, start: usize, length: usize, spare: &'b mut Vec<u8>) -> &'b [u8]
    where
        'a: 'b,
    {
        #[cold]
        fn pad<'b>(rest: &[u8], length: usize, spare: &'b mut Vec<u8>) -> &'b [u8] {
            rest.clone_into(spare);
            spare.resize(length, 0);
            spare
        }
        let rest = &self.bytes[row * self.row_bytes + start..];
        &(if length <= rest.len() { rest } else { pad(rest, length, spare) })[..length]
    }
}

/// At most [`TILE_ROWS`] rows of weights, and the rows of an input that they multiply.
#[derive(Clone, Copy)]
pub(super) struct Tile<'a> {
    pub weights: Weights<'a>,
    pub input: &'a Activations,
    pub tokens: &'a [u32],
}

/// How many tiles, far apart in memory, a task should multiply together.
pub(super) fn tiles_together(input: &Activations) -> usize {
    if input.is_tiled() { 1 } else { STREAMS }
}

/// `results[t][r] = weights[r] . input[tokens[t]]`, tile after tile, on this thread alone.
pub(super) fn multiply_tiles<'a>(
    isa: Isa,
    tiles: impl IntoIterator<Item = Tile<'a>>,
    mut results: &mut [TileRow],
    panel: &mut Aligned<TileRow>,
) {
    let mut tiles = tiles.into_iter().peekable();
    while let Some(first) = tiles.next() {
        let shape = |tile: &Tile| (tile.weights.format, tile.weights.rows, tile.input.columns());
        let (mut alike, mut count) = ([first; STREAMS], 1);
        while count < tiles_together(first.input)
            && let Some(next) = tiles.next_if(|next| shape(next) == shape(&first))
        {
            (alike[count], count) = (next, count + 1);
        }
        let tokens = alike[..count].iter().map(|tile| tile.tokens.len()).sum();
        let results = results.split_off_mut(..tokens).expect("every token has a result");
        if count < STREAMS {
            multiply_alike(isa, &alike[..count], results, panel);
            continue;
        }
        // Tiles are often equally far apart. Read in order, they get a third less bandwidth on a Zen 5, probably
        // because it prefetches where a fifth would be. So the last two change places.
        let [.., third, fourth] = alike.map(|tile| tile.tokens.len());
        alike.swap(2, 3);
        multiply_alike(isa, &alike, results, panel);
        results[tokens - third - fourth..].rotate_left(fourth);
    }
}

fn multiply_alike(isa: Isa, tiles: &[Tile], results: &mut [TileRow], panel: &mut Aligned<TileRow>) {
    for Tile { weights, input, .. } in tiles {
        assert!(weights.rows <= TILE_ROWS && weights.row_bytes == weights.format.row_bytes(input.columns()));
    }
    #[cfg(target_arch = "x86_64")]
    if Form::of(isa, tiles[0].weights.format, tiles[0].input.is_tiled()) == Form::Planes {
        return planes::multiply(isa, tiles, results);
    }
    if tiles[0].input.is_tiled() {
        let rows = panel.reuse(size_of::<tiles::Panel>() / size_of::<TileRow>());
        panel::multiply(isa, &tiles[0], results, &mut bytemuck::cast_slice_mut(rows)[0]);
    } else if tiles[0].weights.format.is_quantized() {
        dots::multiply(isa, tiles, results);
    } else {
        float_dots::multiply(isa, tiles, results);
    }
}

/// Sends each matrix's matmul with all of `input` to its target, as one job.
pub(super) fn multiply(pool: &mut Pool, input: &Activations, matmuls: &[(Weights, Target)], f16_products: bool) {
    let (isa, tokens, together) = (pool.isa, input.every_row(), tiles_together(input));
    let count_tasks = |rows: usize| matmuls.iter().map(|(weights, _)| weights.rows.div_ceil(rows)).sum::<usize>();
    // A small matrix, such as a router, is cut finer, by tokens or by rows, until every thread has a few tasks.
    let cuts = (2 * pool.threads()).div_ceil(count_tasks(TILE_ROWS));
    let band_rows = if matmuls.iter().any(|(weights, _)| weights.format.is_quantized()) { BAND_ROWS } else { 1 };
    let (tile_rows, task_tokens) = match input.is_tiled() {
        true => (TILE_ROWS, tokens.len().div_ceil(cuts.max(tokens.len().div_ceil(TASK_TOKENS))).max(24)),
        false => (TILE_ROWS.div_ceil(cuts * together).next_multiple_of(band_rows), tokens.len()),
    };
    let row_tasks = count_tasks(tile_rows * together);
    pool.run(row_tasks * tokens.len().div_ceil(task_tokens), |task, scratch| {
        let (first_token, mut index) = (task / row_tasks * task_tokens, task % row_tasks);
        let tokens = &tokens[first_token..tokens.len().min(first_token + task_tokens)];
        for (weights, target) in matmuls {
            let tasks = weights.rows.div_ceil(tile_rows * together);
            if index >= tasks {
                index -= tasks;
                continue;
            }
            // Each tile of a task goes on where one of the task before it ended.
            let firsts = (index * tile_rows..weights.rows).step_by(tasks * tile_rows);
            let tiles = firsts.clone().map(|first| Tile { weights: weights.slice(first, tile_rows), input, tokens });
            let results = scratch.tiles[0].reuse(firsts.len() * tokens.len());
            multiply_tiles(isa, tiles, results, &mut scratch.panel);
            if f16_products {
                round_results(isa, results);
            }
            for (first, results) in firsts.zip(results.chunks_exact(tokens.len())) {
                // SAFETY: no other task has these tokens and rows of this target.
                unsafe { target.put(isa, first_token, first, tile_rows.min(weights.rows - first), results) };
            }
            break;
        }
    });
}

/// What the f16 prefill path does to a matmul's results.
pub(super) fn round_results(isa: Isa, results: &mut [TileRow]) {
    #[inline(always)]
    fn kernel<S: Simd>(_: S, values: &mut [f32]) {
        round_to_f16::<S::Floats>(values);
    }
    dispatch!(isa, kernel(results.as_flattened_mut()));
}
