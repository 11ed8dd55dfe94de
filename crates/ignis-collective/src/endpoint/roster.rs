//! What a rank knows of its communicator's members.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::interface::InterfaceAddress;
use crate::base::naming::Naming;
use crate::base::settings::Settings;
use crate::base::{hex, lock};
use crate::model::topology::Topology;
use crate::net::{self, Key, SilenceLimits};
use crate::transport::{self, Capabilities, TRANSPORTS};

pub(crate) struct Roster {
    pub rank: usize,
    /// The same on all ranks, and different for each communicator.
    pub identity: Key,
    pub settings: Arc<Settings>,
    pub topology: Arc<Topology>,
    /// Each rank's interface, and the number of its port there.
    pub members: Vec<(Arc<InterfaceAddress>, u32)>,
    /// The time between heartbeats, which suits the rank with the shortest peer timeout.
    pub heartbeat: Duration,
    /// These follow the communicator's timeout, which can change.
    pub limits: Mutex<SilenceLimits>,
    /// A framework may have its own name and numbers for the communicator.
    pub naming: Mutex<Naming>,
}

impl Roster {
    /// A short name for the communicator, which says nothing of its key.
    pub fn id(&self) -> String {
        hex(&self.identity.sign(&"id")[..6])
    }

    /// The roster of a communicator of `members`, each a rank of this one with its new port. This rank is among them.
    /// With no `name`, it keeps this one's.
    pub fn derive(&self, members: &[(usize, u32)], name: Option<&str>) -> Self {
        let places = members.iter().map(|member| self.topology.places[member.0]).collect();
        Self {
            rank: members.iter().position(|member| member.0 == self.rank).expect("the rank is a member"),
            identity: self.identity.derive(&members),
            settings: Arc::clone(&self.settings),
            topology: Arc::new(Topology::new(places, self.settings.reproducible)),
            members: members.iter().map(|&(rank, port)| (Arc::clone(&self.members[rank].0), port)).collect(),
            heartbeat: self.heartbeat,
            limits: Mutex::new(*lock(&self.limits)),
            naming: Mutex::new(lock(&self.naming).of_part(name, members.iter().map(|member| member.0))),
        }
    }

    /// The index in [`TRANSPORTS`] of the transport between two ranks. Both get the same answer.
    pub(super) fn transport(&self, ranks: [usize; 2]) -> Option<usize> {
        let has = |rank: usize, index: usize| {
            self.members[rank].0.transports.get(index).is_some_and(Option::is_some)
        };
        (0..TRANSPORTS.len()).find(|&index| {
            TRANSPORTS[index].needs_shared_memory() == self.topology.share_memory(ranks[0], ranks[1])
                && ranks.iter().all(|&rank| has(rank, index))
        })
    }

    /// What the links within a domain are like, and then those between domains.
    pub fn capabilities(&self) -> [Capabilities; 2] {
        transport::capabilities(&self.topology, self.members.iter().map(|member| &member.0.transports[..]))
    }

    pub fn transport_between(&self, ranks: [usize; 2]) -> &'static str {
        self.transport(ranks).map_or("none", |index| TRANSPORTS[index].name())
    }

    pub fn transport_name(&self, peer: usize) -> &'static str {
        self.transport_between([self.rank, peer])
    }

    /// An address that both hosts have, such as a container bridge's, leads back here.
    fn is_also_ours(&self, peer: usize, address: &SocketAddr) -> bool {
        self.topology.places[self.rank].host != self.topology.places[peer].host
            && self.members[self.rank].0.tcp.iter().any(|own| own.ip() == address.ip())
    }

    /// The addresses of a rank that bulk is spread over. Within a host, more connections would gain nothing.
    pub(super) fn networks(&self, peer: usize) -> Vec<SocketAddr> {
        let is_ours =
            |address: &SocketAddr| self.members[self.rank].0.tcp.iter().any(|own| own.ip() == address.ip());
        self.members[peer].0.tcp.iter().copied().filter(|it| !it.ip().is_loopback() && !is_ours(it)).collect()
    }

    /// The addresses of a rank on another host, for an error.
    pub fn remote_addresses(&self, peer: usize) -> Option<String> {
        let is_remote = self.topology.places[self.rank].host != self.topology.places[peer].host;
        is_remote.then(|| Vec::from_iter(self.members[peer].0.tcp.iter().map(ToString::to_string)).join(", "))
    }

    /// Where to dial a rank, best first.
    pub(super) fn addresses(&self, peer: usize) -> Vec<net::Address> {
        let theirs = &self.members[peer].0;
        if self.topology.share_memory(self.rank, peer) {
            return vec![net::Address::Local(theirs.local_name())];
        }
        let mut addresses = theirs.tcp.clone();
        addresses.sort_by_key(|address| self.is_also_ours(peer, address));
        addresses.into_iter().map(net::Address::Tcp).collect()
    }
}
