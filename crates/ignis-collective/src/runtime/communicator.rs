//! One rank of a communicator, for calls on host memory, and how it joins.

#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::monitor::Monitor;
use super::{Executor, State};
use crate::base::log::log;
use crate::base::settings::Settings;
use crate::base::{Interrupted, is_interrupted};
use crate::bootstrap::{self, Launch, RendezvousAddress, Stop, UniqueId};
use crate::endpoint::{Port, Roster};
use crate::model::recorder::CallRecord;
use crate::model::topology::Topology;
use crate::status;
use crate::transport::kind::LinkKind;
use crate::{Error, ErrorKind, Result};

/// Owns a rank's place in a communicator. Dropping it aborts calls in flight, and waits for no peer.
pub struct HostCommunicator {
    pub(super) executor: Arc<Executor>,
    /// A copy of the topology's, which a binding needs for every call.
    size: usize,
}

impl HostCommunicator {
    /// Opens the port. The communicator can take calls at once, but the peers may not know of it yet.
    pub(super) fn new(
        roster: Roster,
        port: Port,
        predecessor: Option<Arc<Port>>,
        timeout: Option<Duration>,
    ) -> Self {
        let roster = Arc::new(roster);
        let state = Arc::new(State::new(Arc::clone(&roster), &port));
        let registration =
            (roster.members.len() > 1).then(|| status::register(&roster, state.clone(), &port)).flatten();
        port.open(
            roster,
            Box::new(Monitor::new(Arc::clone(&state), registration)),
            Arc::clone(&state.waker).into(),
        );
        if state.rank == 0 {
            log!(INFO, "{}", summary(&state));
        }
        Self { size: state.topology.size(), executor: Executor::new(state, port, predecessor, timeout) }
    }

    /// Waits until this rank has heard from its neighbours. After that, they would hear its goodbye.
    ///
    /// A faster rank may have the communicator already, and may have failed it. That is no error here: this rank
    /// needs the communicator too, to shrink it with the others, and its first call reports the failure.
    pub(super) fn wait_until_ready(&self) -> Result<()> {
        let state = &self.executor.state;
        let outcome = state.await_answer(Duration::MAX, |answers| {
            if answers.is_ready { Some(Ok(())) } else { state.fault().map(Err) }
        });
        match outcome {
            Some(Err(error))
                if matches!(
                    error.kind(),
                    ErrorKind::RankLost | ErrorKind::Connection | ErrorKind::System
                ) =>
            {
                Err(error)
            }
            _ => Ok(()),
        }
    }

    pub(super) fn open((roster, port): (Roster, Port)) -> Result<Self> {
        let timeout = roster.settings.timeout;
        let communicator = Self::new(roster, port, None, timeout);
        communicator.wait_until_ready().map(|()| communicator)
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
            is_interrupted(interrupted).then(error)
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
        self.size
    }

    #[inline]
    pub(crate) fn topology(&self) -> &Topology {
        &self.executor.state.topology
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.executor.state.roster.settings
    }

    /// What carries data to and from a rank. `None` for this rank, and for one that does not exist.
    pub fn link_kind(&self, peer: usize) -> Option<LinkKind> {
        (peer < self.size() && peer != self.rank())
            .then(|| LinkKind::named(self.executor.state.transport_name(peer)))
            .flatten()
    }

    /// This rank's last calls, oldest first.
    pub fn recent_calls(&self) -> Vec<CallRecord> {
        self.executor.state.recorder.records()
    }

    /// The communicator's id, and this rank's status with all its recent calls.
    pub(crate) fn status(&self) -> (String, crate::status::RankStatus) {
        (self.executor.state.roster.id(), self.executor.state.status(true))
    }
}

/// The line that shows a user that Ignis is in use, and how.
fn summary(state: &State) -> String {
    let topology = &state.topology;
    let hosts = topology.places.iter().map(|place| place.host).collect::<BTreeSet<_>>().len();
    // Rank 0 may be alone on its host while others share memory.
    let pairs =
        topology.domains.iter().filter(|domain| domain.len() > 1).map(|domain| [domain[0], domain[1]]);
    let pairs = pairs.chain((1..topology.size()).map(|peer| [0, peer]));
    let links =
        Vec::from_iter(pairs.map(|pair| state.roster.transport_between(pair)).collect::<BTreeSet<_>>())
            .join(", ");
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
            // A forked child shares this with its parent, and the threads behind it are gone.
            return std::mem::forget(Arc::clone(&self.executor));
        }
        self.executor.shut_down();
    }
}
