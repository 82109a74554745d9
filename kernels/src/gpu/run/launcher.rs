//! The kernels that are loaded on a card, and the one place that launches them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::profile::Timeline;
use crate::Result;
use crate::gpu::driver::{Driver, Function};
use crate::gpu::jit::{Toolchain, Variant};
use crate::gpu::ops::{Launch, Wait};

pub struct Launcher {
    pub driver: Arc<dyn Driver>,
    toolchain: Toolchain,
    functions: HashMap<Variant, Vec<Function>>,
    /// If the kernels are timed ones.
    pub timeline: Option<Timeline>,
}

impl Launcher {
    pub fn load(driver: Arc<dyn Driver>, toolchain: Toolchain, variants: HashSet<Variant>) -> Result<Launcher> {
        let timeline = toolchain.timed.then(|| Timeline::new(&*driver)).transpose()?;
        let mut launcher = Launcher { driver, toolchain, functions: HashMap::new(), timeline };
        for (variant, built) in launcher.toolchain.build_all(variants)? {
            launcher.add(variant, &built.code)?;
        }
        Ok(launcher)
    }

    /// The same kernels, built to note their start and their end.
    pub fn timed(&self) -> Result<Launcher> {
        let toolchain = Toolchain { timed: true, ..self.toolchain.clone() };
        Launcher::load(self.driver.clone(), toolchain, self.functions.keys().cloned().collect())
    }

    fn add(&mut self, variant: Variant, code: &[u8]) -> Result<()> {
        let module = self.driver.load_module(code)?;
        let functions = variant.family.entries.iter().map(|entry| self.driver.function(module, entry.name));
        self.functions.insert(variant, functions.collect::<Result<_>>()?);
        Ok(())
    }

    pub fn launch(&mut self, mut launch: Launch) -> Result<()> {
        // Not every length of prompt was planned at the start, nor every prefill path, and each may choose its own tiles.
        if !self.functions.contains_key(&launch.variant) {
            self.add(launch.variant.clone(), &self.toolchain.build(&launch.variant)?.code)?;
        }
        if let Some(timeline) = &mut self.timeline {
            timeline.note_launch(&mut launch)?;
        }
        // SAFETY: a launch holds its kernel's own struct. Its pointers are to regions that were placed with the sizes that
        // it states, for a network that was validated and a call that the validator has checked.
        unsafe { self.driver.launch(self.functions[&launch.variant][launch.entry], launch.shape, launch.arguments()) }
    }

    /// Tells a profile what the card waits for before the next launch.
    pub fn note_wait(&mut self, wait: Wait) {
        self.timeline.iter_mut().for_each(|timeline| timeline.note_wait(wait));
    }
}
