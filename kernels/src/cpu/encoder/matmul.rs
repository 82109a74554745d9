//! The encoder's linear layers.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use super::words::{Product, Step, multiply, quantize};
use crate::cpu::matmuls::{TILE_ROWS, TileRow};
use crate::cpu::memory::{Aligned, Disjoint};
use crate::cpu::pool::Pool;
use crate::cpu::simd::{Floats, Simd, dispatch, prefetch_far};
use crate::network::{Gelu, Linear, Matrix, Vector};
use crate::{Result, reference};

/// Values that share a scale, and their largest codes.
const SPAN: usize = 256;
const LARGEST_WEIGHT: f32 = 2047.0;
const LARGEST_INPUT: f32 = 4095.0;

/// Rows of the input in a task. They stay in the second cache while the weights pass.
const TASK_ROWS: usize = 120;

/// A span of [`TILE_ROWS`] rows of weights, each in a lane.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Panel {
    steps: [Step; SPAN / 2],
    scales: TileRow,
}

/// A [`Linear`] as the kernel reads it.
pub(super) struct Packed {
    /// `[tiles, spans]`.
    panels: Aligned<Panel>,
    columns: usize,
    bias: Vector,
}

/// Its memory is kept from one use to the next.
#[derive(Default)]
pub(super) struct Input {
    /// `[spans, rows, SPAN]`.
    codes: Aligned<i16>,
    /// `[spans, rows]`.
    scales: Aligned<f32>,
    rows: usize,
}

/// What becomes of a result.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    Store,
    Add,
    Activate(Gelu),
}

impl Packed {
    pub fn bytes(Linear { matrix, .. }: &Linear) -> usize {
        matrix.rows.div_ceil(TILE_ROWS) * matrix.columns.div_ceil(SPAN) * size_of::<Panel>()
    }

    pub fn new(pool: &mut Pool, linear: &Linear) -> Result<Packed> {
        let (isa, Linear { matrix, bias }) = (pool.isa, linear);
        let mut panels =
            Aligned::<Panel>::try_zeroed(Packed::bytes(linear) / size_of::<Panel>(), "the vision encoder")?;
        pool.for_chunks(&mut panels, matrix.columns.div_ceil(SPAN), |tile, panels, scratch| {
            dispatch!(isa, pack_tile(matrix, tile, panels, scratch.floats.reuse(matrix.columns)));
        });
        matrix.bytes.release();
        Ok(Packed { panels, columns: matrix.columns, bias: bias.clone() })
    }

    pub fn rows(&self) -> usize {
        self.bias.len()
    }

    /// `values` are cut into rows as wide as the matrix takes them. `output` has a row for each.
    pub fn apply(&self, pool: &mut Pool, values: &[f32], input: &mut Input, ending: Ending, output: &mut [f32]) {
        input.fill(pool, values, self.columns);
        let (isa, rows, tiles) = (pool.isa, input.rows, self.rows().div_ceil(TILE_ROWS));
        assert_eq!(output.len(), rows * self.rows());
        let (output, task_rows) = (Disjoint::new(output), rows.div_ceil(rows.div_ceil(TASK_ROWS)).next_multiple_of(6));
        pool.run(rows.div_ceil(task_rows) * tiles, |task, scratch| {
            let (first, tile) = (task / tiles * task_rows, task % tiles);
            let results = scratch.tiles[0].reuse(task_rows.min(rows - first));
            dispatch!(isa, apply_tile(self, input, [first, tile], results, ending, &output));
        });
    }
}

#[inline(always)]
fn pack_tile<S: Simd>(_: S, matrix: &Matrix, tile: usize, panels: &mut [Panel], values: &mut [f32]) {
    let mut codes = [0; SPAN];
    for (lane, row) in (tile * TILE_ROWS..matrix.rows).take(TILE_ROWS).enumerate() {
        matrix.format.decode(matrix.row(row), values);
        for (panel, values) in panels.iter_mut().zip(values.chunks(SPAN)) {
            panel.scales[lane] = quantize(values, LARGEST_WEIGHT, &mut codes);
            panel.steps.iter_mut().zip(codes.as_chunks().0).for_each(|(step, pair)| step[lane] = *pair);
        }
    }
}

/// One task: a tile of the weights, and the input's rows from `first` on.
#[inline(always)]
fn apply_tile<S: Simd>(
    simd: S,
    packed: &Packed,
    input: &Input,
    [first, tile]: [usize; 2],
    results: &mut [TileRow],
    ending: Ending,
    output: &Disjoint<f32>,
) {
    let (spans, bias) = (packed.columns.div_ceil(SPAN), &packed.bias[tile * TILE_ROWS..]);
    // SAFETY: no other task has these rows and columns.
    let part = |row: usize| unsafe { output.part(row * packed.rows() + tile * TILE_ROWS, TILE_ROWS.min(bias.len())) };
    results.fill(from_fn(|lane| bias.get(lane).copied().unwrap_or(0.0)));
    for span in 0..spans {
        // The output's rows are far apart, so the processor does not foresee them.
        for row in (first..first + results.len()).skip(span).step_by(spans) {
            [0, 64].into_iter().for_each(|offset| prefetch_far(part(row).as_ptr().addr() + offset));
        }
        let (panel, later) = packed.panels[tile * spans + span..].split_first().expect("each span has a panel");
        let product = Product {
            steps: &panel.steps[..SPAN.min(packed.columns - span * SPAN).div_ceil(2)],
            lane_scales: &panel.scales,
            rows: &input.codes[(span * input.rows + first) * SPAN..],
            stride: SPAN,
            row_scales: &input.scales[span * input.rows + first..],
            next: later.first().map_or(&[], bytemuck::bytes_of),
        };
        multiply(simd, &product, Some(&[1.0; TILE_ROWS]), results);
    }
    if let Ending::Activate(kind) = ending {
        activate::<S::Floats>(kind, results.as_flattened_mut());
    }
    for (row, results) in (first..).zip(&*results) {
        match (ending, part(row)) {
            (Ending::Add, sums) => sums.iter_mut().zip(results).for_each(|(sum, result)| *sum += result),
            (_, values) => values.copy_from_slice(&results[..values.len()]),
        }
    }
}

#[inline(always)]
fn activate<F: Floats>(kind: Gelu, values: &mut [f32]) {
    if kind == Gelu::Exact {
        // Only a merger has it, on a hundredth of all hidden values.
        return values.iter_mut().for_each(|value| *value = reference::gelu(kind, *value));
    }
    for values in values.chunks_exact_mut(F::LANES) {
        let x = F::load(values);
        (x * (x * (x * x).mul_add(F::splat(0.071_354_82), F::splat(1.595_769_2))).sigmoid()).store(values);
    }
}

impl Input {
    fn fill(&mut self, pool: &mut Pool, values: &[f32], columns: usize) {
        const FILLED_ROWS: usize = 16;
        #[inline(always)]
        fn kernel<S: Simd>(_: S, values: &[f32], codes: &mut [i16]) -> f32 {
            quantize(values, LARGEST_INPUT, codes)
        }
        let (isa, rows, spans) = (pool.isa, values.len() / columns, columns.div_ceil(SPAN));
        self.rows = rows;
        let (codes, scales) = (self.codes.reuse(spans * rows * SPAN), self.scales.reuse(spans * rows));
        let (codes, scales) = (Disjoint::new(codes), Disjoint::new(scales));
        pool.run(rows.div_ceil(FILLED_ROWS), |task, _| {
            for (row, values) in values.chunks_exact(columns).enumerate().skip(task * FILLED_ROWS).take(FILLED_ROWS) {
                for (at, values) in (row..).step_by(rows).zip(values.chunks(SPAN)) {
                    // SAFETY: each row belongs to one task.
                    let (codes, scale) = unsafe { (codes.part(at * SPAN, SPAN), scales.part(at, 1)) };
                    scale[0] = dispatch!(isa, kernel(values, codes));
                }
            }
        });
    }
}
