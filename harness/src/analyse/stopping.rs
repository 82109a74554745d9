//! The share of the false-alarm rate that each look of `--until-decided` may spend.

/// The false-alarm rate of a whole experiment.
pub const ALPHA: f64 = 0.05;

/// One threshold per planned look. They sum to [`ALPHA`].
pub fn thresholds(looks: usize) -> Vec<f64> {
    match looks {
        0 | 1 => vec![ALPHA],
        2 => vec![0.01, 0.04],
        3 => vec![0.001, 0.009, 0.04],
        _ => vec![ALPHA / looks as f64; looks],
    }
}

/// The threshold in force after `boots` planned boots: that of the look just taken, or else of the next.
pub fn threshold(looks: &[usize], boots: usize) -> f64 {
    let thresholds = thresholds(looks.len());
    thresholds[looks.iter().position(|&look| look >= boots).unwrap_or(thresholds.len() - 1)]
}
