//! The CPU's part of a decode step's misses.

use std::time::{Duration, Instant};

use super::calibration::{Calibration, Costs};
use crate::Result;
use crate::backend::Offload;
use crate::cpu::{Assignment, ExpertLayer, ExpertWorkers};

/// What each side takes beside its misses, in its own time for one.
#[derive(Clone, Copy)]
struct Overhead {
    link: f32,
    cpu: f32,
}

/// The card multiplies its experts after the link has brought them, while the CPU still works. The value is the
/// fastest of three on an H100, at Q2_0 and at IQ3_S.
const RUNNING_AHEAD: Overhead = Overhead { link: 0.35, cpu: 0.0 };
/// The card goes on only once the CPU has finished.
const STOPPING: Overhead = Overhead { link: 0.0, cpu: 0.5 };

/// What an expert takes the CPU, beside what it takes the link.
#[derive(Clone, Copy)]
struct Balance {
    /// The link takes this share of some time, and the CPU the rest.
    share: f32,
    /// The part of the CPU's time that is left if it has read the expert ahead.
    warm: f32,
    /// From RAM; zero if it was not measured.
    cold_time: Duration,
}

impl Balance {
    /// Two sides that work at once should end together; otherwise the faster takes all.
    fn of(&Costs { link_alone: link, cpu_cold: cpu, cpu_warm, at_once, .. }: &Costs) -> Balance {
        let share = if at_once { link / (link + cpu) } else { f32::from(cpu < link) };
        Balance { share, warm: (cpu_warm / cpu).min(1.0), cold_time: Duration::from_secs_f32(cpu) }
    }
}

pub struct Sharing {
    workers: ExpertWorkers,
    /// Formats differ in what they cost the CPU.
    layers: Vec<(ExpertLayer, Balance)>,
    /// If the costs were measured.
    overhead: Option<Overhead>,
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
        let mut workers = ExpertWorkers::new(offload.threads, offload.pool_tasks)?;
        let balances = match offload.cpu_share {
            Some(share) => vec![Balance { share, warm: 1.0, cold_time: Duration::ZERO }; layers.len()],
            None => {
                calibration.measure_decode(&mut workers)?;
                let balances: Vec<_> = calibration.costs.iter().map(Balance::of).collect();
                let percent = 100.0 * balances.iter().map(|balance| balance.share).sum::<f32>() / layers.len() as f32;
                let [link, cold, warm] = calibration.decode_rates();
                tracing::info!(
                    "experts: the link moves {link:.1} GB/s, the CPU multiplies {cold:.1} GB/s ({warm:.1} from its caches) and takes about {percent:.0}% of misses"
                );
                balances
            }
        };
        let overhead = offload.cpu_share.is_none().then_some(if runs_ahead { RUNNING_AHEAD } else { STOPPING });
        let layers = layers.iter().cloned().zip(balances).collect();
        Ok(Sharing { workers, layers, overhead, warm: Vec::new(), reading_since: Instant::now() })
    }

    /// Takes the CPU's part out of a layer's misses, which come hottest first, as of the step before: those that it has read ahead, then the
    /// coldest. The link keeps the hottest, since those may stay.
    pub fn take(&mut self, layer: usize, misses: &mut Vec<usize>) -> Vec<usize> {
        let (balance, count) = (self.layers[layer].1, misses.len());
        self.warm.truncate(self.reading_since.elapsed().div_duration_f32(balance.cold_time).round() as usize);
        misses.sort_by_key(|expert| self.warm.contains(expert));
        let warm = misses.iter().filter(|expert| self.warm.contains(expert)).count();
        let taken = match self.overhead {
            Some(overhead) => quickest_split(balance, overhead, count, warm),
            None => (balance.share * count as f32).round() as usize,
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
fn quickest_split(balance: Balance, overhead: Overhead, misses: usize, warm: usize) -> usize {
    let time = |taken: usize| {
        let experts = taken as f32 - (1.0 - balance.warm) * warm.min(taken) as f32;
        let cpu = if taken == 0 { 0.0 } else { (1.0 - balance.share) * (experts + overhead.cpu) };
        cpu.max(balance.share * ((misses - taken) as f32 + overhead.link))
    };
    (0..=misses).min_by(|&a, &b| time(a).total_cmp(&time(b))).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn balance(share: f32) -> Balance {
        Balance { share, warm: 0.25, cold_time: Duration::ZERO }
    }

    #[test]
    fn a_lone_miss_goes_to_the_cpu_only_if_that_is_much_faster() {
        let splits = |share| [0, 1, 2, 3, 4, 10].map(|misses| quickest_split(balance(share), STOPPING, misses, 0));
        assert_eq!(splits(0.51), [0, 0, 1, 1, 2, 5]);
        assert_eq!(splits(0.75), [0, 1, 2, 2, 3, 8]);
        assert_eq!((splits(0.0), splits(1.0)), ([0; 6], [0, 1, 2, 3, 4, 10]));
    }

    #[test]
    fn a_step_that_runs_ahead_hides_more_misses_on_the_cpu_unless_that_is_slow() {
        let splits = |share| [0, 1, 2, 3, 4, 10].map(|misses| quickest_split(balance(share), RUNNING_AHEAD, misses, 0));
        assert_eq!([splits(0.57), splits(0.2)], [[0, 1, 1, 2, 3, 6], [0, 0, 0, 0, 1, 2]]);
    }

    #[test]
    fn experts_that_were_read_ahead_leave_the_cpu_time_for_more() {
        let split = |warm| quickest_split(balance(0.5), RUNNING_AHEAD, 6, warm);
        assert_eq!([0, 2, 4].map(split), [3, 4, 5]);
    }

    #[test]
    fn the_faster_side_takes_more() {
        let share = |link: u8, cpu: u8, at_once| {
            Balance::of(&Costs { link_alone: link.into(), cpu_cold: cpu.into(), at_once, ..Costs::default() }).share
        };
        assert_eq!(
            [share(3, 1, true), share(1, 3, true), share(3, 1, false), share(1, 3, false)],
            [0.75, 0.25, 1.0, 0.0]
        );
    }
}
