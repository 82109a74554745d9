//! Launches steps as they are planned. Prompts run this way, since their launches depend on the position.

use super::launcher::Launcher;
use crate::Result;
use crate::gpu::offload::ExpertCache;
use crate::gpu::ops::{Step, Wait};

pub struct Eager<'a> {
    pub launcher: &'a mut Launcher,
    pub cache: Option<&'a mut ExpertCache>,
    pub tokens: usize,
    /// Sends what [`Wait::HostRows`] stands for.
    pub send_rows: &'a mut dyn FnMut() -> Result<()>,
}

impl Eager<'_> {
    pub fn run(&mut self, plan: impl Iterator<Item = Result<Vec<Step>>>) -> Result<()> {
        plan.into_iter().try_for_each(|steps| steps?.into_iter().try_for_each(|step| self.step(step)))
    }

    fn step(&mut self, step: Step) -> Result<()> {
        let tokens = self.tokens;
        match step {
            Step::Launch(launch) => self.launcher.launch(launch),
            Step::LaunchForCpuRows(mut launch) => {
                launch.shape.grid[0] = self.cache().cpu_rows() as u32;
                if launch.shape.grid[0] == 0 { Ok(()) } else { self.launcher.launch(launch) }
            }
            Step::Wait(wait) => {
                self.launcher.note_wait(wait);
                match wait {
                    Wait::HostRows => (self.send_rows)(),
                    Wait::Routed(layer) => self.cache().divide_layer(layer, tokens),
                    Wait::Given(layer) => self.cache().supply_layer(layer, tokens),
                    Wait::Multiplied(layer) => self.cache().leave_layer(layer, tokens),
                }
            }
        }
    }

    fn cache(&mut self) -> &mut ExpertCache {
        self.cache.as_mut().expect("only a plan for an expert cache has this step")
    }
}
