//! The functions of a few values that the operations are written in.

/// Keeps 16 sums apart, which the compiler turns into vector code.
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let mut sums = [0.0; 16];
    for (a, b) in a.iter().zip(b) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

pub fn add_scaled(sums: &mut [f32], scale: f32, values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += scale * value);
}

pub fn multiply(values: &mut [f32], factor: f32) {
    values.iter_mut().for_each(|value| *value *= factor);
}

pub fn normalise(values: &mut [f32], weight: &[f32], epsilon: f32) {
    let scale = 1.0 / (dot(values, values) / values.len() as f32 + epsilon).sqrt();
    values.iter_mut().zip(weight).for_each(|(value, weight)| *value = *value * scale * weight);
}

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

pub fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

pub fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

pub fn softmax(mut scores: Vec<f32>) -> Vec<f32> {
    let largest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    scores.iter_mut().for_each(|score| *score = (*score - largest).exp());
    let total: f64 = scores.iter().copied().map(f64::from).sum();
    multiply(&mut scores, (1.0 / total) as f32);
    scores
}

/// The indices of the `count` largest scores, in rising order of index. The lower index wins a tie.
pub fn best(scores: &[f32], count: usize) -> Vec<usize> {
    let mut indices: Vec<usize> = (0..scores.len()).collect();
    // Adding 0 makes the two zeros equal. A NaN of either sign comes first, so that it spoils the result.
    let key = |index: usize| if scores[index].is_nan() { scores[index].abs() } else { scores[index] + 0.0 };
    indices.sort_by(|&a, &b| key(b).total_cmp(&key(a)));
    indices.truncate(count);
    indices.sort_unstable();
    indices
}
