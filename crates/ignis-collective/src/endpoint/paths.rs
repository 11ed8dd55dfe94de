//! Dials the paths that a data connection lacks: one when it has none, and several on each network for bulk.
//!
//! The end that made the control connection dials them, since it is known to be able to. The other end joins in
//! only if a connection stays without any path.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::task::Poll;
use std::time::Duration;

use ignis_os::doorbell::Watch;

use super::dialing::PATH;
use super::event_loop::LoopState;
use super::peer::Peer;
use crate::base::log::log;
use crate::net::{Address, Channel, Dial};
use crate::transport::Demand;

pub const MOST_PATHS: usize = 32;
const JOIN_IN_AFTER: Duration = Duration::from_millis(300);
/// How long a dial for striping may take. An address that fails is left for a time that doubles up to a limit.
const DIAL_FOR: Duration = Duration::from_secs(3);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);

/// How many connections a pair has on each network, to get past a cap on each flow. In a large job a host has many
/// flows anyway, and descriptors run short.
fn flows(ranks: usize) -> usize {
    (256 / ranks).clamp(1, 4)
}

#[derive(Default)]
pub struct PathDials {
    /// Since when the connection has had no path, and the dial that is to end that.
    cut_off: Option<(Duration, Option<Box<Dial>>)>,
    stripes: Vec<(SocketAddr, Dial)>,
    /// For each address that has failed: until when it is left alone, and how long that is.
    paused: BTreeMap<SocketAddr, (Duration, Duration)>,
}

impl PathDials {
    fn all(&self) -> impl Iterator<Item = &Dial> {
        let first = self.cut_off.iter().filter_map(|(_, dial)| dial.as_deref());
        first.chain(self.stripes.iter().map(|(_, dial)| dial))
    }

    pub fn watches(&self) -> impl Iterator<Item = Watch<'_>> {
        self.all().flat_map(Dial::watches)
    }

    /// Begins the dials that the connection with this `id` needs, and advances them. Returns the new paths, and when
    /// to call it again.
    pub fn advance(
        &mut self,
        peer: &Peer,
        id: u64,
        demand: &Demand,
        context: &LoopState,
    ) -> (Vec<Channel>, Duration) {
        let (now, mut channels) = (context.now, Vec::new());
        let mut wake = self.restore(peer, id, demand, context, &mut channels);
        if demand.stripes && peer.dialer.has_dialled && !demand.paths.is_empty() {
            wake = wake.min(self.widen(peer, id, demand, context));
        }
        self.stripes.retain_mut(|(address, dial)| match dial.poll(now) {
            Poll::Pending => true,
            Poll::Ready(Ok((channel, _))) => {
                self.paused.remove(address);
                channels.push(channel);
                false
            }
            Poll::Ready(Err(error)) => {
                log!(DEBUG, "no more paths to process {} for now: tried {}", peer.process, error.tried);
                let (until, pause) = self.paused.entry(*address).or_insert((now, FIRST_PAUSE / 2));
                if *until <= now {
                    *pause = (2 * *pause).min(LONGEST_PAUSE);
                    *until = now + *pause;
                }
                wake = wake.min(*until);
                false
            }
        });
        (channels, self.all().map(Dial::next_wake).fold(wake, Duration::min))
    }

    /// Gets a connection that has no path one, on whichever network works.
    fn restore(
        &mut self,
        peer: &Peer,
        id: u64,
        demand: &Demand,
        context: &LoopState,
        channels: &mut Vec<Channel>,
    ) -> Duration {
        let now = context.now;
        if !demand.paths.is_empty() {
            self.cut_off = None;
            return Duration::MAX;
        }
        let (since, slot) = self.cut_off.get_or_insert((now, None));
        let start = *since + if peer.dialer.has_dialled { Duration::ZERO } else { JOIN_IN_AFTER };
        if now < start {
            return start;
        }
        let Some(port) = peer.most_patient_port(context) else { return Duration::MAX };
        // The control connection tells whether the peer is still there, so no failure of this dial is final.
        let new = || {
            let mut addresses = peer.addresses(port, context);
            addresses.sort_by_key(|address| {
                demand.stalled.iter().position(|&ip| matches!(address, Address::Tcp(it) if it.ip() == ip))
            });
            peer.dial(port, (PATH, id), addresses, context).until(now + DIAL_FOR)
        };
        let dial = slot.get_or_insert_with(|| Box::new(new().persisting(now, Duration::MAX)));
        match dial.poll(now) {
            Poll::Pending => return Duration::MAX,
            Poll::Ready(Ok((channel, _))) => channels.push(channel),
            Poll::Ready(Err(_)) => {}
        }
        let again = now + Duration::from_millis(20);
        self.cut_off = Some((again, None));
        again
    }

    fn widen(&mut self, peer: &Peer, id: u64, demand: &Demand, context: &LoopState) -> Duration {
        let (now, mut wake) = (context.now, Duration::MAX);
        let Some(port) = peer.most_patient_port(context) else { return wake };
        let (roster, rank) = (peer.roster(port, context), peer.contacts[&port].rank);
        let networks = roster.networks(rank);
        let flows = flows(roster.members.len()).min(MOST_PATHS / 2 / networks.len().max(1)).max(1);
        for address in networks {
            if let Some(&(until, _)) = self.paused.get(&address).filter(|(until, _)| *until > now) {
                wake = wake.min(until);
                continue;
            }
            let open = demand.paths.iter().filter(|far| **far == Some(address.ip())).count();
            let coming = self.stripes.iter().filter(|(dialled, _)| *dialled == address).count();
            // One path is enough to find out whether an address works.
            let is_in_doubt = open == 0 || demand.stalled.contains(&address.ip());
            for _ in open + coming..if is_in_doubt { 1 } else { flows } {
                let dial = peer.dial(port, (PATH, id), vec![Address::Tcp(address)], context);
                self.stripes.push((address, dial.until(now + DIAL_FOR)));
            }
        }
        wake
    }
}
