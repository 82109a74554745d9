//! The CPU's part of a decode step's misses, and the measurement that sizes it.

use std::time::{Duration, Instant};

use super::host::Home;
use crate::Result;
use crate::backend::Offload;
use crate::cpu::{Assignment, ExpertWorkers};
use crate::gpu::driver::{Address, Driver, Lane};

/// About as many as a layer misses in one step.
const TRIAL_EXPERTS: usize = 3;
const TRIAL_ROUNDS: usize = 5;

pub struct Sharing {
    pub workers: ExpertWorkers,
    /// By layer, since formats differ in what they cost the CPU.
    shares: Vec<f32>,
}

impl Sharing {
    /// # Safety
    /// `spare` has room for any one expert, and nothing uses it.
    pub unsafe fn new(offload: &Offload, homes: &[Home], driver: &dyn Driver, spare: Address) -> Result<Sharing> {
        let mut workers = ExpertWorkers::new(offload.threads, offload.pool_tasks)?;
        if let Some(share) = offload.cpu_share {
            return Ok(Sharing { workers, shares: vec![share; homes.len()] });
        }
        // Each layer's best times, on the link and on the CPU. Every round takes other experts, which no cache holds.
        let mut best = vec![[Duration::MAX; 2]; homes.len()];
        for round in 0..TRIAL_ROUNDS {
            for (home, best) in homes.iter().zip(&mut best) {
                let experts = (round * TRIAL_EXPERTS..).take(TRIAL_EXPERTS).map(|index| index % home.shape.experts);
                let start = Instant::now();
                // SAFETY: the caller vouches for `spare`.
                unsafe {
                    home.send(driver, Lane::Compute, &experts.clone().map(|at| (at, spare)).collect::<Vec<_>>())?
                };
                driver.synchronize()?;
                let link = start.elapsed();

                let work: Vec<_> = experts.map(|expert| Assignment { expert, token: 0, weight: 1.0 }).collect();
                let (input, mut output) = (vec![1.0; home.stacks.gate.columns], vec![0.0; home.stacks.down.rows]);
                let start = Instant::now();
                workers.run(&home.stacks, None, &input, &work, &mut output);
                *best = [best[0].min(link), best[1].min(start.elapsed())];
            }
        }
        let bytes = homes.iter().map(|home| TRIAL_EXPERTS * home.shape.bytes).sum::<usize>() as f64;
        let [link, cpu] = [0, 1].map(|side| bytes / best.iter().map(|best| best[side].as_nanos() as f64).sum::<f64>());
        tracing::info!(
            "experts: the link moves {link:.1} GB/s and the CPU multiplies {cpu:.1} GB/s, so the CPU takes {:.0}% of misses",
            100.0 * cpu / (link + cpu)
        );
        Ok(Sharing { workers, shares: best.into_iter().map(|[link, cpu]| link.div_duration_f32(link + cpu)).collect() })
    }

    /// How many of a layer's misses the CPU takes.
    pub fn taken(&self, layer: usize, misses: usize) -> usize {
        (self.shares[layer] * misses as f32).round() as usize
    }
}
