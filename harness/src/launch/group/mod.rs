//! A server and all its descendants, as one thing that can be measured and ended.
//!
//! Each system has a container of its own, which also ends the group when the harness is killed: a process group led
//! by a guard, or a job object. A descendant that leaves the container is still known by a mark in its environment.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;

use std::time::{Duration, Instant};

use sysinfo::{Process, ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System, UpdateKind};

pub use system::{Group, guard};

/// The variable that marks a run's processes. Its value is random.
pub const MARK: &str = "STRATA_BENCH_RUN";

/// Tells a run's processes from all others.
#[derive(Clone, Debug)]
pub struct Members {
    mark: String,
    /// The guard that leads the process group, and is not a member itself.
    leader: Option<u32>,
}

impl Members {
    /// Those whose mark begins with this.
    pub fn marked(mark: &str) -> Self {
        Self { mark: format!("{MARK}={mark}"), leader: None }
    }

    /// What a [`System`] must have refreshed for [`Members::among`].
    pub fn refresh_kind() -> ProcessRefreshKind {
        ProcessRefreshKind::nothing().without_tasks().with_environ(UpdateKind::OnlyIfNotSet)
    }

    pub fn among<'a>(&self, system: &'a System) -> impl Iterator<Item = &'a Process> {
        system.processes().values().filter(|process| {
            let pid = process.pid().as_u32();
            let led = self.leader.is_some_and(|leader| pid != leader && system::is_led_by(pid, leader));
            let is_mark = |entry: &std::ffi::OsString| entry.as_encoded_bytes().starts_with(self.mark.as_bytes());
            process.status() != ProcessStatus::Zombie && (led || process.environ().iter().any(is_mark))
        })
    }

    /// Calls `each` on the members until none is left, and says whether that was within `patience`.
    fn outlast(&self, patience: Duration, each: impl Fn(&Process)) -> bool {
        let deadline = Instant::now() + patience;
        loop {
            let Ok(mut system) = System::new() else { return true };
            system.refresh_processes_specifics(ProcessesToUpdate::All, true, Self::refresh_kind());
            if self.among(&system).inspect(|process| each(process)).count() == 0 {
                return true;
            }
            if Instant::now() > deadline {
                return false;
            }
            std::thread::sleep(Duration::from_millis(25));
        }
    }

    /// Returns when they are gone. Unpinning tens of gigabytes takes a while.
    pub fn kill(&self) {
        self.outlast(Duration::from_secs(120), |process| _ = process.kill());
    }
}
