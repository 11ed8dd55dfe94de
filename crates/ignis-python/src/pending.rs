//! Calls in flight on host memory.

#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Context;
use std::time::Duration;

use ignis::{Received, dynamic};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyType};

use crate::arguments::{argument, refused};
use crate::communicator::NativeComm;
use crate::completions::Completions;
use crate::error::{exception, invalid, misuse};
use crate::lock;
use crate::view::View;
use crate::waiting::{duration, in_slices, is_in_signal_handler};
use crate::wakeups::{Wakeups, Watchers, awaiting};

type Any<'py> = Bound<'py, PyAny>;

/// What a wait returns.
pub enum Returns {
    /// The rank that sent, or else this one.
    Source,
    Received,
    /// The object that the message unpickles to. A message can be taken only once, so that is kept.
    Object(PyOnceLock<PyResult<Py<PyAny>>>),
}

/// A call in flight. Dropping it changes nothing about the call, so a dropped receive still takes a message.
#[pyclass(frozen, generic, module = "ignis")]
pub struct Pending {
    owner: Py<NativeComm>,
    pub call: dynamic::Pending,
    /// The call's memory. The engine's threads never free it, since that takes the GIL.
    views: Mutex<Vec<View>>,
    /// Whether the call's timeout runs only once it is waited for.
    pub defers_timeout: bool,
    pub returns: Returns,
    /// Whether it takes a message into its views.
    pub fills_buffer: bool,
    /// Whether its message, if it had matched one, has been left for the next receive.
    is_put_back: AtomicBool,
    watchers: OnceLock<Arc<Watchers>>,
}

impl Pending {
    pub fn new(owner: &Bound<'_, NativeComm>, call: dynamic::Pending, views: Vec<View>) -> Self {
        Self {
            owner: owner.clone().unbind(),
            call,
            views: Mutex::new(views),
            defers_timeout: false,
            returns: Returns::Source,
            fills_buffer: false,
            is_put_back: false.into(),
            watchers: OnceLock::new(),
        }
    }

    fn take_views(&self) -> Vec<View> {
        std::mem::take(&mut lock(&self.views))
    }

    /// Gives up a receive of an object at any stage, unless the object has been returned.
    fn put_back_object(&self, py: Python<'_>) {
        if matches!(&self.returns, Returns::Object(object) if object.get(py).is_none())
            && !self.is_put_back.swap(true, Relaxed)
        {
            self.call.put_back();
        }
    }

    fn unpickle(&self, py: Python<'_>, source: usize) -> PyResult<Py<PyAny>> {
        let payload = self.call.take_payload().ok_or_else(cancelled)?;
        let data = PyBytes::new(py, payload.bytes());
        drop(payload);
        py.import("ignis._objects")?.call_method1("loaded", (&self.owner, data, source)).map(Bound::unbind)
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

    /// Cancels a receive or a probe that has matched no message, and returns whether it is cancelled.
    ///
    /// Then its buffer is untouched, and `wait` raises `CancelledError`. Any other call runs on.
    fn cancel(&self) -> bool {
        self.call.cancel() && self.is_done() || self.is_put_back.load(Relaxed)
    }

    /// Gives the call up for a task that was cancelled. It is false while a message is filling its buffer.
    #[pyo3(name = "_abandon")]
    fn abandon(&self, py: Python<'_>) -> PyResult<bool> {
        self.put_back_object(py);
        if self.cancel() || !self.fills_buffer {
            return Ok(true);
        }
        if !self.call.is_done() {
            return Ok(false);
        }
        // The views have gone if somebody has learnt that the call has ended, and may have used the message.
        if let Some(view) = self.take_views().pop().filter(|_| self.call.wait(None).is_ok()) {
            if !self.call.put_back_from(view.as_slice(), view.element) {
                let message =
                    "there is no memory to put the cancelled receive's message back, so it is in the buffer";
                return Err(exception("ResourceError", message.into(), &[]));
            }
            self.is_put_back.store(true, Relaxed);
        }
        Ok(true)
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

    /// True once `wait` would not block. Until then it is None, and `wakeups` gets `token` at the end.
    #[pyo3(name = "_poll")]
    fn poll_for_loop(&self, wakeups: &Wakeups, token: u64) -> Option<bool> {
        let watchers = self.watchers.get_or_init(Arc::default);
        watchers.watch((&wakeups.0, token), |context| self.call.poll(context)).is_ready().then_some(true)
    }

    /// Waits until it has ended, and raises its error. A receive or a probe returns what its blocking form
    /// does, and any other call this rank.
    ///
    /// If `timeout` seconds pass first, it raises `TimedOutError` and the call runs on.
    #[pyo3(signature = (timeout=None))]
    fn wait<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = argument)] timeout: Option<f64>,
    ) -> PyResult<Any<'py>> {
        if self.is_put_back.load(Relaxed) {
            return Err(cancelled());
        }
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
        let received = outcome?;
        match &self.returns {
            Returns::Source => Ok(received.source.into_pyobject(py)?.into_any()),
            Returns::Received => describe(py, received),
            Returns::Object(object) => match object.get_or_init(py, || self.unpickle(py, received.source)) {
                Ok(object) => Ok(object.bind(py).clone()),
                Err(error) => Err(error.clone_ref(py)),
            },
        }
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Any<'py>> {
        awaiting(this.py(), "result")?.call1((this,))?.call_method0("__await__")
    }

    /// With `throw` and `close`, this makes it a coroutine, which asyncio can run as a task. A mere awaitable
    /// would never learn that its task was cancelled before its first step.
    #[pyo3(signature = (_value, /))]
    fn send<'py>(this: &Bound<'py, Self>, _value: &Any<'py>) -> PyResult<Any<'py>> {
        awaiting(this.py(), "step")?.call1((this, None::<bool>))
    }

    /// For asyncio; see `send`.
    #[pyo3(signature = (error, /))]
    fn throw<'py>(this: &Bound<'py, Self>, error: &Any<'py>) -> PyResult<Any<'py>> {
        awaiting(this.py(), "step")?.call1((this, error))
    }

    /// For asyncio; see `send`.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.abandon(py).map(drop)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if matches!(self.returns, Returns::Object(_)) {
            // Nobody could get the object any more.
            Python::try_attach(|py| self.put_back_object(py));
        } else if !self.call.is_done() {
            self.owner.get().inner.keep(&self.call, Box::new(self.take_views()));
        }
    }
}

/// Waits until one of several calls has ended, well or badly, and returns the index of the first that has.
///
/// Its `wait` gives the outcome. If `timeout` seconds pass first, it raises `TimedOutError` and the calls run on.
#[pyfunction]
#[pyo3(signature = (calls, timeout=None))]
pub fn wait_any(calls: &Any<'_>, #[pyo3(from_py_with = argument)] timeout: Option<f64>) -> PyResult<usize> {
    let (py, limit) = (calls.py(), timeout.map_or(Ok(Duration::MAX), duration)?);
    if is_in_signal_handler() {
        return Err(misuse("a signal handler that interrupts a call cannot wait for another"));
    }
    let mut held = Vec::new();
    let read = |error| refused(py, "the calls", error);
    for call in calls.try_iter().map_err(read)? {
        held.push(call.and_then(|call| Ok(call.cast_into::<Pending>()?)).map_err(read)?);
    }
    if held.is_empty() {
        return Err(invalid("wait_any was given no calls, so it would wait for ever"));
    }
    let all: Vec<_> = held.iter().map(|pending| &pending.get().call).collect();
    let late =
        || exception("TimedOutError", format!("no call has ended after {limit:?}, and they run on"), &[]);
    in_slices(py, limit, |slice| dynamic::wait_any(&all, Some(slice)))?.ok_or_else(late)
}

/// Makes an `ignis.Received`.
pub fn describe(py: Python<'_>, received: Received) -> PyResult<Any<'_>> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let Received { source, tag, count, bytes, .. } = received;
    CLASS.import(py, "ignis._messages", "Received")?.call1((source, tag, count, bytes))
}

fn cancelled() -> PyErr {
    exception("CancelledError", "the receive was cancelled".into(), &[])
}

/// The error of a wait that has given up on a call.
pub fn runs_on(limit: Duration) -> PyErr {
    exception("TimedOutError", format!("the call has not ended after {limit:?}, and runs on"), &[])
}
