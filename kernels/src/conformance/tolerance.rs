//! Bounds on the root mean square of a case's errors, each taken relative to the root mean square of its row.
//!
//! A bound is about 1.5 times what the coarsest rounding that back ends are allowed gives.

use crate::quant::Format;

/// No single error may be more than this many times the bound. A wrong index, scale or sign gives errors near 1.
pub const OUTLIER: f32 = 10.0;

/// A decoded value times a scale.
pub const EXACT: f32 = 1e-7;

/// F32 arithmetic in another order, with approximate `exp` and square roots.
pub const F32: f32 = 1e-4;

/// F16 keys, values, queries and probabilities each deviate by 3e-4, which scores of size 2 double. A delta net's
/// chunked form may round its matmuls' inputs likewise.
pub const F16: f32 = 0.0015;

/// Int8 keys, values and perhaps queries deviate by 0.005, which scores of size 2 double.
pub const INT8_KV: f32 = 0.02;

/// Int8 activations deviate by their block's largest over `127 sqrt(12)`: 0.0055 in blocks of 32, and 0.0075 in blocks
/// of 256. Float weights meet activations of 16 bits or more, which deviate by 0.0017 at worst, as bf16.
pub fn matmul(format: Format) -> f32 {
    if format.is_quantized() { 0.011 } else { 0.003 }
}

/// The errors of gate and up, and that of their product, whose long tails double its int8 steps.
pub fn gated(format: Format) -> f32 {
    2.5 * matmul(format)
}
