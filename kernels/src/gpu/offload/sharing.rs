//! The CPU's part of a decode step's misses.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::balance::Balance;
use super::calibration::Calibration;
use super::shared_workers::{SharedWorkers, lock};
use crate::Result;
use crate::backend::Offload;
use crate::cpu::{Assignment, ExpertLayer, ExpertWorkers};

static WORKERS: SharedWorkers<ExpertWorkers> = SharedWorkers::new();

/// How a layer's misses are split.
#[derive(Clone, Copy)]
enum Split {
    /// The CPU takes this share.
    Fixed(f32),
    Quickest(Balance),
}

pub struct Sharing {
    workers: Arc<Mutex<ExpertWorkers>>,
    /// Formats differ in what they cost the CPU.
    layers: Vec<(ExpertLayer, Split)>,
    /// The next layer's experts that the CPU reads ahead, in order, and since when.
    warm: Vec<usize>,
    reading_since: Instant,
}

impl Sharing {
    /// Measures the costs, unless the share is fixed.
    pub fn new(
        offload: &Offload,
        runs_ahead: bool,
        layers: &[ExpertLayer],
        calibration: &mut Calibration,
    ) -> Result<Sharing> {
        let Offload { threads, pool_tasks, .. } = *offload;
        let workers = WORKERS.get_or_start([threads, pool_tasks], || ExpertWorkers::new(threads, pool_tasks))?;
        let splits = match offload.cpu_share {
            Some(share) => vec![Split::Fixed(share); layers.len()],
            None => {
                calibration.measure_decode(&mut lock(&workers))?;
                let balances = calibration.balances(runs_ahead);
                let shares =
                    Vec::from_iter(balances.iter().filter(|balance| balance.link > 0.0).map(Balance::cpu_share));
                let percent = 100.0 * shares.iter().sum::<f32>() / shares.len().max(1) as f32;
                let [link, cold, warm] = calibration.decode_rates();
                tracing::info!(
                    "experts: the link moves {link:.1} GB/s, the CPU multiplies {cold:.1} GB/s ({warm:.1} from its caches) and takes about {percent:.0}% of misses"
                );
                balances.into_iter().map(Split::Quickest).collect()
            }
        };
        let layers = layers.iter().cloned().zip(splits).collect();
        Ok(Sharing { workers, layers, warm: Vec::new(), reading_since: Instant::now() })
    }

    /// Takes the CPU's part out of the misses among a layer's `wanted` experts. They come hottest first, as of the step
    /// before. The CPU takes those that it has read ahead, then the coldest; the link keeps the hottest, which may stay.
    pub fn take(&mut self, layer: usize, wanted: usize, misses: &mut Vec<usize>) -> Vec<usize> {
        let (split, count) = (self.layers[layer].1, misses.len());
        if let Split::Quickest(balance) = split {
            self.warm.truncate((self.reading_since.elapsed().as_secs_f32() / balance.cpu_cold).round() as usize);
        }
        misses.sort_by_key(|expert| self.warm.contains(expert));
        let warm = misses.iter().filter(|expert| self.warm.contains(expert)).count();
        let taken = match split {
            Split::Quickest(balance) => balance.quickest_split(wanted, count, warm),
            Split::Fixed(share) => (share * count as f32).round() as usize,
        };
        self.warm.clear();
        misses.split_off(count - taken)
    }

    /// See [`ExpertWorkers::run`].
    pub fn multiply<T>(
        &mut self,
        layer: usize,
        inputs: &[f32],
        work: &[Assignment],
        results: &mut [f32],
        meanwhile: impl FnOnce() -> T,
    ) -> T {
        lock(&self.workers).run(&self.layers[layer].0, inputs, work, results, meanwhile)
    }

    /// Has the CPU read ahead what the next layer may miss, the likeliest first. Each expert comes with its home.
    pub fn expect(&mut self, layer: usize, absent: impl Iterator<Item = (usize, usize)>) {
        let mut homes = Vec::new();
        self.warm.clear();
        for (expert, home) in absent {
            if !self.warm.contains(&expert) {
                self.warm.push(expert);
                homes.push(home);
            }
        }
        let count = lock(&self.workers).read_ahead(&self.layers[layer].0, &homes);
        self.warm.truncate(count);
        self.reading_since = Instant::now();
    }
}
