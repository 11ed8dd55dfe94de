//! A connection's protocol state and its socket, from the connect to the last byte.

use std::io::{self, Read};
use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use ignis_os::raw_socket::{self, IoVec, Socket, Watch};

use crate::handshake::Input;
use crate::polling::PollGroup;
use crate::progress::{Interest, Progress, Task};
use crate::protocol::{ByteStream, Negotiated, Protocol};
use crate::wire::{Role, Setup};
use crate::{Callback, Error, PeerParams, Result, handshake, lock};

/// How long an ended connection waits for the peer to hang up, once its last bytes have stopped moving.
const LINGER: Duration = Duration::from_secs(5);

pub(crate) struct Connection {
    state: Mutex<State>,
    this: Weak<Self>,
    /// The groups of its completion queues.
    groups: Vec<Arc<PollGroup>>,
    /// Whether it is in those groups, as it is while open. It changes only while `state` is locked.
    is_member: AtomicBool,
    pub progress: Arc<Progress>,
}

pub(crate) struct State {
    pub protocol: Protocol,
    pub phase: Phase,
    pub socket: Option<Arc<Socket>>,
    pub deadline: Option<Instant>,
    pub on_disconnect: Vec<Callback>,
    /// Whether the progress thread has this connection among its tasks.
    pub is_task: bool,
}

pub(crate) enum Phase {
    Idle,
    /// `reply` is `None` until TCP has connected and `request` has gone out.
    Connecting {
        request: Setup,
        reply: Option<Vec<u8>>,
        done: Callback<PeerParams>,
    },
    /// The peer has accepted, and waits for `complete_connect`.
    Answered(Negotiated),
    /// We have accepted, and wait for the peer's first frame.
    Accepting(Callback),
    Open,
    /// Closing with unread bytes would reset the connection and could destroy our last frames. So those
    /// frames are sent, and the socket is then drained until the peer closes it.
    Closing {
        sent_all: bool,
        delivery: Delivery,
    },
    Closed,
}

/// Follows the bytes that TCP has yet to deliver.
pub(crate) struct Delivery {
    left: usize,
    moved_at: Instant,
}

impl Delivery {
    fn is_under_way(&mut self, socket: &Socket, now: Instant) -> bool {
        // The end of the stream counts as a byte.
        let left = socket.unacknowledged().unwrap_or(0).saturating_sub(1);
        if std::mem::replace(&mut self.left, left) != left {
            self.moved_at = now;
        }
        left > 0 && now < self.moved_at + handshake::UNREACHABLE_TIMEOUT
    }
}

impl ByteStream for &Socket {
    unsafe fn send(&mut self, io_vecs: &[IoVec]) -> io::Result<usize> {
        // SAFETY: the trait requires every entry to be readable.
        unsafe { raw_socket::send(&***self, io_vecs) }
    }

    unsafe fn receive(&mut self, io_vecs: &[IoVec]) -> io::Result<usize> {
        // SAFETY: the trait requires every entry to be writable.
        unsafe { raw_socket::receive(&***self, io_vecs) }
    }
}

impl Connection {
    pub fn new(protocol: Protocol, groups: Vec<Arc<PollGroup>>, progress: Arc<Progress>) -> Arc<Self> {
        let (phase, on_disconnect) = (Phase::Idle, Vec::new());
        let state = State { protocol, phase, socket: None, deadline: None, on_disconnect, is_task: false };
        let (state, is_member) = (Mutex::new(state), AtomicBool::new(false));
        Arc::new_cyclic(|this| Self { state, this: this.clone(), groups, is_member, progress })
    }

    /// Changes the state from the application's thread.
    pub fn with<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = lock(&self.state);
        let result = change(&mut state);
        self.unlock(state, true);
        result
    }

    /// Updates the phase after a change, unlocks, and runs the callbacks that have become ready.
    fn unlock(&self, mut state: MutexGuard<State>, by_application: bool) {
        let moved_on = state.update_phase();
        let is_open = matches!(state.phase, Phase::Open);
        if is_open != self.is_member.load(SeqCst) {
            self.update_membership(&state, is_open);
        }
        let has_output = state.is_open() && state.protocol.has_output();
        if is_open && (has_output || state.protocol.is_stalled()) {
            self.groups.iter().for_each(|group| group.make_due(state.protocol.id as usize));
        }
        if by_application && (moved_on || has_output && !self.is_polled()) {
            self.progress.wake();
        }
        let callbacks = std::mem::take(&mut state.protocol.callbacks);
        drop(state);
        callbacks.run();
    }

    fn update_membership(&self, state: &State, is_open: bool) {
        let key = state.protocol.id as usize;
        for group in &self.groups {
            match &state.socket {
                Some(socket) if is_open => group.join(key, self.this.clone(), socket.clone()),
                _ => group.leave(key),
            }
        }
        self.is_member.store(is_open, SeqCst);
    }

    /// Whether the application's polls serve the socket, and the progress thread leaves it alone.
    fn is_polled(&self) -> bool {
        self.is_member.load(SeqCst) && self.groups.iter().any(|group| group.is_polled())
    }

    /// Serves the socket from a polling thread.
    pub fn serve_by_polling(&self) {
        let mut state = lock(&self.state);
        if !matches!(state.phase, Phase::Open) {
            return;
        }
        // An ack can wait for the next post or poll, and so share a system call with the reply.
        state.exchange(true);
        self.unlock(state, true);
    }
}

impl Task for Connection {
    fn interest(&self, now: Instant) -> Option<Interest> {
        if self.is_member.load(SeqCst)
            && let Some(deadline) = self.groups.iter().filter_map(|group| group.next_check(now)).min()
        {
            return Some(Interest { deadline: Some(deadline), ..Interest::default() });
        }
        let mut state = lock(&self.state);
        let mut deadline = state.deadline;
        let (read, write) = match &state.phase {
            Phase::Idle | Phase::Closed => {
                state.is_task = false;
                return None;
            }
            Phase::Connecting { reply, .. } => (reply.is_some(), reply.is_none()),
            Phase::Answered(_) => (false, false),
            Phase::Accepting(_) | Phase::Open => {
                let stall = state.protocol.stall();
                deadline = if stall == Some(true) { Some(now) } else { deadline };
                (stall.is_none(), state.protocol.has_output())
            }
            Phase::Closing { sent_all, .. } => (true, !sent_all),
        };
        let is_delivering = state.protocol.completes_early() && state.is_delivering(now);
        Some(Interest { socket: state.socket.clone(), read, write, deadline, is_delivering })
    }

    fn run(&self, now: Instant) {
        if self.is_polled() {
            return;
        }
        let mut state = lock(&self.state);
        match state.phase {
            Phase::Connecting { .. } => state.advance_connect(),
            Phase::Accepting(_) => state.advance_accept(),
            Phase::Open => state.exchange(false),
            Phase::Closing { .. } => state.linger(),
            _ => {}
        }
        state.update_phase();
        if state.deadline.is_some_and(|deadline| deadline <= now) {
            if state.is_delivering(now) {
                state.deadline = Some(now + LINGER);
            } else {
                state.give_up(Error::TimedOut);
            }
        }
        self.unlock(state, false);
    }
}

impl State {
    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Accepting(_) | Phase::Open)
    }

    /// Whether the connection has ended, and its last bytes are still going out.
    fn is_delivering(&mut self, now: Instant) -> bool {
        match (&self.socket, &mut self.phase) {
            (Some(socket), Phase::Closing { delivery, .. }) => delivery.is_under_way(socket, now),
            _ => false,
        }
    }

    pub fn transmit(&mut self) {
        if let Some(mut socket) = self.socket.as_deref().filter(|_| self.protocol.has_output()) {
            self.protocol.transmit(&mut socket);
        }
    }

    fn exchange(&mut self, delay_ack: bool) {
        self.transmit();
        let Some(mut socket) = self.socket.as_deref() else { return };
        self.protocol.receive(&mut socket);
        if !delay_ack || self.protocol.has_more_than_an_ack() {
            self.transmit();
        }
    }

    /// Moves to the phase that the protocol's state calls for. Returns whether the phase changed.
    fn update_phase(&mut self) -> bool {
        let ended = self.protocol.has_ended();
        let next = match self.phase {
            Phase::Closing { .. } | Phase::Closed => return false,
            Phase::Accepting(_) | Phase::Open if ended => {
                Phase::Closing { sent_all: false, delivery: Delivery { left: 0, moved_at: Instant::now() } }
            }
            _ if ended => Phase::Closed,
            Phase::Accepting(_) if self.protocol.has_first_frame() => Phase::Open,
            _ => return false,
        };
        let has_first_frame = self.protocol.has_first_frame();
        self.deadline = None;
        self.withdraw_request();
        match std::mem::replace(&mut self.phase, next) {
            Phase::Accepting(done) => {
                self.protocol.callbacks.add(done, if has_first_frame { Ok(()) } else { Err(Error::Aborted) })
            }
            Phase::Connecting { done, .. } => self.protocol.callbacks.add(done, Err(Error::Cancelled)),
            _ => {}
        }
        if ended {
            self.protocol.callbacks.succeed_all(&mut self.on_disconnect);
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
        let (Some(socket), Phase::Closing { sent_all, .. }) = (self.socket.as_deref(), &mut self.phase)
        else {
            return;
        };
        if !*sent_all && !self.protocol.has_output() {
            *sent_all = true;
            let _ = socket.shutdown(Shutdown::Write);
        }
        match (&**socket).read(&mut [0; 16 << 10]) {
            Ok(1..) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => (self.phase, self.socket, self.deadline) = (Phase::Closed, None, None),
        }
    }

    /// Abandons setup or lingering. A queue pair that was connecting may try again.
    pub fn give_up(&mut self, error: Error) {
        if matches!(error, Error::Cancelled | Error::TimedOut) {
            self.withdraw_request();
        }
        match std::mem::replace(&mut self.phase, Phase::Closed) {
            Phase::Connecting { done, .. } => {
                self.phase = Phase::Idle;
                self.protocol.callbacks.add(done, Err(error));
            }
            Phase::Accepting(done) => {
                self.phase = Phase::Open;
                self.protocol.close();
                return self.protocol.callbacks.add(done, Err(error));
            }
            Phase::Closing { .. } => {}
            other => return self.phase = other,
        }
        (self.socket, self.deadline) = (None, None);
    }

    fn withdraw_request(&self) {
        if let (Some(socket), Phase::Connecting { reply: Some(_), .. }) = (&self.socket, &self.phase) {
            handshake::withdraw_request(socket);
        }
    }

    fn advance_accept(&mut self) {
        match self.socket.as_deref().map(|socket| handshake::peek(socket)) {
            Some(Input::Closed) if !self.protocol.has_staged_input() => self.give_up(Error::Declined),
            Some(Input::Bytes | Input::Closed) => self.exchange(false),
            Some(Input::Reset) => self.give_up(Error::Aborted),
            Some(Input::Nothing) | None => {}
        }
    }

    fn advance_connect(&mut self) {
        match self.await_reply() {
            Ok(None) => {}
            Ok(Some((negotiated, peer_params))) => {
                self.deadline = None;
                if let Phase::Connecting { done, .. } =
                    std::mem::replace(&mut self.phase, Phase::Answered(negotiated))
                {
                    self.protocol.callbacks.add(done, Ok(peer_params));
                }
            }
            Err(error) => self.give_up(error),
        }
    }

    fn await_reply(&mut self) -> Result<Option<(Negotiated, PeerParams)>> {
        let (Some(socket), Phase::Connecting { request, reply, .. }) =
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
        let negotiated = handshake::conclude(request, &frame)?;
        Ok(Some((negotiated, PeerParams::new(socket, &frame, Some(negotiated.limits))?)))
    }
}
