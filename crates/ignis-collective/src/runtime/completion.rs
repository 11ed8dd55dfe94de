//! How the engine reports a call that it finishes on another thread's behalf.

#![forbid(unsafe_code)]

use std::any::Any;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::sync::{Mutex, OnceLock};
use std::task::Waker;
use std::time::Duration;

use atomic_waker::AtomicWaker;
use event_listener::{Event, EventListener, Listener};

use super::booleans::Booleans;
use super::payload::Payload;
use crate::base::{lock, run_user_code};
use crate::{Error, ErrorKind, Received, Result};

/// How a call ended. A receive names its sender; anything else names this rank.
pub(crate) type Outcome = Result<Received>;

/// Who may end a call. A receive starts `OPEN`, and goes to the engine or to a caller that cancels it, whichever
/// comes first.
const COMMITTED: u8 = 0;
const OPEN: u8 = 1;
const CANCELLED: u8 = 2;

pub(super) fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the receive was cancelled")
}

#[derive(Default)]
pub(crate) struct Completion {
    claim: AtomicU8,
    /// The engine's number for a send or a receive.
    number: AtomicU64,
    /// The place of a receive's message among those that have arrived.
    serial: AtomicU64,
    outcome: OnceLock<Outcome>,
    /// For threads that sleep. A user's waker is kept apart, because an `Event` wakes under its own lock.
    ended: Event,
    waker: AtomicWaker,
    kept: Mutex<Kept>,
}

#[derive(Default)]
struct Kept {
    memory: Vec<Box<dyn Any + Send>>,
    has_sleepers: bool,
    /// A timeout that the engine has yet to take up.
    new_timeout: Option<Duration>,
    payload: Option<Box<Payload>>,
    booleans: Option<Booleans>,
}

/// The user's code that is due because calls have ended. It runs once the engine has been unlocked.
#[derive(Default)]
pub(crate) struct Callbacks {
    memory: Vec<Box<dyn Any + Send>>,
    wakers: Vec<Waker>,
}

impl Callbacks {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.memory.is_empty() && self.wakers.is_empty()
    }

    /// Drops the memory, calls `between`, and then wakes the wakers. A panic in one does not lose the others.
    #[cold]
    pub fn run(self, between: impl FnOnce()) {
        self.memory.into_iter().for_each(|memory| run_user_code(|| drop(memory)));
        between();
        self.wakers.into_iter().for_each(|waker| run_user_code(|| waker.wake()));
    }
}

impl Completion {
    /// Lets a receive be cancelled until the engine commits to it.
    pub fn allow_cancelling(&self) {
        self.claim.store(OPEN, Relaxed);
    }

    /// Claims the call for the engine. If this is false, the call was cancelled and its memory may be gone.
    #[inline]
    pub fn commit(&self) -> bool {
        match self.claim.load(Acquire) {
            OPEN => self.claim.compare_exchange(OPEN, COMMITTED, AcqRel, Acquire).is_ok(),
            claim => claim == COMMITTED,
        }
    }

    /// Claims the call for its caller, who must then finish it.
    pub fn claim_to_cancel(&self) -> bool {
        self.claim.compare_exchange(OPEN, CANCELLED, AcqRel, Acquire).is_ok()
    }

    pub fn is_cancelled(&self) -> bool {
        self.claim.load(Acquire) == CANCELLED
    }

    pub fn number(&self) -> u64 {
        self.number.load(Relaxed)
    }

    pub fn set_number(&self, number: u64) {
        self.number.store(number, Relaxed);
    }

    pub fn serial(&self) -> u64 {
        self.serial.load(Relaxed)
    }

    pub fn set_serial(&self, serial: u64) {
        self.serial.store(serial, Relaxed);
    }

    pub fn set_payload(&self, payload: Payload) {
        lock(&self.kept).payload = Some(Box::new(payload));
    }

    /// Has `finish` repair a receive's buffer before anyone can learn that the call has ended.
    pub(super) fn repair_at_end(&self, booleans: Booleans) {
        lock(&self.kept).booleans = Some(booleans);
    }

    pub fn take_payload(&self) -> Option<Payload> {
        lock(&self.kept).payload.take().map(|payload| *payload)
    }

    /// Records that the engine has finished with the call's memory. This runs none of the user's code.
    pub fn finish(&self, outcome: Outcome, callbacks: &mut Callbacks) {
        let mut kept = lock(&self.kept);
        if let Some(booleans) = kept.booleans.take() {
            booleans.repair();
        }
        let _ = self.outcome.set(outcome);
        callbacks.memory.append(&mut kept.memory);
        callbacks.wakers.extend(self.waker.take());
        if kept.has_sleepers {
            drop(kept);
            self.ended.notify(usize::MAX);
        }
    }

    #[inline]
    pub fn outcome(&self) -> Option<&Outcome> {
        self.outcome.get()
    }

    /// The outcome, or else `waker` is woken when there is one.
    pub fn poll(&self, waker: &Waker) -> Option<&Outcome> {
        if self.outcome().is_none() {
            self.waker.register(waker);
        }
        // A waker that came too late is dropped here, so that the engine never drops one under its lock.
        self.outcome().inspect(|_| drop(self.waker.take()))
    }

    /// What tells of the call's end, unless it has ended.
    pub fn listen(&self) -> Option<EventListener> {
        let listener = self.ended.listen();
        lock(&self.kept).has_sleepers = true;
        self.outcome().is_none().then_some(listener)
    }

    /// Sleeps until the call ends or `limit` passes.
    pub fn sleep(&self, limit: Duration) {
        if let Some(listener) = self.listen() {
            listener.wait_timeout(limit);
        }
    }

    pub fn set_new_timeout(&self, timeout: Duration) {
        lock(&self.kept).new_timeout = Some(timeout);
    }

    pub fn take_new_timeout(&self) -> Option<Duration> {
        lock(&self.kept).new_timeout.take()
    }

    /// Holds `memory` until the call ends. If it has ended, the memory is dropped here, after the lock is released.
    pub fn keep(&self, memory: Box<dyn Any + Send>) {
        let mut kept = lock(&self.kept);
        if self.outcome().is_none() {
            kept.memory.push(memory);
        }
    }
}
