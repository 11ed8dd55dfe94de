//! Which adapter a rank's links use, if any.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use ignis_rdma::{Adapter, AdapterInfo, Provider};

use super::stream::Stream;
use crate::base::settings::Settings;
use crate::{Error, ErrorKind, Result, Transport, lock};

#[derive(Clone, Default)]
pub(crate) struct Options {
    pub transport: Transport,
    pub rdma_provider: Option<Provider>,
    pub rdma_address: Option<IpAddr>,
    pub nd_provider: Option<std::path::PathBuf>,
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
            transport: crate::transport::selected(settings),
            rdma_provider: settings.parse("IGNIS_RDMA_PROVIDER", provider)?,
            rdma_address: settings.parse("IGNIS_RDMA_ADDR", address)?,
            nd_provider: settings.chosen("IGNIS_ND_PROVIDER").map(Into::into),
        })
    }
}

/// A rank's way to do RDMA. Communicators that are derived from one another share it.
pub(crate) struct Fabric {
    /// Whether a link that cannot use it fails, or takes TCP.
    pub is_required: bool,
    /// With `None`, each link uses `soft` at the address that reached its peer.
    chosen: Option<Adapter>,
    soft: Mutex<Vec<Adapter>>,
}

/// The bytes in each of a link's two rings. A rank's links share a budget.
pub fn ring_bytes(ranks: usize) -> usize {
    const BUDGET: usize = 4 << 20;
    (BUDGET / ranks.next_power_of_two()).clamp(128 << 10, 1 << 20)
}

/// A card before software, and then one on a network that is known to reach the other ranks.
pub(super) fn choose(
    adapters: &[AdapterInfo],
    settings: &Options,
    advertised: &[IpAddr],
) -> Option<(Provider, IpAddr)> {
    let software_is_named = settings.transport == Transport::Rdma && settings.rdma_provider.is_some();
    let usable =
        adapters.iter().filter(|it| it.is_hardware || software_is_named && it.provider != Provider::Soft);
    let places = usable.flat_map(|adapter| adapter.addresses.iter().map(move |&address| (adapter, address)));
    let places = places.filter(|&(_, address)| settings.rdma_address.is_none_or(|wanted| wanted == address));
    let rank = |address| advertised.iter().position(|&known| known == address).unwrap_or(usize::MAX);
    let best = places.min_by_key(|&(adapter, address)| (!adapter.is_hardware, rank(address)));
    best.map(|(adapter, address)| (adapter.provider, address))
}

impl Fabric {
    pub(super) fn new(chosen: Option<Adapter>, is_required: bool) -> Self {
        Self { is_required, chosen, soft: Mutex::default() }
    }

    /// What the settings call for, on a rank that others reach at `advertised`.
    pub fn open(settings: &Options, advertised: &[IpAddr], ranks: usize) -> Result<Option<Arc<Self>>> {
        let between_hosts = advertised.iter().any(|address| !address.is_loopback());
        match settings.transport {
            Transport::Rdma => Self::find(settings, advertised, ranks).map_err(|error| {
                Error::new(ErrorKind::InvalidSetting, format!("cannot use IGNIS_TRANSPORT=rdma: {error}"))
            }),
            Transport::Auto if between_hosts => Self::find(settings, advertised, ranks).or_else(|error| {
                tracing::warn!("using TCP between hosts, because RDMA failed: {error}");
                Ok(None)
            }),
            _ => Ok(None),
        }
    }

    fn find(
        settings: &Options,
        advertised: &[IpAddr],
        ranks: usize,
    ) -> ignis_rdma::Result<Option<Arc<Self>>> {
        let (is_required, named) = (settings.transport == Transport::Rdma, settings.rdma_provider);
        let providers =
            Provider::ALL.iter().filter(|&&it| it != Provider::Soft && named.is_none_or(|named| named == it));
        let builder = Adapter::builder().provider(named.unwrap_or(Provider::Soft));
        let builder = settings.nd_provider.iter().fold(builder, |builder, dll| builder.nd_provider(dll));
        let adapters: Vec<_> =
            providers.flat_map(|&provider| builder.adapters(provider).unwrap_or_default()).collect();
        let chosen = match (choose(&adapters, settings, advertised), settings.rdma_address) {
            (Some((provider, address)), _) => Some(builder.provider(provider).address(address).open()?),
            (None, _) if !is_required => return Ok(None),
            (None, Some(address)) => Some(builder.address(address).open()?),
            (None, None) if named.is_none_or(|named| named == Provider::Soft) => None,
            // This gives the provider's own account of why it has no adapter.
            (None, None) => Some(builder.open()?),
        };
        if let Some(adapter) = &chosen {
            // A limit that allows not even one link is better found now than in the first call.
            Stream::new(adapter, ring_bytes(ranks))?;
            tracing::debug!("RDMA goes through {adapter}");
        }
        Ok(Some(Arc::new(Self::new(chosen, is_required))))
    }

    /// The adapter for a link whose TCP connection has the address `local`.
    pub(super) fn adapter(&self, local: IpAddr) -> ignis_rdma::Result<Adapter> {
        let mut soft = lock(&self.soft);
        if let Some(adapter) = self.chosen.as_ref().or(soft.iter().find(|it| it.address() == local)) {
            return Ok(adapter.clone());
        }
        Adapter::builder().provider(Provider::Soft).address(local).open().inspect(|it| soft.push(it.clone()))
    }
}
