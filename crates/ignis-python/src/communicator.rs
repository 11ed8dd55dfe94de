//! A communicator's methods. They release the GIL, and keep buffers in place while a call uses them.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use ignis::dynamic::{self, Collective, DeviceTuning, Interrupted, Shrunk, Work};
use ignis::{ShrinkOptions, UniqueId};
use pyo3::prelude::*;

use crate::arguments::{argument, refused};
use crate::calls::{self, Held};
use crate::error::{Raise, misuse};
use crate::messages::{self, Kind, MessageArguments, Messages};
use crate::pending::{Pending, describe};
use crate::waiting::{Cancellation, duration, interruptibly, is_in_signal_handler};
use crate::{lock, natural};

type Any<'py> = Bound<'py, PyAny>;
type This<'py> = Bound<'py, NativeComm>;
/// A call in flight on the host, or `None` for one that has ended or is on a stream.
type Queued = PyResult<Option<Pending>>;

#[pyclass(frozen, module = "ignis._native")]
pub struct NativeComm {
    pub inner: dynamic::Communicator,
    /// The messages from `post` that may be in flight, each with whether it is a send.
    posted: Mutex<Vec<(dynamic::Pending, bool)>>,
    closed: AtomicBool,
    /// This rank's number in the communicator that `split` and `shrink` began from.
    #[pyo3(get)]
    global_rank: usize,
}

impl NativeComm {
    pub fn new(inner: dynamic::Communicator) -> Self {
        Self { global_rank: inner.host().rank(), inner, posted: Mutex::default(), closed: false.into() }
    }

    /// A communicator of some of this one's ranks.
    fn part(&self, inner: dynamic::Communicator) -> Self {
        Self { global_rank: self.global_rank, ..Self::new(inner) }
    }

    /// Returns the communicator if it may take a call now, and frees the buffers of dropped calls.
    pub fn ready(&self) -> PyResult<&dynamic::Communicator> {
        if self.closed.load(SeqCst) {
            return Err(misuse("the communicator is closed"));
        }
        if is_in_signal_handler() {
            let message = "a signal handler that interrupts a call can only abort or close a communicator";
            return Err(misuse(message));
        }
        self.inner.free_finished();
        Ok(&self.inner)
    }

    /// As [`interruptibly`]. Whatever it raises, even `KeyboardInterrupt`, stands for the communicator's failure.
    pub fn wait<T: Send>(
        &self,
        py: Python<'_>,
        wait: impl FnOnce(Interrupted<'_>) -> ignis::Result<T> + Send,
    ) -> PyResult<T> {
        interruptibly(py, wait).inspect_err(|_| self.inner.mark_reported())
    }

    /// Returns a collective's arguments. If they are bad, the collective still uses up its number.
    fn checked<T>(&self, py: Python<'_>, arguments: PyResult<T>) -> PyResult<T> {
        let comm = self.ready()?;
        arguments
            .inspect_err(|_| py.detach(|| comm.refuse()))
            .map_err(|error| refused(py, "an argument", error))
    }

    /// Queues a call on `stream` if the communicator is for a GPU. Otherwise it returns the call in flight,
    /// which advances only once it is waited for, unless `start`.
    fn queue(slf: &This, (work, views): Held, start: bool, stream: usize) -> Queued {
        let (py, comm) = (slf.py(), &slf.get().inner);
        if comm.has_gpu() {
            // SAFETY: the views keep the call's memory. The user vouches for the stream, as in any CUDA library.
            let queued = py.detach(|| unsafe { comm.queue_and_keep(work, stream as _, Box::new(views)) });
            return queued.map(|()| None).map_err(Raise::raise);
        }
        // SAFETY: `Pending` holds the views until the call has ended, or hands them to the communicator.
        let queue = || unsafe { comm.queue(work) };
        let queued = if start { py.detach(|| queue().inspect(|_| comm.start_progress())) } else { queue() };
        Ok(Some(Pending::new(slf, queued.map_err(Raise::raise)?, views)))
    }

    fn queue_unkept(&self, py: Python<'_>, work: Work, stream: usize) -> PyResult<()> {
        // SAFETY: the backend passes a live stream, and has told the allocator that this stream uses the memory.
        py.detach(|| unsafe { self.inner.queue_on_raw_stream(work, stream as _) }).map_err(Raise::raise)
    }
}

#[pymethods]
impl NativeComm {
    #[getter]
    fn rank(&self) -> usize {
        self.inner.host().rank()
    }

    #[getter]
    fn size(&self) -> usize {
        self.inner.host().size()
    }

    #[getter]
    fn timeout(&self) -> f64 {
        self.inner.timeout().map_or(f64::INFINITY, |timeout| timeout.as_secs_f64())
    }

    #[setter]
    fn set_timeout(&self, #[pyo3(from_py_with = argument)] seconds: f64) -> PyResult<()> {
        duration(seconds).map(|timeout| self.inner.set_timeout(Some(timeout)))
    }

    fn link_kind(&self, peer: &Any<'_>) -> PyResult<Option<String>> {
        Ok(self.inner.host().link_kind(natural("peer", peer)?).map(|kind| kind.to_string()))
    }

    fn error(&self) -> Option<PyErr> {
        self.inner.error().map(|error| self.inner.report(error).raise())
    }

    /// Raises the error that failed the communicator, if one has. It makes no call to CUDA.
    fn check(&self) -> PyResult<()> {
        self.inner.known_error().map_or(Ok(()), |error| Err(self.inner.report(error).raise()))
    }

    fn recent_calls(&self) -> Vec<String> {
        self.inner.host().recent_calls().iter().map(ToString::to_string).collect()
    }

    /// Runs a collective, starts it, or queues it on `stream`. It reads the arguments itself, to count a bad call.
    fn collective(
        slf: &This,
        arguments: &Any<'_>,
        wait: bool,
        #[pyo3(from_py_with = argument)] stream: usize,
    ) -> Queued {
        let (py, this, comm) = (slf.py(), slf.get(), &slf.get().inner);
        let (call, views) = this.checked(py, calls::collective(comm, arguments, stream))?;
        if comm.has_gpu() && call.collective == Collective::Barrier {
            this.synchronize(py)?;
        } else if comm.has_gpu() || !wait {
            return Self::queue(slf, (Work::Collective(call), views), true, stream);
        }
        // SAFETY: the views hold the memory until this returns. Python cannot rule out a race on its contents.
        this.wait(py, |stop| unsafe { comm.run(&call, stop) }).map(|()| None)
    }

    /// Queues a collective on `stream`, and keeps no buffer. PyTorch's allocator frees them in stream order.
    fn queue_collective(&self, py: Python<'_>, arguments: &Any<'_>, stream: usize) -> PyResult<()> {
        let (call, _views) = self.checked(py, calls::collective(&self.inner, arguments, stream))?;
        self.queue_unkept(py, Work::Collective(call), stream)
    }

    /// As `queue_collective`, for a send or a receive.
    fn queue_message(&self, py: Python<'_>, message: MessageArguments<'_>, stream: usize) -> PyResult<()> {
        let (work, _views) = messages::read(self.ready()?, vec![message], Kind::Exact, None, stream)?;
        self.queue_unkept(py, work, stream)
    }

    /// Queues sends and receives together. Unless `start`, the host's advance only once they are waited for.
    fn messages(
        slf: &This,
        all: Messages,
        #[pyo3(from_py_with = argument)] timeout: Option<f64>,
        start: bool,
        #[pyo3(from_py_with = argument)] stream: usize,
    ) -> Queued {
        Self::queue(
            slf,
            messages::read(slf.get().ready()?, all, Kind::Exact, timeout, stream)?,
            start,
            stream,
        )
    }

    /// As `messages`, for one call of any kind on the host.
    fn message(
        slf: &This,
        message: MessageArguments<'_>,
        kind: Kind,
        #[pyo3(from_py_with = argument)] timeout: Option<f64>,
        start: bool,
    ) -> PyResult<Pending> {
        let (comm, sends) = (slf.get().ready()?, message.0);
        if comm.has_gpu() {
            return Err(misuse("only a host communicator posts messages"));
        }
        let queued = Self::queue(slf, messages::read(comm, vec![message], kind, timeout, 0)?, start, 0)?;
        let mut pending = queued.expect("a call on the host is in flight");
        (pending.returns, pending.fills_buffer) = (kind.returns(sends), !sends && kind.has_buffer(sends));
        Ok(pending)
    }

    fn try_probe<'py>(&self, source: Option<Any<'py>>, tag: &Any<'py>) -> PyResult<Option<Any<'py>>> {
        let (py, comm, pattern) = (tag.py(), self.ready()?, (messages::source(source)?, messages::tag(tag)?));
        self.wait(py, |stop| comm.probe(pattern, false, None, stop))?.map(|it| describe(py, it)).transpose()
    }

    /// Starts a send or a receive on the host, whose timeout runs only once it is waited for.
    #[pyo3(signature = (message, kind=Kind::Exact))]
    fn post(slf: &This, message: MessageArguments<'_>, kind: Kind) -> PyResult<Pending> {
        let sends = message.0;
        let mut pending = Self::message(slf, message, kind, Some(f64::INFINITY), true)?;
        pending.defers_timeout = true;
        let mut posted = lock(&slf.get().posted);
        // Looking through them only when there is no room takes constant time for each.
        if posted.len() == posted.capacity() {
            posted.retain(|(message, _)| !message.is_done());
            let left = posted.len();
            posted.shrink_to(2 * left);
            posted.reserve(left);
        }
        posted.push((pending.call.clone(), sends));
        Ok(pending)
    }

    /// Starts the timeouts of all messages from `post`. Without that, `close` could wait for ever.
    fn start_timeouts(&self, of_sends: f64, of_receives: f64) -> PyResult<()> {
        let (of_sends, of_receives) = (duration(of_sends)?, duration(of_receives)?);
        for (message, sends) in lock(&self.posted).iter() {
            message.restart_timeout(if *sends { of_sends } else { of_receives });
        }
        Ok(())
    }

    fn refuse(&self, py: Python<'_>) -> PyResult<()> {
        self.ready().map(|comm| py.detach(|| comm.refuse()))
    }

    fn split(&self, py: Python<'_>, color: Option<Any<'_>>, key: &Any<'_>) -> PyResult<Option<Self>> {
        let color = color.map(|color| natural("color", &color).map(|color| color as u64)).transpose();
        let (color, key) = self.checked(py, color.and_then(|color| Ok((color, key.extract()?))))?;
        Ok(self.wait(py, |stop| self.inner.split(color, key, stop))?.map(|it| self.part(it)))
    }

    /// This works even after `revoke`, and its errors say nothing about this communicator.
    fn subgroup(&self, py: Python<'_>, members: Vec<usize>, name: &str, timeout: f64) -> PyResult<Self> {
        let timeout = duration(timeout)?;
        interruptibly(py, |stop| self.inner.subgroup(&members, name, timeout, stop)).map(Self::new)
    }

    /// As `subgroup`, but it waits for the other members until `cancellation` is set.
    fn subgroup_unless(
        &self,
        py: Python<'_>,
        members: Vec<usize>,
        name: &str,
        cancellation: &Cancellation,
    ) -> PyResult<Self> {
        let join = || self.inner.subgroup(&members, name, Duration::MAX, Some(&|| cancellation.is_set()));
        py.detach(join).map(Self::new).map_err(Raise::raise)
    }

    fn shrink(&self, py: Python<'_>, exclude: &Any<'_>, allow_minority: bool) -> PyResult<Shrunk<Self>> {
        let comm = self.ready()?;
        let read = || exclude.try_iter()?.map(|rank| natural("excluded rank", &rank?)).collect();
        let exclude: PyResult<Vec<_>> = read();
        let exclude = exclude.map_err(|error| refused(py, "the excluded ranks", error));
        let options = ShrinkOptions::default().exclude(exclude?).allow_minority(allow_minority);
        let (survivors, new_ranks, completed_calls) = self.wait(py, |stop| comm.shrink(&options, stop))?;
        Ok((self.part(survivors), new_ranks, completed_calls))
    }

    fn grow(&self, py: Python<'_>, id: Option<Any<'_>>, size: &Any<'_>) -> PyResult<Self> {
        let id = id.map(|id| id.extract::<&str>()?.parse::<UniqueId>().map_err(Raise::raise)).transpose();
        let (id, size) = self.checked(py, id.and_then(|id| Ok((id, natural("size", size)?))))?;
        self.wait(py, |stop| self.inner.grow(id.as_ref(), size, stop)).map(Self::new)
    }

    /// What the settings choose for a call on a GPU that fails, if anything.
    #[getter]
    fn chosen_on_failure(&self) -> Option<String> {
        self.inner.chosen_on_failure().map(|action| action.to_string())
    }

    /// `on_failure` holds unless the settings choose another.
    #[pyo3(signature = (device, on_failure="keep"))]
    fn for_device(&self, py: Python<'_>, device: &Any<'_>, on_failure: &str) -> PyResult<Self> {
        let read = || Ok((crate::cuda::device(device)?, on_failure.parse().map_err(ignis::Error::raise)?));
        let (device, on_failure) = self.checked(py, read())?;
        let tuning = DeviceTuning { on_failure, ..DeviceTuning::default() };
        self.wait(py, |stop| self.inner.for_device(device, tuning, stop)).map(Self::new)
    }

    /// What waits for late ranks on the GPU, and why a faster way was passed over.
    fn waiting(&self) -> PyResult<(String, Option<&str>)> {
        let (waiting, reason) = self.inner.gpu().map_err(Raise::raise)?.waiting();
        Ok((waiting.to_string(), reason))
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        let comm = self.ready()?;
        self.wait(py, |stop| comm.synchronize(stop)).map(|()| comm.free_finished())
    }

    fn abort(&self) {
        self.inner.abort();
        self.inner.mark_reported();
    }

    /// Ends it as dropping it would: it waits only for delivery, and the peers can finish the calls that this rank has.
    fn leave(&self, py: Python<'_>) {
        self.closed.store(true, SeqCst);
        py.detach(|| self.inner.shut_down());
    }

    /// Ends its calls as `close(False)` does, but stays in touch with the peers until it is dropped.
    fn revoke(&self, py: Python<'_>) {
        self.abort();
        if !is_in_signal_handler() && !self.closed.swap(true, SeqCst) {
            let _ = py.detach(|| self.inner.finish(None));
            self.inner.free_finished();
        }
    }

    /// With `check`, it first waits for calls in flight, and raises if the peers' did not match. Else it aborts.
    fn close(&self, py: Python<'_>, check: bool) -> PyResult<()> {
        if is_in_signal_handler() {
            // The interrupted call holds the engine until the handler returns.
            self.inner.abort();
            return Ok(());
        }
        if self.closed.swap(true, SeqCst) {
            return Ok(());
        }
        if !check {
            self.abort();
        }
        let closed = interruptibly(py, |stop| self.inner.close(true, stop));
        self.inner.free_finished();
        closed
    }
}
