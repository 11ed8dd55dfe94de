//! An endpoint and its socket, from dialling to the last byte.
//!
//! Waking a thread costs more than a small message does. So while the application polls, it serves
//! the socket itself, and the progress thread only looks in now and then to see whether it still does.

use std::io::{self, Read};
use std::net::Shutdown;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use ignis_os::raw_socket::{self, Piece, Socket, Watch};

use crate::progress::{Interest, Progress, Task};
use crate::protocol::{Endpoint, Pipe, Terms};
use crate::wire::{Role, Setup};
use crate::{Callback, Error, Offer, Result, handshake, lock};

/// How often the progress thread looks in.
const LOOK_IN: Duration = Duration::from_millis(1);
/// How long an ended connection waits for the peer to read its last frames and hang up.
const LINGER: Duration = Duration::from_secs(5);

/// Who serves the socket. The progress thread does:
const WATCHED: u8 = 0;
/// The application has polled since the progress thread last looked.
const ATTENDED: u8 = 1;
/// It has not, so the thread takes over when it next looks.
const LAPSING: u8 = 2;

pub(crate) struct Connection {
    state: Mutex<State>,
    service: AtomicU8,
    /// Until when the progress thread stays away.
    look_in: Mutex<Instant>,
    pub progress: Arc<Progress>,
}

pub(crate) struct State {
    pub endpoint: Endpoint,
    pub phase: Phase,
    pub socket: Option<Arc<Socket>>,
    pub deadline: Option<Instant>,
    pub on_disconnect: Vec<Callback>,
    /// Whether the progress thread has this among its tasks.
    pub is_task: bool,
}

pub(crate) enum Phase {
    Idle,
    /// `reply` is `None` until TCP has connected and `request` has gone out.
    Dialling {
        request: Setup,
        reply: Option<Vec<u8>>,
        done: Callback<Offer>,
    },
    /// The peer has accepted, and waits for `complete_connect`.
    Answered(Terms),
    /// We have accepted, and wait for the peer's first frame.
    Accepting(Callback),
    Open,
    /// Closing with unread bytes would reset the connection and could destroy our last frames.
    /// So they are sent, and the socket is then drained until the peer hangs up.
    Closing {
        said_all: bool,
    },
    Closed,
}

impl Pipe for &Socket {
    unsafe fn send(&mut self, pieces: &[Piece]) -> io::Result<usize> {
        // SAFETY: the caller's promise.
        unsafe { raw_socket::send(&***self, pieces) }
    }

    unsafe fn receive(&mut self, pieces: &[Piece]) -> io::Result<usize> {
        // SAFETY: the caller's promise.
        unsafe { raw_socket::receive(&***self, pieces) }
    }
}

impl Connection {
    pub fn new(endpoint: Endpoint, progress: Arc<Progress>) -> Self {
        let (phase, on_disconnect) = (Phase::Idle, Vec::new());
        let state = State { endpoint, phase, socket: None, deadline: None, on_disconnect, is_task: false };
        let look_in = Mutex::new(Instant::now());
        Self { state: Mutex::new(state), service: AtomicU8::new(WATCHED), look_in, progress }
    }

    /// Changes the state from the application's thread.
    pub fn with<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = lock(&self.state);
        let result = change(&mut state);
        self.leave(state, true);
        result
    }

    /// Follows up on a change, unlocks, and runs the callbacks that became due.
    fn leave(&self, mut state: MutexGuard<State>, by_application: bool) {
        let moved_on = state.settle();
        let unsent =
            || self.service.load(SeqCst) == WATCHED && state.is_open() && state.endpoint.has_output();
        if by_application && (moved_on || unsent()) {
            self.hand_over_now();
        }
        let due = std::mem::take(&mut state.endpoint.due);
        drop(state);
        due.run();
    }

    /// Serves the socket from a polling thread.
    pub fn attend(&self) {
        let mut state = lock(&self.state);
        if !matches!(state.phase, Phase::Open) {
            return;
        }
        if self.service.swap(ATTENDED, SeqCst) == WATCHED {
            self.progress.wake();
        }
        // A receipt can wait for the next post or poll, and so share a reply's system call.
        state.exchange(true);
        self.leave(state, true);
    }

    /// The application is going to sleep.
    pub fn hand_over(&self) {
        if self.service.load(SeqCst) != WATCHED {
            self.hand_over_now();
        }
    }

    pub fn hand_over_now(&self) {
        self.service.store(WATCHED, SeqCst);
        self.progress.wake();
    }

    /// When to look in again, or `None` if the socket is the progress thread's to serve.
    fn stay_away_until(&self, now: Instant) -> Option<Instant> {
        let mut look_in = lock(&self.look_in);
        let step = |from, to| self.service.compare_exchange(from, to, SeqCst, SeqCst).is_ok();
        if now >= *look_in && !step(LAPSING, WATCHED) && step(ATTENDED, LAPSING) {
            *look_in = now + LOOK_IN;
        }
        (self.service.load(SeqCst) != WATCHED).then_some(*look_in)
    }
}

impl Task for Connection {
    fn interest(&self, now: Instant) -> Option<Interest> {
        if let Some(deadline) = self.stay_away_until(now) {
            return Some(Interest { deadline: Some(deadline), ..Interest::default() });
        }
        let mut state = lock(&self.state);
        let mut deadline = state.deadline;
        let (read, write) = match &state.phase {
            Phase::Idle | Phase::Closed => {
                state.is_task = false;
                return None;
            }
            Phase::Dialling { reply, .. } => (reply.is_some(), reply.is_none()),
            Phase::Answered(_) => (false, false),
            Phase::Accepting(_) | Phase::Open => {
                let stall = state.endpoint.stall();
                deadline = if stall == Some(true) { Some(now) } else { deadline };
                (stall.is_none(), state.endpoint.has_output())
            }
            Phase::Closing { said_all } => (true, !said_all),
        };
        Some(Interest { socket: state.socket.clone(), read, write, deadline })
    }

    fn run(&self, now: Instant) {
        if self.service.load(SeqCst) != WATCHED {
            return;
        }
        let mut state = lock(&self.state);
        match state.phase {
            Phase::Dialling { .. } => state.dial(),
            Phase::Accepting(_) | Phase::Open => state.exchange(false),
            Phase::Closing { .. } => state.linger(),
            _ => {}
        }
        state.settle();
        if state.deadline.is_some_and(|deadline| deadline <= now) {
            state.give_up(Error::TimedOut);
        }
        self.leave(state, false);
    }
}

impl State {
    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Accepting(_) | Phase::Open)
    }

    pub fn transmit(&mut self) {
        if let Some(mut socket) = self.socket.as_deref().filter(|_| self.endpoint.has_output()) {
            self.endpoint.transmit(&mut socket);
        }
    }

    fn exchange(&mut self, hold_receipt: bool) {
        self.transmit();
        let Some(mut socket) = self.socket.as_deref() else { return };
        self.endpoint.receive(&mut socket);
        if !hold_receipt || self.endpoint.has_more_than_a_receipt() {
            self.transmit();
        }
    }

    /// Moves to the phase that the endpoint's state calls for. Returns whether it did.
    fn settle(&mut self) -> bool {
        let ended = self.endpoint.has_ended();
        let next = match self.phase {
            Phase::Closing { .. } | Phase::Closed => return false,
            Phase::Accepting(_) | Phase::Open if ended => Phase::Closing { said_all: false },
            _ if ended => Phase::Closed,
            Phase::Accepting(_) if self.endpoint.has_heard_peer() => Phase::Open,
            _ => return false,
        };
        let heard = self.endpoint.has_heard_peer();
        self.deadline = None;
        match std::mem::replace(&mut self.phase, next) {
            Phase::Accepting(done) => {
                self.endpoint.due.add(done, if heard { Ok(()) } else { Err(Error::Aborted) })
            }
            Phase::Dialling { done, .. } => self.endpoint.due.add(done, Err(Error::Cancelled)),
            _ => {}
        }
        if ended {
            self.on_disconnect.drain(..).for_each(|callback| self.endpoint.due.add(callback, Ok(())));
        }
        match self.phase {
            Phase::Closing { .. } => {
                self.deadline = Some(Instant::now() + LINGER);
                self.linger();
            }
            Phase::Closed => self.socket = None,
            _ => {}
        }
        true
    }

    fn linger(&mut self) {
        self.transmit();
        let (Some(socket), Phase::Closing { said_all }) = (self.socket.as_deref(), &mut self.phase) else {
            return;
        };
        if !*said_all && !self.endpoint.has_output() {
            *said_all = true;
            let _ = socket.shutdown(Shutdown::Write);
        }
        match (&**socket).read(&mut [0; 16 << 10]) {
            Ok(1..) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => (self.phase, self.socket, self.deadline) = (Phase::Closed, None, None),
        }
    }

    /// Abandons setup or lingering. A queue pair that was dialling may dial again.
    pub fn give_up(&mut self, error: Error) {
        match std::mem::replace(&mut self.phase, Phase::Closed) {
            Phase::Dialling { done, .. } => {
                self.phase = Phase::Idle;
                self.endpoint.due.add(done, Err(error));
            }
            Phase::Accepting(done) => {
                self.phase = Phase::Open;
                self.endpoint.close();
                return self.endpoint.due.add(done, Err(error));
            }
            Phase::Closing { .. } => {}
            other => return self.phase = other,
        }
        (self.socket, self.deadline) = (None, None);
    }

    fn dial(&mut self) {
        match self.await_reply() {
            Ok(None) => {}
            Ok(Some((terms, offer))) => {
                self.deadline = None;
                if let Phase::Dialling { done, .. } =
                    std::mem::replace(&mut self.phase, Phase::Answered(terms))
                {
                    self.endpoint.due.add(done, Ok(offer));
                }
            }
            Err(error) => self.give_up(error),
        }
    }

    fn await_reply(&mut self) -> Result<Option<(Terms, Offer)>> {
        let (Some(socket), Phase::Dialling { request, reply, .. }) =
            (self.socket.as_deref(), &mut self.phase)
        else {
            return Ok(None);
        };
        let Some(bytes) = reply else {
            let mut watch = [Watch::new(&**socket, false, true)];
            raw_socket::wait(&mut watch, Some(Duration::ZERO));
            if let Some(error) = socket.take_error()? {
                return Err(error.into());
            }
            if watch[0].is_ready() {
                handshake::send_frame(socket, request, Role::Request)?;
                *reply = Some(Vec::new());
            }
            return Ok(None);
        };
        let Some(frame) = handshake::receive_frame(socket, bytes, Role::Reply)? else { return Ok(None) };
        let terms = handshake::conclude(request, &frame)?;
        Ok(Some((terms, Offer::new(socket, &frame, Some(terms.limits))?)))
    }
}
