use std::fmt;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::pin::Pin;
use std::task::{Context, Poll};

use crate::dynamic::{self, Work};
use crate::{Communicator, Failed, Received, Result};

/// A call in flight, which owns its buffers `B` and advances without being waited for.
///
/// [`wait`](Self::wait) or `.await` hands back `T`: the buffers, and for a receive also what it took.
/// Dropping it lets the call run on, and frees the buffers when it ends.
///
/// **A receive that is dropped still takes the next message, which is then lost.** `select!` and timeouts drop the
/// futures that they give up on. Give them `&mut pending`, [`cancel`](Self::cancel) it first, or use
/// [`receive_async`](Communicator::receive_async), which is safe to drop.
#[must_use = "the result is in the buffers, which only `wait` hands back"]
pub struct Pending<B: Send + 'static, T = B> {
    pub(super) call: dynamic::Pending,
    /// This is `None` once the buffers have been handed back.
    buffers: Option<Held<B>>,
    output: fn(B, Received) -> T,
}

/// Buffers that the engine may be using. Moving a plain `Box` would assert that nothing else uses its memory.
struct Held<B>(MaybeUninit<B>);

impl<B> Held<B> {
    fn into_inner(self) -> B {
        // SAFETY: the buffers are initialised, and they are not dropped here as well.
        unsafe { ManuallyDrop::new(self).0.assume_init_read() }
    }
}

impl<B> Drop for Held<B> {
    fn drop(&mut self) {
        // SAFETY: the buffers are initialised, and `into_inner` has not taken them.
        unsafe { self.0.assume_init_drop() };
    }
}

impl Communicator {
    /// # Safety
    /// `buffers` owns the memory of the call that `work` makes, which stays put when `buffers` moves.
    pub(super) unsafe fn start<B: Send + 'static, T>(
        &self,
        buffers: B,
        work: impl FnOnce(&mut B) -> Work,
        output: fn(B, Received) -> T,
    ) -> Result<Pending<B, T>, Failed<B>> {
        let mut buffers = Held(MaybeUninit::new(buffers));
        // SAFETY: the buffers were initialised just now. `Pending` holds them until the call ends, or leaks them.
        let pending = match unsafe { self.inner.queue(work(buffers.0.assume_init_mut())) } {
            Ok(call) => Pending { call, buffers: Some(buffers), output },
            Err(error) => return Err(Failed { error, buffers: buffers.into_inner() }),
        };
        self.inner.start_progress();
        Ok(pending)
    }
}

impl<B: Send + 'static, T> Pending<B, T> {
    /// Whether the call has ended, so that `wait` would return at once.
    pub fn is_done(&self) -> bool {
        self.call.is_done()
    }

    /// Blocks until the call ends. Calls may be waited for in any order.
    pub fn wait(mut self) -> Result<T, Failed<B>> {
        let outcome = self.call.wait(None);
        self.hand_back(outcome)
    }

    /// Cancels a receive that has matched no message yet, and returns at once whether it is cancelled.
    ///
    /// If it is, `wait` hands back the untouched buffer with [`Cancelled`](crate::ErrorKind::Cancelled), and the
    /// communicator stays usable. If not, the call runs on, as a send or a collective always does.
    pub fn cancel(&self) -> bool {
        self.call.cancel()
    }

    fn hand_back(&mut self, outcome: Result<Received>) -> Result<T, Failed<B>> {
        let buffers = self.buffers.take().expect("a finished future is not polled again").into_inner();
        match outcome {
            Ok(received) => Ok((self.output)(buffers, received)),
            Err(error) => Err(Failed { error, buffers }),
        }
    }
}

impl<B: Send + 'static, T> Unpin for Pending<B, T> {}

impl<B: Send + 'static, T> Future for Pending<B, T> {
    type Output = Result<T, Failed<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.call.poll(context).map(|outcome| self.hand_back(outcome))
    }
}

impl<B: Send + 'static, T> Drop for Pending<B, T> {
    fn drop(&mut self) {
        // A typed call is a single one. Whichever thread ends it drops the buffers.
        if let Some((call, buffers)) = self.call.calls.first().zip(self.buffers.take()) {
            call.keep(buffers);
        }
    }
}

impl<B: Send + 'static, T> fmt::Debug for Pending<B, T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Pending").field("is_done", &self.is_done()).finish_non_exhaustive()
    }
}
