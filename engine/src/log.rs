//! Standard error, written by a thread of its own, so that a pipe that nobody reads holds up no work.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::sync::{Condvar, Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;
use std::{fmt, mem, thread};

/// Beyond this, the oldest text is dropped, so the last error always stays.
const MOST_QUEUED_BYTES: usize = 1 << 20;
/// [`flush`] gives up on a reader that takes nothing for this long.
const PATIENCE: Duration = Duration::from_secs(2);

struct Queue {
    texts: VecDeque<Vec<u8>>,
    bytes: usize,
    dropped_lines: usize,
    /// The thread holds a text that is not yet out.
    writing: bool,
    /// A flush has given up, and nothing was written since.
    abandoned: bool,
}

impl Queue {
    const EMPTY: Self = Self { texts: VecDeque::new(), bytes: 0, dropped_lines: 0, writing: false, abandoned: false };

    fn push(&mut self, text: Vec<u8>) {
        while self.bytes + text.len() > MOST_QUEUED_BYTES
            && let Some(oldest) = self.texts.pop_front()
        {
            self.bytes -= oldest.len();
            self.dropped_lines += oldest.iter().filter(|&&byte| byte == b'\n').count();
        }
        self.bytes += text.len();
        self.texts.push_back(text);
    }

    /// The next text to write.
    fn pop(&mut self) -> Vec<u8> {
        self.writing = true;
        if let count @ 1.. = mem::take(&mut self.dropped_lines) {
            return format!(" WARN {count} lines were dropped here, since nobody read the log\n").into();
        }
        let text = self.texts.pop_front().unwrap_or_default();
        self.bytes -= text.len();
        text
    }
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue::EMPTY);
static QUEUED: Condvar = Condvar::new();
static WRITTEN: Condvar = Condvar::new();

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Flushes the log when it is dropped, by a panic too.
pub struct Log;

/// Sends `tracing`'s events and the messages of panics through the queue.
pub fn start() -> Log {
    tracing_subscriber::fmt().with_writer(|| Enqueue).with_ansi(false).with_target(false).without_time().init();
    std::panic::set_hook(Box::new(|panic| {
        let trace = Some(Backtrace::capture()).filter(|trace| trace.status() == BacktraceStatus::Captured);
        let trace = trace.map(|trace| trace.to_string()).unwrap_or_default();
        print(format_args!("thread '{}' {panic}\n{trace}", thread::current().name().unwrap_or("unnamed")));
        // A panic that cannot unwind aborts next.
        flush();
    }));
    Log
}

impl Drop for Log {
    fn drop(&mut self) {
        flush();
    }
}

/// As `eprint!`, but in order with the log, and without blocking or panicking.
pub fn print(text: fmt::Arguments) {
    push(text.to_string().into());
}

/// Waits until all is written, unless the reader has stopped reading.
pub fn flush() {
    let mut queue = queue();
    while (queue.writing || !queue.texts.is_empty()) && !queue.abandoned {
        let (guard, wait) = WRITTEN.wait_timeout(queue, PATIENCE).unwrap_or_else(PoisonError::into_inner);
        queue = guard;
        queue.abandoned = wait.timed_out();
    }
}

/// `tracing` writes each event in one call.
struct Enqueue;

impl Write for Enqueue {
    fn write(&mut self, text: &[u8]) -> io::Result<usize> {
        push(text.into());
        Ok(text.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn push(text: Vec<u8>) {
    static WRITER: Once = Once::new();
    if text.is_empty() {
        return;
    }
    // If no thread can be made, the process has no log, and `flush` gives up.
    WRITER.call_once(|| drop(thread::Builder::new().name("log".into()).spawn(write_for_ever)));
    queue().push(text);
    QUEUED.notify_one();
}

fn write_for_ever() {
    loop {
        let waited = QUEUED.wait_while(queue(), |queue| queue.texts.is_empty());
        let text = waited.unwrap_or_else(PoisonError::into_inner).pop();
        write(&text);
        let mut queue = queue();
        (queue.writing, queue.abandoned) = (false, false);
        WRITTEN.notify_all();
    }
}

/// Text for a reader that has gone is lost, with nobody to tell.
fn write(mut text: &[u8]) {
    while !text.is_empty() {
        match io::stderr().write(text) {
            Ok(count @ 1..) => text = &text[count..],
            // The parent process may have made the pipe non-blocking.
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                thread::sleep(Duration::from_millis(10));
            }
            _ => return,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_keeps_the_newest_lines_and_counts_the_others() {
        let (mut queue, line) = (Queue::EMPTY, |number: usize| format!("{number:1023}\n").into_bytes());
        (0..1500).for_each(|number| queue.push(line(number)));
        assert!(queue.pop().starts_with(b" WARN 476 lines were dropped"));
        assert!((476..1500).all(|number| queue.pop() == line(number)));
        assert_eq!((queue.texts.len(), queue.bytes), (0, 0));
    }
}
