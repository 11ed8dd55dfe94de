//! Calls in flight, and the buffers of those that nobody waits for.

use std::ffi::c_void;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};
use std::{mem, slice, thread};

use ignis_memory::cuda::{Event, Stream};

use super::{Call, Communicator, Interrupted, Message, Work};
use crate::runtime::CallHandle;
use crate::{Received, Result, lock};

/// Calls on host memory that were queued together. Dropping this changes nothing about them.
#[derive(Clone)]
pub struct Pending(Calls);

#[derive(Clone)]
enum Calls {
    One(CallHandle),
    /// Any other number of calls, and this rank.
    Several(Vec<CallHandle>, usize),
}

impl Pending {
    pub(crate) fn calls(&self) -> &[CallHandle] {
        match &self.0 {
            Calls::One(call) => slice::from_ref(call),
            Calls::Several(calls, _) => calls,
        }
    }

    pub fn is_done(&self) -> bool {
        self.calls().iter().all(CallHandle::is_done)
    }

    /// Waits until every call has ended, and returns the first error. Otherwise it names the last call's
    /// sender, which is this rank unless that call is a receive.
    pub fn wait(&self, interrupted: Interrupted<'_>) -> Result<Received> {
        match &self.0 {
            Calls::One(call) => call.wait(interrupted),
            Calls::Several(calls, rank) => calls
                .iter()
                .map(|call| call.wait(interrupted))
                .fold(Ok(Received { source: *rank }), Result::and),
        }
    }

    /// As `wait`, for a future. Only the progress thread advances the calls.
    pub fn poll(&self, context: &mut Context<'_>) -> Poll<Result<Received>> {
        for call in self.calls() {
            let _ = ready!(call.poll(context));
        }
        Poll::Ready(self.wait(None))
    }

    /// Whether the calls end within `limit`. Only the progress thread advances them.
    pub fn ends_within(&self, limit: Duration) -> bool {
        let begun = Instant::now();
        self.calls().iter().all(|call| call.wait_for(limit.saturating_sub(begun.elapsed())).is_some())
    }

    /// Gives sends and receives a new timeout, which runs from now.
    pub fn restart_timeout(&self, timeout: Duration) {
        self.calls().iter().for_each(|call| call.restart_timeout(timeout));
    }

    /// Holds the buffers of a single call, and drops them on whichever thread ends it.
    pub(crate) fn free_when_done(&self, buffers: impl Send + 'static) {
        let Calls::One(call) = &self.0 else { unreachable!("a typed call is a single one") };
        call.keep(buffers);
    }
}

/// Buffers that wait for [`Communicator::free_finished`], because not every thread may drop them.
pub(super) struct Kept {
    until: Until,
    buffers: Box<dyn Send>,
}

enum Until {
    Ended(Pending),
    StreamReaches(Event),
}

impl Kept {
    fn is_finished(&self) -> bool {
        match &self.until {
            Until::Ended(pending) => pending.is_done(),
            Until::StreamReaches(event) => event.is_complete().unwrap_or(true),
        }
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        // Dropping the communicator has ended its host calls, but a stream may yet touch the memory.
        if matches!(self.until, Until::StreamReaches(_)) && !self.is_finished() {
            mem::forget(mem::replace(&mut self.buffers, Box::new(())));
        }
    }
}

impl Communicator {
    /// Queues a collective on host memory. It advances once it is waited for, or after `start_progress`.
    ///
    /// # Safety
    /// The call's memory is valid. Nothing else writes its input, or uses its output, until it has ended.
    pub unsafe fn queue(&self, call: Call) -> Result<Pending> {
        // SAFETY: the caller leaves the memory to the call until it has ended.
        Ok(Pending(Calls::One(unsafe { self.executor().queue(call)? })))
    }

    /// Queues sends and receives, as `queue` does a collective. One bad argument refuses them all.
    ///
    /// # Safety
    /// Each message's memory is valid. Nothing else writes it, or reads a receive's, until all have ended.
    pub unsafe fn queue_messages(&self, messages: &[Message]) -> Result<Pending> {
        // SAFETY: the caller leaves the memory to the messages until they have ended.
        let queue = |&message: &Message| unsafe { self.executor().queue_message(message) };
        if let [message] = messages {
            return Ok(Pending(Calls::One(queue(message)?)));
        }
        messages.iter().try_for_each(|message| self.check_message(message))?;
        // The checks have passed. If a message were still refused, the others would have to end first.
        let calls = messages.iter().map(queue).collect::<Result<_>>().inspect_err(|_| self.shut_down())?;
        Ok(Pending(Calls::Several(calls, self.host.rank())))
    }

    /// Makes queued calls advance with nobody waiting for them.
    pub fn start_progress(&self) {
        self.executor().wake_progress_thread();
    }

    /// Holds `buffers` until `pending` has ended and `free_finished` is called.
    pub fn keep(&self, pending: &Pending, buffers: impl Send + 'static) {
        lock(&self.kept).push(Kept { until: Until::Ended(pending.clone()), buffers: Box::new(buffers) });
    }

    /// Queues a call on GPU memory, and holds `buffers` until `stream` has passed it and `free_finished` is called.
    ///
    /// # Safety
    /// `stream` is a live `CUstream`, and `buffers` keeps the call's memory allocated.
    pub unsafe fn queue_and_keep(
        &self,
        work: Work,
        stream: *mut c_void,
        buffers: impl Send + 'static,
    ) -> Result<()> {
        let device = self.gpu()?.device().expect("a communicator from `for_device` has its GPU");
        // SAFETY: the caller keeps the stream alive until this returns.
        let prepared =
            unsafe { Stream::from_raw(device, stream) }.and_then(|it| Ok((it, Event::new(device)?)));
        let (stream, end) = prepared.inspect_err(|_| self.discard(&work))?;
        // SAFETY: `buffers` is kept until the stream reaches `end`, which follows the call.
        let queued = unsafe { self.queue_on_stream(work, &stream) };
        // A refusal must leave the stream alone, since it may be being captured.
        if queued.is_ok() || self.known_error().is_some() {
            end.record(&stream)?;
            lock(&self.kept).push(Kept { until: Until::StreamReaches(end), buffers: Box::new(buffers) });
        }
        queued
    }

    /// Drops, on this thread, the kept buffers whose calls have ended.
    #[inline]
    pub fn free_finished(&self) {
        let mut kept = lock(&self.kept);
        let finished: Vec<_> = if self.has_gpu() {
            // Calls on a GPU end in order, and asking about one is a call to the driver.
            let count = kept.iter().take_while(|it| it.is_finished()).count();
            kept.drain(..count).collect()
        } else {
            kept.extract_if(.., |it| it.is_finished()).collect()
        };
        // A destructor is the user's code, so the lock goes first.
        drop((kept, finished));
    }

    /// Waits until `free_finished` would free everything. Each event closely follows its call on the stream.
    pub(super) fn await_kept(&self, interrupted: Interrupted<'_>) {
        while !lock(&self.kept).iter().all(Kept::is_finished) && !interrupted.is_some_and(|check| check()) {
            thread::yield_now();
        }
    }
}
