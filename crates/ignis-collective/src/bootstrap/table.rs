//! Gets the *table* of every rank's place and address to all ranks.
//!
//! If the rendezvous sent it to each, that one process would send O(N²) bytes. So it sends it to the first [`ROOTS`]
//! ranks, and the others ask their parents in a binomial tree. A parent is a power of two away, so the two need their
//! connection anyway, for heartbeats. A rank whose parent does not deliver asks the rendezvous.

#![forbid(unsafe_code)]

use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;
use std::time::Duration;

use ignis_os::doorbell::Doorbell;
use serde::{Deserialize, Serialize};

use crate::base::lock;
use crate::base::settings::Settings;
use crate::endpoint::{Action, Event, InterfaceAddress, PeerEvent, Port, Roster, Service};
use crate::model::topology::{Place, Topology};
use crate::net::{Key, SilenceLimits};

/// How many ranks get the table from the rendezvous. A job of no more needs no tree.
pub(super) const ROOTS: usize = 16;

/// A row of the table.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Member {
    pub place: Place,
    pub address: InterfaceAddress,
    pub port: u32,
}

/// The ranks of a [`family`], each with the port that passes the table on.
pub(super) type Relatives = Vec<(usize, Member)>;

fn parent(rank: usize) -> Option<usize> {
    (rank >= ROOTS).then(|| rank - (1 << rank.ilog2()))
}

/// A rank, its parent and its children.
pub(super) fn family(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    let steps = std::iter::successors(Some(ROOTS.max((rank + 1).next_power_of_two())), |step| Some(step * 2));
    let children = steps.map(move |step| rank + step).take_while(move |&child| child < size);
    [rank].into_iter().chain(parent(rank)).chain(children)
}

/// What a roster takes from the rank that holds it.
#[derive(Clone)]
pub(super) struct Own {
    pub rank: usize,
    pub key: Key,
    pub settings: Arc<Settings>,
    pub heartbeat: Duration,
}

impl Own {
    pub fn roster(self, rows: impl Iterator<Item = (Place, (Arc<InterfaceAddress>, u32))>) -> Roster {
        let (Self { rank, key, settings, heartbeat }, (places, members)) = (self, rows.unzip());
        let topology = Arc::new(Topology::new(places, settings.reproducible));
        let (limits, naming) = (Mutex::new(SilenceLimits::of(&settings)), Mutex::default());
        Roster { rank, identity: key, settings, topology, members, heartbeat, limits, naming }
    }
}

/// A rank's part in the tree. It must last until the join has ended, since a child may ask late.
pub(super) struct Forwarder {
    shared: Arc<Shared>,
    port: Port,
}

struct Shared {
    table: OnceLock<Vec<u8>>,
    is_parent_lost: Mutex<bool>,
    /// Rung when either has changed.
    doorbell: Arc<Doorbell>,
}

impl Forwarder {
    pub fn open(port: Port, own: Own, size: usize, relatives: Relatives, doorbell: Arc<Doorbell>) -> Self {
        // The port talks only to relatives, so the other rows can be blank.
        let mut rows = vec![(Place::default(), (Arc::default(), 0)); size];
        for (rank, Member { place, address, port }) in relatives.into_iter().filter(|it| it.0 < size) {
            rows[rank] = (place, (Arc::new(address), port));
        }
        let shared = Arc::new(Shared { table: OnceLock::new(), is_parent_lost: Mutex::new(false), doorbell });
        let service = Forwarding {
            shared: Arc::clone(&shared),
            parent: parent(own.rank),
            has_asked: false,
            waiting: Vec::new(),
        };
        port.open(Arc::new(own.roster(rows.into_iter())), Box::new(service), Waker::noop().clone());
        Self { shared, port }
    }

    /// The table, if the parent has sent it.
    pub fn table(&self) -> Option<Vec<u8>> {
        self.shared.table.get().cloned()
    }

    pub fn is_parent_lost(&self) -> bool {
        *lock(&self.shared.is_parent_lost)
    }

    /// Passes on a table that the rendezvous has sent.
    pub fn forward(&self, table: &[u8]) {
        self.shared.table.get_or_init(|| table.to_vec());
        self.port.waker().wake();
    }
}

/// A child's message is empty, and its parent answers with the table.
struct Forwarding {
    shared: Arc<Shared>,
    parent: Option<usize>,
    has_asked: bool,
    /// The children that have asked.
    waiting: Vec<usize>,
}

impl Service for Forwarding {
    fn advance(&mut self, _: Duration, events: Vec<Event>, actions: &mut Vec<(usize, Action)>) -> Duration {
        if !std::mem::replace(&mut self.has_asked, true) {
            actions.extend(self.parent.map(|parent| (parent, Action::Send(Vec::new()))));
        }
        for event in events {
            match event {
                Event::Peer(rank, PeerEvent::Message(_)) if Some(rank) != self.parent => {
                    self.waiting.push(rank)
                }
                Event::Peer(_, PeerEvent::Message(table)) => {
                    self.shared.table.get_or_init(|| table);
                    self.shared.doorbell.ring();
                }
                Event::Peer(rank, PeerEvent::Closed | PeerEvent::Unreachable(..))
                    if Some(rank) != self.parent => {}
                Event::Peer(_, PeerEvent::Closed | PeerEvent::Unreachable(..)) | Event::Exhausted(_) => {
                    *lock(&self.shared.is_parent_lost) = true;
                    self.shared.doorbell.ring();
                }
                _ => {}
            }
        }
        if let Some(table) = self.shared.table.get() {
            actions.extend(self.waiting.drain(..).map(|child| (child, Action::Send(table.clone()))));
        }
        Duration::MAX
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rank_but_the_roots_is_the_child_of_one_neighbour() {
        for size in [1, 16, 17, 33, 100, 1024] {
            let mut parents = vec![None; size];
            for rank in 0..size {
                for child in family(rank, size).filter(|&other| other > rank) {
                    assert!((child - rank).is_power_of_two() && parents[child].replace(rank).is_none());
                }
            }
            assert_eq!(parents, Vec::from_iter((0..size).map(parent)));
            assert_eq!(parents.iter().filter(|it| it.is_none()).count(), size.min(ROOTS));
        }
    }
}
