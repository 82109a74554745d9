//! The worker pool.
//!
//! A job is a number of tasks. Each thread starts with a run of neighbouring tasks, so that it reads memory in order,
//! and then takes from the far ends of the others' runs. A job ends when its tasks are done, not when every thread has
//! reported, so a thread that the system has put aside delays nobody unless it is in the middle of a task.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use super::memory::Disjoint;
use super::{Isa, Scratch};
use crate::{Error, Result};

/// A waiting thread keeps its core this long, which covers the gaps inside a step.
const SPIN: Duration = Duration::from_micros(50);
/// An idle worker then offers its core to others until this time, which covers the gap between steps, and sleeps.
const STAY_AWAKE: Duration = Duration::from_millis(1);

struct Job<'a> {
    work: &'a (dyn Fn(usize, &mut Scratch) + Sync),
    caller: Thread,
}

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
    jobs_posted: AtomicUsize,
    closed: AtomicBool,
    unfinished: Padded<AtomicUsize>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Board {
    fn claim(&self, thread: usize) -> Option<usize> {
        (0..self.runs.len()).find_map(|distance| {
            let own = distance == 0;
            let shorten =
                |run: u64| ((run as u32) < (run >> 32) as u32).then(|| if own { run + 1 } else { run - (1 << 32) });
            let run =
                self.runs[(thread + distance) % self.runs.len()].0.fetch_update(Acquire, Relaxed, shorten).ok()?;
            Some(if own { run as u32 } else { (run >> 32) as u32 - 1 } as usize)
        })
    }

    /// Does tasks until none is left to claim.
    fn work(&self, thread: usize, scratch: &mut Scratch) {
        let Some(first) = self.claim(thread) else { return };
        // SAFETY: the job was posted before the task that was just claimed, and its caller waits for `unfinished`,
        // which counts that task until the subtraction below.
        let job = unsafe { &*self.job.load(Acquire) };
        let mut done = 0;
        for task in std::iter::once(first).chain(std::iter::from_fn(|| self.claim(thread))) {
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| (job.work)(task, scratch))) {
                *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
            }
            done += 1;
        }
        let caller = (thread != 0).then(|| job.caller.clone());
        if self.unfinished.0.fetch_sub(done, SeqCst) == done
            && let Some(caller) = caller
        {
            caller.unpark();
        }
    }

    fn serve(&self, thread: usize) {
        let mut scratch = Scratch::default();
        let mut seen = 0;
        loop {
            wait(STAY_AWAKE, || self.jobs_posted.load(Acquire) != seen);
            seen = self.jobs_posted.load(Acquire);
            if self.closed.load(Acquire) {
                return;
            }
            self.work(thread, &mut scratch);
        }
    }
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
    /// A job with more tasks hands them out in this many runs.
    pub most_tasks: usize,
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
    scratch: Scratch,
}

impl Pool {
    pub fn new(isa: Isa, threads: usize) -> Result<Pool> {
        let board = Arc::new(Board { runs: (0..threads).map(|_| Padded::default()).collect(), ..Board::default() });
        let mut pool = Pool { isa, most_tasks: usize::MAX, board, workers: Vec::new(), scratch: Scratch::default() };
        for thread in 1..threads {
            let board = pool.board.clone();
            let worker = thread::Builder::new().name(format!("strata-cpu-{thread}")).spawn(move || board.serve(thread));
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
        let runs = self.most_tasks;
        if tasks <= runs {
            return self.run_job(tasks, &work);
        }
        self.run_job(runs, &|run, scratch| {
            (tasks * run / runs..tasks * (run + 1) / runs).for_each(|task| work(task, scratch))
        });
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

    fn run_job(&mut self, tasks: usize, work: &(dyn Fn(usize, &mut Scratch) + Sync)) {
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(|task| work(task, &mut self.scratch));
        }
        assert!(u32::try_from(tasks).is_ok());
        let (board, job) = (&*self.board, Job { work, caller: thread::current() });
        board.job.store((&raw const job).cast_mut().cast(), Release);
        board.unfinished.0.store(tasks, Release);
        let boundary = |thread: usize| (tasks as u64 * thread as u64).div_ceil(board.runs.len() as u64);
        for (thread, run) in board.runs.iter().enumerate() {
            run.0.store(boundary(thread) | (boundary(thread + 1) << 32), Release);
        }
        self.wake();
        board.work(0, &mut self.scratch);
        wait(SPIN, || board.unfinished.0.load(Acquire) == 0);
        let panic = board.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }

    fn wake(&self) {
        self.board.jobs_posted.fetch_add(1, Release);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closed.store(true, Release);
        self.wake();
        for worker in self.workers.drain(..) {
            // Workers catch their tasks' panics, so there is none to pass on.
            let _ = worker.join();
        }
    }
}
