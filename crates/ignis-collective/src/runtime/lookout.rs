//! Notices the death of peers on this host whose connections outlive them.

use std::collections::BTreeSet;
use std::time::Duration;

use ignis_os::beacon::Beacon;

use crate::bootstrap::Roster;

const LOOK_EVERY: Duration = Duration::from_millis(250);

pub struct Lookout {
    _own: Option<Beacon>,
    /// Peers whose beacons have been seen. Names are random, so that also proves them to be on this host.
    seen: BTreeSet<usize>,
    next_look: Duration,
}

impl Lookout {
    pub fn new(roster: &Roster) -> Self {
        let own = Beacon::light(&roster.cards[roster.rank].local_name());
        Self { _own: own, seen: BTreeSet::new(), next_look: Duration::ZERO }
    }

    /// Call it once a connection to `peer` is open.
    pub fn follow(&mut self, roster: &Roster, peer: usize) {
        if Beacon::is_lit(&roster.cards[peer].local_name()) == Some(true) {
            self.seen.insert(peer);
        }
    }

    /// The peers that have gone since the last look, if another is due.
    pub fn gone(&mut self, roster: &Roster, now: Duration) -> Vec<usize> {
        let mut gone = Vec::new();
        if now >= self.next_look {
            self.next_look = now + LOOK_EVERY;
            gone.extend(
                self.seen
                    .iter()
                    .filter(|&&peer| Beacon::is_lit(&roster.cards[peer].local_name()) == Some(false)),
            );
            self.seen.retain(|peer| !gone.contains(peer));
        }
        gone
    }

    pub fn next_wake(&self) -> Duration {
        if self.seen.is_empty() { Duration::MAX } else { self.next_look }
    }
}
