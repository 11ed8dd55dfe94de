//! A rank's links, connected on first use, and which of them it is waiting for.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use super::yielding::YieldPolicy;
use crate::transport::{Carrier, Direction, Link, Shm};
use crate::{runtime::State, transport::Lane};

/// A link that had no room, or no data.
#[derive(Clone, Copy, PartialEq)]
pub struct Blocked {
    pub lane: Lane,
    pub peer: usize,
    pub direction: Direction,
}

pub struct Links {
    pub state: Arc<State>,
    /// By peer, then lane.
    table: Vec<[Link; 2]>,
    /// Filled only while `noting`, which keeps it off the fast path.
    pub blocked: Vec<Blocked>,
    pub noting: bool,
    /// Whether this host has more ranks than processors.
    pub is_oversubscribed: bool,
    pub turns: YieldPolicy,
}

impl Links {
    pub fn new(state: Arc<State>) -> Self {
        let table = (0..state.topology.size()).map(|_| [Link::Absent, Link::Absent]).collect();
        let is_oversubscribed = state.topology.places[state.rank].oversubscription > 1;
        let mut links = Self {
            state,
            table,
            is_oversubscribed,
            turns: YieldPolicy::default(),
            blocked: Vec::new(),
            noting: false,
        };
        links.install(Lane::Messages, links.state.rank, Link::own());
        links
    }

    #[inline]
    pub fn get(&mut self, lane: Lane, peer: usize) -> &mut Link {
        let link = &mut self.table[peer][lane as usize];
        if matches!(link, Link::Absent) {
            *link = Link::Requested;
            self.state.request_link(peer, lane);
        }
        link
    }

    /// The collectives' link to a peer, if it is open and uses shared memory.
    #[inline]
    pub fn shared(&mut self, peer: usize) -> Option<&mut Shm> {
        if let Link::Shm(link) = &mut self.table[peer][Lane::Collectives as usize] {
            Some(link)
        } else {
            None
        }
    }

    #[inline]
    pub fn wake_shared(&mut self, one: impl Iterator<Item = usize>, other: impl Iterator<Item = usize>) {
        fence(Ordering::SeqCst);
        for peer in one {
            self.shared(peer).into_iter().for_each(Carrier::wake_peer);
        }
        for peer in other {
            self.shared(peer).into_iter().for_each(Carrier::wake_peer);
        }
    }

    pub fn install(&mut self, lane: Lane, peer: usize, link: Link) {
        self.table[peer][lane as usize] = link;
    }

    /// Why a link is of no use, if it is not.
    pub fn failure(&self, lane: Lane, peer: usize) -> Option<crate::Error> {
        let Link::Broken(error) = &self.table[peer][lane as usize] else { return None };
        let message = format!("rank {} lost its link to rank {peer}: {error}", self.state.rank);
        Some(crate::Error::about(error.kind(), [peer], message))
    }

    #[inline]
    pub fn note_blocked(&mut self, lane: Lane, peer: usize, direction: Direction) {
        if self.noting {
            self.blocked.push(Blocked { lane, peer, direction });
        }
    }

    /// Wakes those of `peers` that sleep, after progress that they may be waiting for.
    #[inline]
    pub fn wake(&mut self, lane: Lane, peers: impl Iterator<Item = usize>) {
        fence(Ordering::SeqCst);
        peers.for_each(|peer| self.table[peer][lane as usize].wake_peer());
    }

    /// Tells the peers of the blocked links whether to ring this rank's doorbell.
    pub fn set_asleep(&mut self, asleep: bool) {
        for blocked in &self.blocked {
            if let Some(carrier) = self.table[blocked.peer][blocked.lane as usize].carrier() {
                carrier.set_asleep(asleep);
            }
        }
        fence(Ordering::SeqCst);
    }

    /// Ranks that wake each other gather on one processor, and the system is slow to spread threads that keep yielding.
    pub fn spread_out(&self) {
        if self.is_oversubscribed && !self.turns.are_shunned() {
            ignis_os::process::move_to_processor(self.state.topology.positions[self.state.rank].1);
        }
    }

    pub fn sleep(&self, limit: Duration) {
        let watch =
            |blocked: &Blocked| self.table[blocked.peer][blocked.lane as usize].watch(blocked.direction);
        self.state.doorbell.sleep(&mut self.blocked.iter().filter_map(watch).collect::<Vec<_>>(), limit);
        self.spread_out();
    }

    /// After this, no peer takes this rank's memory for good data.
    pub fn withdraw(&mut self) {
        self.table.iter_mut().flatten().filter_map(Link::carrier).for_each(|carrier| carrier.withdraw());
    }

    pub fn close(&mut self) {
        self.table.iter_mut().flatten().for_each(|link| *link = Link::Requested);
    }
}
