//! What a connection is waiting for, and a socket that keeps that up to date.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::Notify;

/// An idle connection and an unread reply get this many times the client timeout. By default that outlasts the 90 s for
/// which the pools of Go and reqwest keep a connection, so that none is closed just as it is used.
const LONG_TIMEOUTS: u32 = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// The client is sending a request's line and headers, or has only just connected.
    Head,
    /// The client is sending a request's body.
    Body,
    /// The server is making a reply, which may take any time.
    Reply,
    /// The connection is between requests.
    Idle,
}

/// The other end of one connection.
pub struct Client {
    pub connected: Instant,
    /// Asks the connection to close.
    pub closing: Notify,
    /// Asks the reader of the body to give up. It has no effect on a later body.
    pub upload_refused: Notify,
    state: Mutex<State>,
}

struct State {
    phase: Phase,
    phase_started: Instant,
    last_read: Instant,
    /// Since when the socket takes no more of a reply.
    blocked: Option<Instant>,
    /// When the socket first took no more of this reply.
    first_blocked: Option<Instant>,
}

/// How long the server has been waiting for a client.
#[derive(Clone, Copy)]
pub struct Wait {
    /// The time since the client's last byte moved.
    pub quiet: Duration,
    /// The time since the client began to send or to take what it now does.
    pub total: Duration,
}

impl Client {
    pub fn new() -> Self {
        let now = Instant::now();
        let state =
            State { phase: Phase::Head, phase_started: now, last_read: now, blocked: None, first_blocked: None };
        Self { connected: now, closing: Notify::new(), upload_refused: Notify::new(), state: Mutex::new(state) }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }

    pub fn phase(&self) -> Phase {
        self.state().phase
    }

    pub fn enter(&self, phase: Phase) {
        let (mut state, now) = (self.state(), Instant::now());
        (state.phase, state.phase_started, state.last_read) = (phase, now, now);
        if phase == Phase::Reply {
            state.first_blocked = state.blocked;
        }
    }

    /// `None` while it is the client that waits for the server.
    pub fn wait(&self, now: Instant) -> Option<Wait> {
        let state = self.state();
        match (state.blocked.zip(state.first_blocked), state.phase) {
            (Some((blocked, first)), _) => Some(Wait { quiet: now - blocked, total: now - first }),
            (None, Phase::Reply) => None,
            (None, _) => Some(Wait { quiet: now - state.last_read, total: now - state.phase_started }),
        }
    }

    /// The deadline of a body is its reader's, which can still answer with a 408.
    pub fn is_overdue(&self, now: Instant, timeout: Duration) -> bool {
        let state = self.state();
        match (state.blocked, state.phase) {
            (Some(blocked), _) => now - blocked > LONG_TIMEOUTS * timeout,
            (None, Phase::Idle) => now - state.phase_started > LONG_TIMEOUTS * timeout,
            (None, Phase::Head) => now - state.phase_started > timeout,
            (None, Phase::Body | Phase::Reply) => false,
        }
    }

    /// Takes back the memory that this client's upload or unread reply holds.
    pub fn evict(&self) {
        if self.phase() == Phase::Body { self.upload_refused.notify_waiters() } else { self.closing.notify_one() }
    }

    fn note_read(&self) {
        let (mut state, now) = (self.state(), Instant::now());
        state.last_read = now;
        if state.phase == Phase::Idle {
            (state.phase, state.phase_started) = (Phase::Head, now);
        }
    }

    fn note_write<T>(&self, outcome: Poll<T>) -> Poll<T> {
        let mut state = self.state();
        if outcome.is_pending() {
            let blocked = *state.blocked.get_or_insert_with(Instant::now);
            state.first_blocked.get_or_insert(blocked);
        } else if state.blocked.take().is_some() {
            // The client could not be expected to go on before it had its reply.
            let now = Instant::now();
            (state.phase_started, state.last_read) = (now, now);
        }
        outcome
    }
}

/// A socket that tells its [`Client`] when bytes move.
pub struct Socket {
    pub stream: TcpStream,
    pub client: Arc<Client>,
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let outcome = Pin::new(&mut self.stream).poll_read(context, buffer);
        if outcome.is_ready() {
            self.client.note_read();
        }
        outcome
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let outcome = Pin::new(&mut self.stream).poll_write_vectored(context, parts);
        self.client.note_write(outcome)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
