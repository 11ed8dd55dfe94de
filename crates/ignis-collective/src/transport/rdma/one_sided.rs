//! The adapter on which an agent's one-sided transfers run.

#![forbid(unsafe_code)]

use std::net::{IpAddr, Ipv4Addr};

use ignis_rdma::{Adapter, QueuePairOptions};

use super::{Factory, Rdma};
use crate::base::settings::Settings;
use crate::transport::{OpenOptions, TransportFactory, required};
use crate::{Error, ErrorKind, Result};

pub(crate) struct OneSided {
    pub adapter: Adapter,
    /// What the settings ask of every queue pair.
    pub options: QueuePairOptions,
    /// Whether a pair that cannot use RDMA fails, rather than take TCP.
    pub is_required: bool,
}

impl OneSided {
    /// The adapter that collectives would use with these settings, for a process that peers reach at `advertised`.
    pub fn open(settings: &Settings, advertised: &[IpAddr]) -> Result<Option<Self>> {
        let is_required = match required(settings)? {
            Some(other) if other.name() != Factory.name() => return Ok(None),
            named => named.is_some(),
        };
        let options = OpenOptions { settings, is_required, advertised, ranks: usize::MAX >> 1 };
        let Some(rdma) = Rdma::open(&options)? else { return Ok(None) };
        // An agent has no spare cards, so it prefers the one that is known to reach its peers.
        let own = rdma.adapters.listed.iter().filter(|card| card.is_own).min_by_key(|card| !card.is_proven);
        let address = own.and_then(|card| card.address).or(advertised.first().copied());
        let card = rdma.adapters.at(address.unwrap_or(Ipv4Addr::LOCALHOST.into()));
        let card = card.map_err(|error| Error::new(ErrorKind::System, error.to_string()))?;
        Ok(Some(Self { adapter: card.adapter.clone(), options: card.options, is_required }))
    }
}
