//! A process group, led by a guard that kills it when the harness's end of a pipe closes.
//!
//! The guard is not reaped before the last signal is sent, so the group's id cannot pass to a stranger.

use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::{Pid, getpgid};

use super::{MARK, Members};
use crate::launch::GUARD_ROLE;

/// How long a server has to leave by itself.
const GRACE: Duration = Duration::from_secs(5);

/// Dropping it ends every member.
pub struct Group {
    guard: Child,
    child: Child,
    members: Members,
}

impl Group {
    pub fn spawn(mut command: Command, mark: &str) -> Result<Self> {
        // This link still runs after a build has replaced the file.
        let own = if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
        let mut guard = Command::new(own);
        guard.args([GUARD_ROLE, mark]).process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut guard = guard.stderr(Stdio::null()).spawn().context("starting the server's guard")?;
        guard.stdout.take().context("the guard's pipe")?.read_exact(&mut [0]).context("the server's guard died")?;

        let members = Members { leader: Some(guard.id()), ..Members::marked(mark) };
        match command.env(MARK, mark).process_group(guard.id().cast_signed()).spawn() {
            Ok(child) => Ok(Self { guard, child, members }),
            Err(error) => {
                guard.wait()?;
                Err(error.into())
            }
        }
    }

    pub fn members(&self) -> &Members {
        &self.members
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let group = Pid::from_raw(self.guard.id().cast_signed());
        let _ = killpg(group, Signal::SIGTERM);
        self.members.end(GRACE);
        let _ = killpg(group, Signal::SIGKILL);
        let _ = (self.child.wait(), self.guard.wait());
    }
}

pub fn is_led_by(pid: u32, leader: u32) -> bool {
    getpgid(Some(Pid::from_raw(pid.cast_signed()))).is_ok_and(|group| group.as_raw() == leader.cast_signed())
}

/// The guard's whole life.
pub fn guard() -> ExitCode {
    let Some(mark) = std::env::args().nth(2).filter(|_| is_led_by(std::process::id(), std::process::id())) else {
        return ExitCode::FAILURE;
    };
    let _ = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP].into_iter().collect::<SigSet>().thread_block();
    let _ = std::io::stdout().write_all(b"\n");
    let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
    Members { leader: Some(std::process::id()), ..Members::marked(&mark) }.kill();
    ExitCode::SUCCESS
}
