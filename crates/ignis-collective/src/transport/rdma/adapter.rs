//! Which adapter a rank's connections use, if any.

#![forbid(unsafe_code)]

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use ignis_rdma::{Adapter, AdapterInfo, Provider};

use super::stream::RdmaStream;
use crate::Result;
use crate::base::lock;
use crate::base::log::log;
use crate::base::settings::Settings;

#[derive(Default)]
pub struct Options {
    pub provider: Option<Provider>,
    pub address: Option<IpAddr>,
    pub nd_provider: Option<PathBuf>,
    pub peer_timeout: Duration,
}

/// Communicators share connections if this text is equal, which their timeouts do not prevent.
impl fmt::Debug for Options {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.provider, self.address, &self.nd_provider).fmt(formatter)
    }
}

impl Options {
    pub fn read(settings: &Settings) -> Result<Self> {
        let provider = |text: &str| text.parse().map_err(|_| "use auto, soft, verbs or networkdirect");
        let address = |text: &str| {
            text.trim_matches(['[', ']'])
                .parse()
                .map_err(|_| "give a local IP address; `ignis rdma` lists them")
        };
        Ok(Self {
            provider: settings.parse("IGNIS_RDMA_PROVIDER", provider)?,
            address: settings.parse("IGNIS_RDMA_ADDR", address)?,
            nd_provider: settings.chosen("IGNIS_ND_PROVIDER").map(Into::into),
            peer_timeout: settings.peer_timeout,
        })
    }

    /// Prefers a card to software, and then an adapter on a network that is known to reach the other ranks.
    pub fn choose(
        &self,
        adapters: &[AdapterInfo],
        is_required: bool,
        advertised: &[IpAddr],
    ) -> Option<(Provider, IpAddr)> {
        let software_is_named = is_required && self.provider.is_some();
        let usable =
            adapters.iter().filter(|it| it.is_hardware || software_is_named && it.provider != Provider::Soft);
        let places =
            usable.flat_map(|adapter| adapter.addresses.iter().map(move |&address| (adapter, address)));
        let places = places.filter(|&(_, address)| self.address.is_none_or(|wanted| wanted == address));
        let order = |address| advertised.iter().position(|&known| known == address).unwrap_or(usize::MAX);
        let best = places.min_by_key(|&(adapter, address)| (!adapter.is_hardware, order(address)));
        best.map(|(adapter, address)| (adapter.provider, address))
    }
}

pub struct Adapters {
    /// With `None`, each connection uses the `soft` provider at the address that reached its peer.
    chosen: Option<Adapter>,
    soft: Mutex<Vec<Adapter>>,
    /// How long connects that time out are repeated for.
    pub patience: Duration,
}

impl Adapters {
    pub fn new(chosen: Option<Adapter>) -> Self {
        Self { chosen, soft: Mutex::default(), patience: Duration::ZERO }
    }

    /// Opens what the options call for, on a rank that others reach at `advertised`.
    pub fn open(
        options: &Options,
        is_required: bool,
        advertised: &[IpAddr],
        ring_bytes: usize,
    ) -> ignis_rdma::Result<Option<Self>> {
        let named = options.provider;
        let providers =
            Provider::ALL.iter().filter(|&&it| it != Provider::Soft && named.is_none_or(|named| named == it));
        let mut builder = Adapter::builder().provider(named.unwrap_or(Provider::Soft));
        if let Some(dll) = &options.nd_provider {
            builder = builder.nd_provider(dll);
        }
        let mut adapters = Vec::new();
        for &provider in providers {
            match builder.adapters(provider) {
                Ok(found) => adapters.extend(found),
                // There may be a card, and the other ranks would then use theirs.
                Err(error) if error.exhaustion().is_some() => return Err(error),
                Err(_) => {}
            }
        }
        let chosen = match (options.choose(&adapters, is_required, advertised), options.address) {
            (Some((provider, address)), _) => Some(builder.provider(provider).address(address).open()?),
            // The test of the fallback to TCP has no card.
            (None, _) if !is_required && std::env::var_os("IGNIS_TEST_SOFT_UNDER_AUTO").is_none() => {
                return Ok(None);
            }
            (None, Some(address)) => Some(builder.address(address).open()?),
            (None, None) if named.is_none_or(|named| named == Provider::Soft) => None,
            // This gives the provider's own account of why it has no adapter.
            (None, None) => Some(builder.open()?),
        };
        if let Some(adapter) = &chosen {
            // A limit that allows not even one connection is better found now than in the first call.
            RdmaStream::new(adapter, ring_bytes)?;
            log!(DEBUG, "RDMA goes through {adapter}");
        }
        Ok(Some(Self { patience: options.peer_timeout, ..Self::new(chosen) }))
    }

    /// The adapter for a connection whose TCP socket has the address `local`.
    pub fn at(&self, local: IpAddr) -> ignis_rdma::Result<Adapter> {
        let find =
            |soft: &[Adapter]| self.chosen.as_ref().or(soft.iter().find(|it| it.address() == local)).cloned();
        if let Some(adapter) = find(&lock(&self.soft)) {
            return Ok(adapter);
        }
        // Opening may log, so it is done unlocked. If two threads race, the first to finish wins.
        let opened = Adapter::builder().provider(Provider::Soft).address(local).open()?;
        let mut soft = lock(&self.soft);
        Ok(find(&soft).unwrap_or_else(|| {
            soft.push(opened.clone());
            opened.clone()
        }))
    }
}
