//! An agent, and the peers' regions that it has opened.

#![forbid(unsafe_code)]

use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use ignis::ErrorKind;
use ignis::transfer::{self, Notification};
use ignis_os::fork::Generation;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyType};

use super::handle::{Dropped, Transfer};
use super::region::{Region, Registration};
use super::{name_of, parse_access, pieces};
use crate::arguments::argument;
use crate::builder::Builder;
use crate::error::{Raise, exception};
use crate::view::View;
use crate::waiting::{duration, in_slices};
use crate::wakeups::{Wakeups, Watchers, awaiting};

/// A transfer of host memory within both limits is started with the GIL held. Another thread that took the GIL
/// meanwhile could keep it for milliseconds.
const SMALL_BYTES: usize = 64 << 10;
const SMALL_PIECES: usize = 16;

/// A process's end of one-sided transfers. Any thread may use it.
///
/// Errors call it by `name`, and its notes carry that. It takes the settings of a communicator. It stays open until
/// `close`, or until it and all its regions, remote regions and transfers have been dropped.
#[pyclass(frozen, module = "ignis.transfer")]
pub struct Agent {
    agent: transfer::Agent,
    generation: Generation,
    pub dropped: Dropped,
    note_watchers: Arc<Watchers>,
}

impl Agent {
    pub fn is_inherited(&self) -> bool {
        self.generation.is_inherited()
    }

    fn sweep(&self) {
        if !self.is_inherited() {
            self.dropped.sweep();
        }
    }

    fn start(
        this: &Bound<'_, Self>,
        writes: bool,
        (mine, remote): (&Region, &RemoteRegion),
        pieces: Option<&Bound<'_, PyAny>>,
        notify: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Transfer> {
        this.get().sweep();
        let (pieces, note) =
            (pieces.map(pieces::read).transpose()?, notify.map(View::of_buffer).transpose()?);
        let (mine, pieces, note) = (&mine.registration, pieces.as_deref(), note.as_ref().map(View::as_slice));
        let bytes = match pieces {
            None => remote.size(),
            Some(pieces) if pieces.len() > SMALL_PIECES => usize::MAX,
            Some(pieces) => pieces.iter().map(|piece| piece.len).fold(0, usize::saturating_add),
        };
        let is_small = bytes <= SMALL_BYTES && mine.gpu.is_none();
        let (agent, start) =
            (&this.get().agent, if writes { transfer::Agent::write } else { transfer::Agent::read });
        let run = || start(agent, &mine.region, &remote.remote, pieces, note);
        let transfer = if is_small { run() } else { this.py().detach(run) }.map_err(Raise::raise)?;
        Ok(Transfer::new(this, transfer, Some(Arc::clone(mine)), is_small))
    }
}

fn to_python(py: Python<'_>, note: ignis::Result<Notification>) -> PyResult<Bound<'_, PyAny>> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let note = note.map_err(Raise::raise)?;
    CLASS.import(py, "ignis.transfer", "Notification")?.call1((note.data, &*note.sender, note.region))
}

#[pymethods]
impl Agent {
    #[new]
    #[pyo3(signature = (name=None, **settings))]
    fn new(
        py: Python<'_>,
        #[pyo3(from_py_with = argument)] name: Option<&str>,
        settings: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let builder = py.get_type::<Builder>().call((), settings)?.cast_into::<Builder>()?;
        let options = &builder.get().0;
        let agent = py.detach(|| options.agent(name.unwrap_or_default())).map_err(Raise::raise)?;
        let (dropped, note_watchers) = Default::default();
        Ok(Self { agent, generation: Generation::current(), dropped, note_watchers })
    }

    /// The name that it was given, which may be empty.
    #[getter]
    fn name(&self) -> &str {
        self.agent.name()
    }

    /// Registers any contiguous array or tensor where it lies, and keeps it until the region is revoked.
    ///
    /// `access` is what peers may do: "read", "write", "read_write", or "local" for nothing. For GPU memory this
    /// first waits for the work that is queued on that GPU.
    #[pyo3(signature = (array, access="read"))]
    fn register(
        this: &Bound<'_, Self>,
        array: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = argument)] access: &str,
    ) -> PyResult<Region> {
        this.get().sweep();
        let registration = Registration::new(&this.get().agent, array, parse_access(access)?)?;
        Ok(Region { registration: Arc::new(registration), _agent: this.clone().unbind() })
    }

    /// Connects to a ticket's agent, unless this one has already, and has that check the ticket.
    fn open(this: &Bound<'_, Self>, ticket: &Bound<'_, PyAny>) -> PyResult<RemoteRegion> {
        let (remote, opening) = Self::start_open(this, ticket)?;
        opening.wait(this.py(), None).inspect_err(|_| opening.cancel(this.py())).map(|_| remote)
    }

    /// `open`, as a coroutine.
    fn open_async<'py>(this: &Bound<'py, Self>, ticket: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        awaiting(this.py(), "remote_region")?.call1((this, ticket))
    }

    /// The remote region may be used once the transfer has succeeded.
    #[pyo3(name = "_start_open")]
    fn start_open(this: &Bound<'_, Self>, ticket: &Bound<'_, PyAny>) -> PyResult<(RemoteRegion, Transfer)> {
        this.get().sweep();
        let (agent, ticket) = (&this.get().agent, View::of_buffer(ticket)?.as_slice().to_vec());
        let (remote, opening) = this.py().detach(|| agent.start_open(&ticket)).map_err(Raise::raise)?;
        Ok((
            RemoteRegion { remote, _agent: this.clone().unbind() },
            Transfer::new(this, opening, None, false),
        ))
    }

    /// Starts to copy from `remote` to `mine`.
    ///
    /// `pieces` are rows of (local offset, remote offset, length) in bytes. With None it copies all, and the two must
    /// be of one size. The owner gets the bytes `notify` once the transfer has succeeded. Transfers with one owner take
    /// effect in the order in which they were started.
    #[pyo3(signature = (mine, remote, pieces=None, notify=None))]
    fn read(
        this: &Bound<'_, Self>,
        mine: &Region,
        remote: &RemoteRegion,
        pieces: Option<&Bound<'_, PyAny>>,
        notify: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Transfer> {
        Self::start(this, false, (mine, remote), pieces, notify)
    }

    /// As `read`, from `mine` to `remote`. When it has succeeded, the owner can see every byte.
    #[pyo3(signature = (mine, remote, pieces=None, notify=None))]
    fn write(
        this: &Bound<'_, Self>,
        mine: &Region,
        remote: &RemoteRegion,
        pieces: Option<&Bound<'_, PyAny>>,
        notify: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Transfer> {
        Self::start(this, true, (mine, remote), pieces, notify)
    }

    /// The oldest note that a peer has left. It raises `TimedOutError` if none comes within `timeout` seconds.
    #[pyo3(signature = (timeout=None))]
    fn next_notification<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = argument)] timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.sweep();
        let limit = timeout.map_or(Ok(Duration::MAX), duration)?;
        let attempt = |slice| match self.agent.next_notification(slice) {
            Err(error) if error.kind() == ErrorKind::Timeout => None,
            outcome => Some(outcome),
        };
        let late = || exception("TimedOutError", format!("no notification came within {limit:?}"), &[]);
        to_python(py, in_slices(py, limit, attempt)?.ok_or_else(late)?)
    }

    /// `next_notification`, as a coroutine. Cancelling it loses no note.
    fn notification<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        awaiting(this.py(), "polled")?.call1((this,))
    }

    #[pyo3(name = "_poll")]
    fn poll<'py>(
        &self,
        py: Python<'py>,
        wakeups: &Wakeups,
        token: u64,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.sweep();
        let poll = match self.is_inherited() {
            true => Poll::Ready(self.agent.next_notification(Duration::ZERO)),
            false => {
                self.note_watchers.watch((&wakeups.0, token), |it| pin!(self.agent.notification()).poll(it))
            }
        };
        let Poll::Ready(note) = poll else { return Ok(None) };
        to_python(py, note).map(Some)
    }

    /// Fails its own transfers and those of its peers, and stops listening. Notes that have come can still be taken.
    fn close(&self, py: Python<'_>) {
        py.detach(|| self.agent.close());
        self.dropped.clear();
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyAny>) {
        self.close(py);
    }

    fn __repr__(&self) -> String {
        format!("<Agent {:?}>", self.name())
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        // Closing waits until the peers have been told.
        Python::try_attach(|py| self.close(py));
    }
}

/// A peer's region, whose ticket an agent has opened.
#[pyclass(frozen, module = "ignis.transfer")]
pub struct RemoteRegion {
    remote: transfer::RemoteRegion,
    _agent: Py<Agent>,
}

#[pymethods]
impl RemoteRegion {
    /// The size in bytes.
    #[getter]
    fn size(&self) -> usize {
        self.remote.size()
    }

    /// What its ticket allows.
    #[getter]
    fn access(&self) -> &'static str {
        name_of(self.remote.access())
    }

    /// The best path to it, as found when it was opened. `Transfer.wait` returns the one that a transfer took.
    #[getter]
    fn path(&self) -> String {
        self.remote.path().to_string()
    }

    /// Its agent's name, process and host, as errors give them.
    #[getter]
    fn owner(&self) -> String {
        self.remote.owner()
    }

    fn __repr__(&self) -> String {
        format!("<RemoteRegion of {}: {} bytes, {}>", self.owner(), self.size(), self.access())
    }
}
