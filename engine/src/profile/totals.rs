//! Sums recordings by stage and by kernel. The sums' size does not depend on how many steps they cover.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use strata_kernels::backend::{Stage, Traffic, Work};

use super::recording::{Phase, Recording};

/// A device's measured limits.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Peaks {
    pub memory_bytes_per_s: f64,
    pub matmul_operations_per_s: f64,
    /// From pinned RAM to a card.
    pub link_bytes_per_s: Option<f64>,
}

/// The totals of one prompt and of the decode after it.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    pub prompt: Totals,
    pub decode: Totals,
}

impl Default for Profile {
    fn default() -> Profile {
        Profile { prompt: Totals::new(Phase::Prompt), decode: Totals::new(Phase::Decode) }
    }
}

impl Profile {
    pub fn add(&mut self, phase: Phase, recording: &Recording) {
        match phase {
            Phase::Prompt => self.prompt.add(recording),
            Phase::Decode => self.decode.add(recording),
        }
    }

    /// The stages of both phases, as a reply gives them. A server has not measured its device's limits.
    pub fn stages(&self) -> Vec<Entry> {
        [self.prompt.stages(None), self.decode.stages(None)].concat()
    }
}

/// All the steps of one phase.
#[derive(Clone, Debug, PartialEq)]
pub struct Totals {
    pub phase: Phase,
    pub steps: usize,
    /// The steps' wall time, without `profiler`. The stages add up to it.
    pub time: Duration,
    /// The time that reading the timers back took.
    pub profiler: Duration,
    /// The time of all lookups in the n-gram table, whether or not the device waited for them.
    pub lookups: Duration,
    pub traffic: Option<Traffic>,
    /// By stage and kernel. Waits have an empty name.
    sums: BTreeMap<(Stage, &'static str), Sum>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Sum {
    time: Duration,
    calls: usize,
    work: Work,
}

impl Sum {
    fn add(&mut self, other: Sum) {
        *self = Sum { time: self.time + other.time, calls: self.calls + other.calls, work: self.work + other.work };
    }
}

/// A stage, or one kernel of a stage. Its figures are for the whole prompt, or for the mean decode step.
#[derive(Clone, Debug, Serialize)]
pub struct Entry {
    pub phase: Phase,
    pub stage: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kernel: Option<&'static str>,
    pub ms: f64,
    /// The time over all steps of the phase.
    pub total_ms: f64,
    /// The fraction of the phase's time.
    pub share: f64,
    pub calls: f64,
    pub bytes: f64,
    pub operations: f64,
    /// The least time that the device's limits allow for this work, over the time that it took.
    pub limit_share: Option<f64>,
    /// The limit that allows the least: `memory` or `matmul`.
    pub limit: Option<&'static str>,
}

impl Totals {
    fn new(phase: Phase) -> Totals {
        let zero = Duration::ZERO;
        Totals { phase, steps: 0, time: zero, profiler: zero, lookups: zero, traffic: None, sums: BTreeMap::new() }
    }

    fn add(&mut self, recording: &Recording) {
        let mut idle = recording.wall.end - recording.wall.start;
        for span in &recording.spans {
            idle = idle.saturating_sub(span.time);
            if span.stage == Stage::Profiler {
                self.profiler += span.time;
            } else {
                let calls = usize::from(!span.kernel.is_empty());
                self.count(span.stage, span.kernel, Sum { time: span.time, calls, work: span.work });
            }
        }
        self.count(Stage::Idle, "", Sum { time: idle, ..Sum::default() });
        self.steps += 1;
        self.lookups += recording.lookups.iter().map(|lookup| lookup.end - lookup.start).sum::<Duration>();
        // A wait that could have happened is listed even if it took no time.
        if !recording.lookups.is_empty() {
            self.count(Stage::NgramTable, "", Sum::default());
        }
        if let Some(traffic) = recording.traffic {
            *self.traffic.get_or_insert_default() += traffic;
            self.count(Stage::Link, "", Sum::default());
            self.count(Stage::CpuExperts, "", Sum::default());
        }
    }

    fn count(&mut self, stage: Stage, kernel: &'static str, sum: Sum) {
        self.time += sum.time;
        self.sums.entry((stage, kernel)).or_default().add(sum);
    }

    /// Turns a total over all steps into a figure for the whole prompt, or for the mean decode step.
    pub fn reported(&self, total: f64) -> f64 {
        if self.phase == Phase::Decode { total / self.steps as f64 } else { total }
    }

    /// [`Totals::reported`] for a time, in milliseconds.
    pub fn reported_ms(&self, total: Duration) -> f64 {
        self.reported(total.as_secs_f64() * 1e3)
    }

    /// The longest comes first.
    pub fn stages(&self, peaks: Option<&Peaks>) -> Vec<Entry> {
        let mut stages = BTreeMap::<Stage, Sum>::new();
        self.sums.iter().for_each(|(&(stage, _), &sum)| stages.entry(stage).or_default().add(sum));
        self.entries(stages.into_iter().map(|(stage, sum)| (stage, None, sum)).collect(), peaks)
    }

    /// The longest comes first. Waits are no kernels, and are left out.
    pub fn kernels(&self, peaks: Option<&Peaks>) -> Vec<Entry> {
        let kernels = self.sums.iter().filter(|((_, kernel), _)| !kernel.is_empty());
        self.entries(kernels.map(|(&(stage, kernel), &sum)| (stage, Some(kernel), sum)).collect(), peaks)
    }

    fn entries(&self, mut sums: Vec<(Stage, Option<&'static str>, Sum)>, peaks: Option<&Peaks>) -> Vec<Entry> {
        sums.sort_by_key(|(.., sum)| Reverse(sum.time));
        let entry = |(stage, kernel, Sum { time, calls, work }): (Stage, _, _)| {
            let bound = peaks.filter(|_| work != Work::default() && !time.is_zero()).map(|peaks| {
                let memory = work.bytes / peaks.memory_bytes_per_s;
                let matmul = work.operations / peaks.matmul_operations_per_s;
                (memory.max(matmul) / time.as_secs_f64(), if memory >= matmul { "memory" } else { "matmul" })
            });
            let (limit_share, limit) = bound.unzip();
            Entry {
                phase: self.phase,
                stage: stage.name(),
                kernel,
                ms: self.reported_ms(time),
                total_ms: time.as_secs_f64() * 1e3,
                share: time.div_duration_f64(self.time),
                calls: self.reported(calls as f64),
                bytes: self.reported(work.bytes),
                operations: self.reported(work.operations),
                limit_share,
                limit,
            }
        };
        sums.into_iter().map(entry).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_is_what_is_left_of_the_wall_time_without_the_profiler_and_decode_is_per_step() {
        use Stage::{Attention, Idle, Link, Profiler};
        let spans = [
            (Attention, "append", 2..3),
            (Idle, "", 3..4),
            (Attention, "flash", 4..11),
            (Link, "", 11..15),
            (Profiler, "", 15..19),
        ];
        let (step, mut profile) = (Recording::made_up(20, &spans, &[]), Profile::default());
        [Phase::Prompt, Phase::Decode].repeat(2).into_iter().for_each(|phase| profile.add(phase, &step));
        let times = |entries: Vec<Entry>| {
            Vec::from_iter(entries.iter().map(|entry| (entry.kernel.unwrap_or(entry.stage), entry.ms)))
        };
        assert_eq!(times(profile.prompt.stages(None)), [("attention", 16.0), ("link", 8.0), ("idle", 8.0)]);
        assert_eq!(times(profile.decode.stages(None)), [("attention", 8.0), ("link", 4.0), ("idle", 4.0)]);
        assert_eq!(times(profile.decode.kernels(None)), [("flash", 7.0), ("append", 1.0)]);
        assert_eq!((profile.decode.time.as_millis(), profile.decode.profiler.as_millis()), (32, 8));

        let peaks = Peaks { memory_bytes_per_s: 1e9, matmul_operations_per_s: 1e12, link_bytes_per_s: None };
        let attention = &profile.decode.stages(Some(&peaks))[0];
        assert_eq!((attention.share, attention.calls, attention.bytes), (0.5, 2.0, 2e6));
        assert_eq!((attention.limit_share, attention.limit), (Some(0.25), Some("memory")));
    }
}
