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
            let mut watch = Watch { system, members, cpu_ms: HashMap::new(), busy_s: 0.0, last: None };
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
    /// That of all programs.
    busy_s: f64,
    last: Option<Instant>,
}

impl Watch {
    fn sample(&mut self, card: Sample) -> Sample {
        self.system.refresh_memory();
        let sample = Sample { commit_mib: commit_mib(&self.system), ..card };
        let Some(members) = &self.members else { return sample };
        let wanted = Members::refresh_kind().with_memory().with_cpu();
        self.system.refresh_processes_specifics(ProcessesToUpdate::All, true, wanted);

        let resident: u64 = members.among(&self.system).map(|process| process.memory()).sum();
        let ours = members.among(&self.system).chain(self.system.process(Pid::from_u32(std::process::id())));
        let cpu_ms: HashMap<Pid, u64> = ours.map(|process| (process.pid(), process.accumulated_cpu_time())).collect();
        let spent = |(pid, ms): (&Pid, &u64)| ms.saturating_sub(self.cpu_ms.get(pid).copied().unwrap_or(0));
        let our_s = cpu_ms.iter().map(spent).sum::<u64>() as f64 / 1e3;
        let seconds = self.last.replace(Instant::now()).map_or(0.0, |last| last.elapsed().as_secs_f64());
        let busy_s = self.busy_seconds(seconds);
        let others_s = busy_s - std::mem::replace(&mut self.busy_s, busy_s) - our_s;
        // Over a short time the system's ticks are too coarse.
        let other_load_cores = (seconds > 0.5).then(|| (others_s.max(0.0) / seconds * 100.0).round() / 100.0);
        self.cpu_ms = cpu_ms;
        Sample { ram_mib: (resident > 0).then_some(resident >> 20), other_load_cores, ..sample }
    }

    /// The processor time of all programs, from any fixed start. The last sample was `seconds` ago.
    #[cfg(not(windows))]
    fn busy_seconds(&mut self, seconds: f64) -> f64 {
        self.system.refresh_cpu_usage();
        self.busy_s + f64::from(self.system.global_cpu_usage()) / 100.0 * self.system.cpus().len() as f64 * seconds
    }

    /// There the library reads performance counters, which Wine lacks.
    #[cfg(windows)]
    fn busy_seconds(&mut self, _seconds: f64) -> f64 {
        let [mut idle, mut kernel, mut user] = [windows_sys::Win32::Foundation::FILETIME::default(); 3];
        // SAFETY: the out-pointers are to locals.
        unsafe { windows_sys::Win32::System::Threading::GetSystemTimes(&mut idle, &mut kernel, &mut user) };
        let [idle, kernel, user] = [idle, kernel, user]
            .map(|ticks| (u64::from(ticks.dwHighDateTime) << 32 | u64::from(ticks.dwLowDateTime)) as f64 / 1e7);
        // The kernel's time includes the idle time.
        kernel + user - idle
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
