use std::time::Duration;

use crate::base::Interrupted;
use crate::base::settings::{Choices, Settings, Token};
use crate::runtime::HostCommunicator;
use crate::{Communicator, Result, Transport, UniqueId};

/// Makes a [`Communicator`]. An option that is not set comes from its environment variable.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    choices: Choices,
}

impl Builder {
    /// How ranks move data (`IGNIS_TRANSPORT`). All ranks must agree.
    pub fn transport(mut self, transport: Transport) -> Self {
        self.choices.named.insert("IGNIS_TRANSPORT", transport.to_string().into());
        self
    }

    /// The algorithm to use for every collective that it applies to, by name (`IGNIS_ALGORITHM`). All ranks must agree.
    pub fn algorithm(mut self, name: impl Into<String>) -> Self {
        self.choices.named.insert("IGNIS_ALGORITHM", name.into().into());
        self
    }

    /// The interface name or address to listen on and advertise (`IGNIS_INTERFACE`).
    pub fn interface(mut self, interface: impl Into<String>) -> Self {
        self.choices.interface = Some(interface.into());
        self
    }

    /// The RDMA provider to use (`IGNIS_RDMA_PROVIDER`). [`Transport::Auto`] still uses only cards.
    pub fn rdma_provider(mut self, provider: crate::rdma::Provider) -> Self {
        self.choices.named.insert("IGNIS_RDMA_PROVIDER", provider.to_string().into());
        self
    }

    /// The local address of the RDMA adapter to use (`IGNIS_RDMA_ADDR`).
    pub fn rdma_address(mut self, address: std::net::IpAddr) -> Self {
        self.choices.named.insert("IGNIS_RDMA_ADDR", address.to_string().into());
        self
    }

    /// The NetworkDirect provider DLL to use instead of the Winsock catalog (`IGNIS_ND_PROVIDER`).
    pub fn nd_provider(mut self, dll: impl Into<std::path::PathBuf>) -> Self {
        self.choices.named.insert("IGNIS_ND_PROVIDER", dll.into().into());
        self
    }

    /// How long to wait for a rank that has not joined, or has not made a call (`IGNIS_TIMEOUT`; 600 s).
    pub fn timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.choices.timeout = Some(timeout.into());
        self
    }

    /// The silence after which a rank counts as lost (`IGNIS_PEER_TIMEOUT`; 30 s, and at least 0.1 s).
    pub fn peer_timeout(mut self, timeout: Duration) -> Self {
        self.choices.peer_timeout = Some(timeout);
        self
    }

    /// The job's secret (`IGNIS_TOKEN`). A [`UniqueId`] carries its own.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.choices.token = Some(Token(token.into()));
        self
    }

    /// Reduce in rank order between hosts too (`IGNIS_REPRODUCIBLE`). All ranks must agree.
    pub fn reproducible(mut self, reproducible: bool) -> Self {
        self.choices.reproducible = Some(reproducible);
        self
    }

    /// The one way in which GPU data may move, or `None` for the best (`IGNIS_CUDA_PATH`). All ranks must agree.
    pub fn cuda_path(mut self, path: impl Into<Option<crate::cuda::DevicePath>>) -> Self {
        self.choices
            .named
            .insert("IGNIS_CUDA_PATH", path.into().map_or("auto".into(), |path| path.to_string().into()));
        self
    }

    /// Log to standard error with this `tracing` filter, unless the program has a subscriber (`IGNIS_LOG`).
    pub fn log(mut self, filter: impl Into<String>) -> Self {
        self.choices.log = Some(filter.into());
        self
    }

    /// As [`UniqueId::new`], with this interface and timeout.
    pub fn unique_id(&self) -> Result<UniqueId> {
        UniqueId::open(&self.settings()?, true)
    }

    /// As [`Communicator::join`].
    pub fn join(&self, id: &UniqueId, rank: usize, size: usize) -> Result<Communicator> {
        self.join_interruptibly(Some((id, rank, size)), None)
    }

    /// As [`Communicator::from_env`].
    #[allow(clippy::wrong_self_convention, reason = "it mirrors the constructor")]
    pub fn from_env(&self) -> Result<Communicator> {
        self.join_interruptibly(None, None)
    }

    /// As [`Communicator::local`].
    pub fn local(&self, size: usize) -> Result<Vec<Communicator>> {
        Ok(HostCommunicator::local(size, self.settings()?)?.into_iter().map(Communicator::new).collect())
    }

    /// Joins as `(id, rank, size)`, or else as the launcher says.
    #[doc(hidden)]
    pub fn join_interruptibly(
        &self,
        seat: Option<(&UniqueId, usize, usize)>,
        interrupted: Interrupted<'_>,
    ) -> Result<Communicator> {
        let (settings, problem) = self.resolve();
        HostCommunicator::join(seat, settings, problem, interrupted).map(Communicator::new)
    }

    /// Reads the settings, to see whether they can be used.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        self.settings().map(drop)
    }

    fn settings(&self) -> Result<Settings> {
        let (settings, problem) = self.resolve();
        problem.map(|()| settings)
    }

    /// The settings, and the first that some layer cannot use.
    fn resolve(&self) -> (Settings, Result<()>) {
        let (settings, problem) = self.choices.resolve();
        let problem = problem
            .and(crate::transport::check(&settings))
            .and(crate::algorithm::check(&settings).map(drop))
            .and(crate::gpu::DevicePath::forced(&settings).map(drop));
        (settings, problem)
    }
}

impl UniqueId {
    /// Starts to listen for ranks: on `IGNIS_INTERFACE`, or else on every address.
    pub fn new() -> Result<Self> {
        Builder::default().unique_id()
    }
}
