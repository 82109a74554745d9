//! Threads that read experts from their files into pinned RAM.

use std::slice;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle, Thread};

use crate::gpu::driver::{Address, Driver};
use crate::network::Bytes;
use crate::{Error, Result};

/// Each has one request in flight. An SSD needs about so many for its full rate.
const THREADS: usize = 16;

/// One expert's matrices on their way.
#[derive(Default)]
pub struct Reading {
    left: AtomicUsize,
    is_cancelled: AtomicBool,
    failure: OnceLock<String>,
    waiter: Mutex<Option<Thread>>,
}

impl Reading {
    /// Whether nothing writes its place any more.
    pub fn has_ended(&self) -> bool {
        self.left.load(Acquire) == 0
    }

    pub fn is_whole(&self) -> bool {
        self.has_ended() && !self.is_cancelled() && self.failure.get().is_none()
    }

    /// Leaves out the matrices that no thread has begun.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Relaxed)
    }

    pub fn wait(&self) -> Result<()> {
        *self.waiter.lock().expect("no holder of this lock panics") = Some(thread::current());
        while !self.has_ended() {
            thread::park();
        }
        self.failure.get().map_or(Ok(()), |cause| Err(Error::Unreadable(format!("cannot read an expert: {cause}"))))
    }
}

/// A matrix, and the room for it, whose rest becomes zeros.
pub struct Piece {
    pub from: Bytes,
    pub to: Address,
    pub room: usize,
}

type Job = (Piece, Arc<Reading>);

pub struct Readers {
    /// `None` tells the threads to end.
    jobs: Option<Sender<Job>>,
    threads: Vec<JoinHandle<()>>,
    /// That have been read.
    bytes: Arc<AtomicUsize>,
    /// The memory that the threads write is this driver's.
    _owner: Arc<dyn Driver>,
}

impl Readers {
    pub fn start(owner: Arc<dyn Driver>) -> Result<Readers> {
        let (jobs, waiting) = mpsc::channel();
        let (waiting, bytes) = (Arc::new(Mutex::new(waiting)), Arc::<AtomicUsize>::default());
        let start = |_| {
            let (waiting, bytes) = (waiting.clone(), bytes.clone());
            thread::Builder::new().name("strata-reader".into()).spawn(move || work(&waiting, &bytes))
        };
        let threads = (0..THREADS).map(start).collect::<std::io::Result<_>>();
        let threads = threads.map_err(|error| Error::Device(format!("cannot start a thread: {error}")))?;
        Ok(Readers { jobs: Some(jobs), threads, bytes, _owner: owner })
    }

    /// # Safety
    /// Each piece's room is the owner's pinned memory, and nothing else uses it until the reading has ended.
    pub unsafe fn read(&self, pieces: [Piece; 3]) -> Arc<Reading> {
        let reading = Arc::new(Reading { left: pieces.len().into(), ..Reading::default() });
        let jobs = self.jobs.as_ref().expect("only dropping takes the queue");
        pieces.into_iter().for_each(|piece| jobs.send((piece, reading.clone())).expect("the threads outlive it"));
        reading
    }

    pub fn bytes_read(&self) -> u64 {
        self.bytes.load(Relaxed) as u64
    }
}

fn work(waiting: &Mutex<Receiver<Job>>, bytes: &AtomicUsize) {
    let next = || waiting.lock().expect("taking a job cannot panic").recv().ok();
    while let Some((Piece { from, to, room }, reading)) = next() {
        if !reading.is_cancelled() {
            // SAFETY: the caller of `read` vouched for the room.
            let to = unsafe { slice::from_raw_parts_mut(to as *mut u8, room) };
            match from.read(to) {
                Ok(()) => to[from.len()..].fill(0),
                Err(error) => _ = reading.failure.set(error.to_string()),
            }
            bytes.fetch_add(from.len(), Relaxed);
        }
        if reading.left.fetch_sub(1, Release) == 1 {
            reading.waiter.lock().expect("no holder of this lock panics").iter().for_each(Thread::unpark);
        }
    }
}

impl Drop for Readers {
    fn drop(&mut self) {
        self.jobs = None;
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}
