//! Non-blocking calls on borrowed memory.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use crate::dynamic::{self, Call, Work};
use crate::{Communicator, Received, Result};

/// How long the calls of a body that has failed have to end by themselves.
const GRACE: Duration = Duration::from_secs(1);

impl Communicator {
    /// Runs `body`, which may start calls on borrowed memory, and returns once all of them have ended.
    ///
    /// The result is the error of `body`, or else the first error of a call that nobody waited for. If `body` fails,
    /// the receives that no message has matched are cancelled, and the communicator is aborted unless the other calls
    /// end within a second. A panic does the same, without that second.
    ///
    /// ```
    /// # let mut comm = ignis::Communicator::local(1)?.remove(0);
    /// # let (left, right) = (0, 0);
    /// let mut row = [1.0f64, 2.0, 3.0, 0.0];
    /// let (inner, halo) = row.split_at_mut(3);
    /// let sum = comm.scope(|scope| {
    ///     scope.send(&inner[..1], left, 0)?;
    ///     let arriving = scope.receive(halo, right, 0)?;
    ///     let sum: f64 = inner.iter().sum(); // while the messages move
    ///     let (halo, _) = arriving.wait()?;
    ///     Ok(sum + halo[0])
    /// })?;
    /// assert_eq!(sum, 7.0);
    /// # Ok::<(), ignis::Error>(())
    /// ```
    ///
    /// The memory stays borrowed until the scope ends, even if the call's handle is forgotten:
    ///
    /// ```compile_fail,E0597
    /// # let mut comm = ignis::Communicator::local(1).unwrap().remove(0);
    /// comm.scope(|scope| {
    ///     let mut short_lived = [0u8; 4];
    ///     std::mem::forget(scope.receive(&mut short_lived, 0, 0)?);
    ///     Ok(())
    /// });
    /// ```
    pub fn scope<'env, T>(
        &'env mut self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T>,
    ) -> Result<T> {
        let scope = Scope { communicator: self, calls: RefCell::default(), lifetimes: PhantomData };
        let _guard = EndOnPanic(&scope);
        let result = body(&scope);
        if result.is_err() {
            scope.give_up(GRACE);
        }
        let ended = scope.wait_for_all();
        result.and_then(|value| ended.map(|()| value))
    }
}

/// Starts calls whose memory is borrowed for `'scope`. See [`Communicator::scope`].
pub struct Scope<'scope, 'env: 'scope> {
    communicator: &'env Communicator,
    calls: RefCell<Calls>,
    /// Both are invariant, so that `'scope` cannot shrink to the life of a variable of the body's.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

#[derive(Default)]
struct Calls {
    started: u64,
    /// Those whose outcome the user has not had, by the order in which they were started.
    unreported: BTreeMap<u64, dynamic::Pending>,
}

struct EndOnPanic<'a, 'scope, 'env>(&'a Scope<'scope, 'env>);

impl Drop for EndOnPanic<'_, '_, '_> {
    fn drop(&mut self) {
        // Calls are left only if the body has panicked.
        self.0.give_up(Duration::ZERO);
        let _ = self.0.wait_for_all();
    }
}

impl<'scope> Scope<'scope, '_> {
    /// The communicator, for its rank and size, and for sends and receives that block.
    pub fn communicator(&self) -> &Communicator {
        self.communicator
    }

    /// Starts [`Communicator::barrier`], and returns at once.
    pub fn barrier(&'scope self) -> Result<Scoped<'scope, ()>> {
        // SAFETY: a barrier has no memory.
        unsafe { self.start((), |()| Work::Collective(Call::barrier()), |(), _| ()) }
    }

    /// # Safety
    /// The memory of the call that `work` makes is borrowed for `'scope`, or by `buffers`, which is only references.
    pub(super) unsafe fn start<B: 'scope, T>(
        &'scope self,
        buffers: B,
        work: impl FnOnce(&mut B) -> Work,
        output: fn(B, Received) -> T,
    ) -> Result<Scoped<'scope, B, T>> {
        let (mut buffers, inner) = (MaybeUninit::new(buffers), &self.communicator.inner);
        // SAFETY: `buffers` was initialised just now. It borrows the memory for `'scope`, and the scope waits for
        // the call before that ends, on a panic too. Only a call that has ended gives the borrow back earlier.
        let call = unsafe { inner.queue(work(buffers.assume_init_mut()))? };
        let mut calls = self.calls.borrow_mut();
        calls.started += 1;
        let number = calls.started;
        if !call.calls.is_empty() {
            calls.unreported.insert(number, call.clone());
        }
        drop(calls);
        inner.start_progress();
        Ok(Scoped { calls: &self.calls, number, call, buffers, output })
    }

    /// Ends the calls of a body that has stopped early. They, and the peers, may depend on calls that it never made.
    fn give_up(&self, grace: Duration) {
        let (unreported, begun) = (&mut self.calls.borrow_mut().unreported, Instant::now());
        unreported.retain(|_, call| !call.cancel());
        let ends = |call| dynamic::wait_any(&[call], Some(grace.saturating_sub(begun.elapsed()))).is_some();
        if !unreported.values().all(ends) {
            self.communicator.inner.abort();
        }
    }

    fn wait_for_all(&self) -> Result<()> {
        let calls = std::mem::take(&mut self.calls.borrow_mut().unreported);
        calls.values().map(|call| call.wait(None).map(drop)).fold(Ok(()), Result::and)
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Scope").field(self.communicator).finish_non_exhaustive()
    }
}

/// A call in flight in a [`Scope`], which holds the borrowed buffers `B`. If it is dropped or forgotten, the
/// call runs on, and the scope waits for it.
pub struct Scoped<'scope, B, T = B> {
    calls: &'scope RefCell<Calls>,
    number: u64,
    pub(super) call: dynamic::Pending,
    /// Moving a plain `&mut` would assert that nothing else uses the memory, while the engine does.
    buffers: MaybeUninit<B>,
    output: fn(B, Received) -> T,
}

impl<B, T> Scoped<'_, B, T> {
    /// Whether the call has ended, so that `wait` would return at once.
    pub fn is_done(&self) -> bool {
        self.call.is_done()
    }

    /// Blocks until the call ends. It hands back the buffers, and for a receive also what it took.
    pub fn wait(self) -> Result<T> {
        let outcome = self.call.wait(None);
        self.calls.borrow_mut().unreported.remove(&self.number);
        // SAFETY: `start` initialised `buffers`, and the call has ended.
        outcome.map(|received| (self.output)(unsafe { self.buffers.assume_init() }, received))
    }

    /// Cancels a receive, as [`Pending::cancel`](crate::Pending::cancel) does. The scope then reports no error for it.
    pub fn cancel(&self) -> bool {
        let is_cancelled = self.call.cancel();
        if is_cancelled {
            self.calls.borrow_mut().unreported.remove(&self.number);
        }
        is_cancelled
    }
}

impl<B, T> fmt::Debug for Scoped<'_, B, T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Scoped").field("is_done", &self.is_done()).finish_non_exhaustive()
    }
}
