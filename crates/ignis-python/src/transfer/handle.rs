//! A transfer in flight, and the regions of those that Python has dropped.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;
use std::time::Duration;

use ignis::transfer::{self, Path};
use pyo3::prelude::*;

use super::agent::Agent;
use super::region::Registration;
use crate::arguments::argument;
use crate::error::{Raise, exception};
use crate::lock;
use crate::waiting::{duration, in_slices};
use crate::wakeups::{Queue, Wakeups, Watchers, awaiting};

/// A read or a write, which moves without being waited for. Dropping it lets it run on.
///
/// If it fails in mid-course, the bytes of its pieces at the destination are undefined.
#[pyclass(frozen, module = "ignis.transfer")]
pub struct Transfer {
    transfer: transfer::Transfer,
    /// The opening of a ticket has none.
    mine: Option<Arc<Registration>>,
    /// Whether moving it costs less than giving up the GIL may.
    is_small: bool,
    has_ended: AtomicBool,
    watchers: OnceLock<Arc<Watchers>>,
    agent: Py<Agent>,
}

impl Transfer {
    pub fn new(
        agent: &Bound<'_, Agent>,
        transfer: transfer::Transfer,
        mine: Option<Arc<Registration>>,
        is_small: bool,
    ) -> Self {
        let (has_ended, watchers) = Default::default();
        Self { transfer, mine, is_small, has_ended, watchers, agent: agent.clone().unbind() }
    }

    fn conclude(&self, outcome: ignis::Result<Path>) -> PyResult<String> {
        self.has_ended.store(true, Relaxed);
        outcome.map(|path| path.to_string()).map_err(Raise::raise)
    }

    /// The outcome, or else the watcher's token is put in its queue when there is one.
    fn poll(&self, watcher: (&Arc<Queue>, u64)) -> Poll<ignis::Result<Path>> {
        match self.agent.get().is_inherited() {
            true => Poll::Ready(self.transfer.wait()),
            false => {
                self.watchers.get_or_init(Arc::default).watch(watcher, |it| self.transfer.poll_outcome(it))
            }
        }
    }
}

#[pymethods]
impl Transfer {
    /// Whether it has ended, well or badly.
    fn is_done(&self, py: Python<'_>) -> bool {
        if self.is_small { self.transfer.is_done() } else { py.detach(|| self.transfer.is_done()) }
    }

    /// Waits until it has ended, and raises its error or returns the name of the path that carried it.
    ///
    /// If `timeout` seconds pass first, it raises `TimedOutError` and the transfer runs on. So it does after Ctrl-C.
    #[pyo3(signature = (timeout=None))]
    pub fn wait(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = argument)] timeout: Option<f64>,
    ) -> PyResult<String> {
        let limit = timeout.map_or(Ok(Duration::MAX), duration)?;
        if self.is_small && self.transfer.is_done() {
            return self.conclude(self.transfer.wait());
        }
        match in_slices(py, limit, |slice| self.transfer.wait_timeout(slice))? {
            Some(outcome) => self.conclude(outcome),
            None => {
                let message = format!("the transfer has not ended after {limit:?}, and runs on");
                Err(exception("TimedOutError", message, &[]))
            }
        }
    }

    /// Has it end within a fraction of a second, with `CancelledError` unless it was too late.
    pub fn cancel(&self, py: Python<'_>) {
        py.detach(|| self.transfer.cancel());
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        awaiting(this.py(), "outcome")?.call1((this,))?.call_method0("__await__")
    }

    #[pyo3(name = "_poll")]
    fn poll_for_loop(&self, wakeups: &Wakeups, token: u64) -> PyResult<Option<String>> {
        match self.poll((&wakeups.0, token)) {
            Poll::Ready(outcome) => self.conclude(outcome).map(Some),
            Poll::Pending => Ok(None),
        }
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if let Some(mine) = self.mine.take().filter(|_| !self.has_ended.load(Relaxed)) {
            let dropped = &self.agent.get().dropped;
            let token = dropped.count.fetch_add(1, Relaxed);
            // Polling a transfer that has ended would count as having seen its outcome.
            if !self.transfer.is_done() && self.poll((&dropped.ended, token)).is_pending() {
                lock(&dropped.regions).insert(token, mine);
            }
        }
    }
}

/// Keeps the regions of transfers that were dropped in flight. It is used only with the GIL.
#[derive(Default)]
pub struct Dropped {
    regions: Mutex<BTreeMap<u64, Arc<Registration>>>,
    ended: Arc<Queue>,
    count: AtomicU64,
}

impl Dropped {
    /// Lets go of the regions of those that have ended.
    pub fn sweep(&self) {
        if self.count.load(Relaxed) > 0 {
            for token in self.ended.take() {
                // Releasing an array may run Python code.
                let region = lock(&self.regions).remove(&token);
                drop(region);
            }
        }
    }

    /// Lets go of all, once the agent has been closed.
    pub fn clear(&self) {
        let regions = std::mem::take(&mut *lock(&self.regions));
        drop(regions);
    }
}
