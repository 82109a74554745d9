//! Flash attention among all patches of an image. A lane is a query, so the softmax needs no sum across a vector.

use std::array::from_fn;

use super::words::{Product, ROUNDER, Step, multiply, quantize};
use crate::cpu::Scratch;
use crate::cpu::matmuls::{TILE_ROWS, TileRow};
use crate::cpu::memory::{Aligned, Disjoint};
use crate::cpu::pool::Pool;
use crate::cpu::simd::{Floats, Simd, dispatch};
use crate::network::{Encoder, TokenGrid};

/// Keys in a tile. It is also the most values in a head.
const KEYS: usize = 128;
/// The panels of 32 queries that share a tile while it is in the cache.
const TASK_PANELS: usize = 4;

/// The largest codes. A weight's is that of the best key in its tile.
const LARGEST_KEY: f32 = 4095.0;
const LARGEST_QUERY: f32 = 4095.0;
const LARGEST_VALUE: f32 = 2047.0;
const LARGEST_WEIGHT: f32 = 8191.0;

pub(super) struct Attention {
    shape: Shape,
    /// For each head and tile: its keys `[KEYS, width]`, then its values `[width, KEYS]`.
    codes: Aligned<i16>,
    /// Likewise: one for each key, then one for each column of the values.
    scales: Aligned<f32>,
}

struct Shape {
    heads: usize,
    /// Of a head.
    width: usize,
    patches: usize,
    /// For each patch, the cosines of its pairs' angles and then their sines.
    turns: Vec<f32>,
}

impl Shape {
    /// A patch's part of `qkv` for one head. `side` 0 is the query, 1 the key and 2 the value.
    #[inline(always)]
    fn head<'a>(&self, qkv: &'a [f32], patch: usize, side: usize, head: usize) -> &'a [f32] {
        &qkv[((3 * patch + side) * self.heads + head) * self.width..][..self.width]
    }

    /// Turns a query or key of `patch`, and quantizes it. Returns the scale.
    #[inline(always)]
    fn turn(&self, values: &[f32], patch: usize, largest_code: f32, codes: &mut [i16]) -> f32 {
        let (half, mut turned) = (self.width / 2, [0.0; KEYS]);
        let ((cosines, sines), (a, b)) =
            (self.turns[patch * self.width..][..self.width].split_at(half), values.split_at(half));
        for pair in 0..half {
            turned[pair] = a[pair] * cosines[pair] - b[pair] * sines[pair];
            turned[half + pair] = b[pair] * cosines[pair] + a[pair] * sines[pair];
        }
        quantize(&turned[..self.width], largest_code, codes)
    }
}

impl Attention {
    pub fn new(encoder: &Encoder, grid: TokenGrid) -> Attention {
        let of_patch = |patch| {
            let on_axis = |place: usize| encoder.frequencies.iter().map(move |frequency| place as f32 * frequency);
            let angles = grid.place_of(patch).into_iter().flat_map(on_axis);
            angles.clone().map(f32::cos).chain(angles.map(f32::sin))
        };
        let (patches, turns) = (grid.patches(), (0..grid.patches()).flat_map(of_patch).collect());
        let shape = Shape { heads: encoder.heads, width: encoder.head_width(), patches, turns };
        Attention { shape, codes: Aligned::default(), scales: Aligned::default() }
    }

    pub fn attend(&mut self, pool: &mut Pool, qkv: &[f32], output: &mut [f32]) {
        let (isa, shape @ &Shape { heads, width, patches, .. }) = (pool.isa, &self.shape);
        let tiles = patches.div_ceil(KEYS);
        let scales = Disjoint::new(self.scales.reuse(heads * tiles * 2 * KEYS));
        pool.for_chunks(self.codes.reuse(heads * tiles * 2 * KEYS * width), 2 * KEYS * width, |task, codes, _| {
            // SAFETY: each task has its own tile.
            let scales = unsafe { scales.part(task * 2 * KEYS, 2 * KEYS) };
            dispatch!(isa, pack_tile(shape, qkv, [task / tiles, task % tiles * KEYS], codes, scales));
        });
        let (tasks, output) = (patches.div_ceil(TASK_PANELS * TILE_ROWS), Disjoint::new(output));
        pool.run(heads * tasks, |task, scratch| {
            let place = [task / tasks, task % tasks * TASK_PANELS * TILE_ROWS];
            dispatch!(isa, attend_queries(self, qkv, place, scratch, &output));
        });
    }
}

/// Of one head, from the patch `first` on.
#[inline(always)]
fn pack_tile<S: Simd>(
    _: S,
    shape: &Shape,
    qkv: &[f32],
    [head, first]: [usize; 2],
    codes: &mut [i16],
    scales: &mut [f32],
) {
    let ((keys, values), count) = (codes.split_at_mut(KEYS * shape.width), KEYS.min(shape.patches - first));
    let mut columns = [[0.0; KEYS]; KEYS];
    for (own, key) in keys.chunks_exact_mut(shape.width).take(count).enumerate() {
        scales[own] = shape.turn(shape.head(qkv, first + own, 1, head), first + own, LARGEST_KEY, key);
        columns.iter_mut().zip(shape.head(qkv, first + own, 2, head)).for_each(|(column, &value)| column[own] = value);
    }
    for ((codes, column), scale) in values.chunks_exact_mut(KEYS).zip(&columns).zip(&mut scales[KEYS..]) {
        *scale = quantize(column, LARGEST_VALUE, codes);
    }
}

/// 32 queries.
struct Panel<'a> {
    steps: &'a mut [Step],
    scales: TileRow,
    /// `[width]`: the values, weighted by `exp(score - largest)`.
    sums: &'a mut [TileRow],
    largest: TileRow,
    /// Of the weights.
    totals: TileRow,
}

#[inline(always)]
fn attend_queries<S: Simd>(
    simd: S,
    Attention { shape, codes, scales }: &Attention,
    qkv: &[f32],
    [head, first]: [usize; 2],
    Scratch { tiles: [memory, scores, weights], .. }: &mut Scratch,
    output: &Disjoint<f32>,
) {
    let (&Shape { heads, width, patches, .. }, mut panels) = (shape, Vec::with_capacity(TASK_PANELS));
    let memory = memory.reuse(TASK_PANELS * (width + width / 2));
    memory.fill([0.0; TILE_ROWS]);
    for (first, memory) in (first..patches).step_by(TILE_ROWS).zip(memory.chunks_exact_mut(width + width / 2)) {
        let ((sums, steps), zeros, mut query) = (memory.split_at_mut(width), [0.0; TILE_ROWS], [0; KEYS]);
        let steps = bytemuck::cast_slice_mut(steps);
        let mut panel = Panel { steps, scales: zeros, sums, largest: [f32::MIN; TILE_ROWS], totals: zeros };
        for (lane, patch) in (first..patches).take(TILE_ROWS).enumerate() {
            let scale = shape.turn(shape.head(qkv, patch, 0, head), patch, LARGEST_QUERY, &mut query[..width]);
            panel.scales[lane] = scale / (width as f32).sqrt();
            panel.steps.iter_mut().zip(query.as_chunks().0).for_each(|(step, pair)| step[lane] = *pair);
        }
        panels.push(panel);
    }

    let tiles = patches.div_ceil(KEYS);
    for tile in 0..tiles {
        let (at, count) = ((head * tiles + tile) * 2 * KEYS, KEYS.min(patches - tile * KEYS));
        let ((keys, values), scales) = (codes[at * width..].split_at(KEYS * width), &scales[at..]);
        let (scores, weights) = (scores.reuse(count), bytemuck::cast_slice_mut(weights.reuse(count / 2)));
        for panel in &mut panels {
            let (steps, lane_scales) = (&*panel.steps, &panel.scales);
            let by_key = Product { steps, lane_scales, rows: keys, stride: width, row_scales: scales, next: &[] };
            multiply(simd, &by_key, None, scores);
            let [keep, lane_scales] = &weigh::<S::Floats>(panel, scores, weights);
            let row_scales = &scales[KEYS..];
            let by_column = Product { steps: weights, lane_scales, rows: values, stride: KEYS, row_scales, next: &[] };
            multiply(simd, &by_column, Some(keep), panel.sums);
        }
    }
    let lanes = panels.iter().flat_map(|panel| (0..TILE_ROWS).map(move |lane| (panel, lane)));
    for (patch, (panel, lane)) in (first..patches).zip(lanes) {
        // SAFETY: a head of a patch is in one task.
        let (row, scale) = (unsafe { output.part((patch * heads + head) * width, width) }, panel.totals[lane].recip());
        row.iter_mut().zip(&*panel.sums).for_each(|(value, sums)| *value = sums[lane] * scale);
    }
}

/// Turns scores into the codes of weights. Returns what the earlier weights shrink by, and the codes' scales.
#[inline(always)]
fn weigh<F: Floats>(panel: &mut Panel, scores: &mut [TileRow], weights: &mut [Step]) -> [TileRow; 2] {
    let [mut keep, mut scales] = [[0.0; TILE_ROWS]; 2];
    for lane in (0..TILE_ROWS).step_by(F::LANES) {
        let (mut best, mut total) = (F::splat(f32::MIN), F::zero());
        for scores in &*scores {
            best = best.max(F::load(&scores[lane..]));
        }
        for scores in &mut *scores {
            let rounded = (F::load(&scores[lane..]) - best).exp().mul_add(F::splat(LARGEST_WEIGHT), F::splat(ROUNDER));
            rounded.store(&mut scores[lane..]);
            total = total + (rounded - F::splat(ROUNDER));
        }
        let before = F::load(&panel.largest[lane..]);
        let largest = before.max(best);
        let (shrink, scale) = ((before - largest).exp(), (best - largest).exp() / F::splat(LARGEST_WEIGHT));
        F::load(&panel.totals[lane..]).mul_add(shrink, total * scale).store(&mut panel.totals[lane..]);
        largest.store(&mut panel.largest[lane..]);
        shrink.store(&mut keep[lane..]);
        scale.store(&mut scales[lane..]);
    }
    // Patches come in fours, so keys come in pairs.
    for (step, [even, odd]) in weights.iter_mut().zip(scores.as_chunks().0) {
        let pairs: [u32; TILE_ROWS] = from_fn(|lane| even[lane].to_bits() & 0xFFFF | odd[lane].to_bits() << 16);
        *step = bytemuck::cast(pairs);
    }
    [keep, scales]
}
