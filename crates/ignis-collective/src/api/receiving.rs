//! Probes, and receives that allocate for whatever message comes.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use crate::dynamic::{self, ElementType, Fit, Message, Region, Route, Work};
use crate::{Communicator, Plain, Received, Result, Source, Tag};

impl Communicator {
    /// Waits for a message that a receive with these arguments would take, and describes it without taking it.
    /// If none comes in time, the communicator stays usable.
    ///
    /// Another thread may take the message before this one does. [`receive_vec`](Self::receive_vec) has no such gap.
    pub fn probe(&self, from: impl Into<Source>, tag: impl Into<Tag>) -> Result<Received> {
        let found = self.inner.probe((from.into(), tag.into()), true, None, None)?;
        Ok(found.expect("a probe that waits finds a message or fails"))
    }

    /// As [`probe`](Self::probe), but does not wait. A message that is on its way is found by a later call.
    pub fn try_probe(&self, from: impl Into<Source>, tag: impl Into<Tag>) -> Result<Option<Received>> {
        self.inner.probe((from.into(), tag.into()), false, None, None)
    }

    /// Receives a message of any length into a new `Vec`.
    ///
    /// A message of another type is a [`Mismatch`](crate::ErrorKind::Mismatch) for this call alone. It stays for
    /// another receive, and the communicator stays usable.
    ///
    /// ```
    /// use ignis::{Source, Tag};
    ///
    /// # let comm = ignis::Communicator::local(1)?.remove(0);
    /// comm.send(&[3u32, 1, 4], 0, 7)?;
    /// let (numbers, received) = comm.receive_vec::<u32>(Source::Any, Tag::Any)?;
    /// assert_eq!((numbers, received.source, received.tag), (vec![3, 1, 4], 0, 7));
    /// # Ok::<(), ignis::Error>(())
    /// ```
    pub fn receive_vec<T: Plain>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<(Vec<T>, Received)> {
        Receiving::queue(self, from.into(), tag.into()).wait()
    }

    /// Starts [`receive_vec`](Self::receive_vec), as a future that is safe to drop. If it is dropped before it has
    /// returned its message, the next receive gets that message. So `select!` and timeouts lose nothing.
    pub fn receive_async<T: Plain>(&self, from: impl Into<Source>, tag: impl Into<Tag>) -> Receiving<T> {
        let receiving = Receiving::queue(self, from.into(), tag.into());
        self.inner.start_progress();
        receiving
    }
}

/// A receive in flight that is safe to drop. See [`Communicator::receive_async`].
#[must_use = "dropping it gives up the receive"]
pub struct Receiving<T> {
    /// It is empty once its outcome has been returned.
    pub(super) call: dynamic::Pending,
    /// Why the call was never made.
    refusal: Result<()>,
    element: PhantomData<fn() -> T>,
}

impl<T: Plain> Receiving<T> {
    fn queue(communicator: &Communicator, from: Source, tag: Tag) -> Self {
        let fit = Fit::Allocated { alignment: align_of::<T>() };
        let message =
            Message { fit, ..Message::new(Route::From(from), tag, ElementType::of::<T>(), Region::EMPTY) };
        // SAFETY: the call has no memory of the caller's.
        let (call, refusal) = match unsafe { communicator.inner.queue(Work::message(message)) } {
            Ok(call) => (call, Ok(())),
            Err(error) => (dynamic::Pending::default(), Err(error)),
        };
        Self { call, refusal, element: PhantomData }
    }

    /// Whether the call has ended, so that `wait` would return at once.
    pub fn is_done(&self) -> bool {
        self.call.is_done()
    }

    /// Blocks until the call ends.
    pub fn wait(mut self) -> Result<(Vec<T>, Received)> {
        let outcome = self.call.wait(None);
        self.take(outcome)
    }

    fn take(&mut self, outcome: Result<Received>) -> Result<(Vec<T>, Received)> {
        let call = std::mem::take(&mut self.call);
        let received = self.refusal.clone().and(outcome)?;
        let payload = call.take_payload().expect("a finished future is not polled again");
        // SAFETY: the engine matched a whole number of elements of this type.
        Ok((unsafe { payload.into_vec() }, received))
    }
}

impl<T: Plain> Future for Receiving<T> {
    type Output = Result<(Vec<T>, Received)>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let outcome = ready!(self.call.poll(context));
        Poll::Ready(self.take(outcome))
    }
}

impl<T> Drop for Receiving<T> {
    fn drop(&mut self) {
        self.call.put_back();
    }
}

impl<T> fmt::Debug for Receiving<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Receiving").field("is_done", &self.call.is_done()).finish_non_exhaustive()
    }
}
