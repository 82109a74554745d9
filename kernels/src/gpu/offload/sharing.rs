//! The CPU's part of a decode step's misses, and the measurement that sizes it.

use std::time::{Duration, Instant};

use super::host_experts::HostExperts;
use crate::Result;
use crate::backend::Offload;
use crate::cpu::{Assignment, ExpertLayer, ExpertWorkers};
use crate::gpu::driver::{Address, Driver, Stream};

/// About as many as a layer misses in one step.
const TRIAL_EXPERTS: usize = 3;
const TRIAL_ROUNDS: usize = 5;

/// What each side takes beside its misses, in its own time for one.
#[derive(Clone, Copy)]
struct Overhead {
    link: f32,
    cpu: f32,
}

/// The card multiplies its experts after the link has brought them, while the CPU still works. Of 0.05, 0.35 and 0.7,
/// the second was the fastest on an H100, at Q2_0 and at IQ3_S.
const RUNNING_AHEAD: Overhead = Overhead { link: 0.35, cpu: 0.0 };
/// The card goes on only once the CPU has finished.
const STOPPING: Overhead = Overhead { link: 0.0, cpu: 0.5 };

/// What an expert takes the CPU, beside what it takes the link.
#[derive(Clone, Copy)]
struct Costs {
    /// The link takes this share of some time, and the CPU the rest.
    share: f32,
    /// The part of the CPU's time that is left if it has read the expert ahead.
    warm: f32,
    /// From RAM; zero if it was not measured.
    cold_time: Duration,
}

pub struct Sharing {
    workers: ExpertWorkers,
    /// Formats differ in what they cost the CPU.
    layers: Vec<(ExpertLayer, Costs)>,
    /// If the costs were measured.
    overhead: Option<Overhead>,
    /// The next layer's experts that the CPU reads ahead, in order, and since when.
    warm: Vec<usize>,
    reading_since: Instant,
}

impl Sharing {
    /// # Safety
    /// `spare` has room for any one expert, and nothing uses it.
    pub unsafe fn new(
        offload: &Offload,
        runs_ahead: bool,
        hosts: &[HostExperts],
        layers: Vec<ExpertLayer>,
        driver: &dyn Driver,
        spare: Address,
    ) -> Result<Sharing> {
        let mut workers = ExpertWorkers::new(offload.threads, offload.pool_tasks)?;
        if let Some(share) = offload.cpu_share {
            let layers = layers
                .into_iter()
                .map(|layer| (layer, Costs { share, warm: 1.0, cold_time: Duration::ZERO }))
                .collect();
            return Ok(Sharing { workers, layers, overhead: None, warm: Vec::new(), reading_since: Instant::now() });
        }
        // Each layer's best times: on the link, on the CPU, and there again. Every round takes other experts, which no cache holds.
        let mut best = vec![[Duration::MAX; 3]; hosts.len()];
        for round in 0..TRIAL_ROUNDS {
            for ((host, layer), best) in hosts.iter().zip(&layers).zip(&mut best) {
                let experts = (round * TRIAL_EXPERTS..).take(TRIAL_EXPERTS).map(|index| index % host.shape.experts);
                let start = Instant::now();
                // SAFETY: the caller vouches for `spare`.
                unsafe {
                    host.send(driver, Stream::Compute, &experts.clone().map(|at| (at, spare)).collect::<Vec<_>>())?
                };
                driver.synchronize()?;
                let link = start.elapsed();

                let work: Vec<_> = experts.map(|expert| Assignment { expert, token: 0, weight: 1.0 }).collect();
                let (input, mut output) = (vec![1.0; host.stacks.gate.columns], vec![0.0; host.stacks.down.rows]);
                let [cold, warm] = [(); 2].map(|()| {
                    let start = Instant::now();
                    workers.run(layer, &input, &work, &mut output, || {});
                    start.elapsed()
                });
                *best = [best[0].min(link), best[1].min(cold), best[2].min(warm)];
            }
        }
        let bytes = hosts.iter().map(|host| TRIAL_EXPERTS * host.shape.bytes).sum::<usize>() as f64;
        let rate = |side: usize| bytes / best.iter().map(|best| best[side].as_nanos() as f64).sum::<f64>();
        let costs = hosts.iter().zip(&best).map(|(host, &[link, cold, warm])| Costs {
            share: best_share([link, cold], host.is_pinned()),
            warm: warm.div_duration_f32(cold).min(1.0),
            cold_time: cold / TRIAL_EXPERTS as u32,
        });
        let percent = 100.0 * costs.clone().map(|costs| costs.share).sum::<f32>() / hosts.len() as f32;
        let [link, cold, warm] = [0, 1, 2].map(rate);
        tracing::info!(
            "experts: the link moves {link:.1} GB/s, the CPU multiplies {cold:.1} GB/s ({warm:.1} from its caches) and takes about {percent:.0}% of misses"
        );
        let overhead = Some(if runs_ahead { RUNNING_AHEAD } else { STOPPING });
        Ok(Sharing {
            workers,
            layers: layers.into_iter().zip(costs).collect(),
            overhead,
            warm: Vec::new(),
            reading_since: Instant::now(),
        })
    }

    /// Takes the CPU's part out of a layer's misses, which come hottest first, as of the step before: those that it has read ahead, then the
    /// coldest. The link keeps the hottest, since those may stay.
    pub fn take(&mut self, layer: usize, misses: &mut Vec<usize>) -> Vec<usize> {
        let (costs, count) = (self.layers[layer].1, misses.len());
        self.warm.truncate(self.reading_since.elapsed().div_duration_f32(costs.cold_time).round() as usize);
        misses.sort_by_key(|expert| self.warm.contains(expert));
        let warm = misses.iter().filter(|expert| self.warm.contains(expert)).count();
        let taken = match self.overhead {
            Some(overhead) => quickest_split(costs, overhead, count, warm),
            None => (costs.share * count as f32).round() as usize,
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
        self.workers.run(&self.layers[layer].0, inputs, work, results, meanwhile)
    }

    /// Has the CPU read ahead what the next layer may miss, the likeliest first.
    pub fn expect(&mut self, layer: usize, absent: impl Iterator<Item = usize>) {
        self.warm.clear();
        for expert in absent {
            if !self.warm.contains(&expert) {
                self.warm.push(expert);
            }
        }
        let count = self.workers.read_ahead(&self.layers[layer].0, &self.warm);
        self.warm.truncate(count);
        self.reading_since = Instant::now();
    }
}

/// How many of the misses the CPU takes, of which it has read the first `warm`. Ties go to the link, whose experts may stay.
fn quickest_split(costs: Costs, overhead: Overhead, misses: usize, warm: usize) -> usize {
    let time = |taken: usize| {
        let experts = taken as f32 - (1.0 - costs.warm) * warm.min(taken) as f32;
        let cpu = if taken == 0 { 0.0 } else { (1.0 - costs.share) * (experts + overhead.cpu) };
        cpu.max(costs.share * ((misses - taken) as f32 + overhead.link))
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

    fn costs(share: f32) -> Costs {
        Costs { share, warm: 0.25, cold_time: Duration::ZERO }
    }

    #[test]
    fn a_lone_miss_goes_to_the_cpu_only_if_that_is_much_faster() {
        let splits = |share| [0, 1, 2, 3, 4, 10].map(|misses| quickest_split(costs(share), STOPPING, misses, 0));
        assert_eq!(splits(0.51), [0, 0, 1, 1, 2, 5]);
        assert_eq!(splits(0.75), [0, 1, 2, 2, 3, 8]);
        assert_eq!((splits(0.0), splits(1.0)), ([0; 6], [0, 1, 2, 3, 4, 10]));
    }

    #[test]
    fn a_step_that_runs_ahead_hides_more_misses_on_the_cpu_unless_that_is_slow() {
        let splits = |share| [0, 1, 2, 3, 4, 10].map(|misses| quickest_split(costs(share), RUNNING_AHEAD, misses, 0));
        assert_eq!([splits(0.57), splits(0.2)], [[0, 1, 1, 2, 3, 6], [0, 0, 0, 0, 1, 2]]);
    }

    #[test]
    fn experts_that_were_read_ahead_leave_the_cpu_time_for_more() {
        let split = |warm| quickest_split(costs(0.5), RUNNING_AHEAD, 6, warm);
        assert_eq!([0, 2, 4].map(split), [3, 4, 5]);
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
