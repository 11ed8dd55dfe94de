//! Calls in flight on host memory.

#![forbid(unsafe_code)]

use std::sync::Mutex;
use std::task::Context;
use std::time::Duration;

use ignis::dynamic;
use pyo3::prelude::*;

use crate::arguments::argument;
use crate::communicator::NativeComm;
use crate::completions::Completions;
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

    /// Puts `token` in `completions` once a part that is now in flight has ended, or at once if none is.
    #[pyo3(name = "_notify")]
    fn notify(&self, completions: &Completions, token: u64) {
        let waker = completions.waker(token);
        if self.call.poll(&mut Context::from_waker(&waker)).is_ready() {
            waker.wake();
        }
    }

    /// Waits until it has ended, and raises its error. For a receive, returns the rank that sent; else this one.
    ///
    /// If `timeout` seconds pass first, it raises `TimedOutError` and the call runs on.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, #[pyo3(from_py_with = argument)] timeout: Option<f64>) -> PyResult<usize> {
        if is_in_signal_handler() && !self.call.is_done() {
            return Err(misuse("a signal handler that interrupts a call cannot wait for another"));
        }
        if let Some(limit) = timeout.map(duration).transpose()?
            && in_slices(py, limit, |slice| self.call.ends_within(slice).then_some(()))?.is_none()
        {
            return Err(runs_on(limit));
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

/// The error of a wait that has given up on a call.
pub fn runs_on(limit: Duration) -> PyErr {
    exception("TimedOutError", format!("the call has not ended after {limit:?}, and runs on"), &[])
}
