//! How the engine reports a call that it finishes on another thread's behalf.

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};
use std::task::Waker;
use std::time::Duration;

use crate::{Received, Result, lock};

/// How a call ended. A receive names its sender; anything else names this rank.
pub(crate) type Outcome = Result<Received>;

#[derive(Default)]
pub(crate) struct Completion {
    done: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    outcome: Option<Outcome>,
    waker: Option<Waker>,
    /// Whether a thread has slept on `changed`. Telling nobody would still cost a system call.
    awaited: bool,
    kept: Vec<Box<dyn Any + Send>>,
    /// A timeout that the engine has yet to take up.
    new_timeout: Option<Duration>,
}

impl Completion {
    /// The engine has finished with the call's memory.
    pub fn finish(&self, outcome: Outcome) {
        let mut state = lock(&self.state);
        state.outcome = Some(outcome);
        self.done.store(true, Ordering::Release);
        let (waker, kept, awaited) = (state.waker.take(), std::mem::take(&mut state.kept), state.awaited);
        drop(state);
        drop(kept);
        if awaited {
            self.changed.notify_all();
        }
        waker.into_iter().for_each(Waker::wake);
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        self.done.load(Ordering::Acquire)
    }

    /// The outcome, or else `waker` is woken when there is one.
    pub fn outcome(&self, waker: Option<&Waker>) -> Option<Outcome> {
        let mut state = lock(&self.state);
        if state.outcome.is_none() && waker.is_some() {
            state.waker = waker.cloned();
        }
        state.outcome.clone()
    }

    /// Sleeps until the call ends or `limit` passes. May return early.
    pub fn sleep(&self, limit: Duration) {
        let mut state = lock(&self.state);
        if state.outcome.is_none() {
            state.awaited = true;
            drop(self.changed.wait_timeout(state, limit).unwrap_or_else(PoisonError::into_inner));
        }
    }

    pub fn set_new_timeout(&self, timeout: Duration) {
        lock(&self.state).new_timeout = Some(timeout);
    }

    pub fn take_new_timeout(&self) -> Option<Duration> {
        lock(&self.state).new_timeout.take()
    }

    /// Holds `memory` until the call ends.
    pub fn keep(&self, memory: Box<dyn Any + Send>) {
        let mut state = lock(&self.state);
        if state.outcome.is_none() {
            state.kept.push(memory);
        }
    }
}
