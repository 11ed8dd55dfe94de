//! A rank's links, connected on first use, and which of them it is waiting for.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use super::yielding::YieldPolicy;
use crate::runtime::State;
use crate::runtime::delivery::Receipts;
use crate::runtime::monitor::Command;
use crate::transport::{Direction, Lane, Link, LinkSlot, ShmLink, Sleeper, WaitSet};
use crate::{Error, ErrorKind};

/// A link that had no room, or no data.
#[derive(Clone, Copy, PartialEq)]
pub struct Blocked {
    pub lane: Lane,
    pub peer: usize,
    pub direction: Direction,
}

/// How long the fast path waits for a peer.
#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    /// The caller has nothing else to do.
    Blocking,
    /// The caller is only starting the call, so this is less than it takes to hand one to the progress thread.
    Starting,
}

pub struct Links {
    pub state: Arc<State>,
    receipts: Arc<Receipts>,
    /// By peer, then lane.
    table: Vec<[LinkSlot; 2]>,
    /// Filled only while `notes_blocked`, which keeps it off the fast path.
    pub blocked: Vec<Blocked>,
    /// The links that have been told that a thread sleeps on them.
    armed: Vec<Blocked>,
    pub notes_blocked: bool,
    /// Whether this host has more ranks than processors.
    pub is_oversubscribed: bool,
    pub yield_policy: YieldPolicy,
}

impl Links {
    pub(in crate::runtime) fn new(state: Arc<State>, receipts: Arc<Receipts>) -> Self {
        let table = (0..state.topology.size()).map(|_| [LinkSlot::Absent, LinkSlot::Absent]).collect();
        let place = state.topology.places[state.rank];
        let is_oversubscribed = place.oversubscription > 1;
        let mut links = Self {
            state,
            receipts,
            table,
            is_oversubscribed,
            yield_policy: YieldPolicy::new(place.is_throttled),
            blocked: Vec::new(),
            armed: Vec::new(),
            notes_blocked: false,
        };
        links.install(Lane::Messages, links.state.rank, LinkSlot::loopback());
        links
    }

    #[inline]
    pub fn get(&mut self, lane: Lane, peer: usize) -> &mut LinkSlot {
        let link = &mut self.table[peer][lane as usize];
        if matches!(link, LinkSlot::Absent) {
            *link = LinkSlot::Requested;
            self.state.command(Command::OpenLink(peer, lane));
        }
        link
    }

    /// The link to a peer, if it is open and uses shared memory.
    #[inline]
    pub fn shared(&mut self, lane: Lane, peer: usize) -> Option<&mut ShmLink> {
        if let LinkSlot::Shm(link) = &mut self.table[peer][lane as usize] { Some(link) } else { None }
    }

    /// As `shared`, once a frame has come. It gives up after some microseconds, and leaves the wait to the passes.
    #[inline(always)]
    pub fn await_frame(&mut self, lane: Lane, peer: usize, patience: Patience) -> Option<&mut ShmLink> {
        let LinkSlot::Shm(link) = &mut self.table[peer][lane as usize] else { return None };
        let (polls, mut yields) = match (patience, self.is_oversubscribed) {
            (Patience::Blocking, false) => (16384, 0),
            (Patience::Blocking, true) => (1, 16),
            (Patience::Starting, false) => (4096, 0),
            (Patience::Starting, true) => (1, 0),
        };
        while yields > 0 && !link.has_frame() {
            yields = if self.yield_policy.give_way() { yields - 1 } else { 0 };
        }
        (0..polls).any(|_| link.has_frame()).then_some(link)
    }

    #[inline]
    pub fn wake_shared(
        &mut self,
        lane: Lane,
        one: impl Iterator<Item = usize>,
        other: impl Iterator<Item = usize>,
    ) {
        fence(Ordering::SeqCst);
        for peer in one {
            if let Some(link) = self.shared(lane, peer) {
                link.wake_peer();
            }
        }
        for peer in other {
            if let Some(link) = self.shared(lane, peer) {
                link.wake_peer();
            }
        }
    }

    pub fn install(&mut self, lane: Lane, peer: usize, mut link: LinkSlot) {
        if let Some(receipt) = link.link().and_then(|link| link.receipt()) {
            self.receipts.add(peer, receipt);
        }
        self.table[peer][lane as usize] = link;
    }

    /// Why a link is of no use, if it is not.
    pub fn failure(&self, lane: Lane, peer: usize) -> Option<Error> {
        let LinkSlot::Broken(error) = &self.table[peer][lane as usize] else { return None };
        let rank = self.state.rank;
        let (cause, message) = match error.kind() {
            ErrorKind::System => (rank, format!("rank {rank} cannot use its link to rank {peer}: {error}")),
            _ => (peer, format!("rank {rank} lost its link to rank {peer}: {error}")),
        };
        Some(Error::about(error.kind(), [cause], message))
    }

    /// The error of a blocked link that has broken because this process has run out of something.
    pub fn shortage(&self) -> Option<Error> {
        let mut failures = self.blocked.iter().filter_map(|blocked| self.failure(blocked.lane, blocked.peer));
        failures.find(|error| error.kind() == ErrorKind::System)
    }

    #[inline]
    pub fn note_blocked(&mut self, lane: Lane, peer: usize, direction: Direction) {
        if self.notes_blocked {
            self.blocked.push(Blocked { lane, peer, direction });
        }
    }

    /// Wakes those of `peers` that sleep, after progress that they may be waiting for.
    #[inline]
    pub fn wake(&mut self, lane: Lane, peers: impl Iterator<Item = usize>) {
        fence(Ordering::SeqCst);
        peers.for_each(|peer| self.table[peer][lane as usize].wake_peer());
    }

    /// Has the blocked links wake `sleeper` when they can move. The caller tries them once more before it sleeps.
    pub fn arm(&mut self, sleeper: &Sleeper, limit: Duration) -> WaitSet {
        let mut wait = WaitSet::new(limit);
        for blocked in &self.blocked {
            if let Some(link) = self.table[blocked.peer][blocked.lane as usize].link() {
                link.arm(blocked.direction, sleeper, &mut wait);
                self.armed.push(*blocked);
            }
        }
        fence(Ordering::SeqCst);
        wait
    }

    pub fn disarm(&mut self) {
        for armed in self.armed.drain(..) {
            if let Some(link) = self.table[armed.peer][armed.lane as usize].link() {
                link.disarm();
            }
        }
    }

    /// Spreads the ranks of a crowded host evenly over its processors. The system puts ranks that wake each other on
    /// the same one, and is slow to spread threads that keep yielding. Ranks that share no memory gain nothing by it.
    pub fn spread_out(&self) {
        let topology = &self.state.topology;
        if self.is_oversubscribed && topology.largest_domain > 1 && !self.yield_policy.is_backed_off() {
            ignis_os::process::move_to_processor(topology.places[self.state.rank].index_on_host);
        }
    }

    /// After this, a peer that reads this rank's memory in place finds that it cannot trust it.
    pub fn revoke(&mut self) {
        self.table.iter_mut().flatten().filter_map(LinkSlot::link).for_each(|link| link.revoke());
    }

    pub fn close(&mut self) {
        self.table.iter_mut().flatten().for_each(|link| *link = LinkSlot::Requested);
    }
}
