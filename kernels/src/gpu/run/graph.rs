//! Decode and draft steps as captured graphs. Their launches hold no token or position, so one serves every step of its
//! row count.
//!
//! A step stays many launches: on an H100 a barrier across the card takes 1.3 µs, and a nearly empty launch 0.8.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::launcher::Launcher;
use super::profile::{Mark, Timeline};
use crate::Result;
use crate::gpu::driver::Graph;
use crate::gpu::ops::{Pass, Step};
use crate::gpu::plan::{Program, Request};

pub struct Captured {
    /// The whole step, or its parts between waits for the host.
    pub segments: Vec<Graph>,
    /// What a profile needs of its launches, if they are timed.
    pub marks: Vec<Mark>,
}

/// Each is captured when it is first needed.
#[derive(Default)]
pub struct Graphs(HashMap<(Pass, usize), Captured>);

impl Graphs {
    /// With `runs_ahead`, the kernels do the waiting, and the step stays in one piece.
    pub fn get(
        &mut self,
        program: &mut Program,
        launcher: &mut Launcher,
        request: Request,
        runs_ahead: bool,
    ) -> Result<&Captured> {
        let vacant = match self.0.entry((request.pass, request.rows)) {
            Entry::Occupied(known) => return Ok(known.into_mut()),
            Entry::Vacant(vacant) => vacant,
        };
        let (mut steps, mut segments) = (program.steps(request)?.into_iter().peekable(), Vec::new());
        while steps.peek().is_some() {
            segments.push(launcher.driver.clone().capture(&mut || {
                for step in steps.by_ref() {
                    match step {
                        Step::Launch(launch) => launcher.launch(launch)?,
                        Step::Wait(_) if runs_ahead => {}
                        Step::Wait(wait) => {
                            launcher.note_wait(wait);
                            break;
                        }
                        Step::LaunchForCpuRows(_) => unreachable!("only a prompt has such a launch"),
                    }
                }
                Ok(())
            })?);
        }
        let marks = launcher.timeline.as_mut().map(Timeline::take_marks).unwrap_or_default();
        Ok(vacant.insert(Captured { segments, marks }))
    }
}
