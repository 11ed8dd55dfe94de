//! One rank of a communicator, for calls on host memory, and how it joins.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::station::Station;
use super::{Executor, State};
use crate::base::Interrupted;
use crate::base::log::log;
use crate::base::settings::Settings;
use crate::bootstrap::{self, Doors, Launch, RendezvousAddress, Roster, Stop, UniqueId};
use crate::model::recorder::CallRecord;
use crate::model::topology::Topology;
use crate::transport::LinkKind;
use crate::{Error, ErrorKind, Result};

/// Owns a rank's place in a communicator. Dropping it aborts calls in flight, and waits for no peer.
pub struct HostCommunicator {
    pub(super) executor: Arc<Executor>,
    pub(super) station: Arc<Station>,
    /// What this was shrunk from. It still tells slower survivors what was agreed.
    pub(super) predecessor: Option<Arc<Station>>,
}

impl HostCommunicator {
    pub(super) fn new(station: Station, timeout: Option<std::time::Duration>) -> Self {
        if station.state.rank == 0 {
            log!(INFO, "{}", summary(&station.state));
        }
        Self {
            executor: Executor::new(Arc::clone(&station.state), timeout),
            station: Arc::new(station),
            predecessor: None,
        }
    }

    pub(super) fn open((roster, doors): (Roster, Doors)) -> Result<Self> {
        let timeout = roster.settings.timeout;
        let station = Station::open(roster, doors)?;
        station.wait_until_ready()?;
        Ok(Self::new(station, timeout))
    }

    /// Joins as `(id, rank, size)`, or else as the launcher says. If the settings have a `problem`, this
    /// only tells the other ranks of it.
    pub(crate) fn join(
        place: Option<(&UniqueId, usize, usize)>,
        settings: Settings,
        problem: Result<()>,
        interrupted: Interrupted<'_>,
    ) -> Result<Self> {
        let launch = if place.is_none() { Launch::detect()? } else { None };
        let launched = launch.as_ref().map_or((0, 1), |launch| (launch.rank, launch.size));
        let (rank, size) = place.map_or(launched, |(_, rank, size)| (rank, size));
        bootstrap::check_size(rank, size)?;
        let stop = || {
            let error = || {
                Error::about(
                    ErrorKind::Aborted,
                    [rank],
                    format!("rank {rank} was interrupted while it joined"),
                )
            };
            interrupted.is_some_and(|interrupted| interrupted()).then(error)
        };
        let address = match (place, launch) {
            (Some((id, ..)), _) => id.rendezvous_address(),
            (None, Some(launch)) if size > 1 => RendezvousAddress::of_launch(&launch, &settings, &stop)?,
            _ => return Self::open(problem.and_then(|()| bootstrap::alone(settings))?),
        };
        Self::open(bootstrap::join(&address, rank, size, settings, problem, &stop)?)
    }

    /// Makes `size` ranks, in order, for threads of this process.
    pub(crate) fn local(size: usize, mut settings: Settings) -> Result<Vec<Self>> {
        bootstrap::check_size(0, size)?;
        if size == 1 {
            return Ok(vec![Self::open(bootstrap::alone(settings)?)?]);
        }
        // The ranks are all here, so nothing need listen beyond this host.
        settings.interface = None;
        let (address, failed) =
            (UniqueId::open(&settings, false)?.rendezvous_address(), std::sync::OnceLock::new());
        let join = |rank| {
            let stop: Stop<'_> = &|| failed.get().cloned();
            Self::open(bootstrap::join(&address, rank, size, settings.clone(), Ok(()), stop)?)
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

    /// What runs its calls, from any thread.
    #[inline]
    pub fn executor(&self) -> &Arc<Executor> {
        &self.executor
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.executor.state.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.topology().size()
    }

    #[inline]
    pub(crate) fn topology(&self) -> &Topology {
        &self.executor.state.topology
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.station.roster.settings
    }

    /// What carries data to and from a rank. `None` for this rank, and for one that does not exist.
    pub fn link_kind(&self, peer: usize) -> Option<LinkKind> {
        (peer < self.size() && peer != self.rank()).then(|| self.executor.state.link_kind(peer))
    }

    /// This rank's last calls, oldest first.
    pub fn recent_calls(&self) -> Vec<CallRecord> {
        self.executor.state.recorder.records()
    }

    /// The communicator's id, and this rank's status with all its recent calls.
    pub(crate) fn status(&self) -> (String, crate::status::RankStatus) {
        (self.station.roster.id(), self.executor.state.status(true))
    }
}

/// The line that shows a user that Ignis is in use, and how.
fn summary(state: &State) -> String {
    let topology = &state.topology;
    let hosts = topology.places.iter().map(|place| place.host).collect::<BTreeSet<_>>().len();
    // Rank 0 may be alone on its host while others share memory.
    let shared = (topology.largest_domain > 1).then_some(LinkKind::SharedMemory);
    let kinds = shared.into_iter().chain((1..topology.size()).map(|peer| state.link_kind(peer)));
    let links = Vec::from_iter(kinds.map(|kind| kind.to_string()).collect::<BTreeSet<_>>()).join(", ");
    let counted = |count: usize, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    format!(
        "communicator of {} on {}; links: {}",
        counted(topology.size(), "rank"),
        counted(hosts, "host"),
        if links.is_empty() { "none" } else { &links }
    )
}

impl Drop for HostCommunicator {
    fn drop(&mut self) {
        if self.executor.state.check_process().is_err() {
            // A forked child shares these with its parent, and the threads behind them are gone.
            return std::mem::forget((
                Arc::clone(&self.executor),
                Arc::clone(&self.station),
                self.predecessor.take(),
            ));
        }
        self.executor.shut_down();
    }
}
