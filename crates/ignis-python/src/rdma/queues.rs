//! Posting requests, and collecting their completions.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use ignis::rdma::{self, Buffers, ErrorKind, Request};
use pyo3::prelude::*;

use super::region::{MemoryRegion, RemoteRegion, Slice};
use crate::arguments::argument;
use crate::error::{Raise, exception, invalid};
use crate::view::View;
use crate::waiting::{duration, in_slices};

/// Repeats a wait in short slices, so that Ctrl-C can end it.
pub fn wait_interruptibly<T: Send>(
    py: Python<'_>,
    timeout: f64,
    what: &str,
    wait: impl Fn(Duration) -> rdma::Result<T> + Sync,
) -> PyResult<T> {
    let attempt = |slice| {
        Some(wait(slice)).filter(|it| !it.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut))
    };
    match in_slices(py, duration(timeout)?, attempt)? {
        Some(outcome) => outcome.map_err(Raise::raise),
        None => Err(exception("TimedOutError", format!("no {what} came within {timeout} s"), &[])),
    }
}

/// How a request ended. Its memory may be used again.
#[pyclass(frozen, module = "ignis.rdma")]
pub struct Completion {
    /// The number that the request was posted with.
    #[pyo3(get)]
    id: u64,
    /// The `id` of the queue pair that carried the request. It is `None` for a shared receive that none took.
    #[pyo3(get)]
    queue_pair: Option<u64>,
    /// The kind of request, such as "send", "receive", "read" or "write".
    #[pyo3(get)]
    operation: String,
    /// Such as "success", "flushed", "local_error", "transport_error" or "receiver_not_ready".
    #[pyo3(get)]
    status: String,
    /// The value that a peer's write carried.
    #[pyo3(get)]
    immediate: Option<u32>,
    code: rdma::CompletionCode,
    outcome: PyResult<usize>,
}

fn snake_case(name: impl std::fmt::Debug) -> String {
    let word = |letter: char| {
        if letter.is_uppercase() { format!("_{}", letter.to_lowercase()) } else { letter.into() }
    };
    format!("{name:?}").chars().map(word).collect::<String>()[1..].into()
}

impl From<rdma::Completion> for Completion {
    fn from(it: rdma::Completion) -> Self {
        let (operation, status) = (snake_case(it.operation()), snake_case(it.status()));
        let outcome = it.result().map_err(Raise::raise);
        let (id, queue_pair, immediate) = (it.id(), it.queue_pair(), it.immediate());
        Self { id, queue_pair, operation, status, immediate, code: it.status().code(), outcome }
    }
}

#[pymethods]
impl Completion {
    /// The class of `status`, as a `CompletionCode`.
    #[getter]
    fn code<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        py.import("ignis.rdma")?.call_method1("CompletionCode", (self.code as u32,))
    }

    /// The bytes that were moved. It raises if the request failed.
    fn result(&self, py: Python<'_>) -> PyResult<usize> {
        self.outcome.as_ref().copied().map_err(|error| error.clone_ref(py))
    }

    fn __repr__(&self) -> String {
        format!("<Completion of {} {}: {}>", self.operation, self.id, self.status)
    }
}

/// Where requests end. A request holds its memory until its completion is taken from here.
#[pyclass(frozen, module = "ignis.rdma")]
pub struct CompletionQueue(pub Arc<rdma::CompletionQueue>);

#[pymethods]
impl CompletionQueue {
    #[getter]
    fn depth(&self) -> usize {
        self.0.depth()
    }

    /// The next completion, if there is one.
    fn poll(&self) -> PyResult<Option<Completion>> {
        Ok(self.0.poll().map_err(Raise::raise)?.map(Completion::from))
    }

    /// Waits for the next completion.
    #[pyo3(signature = (timeout=600.0))]
    fn wait(&self, py: Python<'_>, #[pyo3(from_py_with = argument)] timeout: f64) -> PyResult<Completion> {
        wait_interruptibly(py, timeout, "completion", |slice| self.0.wait(slice)).map(Completion::from)
    }
}

/// One end of a connection. Where it takes memory, give a region, a slice of one, or a list of those.
#[pyclass(frozen, module = "ignis.rdma")]
pub struct QueuePair(
    pub rdma::QueuePair,
    /// The completion queues stay alive, so that closing the adapter can release their requests' memory.
    pub [Arc<rdma::CompletionQueue>; 2],
);

fn lend_one(memory: &Bound<'_, PyAny>) -> PyResult<Buffers> {
    match (memory.cast::<MemoryRegion>().map(Bound::get), memory.cast::<Slice>().map(Bound::get)) {
        (Ok(region), _) => region.registration.lend(0..region.size),
        (_, Ok(slice)) => slice.registration.lend(slice.range.clone()),
        _ => Err(invalid(format!(
            "{} is not registered memory; pass a region or a slice of one",
            memory.get_type().name()?
        ))),
    }
}

fn lend(memory: &Bound<'_, PyAny>) -> PyResult<Buffers> {
    match memory.extract::<Vec<Bound<'_, PyAny>>>() {
        Ok(parts) => parts.iter().map(lend_one).collect(),
        Err(_) => lend_one(memory),
    }
}

impl QueuePair {
    fn post(&self, py: Python<'_>, request: Request<'_>, id: u64) -> PyResult<()> {
        py.detach(|| self.0.post(request.id(id))).map_err(|refused| refused.error.raise())
    }
}

#[pymethods]
impl QueuePair {
    /// Posts memory for the peer's next send.
    #[pyo3(signature = (memory, id=0))]
    fn receive(&self, memory: &Bound<'_, PyAny>, #[pyo3(from_py_with = argument)] id: u64) -> PyResult<()> {
        self.0.receive(lend(memory)?, id).map_err(|refused| refused.error.raise())
    }

    /// Sends into the peer's next receive. A few `bytes` need no registration.
    #[pyo3(signature = (memory, id=0))]
    fn send(
        &self,
        py: Python<'_>,
        memory: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = argument)] id: u64,
    ) -> PyResult<()> {
        if memory.is_instance_of::<pyo3::types::PyBytes>() {
            return self.post(py, Request::send_inline(View::of_buffer(memory)?.as_slice()), id);
        }
        self.post(py, Request::send(lend(memory)?), id)
    }

    /// Writes to the start of `remote`. With `immediate`, it also uses up one of the peer's receives.
    #[pyo3(signature = (memory, remote, id=0, *, immediate=None))]
    fn write(
        &self,
        py: Python<'_>,
        memory: &Bound<'_, PyAny>,
        remote: &RemoteRegion,
        #[pyo3(from_py_with = argument)] id: u64,
        #[pyo3(from_py_with = argument)] immediate: Option<u32>,
    ) -> PyResult<()> {
        let request = Request::write(lend(memory)?, remote.0);
        self.post(py, if let Some(value) = immediate { request.immediate(value) } else { request }, id)
    }

    /// Fills `memory` from the start of `remote`.
    #[pyo3(signature = (memory, remote, id=0))]
    fn read(
        &self,
        py: Python<'_>,
        memory: &Bound<'_, PyAny>,
        remote: &RemoteRegion,
        #[pyo3(from_py_with = argument)] id: u64,
    ) -> PyResult<()> {
        self.post(py, Request::read(lend(memory)?, remote.0), id)
    }

    /// A number that no other queue pair of this process has. Its completions carry it.
    #[getter]
    fn id(&self) -> u64 {
        self.0.id()
    }

    #[getter]
    fn connected(&self) -> bool {
        self.0.is_connected()
    }

    /// Disconnects. Every request then has its completion, flushed if it had not ended. It can be repeated.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.flush()).map_err(Raise::raise)
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyAny>) -> PyResult<()> {
        self.close(py)
    }
}

/// Receives that many queue pairs draw on. While there is none, a message waits.
#[pyclass(frozen, module = "ignis.rdma")]
pub struct SharedReceiveQueue(pub rdma::SharedReceiveQueue, pub Arc<rdma::CompletionQueue>);

#[pymethods]
impl SharedReceiveQueue {
    #[getter]
    fn depth(&self) -> usize {
        self.0.depth()
    }

    /// Makes an unconnected queue pair that receives from this queue.
    #[pyo3(signature = (send_cq, send_depth=None, sge_count=None))]
    fn create_queue_pair(
        &self,
        send_cq: &CompletionQueue,
        send_depth: Option<Bound<'_, PyAny>>,
        sge_count: Option<Bound<'_, PyAny>>,
    ) -> PyResult<QueuePair> {
        let pair = self.0.create_queue_pair(&send_cq.0, super::pair_options(send_depth, None, sge_count)?);
        Ok(QueuePair(pair.map_err(Raise::raise)?, [Arc::clone(&send_cq.0), Arc::clone(&self.1)]))
    }

    /// Posts memory for the next send on any of the queue pairs.
    #[pyo3(signature = (memory, id=0))]
    fn receive(&self, memory: &Bound<'_, PyAny>, #[pyo3(from_py_with = argument)] id: u64) -> PyResult<()> {
        self.0.receive(lend(memory)?, id).map_err(|refused| refused.error.raise())
    }

    /// Closes its queue pairs, and completes the receives that are left as flushed. It can be repeated.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.flush()).map_err(Raise::raise)
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyAny>) -> PyResult<()> {
        self.close(py)
    }
}
