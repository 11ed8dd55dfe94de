//! The record of posted requests. It owns their buffers for as long as a device may use them.
//!
//! Each completion queue has one ledger. Each send or receive queue that completes there is a *lane*.
//! A request's *tag*, which the provider hands back, is its lane and its number in the lane.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::provider::Outcome;
use crate::waiters::Waiters;
use crate::{Buffers, Completion, Error, ErrorKind, Operation, Result, Status};

/// Leaves the top bit of a tag clear, for a provider's own use.
const LANES: u32 = 1 << 31;
/// The longest run of requests that a provider is told not to signal.
const MAX_SILENT_RUN: usize = 16;

/// Whether a queue pair's connection has ended.
#[derive(Default)]
pub(crate) struct Liveness {
    ended: AtomicBool,
    /// The end has a cause that the user knows: their own call, or a failed request.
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

    /// Returns whether the end had been explained before.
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

struct Entry {
    number: u32,
    signalled: bool,
    /// `None` for a marker, which only shows that all before it has finished.
    request: Option<Posted>,
}

struct Lane {
    entries: VecDeque<Entry>,
    depth: usize,
    next_number: u32,
    /// Buffers of unsignalled requests that have succeeded.
    reclaimed: VecDeque<Buffers>,
    liveness: Arc<Liveness>,
}

pub(crate) struct Ledger {
    lanes: BTreeMap<u32, Lane>,
    next_lane: u32,
    ready: VecDeque<Completion>,
    depth: usize,
    /// One place for each request that is outstanding or in `ready`.
    reserved: usize,
}

impl Ledger {
    pub fn new(depth: usize) -> Self {
        Self {
            lanes: BTreeMap::new(),
            next_lane: 0,
            ready: VecDeque::with_capacity(depth),
            depth,
            reserved: 0,
        }
    }

    pub fn open_lane(&mut self, depth: usize, liveness: Arc<Liveness>) -> u32 {
        while self.lanes.contains_key(&self.next_lane) {
            self.next_lane = (self.next_lane + 1) % LANES;
        }
        let (entries, reclaimed) = (VecDeque::with_capacity(depth), VecDeque::new());
        let id = self.next_lane;
        self.lanes.insert(id, Lane { entries, depth, next_number: 0, reclaimed, liveness });
        self.next_lane = (id + 1) % LANES;
        id
    }

    fn lane(&mut self, id: u32) -> &mut Lane {
        self.lanes.get_mut(&id).expect("a lane lasts as long as its queue pair")
    }

    pub fn check_room(&mut self, lane: u32) -> Result<()> {
        let Lane { entries, depth, .. } = self.lane(lane);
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
    /// A silent request's place is freed only by a later completion. So silence is granted only
    /// while the lane and the queue are under half full, and neither can fill up with it.
    pub fn record(&mut self, lane: u32, request: Posted) -> (u64, bool) {
        self.reserved += 1;
        let crowded = 2 * self.reserved > self.depth;
        let Lane { entries, depth, .. } = self.lane(lane);
        let signalled = request.wants_completion || crowded || 2 * (entries.len() + 1) > *depth || {
            entries.iter().rev().take_while(|entry| !entry.signalled).count() >= MAX_SILENT_RUN
        };
        (self.push(lane, signalled, Some(request)), signalled)
    }

    /// Records a marker if the lane ends in a request that may never be heard of, and returns its tag.
    pub fn record_marker(&mut self, lane: u32) -> Option<u64> {
        let needed = self.lane(lane).entries.back().is_some_and(|entry| !entry.signalled);
        needed.then(|| self.push(lane, true, None))
    }

    fn push(&mut self, id: u32, signalled: bool, request: Option<Posted>) -> u64 {
        let lane = self.lane(id);
        let number = lane.next_number;
        lane.next_number = number.wrapping_add(1);
        lane.entries.push_back(Entry { number, signalled, request });
        u64::from(id) << 32 | u64::from(number)
    }

    /// Takes back the latest record, which the provider has refused.
    pub fn retract(&mut self, lane: u32) -> Buffers {
        let request = self.lane(lane).entries.pop_back().and_then(|entry| entry.request);
        self.reserved -= usize::from(request.is_some());
        request.map(|request| request.buffers).unwrap_or_default()
    }

    /// Books a completion from the provider. Returns its lane if it reports a failure.
    pub fn settle(&mut self, outcome: Outcome) -> Option<u32> {
        let id = (outcome.tag >> 32) as u32;
        let lane = self.lanes.get_mut(&id)?;
        let mut at = lane.entries.iter().position(|entry| entry.number == outcome.tag as u32)?;
        let entry = lane.entries.remove(at)?;
        // A failure is always reported, so the silent requests before this one have succeeded.
        let first_silent = lane.entries.range(..at).rposition(|entry| entry.signalled).map_or(0, |at| at + 1);
        while at > first_silent {
            at -= 1;
            let request = self.lane(id).entries.remove(first_silent)?.request;
            self.finish(id, request, Outcome { status: Status::Success, ..outcome });
        }
        self.finish(id, entry.request, outcome);
        (outcome.status != Status::Success).then_some(id)
    }

    fn finish(&mut self, lane: u32, request: Option<Posted>, outcome: Outcome) {
        let Some(Posted { id, operation, len, buffers, wants_completion }) = request else { return };
        let lane = self.lane(lane);
        let is_receive = operation == Operation::Receive;
        let status = match outcome.status {
            Status::Success if !wants_completion => {
                if buffers.has_buffer() {
                    lane.reclaimed.push_back(buffers);
                }
                return self.reserved -= 1;
            }
            Status::Success => Status::Success,
            Status::Flushed if is_receive || lane.liveness.explain() => Status::Flushed,
            // Nothing here ended the connection, so the peer or the network did.
            Status::Flushed => Status::TransportError,
            failure => {
                lane.liveness.explain();
                // InfiniBand has one code for a short receive and other invalid requests.
                let is_message = is_receive || operation == Operation::Send;
                if failure == Status::ReceiveTooSmall && !is_message { Status::RemoteError } else { failure }
            }
        };
        let Outcome { native, immediate, by_write, .. } = outcome;
        let operation = if by_write { Operation::ReceiveImmediate } else { operation };
        let bytes = if is_receive { outcome.bytes as usize } else { len };
        self.ready.push_back(Completion { id, operation, status, native, bytes, immediate, buffers });
    }

    pub fn take_ready(&mut self) -> Option<Completion> {
        self.ready.pop_front().inspect(|_| self.reserved -= 1)
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn reclaim(&mut self, lane: u32) -> Option<Buffers> {
        self.lane(lane).reclaimed.pop_front()
    }

    /// Whether a completion is still to come for this lane.
    pub fn awaits(&mut self, lane: u32) -> bool {
        self.lane(lane).entries.iter().any(|entry| entry.signalled)
    }

    pub fn is_empty(&mut self, lane: u32) -> bool {
        self.lane(lane).entries.is_empty()
    }

    /// Completes what is left as flushed. Unless the device has `stopped`, the buffers are leaked.
    pub fn write_off(&mut self, lane: u32, stopped: bool) {
        for Entry { mut request, .. } in std::mem::take(&mut self.lane(lane).entries) {
            if let (false, Some(request)) = (stopped, &mut request) {
                std::mem::forget(std::mem::take(&mut request.buffers));
            }
            self.finish(lane, request, Outcome::bare(0, Status::Flushed, 0));
        }
    }

    /// Forgets a lane that has been written off, or never posted to.
    pub fn close_lane(&mut self, lane: u32) {
        self.write_off(lane, false);
        self.lanes.remove(&lane);
    }
}
