//! What a rank knows of its communicator once the ranks have met.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ignis_os::local;
use serde::{Deserialize, Serialize};

use crate::base::settings::Settings;
use crate::model::topology::Place;
use crate::net::Binding;
use crate::net::{Address, Key, Listeners, hex, random};
use crate::transport::rdma::Fabric;
use crate::{Error, Result};

/// Where a rank of one communicator listens.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Card {
    /// Random. It also names the local socket, if there is one.
    id: [u8; 12],
    tcp: Vec<SocketAddr>,
    /// Whether it has an RDMA adapter for its links.
    pub rdma: bool,
}

impl Card {
    pub fn local_name(&self) -> String {
        format!("ignis-rank-{}", hex(&self.id))
    }
}

/// A rank's listeners, and the card that describes them.
pub(crate) struct Doors {
    pub listeners: Listeners,
    pub card: Card,
}

pub(crate) struct Roster {
    pub rank: usize,
    pub settings: Settings,
    pub key: Key,
    pub places: Vec<Place>,
    pub cards: Vec<Card>,
    /// Between heartbeats: short enough for the least patient rank.
    pub heartbeat: Duration,
    /// Where to listen for TCP, if any pair needs it.
    pub(super) binding: Option<Binding>,
    pub fabric: Option<Arc<Fabric>>,
}

impl Roster {
    /// A short name for the communicator, which says nothing of its key.
    pub fn id(&self) -> String {
        hex(&self.key.sign(&"id")[..6])
    }

    /// Listens for the ranks of a new communicator among those of this one.
    pub fn open_doors(&self) -> Result<Doors> {
        let mut doors = Doors {
            listeners: Listeners::default(),
            card: Card { id: random(), tcp: Vec::new(), rdma: self.fabric.is_some() },
        };
        if self.places.iter().filter(|place| place.domain == self.places[self.rank].domain).count() > 1 {
            let listener = local::Listener::bind(&doors.card.local_name());
            doors.listeners.local =
                Some(listener.map_err(|error| Error::system("open a local socket", error))?);
        }
        if let Some(binding) = &self.binding {
            (doors.listeners.tcp, doors.card.tcp) = binding.listen(0)?;
        }
        Ok(doors)
    }

    /// The roster of a communicator of `members`, each a rank of this one with its new card. `rank` is among them.
    pub fn derive(&self, rank: usize, members: &[(usize, Card)]) -> Self {
        Self {
            rank: members
                .iter()
                .position(|member| member.0 == rank)
                .expect("a rank derives only sites that it is in"),
            settings: self.settings.clone(),
            key: self.key.derive(&members),
            places: members.iter().map(|member| self.places[member.0]).collect(),
            cards: members.iter().map(|member| member.1.clone()).collect(),
            heartbeat: self.heartbeat,
            binding: self.binding.clone(),
            fabric: self.fabric.clone(),
        }
    }

    /// Where to call a rank, best first.
    pub fn addresses(&self, peer: usize) -> Vec<Address> {
        let (own, theirs) = (self.places[self.rank], self.places[peer]);
        if own.domain == theirs.domain {
            return vec![Address::Local(self.cards[peer].local_name())];
        }
        // An address that both hosts have, such as a container bridge's, leads back here.
        let is_also_ours = |address: &SocketAddr| {
            own.host != theirs.host && self.cards[self.rank].tcp.iter().any(|own| own.ip() == address.ip())
        };
        let mut addresses = self.cards[peer].tcp.clone();
        addresses.sort_by_key(is_also_ours);
        addresses.into_iter().map(Address::Tcp).collect()
    }
}
