#![forbid(unsafe_code)]

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::runtime::Executor;
use crate::{Builder, CallRecord, Error, LinkKind, Result, ShrinkOptions, UniqueId, dynamic};

/// One rank's end of a group of ranks.
///
/// Every rank makes the same collectives in the same order. A collective takes `&mut buffer` to work
/// in place, or `(&input, &mut output)`. Its `start_` form takes the buffers by value, and returns a
/// [`Pending`](crate::Pending).
///
/// A bad argument is refused before anything is sent. Any other error, except that of a receive or a probe
/// which took no message, fails the communicator on every rank; [`shrink`](Self::shrink) makes a new one.
/// A failed call leaves its output undefined, and its input unchanged unless that is also the output.
///
/// Dropping it aborts calls in flight, or else waits until what it has sent is delivered, which needs no call of a
/// peer's. [`close`](Self::close) checks as it ends.
pub struct Communicator {
    pub(super) inner: dynamic::Communicator,
}

impl Communicator {
    pub(super) fn new(inner: dynamic::Communicator) -> Self {
        Self { inner }
    }

    /// Joins the job that `ignis run`, torchrun, Slurm or mpirun started. With no launcher, there is one rank.
    pub fn from_env() -> Result<Self> {
        Self::builder().from_env()
    }

    /// Joins as `rank` of `size` ranks that hold the same id. Returns once all have joined.
    pub fn join(id: &UniqueId, rank: usize, size: usize) -> Result<Self> {
        Self::builder().join(id, rank, size)
    }

    /// Makes `size` ranks, in order, for threads of this process.
    pub fn local(size: usize) -> Result<Vec<Self>> {
        Self::builder().local(size)
    }

    /// Returns a builder, which sets options before it makes a communicator.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.inner.host().rank()
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.inner.host().size()
    }

    /// What carries data to and from a rank. `None` for this rank, and for one that does not exist.
    pub fn link_kind(&self, peer: usize) -> Option<LinkKind> {
        self.inner.host().link_kind(peer)
    }

    /// How long a call may go without progress.
    pub fn timeout(&self) -> Option<Duration> {
        self.inner.timeout()
    }

    /// Sets the timeout for the calls made from now on. With `None`, only a lost rank ends a wait.
    pub fn set_timeout(&self, timeout: impl Into<Option<Duration>>) {
        self.inner.set_timeout(timeout.into());
    }

    /// The error that failed this communicator, if one has. It is found without any call being made.
    pub fn error(&self) -> Option<Error> {
        self.inner.error()
    }

    /// A handle with which any thread can end this communicator's calls.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle(Arc::downgrade(self.inner.executor()))
    }

    /// This rank's last calls, oldest first: about 250 collectives, and as many sends and receives.
    pub fn recent_calls(&self) -> Vec<CallRecord> {
        self.inner.host().recent_calls()
    }

    /// Writes [`recent_calls`](Self::recent_calls) as a JSON trace, which Perfetto opens.
    pub fn write_trace(&self, out: impl std::io::Write) -> std::io::Result<()> {
        let (id, status) = self.inner.host().status();
        crate::status::write_trace(&[(&id, &status)], out)
    }

    /// Makes a communicator of the ranks that give the same `color`, in the order of `key` and then
    /// of rank. Every rank calls it; one that gives `None` gets none. It counts as one collective.
    pub fn split(&mut self, color: impl Into<Option<u64>>, key: i64) -> Result<Option<Self>> {
        Ok(self.inner.split(color.into(), key, None)?.map(Self::new))
    }

    /// After a failure, makes a communicator of the ranks that are left. Every one of them calls it.
    ///
    /// It fails this communicator if nothing else has. It needs more than half of the ranks that are
    /// not known to have exited, so that at most one side of a partition goes on.
    pub fn shrink(&mut self) -> Result<Shrunk> {
        self.shrink_with(ShrinkOptions::default())
    }

    /// [`shrink`](Self::shrink), with options.
    pub fn shrink_with(&mut self, options: ShrinkOptions) -> Result<Shrunk> {
        let (survivors, new_ranks, completed_calls) = self.inner.shrink(&options, None)?;
        Ok(Shrunk { communicator: Self::new(survivors), new_ranks, completed_calls })
    }

    /// Makes a communicator of `size` ranks: these, with the same numbers, and newcomers that
    /// [`join`](Self::join) with the same id and the numbers that follow.
    ///
    /// Every rank calls it, and at least one gives the id. It counts as one collective, and this
    /// communicator stays usable.
    pub fn grow(&mut self, id: Option<&UniqueId>, size: usize) -> Result<Self> {
        self.inner.grow(id, size, None).map(Self::new)
    }

    /// Waits for calls in flight, and ends the communicator. A send or a receive is withdrawn once its peer is
    /// closing too, or has left, without the matching call.
    ///
    /// A rank whose last calls only sent, such as a broadcast's root, learns here whether they matched
    /// its peers'. So this waits until the peers have made those calls, but not until they close.
    pub fn close(self) -> Result<()> {
        self.inner.finish(None)
    }

    #[doc(hidden)]
    #[inline]
    pub fn dynamic(&self) -> &dynamic::Communicator {
        &self.inner
    }

    #[doc(hidden)]
    pub fn raw(&self) -> &Arc<Executor> {
        self.inner.executor()
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rank, size) = (self.rank(), self.size());
        formatter
            .debug_struct("Communicator")
            .field("rank", &rank)
            .field("size", &size)
            .finish_non_exhaustive()
    }
}

/// What the survivors agreed on.
#[derive(Debug)]
#[non_exhaustive]
pub struct Shrunk {
    /// The survivors, in their old order.
    pub communicator: Communicator,
    /// For each old rank, its new rank, or `None` if it is gone.
    pub new_ranks: Vec<Option<usize>>,
    /// How many of the old communicator's collectives every survivor completed. Some may have completed more.
    pub completed_calls: u64,
}

/// Ends a communicator's calls from any thread. See [`Communicator::abort_handle`].
#[derive(Clone, Debug)]
pub struct AbortHandle(Weak<Executor>);

impl AbortHandle {
    /// Fails the communicator on every rank, with no help from them. Returns at once.
    pub fn abort(&self) {
        if let Some(executor) = self.0.upgrade() {
            executor.abort();
        }
    }
}
