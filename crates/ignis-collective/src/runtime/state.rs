//! What a communicator's engine, its callers and the endpoint thread share.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Condvar, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use ignis_os::doorbell::Doorbell;
use ignis_os::fork::Generation;

use super::Lane;
use super::thread::{Command, Mailbox};
use crate::membership::detector::{Event, Stall};
use crate::membership::message::View;
use crate::model::recorder::FlightRecorder;
use crate::model::topology::Topology;
use crate::runtime::completion::{Completion, Outcome};
use crate::runtime::engine::Job;
use crate::transport::{Direction, Link, LinkKind};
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

/// Left for the engine by other threads.
#[derive(Default)]
pub(crate) struct Inbox {
    pub jobs: Vec<Job>,
    pub links: Vec<(usize, Lane, Link)>,
    pub verdict: Option<Error>,
}

/// Left by the endpoint thread for callers that wait on it.
#[derive(Default)]
pub(super) struct Answers {
    pub ready: bool,
    pub verified: bool,
    pub shrunk: Option<Result<View>>,
    pub closed: bool,
    pub aborts: u64,
}

pub(crate) struct State {
    pub rank: usize,
    pub topology: std::sync::Arc<Topology>,
    pub planner: crate::algorithm::Planner,
    pub recorder: FlightRecorder,
    pub traffic: Vec<Traffic>,
    /// For each peer, whether both ends have RDMA and it has not let them down.
    pub(super) rdma: Vec<AtomicBool>,
    /// What the engine sleeps on.
    pub doorbell: Doorbell,
    generation: Generation,
    fault: OnceLock<Error>,
    /// The last call that may still finish in spite of the fault.
    spared: AtomicU64,
    attention: AtomicBool,
    inbox: Mutex<Inbox>,
    /// Jobs whose completions are not finished.
    outstanding: AtomicUsize,
    answers: Mutex<Answers>,
    answered: Condvar,
    pub(super) mailbox: Mailbox,
}

impl State {
    pub(super) fn new(
        rank: usize,
        topology: std::sync::Arc<Topology>,
        settings: &crate::base::settings::Settings,
        rdma: Vec<AtomicBool>,
        mailbox: Mailbox,
    ) -> Result<Self> {
        Ok(Self {
            rank,
            traffic: (0..topology.size()).map(|_| Traffic::default()).collect(),
            planner: crate::algorithm::Planner::new(topology.clone(), settings),
            topology,
            rdma,
            recorder: FlightRecorder::new(),
            doorbell: Doorbell::new().map_err(|error| Error::system("make an event", error))?,
            generation: Generation::current(),
            fault: OnceLock::new(),
            spared: AtomicU64::new(u64::MAX),
            attention: AtomicBool::new(false),
            inbox: Mutex::default(),
            outstanding: AtomicUsize::new(0),
            answers: Mutex::default(),
            answered: Condvar::new(),
            mailbox,
        })
    }

    pub fn link_kind(&self, peer: usize) -> LinkKind {
        if self.topology.share_memory(self.rank, peer) {
            LinkKind::SharedMemory
        } else if self.rdma[peer].load(Relaxed) {
            LinkKind::Rdma
        } else {
            LinkKind::Tcp
        }
    }

    #[inline]
    pub fn check_process(&self) -> Result<()> {
        if self.generation.is_inherited() {
            return Err(Error::new(
                ErrorKind::InvalidUsage,
                "a forked child cannot use its parent's communicator; make one after the fork",
            ));
        }
        Ok(())
    }

    pub fn fault(&self) -> Option<Error> {
        self.fault.get().cloned()
    }

    /// Fails the communicator on every rank. Returns its first error, which may be an earlier one.
    pub fn fail(&self, error: Error) -> Error {
        if self.fault.get().is_none() {
            // First, so that the peers hear of it before any goodbye from a caller that has seen it.
            self.report(Event::Failed(error.clone()));
        }
        self.take_fault(error, 0)
    }

    /// Fails the communicator here.
    pub(super) fn take_fault(&self, error: Error, spares: u64) -> Error {
        let spares_less = self.spared.fetch_min(spares, SeqCst) > spares;
        if self.fault.set(error.clone()).is_ok() || spares_less {
            tracing::debug!(rank = self.rank, "ended: {error}");
            self.deliver(|_| ());
            self.answer(|_| ());
        }
        self.fault().unwrap_or(error)
    }

    /// Whether a call that is running may go on, although the communicator has failed.
    pub fn spares(&self, sequence: u64) -> bool {
        sequence <= self.spared.load(SeqCst)
    }

    pub fn abort(&self) {
        self.fail(Error::about(
            ErrorKind::Aborted,
            [self.rank],
            format!("rank {} aborted the communicator", self.rank),
        ));
        self.answer(|answers| answers.aborts += 1);
    }

    /// The caller sees to it that some thread runs the engine.
    pub fn submit(&self, job: Job) {
        self.outstanding.fetch_add(1, SeqCst);
        lock(&self.inbox).jobs.push(job);
        self.attention.store(true, SeqCst);
    }

    pub fn finish(&self, completion: &Completion, outcome: Outcome) {
        self.outstanding.fetch_sub(1, SeqCst);
        completion.finish(outcome);
    }

    #[inline]
    pub fn outstanding(&self) -> usize {
        self.outstanding.load(Acquire)
    }

    pub(super) fn deliver(&self, put: impl FnOnce(&mut Inbox)) {
        put(&mut lock(&self.inbox));
        self.attention.store(true, SeqCst);
        self.doorbell.ring();
    }

    /// Whether the inbox or the fault may have changed since this last said so.
    #[inline]
    pub fn take_attention(&self) -> bool {
        self.attention.load(Relaxed) && self.attention.swap(false, SeqCst)
    }

    pub fn take_inbox(&self) -> Inbox {
        std::mem::take(&mut lock(&self.inbox))
    }

    #[cold]
    pub fn request_link(&self, peer: usize, lane: Lane) {
        self.mailbox.send(Command::Connect(peer, lane));
    }

    pub(super) fn report(&self, event: Event) {
        self.mailbox.send(Command::Event(event));
    }

    pub fn report_stall(&self, stall: Option<Stall>) {
        self.report(Event::Stalled(stall));
    }

    /// The endpoint thread finds out who is late, and then fails the communicator.
    pub fn report_timeout(&self, sequence: u64, limit: Duration) {
        self.report(Event::TimedOut { sequence, limit });
    }

    /// Tells the peers that this rank makes no more calls. Later failures stay local.
    pub fn leave(&self) {
        self.report(Event::Leave);
    }

    /// Waits until all ranks are known to have completed the calls that this one has made.
    pub fn verify(&self, limit: Option<Duration>) -> Result<()> {
        let last = self.recorder.collectives.entries(u64::MAX, 1).pop();
        // A collective with no root has heard, at some remove, from every rank about all its calls.
        if last.is_some_and(|last| last.signature.collective().is_none_or(|collective| collective.has_root()))
        {
            self.answer(|answers| answers.verified = false);
            self.report(Event::Verify(limit.unwrap_or(Duration::MAX)));
            self.await_answer(Duration::MAX, |answers| {
                (answers.verified || self.fault.get().is_some()).then_some(())
            });
        }
        self.fault().map_or(Ok(()), Err)
    }

    pub(super) fn answer<T>(&self, put: impl FnOnce(&mut Answers) -> T) -> T {
        let result = put(&mut lock(&self.answers));
        self.answered.notify_all();
        result
    }

    /// What `take` finds within `limit`. The endpoint thread answers within its own deadlines.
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
        let limit = limit.min(crate::base::settings::LONGEST_WAIT);
        drop(
            self.answered
                .wait_timeout_while(lock(&self.answers), limit, is_missing)
                .unwrap_or_else(PoisonError::into_inner),
        );
        found
    }
}
