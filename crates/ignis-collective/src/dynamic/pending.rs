//! Calls in flight, and the buffers of those that nobody waits for.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use ignis_memory::cuda::{Event, Stream};
use smallvec::{SmallVec, smallvec};

use super::{Communicator, ElementType, Fit, Interrupted, Message, Payload, Region, Route, Work};
use crate::gpu::{DeviceSettings, OnFailure};
use crate::runtime::CallHandle;
use crate::{DataType, ErrorKind, Received, Result, Source, Tag, lock};

/// Calls on host memory that were queued together. Dropping this changes nothing about them.
#[derive(Clone, Default)]
pub struct Pending {
    /// Those that did not end as they were queued.
    pub(crate) calls: SmallVec<[CallHandle; 1]>,
    count: usize,
    rank: usize,
}

impl Pending {
    pub fn is_done(&self) -> bool {
        self.calls.iter().all(CallHandle::is_done)
    }

    /// Waits until every call has ended, and returns the first error. Otherwise it describes the message
    /// that the last call took. Its source is this rank if that call is no receive.
    pub fn wait(&self, interrupted: Interrupted<'_>) -> Result<Received> {
        let outcomes = self.calls.iter().map(|call| call.wait(interrupted));
        outcomes.fold(Ok(Received::nothing(self.rank)), Result::and)
    }

    /// As `wait`, for a future. Only the progress thread advances the calls.
    pub fn poll(&self, context: &mut Context<'_>) -> Poll<Result<Received>> {
        for call in &self.calls {
            let _ = ready!(call.poll(context));
        }
        Poll::Ready(self.wait(None))
    }

    /// Whether the calls end within `limit`. Only the progress thread advances them.
    pub fn ends_within(&self, limit: Duration) -> bool {
        let begun = Instant::now();
        self.calls.iter().all(|call| call.wait_for(limit.saturating_sub(begun.elapsed())).is_some())
    }

    /// Cancels the receives that have matched no message, and never waits. Returns whether every call is cancelled.
    /// Those have ended with `Cancelled`, and their memory is untouched.
    pub fn cancel(&self) -> bool {
        self.calls.iter().filter(|call| call.cancel()).count() == self.count.max(1)
    }

    /// The message of a receive with [`Fit::Allocated`], once it has ended well. It can be taken once.
    pub fn take_payload(&self) -> Option<Payload> {
        self.calls.first().filter(|call| call.is_done())?.take_payload()
    }

    /// Gives up a receive with [`Fit::Allocated`], at any stage, and never waits. Unless its payload has been taken,
    /// its message goes to the next receive.
    pub fn put_back(&self) {
        self.calls.iter().for_each(CallHandle::put_back);
    }

    /// As `put_back`, for a receive that has ended well with its message in `buffer`. The message is copied, and this
    /// returns whether it could be.
    pub fn put_back_from(&self, buffer: &[u8], element: ElementType) -> bool {
        self.calls.first().is_some_and(|call| call.put_back_from(buffer, element))
    }

    /// Gives sends and receives a new timeout, which runs from now.
    pub fn restart_timeout(&self, timeout: Duration) {
        self.calls.iter().for_each(|call| call.restart_timeout(timeout));
    }
}

/// The index of the first of `all` that has ended. It is `None` if there are none, or if `limit` passes first, and
/// the calls then run on.
pub fn wait_any(all: &[&Pending], limit: Option<Duration>) -> Option<usize> {
    let begun = Instant::now();
    loop {
        let mut awaited = Vec::new();
        for (index, pending) in all.iter().enumerate() {
            match pending.calls.iter().find(|call| call.is_running()) {
                Some(call) => awaited.push(call),
                None => return Some(index),
            }
        }
        let left = limit.map_or(Duration::MAX, |limit| limit.saturating_sub(begun.elapsed()));
        if awaited.is_empty() || left.is_zero() {
            return None;
        }
        CallHandle::wait_for_any(&awaited, left);
    }
}

/// Whether work on `stream` goes into a CUDA graph.
pub fn is_capturing(stream: &Stream) -> Result<bool> {
    match stream.refuse_capture() {
        Err(ignis_memory::Error::Capturing) => Ok(true),
        other => Ok(other.map(|()| false)?),
    }
}

/// Up to this many kept buffers are all looked at in every call.
const FEW_KEPT: usize = 64;

/// Whatever keeps a call's memory in place.
pub(super) type Buffers = Box<dyn Send>;

/// Buffers that wait for [`Communicator::free_finished`], because not every thread may drop them.
pub(super) struct Kept {
    on_host: Pending,
    /// An event that follows a call on a stream.
    on_stream: Option<Event>,
    buffers: Option<Buffers>,
}

impl Kept {
    pub fn is_finished(&self) -> bool {
        self.on_host.is_done() && self.on_stream.as_ref().is_none_or(|end| end.is_complete().unwrap_or(true))
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        // Dropping the communicator has ended its host calls, but a stream may yet touch the memory.
        if self.on_stream.is_some() && !self.is_finished() {
            std::mem::forget(self.buffers.take());
        }
    }
}

impl Communicator {
    /// Queues a call on host memory. Unless it is short and ends at once, it advances once it is waited for, or after
    /// `start_progress`.
    /// One bad argument refuses all of a call's messages.
    ///
    /// # Safety
    /// The call's memory is valid. Nothing else writes its input, or uses its output, until it has ended.
    pub unsafe fn queue(&self, work: Work) -> Result<Pending> {
        let (executor, count) =
            (self.executor(), if let Work::Messages(all) = &work { all.len() } else { 1 });
        let calls = match work {
            // SAFETY: the caller leaves the memory to the collective until it has ended.
            Work::Collective(call) => unsafe { executor.start(&call)? }.into_iter().collect(),
            Work::Messages(messages) => {
                let mut ended: SmallVec<[_; 2]> = smallvec![None; messages.len()];
                // SAFETY: the caller leaves the memory to the messages until they have ended.
                unsafe {
                    executor.exchange(&messages, false, &mut ended)?;
                    self.queue_the_rest(&messages, &ended)?
                }
            }
            Work::ScaledByDevice(..) => unreachable!("the call's factor sends it to a GPU"),
            Work::Refused(error) => {
                executor.refuse();
                return Err(error);
            }
        };
        Ok(Pending { calls, count, rank: self.host.rank() })
    }

    /// Runs sends and receives together, and gives `each` what every one reports, in order. It returns the first error
    /// once all have ended.
    ///
    /// # Safety
    /// Their memory is valid. Nothing else writes what is sent, or uses what is received into, until this returns.
    pub unsafe fn run_messages(
        &self,
        messages: &[Message],
        interrupted: Interrupted<'_>,
        each: &mut dyn FnMut(&Message, Received),
    ) -> Result<()> {
        let (mut few, mut many) = ([None; 2], Vec::new());
        let ended = few.get_mut(..messages.len()).unwrap_or_else(|| {
            many.resize(messages.len(), None);
            &mut many
        });
        // SAFETY: the caller leaves the memory to the messages, and all have ended before this returns.
        unsafe {
            self.executor().exchange(messages, true, ended)?;
            if ended.iter().any(Option::is_none) {
                let calls = self.queue_the_rest(messages, ended)?;
                let waits = ended.iter_mut().filter(|it| it.is_none()).zip(calls);
                let outcomes = waits.map(|(ended, call)| call.wait(interrupted).map(|it| *ended = Some(it)));
                outcomes.fold(Ok(()), Result::and)?;
            }
        }
        messages.iter().zip(ended.iter().flatten()).for_each(|(message, &received)| each(message, received));
        Ok(())
    }

    /// As `run_messages`, for one.
    ///
    /// # Safety
    /// As for `run_messages`.
    #[inline]
    pub unsafe fn run_message(&self, message: Message, interrupted: Interrupted<'_>) -> Result<Received> {
        let mut outcome = Received::nothing(self.host.rank());
        // SAFETY: the caller leaves the memory to the message until this returns.
        unsafe { self.run_messages(&[message], interrupted, &mut |_, received| outcome = received) }
            .map(|()| outcome)
    }

    /// Queues the messages that have not ended. If one is refused although it passed its check, shutting down ends the others.
    ///
    /// # Safety
    /// As for `queue`.
    #[inline(never)]
    unsafe fn queue_the_rest(
        &self,
        messages: &[Message],
        ended: &[Option<Received>],
    ) -> Result<SmallVec<[CallHandle; 1]>> {
        let rest = messages.iter().zip(ended).filter(|it| it.1.is_none());
        // SAFETY: the caller leaves the memory to the messages until they have ended.
        let queued = rest.map(|(&message, _)| unsafe { self.executor().queue_message(message) });
        queued.collect::<Result<_>>().inspect_err(|_| self.shut_down())
    }

    /// Describes the message that a receive would take, and leaves it. Unless it `waits`, there may be none.
    pub fn probe(
        &self,
        (from, tag): (Source, Tag),
        waits: bool,
        timeout: Option<Duration>,
        interrupted: Interrupted<'_>,
    ) -> Result<Option<Received>> {
        let fit = if waits { Fit::Probe } else { Fit::TryProbe };
        let probe =
            Message { fit, timeout, ..Message::new(Route::From(from), tag, DataType::U8, Region::EMPTY) };
        // SAFETY: a probe has no memory.
        match unsafe { self.executor().queue_message(probe) }?.wait(interrupted) {
            Err(error) if !waits && error.kind() == ErrorKind::Cancelled => Ok(None),
            found => found.map(Some),
        }
    }

    /// Makes queued calls advance with nobody waiting for them.
    #[inline]
    pub fn start_progress(&self) {
        self.executor().start_progress();
    }

    /// Holds `buffers` until `pending` has ended and `free_finished` is called.
    pub fn keep(&self, pending: &Pending, buffers: Buffers) {
        self.add_kept(Kept { on_host: pending.clone(), on_stream: None, buffers: Some(buffers) });
    }

    /// What the settings choose for a call on a GPU that fails. It overrides a binding's default.
    pub fn chosen_on_failure(&self) -> Option<OnFailure> {
        DeviceSettings::read(self.host.settings()).ok()?.on_failure
    }

    /// Borrows the stream for `work`, which is given up if that fails.
    ///
    /// # Safety
    /// `stream` is a `CUstream` that outlives the result.
    unsafe fn borrow_stream(&self, work: &Work, stream: *mut c_void) -> Result<Stream> {
        let device = self.gpu()?.device().expect("a communicator from `for_device` has its GPU");
        // SAFETY: the caller keeps the stream alive for as long as the result.
        Ok(unsafe { Stream::from_raw(device, stream) }.inspect_err(|_| self.discard(work))?)
    }

    /// As [`queue_on_stream`](Self::queue_on_stream), for a stream of the communicator's GPU.
    ///
    /// # Safety
    /// `stream` is a live `CUstream`, and the call's memory stays allocated until it has passed the call.
    pub unsafe fn queue_on_raw_stream(&self, work: Work, stream: *mut c_void) -> Result<()> {
        // SAFETY: the caller keeps the stream alive until this returns.
        let stream = unsafe { self.borrow_stream(&work, stream)? };
        // SAFETY: the caller keeps the memory allocated until the stream has passed the call.
        unsafe { self.queue_on_stream(work, &stream) }
    }

    /// Queues a call on GPU memory, and holds `buffers` until `stream` has passed it and `free_finished` is called.
    /// If the call is captured into a graph, they are held for as long as the communicator.
    ///
    /// # Safety
    /// `stream` is a live `CUstream`, and `buffers` keeps the call's memory allocated.
    pub unsafe fn queue_and_keep(&self, work: Work, stream: *mut c_void, buffers: Buffers) -> Result<()> {
        // SAFETY: the caller keeps the stream alive until this returns.
        let stream = unsafe { self.borrow_stream(&work, stream)? };
        if is_capturing(&stream).inspect_err(|_| self.discard(&work))? {
            // SAFETY: `buffers` is kept for as long as the communicator, without which no replay may run.
            unsafe { self.queue_on_stream(work, &stream)? };
            lock(&self.captured).push(buffers);
            return Ok(());
        }
        let end = Event::new(stream.device()).inspect_err(|_| self.discard(&work))?;
        // SAFETY: `buffers` is kept until the stream reaches `end`, which follows the call.
        let queued = unsafe { self.queue_on_stream(work, &stream) };
        // A call that fails may have been queued in part, but one that is refused has not.
        if queued.is_ok() || self.known_error().is_some() {
            end.record(&stream)?;
            self.add_kept(Kept { on_host: Pending::default(), on_stream: Some(end), buffers: Some(buffers) });
        }
        queued
    }

    fn add_kept(&self, buffers: Kept) {
        let mut kept = lock(&self.kept);
        kept.push(buffers);
        self.has_kept.store(true, Relaxed);
    }

    /// Drops, on this thread, the kept buffers whose calls have ended.
    #[inline]
    pub fn free_finished(&self) {
        if !self.has_kept.load(Relaxed) {
            return;
        }
        let mut kept = lock(&self.kept);
        let finished: Vec<_> = if self.has_gpu() {
            // Calls on a GPU end in order, and asking about one is a call to the driver.
            let count = kept.iter().take_while(|it| it.is_finished()).count();
            kept.drain(..count).collect()
        } else if kept.len() <= FEW_KEPT || self.executor().is_idle() {
            kept.extract_if(.., |it| it.is_finished()).collect()
        } else {
            // Each call looks at a few, so that it takes constant time however many are in flight.
            let look = |_| {
                let index = self.next_kept.fetch_add(1, Relaxed) % kept.len();
                kept[index].is_finished().then(|| kept.swap_remove(index))
            };
            (0..8).filter_map(look).collect()
        };
        self.has_kept.store(!kept.is_empty(), Relaxed);
        // A destructor is the user's code, so the lock goes first.
        drop((kept, finished));
    }
}
