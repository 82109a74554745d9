//! The host's side of the signals that pace a decode step. `cuda/moe/handoff.cu` has the card's.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use crate::backend::MAX_DECODE_ROWS;
use crate::gpu::abi::Ptr;
use crate::gpu::driver::{Driver, Stream};
use crate::gpu::ops::moe::{Progress, Signals};
use crate::{Error, Result};

/// How often a waiting host asks the driver whether the card still works.
const CHECK_PERIOD: Duration = Duration::from_millis(1);

/// [`Signals`], as the host may touch them while kernels run.
#[repr(C)]
struct Shared {
    served: AtomicU32,
    abandoned: AtomicU32,
    announced: [AtomicU32; MAX_DECODE_ROWS],
}

const _: () = assert!(size_of::<Shared>() == size_of::<Signals>());

#[derive(Clone, Copy)]
pub struct Handshake(Ptr<Signals>);

impl Handshake {
    /// # Safety
    /// `signals` are two, in pinned memory that outlives every copy of the result.
    pub unsafe fn new(signals: Ptr<Signals>) -> Handshake {
        let handshake = Handshake(signals);
        handshake.shared().abandoned.store(0, Release);
        handshake
    }

    /// The second is for guesses.
    fn both(&self) -> &[Shared; 2] {
        // SAFETY: the caller of `new` vouched for the memory, and the two structs have one layout.
        unsafe { &*(self.0.0 as *const [Shared; 2]) }
    }

    fn shared(&self) -> &Shared {
        &self.both()[0]
    }

    /// A step that was given up left slots without their experts, so nothing may run after it.
    pub fn check(&self) -> Result<()> {
        if self.shared().abandoned.load(Acquire) == 0 {
            return Ok(());
        }
        let message = "the card and the host lost each other in a decode step; if that recurs, use --run-ahead off";
        Err(Error::Device(message.into()))
    }

    /// For good. The card's kernels stop waiting.
    pub fn abandon(&self) {
        self.shared().abandoned.store(1, Release);
    }

    /// Runs a decode step, which ends with the card idle. If it fails or panics, the card's kernels stop waiting.
    pub fn pace(self, step: impl FnOnce() -> Result<()>) -> Result<()> {
        struct Abandon(Handshake);
        impl Drop for Abandon {
            fn drop(&mut self) {
                self.0.abandon();
            }
        }
        self.check()?;
        let shared = self.shared();
        let announced = self.both().iter().flat_map(|signals| &signals.announced);
        announced.chain([&shared.served]).for_each(|signal| signal.store(0, Release));
        let unless_finished = Abandon(self);
        step()?;
        std::mem::forget(unless_finished);
        self.check()
    }

    /// Whether the card has written the choices that a layer's `routers` made for `rows`.
    pub fn has_choices(&self, layer: usize, routers: usize, rows: usize) -> bool {
        let mut announced = self.both()[..routers].iter().flat_map(|signals| &signals.announced[..rows]);
        announced.all(|count| count.load(Acquire) as usize > layer)
    }

    pub fn await_choices(&self, driver: &dyn Driver, layer: usize, routers: usize, rows: usize) -> Result<()> {
        let written = || self.has_choices(layer, routers, rows);
        let mut checked = Instant::now();
        while !written() {
            if checked.elapsed() > CHECK_PERIOD {
                if driver.is_idle(Stream::Compute)? && !written() {
                    return Err(Error::Device(format!("the card ended a decode step without routing layer {layer}")));
                }
                checked = Instant::now();
            }
            std::hint::spin_loop();
        }
        Ok(())
    }

    pub fn signal(&self, layer: usize, progress: Progress) {
        self.shared().served.store(progress.served(layer), Release);
    }
}
