//! Calls in flight, and a queue that hears when they end.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use ignis::cuda::Event;
use ignis::raw::Started;
use pyo3::prelude::*;

use crate::communicator::Shared;
use crate::error::{Raise, exception, misuse};
use crate::lock;
use crate::view::View;
use crate::waiting::{duration, in_slices, is_in_signal_handler};

/// Calls, and the memory that they use. The engine's threads never free that, since it takes the GIL.
#[derive(Default)]
pub struct Flight {
    calls: Vec<Started>,
    /// Follows the calls that are on a stream.
    end: Option<Event>,
    views: Mutex<Vec<View>>,
}

impl Flight {
    pub fn on_host(calls: Vec<Started>, views: Vec<View>) -> Self {
        Self { calls, end: None, views: Mutex::new(views) }
    }

    pub fn on_gpu(end: Event, views: Vec<View>) -> Self {
        Self { calls: Vec::new(), end: Some(end), views: Mutex::new(views) }
    }

    pub fn is_done(&self) -> bool {
        self.calls.iter().all(Started::is_done)
            && self.end.as_ref().is_none_or(|end| end.is_complete().unwrap_or(true))
    }

    /// Whether it ends within `limit`. The calls need the progress thread.
    fn ends_within(&self, limit: Duration) -> bool {
        let begun = Instant::now();
        while self.end.is_some() && !self.is_done() && begun.elapsed() < limit {
            std::thread::sleep((begun.elapsed() / 8).min(Duration::from_millis(1)));
        }
        let ended = |call: &Started| call.wait_for(limit.saturating_sub(begun.elapsed())).is_some();
        self.calls.iter().all(ended) && (self.end.is_none() || self.is_done())
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        // Its communicator is gone, but a stream may yet touch the memory.
        if self.end.is_some() && !self.is_done() {
            std::mem::forget(std::mem::take(&mut self.views));
        }
    }
}

/// A call in flight. Dropping it changes nothing about the call.
#[pyclass(frozen, module = "ignis")]
pub struct Pending {
    shared: Arc<Shared>,
    flight: Flight,
    /// Whether its timeout runs only once it is waited for.
    defers_timeout: bool,
}

impl Pending {
    pub fn new(shared: &Arc<Shared>, flight: Flight) -> Self {
        Self { shared: Arc::clone(shared), flight, defers_timeout: false }
    }

    /// For a message that was started with no timeout.
    pub fn deferring_timeout(mut self, sends: bool) -> Self {
        let mut posted = lock(&self.shared.posted);
        posted.retain(|(message, _)| !message.is_done());
        posted.extend(self.flight.calls.iter().map(|message| (message.clone(), sends)));
        drop(posted);
        self.defers_timeout = true;
        self
    }
}

#[pymethods]
impl Pending {
    /// Whether it has ended, well or badly.
    fn is_done(&self) -> bool {
        let done = self.flight.is_done();
        if done {
            let views = std::mem::take(&mut *lock(&self.flight.views));
            drop(views);
        }
        done
    }

    /// Starts a timeout that was deferred.
    #[pyo3(name = "_start_timeout")]
    fn start_timeout(&self) {
        if let Some(timeout) = self.shared.communicator.timeout().filter(|_| self.defers_timeout) {
            self.flight.calls.iter().for_each(|message| message.restart_timeout(timeout));
        }
    }

    /// Waits until it has ended, and raises its error. For a receive, returns the rank that sent; else this one.
    ///
    /// If `timeout` seconds pass first, it raises `TimedOutError` and the call runs on.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<usize> {
        if is_in_signal_handler() && !self.flight.is_done() {
            return Err(misuse("a signal handler that interrupts a call cannot wait for another"));
        }
        let on_gpu = self.flight.end.is_some();
        if let Some(limit) = timeout.map(duration).transpose()?.or(on_gpu.then_some(Duration::MAX))
            && in_slices(py, limit, |slice| self.flight.ends_within(slice).then_some(()))?.is_none()
        {
            return Err(exception(
                "TimedOutError",
                format!("the call has not ended after {limit:?}, and runs on"),
                &[],
            ));
        }
        if let Some(error) = self.shared.error().filter(|_| on_gpu) {
            self.shared.tell();
            return Err(error.raise());
        }
        self.start_timeout();
        let own = self.shared.communicator.rank();
        let outcome = self.shared.wait(py, |stop| {
            let outcomes: Vec<_> = self.flight.calls.iter().map(|call| call.wait(stop)).collect();
            outcomes.into_iter().try_fold(own, |_, outcome| Ok(outcome?.source))
        });
        self.is_done();
        outcome
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if !self.flight.is_done() {
            lock(&self.shared.orphans).push(std::mem::take(&mut self.flight));
        }
    }
}

#[derive(Default)]
struct Queue {
    tokens: Mutex<VecDeque<u64>>,
    changed: Condvar,
}

impl Queue {
    fn put(&self, token: u64) {
        lock(&self.tokens).push_back(token);
        self.changed.notify_one();
    }
}

struct Notice(Arc<Queue>, u64);

impl Wake for Notice {
    fn wake(self: Arc<Self>) {
        self.0.put(self.1);
    }
}

/// Lets one thread sleep until any of many calls has ended.
#[pyclass(frozen, module = "ignis._native")]
pub struct Completions(Arc<Queue>);

#[pymethods]
impl Completions {
    #[new]
    fn new() -> Self {
        Self(Arc::default())
    }

    /// Puts `token` in the queue once a part of `pending` that is now in flight has ended, or at once if none is.
    fn watch(&self, pending: &Pending, token: u64) {
        let waker = Waker::from(Arc::new(Notice(Arc::clone(&self.0), token)));
        if pending.flight.calls.iter().all(|call| call.poll(&mut Context::from_waker(&waker)).is_ready()) {
            self.0.put(token);
        }
    }

    fn put(&self, token: u64) {
        self.0.put(token);
    }

    /// The next token, unless `timeout` seconds pass first.
    fn take(&self, py: Python<'_>, timeout: f64) -> PyResult<Option<u64>> {
        let (limit, queue) = (duration(timeout)?, &self.0);
        Ok(py.detach(|| {
            let woken =
                queue.changed.wait_timeout_while(lock(&queue.tokens), limit, |tokens| tokens.is_empty());
            woken.unwrap_or_else(PoisonError::into_inner).0.pop_front()
        }))
    }
}
