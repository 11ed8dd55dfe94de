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
        let adapter = rdma.adapters.at(advertised.first().copied().unwrap_or(Ipv4Addr::LOCALHOST.into()));
        let adapter = adapter.map_err(|error| Error::new(ErrorKind::System, error.to_string()))?;
        Ok(Some(Self { adapter, options: QueuePairOptions::default().patient(), is_required }))
    }
}
