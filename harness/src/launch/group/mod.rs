//! A server and all its descendants, as one thing that can be measured and ended.
//!
//! Each system has a container of its own, which also ends the group when the harness is killed: a process group led
//! by a guard, or a job object. A descendant that leaves the container is still known by a mark in its environment.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;

use std::time::{Duration, Instant};

use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System, UpdateKind};

pub use system::{Group, guard};

/// The variable that marks a run's processes. Its value is random.
pub const MARK: &str = "STRATA_BENCH_RUN";

/// The longest wait for a process that was killed. Unpinning tens of gigabytes takes a while.
const DYING: Duration = Duration::from_secs(120);

/// A process's id and its start time, since ids are reused.
type Identity = (Pid, u64);

/// Tells a run's processes from all others.
#[derive(Clone, Debug)]
pub struct Members {
    mark: String,
    /// The guard that leads the process group, and is not a member itself.
    leader: Option<u32>,
}

impl Members {
    /// The processes whose mark begins with `mark`.
    pub fn marked(mark: &str) -> Self {
        Self { mark: format!("{MARK}={mark}"), leader: None }
    }

    /// What a [`System`] must have refreshed for [`Members::among`].
    pub fn refresh_kind() -> ProcessRefreshKind {
        ProcessRefreshKind::nothing().without_tasks().with_environ(UpdateKind::OnlyIfNotSet)
    }

    pub fn among<'a>(&self, system: &'a System) -> impl Iterator<Item = &'a Process> {
        system.processes().values().filter(|process| self.includes(process) && is_alive(process))
    }

    fn includes(&self, process: &Process) -> bool {
        let pid = process.pid().as_u32();
        let led = self.leader.is_some_and(|leader| pid != leader && system::is_led_by(pid, leader));
        let is_mark = |entry: &std::ffi::OsString| entry.as_encoded_bytes().starts_with(self.mark.as_bytes());
        led || process.environ().iter().any(is_mark)
    }

    /// Calls `each` on the live members, and returns them. Those that were `known` are members still, since a dying
    /// process loses its environment before it has freed its memory.
    fn visit(&self, known: &[Identity], each: impl Fn(&Process)) -> Vec<Identity> {
        let Ok(mut system) = System::new() else { return Vec::new() };
        system.refresh_processes_specifics(ProcessesToUpdate::All, true, Self::refresh_kind());
        let identity = |process: &Process| (process.pid(), process.start_time());
        let members = system.processes().values().filter(|one| known.contains(&identity(one)) || self.includes(one));
        members.filter(|process| is_alive(process)).inspect(|process| each(process)).map(identity).collect()
    }

    /// Kills those that are left after `grace`, and returns when all are gone.
    fn end(&self, grace: Duration) {
        let (began, mut known) = (Instant::now(), Vec::new());
        loop {
            known = self.visit(&known, |process| {
                if began.elapsed() >= grace {
                    process.kill();
                }
            });
            if known.is_empty() || began.elapsed() > grace + DYING {
                return;
            }
            std::thread::sleep(Duration::from_millis(25));
        }
    }

    /// Ends every member, and returns when all are gone.
    pub fn kill(&self) {
        self.end(Duration::ZERO);
    }
}

/// Linux shows a zombie once the first thread has ended, while the others may still run or free memory.
fn is_alive(process: &Process) -> bool {
    let threads = || std::fs::read_dir(format!("/proc/{}/task", process.pid())).map_or(0, Iterator::count);
    process.status() != ProcessStatus::Zombie || threads() > 1
}

#[cfg(all(test, unix))]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_member_that_loses_its_mark_is_followed_until_it_has_ended() {
        let mark = format!("{:016x}", fastrand::u64(..));
        let mut command = Command::new("sh");
        command.args(["-c", "echo; read _; exec env -i /bin/sh -c 'echo; read _'"]).env(MARK, &mark);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let members = Members::marked(&mark);
        lines.next().unwrap().unwrap();
        let known = members.visit(&[], |_| {});
        assert_eq!(known.iter().map(|(pid, _)| pid.as_u32()).collect::<Vec<_>>(), [child.id()]);

        child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
        lines.next().unwrap().unwrap();
        assert_eq!((members.visit(&[], |_| {}), members.visit(&known, |_| {})), (vec![], known.clone()));
        child.wait().unwrap();
        assert_eq!(members.visit(&known, |_| {}), []);
    }
}
