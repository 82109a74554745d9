//! Small functions of rows, to be inlined into kernels.

use super::simd::Floats;

/// Room for the lanes of any vector.
const MOST_LANES: usize = 16;

#[inline(always)]
pub(super) fn dot<F: Floats>(left: &[f32], right: &[f32]) -> f32 {
    let (left, right) = (left.chunks_exact(2 * F::LANES), right.chunks_exact(2 * F::LANES));
    let rest: f32 = left.remainder().iter().zip(right.remainder()).map(|(left, right)| left * right).sum();
    let (mut even, mut odd) = (F::zero(), F::zero());
    for (left, right) in left.zip(right) {
        even = F::load(left).mul_add(F::load(right), even);
        odd = F::load(&left[F::LANES..]).mul_add(F::load(&right[F::LANES..]), odd);
    }
    (even + odd).sum() + rest
}

/// As [`crate::network::Norm`] says.
#[inline(always)]
pub(super) fn normalise<F: Floats>(values: &mut [f32], weight: &[f32], epsilon: f32) {
    let scale = 1.0 / (dot::<F>(values, values) / values.len() as f32 + epsilon).sqrt();
    for (value, weight) in values.iter_mut().zip(weight) {
        *value = *value * scale * weight;
    }
}

#[inline(always)]
pub(super) fn add_scaled(sums: &mut [f32], scale: f32, values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += scale * value;
    }
}

/// The largest finite f16.
pub(super) const F16_LIMIT: f32 = 65504.0;

/// Rounds whole vectors, saturating.
#[inline(always)]
pub(super) fn round_to_f16<F: Floats>(values: &mut [f32]) {
    for values in values.chunks_exact_mut(F::LANES) {
        let mut halves = [0; 2 * MOST_LANES];
        F::load(values).clamp(-F16_LIMIT, F16_LIMIT).store_f16(&mut halves);
        // SAFETY: the array has room for a vector of f16s.
        unsafe { F::read_f16(halves.as_ptr()) }.store(values);
    }
}

/// Ignores NaN.
#[inline(always)]
pub(super) fn largest<F: Floats>(values: &[f32]) -> f32 {
    let pairs = values.chunks_exact(2 * F::LANES);
    let rest = pairs.remainder().iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let (mut even, mut odd) = (F::splat(rest), F::splat(rest));
    for pair in pairs {
        (even, odd) = (F::load(pair).max(even), F::load(&pair[F::LANES..]).max(odd));
    }
    even.max(odd).largest()
}
