//! A job object, which Windows ends when the harness's handle to it closes.

use std::process::{Command, ExitCode, ExitStatus};

use anyhow::Result;
use process_wrap::tokio::{ChildWrapper, CommandWrap, JobObject, KillOnDrop};

use super::{MARK, Members};

/// Dropping it ends every member.
pub struct Group {
    child: Box<dyn ChildWrapper>,
    members: Members,
}

impl Group {
    pub fn spawn(mut command: Command, mark: &str) -> Result<Self> {
        command.env(MARK, mark);
        let child =
            CommandWrap::from(tokio::process::Command::from(command)).wrap(KillOnDrop).wrap(JobObject).spawn()?;
        Ok(Self { child, members: Members::marked(mark) })
    }

    pub fn members(&self) -> &Members {
        &self.members
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.inner_mut().try_wait().ok().flatten()
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let _ = self.child.start_kill();
        self.members.kill();
    }
}

pub fn is_led_by(_pid: u32, _leader: u32) -> bool {
    false
}

/// A job object needs no guard.
pub fn guard() -> ExitCode {
    ExitCode::FAILURE
}
