//! Samples memory, the card and other load during a boot, on a thread of its own.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use sysinfo::{Pid, ProcessesToUpdate, System};

use super::{Cards, Members};
use crate::record::Sample;

/// Dropping it takes a last sample.
pub struct Sampler {
    /// Each message asks for a sample, and is dropped once that is taken.
    running: Option<(Sender<Sender<()>>, JoinHandle<()>)>,
}

impl Sampler {
    /// `members` is `None` for a server that the harness did not start.
    pub fn start(cards: Arc<Cards>, members: Option<Members>, mut each: impl FnMut(Sample) + Send + 'static) -> Self {
        let (ask, asked) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            let Ok(system) = System::new() else { return };
            let mut watch = Watch { system, members, cpu_ms: HashMap::new(), last: None };
            let (began, mut wake) = (Instant::now(), Err(RecvTimeoutError::Timeout));
            loop {
                each(watch.sample(cards.sample()));
                if matches!(wake, Err(RecvTimeoutError::Disconnected)) {
                    return;
                }
                drop(wake);
                // Often enough for a short boot, and few enough lines for a long one.
                let pause = (began.elapsed() / 20).clamp(Duration::from_secs(1), Duration::from_secs(10));
                wake = asked.recv_timeout(pause);
            }
        });
        Self { running: Some((ask, thread)) }
    }

    /// Returns once a sample has been taken.
    pub fn sample_now(&self) {
        let (taking, taken) = mpsc::channel();
        if self.running.as_ref().is_some_and(|(ask, _)| ask.send(taking).is_ok()) {
            let _ = taken.recv();
        }
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        if let Some((ask, thread)) = self.running.take() {
            drop(ask);
            let _ = thread.join();
        }
    }
}

struct Watch {
    system: System,
    members: Option<Members>,
    /// The processor time of the members and the harness at the last sample.
    cpu_ms: HashMap<Pid, u64>,
    last: Option<Instant>,
}

impl Watch {
    fn sample(&mut self, card: Sample) -> Sample {
        self.system.refresh_memory();
        let sample = Sample { commit_mib: commit_mib(&self.system), ..card };
        let Some(members) = &self.members else { return sample };
        self.system.refresh_cpu_usage();
        let wanted = Members::refresh_kind().with_memory().with_cpu();
        self.system.refresh_processes_specifics(ProcessesToUpdate::All, true, wanted);

        let resident: u64 = members.among(&self.system).map(|process| process.memory()).sum();
        let ours = members.among(&self.system).chain(self.system.process(Pid::from_u32(std::process::id())));
        let cpu_ms: HashMap<Pid, u64> = ours.map(|process| (process.pid(), process.accumulated_cpu_time())).collect();
        let spent = |(pid, ms): (&Pid, &u64)| ms.saturating_sub(self.cpu_ms.get(pid).copied().unwrap_or(0));
        let our_s = cpu_ms.iter().map(spent).sum::<u64>() as f64 / 1e3;
        let busy_cores = f64::from(self.system.global_cpu_usage()) / 100.0 * self.system.cpus().len() as f64;
        // Over a short time the system's ticks are too coarse.
        let seconds = self.last.replace(Instant::now()).map(|last| last.elapsed().as_secs_f64()).filter(|s| *s > 0.5);
        let other_load_cores = seconds.map(|seconds| ((busy_cores - our_s / seconds).max(0.0) * 100.0).round() / 100.0);
        self.cpu_ms = cpu_ms;
        Sample { ram_mib: (resident > 0).then_some(resident >> 20), other_load_cores, ..sample }
    }
}

fn commit_mib(system: &System) -> Option<u64> {
    if cfg!(windows) {
        // There the library's swap is what is committed beyond the RAM, so a smaller commit is unknown.
        return (system.used_swap() > 0).then(|| (system.total_memory() + system.used_swap()) >> 20);
    }
    let facts = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kib = facts.lines().find_map(|line| line.strip_prefix("Committed_AS:"))?.trim_end_matches("kB").trim();
    kib.parse::<u64>().ok().map(|kib| kib >> 10).filter(|&mib| mib > 0)
}
