//! Completions and their queue.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crate::error::require;
use crate::polling::PollGroup;
use crate::request::Occupancy;
use crate::{Callback, Error, MAX_COMPLETION_DEPTH, ReadyCallbacks, Result, lock};

/// The kind of request that completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Kind {
    Receive,
    Send,
    Bind,
    Invalidate,
    Read,
    Write,
}

/// How a request ended. Anything but success ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// The request was carried out.
    Success,
    /// The connection ended first, for a reason that is not this request's.
    Flushed,
    /// The request's local memory is not in a region that allows the access.
    LocalAccess,
    /// A Read with a read limit of 0, a Bind of a bound window, or an Invalidate of an unbound one.
    InvalidRequest,
    /// The message is longer than the Receive. Both ends see this.
    ReceiveTooSmall,
    /// The peer had no Receive posted.
    NoReceive,
    /// The peer does not know the token.
    InvalidToken,
    /// The peer has withdrawn the token.
    RevokedToken,
    /// The range is not inside what the token grants.
    OutOfBounds,
    /// The token does not grant this kind of access.
    AccessDenied,
    /// The peer ended the connection over another fault.
    RemoteError,
    /// The connection closed or broke while the request was under way.
    ConnectionLost,
}

/// The outcome of one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// The value given with the request.
    pub context: u64,
    /// The value given with the queue pair.
    pub pair_context: u64,
    /// The kind of request.
    pub kind: Kind,
    /// How the request ended.
    pub status: Status,
    /// The bytes transferred; 0 on failure.
    pub bytes: u32,
}

/// What a notification waits for. An overrun triggers all three.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notify {
    /// The notification fires only on an overrun.
    Errors,
    /// The notification fires on any completion.
    Any,
    /// The notification fires on a failure, or on the Receive of a solicited Send.
    Solicited,
}

/// Holds completions until they are polled. Dropping it cancels its notifications.
pub struct CompletionQueue(pub(crate) Arc<Queue>);

#[derive(Default)]
pub(crate) struct Queue {
    state: Mutex<State>,
    pub group: Arc<PollGroup>,
}

#[derive(Default)]
struct State {
    entries: VecDeque<(Completion, Occupancy)>,
    depth: usize,
    overrun: bool,
    waiters: Vec<(Notify, Callback)>,
    /// Whether any entry has yet to trigger a notification, and whether a solicited one has.
    fresh: bool,
    fresh_solicited: bool,
}

impl State {
    fn wants(&self, kind: Notify) -> bool {
        self.waiters.iter().any(|(wanted, _)| *wanted == kind)
    }

    fn trigger(&mut self, callbacks: &mut ReadyCallbacks) {
        let any = self.fresh && self.wants(Notify::Any);
        if self.overrun || any || self.fresh_solicited && self.wants(Notify::Solicited) {
            (self.fresh, self.fresh_solicited) = (false, false);
            let overrun = self.overrun;
            for (_, callback) in self.waiters.extract_if(.., |(kind, _)| overrun || *kind != Notify::Errors) {
                callbacks.add(callback, if overrun { Err(Error::Overrun) } else { Ok(()) });
            }
        }
    }

    fn take(&mut self, max: usize, each: &mut impl FnMut(Completion)) -> usize {
        let count = max.min(self.entries.len());
        for (completion, occupancy) in self.entries.drain(..count) {
            occupancy.release();
            each(completion);
        }
        if self.entries.is_empty() {
            (self.fresh, self.fresh_solicited) = (false, false);
        }
        count
    }
}

impl Queue {
    /// Returns false if the queue has overrun, and the completion is lost.
    pub fn push(
        &self,
        completion: Completion,
        solicited: bool,
        occupancy: &Occupancy,
        callbacks: &mut ReadyCallbacks,
    ) -> bool {
        let mut state = lock(&self.state);
        state.overrun |= state.entries.len() == state.depth;
        if !state.overrun {
            state.entries.push_back((completion, occupancy.clone()));
            state.fresh = true;
            state.fresh_solicited |= solicited || completion.status != Status::Success;
        }
        state.trigger(callbacks);
        !state.overrun
    }
}

impl CompletionQueue {
    /// Makes a queue for `depth` completions.
    pub fn new(depth: usize) -> Result<Self> {
        let queue = Self(Arc::default());
        queue.resize(depth)?;
        Ok(queue)
    }

    /// Hands up to `max` completions to `each`, which must not call into this crate.
    ///
    /// If the queue is empty and no notification is pending, the calling thread serves the sockets.
    pub fn poll(&self, max: usize, mut each: impl FnMut(Completion)) -> usize {
        let mut state = lock(&self.0.state);
        if state.entries.is_empty() && !state.wants(Notify::Any) && !state.wants(Notify::Solicited) {
            drop(state);
            self.0.group.serve();
            state = lock(&self.0.state);
        }
        state.take(max, &mut each)
    }

    /// Calls back once, when the queue holds an entry that has not triggered a notification before, which may
    /// be at once. One entry triggers every pending callback.
    pub fn notify(&self, kind: Notify, callback: Callback) {
        let mut callbacks = ReadyCallbacks::default();
        let mut state = lock(&self.0.state);
        state.waiters.push((kind, callback));
        state.trigger(&mut callbacks);
        let waiting = kind != Notify::Errors && state.wants(kind);
        drop(state);
        if waiting {
            self.0.group.hand_over();
        }
        callbacks.run();
    }

    /// Ends pending notifications with `Cancelled`.
    pub fn cancel(&self) {
        let waiters = std::mem::take(&mut lock(&self.0.state).waiters);
        crate::cancel_all(waiters.into_iter().map(|(_, callback)| callback));
    }

    /// Changes the depth. `Busy` if more completions than that are waiting.
    pub fn resize(&self, depth: usize) -> Result<()> {
        require((1..=MAX_COMPLETION_DEPTH).contains(&depth), "completion queue depth")?;
        let mut state = lock(&self.0.state);
        let room = depth.checked_sub(state.entries.len()).ok_or(Error::Busy)?;
        let growth = depth.saturating_sub(state.entries.capacity());
        ignis_os::limits::check_address_space(growth * size_of::<(Completion, Occupancy)>())?;
        state.entries.try_reserve_exact(room).map_err(std::io::Error::from)?;
        state.depth = depth;
        Ok(())
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        self.cancel();
    }
}
