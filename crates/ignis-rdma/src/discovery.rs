//! Providers, their adapters, and choosing one.
#![forbid(unsafe_code)]

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use crate::provider::networkdirect::NetworkDirect;
use crate::{Adapter, Error, ErrorKind, Result, provider};

/// A way to do RDMA. Each is found at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Provider {
    /// iWARP in software, over TCP. It works on any address of any host.
    Soft,
    /// Linux's libibverbs and librdmacm: InfiniBand, RoCE and iWARP.
    Verbs,
    /// Windows' NetworkDirect, version 2.
    NetworkDirect,
}

impl Provider {
    /// Every provider, in order of preference.
    pub const ALL: &[Self] = &[Self::Verbs, Self::NetworkDirect, Self::Soft];

    /// The name that `IGNIS_RDMA_PROVIDER` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Soft => "soft",
            Self::Verbs => "verbs",
            Self::NetworkDirect => "networkdirect",
        }
    }

    /// This provider's adapters. If it has none here, the error says why.
    pub fn adapters(self) -> Result<Vec<AdapterInfo>> {
        Adapter::builder().adapters(self)
    }

    /// Whether this provider has an adapter here.
    pub fn is_available(self) -> bool {
        self.adapters().is_ok_and(|adapters| !adapters.is_empty())
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Provider {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::ALL.iter().find(|provider| provider.name().eq_ignore_ascii_case(text.trim()));
        found.copied().ok_or_else(|| {
            Error::invalid(format!("{text:?} is not an RDMA provider; use soft, verbs or networkdirect"))
        })
    }
}

/// An adapter that can be opened.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AdapterInfo {
    /// The provider that supplies the adapter.
    pub provider: Provider,
    /// The device's name, such as `mlx5_0`. For `soft`, the network interface's.
    pub name: String,
    /// The provider's number for the adapter: the node GUID on verbs.
    pub id: u64,
    /// The adapter's local addresses. Without one it cannot be opened.
    pub addresses: Vec<IpAddr>,
    /// False for `soft`, Soft-RoCE and other adapters that the CPU stands in for.
    pub is_hardware: bool,
    /// What the adapter can do.
    pub capabilities: Capabilities,
    /// The port that has the first address.
    #[doc(hidden)]
    pub port: crate::PortInfo,
}

impl AdapterInfo {
    /// Lowers a provider's limits to what this crate can pass on.
    pub(crate) fn into_offered(mut self) -> Self {
        let limits = &mut self.capabilities;
        limits.max_sge = limits.max_sge.min(provider::MAX_SGE);
        limits.max_read_sge = limits.max_read_sge.min(limits.max_sge);
        limits.max_transfer_bytes = limits.max_transfer_bytes.min(u32::MAX as usize);
        limits.max_completion_depth =
            limits.max_completion_depth.saturating_sub(crate::completion_queue::FLUSH_SLOTS);
        self
    }
}

/// An adapter's limits and optional operations.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// The vendor's identifier, or 0 for a software adapter.
    pub vendor_id: u32,
    /// The vendor's identifier for the model.
    pub device_id: u32,
    /// The largest memory region.
    pub max_registration_bytes: usize,
    /// The most bytes in one request.
    pub max_transfer_bytes: usize,
    /// The longest scatter/gather list.
    pub max_sge: usize,
    /// The longest list in a read.
    pub max_read_sge: usize,
    /// The deepest send queue.
    pub max_send_depth: usize,
    /// The deepest receive queue.
    pub max_receive_depth: usize,
    /// The deepest shared receive queue, or 0 if the adapter has none.
    pub max_shared_receive_depth: usize,
    /// The deepest completion queue.
    pub max_completion_depth: usize,
    /// The most bytes in an inline request.
    pub max_inline_bytes: usize,
    /// The most reads that a queue pair serves at once.
    pub max_inbound_reads: usize,
    /// The most reads that a queue pair has under way at once.
    pub max_outbound_reads: usize,
    /// The most bytes of private data in a connect.
    pub max_connect_data: usize,
    /// The most bytes of private data in an accept or reject.
    pub max_reply_data: usize,
    /// Whether a write can carry an immediate value.
    pub write_with_immediate: bool,
    /// Whether fetch-and-add and compare-and-swap work.
    pub atomics: bool,
}

/// Chooses an adapter. What is not set here is read from `IGNIS_RDMA_PROVIDER` and `IGNIS_RDMA_ADDR`;
/// among the adapters that are left, a card comes before software.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AdapterBuilder {
    provider: Option<Provider>,
    address: Option<IpAddr>,
    device: Option<String>,
    #[cfg_attr(not(windows), expect(dead_code, reason = "only Windows has the provider"))]
    networkdirect: NetworkDirect,
}

impl AdapterBuilder {
    /// Uses this provider or fails.
    pub fn provider(self, provider: Provider) -> Self {
        Self { provider: Some(provider), ..self }
    }

    /// Uses the adapter that has this local address.
    pub fn address(self, address: IpAddr) -> Self {
        Self { address: Some(address), ..self }
    }

    /// Uses the adapter with this [name](AdapterInfo::name), at its first address unless one is given.
    pub fn device(self, name: impl Into<String>) -> Self {
        Self { device: Some(name.into()), ..self }
    }

    /// Has `networkdirect` use this DLL instead of the Winsock catalog, as `IGNIS_ND_PROVIDER` does.
    pub fn nd_provider(self, dll: impl Into<std::path::PathBuf>) -> Self {
        Self { networkdirect: NetworkDirect { dll: Some(dll.into()) }, ..self }
    }

    /// [`Provider::adapters`], with this builder's DLL.
    #[doc(hidden)]
    pub fn adapters(&self, provider: Provider) -> Result<Vec<AdapterInfo>> {
        Ok(self.backend(provider).adapters()?.into_iter().map(AdapterInfo::into_offered).collect())
    }

    fn backend(&self, provider: Provider) -> &dyn provider::Backend {
        #[cfg(windows)]
        if provider == Provider::NetworkDirect {
            return &self.networkdirect;
        }
        provider.backend()
    }

    /// Opens the adapter. If there is none, the error says what each provider has instead.
    pub fn open(mut self) -> Result<Adapter> {
        if self.provider.is_none() {
            self.provider = setting("IGNIS_RDMA_PROVIDER", str::parse)?;
        }
        if self.address.is_none() && self.device.is_none() {
            self.address = setting("IGNIS_RDMA_ADDR", parse_address)?;
        }
        let (mut found, mut reasons, mut exhausted) = (Vec::new(), Vec::new(), None);
        for &provider in Provider::ALL.iter().filter(|&&it| self.provider.is_none_or(|wanted| it == wanted)) {
            match self.candidates(provider) {
                Ok(adapters) => found.extend(adapters),
                Err(error) if error.is_exhaustion() => exhausted = Some(error),
                Err(error) => reasons.push(format!("{provider}: {error}")),
            }
        }
        // A software adapter other than `soft` reaches only its own kind, so it comes last.
        found.sort_by_key(|adapter| (!adapter.is_hardware, adapter.provider != Provider::Soft));
        for adapter in found {
            let address = self.address.unwrap_or(adapter.addresses[0]);
            match self.backend(adapter.provider).open(&adapter, address) {
                Ok(device) => return Ok(Adapter::new(adapter.into_offered(), address, device)),
                Err(error) => {
                    tracing::warn!("cannot open the RDMA adapter {}: {error}", adapter.name);
                    reasons.push(format!("{}: cannot open {}: {error}", adapter.provider, adapter.name));
                    exhausted = exhausted.or(error.is_exhaustion().then_some(error));
                }
            }
        }
        if let Some(error) = exhausted {
            return Err(error.with_kind(ErrorKind::Unavailable).context("cannot open an RDMA adapter"));
        }
        Err(Error::new(ErrorKind::Unavailable, format!("no usable RDMA adapter ({})", reasons.join("; "))))
    }

    /// The adapters that fit, or why none does.
    fn candidates(&self, provider: Provider) -> Result<Vec<AdapterInfo>> {
        let backend = self.backend(provider);
        let mut adapters = match self.address {
            Some(address) => backend.find(address)?.into_iter().collect(),
            None => backend.adapters()?,
        };
        let has_name = |it: &AdapterInfo| {
            self.device.as_ref().is_none_or(|name| it.name.eq_ignore_ascii_case(name.trim()))
        };
        adapters.retain(|adapter| has_name(adapter) && !adapter.addresses.is_empty());
        if !adapters.is_empty() {
            return Ok(adapters);
        }
        let describe = |adapter: &AdapterInfo| match adapter.addresses.first() {
            Some(address) => format!("{} at {address}", adapter.name),
            None => format!("{}, which needs an IP address", adapter.name),
        };
        let has: Vec<_> = backend.adapters()?.iter().map(describe).collect();
        let named = self.device.as_ref().map(|name| format!(" named {name:?}")).unwrap_or_default();
        let at = self.address.map(|address| format!(" at {address}")).unwrap_or_default();
        Err(Error::new(ErrorKind::Unavailable, format!("none{named}{at}, only [{}]", has.join(", "))))
    }
}

/// Collectives take a list, of which this is the first.
fn parse_address(text: &str) -> Result<IpAddr> {
    let text = text.split(',').next().unwrap_or(text).trim();
    let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    bare.parse().map_err(|_| Error::invalid(format!("{text:?} is not an IP address")))
}

/// An environment variable, where empty and `auto` mean unset.
fn setting<T>(name: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Option<T>> {
    let value = std::env::var_os(name).unwrap_or_default();
    let text = value.to_string_lossy();
    let text = Some(text.trim()).filter(|text| !text.is_empty() && !text.eq_ignore_ascii_case("auto"));
    text.map(parse).transpose().map_err(|error| error.context(name))
}
