//! How fast the pool's threads read RAM.

use std::hint::black_box;
use std::time::{Duration, Instant};

use super::memory::{Aligned, CACHE_LINE};
use super::pool::Pool;
use crate::Result;

/// Beyond a processor's caches.
const BYTES: usize = 512 << 20;

const TASK_BYTES: usize = 1 << 20;

/// A core has more misses in flight when it follows several runs of addresses, as it does in a matmul.
const RUNS: usize = 8;

/// In bytes a second: the best of a few passes.
pub(super) fn measure(pool: &mut Pool) -> Result<f64> {
    let mut bytes = Aligned::<u8>::try_zeroed(BYTES, "measuring its bandwidth")?;
    // Pages that were never written are all one page of zeros.
    pool.for_chunks(&mut bytes, TASK_BYTES, |_, bytes, _| bytes.fill(1));
    let mut shortest = Duration::MAX;
    for _ in 0..5 {
        let start = Instant::now();
        pool.for_chunks(&mut bytes, TASK_BYTES, |_, bytes, _| _ = black_box(touch_lines(bytes)));
        shortest = shortest.min(start.elapsed());
    }
    Ok(BYTES as f64 / shortest.as_secs_f64())
}

fn touch_lines(bytes: &[u8]) -> u8 {
    let run_bytes = bytes.len() / RUNS;
    let lines = (0..run_bytes).step_by(CACHE_LINE);
    lines.fold(0, |all, at| (0..RUNS).fold(all, |all, run| all | bytes[run * run_bytes + at]))
}
