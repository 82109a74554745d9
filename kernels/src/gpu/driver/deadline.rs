//! A driver whose every wait has a deadline, so that a card that hangs ends in an error.
//!
//! Waits for a stream are made of looks at it, and fail. A call that the vendor's driver never returns from, such as a
//! launch into a full queue, cannot fail: a watchdog then ends the process.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::{Address, Card, Driver, Function, Graph, Module, Shape, Stream};
use crate::{Error, Result};

/// How long a card may take over any queued work.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Each queued launch adds this fraction of the patience, so that a long chunk on a slow card has its time.
const LAUNCHES_PER_PATIENCE: u32 = 120;

/// A wait keeps its core this long. After that, a nap between looks adds under a percent.
const SPIN: Duration = Duration::from_millis(100);
const NAP: Duration = Duration::from_micros(200);

/// What the watchdog sees.
#[derive(Default)]
struct Progress {
    patience: Duration,
    /// Since the compute stream last ran dry.
    launches: AtomicU32,
    calls_begun: AtomicU64,
    calls_ended: AtomicU64,
}

impl Progress {
    fn allowed(&self) -> Duration {
        self.patience + self.patience / LAUNCHES_PER_PATIENCE * self.launches.load(Relaxed)
    }

    fn error(&self) -> Error {
        let seconds = self.allowed().as_secs();
        Error::Device(format!("the card has not finished its work in {seconds} s; `strata doctor` checks its kernels"))
    }
}

pub struct WithDeadlines {
    /// Never dropped once the card is lost, since freeing its memory would wait for it.
    driver: ManuallyDrop<Arc<dyn Driver>>,
    progress: Arc<Progress>,
    /// By stream: the first look that found it busy, since work was last queued.
    busy_since: Mutex<[Option<Instant>; 3]>,
    lost: AtomicBool,
}

impl WithDeadlines {
    /// `give_up` is called from another thread if a call into the driver outlasts the patience.
    pub fn new(driver: Arc<dyn Driver>, patience: Duration, give_up: fn(Error)) -> Result<WithDeadlines> {
        let progress = Arc::new(Progress { patience, ..Progress::default() });
        let watched = Arc::downgrade(&progress);
        let watchdog = thread::Builder::new().name("strata-watchdog".into()).spawn(move || watch(&watched, give_up));
        watchdog.map_err(|error| Error::Device(format!("cannot start a thread: {error}")))?;
        let (busy_since, lost) = Default::default();
        Ok(WithDeadlines { driver: ManuallyDrop::new(driver), progress, busy_since, lost })
    }

    fn call<T>(&self, call: impl FnOnce(&dyn Driver) -> Result<T>) -> Result<T> {
        if self.lost.load(Relaxed) {
            return Err(self.progress.error());
        }
        self.progress.calls_begun.fetch_add(1, Relaxed);
        let result = call(&**self.driver);
        self.progress.calls_ended.fetch_add(1, Relaxed);
        result
    }

    /// A call that gives a stream more work, whose time counts anew.
    fn queue<T>(&self, call: impl FnOnce(&dyn Driver) -> Result<T>) -> Result<T> {
        *self.busy_since.lock().expect("no holder of this lock panics") = [None; 3];
        self.call(call)
    }

    fn await_idle(&self, stream: Stream) -> Result<()> {
        let start = Instant::now();
        while !self.is_idle(stream)? {
            if start.elapsed() > SPIN {
                thread::sleep(NAP);
            }
        }
        Ok(())
    }
}

/// Counts its own naps, not the clock, so that a process that was stopped or a machine that slept is not given up.
fn watch(progress: &Weak<Progress>, give_up: fn(Error)) {
    let (mut ended, mut stalled) = (0, Duration::ZERO);
    while let Some(progress) = progress.upgrade() {
        let nap = progress.patience / LAUNCHES_PER_PATIENCE;
        thread::sleep(nap);
        let before = std::mem::replace(&mut ended, progress.calls_ended.load(Relaxed));
        let is_stuck = ended == before && progress.calls_begun.load(Relaxed) > ended;
        stalled = if is_stuck { stalled + nap } else { Duration::ZERO };
        if stalled > progress.allowed() {
            return give_up(progress.error());
        }
    }
}

/// For a thread that is stuck in the driver, which nothing else can end.
pub fn exit_process(error: Error) {
    tracing::error!("{error}");
    // The log may be written by a thread of its own.
    thread::sleep(Duration::from_secs(1));
    std::process::exit(1);
}

/// Passes a call on through `call` or `queue`. For an unsafe one, the caller's promises are the inner driver's.
macro_rules! pass_on {
    ($($way:ident: fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {$(
        fn $name(&self, $($argument: $kind),*) -> Result<$result> {
            self.$way(|driver| driver.$name($($argument),*))
        }
    )*};
    ($($way:ident: unsafe fn $name:ident($($argument:ident: $kind:ty),*);)*) => {$(
        unsafe fn $name(&self, $($argument: $kind),*) -> Result<()> {
            // SAFETY: the caller vouches for what the same method of the inner driver needs.
            self.$way(|driver| unsafe { driver.$name($($argument),*) })
        }
    )*};
}

impl Driver for WithDeadlines {
    fn card(&self) -> &Card {
        self.driver.card()
    }

    pass_on! {
        call: fn free_bytes() -> usize;
        call: fn total_bytes() -> usize;
        call: fn allocate(bytes: usize) -> Address;
        call: fn allocate_pinned(bytes: usize) -> Address;
        call: fn load_module(code: &[u8]) -> Module;
        call: fn function(module: Module, entry: &str) -> Function;
        call: fn capture(record: &mut dyn FnMut() -> Result<()>) -> Graph;
        queue: fn order(earlier: Stream, later: Stream) -> ();
        queue: fn replay(graph: Graph) -> ();
    }

    pass_on! {
        call: unsafe fn upload(to: Address, from: Address, bytes: usize);
        queue: unsafe fn copy_in(to: Address, from: &[u8]);
        queue: unsafe fn send(stream: Stream, to: Address, from: &[u8]);
        queue: unsafe fn write_back(to: Address, from: Address, bytes: usize);
        queue: unsafe fn copy(to: Address, from: Address, bytes: usize);
    }

    unsafe fn copy_out(&self, to: &mut [u8], from: Address) -> Result<()> {
        self.await_idle(Stream::Compute)?;
        // SAFETY: the caller vouches for `from`.
        self.call(|driver| unsafe { driver.copy_out(to, from) })
    }

    unsafe fn launch(&self, function: Function, shape: Shape, arguments: *const c_void) -> Result<()> {
        self.progress.launches.fetch_add(1, Relaxed);
        // SAFETY: the caller vouches for the arguments.
        self.queue(|driver| unsafe { driver.launch(function, shape, arguments) })
    }

    fn synchronize(&self) -> Result<()> {
        self.await_idle(Stream::Compute)
    }

    fn is_idle(&self, stream: Stream) -> Result<bool> {
        // Before the look, so that time in which this thread was put aside does not count against the card.
        let now = Instant::now();
        let is_idle = self.call(|driver| driver.is_idle(stream))?;
        let since = &mut self.busy_since.lock().expect("no holder of this lock panics")[stream as usize];
        if is_idle {
            *since = None;
            if stream == Stream::Compute {
                self.progress.launches.store(0, Relaxed);
            }
        } else if now - *since.get_or_insert(now) > self.progress.allowed() {
            self.lost.store(true, Relaxed);
            return Err(self.progress.error());
        }
        Ok(is_idle)
    }
}

impl Drop for WithDeadlines {
    fn drop(&mut self) {
        // After a fault every call fails at once, and the driver can be dropped all the same.
        let _ = Stream::ALL.map(|stream| self.await_idle(stream));
        if !*self.lost.get_mut() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.driver) };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::gpu::driver::emulator::{Emulator, Faults};

    fn hanging(give_up: fn(Error)) -> (WithDeadlines, Arc<Faults>) {
        let faults = Faults::none();
        faults.hangs.store(true, Relaxed);
        let driver = Arc::new(Emulator::new(faults.clone()));
        (WithDeadlines::new(driver, Duration::from_millis(120), give_up).unwrap(), faults)
    }

    #[test]
    fn a_stream_that_never_runs_dry_is_an_error_and_so_is_every_later_call() {
        for stream in [Stream::Compute, Stream::Copy] {
            let (driver, _) = hanging(drop);
            assert!(driver.await_idle(stream).unwrap_err().to_string().contains("has not finished its work"));
            assert!(driver.allocate(1).is_err() && driver.synchronize().is_err());
        }
    }

    #[test]
    fn time_counts_from_the_last_queued_work() {
        let (driver, faults) = hanging(drop);
        assert!(!driver.is_idle(Stream::Copy).unwrap());
        thread::sleep(2 * driver.progress.allowed());
        faults.hangs.store(false, Relaxed);
        driver.order(Stream::Compute, Stream::Copy).unwrap();
        faults.hangs.store(true, Relaxed);
        assert!(!driver.is_idle(Stream::Copy).unwrap());
    }

    #[test]
    fn a_call_that_never_returns_wakes_the_watchdog() {
        static ALARM: Mutex<Option<mpsc::Sender<Error>>> = Mutex::new(None);
        let (alarm, alarmed) = mpsc::channel();
        *ALARM.lock().unwrap() = Some(alarm);
        let (driver, faults) = hanging(|error| drop(ALARM.lock().unwrap().take().unwrap().send(error)));
        thread::scope(|scope| {
            scope.spawn(|| driver.order(Stream::Compute, Stream::Copy));
            let error = alarmed.recv_timeout(Duration::from_secs(60));
            faults.hangs.store(false, Relaxed);
            assert!(error.unwrap().to_string().contains("has not finished its work"));
        });
    }
}
