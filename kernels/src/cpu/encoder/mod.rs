//! The vision encoder. Its matrices are repacked for the first image, so a model that sees none pays nothing.

mod attention;
mod matmul;
mod words;

use std::sync::Arc;

use super::math::{add_scaled, normalise};
use super::memory::Aligned;
use super::pool::Pool;
use super::simd::{Simd, dispatch};
use crate::Result;
use crate::network::{Encoder, GROUP_PATCHES, LayerNorm, Perceptron, TokenGrid};
use attention::Attention;
use matmul::{Ending, Input, Packed};

const TASK_ROWS: usize = 16;

pub(super) struct PackedEncoder {
    encoder: Arc<Encoder>,
    /// In the order of [`Encoder::linears`].
    linears: Vec<Packed>,
}

/// The values that a patch has in the widest result of any matmul.
fn widest(encoder: &Encoder) -> usize {
    encoder.linears().map(|linear| linear.matrix.rows).max().unwrap_or(0)
}

/// The most that it takes, with the largest image.
pub(super) fn bytes(encoder: &Encoder) -> usize {
    let patch_values = 4 * encoder.width() + 2 * widest(encoder);
    encoder.linears().map(Packed::bytes).sum::<usize>()
        + GROUP_PATCHES * encoder.most_tokens * patch_values * size_of::<f32>()
}

/// One image on its way through.
struct Pass<'a> {
    pool: &'a mut Pool,
    linears: std::slice::Iter<'a, Packed>,
    input: Input,
    /// `[patches, width]`, as is `spare`.
    residual: Aligned<f32>,
    spare: Aligned<f32>,
    wide: Aligned<f32>,
}

impl PackedEncoder {
    pub fn new(pool: &mut Pool, encoder: Arc<Encoder>) -> Result<PackedEncoder> {
        let linears = encoder.linears().map(|linear| Packed::new(pool, linear)).collect::<Result<_>>()?;
        Ok(PackedEncoder { encoder, linears })
    }

    pub fn encode(&self, pool: &mut Pool, grid: TokenGrid, patches: &[u8]) -> Result<Vec<f32>> {
        let (encoder, width) = (&*self.encoder, self.encoder.width());
        let rows_of = |values: usize| Aligned::try_zeroed(grid.patches() * values, "an image");
        let (residual, spare, wide) = (rows_of(width)?, rows_of(width)?, rows_of(widest(encoder))?);
        let mut pass = Pass { pool, linears: self.linears.iter(), input: Input::default(), residual, spare, wide };
        let mut attention = Attention::new(encoder, grid);

        pass.pool.for_chunks(&mut pass.residual, TASK_ROWS * width, |task, rows, _| {
            for (patch, row) in (task * TASK_ROWS..).zip(rows.chunks_exact_mut(width)) {
                encoder.samples(grid, patch).into_iter().for_each(|(sample, weight)| add_scaled(row, weight, sample));
            }
        });
        pass.next().apply(pass.pool, &encoder.normalised(patches), &mut pass.input, Ending::Add, &mut pass.residual);
        for block in &encoder.blocks {
            let qkv = pass.widen(&block.norm, Ending::Store, grid.patches());
            attention.attend(pass.pool, &pass.wide[..qkv], &mut pass.spare);
            pass.next().apply(pass.pool, &pass.spare, &mut pass.input, Ending::Add, &mut pass.residual);
            let Perceptron { norm, gelu, .. } = &block.feed_forward;
            let hidden = pass.widen(norm, Ending::Activate(*gelu), grid.patches());
            pass.next().apply(pass.pool, &pass.wide[..hidden], &mut pass.input, Ending::Add, &mut pass.residual);
        }
        let hidden = pass.widen(&encoder.merger.norm, Ending::Activate(encoder.merger.gelu), grid.tokens());
        let mut tokens = vec![0.0; grid.tokens() * encoder.output_width()];
        pass.next().apply(pass.pool, &pass.wide[..hidden], &mut pass.input, Ending::Store, &mut tokens);
        Ok(tokens)
    }
}

impl<'a> Pass<'a> {
    fn next(&mut self) -> &'a Packed {
        self.linears.next().expect("a pass takes each matrix once")
    }

    /// Norms the residual, and multiplies it as so many `rows`. Returns the count of the results, which start `wide`.
    fn widen(&mut self, norm: &LayerNorm, ending: Ending, rows: usize) -> usize {
        let (isa, length, linear) = (self.pool.isa, TASK_ROWS * norm.weight.len(), self.next());
        self.pool.for_chunks(&mut self.spare, length, |task, normed, _| {
            dispatch!(isa, layer_norm(norm, &self.residual[task * length..], normed));
        });
        linear.apply(self.pool, &self.spare, &mut self.input, ending, &mut self.wide[..rows * linear.rows()]);
        rows * linear.rows()
    }
}

#[inline(always)]
fn layer_norm<S: Simd>(_: S, norm: &LayerNorm, rows: &[f32], normed: &mut [f32]) {
    let width = norm.weight.len();
    for (normed, row) in normed.chunks_exact_mut(width).zip(rows.chunks_exact(width)) {
        let add = |sums: [f32; 32], run: &[f32; 32]| std::array::from_fn(|lane| sums[lane] + run[lane]);
        let mean = row.as_chunks().0.iter().fold([0.0; 32], add).iter().sum::<f32>() / width as f32;
        normed.iter_mut().zip(row).for_each(|(normed, value)| *normed = value - mean);
        normalise::<S::Floats>(normed, &norm.weight, norm.epsilon);
        add_scaled(normed, 1.0, &norm.bias);
    }
}
