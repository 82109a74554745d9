//! The worker pool.
//!
//! A job is a number of tasks. Each thread starts with a run of neighbouring tasks, so that it reads memory in order,
//! and then takes from the far ends of the others' runs. A job ends when its tasks are done, not when every thread has
//! reported, so a thread that the system has put aside delays nobody unless it is in the middle of a task.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use super::memory::Disjoint;
use super::read_ahead::ReadAhead;
use super::{Isa, Scratch, prefer_fast_cores};
use crate::{Error, Result};

/// A waiting thread keeps its core this long, which covers the gaps inside a step.
const SPIN: Duration = Duration::from_micros(50);
/// An idle worker then offers its core to others until this time, which covers the gap between steps, and sleeps.
const STAY_AWAKE: Duration = Duration::from_millis(1);

/// A caller that has no tasks of its own helps only after this time. Sooner, it would take what others have in their caches.
const PATIENCE: Duration = Duration::from_micros(20);

type Job<'a> = &'a (dyn Fn(usize, &mut Scratch) + Sync);

/// On cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

#[derive(Default)]
struct Board {
    /// Each thread's unclaimed tasks: the first in the low half, the end in the high half.
    runs: Vec<Padded<AtomicU64>>,
    /// Valid for a thread that holds a claimed task which it has not yet taken off `unfinished`.
    job: AtomicPtr<Job<'static>>,
    /// Of jobs, and of lists to read ahead.
    posts: AtomicUsize,
    reads_ahead: AtomicBool,
    closed: AtomicBool,
    unfinished: Padded<AtomicUsize>,
    /// Whom the last task wakes.
    caller: Padded<Mutex<Option<Thread>>>,
    ahead: Padded<ReadAhead>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Board {
    /// From the first `runs` of the thread's own and those after it.
    fn claim(&self, thread: usize, runs: usize) -> Option<usize> {
        (0..runs).find_map(|distance| {
            let own = distance == 0;
            let shorten =
                |run: u64| ((run as u32) < (run >> 32) as u32).then(|| if own { run + 1 } else { run - (1 << 32) });
            let run =
                self.runs[(thread + distance) % self.runs.len()].0.fetch_update(Acquire, Relaxed, shorten).ok()?;
            Some(if own { run as u32 } else { (run >> 32) as u32 - 1 } as usize)
        })
    }

    /// Does tasks until none is left to claim in that many runs.
    fn work(&self, thread: usize, runs: usize, scratch: &mut Scratch) {
        let Some(first) = self.claim(thread, runs) else { return };
        // SAFETY: the job was posted before the task that was just claimed, and its caller waits for `unfinished`,
        // which counts that task until the subtraction below.
        let job = unsafe { *self.job.load(Acquire) };
        let mut done = 0;
        for task in std::iter::once(first).chain(std::iter::from_fn(|| self.claim(thread, runs))) {
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| job(task, scratch))) {
                *lock(&self.panic) = Some(panic);
            }
            done += 1;
        }
        if self.unfinished.0.fetch_sub(done, SeqCst) == done && thread != 0 {
            lock(&self.caller.0).iter().for_each(Thread::unpark);
        }
    }

    fn serve(&self, thread: usize) {
        let (mut scratch, threads) = (Scratch::default(), self.runs.len());
        let mut seen = 0;
        loop {
            wait(STAY_AWAKE, || self.posts.load(Acquire) != seen);
            seen = self.posts.load(Acquire);
            if self.closed.load(Acquire) {
                return;
            }
            let reads_ahead = self.reads_ahead.load(Relaxed);
            // A job's end does not wait for the look at the others' runs.
            self.work(thread, 1, &mut scratch);
            let has_news = || self.posts.load(Relaxed) != seen;
            if reads_ahead {
                self.ahead.0.fetch(thread - 1, threads - 1, has_news);
            } else if !has_news() {
                self.work(thread, threads, &mut scratch);
            }
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whoever makes `ready` true must unpark this thread.
fn wait(stay_awake: Duration, ready: impl Fn() -> bool) {
    let mut start = None;
    loop {
        for _ in 0..64 {
            if ready() {
                return;
            }
            std::hint::spin_loop();
        }
        match start.get_or_insert_with(Instant::now).elapsed() {
            waited if waited < SPIN => {}
            waited if waited < stay_awake => thread::yield_now(),
            _ => thread::park(),
        }
    }
}

/// Threads that share out tasks. The calling thread is one of them.
pub(super) struct Pool {
    pub isa: Isa,
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
    scratch: Scratch,
}

impl Pool {
    pub fn new(isa: Isa, threads: usize) -> Result<Pool> {
        let board = Arc::new(Board { runs: (0..threads).map(|_| Padded::default()).collect(), ..Board::default() });
        let mut pool = Pool { isa, board, workers: Vec::new(), scratch: Scratch::default() };
        for thread in 1..threads {
            let board = pool.board.clone();
            let worker = thread::Builder::new().name(format!("strata-cpu-{thread}")).spawn(move || {
                prefer_fast_cores(threads);
                board.serve(thread);
            });
            let failed = |error| Error::Device(format!("cannot start {threads} threads: {error}"));
            pool.workers.push(worker.map_err(failed)?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.board.runs.len()
    }

    /// Calls `work` once for each of `0..tasks`, with the scratch memory of whichever thread does it.
    pub fn run(&mut self, tasks: usize, work: impl Fn(usize, &mut Scratch) + Sync) {
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(|task| work(task, &mut self.scratch));
        }
        self.run_job(tasks, &work, 0, || {});
    }

    /// The same, but the workers start with all tasks and the caller does `meanwhile` before it helps.
    pub fn run_aside<T>(
        &mut self,
        tasks: usize,
        work: impl Fn(usize, &mut Scratch) + Sync,
        meanwhile: impl FnOnce() -> T,
    ) -> T {
        self.run_job(tasks, &work, self.workers.len().min(1), meanwhile)
    }

    /// Until the next job, each worker fetches the share of these ranges that it has of `run_aside`'s tasks. Says how
    /// many ranges that is, from the first on.
    pub fn read_ahead<'a>(&mut self, ranges: impl IntoIterator<Item = &'a [u8]>) -> usize {
        let count = if self.workers.is_empty() { 0 } else { self.board.ahead.0.set(ranges) };
        if count > 0 {
            self.post(true);
        }
        count
    }

    /// A task for each `length` values, which gets its index and those values. The last may be short.
    pub fn for_chunks<T: Send>(
        &mut self,
        values: &mut [T],
        length: usize,
        work: impl Fn(usize, &mut [T], &mut Scratch) + Sync,
    ) {
        let (total, values) = (values.len(), Disjoint::new(values));
        self.run(total.div_ceil(length), |task, scratch| {
            // SAFETY: chunks do not overlap, and each task runs once.
            work(task, unsafe { values.part(task * length, length.min(total - task * length)) }, scratch);
        });
    }

    /// The threads from `first_thread` on start with equal runs.
    fn run_job<T>(&mut self, tasks: usize, job: Job, first_thread: usize, meanwhile: impl FnOnce() -> T) -> T {
        assert!(u32::try_from(tasks).is_ok());
        let (board, runs) = (&*self.board, &self.board.runs[first_thread..]);
        board.job.store((&raw const job).cast_mut().cast(), Release);
        board.unfinished.0.store(tasks, Release);
        let boundary = |run: usize| (tasks as u64 * run as u64).div_ceil(runs.len() as u64);
        for (index, run) in runs.iter().enumerate() {
            run.0.store(boundary(index) | (boundary(index + 1) << 32), Release);
        }
        self.post(false);

        // The workers borrow `job`, so nothing may unwind before they have finished.
        let outcome = catch_unwind(AssertUnwindSafe(meanwhile));
        let finished = || board.unfinished.0.load(SeqCst) == 0;
        if first_thread > 0 {
            let start = Instant::now();
            wait(Duration::MAX, || finished() || start.elapsed() > PATIENCE);
        }
        board.work(0, board.runs.len(), &mut self.scratch);
        if !finished() {
            *lock(&board.caller.0) = Some(thread::current());
            wait(SPIN, finished);
        }
        let panic = lock(&board.panic).take();
        panic.map_or(outcome, Err).unwrap_or_else(|panic| resume_unwind(panic))
    }

    fn post(&self, reads_ahead: bool) {
        self.board.reads_ahead.store(reads_ahead, Relaxed);
        self.board.posts.fetch_add(1, Release);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closed.store(true, Release);
        self.post(false);
        for worker in self.workers.drain(..) {
            // Workers catch their tasks' panics, so there is none to pass on.
            let _ = worker.join();
        }
    }
}
