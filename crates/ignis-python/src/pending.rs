//! Calls in flight, and a queue that hears when they end.

#![forbid(unsafe_code)]

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};

use ignis::dynamic;
use pyo3::prelude::*;

use crate::communicator::NativeComm;
use crate::error::{exception, misuse};
use crate::lock;
use crate::view::View;
use crate::waiting::{duration, in_slices, is_in_signal_handler};

/// A call in flight. Dropping it changes nothing about the call.
#[pyclass(frozen, module = "ignis")]
pub struct Pending {
    owner: Py<NativeComm>,
    pub call: dynamic::Pending,
    /// The call's memory. The engine's threads never free it, since that takes the GIL.
    views: Mutex<Vec<View>>,
    /// Whether the call's timeout runs only once it is waited for.
    pub defers_timeout: bool,
}

impl Pending {
    pub fn new(owner: &Bound<'_, NativeComm>, call: dynamic::Pending, views: Vec<View>) -> Self {
        Self { owner: owner.clone().unbind(), call, views: Mutex::new(views), defers_timeout: false }
    }

    fn take_views(&self) -> Vec<View> {
        std::mem::take(&mut lock(&self.views))
    }
}

#[pymethods]
impl Pending {
    /// Whether it has ended, well or badly.
    fn is_done(&self) -> bool {
        let done = self.call.is_done();
        if done {
            drop(self.take_views());
        }
        done
    }

    /// Starts a timeout that was deferred.
    #[pyo3(name = "_start_timeout")]
    fn start_timeout(&self) {
        if let Some(timeout) = self.owner.get().inner.timeout().filter(|_| self.defers_timeout) {
            self.call.restart_timeout(timeout);
        }
    }

    /// Waits until it has ended, and raises its error. For a receive, returns the rank that sent; else this one.
    ///
    /// If `timeout` seconds pass first, it raises `TimedOutError` and the call runs on.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<usize> {
        if is_in_signal_handler() && !self.call.is_done() {
            return Err(misuse("a signal handler that interrupts a call cannot wait for another"));
        }
        if let Some(limit) = timeout.map(duration).transpose()?
            && in_slices(py, limit, |slice| self.call.ends_within(slice).then_some(()))?.is_none()
        {
            let message = format!("the call has not ended after {limit:?}, and runs on");
            return Err(exception("TimedOutError", message, &[]));
        }
        self.start_timeout();
        let outcome = self.owner.get().wait(py, |stop| self.call.wait(stop));
        self.is_done();
        Ok(outcome?.source)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if !self.call.is_done() {
            self.owner.get().inner.keep(&self.call, Box::new(self.take_views()));
        }
    }
}

/// Sends its token when it is woken.
struct TokenWaker(Sender<u64>, u64);

impl Wake for TokenWaker {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(self.1);
    }
}

/// A queue of tokens, which lets one thread sleep until any of many calls has ended.
#[pyclass(frozen, module = "ignis._native")]
pub struct Completions(Sender<u64>, Mutex<Receiver<u64>>);

#[pymethods]
impl Completions {
    #[new]
    fn new() -> Self {
        let (sender, receiver) = channel();
        Self(sender, Mutex::new(receiver))
    }

    /// Puts `token` in the queue once a part of `pending` that is now in flight has ended, or at once if none is.
    fn watch(&self, pending: &Pending, token: u64) {
        let waker = Waker::from(Arc::new(TokenWaker(self.0.clone(), token)));
        if pending.call.poll(&mut Context::from_waker(&waker)).is_ready() {
            waker.wake();
        }
    }

    fn put(&self, token: u64) {
        let _ = self.0.send(token);
    }

    /// The next token, unless `timeout` seconds pass first.
    fn take(&self, py: Python<'_>, timeout: f64) -> PyResult<Option<u64>> {
        duration(timeout).map(|limit| py.detach(|| lock(&self.1).recv_timeout(limit).ok()))
    }
}
