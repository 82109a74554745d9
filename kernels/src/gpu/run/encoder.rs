//! Runs the vision encoder, whose weights stream from pinned RAM through the card.

use std::num::NonZero;
use std::sync::Mutex;
use std::{slice, thread};

use super::launcher::Launcher;
use crate::gpu::driver::{Address, Driver, Stream};
use crate::gpu::ops::encoder::{EncoderPlan, EncoderStage};
use crate::gpu::upload::MOST_THREADS;
use crate::{Error, Result};

/// Every stage's cargo, one after another, in pinned memory that the driver owns.
pub struct Hold {
    address: Address,
    bytes: usize,
}

impl Hold {
    pub fn new(driver: &dyn Driver, stages: &[EncoderStage]) -> Result<Hold> {
        let bytes = stages.iter().map(EncoderStage::bytes).sum();
        let refused = |error| Error::Device(format!("cannot pin {} MiB for the vision encoder ({error})", bytes >> 20));
        let address = driver.allocate_pinned(bytes).map_err(refused)?;
        // SAFETY: nothing else knows of the allocation yet.
        let mut rest = unsafe { slice::from_raw_parts_mut(address as *mut u8, bytes) };
        let cargo = stages.iter().flat_map(|stage| &stage.cargo);
        let waiting = Mutex::new(cargo.map(|cargo| (cargo, rest.split_off_mut(..cargo.bytes()).expect("it has room"))));
        let next = || waiting.lock().expect("taking a piece cannot panic").next();
        let work = || std::iter::from_fn(next).for_each(|(cargo, place)| cargo.write(place));
        let threads = thread::available_parallelism().map_or(1, NonZero::get).min(MOST_THREADS);
        thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
        Ok(Hold { address, bytes })
    }

    /// Launches the plan, and gives the first `count` values of its tokens. `launcher` has the driver that made this.
    pub fn run(&self, launcher: &mut Launcher, plan: EncoderPlan, patches: &[u8], count: usize) -> Result<Vec<f32>> {
        let driver = launcher.driver.clone();
        // SAFETY: the driver keeps the memory, and nothing writes to it any more.
        let mut rest = unsafe { slice::from_raw_parts(self.address as *const u8, self.bytes) };
        let mut send = |stage: &EncoderStage| {
            // Its slot is free once all that is queued has run.
            driver.order(Stream::Compute, Stream::Copy)?;
            let cargo = rest.split_off(..stage.bytes()).expect("every plan has the same cargo");
            // SAFETY: a slot holds the largest stage.
            unsafe { driver.send(Stream::Copy, stage.slot.0, cargo) }
        };
        send(&plan.stages[0])?;
        // SAFETY: the plan has room for the patches, which the call validator has counted.
        unsafe { driver.copy_in(plan.levels.0, patches)? };
        let mut stages = plan.stages.into_iter().peekable();
        while let Some(stage) = stages.next() {
            driver.order(Stream::Copy, Stream::Compute)?;
            stages.peek().map_or(Ok(()), &mut send)?;
            stage.launches.into_iter().try_for_each(|launch| launcher.launch(launch))?;
        }
        // Unlike zeros, this maps the pages, while the card still works.
        let mut tokens = vec![f32::NAN; count];
        // SAFETY: the plan has as many.
        unsafe { driver.copy_out(bytemuck::cast_slice_mut(&mut tokens), plan.tokens.data.0)? };
        Ok(tokens)
    }
}
