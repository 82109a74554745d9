//! Runs the vision encoder, whose weights stream from pinned RAM through the card.

use std::num::NonZero;
use std::sync::Mutex;
use std::{slice, thread};

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::launcher::Launcher;
use crate::gpu::driver::{Address, Driver, Stream};
use crate::gpu::ops::encoder::{EncoderPlan, EncoderStage};
use crate::gpu::pinned::ToCard;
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

    /// Launches the plan, and gives the first `count` values of its tokens. `launcher` has the driver that made this, and no
    /// copy from `staging` may be under way.
    pub fn run(
        &self,
        launcher: &mut Launcher,
        staging: ToCard<f32>,
        plan: EncoderPlan,
        patches: &[f32],
        count: usize,
    ) -> Result<Vec<f32>> {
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
        // Both slots fill while the host turns the patches to f16.
        plan.stages[..2].iter().try_for_each(&mut send)?;
        let run_values = 2 * staging.capacity();
        for (first, values) in (0..).step_by(run_values).zip(patches.chunks(run_values)) {
            while first > 0 && !driver.is_idle(Stream::Compute)? {}
            // SAFETY: the last copy from the staging memory has ended.
            let halves: &mut [f16] = bytemuck::cast_slice_mut(unsafe { staging.fill(values.len() / 2) });
            halves.convert_from_f32_slice(values);
            let to = plan.patches.data.cast::<f16>().skip(first);
            // SAFETY: the plan has room for the patches, which the call validator has counted.
            unsafe { driver.send(Stream::Compute, to.0, bytemuck::cast_slice(halves))? };
        }
        let mut stages = plan.stages.into_iter().enumerate().peekable();
        while let Some((index, stage)) = stages.next() {
            driver.order(Stream::Copy, Stream::Compute)?;
            stages.peek().filter(|_| index > 0).map_or(Ok(()), |(_, next)| send(next))?;
            stage.launches.into_iter().try_for_each(|launch| launcher.launch(launch))?;
        }
        let mut tokens = vec![0.0_f32; count];
        // SAFETY: the plan has as many.
        unsafe { driver.copy_out(bytemuck::cast_slice_mut(&mut tokens), plan.tokens.data.0)? };
        Ok(tokens)
    }
}
