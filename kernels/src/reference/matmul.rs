//! Matmuls, on several threads.

use std::sync::atomic::{AtomicUsize, Ordering};

use half::f16;

use super::math::dot;
use super::rows::Rows;
use crate::network::Matrix;

/// Weight rows that are decoded together and stay in the cache while every token meets them.
const TILE_ROWS: usize = 16;

/// Multiplications that make it worth starting a thread.
const WORK_PER_THREAD: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct Math {
    pub threads: usize,
    pub f16_products: bool,
}

impl Math {
    /// `task(0)` to `task(count - 1)`, which take about `work` multiplications in all.
    pub fn in_parallel<T: Send>(self, count: usize, work: usize, task: impl Fn(usize) -> T + Sync) -> Vec<T> {
        let next = AtomicUsize::new(0);
        let take_tasks = || -> Vec<(usize, T)> {
            let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            indices.take_while(|&index| index < count).map(|index| (index, task(index))).collect()
        };
        let mut results = std::thread::scope(|scope| {
            let threads = self.threads.min(count).min(work / WORK_PER_THREAD);
            let others: Vec<_> = (1..threads).map(|_| scope.spawn(take_tasks)).collect();
            let mut results = take_tasks();
            results.extend(others.into_iter().flat_map(|thread| thread.join().expect("a task panicked")));
            results
        });
        results.sort_unstable_by_key(|&(index, _)| index);
        results.into_iter().map(|(_, result)| result).collect()
    }

    /// `matrix . x` for each row `x` of the input.
    pub fn matmul(self, matrix: &Matrix, input: &Rows) -> Rows {
        let work = matrix.rows * input.values.len();
        let tiles = self.in_parallel(matrix.rows.div_ceil(TILE_ROWS), work, |tile| {
            let tile = matrix.slice_rows(tile * TILE_ROWS..matrix.rows.min((tile + 1) * TILE_ROWS));
            let mut weights = Rows::zeros(tile.rows, tile.columns);
            tile.format.decode(&tile.bytes, &mut weights.values);
            let sums = input.iter().flat_map(|x| weights.iter().map(move |row| dot(row, x)));
            Rows { width: tile.rows, values: sums.collect() }
        });
        let result = Rows::join(&tiles);
        if self.f16_products { result.map(round_to_f16) } else { result }
    }
}

fn round_to_f16(value: f32) -> f32 {
    f16::from_f32(value.clamp(f16::MIN.to_f32(), f16::MAX.to_f32())).to_f32()
}
