//! Finds the movement that a waiting call cannot see for itself: that of the data which it is queued behind.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use super::Engine;
use crate::transport::{Lane, Transit};

/// What has moved since the engine last reviewed its calls.
#[derive(Default)]
pub struct Movement {
    /// The last collective that did.
    pub collective: Option<u64>,
    /// For each peer whose messages did, the oldest send or receive among them. With none, it is the largest number.
    pub messages: BTreeMap<usize, u64>,
    /// The links whose queues did.
    queues: Vec<(Lane, usize, Transit)>,
}

/// The traffic that a send or a receive waits for. It is all that began before the call's own time was up, so a
/// receive that nothing matches times out although newer traffic goes on.
#[derive(Default)]
pub struct Horizon {
    began: Option<Duration>,
    /// The last collective, and the last send or receive.
    collective: u64,
    message: u64,
    /// For each peer, where its queued messages end.
    arrivals: BTreeMap<usize, u64>,
}

impl Movement {
    pub fn is_empty(&self) -> bool {
        self.collective.is_none() && self.messages.is_empty() && self.queues.is_empty()
    }

    /// Adds what has moved later.
    pub fn extend(&mut self, later: Self) {
        self.collective = self.collective.or(later.collective);
        for (peer, oldest) in later.messages {
            self.messages.entry(peer).and_modify(|known| *known = oldest.min(*known)).or_insert(oldest);
        }
        self.queues.extend(later.queues);
    }

    pub fn helps_collective(&self) -> bool {
        self.queues.iter().any(|(lane, ..)| *lane == Lane::Collectives)
    }

    fn message_queues(&self, peer: Option<usize>) -> impl Iterator<Item = (usize, &Transit)> {
        let concerns = move |lane, other| lane == Lane::Messages && peer.is_none_or(|peer| peer == other);
        self.queues.iter().filter(move |it| concerns(it.0, it.1)).map(|(_, peer, transit)| (*peer, transit))
    }
}

impl Engine {
    /// Takes what has moved. The links that are blocked are asked about their queues every `step`.
    pub(super) fn take_movement(&mut self, step: Duration) -> Movement {
        let (collective, messages) = (self.moved_collective.take(), self.matcher.take_movement());
        let mut queues = Vec::new();
        if self.clock.now() - self.queues_checked >= step {
            self.queues_checked = self.clock.now();
            let blocked: BTreeSet<_> = self.links.blocked.iter().map(|it| (it.lane, it.peer)).collect();
            for (lane, peer) in blocked {
                let transit = self.links.get(lane, peer).link().map(|link| link.transit());
                let moved = transit.filter(|transit| transit.is_leaving || transit.arriving.is_some());
                queues.extend(moved.map(|transit| (lane, peer, transit)));
            }
        }
        Movement { collective, messages, queues }
    }

    /// Restarts the timers of the sends and receives that wait behind something that has moved.
    pub(super) fn credit_messages(&mut self, movement: &Movement) {
        let (now, recorder) = (self.clock.now(), &self.links.state.recorder);
        for posted in self.matcher.posted.values_mut() {
            let (horizon, peer) = (&mut posted.horizon, posted.peer);
            let is_early = now - *horizon.began.get_or_insert(now) < posted.timer.limit();
            if is_early {
                (horizon.collective, horizon.message) =
                    (recorder.collectives.entered(), recorder.messages.entered());
            }
            // Its timeout would fail the communicator, so a call that the peer knows of waits for any of its traffic.
            let takes_all = is_early || posted.committed;
            let mut helps = movement.collective.is_some_and(|sequence| sequence <= horizon.collective);
            let mut messages = movement.messages.range(peer.map_or(0..usize::MAX, |peer| peer..peer + 1));
            helps |= messages.any(|(_, &oldest)| takes_all || oldest <= horizon.message);
            for (peer, transit) in movement.message_queues(peer) {
                helps |= takes_all && transit.is_leaving;
                if let Some(Range { start, end }) = transit.arriving {
                    if takes_all {
                        horizon.arrivals.insert(peer, end);
                    }
                    helps |= horizon.arrivals.get(&peer).is_some_and(|&end| start < end);
                }
            }
            if helps {
                posted.timer.restart();
            }
        }
    }
}
