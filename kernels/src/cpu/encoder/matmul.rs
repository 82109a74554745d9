//! The encoder's matmuls, in 16-bit integers. Those multiply twice as fast as f32 where the processor has VNNI, and round less
//! than bf16 does.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use crate::cpu::matmuls::{TILE_ROWS, TileRow, in_tiles};
use crate::cpu::memory::{Aligned, Disjoint};
use crate::cpu::pool::Pool;
use crate::cpu::simd::{Floats, Ints, Simd, dispatch, prefetch};
use crate::network::{Gelu, Linear, Vector};
use crate::{Result, reference};

/// Values that share a scale, and whose products are summed in 32 bits. The two largest codes keep that from overflowing.
const SPAN: usize = 256;
const LARGEST_WEIGHT: f32 = 2047.0;
const LARGEST_INPUT: f32 = 4095.0;

/// Rows of the input in a task. They stay in the second cache while the weights pass.
const TASK_ROWS: usize = 120;

/// A span of [`TILE_ROWS`] rows of weights. A lane is a row, and a step holds two of its columns.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Panel {
    steps: [[[i16; 2]; TILE_ROWS]; SPAN / 2],
    scales: TileRow,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct InputSpan {
    codes: [i16; SPAN],
    scale: f32,
}

/// A [`Linear`] as the kernel reads it.
pub(super) struct Packed {
    /// `[tiles, spans]`.
    panels: Aligned<Panel>,
    columns: usize,
    bias: Vector,
}

/// `[spans, rows]`. Its memory is kept from one use to the next.
#[derive(Default)]
pub(super) struct Input {
    spans: Aligned<InputSpan>,
    rows: usize,
}

/// What becomes of a result.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    Store,
    Add,
    Activate(Gelu),
}

/// Returns the scale. The codes beyond the values become 0.
#[inline(always)]
fn quantize<S: Simd>(_: S, values: &[f32], largest_code: f32, codes: &mut [i16; SPAN]) -> f32 {
    // Adding this rounds to a whole number in the lowest bits.
    const ROUNDER: f32 = 12_582_912.0;
    // By their bits, among which a NaN is the largest. No code can hold it, so the scale must.
    let bits = values.iter().fold(1e-20_f32.to_bits(), |largest, value| largest.max(value.abs().to_bits()));
    let factor = largest_code / f32::from_bits(bits);
    codes.iter_mut().zip(values).for_each(|(code, value)| *code = (value * factor + ROUNDER).to_bits() as i16);
    codes[values.len()..].fill(0);
    factor.recip()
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
            let (values, mut codes) = (scratch.floats.reuse(matrix.columns), [0; SPAN]);
            for (lane, row) in (tile * TILE_ROWS..matrix.rows).take(TILE_ROWS).enumerate() {
                matrix.format.decode(matrix.row(row), values);
                for (panel, values) in panels.iter_mut().zip(values.chunks(SPAN)) {
                    panel.scales[lane] = dispatch!(isa, quantize(values, LARGEST_WEIGHT, &mut codes));
                    panel.steps.iter_mut().zip(codes.as_chunks().0).for_each(|(step, pair)| step[lane] = *pair);
                }
            }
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
        let (output, spans) = (Disjoint::new(output), self.columns.div_ceil(SPAN));
        let task_rows = rows.div_ceil(rows.div_ceil(TASK_ROWS)).next_multiple_of(6);
        pool.run(rows.div_ceil(task_rows) * tiles, |task, scratch| {
            let (first, tile) = (task / tiles * task_rows, task % tiles);
            let results = scratch.tiles[0].reuse(task_rows.min(rows - first));
            let (first_column, bias) = (tile * TILE_ROWS, &self.bias[tile * TILE_ROWS..]);
            results.fill(from_fn(|lane| bias.get(lane).copied().unwrap_or(0.0)));
            for span in 0..spans {
                let (panels, steps) = (&self.panels[tile * spans + span..], (self.columns - span * SPAN).div_ceil(2));
                dispatch!(isa, multiply(panels, steps.min(SPAN / 2), &input.spans[span * rows + first..], results));
            }
            if let Ending::Activate(kind) = ending {
                dispatch!(isa, activate(kind, results.as_flattened_mut()));
            }
            for (row, results) in (first..).zip(&*results) {
                // SAFETY: no other task has these rows and columns.
                let part = unsafe { output.part(row * self.rows() + first_column, TILE_ROWS.min(bias.len())) };
                match ending {
                    Ending::Add => part.iter_mut().zip(results).for_each(|(sum, result)| *sum += result),
                    _ => part.iter_mut().zip(results).for_each(|(value, result)| *value = *result),
                }
            }
        });
    }
}

impl Input {
    fn fill(&mut self, pool: &mut Pool, values: &[f32], columns: usize) {
        const FILLED_ROWS: usize = 16;
        let (isa, rows) = (pool.isa, values.len() / columns);
        self.rows = rows;
        let spans = Disjoint::new(self.spans.reuse(rows * columns.div_ceil(SPAN)));
        pool.run(rows.div_ceil(FILLED_ROWS), |task, _| {
            for (row, values) in values.chunks_exact(columns).enumerate().skip(task * FILLED_ROWS).take(FILLED_ROWS) {
                for (index, values) in values.chunks(SPAN).enumerate() {
                    // SAFETY: each row belongs to one task.
                    let span = unsafe { &mut spans.part(index * rows + row, 1)[0] };
                    span.scale = dispatch!(isa, quantize(values, LARGEST_INPUT, &mut span.codes));
                }
            }
        });
    }
}

/// Adds the products of the first panel's first `steps` to the results, and fetches the next panel meanwhile.
#[inline(always)]
fn multiply<S: Simd>(_: S, panels: &[Panel], steps: usize, inputs: &[InputSpan], results: &mut [TileRow]) {
    let (next, share) = (bytemuck::cast_slice(&panels[1..]), size_of::<Panel>().div_ceil(results.len()));
    in_tiles!(results.len(), first, ROWS in [6, 4, 1] {
        prefetch(next, first * share, ROWS * share);
        for lane in (0..TILE_ROWS).step_by(2 * S::Floats::LANES) {
            multiply_tile::<S::Ints, ROWS>(&panels[0], steps, lane, &inputs[first..], &mut results[first..]);
        }
    });
}

#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn multiply_tile<I: Ints, const ROWS: usize>(
    panel: &Panel,
    steps: usize,
    lane: usize,
    inputs: &[InputSpan],
    results: &mut [TileRow],
) {
    let (lanes, inputs, results) = (I::Floats::LANES, &inputs[..ROWS], &mut results[..ROWS]);
    assert!(steps <= SPAN / 2 && lane <= TILE_ROWS - 2 * lanes);
    let mut sums = [[I::splat(0); 2]; ROWS];
    for step in 0..steps {
        let from = panel.steps[step].as_ptr().wrapping_add(lane);
        // SAFETY: two vectors fit from `lane` on.
        let weights = unsafe { [I::read(from.cast()), I::read(from.wrapping_add(lanes).cast())] };
        for row in 0..ROWS {
            // SAFETY: a span has two codes for each step.
            let codes = I::splat(unsafe { inputs[row].codes.as_ptr().cast::<u32>().add(step).read_unaligned() });
            for side in 0..2 {
                sums[row][side] = sums[row][side].dot_words(weights[side], codes).settle();
            }
        }
    }
    for row in 0..ROWS {
        for side in 0..2 {
            let at = lane + side * lanes;
            let scales = I::Floats::load(&panel.scales[at..]) * Floats::splat(inputs[row].scale);
            sums[row][side]
                .to_floats()
                .mul_add(scales, Floats::load(&results[row][at..]))
                .store(&mut results[row][at..]);
        }
    }
}

#[inline(always)]
fn activate<S: Simd>(_: S, kind: Gelu, values: &mut [f32]) {
    if kind == Gelu::Exact {
        // Only a merger has it, on a hundredth of all hidden values.
        return values.iter_mut().for_each(|value| *value = reference::gelu(kind, *value));
    }
    for values in values.chunks_exact_mut(S::Floats::LANES) {
        let x = S::Floats::load(values);
        (x * (x * (x * x).mul_add(Floats::splat(0.071_354_82), Floats::splat(1.595_769_2))).sigmoid()).store(values);
    }
}
