#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crate::adapter::{Child, Stage};
use crate::error::check_limit;
use crate::provider::{Queue, WorkCompletion};
use crate::request_table::{RequestTable, with_capacity};
use crate::waiters::Waiters;
use crate::{Adapter, Completion, Error, ErrorKind, Guard, Result, lock, queue_pair};

/// The provider's queue has one slot beyond the user's depth, for the marker request of a flush.
pub(crate) const FLUSH_SLOTS: usize = 1;
/// How long a wait polls before it sleeps: a few round trips, and about what sleeping would cost.
const SPIN: Duration = Duration::from_micros(50);

/// Where requests complete. Several queue pairs and threads may share one.
///
/// Each post reserves a place here until its completion is taken, so the queue cannot overrun.
pub struct CompletionQueue(pub(crate) Arc<Core>);

pub(crate) struct Core {
    pub waiters: Arc<Waiters>,
    /// A flush holds this lock while it uses the extra slot.
    pub flush_slot: Mutex<()>,
    state: Mutex<State>,
    depth: usize,
    /// This field is last, so that the adapter outlives the provider's queue.
    pub adapter: Adapter,
}

pub(crate) struct State {
    pub requests: RequestTable,
    pub queue: Option<Arc<dyn Queue>>,
    /// The queue pair that each work queue belongs to.
    pub pairs: BTreeMap<u32, Weak<queue_pair::Core>>,
    outcomes: Vec<WorkCompletion>,
}

impl Adapter {
    /// Makes a queue with room for `depth` completions: see [`CompletionQueue::DEFAULT_DEPTH`].
    pub fn create_completion_queue(&self, depth: usize) -> Result<CompletionQueue> {
        let created = self.adopt(Stage::CompletionQueue, |device| {
            check_limit("the depth", depth, 1, self.capabilities().max_completion_depth)?;
            let waiters = Arc::<Waiters>::default();
            let state = Mutex::new(State {
                queue: Some(device.create_queue(depth + FLUSH_SLOTS, waiters.clone())?),
                requests: RequestTable::new(depth)?,
                pairs: BTreeMap::new(),
                outcomes: with_capacity(depth + FLUSH_SLOTS)?,
            });
            Ok(Arc::new(Core { adapter: self.clone(), waiters, flush_slot: Mutex::default(), state, depth }))
        });
        created.map(CompletionQueue).map_err(|error| error.context("cannot create a completion queue"))
    }
}

impl Core {
    pub fn state(&self) -> Guard<MutexGuard<'_, State>> {
        lock(&self.state)
    }
}

impl State {
    /// Moves the provider's completions into the request table. Adds the queue pairs that have failed to
    /// `failed`, and returns whether there were any completions.
    pub fn collect(&mut self, failed: &mut Vec<Weak<queue_pair::Core>>) -> Result<bool> {
        let polled = self.queue.as_ref().ok_or_else(Error::closed)?.poll(&mut self.outcomes);
        let any = !self.outcomes.is_empty();
        for outcome in self.outcomes.drain(..) {
            failed.extend(self.requests.complete(outcome).and_then(|wq| self.pairs.remove(&wq)));
        }
        polled.map(|()| any)
    }

    /// Collects until the provider has no more. That ends, since nothing is posted while the state is locked.
    pub fn collect_all(&mut self, failed: &mut Vec<Weak<queue_pair::Core>>) {
        while matches!(self.collect(failed), Ok(true)) {}
    }
}

/// Disconnects failed queue pairs. Some providers would leave them connected, with the peer waiting.
pub(crate) fn end_connections(failed: Vec<Weak<queue_pair::Core>>) {
    for pair in failed.iter().filter_map(Weak::upgrade) {
        pair.end_connection();
    }
}

impl Child for Core {
    fn close(&self) -> Result<()> {
        let queue = self.state().queue.take();
        drop(queue);
        self.waiters.wake_all();
        Ok(())
    }
}

impl CompletionQueue {
    /// A depth that suits two default queue pairs.
    pub const DEFAULT_DEPTH: usize = 256;

    /// How many completions the queue has room for.
    pub fn depth(&self) -> usize {
        self.0.depth
    }

    /// Takes the next completion, if there is one. Does not block.
    ///
    /// Once the adapter is closed and the last completion has been taken, this fails.
    pub fn poll(&self) -> Result<Option<Completion>> {
        self.0.adapter.check_process()?;
        let (mut state, mut failed) = (self.0.state(), Vec::new());
        let mut collected = Ok(true);
        while !state.requests.has_ready() && matches!(collected, Ok(true)) {
            collected = state.collect(&mut failed);
        }
        let completion = state.requests.take_ready();
        drop(state);
        end_connections(failed);
        if completion.is_some() { Ok(completion) } else { collected.map(|_| None) }
    }

    /// Blocks for the next completion: it polls briefly, then sleeps. `None` waits without a limit.
    ///
    /// [`TimedOut`](ErrorKind::TimedOut) cancels nothing: requests stay posted, with their buffers.
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Completion> {
        let (timeout, start) = (timeout.into(), Instant::now());
        loop {
            if let Some(completion) = self.poll()? {
                return Ok(completion);
            }
            if start.elapsed() >= timeout.unwrap_or(SPIN).min(SPIN) {
                break;
            }
        }
        let found = match timeout.map(|timeout| timeout.saturating_sub(start.elapsed())) {
            Some(Duration::ZERO) => None,
            left => self.0.waiters.wait_for(left, || self.poll_or_arm().transpose()),
        };
        let timed_out = || format!("nothing completed in {:?}", timeout.unwrap_or_default());
        found.unwrap_or_else(|| Err(Error::new(ErrorKind::TimedOut, timed_out())))
    }

    /// The next completion, on any executor. Dropping the future loses nothing.
    pub async fn next(&self) -> Result<Completion> {
        poll_fn(|context| self.poll_next(context)).await
    }

    /// [`next`](Self::next), for hand-written futures and streams.
    pub fn poll_next(&self, context: &mut Context) -> Poll<Result<Completion>> {
        if let Some(completion) = self.poll()? {
            return Poll::Ready(Ok(completion));
        }
        self.0.waiters.register(context.waker());
        self.poll_or_arm().transpose().map_or(Poll::Pending, Poll::Ready)
    }

    /// Takes the next completion, or else has the provider wake the waiters when one comes.
    fn poll_or_arm(&self) -> Result<Option<Completion>> {
        if let Some(completion) = self.poll()? {
            return Ok(Some(completion));
        }
        let queue = self.0.state().queue.clone();
        queue.map_or(Ok(()), |queue| queue.arm())?;
        // A completion that came just before the arming would wake nobody.
        self.poll()
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        self.0.adapter.leak_if_inherited(&self.0);
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("CompletionQueue").field("depth", &self.0.depth).finish()
    }
}
