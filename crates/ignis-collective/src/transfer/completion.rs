//! How a transfer has ended, and waiting for that.

#![forbid(unsafe_code)]

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::{Duration, Instant};

use atomic_waker::AtomicWaker;
use event_listener::{Event, Listener};
use ignis_os::descriptors::StandardError;
use strum::Display;

use super::initiator::Initiator;
use super::session::Session;
use crate::Result;
use crate::base::log;
use crate::base::settings::LONGEST_WAIT;

/// What carries a transfer's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Path {
    /// One copy, from a mapping of the source, which is [`SharedMemory`](crate::memory::SharedMemory).
    Mapped,
    /// One copy, which the kernel makes between the two processes.
    Kernel,
    /// Two copies, through a ring buffer in shared memory.
    #[strum(to_string = "shm")]
    SharedMemory,
    /// One copy, from a mapping of the source, which is shareable GPU memory.
    Vmm,
    /// One-sided RDMA reads and writes, with no copy.
    Rdma,
    /// TCP.
    Tcp,
}

pub(crate) struct Completion {
    session: Arc<Session<Initiator>>,
    outcome: OnceLock<Result<Path>>,
    /// Its place among the session's transfers.
    pub(super) order: u64,
    pub(super) is_cancelled: AtomicBool,
    /// Whether its handle was dropped with the outcome unseen.
    is_abandoned: AtomicBool,
    has_sleepers: AtomicBool,
    ended: Event,
    waker: AtomicWaker,
}

impl Completion {
    pub(super) fn new(session: Arc<Session<Initiator>>, order: u64) -> Arc<Self> {
        let (outcome, is_cancelled, is_abandoned, has_sleepers, ended, waker) = Default::default();
        Arc::new(Self { session, order, outcome, is_cancelled, is_abandoned, has_sleepers, ended, waker })
    }

    /// Records the outcome, unless there is one. The caller flushes the log once it holds no lock.
    pub(super) fn finish(&self, outcome: Result<Path>) {
        let _ = self.outcome.set(outcome);
        if let Some(waker) = self.waker.take() {
            log::defer(Box::new(move || waker.wake()));
        }
        std::sync::atomic::fence(SeqCst);
        if self.has_sleepers.load(SeqCst) {
            self.ended.notify(usize::MAX);
        }
        if self.is_abandoned.load(SeqCst) {
            self.warn_of_failure();
        }
    }

    /// Takes note that nobody will look at the outcome.
    pub fn abandon(&self) {
        self.is_abandoned.store(true, SeqCst);
        std::sync::atomic::fence(SeqCst);
        self.warn_of_failure();
    }

    /// Bytes are missing and nobody would know, so this is printed whether or not logging is on.
    fn warn_of_failure(&self) {
        if let Some(Err(error)) = self.outcome().filter(|_| !self.is_cancelled.load(SeqCst))
            && !self.session.mailbox.has_warned.swap(true, SeqCst)
        {
            StandardError::print_line(&format!(
                "ignis: warning: a transfer that nobody waited for has failed: {error}"
            ));
        }
    }

    pub fn outcome(&self) -> Option<&Result<Path>> {
        self.outcome.get()
    }

    /// The outcome, after a little more work if there is none yet.
    pub fn check(&self) -> Option<&Result<Path>> {
        if self.outcome().is_none() {
            self.session.try_pass();
        }
        self.outcome()
    }

    /// The outcome, or else `waker` is woken when there is one.
    pub fn poll(&self, waker: &Waker) -> Option<&Result<Path>> {
        if self.outcome().is_none() {
            self.waker.register(waker);
            self.session.hand_over();
        }
        self.outcome()
    }

    /// Does the work on this thread for as long as it moves, and then sleeps.
    pub fn wait(&self, limit: Duration) -> Option<&Result<Path>> {
        if self.outcome().is_some() {
            return self.outcome();
        }
        let deadline = Instant::now() + limit.min(LONGEST_WAIT);
        self.session.drive(|| self.outcome().is_some(), deadline);
        while self.outcome().is_none() && Instant::now() < deadline {
            self.has_sleepers.store(true, SeqCst);
            let listener = self.ended.listen();
            if self.outcome().is_none() {
                listener.wait_deadline(deadline);
            }
        }
        self.outcome()
    }

    pub fn cancel(&self) {
        if self.outcome().is_none() && !self.is_cancelled.swap(true, SeqCst) {
            self.session.change(|initiator| initiator.cancel(self));
        }
    }
}
