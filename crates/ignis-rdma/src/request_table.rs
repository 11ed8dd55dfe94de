//! The table of outstanding requests. It owns their buffers for as long as a device may use them.
//!
//! Each completion queue has one table, which covers every work queue (send or receive queue) that completes
//! there. A request's *tag*, which the provider hands back, is its work queue and its number in that queue.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::provider::WorkCompletion;
use crate::waiters::Waiters;
use crate::{Buffers, Completion, Error, ErrorKind, Operation, Result, Status};

/// This limit leaves the top bit of a tag clear, for a provider's own use.
const MAX_WORK_QUEUES: u32 = 1 << 31;
/// The longest run of requests that a provider is told not to signal.
const MAX_UNSIGNALLED_RUN: usize = 16;

/// Whether a queue pair's connection has ended.
#[derive(Default)]
pub(crate) struct Liveness {
    ended: AtomicBool,
    /// Whether the user knows why the connection ended: by their own call, or by a failed request.
    explained: AtomicBool,
    pub waiters: Waiters,
}

impl Liveness {
    pub fn end(&self) {
        self.ended.store(true, SeqCst);
        self.waiters.wake_all();
    }

    pub fn has_ended(&self) -> bool {
        self.ended.load(SeqCst)
    }

    /// Marks the end as explained, and returns whether it had been before.
    pub fn explain(&self) -> bool {
        self.explained.swap(true, SeqCst)
    }
}

/// A request, as its user posted it.
pub(crate) struct Posted {
    pub id: u64,
    pub operation: Operation,
    pub len: usize,
    pub buffers: Buffers,
    pub wants_completion: bool,
}

impl Posted {
    pub fn receive(buffers: Buffers, id: u64) -> Self {
        Self { id, operation: Operation::Receive, len: 0, buffers, wants_completion: true }
    }

    /// Whether what the device wrote may have gone to pages that a fork has since taken from this process.
    fn may_have_missed(&self) -> bool {
        !matches!(self.operation, Operation::Send | Operation::Write) && self.buffers.is_stale()
    }
}

struct Entry {
    number: u32,
    signalled: bool,
    /// This is `None` for a marker, whose completion only shows that earlier requests have finished.
    request: Option<Posted>,
}

struct WorkQueue {
    entries: VecDeque<Entry>,
    depth: usize,
    next_number: u32,
    /// Buffers of unsignalled requests that have succeeded.
    reclaimed: VecDeque<Buffers>,
    /// The id of the queue pair, or `None` in a shared receive queue.
    pair: Option<u64>,
    liveness: Arc<Liveness>,
}

#[derive(Default)]
pub(crate) struct RequestTable {
    work_queues: BTreeMap<u32, WorkQueue>,
    /// The receive queues, which stay empty, of the queue pairs that share one, by the provider's numbers for them.
    sharers: BTreeMap<u32, u32>,
    next_id: u32,
    ready: VecDeque<Completion>,
    depth: usize,
    /// One place for each request that is outstanding or in `ready`.
    reserved: usize,
}

/// A list with room for a queue's entries, which may take many megabytes.
pub(crate) fn with_capacity<T>(depth: usize) -> Result<Vec<T>> {
    let mut list = Vec::new();
    ignis_os::limits::reserve(&mut list, depth).map_err(Error::os)?;
    Ok(list)
}

impl RequestTable {
    pub fn new(depth: usize) -> Result<Self> {
        Ok(Self { ready: with_capacity(depth)?.into(), depth, ..Self::default() })
    }

    pub fn add_work_queue(&mut self, depth: usize, pair: Option<(u64, Arc<Liveness>)>) -> Result<u32> {
        while self.work_queues.contains_key(&self.next_id) {
            self.next_id = (self.next_id + 1) % MAX_WORK_QUEUES;
        }
        let (entries, reclaimed) = (with_capacity(depth)?.into(), VecDeque::new());
        let id = self.next_id;
        let (pair, liveness) = pair.map(|(id, liveness)| (Some(id), liveness)).unwrap_or_default();
        self.work_queues.insert(id, WorkQueue { entries, depth, next_number: 0, reclaimed, pair, liveness });
        self.next_id = (id + 1) % MAX_WORK_QUEUES;
        Ok(id)
    }

    /// Has shared receives that the provider's queue pair `number` takes count as those of the work queue `wq`.
    pub fn add_sharer(&mut self, number: u32, wq: u32) {
        self.sharers.insert(number, wq);
    }

    pub fn remove_sharer(&mut self, number: u32, wq: u32) {
        // The provider may have given the number to a new queue pair already.
        if self.sharers.get(&number) == Some(&wq) {
            self.sharers.remove(&number);
        }
    }

    fn work_queue(&mut self, id: u32) -> &mut WorkQueue {
        self.work_queues.get_mut(&id).expect("a work queue lasts as long as its queue pair")
    }

    pub fn check_room(&mut self, wq: u32) -> Result<()> {
        let WorkQueue { entries, depth, .. } = self.work_queue(wq);
        if entries.len() >= *depth {
            let message = format!("the queue has {depth} requests outstanding; poll their completions first");
            return Err(Error::new(ErrorKind::QueueFull, message));
        }
        if self.reserved >= self.depth {
            let message = format!(
                "all {} places in the completion queue are reserved; poll it first, or make it deeper",
                self.depth
            );
            return Err(Error::new(ErrorKind::CompletionQueueFull, message));
        }
        Ok(())
    }

    /// Records a request that `check_room` has allowed. Returns its tag, and whether to signal it.
    ///
    /// An unsignalled request's slot is freed only by a later completion. So a request goes unsignalled only
    /// while both queues are under half full, and neither can fill up with such requests.
    pub fn record(&mut self, wq: u32, request: Posted) -> (u64, bool) {
        self.reserved += 1;
        let half_full = 2 * self.reserved > self.depth;
        let WorkQueue { entries, depth, .. } = self.work_queue(wq);
        let signalled = request.wants_completion || half_full || 2 * (entries.len() + 1) > *depth || {
            entries.iter().rev().take_while(|entry| !entry.signalled).count() >= MAX_UNSIGNALLED_RUN
        };
        (self.push(wq, signalled, Some(request)), signalled)
    }

    /// Records a marker if the work queue ends in an unsignalled request, and returns the marker's tag.
    pub fn record_marker(&mut self, wq: u32) -> Option<u64> {
        let needed = self.work_queue(wq).entries.back().is_some_and(|entry| !entry.signalled);
        needed.then(|| self.push(wq, true, None))
    }

    fn push(&mut self, id: u32, signalled: bool, request: Option<Posted>) -> u64 {
        let wq = self.work_queue(id);
        let number = wq.next_number;
        wq.next_number = number.wrapping_add(1);
        wq.entries.push_back(Entry { number, signalled, request });
        u64::from(id) << 32 | u64::from(number)
    }

    /// Takes back the latest record, which the provider has refused.
    pub fn retract(&mut self, wq: u32) -> Buffers {
        let request = self.work_queue(wq).entries.pop_back().and_then(|entry| entry.request);
        self.reserved -= usize::from(request.is_some());
        request.map(|request| request.buffers).unwrap_or_default()
    }

    /// Applies a completion from the provider. If it reports a failure, returns its queue pair's work queue.
    pub fn complete(&mut self, mut outcome: WorkCompletion) -> Option<u32> {
        let id = (outcome.tag >> 32) as u32;
        let wq = self.work_queues.get_mut(&id)?;
        let mut at = wq.entries.iter().position(|entry| entry.number == outcome.tag as u32)?;
        let entry = wq.entries.remove(at)?;
        let owner =
            if wq.pair.is_some() { id } else { self.sharers.get(&outcome.pair).copied().unwrap_or(id) };
        if outcome.status == Status::Success && entry.request.as_ref().is_some_and(Posted::may_have_missed) {
            outcome.status = Status::LocalError;
        }
        let mut has_failed = outcome.status != Status::Success;
        // A failure is always reported, so the unsignalled requests before this one have succeeded.
        let first_unsignalled =
            wq.entries.range(..at).rposition(|entry| entry.signalled).map_or(0, |at| at + 1);
        while at > first_unsignalled {
            at -= 1;
            let request = self.work_queue(id).entries.remove(first_unsignalled)?.request;
            let has_missed = request.as_ref().is_some_and(Posted::may_have_missed);
            let status = if has_missed { Status::LocalError } else { Status::Success };
            has_failed |= has_missed;
            self.finish(id, request, WorkCompletion { status, ..outcome });
        }
        self.finish(owner, entry.request, outcome);
        has_failed.then_some(owner)
    }

    fn finish(&mut self, wq: u32, request: Option<Posted>, outcome: WorkCompletion) {
        let Some(Posted { id, operation, len, buffers, wants_completion }) = request else { return };
        let wq = self.work_queue(wq);
        let is_receive = operation == Operation::Receive;
        let status = match outcome.status {
            Status::Success if !wants_completion => {
                if buffers.has_buffer() {
                    wq.reclaimed.push_back(buffers);
                }
                return self.reserved -= 1;
            }
            Status::Success => Status::Success,
            Status::Flushed if is_receive || wq.liveness.explain() => Status::Flushed,
            // Nothing here ended the connection, so the peer or the network did.
            Status::Flushed => Status::TransportError,
            failure => {
                wq.liveness.explain();
                // InfiniBand has one code for a short receive and other invalid requests.
                let is_message = is_receive || operation == Operation::Send;
                if failure == Status::ReceiveTooSmall && !is_message { Status::RemoteError } else { failure }
            }
        };
        let WorkCompletion { native, immediate, by_write, .. } = outcome;
        let operation = if by_write { Operation::ReceiveImmediate } else { operation };
        let bytes = if is_receive { outcome.bytes as usize } else { len };
        let queue_pair = wq.pair;
        self.ready.push_back(Completion {
            id,
            queue_pair,
            operation,
            status,
            native,
            bytes,
            immediate,
            buffers,
        });
    }

    pub fn take_ready(&mut self) -> Option<Completion> {
        self.reserved -= usize::from(self.has_ready());
        self.ready.pop_front()
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn reclaim(&mut self, wq: u32) -> Option<Buffers> {
        self.work_queue(wq).reclaimed.pop_front()
    }

    /// Whether a completion is still to come for this work queue.
    pub fn awaits(&mut self, wq: u32) -> bool {
        self.work_queue(wq).entries.iter().any(|entry| entry.signalled)
    }

    pub fn is_empty(&mut self, wq: u32) -> bool {
        self.work_queue(wq).entries.is_empty()
    }

    /// Completes what is left as flushed. Unless the device has `stopped`, the buffers are leaked.
    pub fn flush(&mut self, wq: u32, stopped: bool) {
        for Entry { mut request, .. } in std::mem::take(&mut self.work_queue(wq).entries) {
            if let (false, Some(request)) = (stopped, &mut request) {
                std::mem::forget(std::mem::take(&mut request.buffers));
            }
            self.finish(wq, request, WorkCompletion::bare(0, Status::Flushed, 0));
        }
    }

    /// Forgets a work queue that has been flushed, or never posted to.
    pub fn remove_work_queue(&mut self, wq: u32) {
        self.flush(wq, false);
        self.work_queues.remove(&wq);
    }
}
