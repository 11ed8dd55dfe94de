//! Making, inspecting and ending communicators.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ignis::cuda::Device;
use ignis::raw::{DeviceDriver, Driver, Interrupted, Started};
use ignis::{Communicator, ShrinkOptions, UniqueId};
use pyo3::prelude::*;

use crate::error::{Raise, invalid, misuse};
use crate::pending::{Flight, Pending};
use crate::waiting::{cancellably, duration, interruptibly, is_in_signal_handler};
use crate::{calls, lock, natural};

#[pyclass(frozen, module = "ignis._native")]
pub struct Builder(ignis::Builder);

#[pymethods]
impl Builder {
    #[new]
    #[pyo3(signature = (*, transport=None, interface=None, timeout=None, peer_timeout=None, token=None, reproducible=None, log=None))]
    fn new(
        transport: Option<&str>,
        interface: Option<&str>,
        timeout: Option<f64>,
        peer_timeout: Option<f64>,
        token: Option<&str>,
        reproducible: Option<bool>,
        log: Option<&str>,
    ) -> PyResult<Self> {
        use ignis::Builder as B;
        fn set<T>(builder: B, value: Option<T>, option: fn(B, T) -> B) -> B {
            value.into_iter().fold(builder, option)
        }
        let parse =
            |text: &str| text.parse().map_err(|error| invalid(format!("the transport is {text:?}; {error}")));
        let mut builder = set(B::default(), transport.map(parse).transpose()?, B::transport);
        builder = set(builder, interface, B::interface);
        builder = set(builder, timeout.map(duration).transpose()?, B::timeout);
        builder = set(builder, peer_timeout.map(duration).transpose()?, B::peer_timeout);
        builder = set(builder, token, B::token);
        builder = set(builder, reproducible, B::reproducible);
        Ok(Self(set(builder, log, B::log)))
    }

    fn unique_id(&self) -> PyResult<String> {
        self.0.unique_id().map(|id| id.to_string()).map_err(Raise::raise)
    }

    fn join(
        &self,
        py: Python<'_>,
        id: &str,
        rank: &Bound<'_, PyAny>,
        size: &Bound<'_, PyAny>,
    ) -> PyResult<Core> {
        let (rank, size) = (natural("rank", rank)?, natural("size", size)?);
        interruptibly(py, |stop| self.0.join_interruptibly(Some((&id.parse()?, rank, size)), stop))
            .map(Core::new)
    }

    fn join_launched(&self, py: Python<'_>) -> PyResult<Core> {
        interruptibly(py, |stop| self.0.join_interruptibly(None, stop)).map(Core::new)
    }

    fn local(&self, py: Python<'_>, size: &Bound<'_, PyAny>) -> PyResult<Vec<Core>> {
        let size = natural("size", size)?;
        Ok(py.detach(|| self.0.local(size)).map_err(Raise::raise)?.into_iter().map(Core::new).collect())
    }
}

pub struct Shared {
    // Fields drop in this order, so calls have ended before `orphans` frees their memory.
    pub gpu: Option<(DeviceDriver, Device)>,
    pub communicator: Communicator,
    /// Calls in flight that Python has dropped.
    pub orphans: Mutex<Vec<Flight>>,
    /// The messages from `post` that may be in flight, each with whether it is a send.
    pub posted: Mutex<Vec<(Started, bool)>>,
    closed: AtomicBool,
    /// Whether Python has heard that it failed.
    told: AtomicBool,
}

impl Shared {
    /// The driver, if it may take a call now.
    pub fn driver(&self) -> PyResult<&Arc<Driver>> {
        if self.closed.load(SeqCst) {
            return Err(misuse("the communicator is closed"));
        }
        if is_in_signal_handler() {
            return Err(misuse(
                "a signal handler that interrupts a call can only abort or close a communicator",
            ));
        }
        self.free_orphans();
        Ok(self.communicator.raw())
    }

    /// Notes that Python is about to hear of any failure, so that `close` need not repeat it.
    pub fn tell(&self) {
        self.told.fetch_or(self.communicator.error().is_some(), SeqCst);
    }

    /// As [`interruptibly`], for a wait on this communicator.
    pub fn wait<T: Send>(
        &self,
        py: Python<'_>,
        wait: impl FnOnce(Interrupted<'_>) -> ignis::Result<T> + Send,
    ) -> PyResult<T> {
        interruptibly(py, wait).inspect_err(|_| self.tell())
    }

    pub fn error(&self) -> Option<ignis::Error> {
        self.gpu.as_ref().map_or_else(|| self.communicator.error(), |(gpu, _)| gpu.fault())
    }

    fn free_orphans(&self) {
        let mut orphans = lock(&self.orphans);
        let ended: Vec<_> = if self.gpu.is_some() {
            // These end in order, and asking about one is a call to the driver.
            let count = orphans.iter().take_while(|flight| flight.is_done()).count();
            orphans.drain(..count).collect()
        } else {
            orphans.extract_if(.., |flight| flight.is_done()).collect()
        };
        // Freeing them may run Python code.
        drop((orphans, ended));
    }

    /// Blocks until the GPU's calls have ended, if it has one.
    pub fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        let Some((gpu, _)) = &self.gpu else { return Ok(()) };
        cancellably(py, || gpu.synchronize(), || self.communicator.raw().abort())?.map_err(Raise::raise)?;
        // Their events follow the library's closely. Python may free their memory next.
        while !lock(&self.orphans).iter().all(Flight::is_done) {
            py.detach(std::thread::yield_now);
            py.check_signals()?;
        }
        self.free_orphans();
        Ok(())
    }
}

#[pyclass(frozen, module = "ignis._native")]
pub struct Core(Arc<Shared>);

impl Core {
    fn new(communicator: Communicator) -> Self {
        Self::with(communicator, None)
    }

    fn with(communicator: Communicator, gpu: Option<(DeviceDriver, Device)>) -> Self {
        Self(Arc::new(Shared {
            gpu,
            communicator,
            orphans: Mutex::default(),
            posted: Mutex::default(),
            closed: false.into(),
            told: false.into(),
        }))
    }

    /// A collective's arguments. If they are bad, it still uses up its number.
    fn checked<T>(&self, py: Python<'_>, arguments: PyResult<T>) -> PyResult<T> {
        self.0.driver()?;
        arguments.inspect_err(|_| drop(self.refuse(py)))
    }
}

#[pymethods]
impl Core {
    #[getter]
    fn rank(&self) -> usize {
        self.0.communicator.rank()
    }

    #[getter]
    fn size(&self) -> usize {
        self.0.communicator.size()
    }

    #[getter]
    fn timeout(&self) -> f64 {
        self.0.communicator.timeout().map_or(f64::INFINITY, |timeout| timeout.as_secs_f64())
    }

    #[setter]
    fn set_timeout(&self, seconds: f64) -> PyResult<()> {
        duration(seconds).map(|timeout| self.0.communicator.set_timeout(timeout))
    }

    fn link_kind(&self, peer: &Bound<'_, PyAny>) -> PyResult<Option<String>> {
        Ok(self.0.communicator.link_kind(natural("peer", peer)?).map(|kind| kind.to_string()))
    }

    fn error(&self) -> Option<PyErr> {
        self.0.error().inspect(|_| self.0.tell()).map(Raise::raise)
    }

    fn recent_calls(&self) -> Vec<String> {
        self.0.communicator.recent_calls().iter().map(ToString::to_string).collect()
    }

    /// Runs a collective, or starts it. The arguments are read here so that a bad one is counted.
    fn collective(
        &self,
        py: Python<'_>,
        arguments: &Bound<'_, PyAny>,
        wait: bool,
        stream: usize,
    ) -> PyResult<Option<Pending>> {
        let (call, views) = self.checked(py, calls::describe(&self.0, arguments, stream))?;
        calls::collective(py, &self.0, call, views, wait, stream)
    }

    /// Queues sends and receives together. Unless `start`, they advance only once they are waited for.
    fn messages(
        &self,
        py: Python<'_>,
        transfers: Vec<calls::Transfer<'_>>,
        timeout: Option<f64>,
        start: bool,
        stream: usize,
    ) -> PyResult<Pending> {
        calls::messages(py, &self.0, transfers, timeout.map(duration).transpose()?, start, stream)
    }

    /// Starts a send or a receive on the host, whose timeout runs only once it is waited for.
    fn post(&self, py: Python<'_>, transfer: calls::Transfer<'_>) -> PyResult<Pending> {
        let sends = transfer.0;
        let pending = calls::messages(py, &self.0, vec![transfer], Some(Duration::MAX), true, 0)?;
        Ok(pending.deferring_timeout(sends))
    }

    /// Starts the timeouts of all messages from `post`. Without that, `close` could wait for ever.
    fn start_timeouts(&self, of_sends: f64, of_receives: f64) -> PyResult<()> {
        let (of_sends, of_receives) = (duration(of_sends)?, duration(of_receives)?);
        for (message, sends) in lock(&self.0.posted).iter() {
            message.restart_timeout(if *sends { of_sends } else { of_receives });
        }
        Ok(())
    }

    fn refuse(&self, py: Python<'_>) -> PyResult<()> {
        let driver = self.0.driver()?;
        py.detach(|| self.0.gpu.as_ref().map_or_else(|| driver.refuse(), |(gpu, _)| gpu.refuse()));
        Ok(())
    }

    fn split(
        &self,
        py: Python<'_>,
        color: Option<Bound<'_, PyAny>>,
        key: &Bound<'_, PyAny>,
    ) -> PyResult<Option<Self>> {
        let color = color.map(|color| natural("color", &color).map(|color| color as u64)).transpose();
        let (color, key) = self.checked(py, color.and_then(|color| Ok((color, key.extract()?))))?;
        Ok(self.0.wait(py, |stop| self.0.communicator.split_interruptibly(color, key, stop))?.map(Self::new))
    }

    fn shrink(
        &self,
        py: Python<'_>,
        exclude: Vec<Bound<'_, PyAny>>,
        allow_minority: bool,
    ) -> PyResult<(Self, Vec<Option<usize>>, u64)> {
        self.0.driver()?;
        let exclude =
            exclude.iter().map(|rank| natural("excluded rank", rank)).collect::<PyResult<Vec<_>>>()?;
        let options = ShrinkOptions::default().exclude(exclude).allow_minority(allow_minority);
        let shrunk = self.0.wait(py, |stop| self.0.communicator.shrink_interruptibly(&options, stop))?;
        self.0.tell();
        Ok((Self::new(shrunk.communicator), shrunk.new_ranks, shrunk.completed_calls))
    }

    fn grow(&self, py: Python<'_>, id: Option<Bound<'_, PyAny>>, size: &Bound<'_, PyAny>) -> PyResult<Self> {
        let id = id.map(|id| id.extract::<&str>()?.parse::<UniqueId>().map_err(Raise::raise)).transpose();
        let (id, size) = self.checked(py, id.and_then(|id| Ok((id, natural("size", size)?))))?;
        self.0.wait(py, |stop| self.0.communicator.grow_interruptibly(id.as_ref(), size, stop)).map(Self::new)
    }

    fn for_device(&self, py: Python<'_>, device: &Bound<'_, PyAny>) -> PyResult<Self> {
        let device = self.checked(py, crate::cuda::device(device))?;
        self.0.wait(py, |stop| {
            let own = self.0.communicator.split_interruptibly(Some(0), 0, stop)?.expect("it gave a color");
            let gpu = DeviceDriver::new(&own, Some(device), stop)?;
            Ok(Self::with(own, Some((gpu, device))))
        })
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        self.0.driver()?;
        self.0.synchronize(py).inspect_err(|_| self.0.tell())
    }

    fn abort(&self) {
        self.0.communicator.raw().abort();
        self.0.tell();
    }

    /// Ends it as dropping it would: it waits for nothing, and the peers can finish the calls that this rank has.
    fn leave(&self, py: Python<'_>) {
        self.0.closed.store(true, SeqCst);
        py.detach(|| self.0.communicator.raw().shut_down());
    }

    /// With `check`, it first waits for calls in flight, and raises if the peers' did not match. Else it aborts.
    fn close(&self, py: Python<'_>, check: bool) -> PyResult<()> {
        let driver = self.0.communicator.raw();
        if is_in_signal_handler() {
            // The interrupted call holds the engine until the handler returns.
            driver.abort();
            return Ok(());
        }
        if self.0.closed.swap(true, SeqCst) {
            return Ok(());
        }
        let finish = || {
            self.0.synchronize(py)?;
            cancellably(py, || driver.finish(), || driver.abort())?.map_err(Raise::raise)
        };
        let check = check && !self.0.told.load(SeqCst);
        if !check {
            driver.abort();
        }
        let finished = if check { finish() } else { Ok(()) };
        py.detach(|| driver.shut_down());
        self.0.free_orphans();
        finished
    }
}
