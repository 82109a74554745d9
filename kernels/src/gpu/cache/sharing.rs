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

/// What each side takes beside its misses, in its own time for one.
#[derive(Clone, Copy)]
struct Overhead {
    link: f32,
    cpu: f32,
}

/// The card multiplies its experts after the link has brought them, while the CPU still works.
const RUNNING_AHEAD: Overhead = Overhead { link: 0.7, cpu: 0.0 };
/// The CPU begins only once the link's copies are queued, and the card only after both.
const STOPPING: Overhead = Overhead { link: 0.0, cpu: 0.5 };

pub struct Sharing {
    pub workers: ExpertWorkers,
    /// By layer, since formats differ in what they cost the CPU.
    shares: Vec<f32>,
    /// If the shares were measured.
    overhead: Option<Overhead>,
}

impl Sharing {
    /// # Safety
    /// `spare` has room for any one expert, and nothing uses it.
    pub unsafe fn new(
        offload: &Offload,
        runs_ahead: bool,
        homes: &[Home],
        driver: &dyn Driver,
        spare: Address,
    ) -> Result<Sharing> {
        let mut workers = ExpertWorkers::new(offload.threads, offload.pool_tasks)?;
        if let Some(share) = offload.cpu_share {
            return Ok(Sharing { workers, shares: vec![share; homes.len()], overhead: None });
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
        let shares: Vec<f32> =
            homes.iter().zip(best).map(|(home, times)| best_share(times, home.is_pinned())).collect();
        let percent = 100.0 * shares.iter().sum::<f32>() / shares.len() as f32;
        tracing::info!(
            "experts: the link moves {link:.1} GB/s, the CPU multiplies {cpu:.1} GB/s and takes about {percent:.0}% of misses"
        );
        Ok(Sharing { workers, shares, overhead: Some(if runs_ahead { RUNNING_AHEAD } else { STOPPING }) })
    }

    /// How many of a layer's misses the CPU takes.
    pub fn taken(&self, layer: usize, misses: usize) -> usize {
        let share = self.shares[layer];
        self.overhead
            .map_or((share * misses as f32).round() as usize, |overhead| quickest_split(share, overhead, misses))
    }
}

/// An expert takes the link `share` of some time, and the CPU the rest. Ties go to the link, whose experts may stay.
fn quickest_split(share: f32, overhead: Overhead, misses: usize) -> usize {
    let time = |taken: usize| {
        let cpu = if taken == 0 { 0.0 } else { (1.0 - share) * (taken as f32 + overhead.cpu) };
        cpu.max(share * ((misses - taken) as f32 + overhead.link))
    };
    (0..=misses).min_by(|&a, &b| time(a).total_cmp(&time(b))).unwrap_or(0)
}

/// From the times for the same experts. Two sides that work at once should end together; otherwise the faster takes all.
fn best_share([link, cpu]: [Duration; 2], at_once: bool) -> f32 {
    if at_once { link.div_duration_f32(link + cpu) } else { f32::from(cpu < link) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lone_miss_goes_to_the_cpu_only_if_that_is_much_faster() {
        let splits = |share| [0, 1, 2, 3, 4, 10].map(|misses| quickest_split(share, STOPPING, misses));
        assert_eq!(splits(0.51), [0, 0, 1, 1, 2, 5]);
        assert_eq!(splits(0.75), [0, 1, 2, 2, 3, 8]);
        assert_eq!((splits(0.0), splits(1.0)), ([0; 6], [0, 1, 2, 3, 4, 10]));
    }

    #[test]
    fn a_step_that_runs_ahead_hides_more_misses_on_the_cpu_unless_that_is_slow() {
        let splits = |share| [0, 1, 2, 3, 4, 10].map(|misses| quickest_split(share, RUNNING_AHEAD, misses));
        assert_eq!([splits(0.57), splits(0.2)], [[0, 1, 2, 2, 3, 6], [0, 0, 0, 0, 1, 2]]);
    }

    #[test]
    fn the_faster_side_takes_more() {
        let share = |link, cpu, at_once| best_share([link, cpu].map(Duration::from_secs), at_once);
        assert_eq!(
            [share(3, 1, true), share(1, 3, true), share(3, 1, false), share(1, 3, false)],
            [0.75, 0.25, 1.0, 0.0]
        );
    }
}
