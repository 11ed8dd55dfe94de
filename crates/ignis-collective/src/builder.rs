use std::time::Duration;

use crate::bootstrap::{self, Launch, Meeting};
use crate::driver::Interrupted;
use crate::settings::{Choices, Settings, Token};
use crate::{Communicator, Error, ErrorKind, Result, Transport, UniqueId};

/// Makes a [`Communicator`]. An option that is not set comes from its environment variable.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    choices: Choices,
}

impl Builder {
    /// How ranks move data (`IGNIS_TRANSPORT`). All ranks must agree.
    pub fn transport(mut self, transport: Transport) -> Self {
        self.choices.transport = Some(transport);
        self
    }

    /// The interface name or address to listen on and advertise (`IGNIS_INTERFACE`).
    pub fn interface(mut self, interface: impl Into<String>) -> Self {
        self.choices.interface = Some(interface.into());
        self
    }

    /// The RDMA provider to use (`IGNIS_RDMA_PROVIDER`). [`Transport::Auto`] still uses only cards.
    pub fn rdma_provider(mut self, provider: crate::rdma::Provider) -> Self {
        self.choices.rdma_provider = Some(provider);
        self
    }

    /// The local address of the RDMA adapter to use (`IGNIS_RDMA_ADDR`).
    pub fn rdma_address(mut self, address: std::net::IpAddr) -> Self {
        self.choices.rdma_address = Some(address);
        self
    }

    /// The NetworkDirect provider DLL to use instead of the Winsock catalog (`IGNIS_ND_PROVIDER`).
    pub fn nd_provider(mut self, dll: impl Into<std::path::PathBuf>) -> Self {
        self.choices.nd_provider = Some(dll.into());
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
        self.choices.cuda_path = Some(path.into());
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
        bootstrap::check_size(0, size)?;
        let mut settings = self.settings()?;
        if size == 1 {
            return Ok(vec![bootstrap::alone(settings)?]);
        }
        // The ranks are all here, so nothing need listen beyond this host.
        settings.interface = None;
        let id = UniqueId::open(&settings, false)?;
        let failed = std::sync::OnceLock::new();
        let join = |rank| {
            bootstrap::join(&id.meeting(), rank, size, settings.clone(), Ok(()), &|| failed.get().cloned())
        };
        std::thread::scope(|scope| {
            let spawn = |rank| {
                let spawned = std::thread::Builder::new().spawn_scoped(scope, move || join(rank));
                spawned.map_err(|error| {
                    failed.get_or_init(|| Error::system("start a thread for each rank", error)).clone()
                })
            };
            let threads: Vec<_> = (0..size).map(spawn).collect();
            threads
                .into_iter()
                .map(|thread| thread?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        })
    }

    /// Joins as `(id, rank, size)`, or else as the launcher says.
    #[doc(hidden)]
    pub fn join_interruptibly(
        &self,
        seat: Option<(&UniqueId, usize, usize)>,
        interrupted: Interrupted<'_>,
    ) -> Result<Communicator> {
        let (settings, problem) = self.choices.resolve();
        let (launch, (rank, size)) = match seat {
            Some((_, rank, size)) => (None, (rank, size)),
            None => Launch::detect()?
                .map_or((None, (0, 1)), |launch| (Some(launch.clone()), (launch.rank, launch.size))),
        };
        bootstrap::check_size(rank, size)?;
        let stop = || {
            let stopped = interrupted.is_some_and(|interrupted| interrupted());
            stopped.then(|| {
                Error::about(
                    ErrorKind::Aborted,
                    [rank],
                    format!("rank {rank} was interrupted while it joined"),
                )
            })
        };
        let meeting = match (seat, launch) {
            (Some((id, ..)), _) => id.meeting(),
            (None, Some(launch)) if size > 1 => Meeting::of_launch(&launch, &settings, &stop)?,
            _ => return problem.and_then(|()| bootstrap::alone(settings)),
        };
        bootstrap::join(&meeting, rank, size, settings, problem, &stop)
    }

    /// Reads the settings, to see whether they can be used.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        self.settings().map(drop)
    }

    fn settings(&self) -> Result<Settings> {
        let (settings, problem) = self.choices.resolve();
        problem.map(|()| settings)
    }
}
