//! `strata bench --images`: the vision encoder alone, on random pixels.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use strata_kernels::network::TokenGrid;

use crate::load::Model;

#[derive(Serialize)]
pub struct Measurement {
    image_tokens: usize,
    /// Of tokens.
    rows: usize,
    columns: usize,
    /// The very first includes making the back end's copy of the weights.
    warm_up_ms: f64,
    runs_ms: Vec<f64>,
}

impl std::fmt::Display for Measurement {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let (Measurement { image_tokens, rows, columns, warm_up_ms, .. }, mut runs) = (self, self.runs_ms.clone());
        runs.sort_by(f64::total_cmp);
        let median = (runs[runs.len() / 2] + runs[(runs.len() - 1) / 2]) / 2.0;
        write!(
            out,
            "an image of {image_tokens} tokens ({columns} by {rows}): {median:.1} ms, and {warm_up_ms:.1} ms at first"
        )
    }
}

/// The image is the squarest that has exactly so many tokens.
pub fn measure(model: &mut Model, image_tokens: usize, runs: usize) -> Result<Measurement> {
    let encoder = model.vision().context("--images needs a vision encoder; give --mmproj")?.encoder.clone();
    let most = encoder.most_tokens;
    ensure!((1..=most).contains(&image_tokens), "an image may have 1 to {most} tokens; see --image-max-tokens");
    let rows = (1..=image_tokens.isqrt()).rfind(|&rows| image_tokens.is_multiple_of(rows)).unwrap_or(1);
    let grid = TokenGrid { rows, columns: image_tokens / rows };
    let mut patches = vec![0; grid.patches() * encoder.embedding.matrix.columns];
    let mut time = |run: usize| {
        fastrand::Rng::with_seed(run as u64).fill(&mut patches);
        let began = Instant::now();
        let tokens = model.encode(grid, &patches)?;
        let milliseconds = 1e3 * began.elapsed().as_secs_f64();
        ensure!(tokens.iter().all(|value| value.is_finite()), "the encoder's results are not finite");
        Ok(milliseconds)
    };
    let (warm_up_ms, runs_ms) = (time(0)?, (1..=runs).map(&mut time).collect::<Result<_>>()?);
    Ok(Measurement { image_tokens, rows, columns: grid.columns, warm_up_ms, runs_ms })
}
