//! Makes a communicator at a rendezvous, and shows the rank in `ignis status` meanwhile.

#![forbid(unsafe_code)]

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use super::HostCommunicator;
use super::state::Answers;
use crate::base::naming::{Location, Naming};
use crate::base::settings::Settings;
use crate::base::{Interrupted, hex, is_interrupted, lock};
use crate::bootstrap::{self, Applicant, Client, Launch, Outcome, RendezvousAddress, UniqueId};
use crate::endpoint::Lease;
use crate::membership::Input;
use crate::net::{Binding, Key, SilenceLimits};
use crate::status::{self, Description, RankStatus, Registration, Reply, Source};
use crate::{Error, ErrorKind, Result};

/// A rank that is joining. `ignis status` shows it until this is dropped.
pub struct Joining {
    rank: Arc<JoiningRank>,
    _registration: Option<Registration>,
    /// The endpoint thread answers for the rank, and sends its heartbeats.
    lease: Result<Lease>,
}

/// How ranks that know each other already pass on a failure that the rendezvous may not hear of.
pub(super) struct SideChannel<'a> {
    pub report: &'a (dyn Fn(&Error) + Sync),
    /// What any of them has reported. It ends the join until this rank has the roster.
    pub failure: &'a (dyn Fn() -> Option<Error> + Sync),
}

struct JoiningRank {
    rank: usize,
    size: usize,
    naming: Naming,
    begun: Instant,
    awaited: Arc<Mutex<Vec<usize>>>,
}

impl Source for JoiningRank {
    fn describe(&self) -> Description {
        Description::new(&self.naming, vec![None; self.size])
    }

    fn ask(&self, rank: usize, _all_calls: bool, reply: Reply) {
        if rank == self.rank {
            let (Location { host, process }, waits_for) = (Location::here(), lock(&self.awaited).clone());
            let joining = Some(self.begun.elapsed());
            reply.send(RankStatus { rank, host, process, waits_for, joining, ..RankStatus::default() });
        }
    }
}

impl Joining {
    /// `job` is the same on all ranks. `awaited` are the ranks that this one waits for until it finds the rendezvous.
    pub(crate) fn new(
        job: &impl serde::Serialize,
        rank: usize,
        size: usize,
        naming: &Naming,
        awaited: &[usize],
    ) -> Self {
        let awaited = Arc::new(Mutex::new(awaited.iter().copied().filter(|&it| it != rank).collect()));
        let source =
            Arc::new(JoiningRank { rank, size, naming: naming.clone(), begun: Instant::now(), awaited });
        let (id, lease) = (hex(&Key::new(&[]).sign(&("joining", job, size))[..6]), Lease::new());
        let shown = lease.as_ref().ok().filter(|_| size > 1);
        let registration = shown.and_then(|lease| status::register(id, rank, size, source.clone(), lease));
        Self { rank: source, _registration: registration, lease }
    }

    /// Joins the others. It succeeds on all ranks that live, or on none.
    ///
    /// If there is a `problem`, this only tells the other ranks of it. `interrupted` can end the join at any time.
    pub(super) fn finish(
        self,
        address: &RendezvousAddress,
        settings: Settings,
        problem: Result<()>,
        others: Option<&SideChannel<'_>>,
        interrupted: Interrupted<'_>,
    ) -> Result<HostCommunicator> {
        let JoiningRank { rank, size, .. } = *self.rank;
        self.meet(address, settings, problem, others, interrupted).inspect_err(|error| {
            // By now this rank has freed its descriptors, which the rendezvous may need.
            address.holder.iter().for_each(|holder| holder.withdraw(rank, size, error, interrupted));
        })
    }

    fn meet(
        self,
        address: &RendezvousAddress,
        settings: Settings,
        problem: Result<()>,
        others: Option<&SideChannel<'_>>,
        interrupted: Interrupted<'_>,
    ) -> Result<HostCommunicator> {
        let shown = Arc::clone(&self.rank);
        let JoiningRank { rank, size, ref naming, ref awaited, .. } = *shown;
        let interruption = || interruption(rank, interrupted);
        let stop = || interruption().or_else(|| (others?.failure)());
        let requested = problem
            .and(self.lease.as_ref().map(drop).map_err(Error::clone))
            .and(address.holder.as_ref().map_or(Ok(()), |holder| holder.started.clone()))
            .and_then(|()| settings.interface.as_deref().map(Binding::requested).transpose());
        let applicant = Applicant {
            rank,
            size,
            is_encrypted: settings.encrypt,
            stop: &stop,
            lease: self.lease.as_ref().ok(),
            awaited: Arc::clone(awaited),
        };
        let connect = || Client::connect(address, &applicant, SilenceLimits::of(&settings), settings.timeout);
        let (requested, mut client) = match requested.clone().and_then(|binding| Ok((binding, connect()?))) {
            Ok(arrived) => arrived,
            Err(error) => {
                let is_passed_on = others.and_then(|it| (it.failure)()).is_some_and(|cause| cause.is(&error));
                let is_own = !is_passed_on && (requested.is_err() || error.kind() == ErrorKind::System);
                let cause = if is_own { error.on_rank(rank) } else { error.clone() };
                others.inspect(|others| (others.report)(&cause));
                let first = match &address.holder {
                    Some(holder) => holder.fail(rank, size, &cause),
                    None if is_own || is_passed_on => {
                        drop(self);
                        bootstrap::withdraw(address, rank, size, &settings, cause)
                    }
                    // Any other error is an interruption, or says that the rendezvous is out of reach.
                    None => None,
                };
                // What was passed on may be the exit of a rank that heard the real cause first.
                let is_loss = is_passed_on && error.kind() == ErrorKind::RankLost;
                return Err(first.filter(|_| is_loss).unwrap_or(error).in_group(naming, None));
            }
        };
        let (roster, port) =
            client.meet(address, settings, requested).map_err(|error| error.in_group(naming, None))?;
        *lock(&roster.naming) = naming.clone();
        let communicator = HostCommunicator::first((roster, port));
        let state = &communicator.executor.state;
        match client.conclude(communicator.wait_until_ready(interrupted), &interruption) {
            Outcome::Joined => Ok(communicator),
            Outcome::Failed(error) => Err(state.explain(error)),
            // A rank that was told to go on knew that every rank had opened its port. So if all have, this one goes
            // on too, and its first call reports the loss. Every rank that asks comes to the same answer.
            Outcome::Unknown { loss, holder } => {
                state.report(Input::RollCall);
                let take = |answers: &mut Answers| answers.unopened.take().map(Ok);
                let unopened = communicator.await_detector(take, interrupted)?;
                let is_holder = |rank: &usize| state.roster.members[*rank].0.location == holder;
                let loss = state.explain(loss);
                if !unopened.iter().all(is_holder) {
                    return Err(loss);
                }
                state.lost_holder.get_or_init(|| ((0..size).filter(is_holder).collect(), loss));
                Ok(communicator)
            }
        }
    }
}

fn interruption(rank: usize, interrupted: Interrupted<'_>) -> Option<Error> {
    let error =
        || Error::about(ErrorKind::Aborted, [rank], format!("rank {rank} was interrupted while it joined"));
    is_interrupted(interrupted).then(error)
}

impl HostCommunicator {
    /// Joins as `(id, rank, size)`, or else as the launcher says. If the settings have a `problem`, this
    /// only tells the other ranks of it.
    pub(crate) fn join(
        place: Option<(&UniqueId, usize, usize)>,
        settings: Settings,
        naming: &Naming,
        problem: Result<()>,
        interrupted: Interrupted<'_>,
    ) -> Result<Self> {
        let launch = if place.is_none() { Launch::find()? } else { None };
        let problem = launch.as_ref().map_or(Ok(()), |launch| launch.problem.clone()).and(problem);
        let problem = problem.and(launch.iter().try_for_each(|it| bootstrap::check_secret(it, &settings)));
        let launched = launch.as_ref().map_or((0, 1), |launch| (launch.rank, launch.size));
        let (rank, size) = place.map_or(launched, |(_, rank, size)| (rank, size));
        bootstrap::check_size(rank, size)?;
        let (joining, address) = match (place, launch) {
            (Some((id, ..)), _) => {
                (Joining::new(&id.to_string(), rank, size, naming, &[]), id.rendezvous_address())
            }
            (None, Some(launch)) if size > 1 => {
                let joining = Joining::new(&launch.identity(), rank, size, naming, &[0]);
                let stop = || interruption(rank, interrupted);
                match RendezvousAddress::of_launch(&launch, &settings, &stop) {
                    Err(error) if error.kind() == ErrorKind::System => {
                        drop(joining);
                        bootstrap::withdraw_from_launch(&launch, &settings, error.on_rank(rank));
                        return Err(error);
                    }
                    address => (joining, address?),
                }
            }
            _ => return problem.and_then(|()| bootstrap::alone(settings)).map(Self::first),
        };
        joining.finish(&address, settings, problem, None, interrupted)
    }

    /// Makes `size` ranks, in order, for threads of this process.
    pub(crate) fn local(size: usize, mut settings: Settings) -> Result<Vec<Self>> {
        bootstrap::check_size(0, size)?;
        if size == 1 {
            return Ok(vec![Self::first(bootstrap::alone(settings)?)]);
        }
        // The ranks are all here, so nothing need listen beyond this host.
        settings.interface = None;
        let (id, failed) = (UniqueId::open(&settings, false)?, OnceLock::new());
        let (address, job) = (id.rendezvous_address(), id.to_string());
        let others = SideChannel {
            report: &|error| _ = failed.set(error.clone()),
            failure: &|| failed.get().cloned(),
        };
        let join = |rank| {
            let joining = Joining::new(&job, rank, size, &Naming::default(), &[]);
            joining.finish(&address, settings.clone(), Ok(()), Some(&others), None)
        };
        ignis_os::thread::scope(|scope| {
            let spawn = |rank| {
                let spawned = scope.spawn("ignis-join", move || join(rank));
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
}
