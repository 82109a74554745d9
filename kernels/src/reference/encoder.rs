//! The vision encoder.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::math::{add_scaled, dot, sigmoid, softmax};
use super::matmul::Math;
use super::rows::Rows;
use crate::network::{Encoder, Gelu, LayerNorm, Linear, Perceptron, TokenGrid};

pub fn encode(encoder: &Encoder, grid: TokenGrid, patches: &[u8], math: Math) -> Vec<f32> {
    let mut x = linear(&encoder.embedding, encoder.normalised(patches), math);
    for (patch, row) in x.iter_mut().enumerate() {
        encoder.samples(grid, patch).into_iter().for_each(|(sample, weight)| add_scaled(row, weight, sample));
    }
    for block in &encoder.blocks {
        let qkv = linear(&block.qkv, normed(&block.norm, &x), math);
        x = x.zip(&linear(&block.output, attend(encoder, grid, qkv, math), math), |x, y| x + y);
        x = perceptron(&block.feed_forward, &x, math).zip(&x, |y, x| x + y);
    }
    perceptron(&encoder.merger, &x, math).values
}

/// `values` are cut into rows as wide as the matrix takes them.
fn linear(Linear { matrix, bias }: &Linear, values: Vec<f32>, math: Math) -> Rows {
    let mut results = math.matmul(matrix, &Rows { width: matrix.columns, values });
    results.iter_mut().for_each(|row| add_scaled(row, 1.0, bias));
    results
}

fn normed(norm: &LayerNorm, x: &Rows) -> Vec<f32> {
    let of_row = |row: &[f32]| {
        let mean = row.iter().sum::<f32>() / row.len() as f32;
        let centred: Vec<f32> = row.iter().map(|value| value - mean).collect();
        let deviation = (dot(&centred, &centred) / row.len() as f32 + norm.epsilon).sqrt();
        Vec::from_iter((0..row.len()).map(|at| centred[at] / deviation * norm.weight[at] + norm.bias[at]))
    };
    x.iter().flat_map(of_row).collect()
}

fn perceptron(op: &Perceptron, x: &Rows, math: Math) -> Rows {
    linear(&op.down, linear(&op.up, normed(&op.norm, x), math).map(|x| gelu(op.gelu, x)).values, math)
}

pub fn gelu(kind: Gelu, x: f32) -> f32 {
    match kind {
        Gelu::Tanh => x * sigmoid((2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2) as f32 * (x + 0.044715 * x * x * x)),
        Gelu::Exact => x * (0.5 + 0.5 * erf(f64::from(x) * FRAC_1_SQRT_2)) as f32,
    }
}

/// By a series of positive terms. Beyond 4 it is 1 to f32's precision.
fn erf(x: f64) -> f64 {
    let x = x.clamp(-4.0, 4.0);
    let terms = (1..).scan(x, |term, n| Some(std::mem::replace(term, *term * 2.0 * x * x / f64::from(2 * n + 1))));
    FRAC_2_SQRT_PI * (-x * x).exp() * terms.take_while(|term| term.abs() > 1e-9).sum::<f64>()
}

fn attend(encoder: &Encoder, grid: TokenGrid, mut qkv: Rows, math: Math) -> Vec<f32> {
    let (heads, width, quarter) = (encoder.heads, encoder.head_width(), encoder.frequencies.len());
    for (patch, row) in qkv.iter_mut().enumerate() {
        for head in row.chunks_exact_mut(width).take(2 * heads) {
            for pair in 0..2 * quarter {
                let angle = grid.place_of(patch)[pair / quarter] as f32 * encoder.frequencies[pair % quarter];
                let ((sin, cos), a, b) = (angle.sin_cos(), head[pair], head[pair + 2 * quarter]);
                (head[pair], head[pair + 2 * quarter]) = (a * cos - b * sin, b * cos + a * sin);
            }
        }
    }
    let of = |patch: usize, side: usize, head: usize| &qkv.row(patch)[(side * heads + head) * width..][..width];
    let patches = qkv.count();
    let outputs = math.in_parallel(patches * heads, patches * qkv.values.len(), |task| {
        let (patch, head, mut output) = (task / heads, task % heads, vec![0.0; width]);
        let score = |seen| dot(of(patch, 0, head), of(seen, 1, head)) / (width as f32).sqrt();
        for (seen, weight) in softmax((0..patches).map(score).collect()).into_iter().enumerate() {
            add_scaled(&mut output, weight, of(seen, 2, head));
        }
        output
    });
    outputs.concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_gelus_have_their_tabulated_values() {
        let table = [(Gelu::Exact, 1.0, 0.841_344_7), (Gelu::Exact, -3.0, -0.004_049_7), (Gelu::Exact, 9.0, 9.0)];
        for (kind, x, wanted) in
            table.into_iter().chain([(Gelu::Tanh, 1.0, 0.841_192), (Gelu::Tanh, -3.0, -0.003_637_4)])
        {
            assert!((gelu(kind, x) - wanted).abs() < 1e-6, "{kind:?} of {x}");
        }
    }
}
