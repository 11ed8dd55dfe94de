//! What a communicator's engine, its callers and the endpoint thread share.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, Weak};
use std::task::Wake;
use std::time::Duration;

use atomic_waker::AtomicWaker;
use ignis_os::fork::Generation;

use super::completion::{Callbacks, Completion, Outcome, cancelled};
use super::engine::Submission;
use super::monitor::Command;
use crate::algorithm::Planner;
use crate::base::settings::LONGEST_WAIT;
use crate::endpoint::{Port, PortWaker, Roster, SleeperPool};
use crate::membership::{Decision, Input};
use crate::model::recorder::FlightRecorder;
use crate::model::topology::Topology;
use crate::transport::{Direction, Lane, LinkSlot, RdmaPeer};
use crate::{Error, ErrorKind, Result, lock};

/// Payload bytes to and from one peer. Only the engine writes them.
#[derive(Default)]
pub(crate) struct Traffic(pub [AtomicU64; 2]);

impl Traffic {
    #[inline]
    pub fn count(&self, direction: Direction, bytes: usize) {
        let total = &self.0[direction as usize];
        total.store(total.load(Relaxed) + bytes as u64, Relaxed);
    }
}

/// What other threads have left for the engine.
#[derive(Default)]
pub(crate) struct Inbox {
    pub submissions: Vec<Submission>,
    pub links: Vec<(usize, Lane, LinkSlot)>,
    /// The error to fail with, if the engine still waits for the ranks that it names.
    pub diagnosis: Option<Error>,
}

/// What the endpoint thread has left for callers that wait on it.
#[derive(Default)]
pub(super) struct Answers {
    pub is_ready: bool,
    pub is_verified: bool,
    /// What the roll call has found.
    pub unopened: Option<Vec<usize>>,
    pub shrunk: Option<Result<Decision>>,
    /// The members' ports of each subgroup that has formed, by this rank's port.
    pub subgroups: BTreeMap<u32, Result<Vec<u32>>>,
    /// Why a rank stays away from the rendezvous of the latest grow that one did, with that grow's call number.
    pub grow_failure: Option<(u64, Error)>,
    pub aborts: u64,
    /// Whether the port has closed, so that no more answers will come.
    pub is_closed: bool,
}

/// Wakes whichever thread has gone to sleep on the engine. It is never given a user's waker.
#[derive(Default)]
pub(super) struct EngineWaker(pub AtomicWaker);

impl Wake for EngineWaker {
    fn wake(self: Arc<Self>) {
        self.0.wake();
    }
}

pub(crate) struct State {
    pub rank: usize,
    pub(super) topology: Arc<Topology>,
    pub(super) roster: Arc<Roster>,
    pub(super) planner: Planner,
    pub(super) recorder: FlightRecorder,
    pub(super) traffic: Vec<Traffic>,
    /// The transports that have taken the place of those in the roster, by rank.
    pub(super) fallbacks: Mutex<BTreeMap<usize, &'static str>>,
    /// The connections of the links for messages that run on RDMA, by rank.
    pub(super) rdma_peers: Mutex<BTreeMap<usize, RdmaPeer>>,
    pub(super) waker: Arc<EngineWaker>,
    pub(super) sleepers: Weak<SleeperPool>,
    /// For each rank, whether it has said goodbye.
    departed: Vec<AtomicBool>,
    generation: Generation,
    fault: OnceLock<Error>,
    /// The ranks of the process that held the rendezvous, and its loss, if the join ended with that.
    pub(super) lost_holder: OnceLock<(Vec<usize>, Error)>,
    /// The last call that may still finish in spite of the fault.
    last_allowed: AtomicU64,
    /// Whether the inbox, the fault or a call's timeout has changed since the engine last looked.
    has_news: AtomicBool,
    inbox: Mutex<Inbox>,
    /// Submissions that have not been completed.
    outstanding: AtomicUsize,
    answers: Mutex<Answers>,
    answered: Condvar,
    pub(super) commands: Mutex<Vec<Command>>,
    port: PortWaker,
}

impl State {
    pub(super) fn new(roster: Arc<Roster>, port: &Port) -> Self {
        Self {
            rank: roster.rank,
            topology: Arc::clone(&roster.topology),
            planner: Planner::new(Arc::clone(&roster.topology), roster.capabilities(), &roster.settings),
            recorder: FlightRecorder::new(),
            traffic: roster.members.iter().map(|_| Traffic::default()).collect(),
            fallbacks: Mutex::default(),
            rdma_peers: Mutex::default(),
            departed: roster.members.iter().map(|_| AtomicBool::new(false)).collect(),
            roster,
            waker: Arc::default(),
            sleepers: port.sleepers(),
            generation: Generation::current(),
            fault: OnceLock::new(),
            lost_holder: OnceLock::new(),
            last_allowed: AtomicU64::new(u64::MAX),
            has_news: AtomicBool::new(false),
            inbox: Mutex::default(),
            outstanding: AtomicUsize::new(0),
            answers: Mutex::default(),
            answered: Condvar::new(),
            commands: Mutex::default(),
            port: port.waker(),
        }
    }

    pub(super) fn transport_name(&self, peer: usize) -> &'static str {
        lock(&self.fallbacks).get(&peer).copied().unwrap_or_else(|| self.roster.transport_name(peer))
    }

    /// The RDMA connection to a rank, if a message to or from it has passed over one.
    pub fn rdma_peer(&self, peer: usize) -> Option<RdmaPeer> {
        lock(&self.rdma_peers).get(&peer).cloned()
    }

    #[inline]
    pub fn check_process(&self) -> Result<()> {
        if self.generation.is_inherited() {
            let message = match cfg!(windows) {
                true => {
                    "the process is exiting, and Ignis's threads have ended; close communicators before the exit"
                }
                false => "a forked child cannot use its parent's communicator; make one after the fork",
            };
            return Err(Error::new(ErrorKind::InvalidUsage, message));
        }
        Ok(())
    }

    pub(super) fn note_departure(&self, rank: usize) {
        self.departed[rank].store(true, Relaxed);
    }

    /// Fails the communicator if `receiver` has left. An open link would take the message, and nobody would read it.
    #[inline]
    pub(super) fn check_receiver(&self, receiver: usize) {
        if self.departed[receiver].load(Relaxed) {
            let message = format!(
                "rank {receiver} exited or dropped its communicator, but rank {} sends to it",
                self.rank
            );
            self.fail(Error::about(ErrorKind::RankLost, [receiver], message));
        }
    }

    pub fn fault(&self) -> Option<Error> {
        let fault = self.fault.get()?;
        // A joining rank suspects the network if it cannot reach another, and only the rendezvous corrects it.
        let is_cause = |(ranks, _): &&(Vec<usize>, Error)| {
            fault.kind() == ErrorKind::Connection && fault.ranks().iter().any(|rank| ranks.contains(rank))
        };
        Some(self.lost_holder.get().filter(is_cause).map_or(fault, |(_, loss)| loss).clone())
    }

    /// Adds to an error what a user needs to find its ranks: the group, their global ranks, hosts and processes.
    #[cold]
    pub fn explain(&self, error: Error) -> Error {
        let locate = |rank: usize| self.roster.members.get(rank).map(|(address, _)| address.location.clone());
        error.located(locate).in_group(&lock(&self.roster.naming), Some(self.roster.id()))
    }

    /// Fails the communicator on every rank. Returns its first error, which may be an earlier one.
    pub fn fail(&self, error: Error) -> Error {
        // The peers must not take this rank's lack of something for their own.
        let is_local = error.kind() == ErrorKind::System && error.ranks().is_empty();
        let error = if is_local { error.on_rank(self.rank) } else { error };
        if self.fault.get().is_none() {
            // This comes first, so that the peers hear of the failure before a caller that has seen it can leave.
            self.report(Input::Failed(error.clone()));
        }
        self.set_fault(error, 0)
    }

    /// Fails the communicator on this rank only. Calls up to `last_allowed` may still finish.
    pub(super) fn set_fault(&self, error: Error, last_allowed: u64) -> Error {
        let allows_fewer = self.last_allowed.fetch_min(last_allowed, SeqCst) > last_allowed;
        let is_first = self.fault.get().is_none() && self.fault.set(self.explain(error.clone())).is_ok();
        if is_first || allows_fewer {
            self.notify_engine();
            self.answer(|_| ());
        }
        self.fault().unwrap_or(error)
    }

    /// Whether a call that is running may go on, although the communicator has failed.
    pub(super) fn allows(&self, sequence: u64) -> bool {
        sequence <= self.last_allowed.load(SeqCst)
    }

    /// The error for a failure that this rank has brought about: "rank 2 was interrupted".
    pub(super) fn aborted(&self, action: &str) -> Error {
        Error::about(ErrorKind::Aborted, [self.rank], format!("rank {} {action}", self.rank))
    }

    /// Counts a call that will be reported through a completion.
    pub(super) fn new_completion(&self) -> Arc<Completion> {
        self.outstanding.fetch_add(1, SeqCst);
        Arc::default()
    }

    /// Ends a call for the engine, unless its caller has cancelled it.
    pub(super) fn complete(&self, completion: &Completion, outcome: Outcome, callbacks: &mut Callbacks) {
        if completion.commit() {
            self.outstanding.fetch_sub(1, SeqCst);
            completion.finish(outcome.map_err(|error| self.explain(error)), callbacks);
        }
    }

    /// Ends a receive for its caller, unless the engine has committed to it.
    pub(super) fn cancel(&self, completion: &Completion, callbacks: &mut Callbacks) {
        if completion.claim_to_cancel() {
            self.outstanding.fetch_sub(1, SeqCst);
            completion.finish(Err(cancelled()), callbacks);
        }
    }

    #[inline]
    pub(super) fn outstanding(&self) -> usize {
        self.outstanding.load(SeqCst)
    }

    pub(super) fn deliver(&self, put: impl FnOnce(&mut Inbox)) {
        put(&mut lock(&self.inbox));
        self.notify_engine();
    }

    pub(super) fn notify_engine(&self) {
        self.has_news.store(true, SeqCst);
        self.waker.0.wake();
    }

    #[inline]
    pub(super) fn take_news(&self) -> bool {
        self.has_news.load(Relaxed) && self.has_news.swap(false, SeqCst)
    }

    pub(super) fn take_diagnosis(&self) -> Option<Error> {
        lock(&self.inbox).diagnosis.take()
    }

    pub(super) fn take_inbox(&self) -> Inbox {
        std::mem::take(&mut lock(&self.inbox))
    }

    #[cold]
    pub(super) fn command(&self, command: Command) {
        // With the port closed, nothing would take the command.
        if !lock(&self.answers).is_closed {
            lock(&self.commands).push(command);
            self.port.wake();
        }
    }

    /// Tells the failure detector something.
    pub(super) fn report(&self, input: Input) {
        self.command(Command::Input(input));
    }

    /// Waits until all ranks are known to have completed the calls that this one has made.
    pub(super) fn verify(&self, limit: Option<Duration>) -> Result<()> {
        let last = self.recorder.collectives.entries(u64::MAX, 1).pop();
        // A collective with no root ends only once every rank has made it, and has checked all earlier calls too.
        if last.is_some_and(|last| last.signature.collective().is_none_or(|collective| collective.has_root()))
        {
            self.answer(|answers| answers.is_verified = false);
            self.report(Input::Verify(limit.unwrap_or(Duration::MAX)));
            self.await_answer(Duration::MAX, |answers| {
                (answers.is_verified || self.fault.get().is_some()).then_some(())
            });
        }
        self.fault().map_or(Ok(()), Err)
    }

    pub(super) fn answer<T>(&self, put: impl FnOnce(&mut Answers) -> T) -> T {
        let result = put(&mut lock(&self.answers));
        self.answered.notify_all();
        result
    }

    /// What `take` finds within `limit`. The failure detector answers within its own deadlines.
    pub(super) fn await_answer<T>(
        &self,
        limit: Duration,
        mut take: impl FnMut(&mut Answers) -> Option<T>,
    ) -> Option<T> {
        let mut found = None;
        let is_missing = |answers: &mut Answers| {
            found = take(answers);
            found.is_none()
        };
        let waited =
            self.answered.wait_timeout_while(lock(&self.answers), limit.min(LONGEST_WAIT), is_missing);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
        found
    }
}

pub(super) fn closed() -> Error {
    Error::new(ErrorKind::InvalidUsage, "the communicator is closed")
}
