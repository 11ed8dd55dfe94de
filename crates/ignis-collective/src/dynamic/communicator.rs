//! A communicator's calls, its errors and its end.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use ignis_memory::cuda::Stream;

use super::pending::{Buffers, Kept};
use super::{Call, Interrupted, Message, Work};
use crate::gpu::{DeviceCall, DeviceExecutor};
use crate::runtime::{Executor, HostCommunicator};
use crate::{Error, ErrorKind, Result, lock};

/// One rank of a communicator, for calls on untyped host or GPU memory, from any thread.
pub struct Communicator {
    // The fields drop in this order: the GPU's calls use `host`, and all calls may use what is `kept`.
    pub(super) gpu: Option<Box<DeviceExecutor>>,
    pub(super) host: HostCommunicator,
    pub(super) kept: Mutex<Vec<Kept>>,
    /// Whether there are any, which spares most calls the lock. It changes under that lock.
    pub(super) has_kept: AtomicBool,
    /// Which of them to look at next.
    pub(super) next_kept: AtomicUsize,
    /// The buffers of calls that a CUDA graph may replay.
    pub(super) captured: Mutex<Vec<Buffers>>,
    /// Whether the last call that had any memory was on the GPU. An empty call of a group goes the same way.
    pub(super) prefers_gpu: AtomicBool,
    failure: FailureNotice,
}

/// Warns, once the communicator has been dropped, of a mismatch that the user was never given. A rank whose last
/// call only sent, such as one of two roots of a broadcast, has had a success from it.
struct FailureNotice {
    executor: Arc<Executor>,
    /// Whether the user has been given the error that failed the communicator.
    is_reported: AtomicBool,
    /// Whether the user has asked for it, which does not keep `close` from returning it.
    is_seen: AtomicBool,
}

impl Drop for FailureNotice {
    fn drop(&mut self) {
        if let Some(error) = self.executor.fault().filter(|error| error.kind() == ErrorKind::Mismatch)
            && !(*self.is_reported.get_mut() || *self.is_seen.get_mut() || self.executor.has_failed_a_call())
        {
            self.executor.state.warn_of_mismatch(&error);
        }
    }
}

impl Communicator {
    pub(super) fn new(host: HostCommunicator) -> Self {
        let failure = FailureNotice {
            executor: Arc::clone(host.executor()),
            is_reported: false.into(),
            is_seen: false.into(),
        };
        Self {
            gpu: None,
            host,
            kept: Mutex::default(),
            has_kept: false.into(),
            next_kept: 0.into(),
            captured: Mutex::default(),
            prefers_gpu: false.into(),
            failure,
        }
    }

    /// The host side, which knows the rank, the size, the links and the recent calls.
    #[inline]
    pub fn host(&self) -> &HostCommunicator {
        &self.host
    }

    #[inline]
    pub(crate) fn executor(&self) -> &Arc<Executor> {
        self.host.executor()
    }

    /// The number that `ignis status` shows in hexadecimal. It is the same on every rank.
    pub fn id(&self) -> u64 {
        u64::from_str_radix(&self.host.status().0, 16).expect("an id has 12 hexadecimal digits")
    }

    /// Whether the communicator has a GPU side.
    pub fn has_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    /// The GPU side. If a failure kept it from being attached, that is the error.
    pub fn gpu(&self) -> Result<&DeviceExecutor> {
        let missing = || Error::new(ErrorKind::InvalidUsage, "the communicator has no GPU");
        self.gpu.as_deref().ok_or_else(|| self.known_error().unwrap_or_else(missing))
    }

    /// The timeout of calls that give none.
    pub fn timeout(&self) -> Option<Duration> {
        self.executor().timeout()
    }

    pub fn set_timeout(&self, timeout: Option<Duration>) {
        self.host.set_timeout(timeout);
    }

    /// Runs a collective on host memory, and returns when it has ended. No call on the GPU may be in flight.
    ///
    /// # Safety
    /// The call's memory is valid. Nothing else writes its input, or uses its output, until this returns.
    #[inline]
    pub unsafe fn run(&self, call: &Call, interrupted: Interrupted<'_>) -> Result<()> {
        // SAFETY: the caller leaves the memory to the call until it has ended, which is before this returns.
        unsafe { self.executor().run(call, interrupted) }.map_err(|error| self.report(error))
    }

    /// Queues a call on GPU memory on `stream`, and returns without waiting for it.
    ///
    /// # Safety
    /// The call's memory stays allocated until the stream has passed the call.
    pub unsafe fn queue_on_stream(&self, work: Work, stream: &Stream) -> Result<()> {
        let call = DeviceCall { executor: self.gpu()?, work, streams: vec![stream] };
        // SAFETY: the caller keeps the memory allocated until the stream has passed the call.
        unsafe { DeviceExecutor::queue_together(vec![call]) }.map_err(|error| self.report(error))
    }

    /// Checks a call's arguments without making it, so that a group can be refused before any of it runs.
    pub fn check(&self, work: &Work) -> Result<()> {
        match work {
            Work::Collective(call) | Work::ScaledByDevice(call, _) => self.executor().check_call(call),
            Work::Messages(messages) => messages.iter().try_for_each(|it| self.executor().check_message(it)),
            Work::Refused(error) => Err(error.clone()),
        }
    }

    /// As `check`, for one send or receive.
    #[inline]
    pub fn check_message(&self, message: &Message) -> Result<()> {
        self.executor().check_message(message)
    }

    /// Uses up the number of a collective that the binding has refused. Otherwise this rank's next
    /// collective would be matched with the one that its peers are making now.
    pub fn refuse(&self) {
        self.gpu.as_ref().map_or_else(|| self.executor().refuse(), |gpu| gpu.refuse());
    }

    /// Gives up a call that was never made. A collective still uses up its number.
    pub(crate) fn discard(&self, work: &Work) {
        if work.is_collective() {
            self.refuse();
        }
    }

    /// The error that failed the communicator, if one has. This also asks the GPU whether its work has failed.
    pub fn error(&self) -> Option<Error> {
        let error = self.gpu.as_ref().map_or_else(|| self.known_error(), |gpu| gpu.error());
        error.inspect(|_| self.failure.is_seen.store(true, SeqCst))
    }

    /// As [`error`](Self::error), but with no call to CUDA.
    pub fn known_error(&self) -> Option<Error> {
        self.executor().fault()
    }

    /// Notes that the user is about to get `error`. If it failed the communicator, `close` will not repeat it.
    #[cold]
    pub fn report(&self, error: Error) -> Error {
        if self.known_error().is_some_and(|known| known.kind() == error.kind()) {
            self.mark_reported();
        }
        error
    }

    /// Notes that the user knows of the communicator's failure, if it has failed.
    pub fn mark_reported(&self) {
        self.failure.is_reported.fetch_or(self.known_error().is_some(), SeqCst);
    }

    /// Fails the communicator on every rank, and returns at once.
    pub fn abort(&self) {
        self.executor().abort();
    }

    /// Aborts, but first gives the peers up to `limit` to finish the calls that this rank has finished.
    /// It does not wait if a call is in flight on the host, or if the communicator has failed.
    pub fn abort_after_peers(&self, limit: Duration) {
        let calls = self.known_error().is_none().then(|| self.host.recent_calls());
        if let Some(calls) = calls.filter(|calls| calls.iter().all(|call| call.duration().is_some())) {
            let begun = Instant::now();
            // Any error has failed the communicator, which is what the caller wants.
            let _ = self.wait_or_abort(Some(&|| begun.elapsed() >= limit), || self.executor().finish());
            // A send can end before its receive begins, and nothing tells this rank when that has ended too.
            let has_messages = self.host.size() > 1 && calls.iter().any(|call| call.sequence().is_none());
            while has_messages && self.known_error().is_none() && begun.elapsed() < limit {
                thread::sleep(Duration::from_millis(1));
            }
        }
        self.abort();
    }

    /// Waits until the calls on the GPU have reached the host side, which may then be used in another way.
    pub(super) fn drain_gpu(&self) {
        if let Some(gpu) = &self.gpu {
            gpu.drain();
        }
    }

    /// Blocks until the streams have passed every call so far, or the communicator has failed.
    pub fn synchronize(&self, interrupted: Interrupted<'_>) -> Result<()> {
        let Some(gpu) = &self.gpu else { return Ok(()) };
        self.wait_or_abort(interrupted, || gpu.synchronize())?;
        // The user may free the kept buffers next. Their events closely follow the calls on the streams.
        while !lock(&self.kept).iter().all(Kept::is_finished) && !interrupted.is_some_and(|check| check()) {
            thread::yield_now();
        }
        Ok(())
    }

    /// Waits for every call in flight that can still match, and then until the peers are known to have made the same calls.
    pub fn finish(&self, interrupted: Interrupted<'_>) -> Result<()> {
        self.wait_or_abort(interrupted, || {
            self.drain_gpu();
            self.gpu.iter().for_each(|gpu| gpu.await_replays());
            self.executor().finish()
        })
    }

    /// Finishes the calls and shuts down. It returns only a failure that has not been reported.
    pub fn close(&self, waits_for_streams: bool, interrupted: Interrupted<'_>) -> Result<()> {
        let was_reported = self.failure.is_reported.load(SeqCst);
        let synchronized = if waits_for_streams { self.synchronize(interrupted) } else { Ok(()) };
        let finished = synchronized.and_then(|()| self.finish(interrupted));
        self.shut_down();
        if was_reported { Ok(()) } else { finished }
    }

    /// Aborts calls in flight, or else waits until what it has sent is delivered, and leaves. Later calls fail.
    pub fn shut_down(&self) {
        self.executor().shut_down();
    }

    fn wait_or_abort(&self, stop: Interrupted<'_>, wait: impl FnOnce() -> Result<()> + Send) -> Result<()> {
        wait_or_cancel(stop, wait, || self.abort()).map_err(|error| self.report(error))
    }
}

/// Runs a wait that cannot poll `interrupted` itself, on another thread. `cancel` must make the wait end.
/// If no thread can be started, the wait runs on this one and cannot be interrupted.
pub fn wait_or_cancel<T: Send>(
    interrupted: Interrupted<'_>,
    wait: impl FnOnce() -> T + Send,
    cancel: impl FnOnce(),
) -> T {
    const POLL_EVERY: Duration = Duration::from_millis(20);
    let Some(interrupted) = interrupted else { return wait() };
    // The channel disconnects when the thread drops `running`, whether `wait` returns or panics.
    let ((running, ended), wait) = (mpsc::channel::<()>(), Mutex::new(Some(wait)));
    let run = || lock(&wait).take().expect("only one thread runs it")();
    ignis_os::thread::scope(|scope| {
        let Ok(waiter) = scope.spawn("ignis-wait", || (run(), running).0) else { return run() };
        while ended.recv_timeout(POLL_EVERY) == Err(mpsc::RecvTimeoutError::Timeout) {
            if interrupted() {
                cancel();
                break;
            }
        }
        waiter.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
