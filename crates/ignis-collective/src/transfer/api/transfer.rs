#![forbid(unsafe_code)]

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use super::Agent;
use crate::Result;
use crate::transfer::Path;
use crate::transfer::completion::Completion;

/// A read or a write, which moves without being waited for. Wait for it, poll it, await it or cancel it.
///
/// Its outcome is the path that carried it. Dropping it lets it run on, and a failure is then printed as a warning.
/// If it fails in mid-course, the bytes of
/// its pieces at the destination are undefined.
#[must_use = "only the transfer says whether the bytes have arrived"]
pub struct Transfer {
    completion: Arc<Completion>,
    /// Whether a failure needs no warning, because the user has been given it.
    is_seen: AtomicBool,
    agent: Agent,
}

impl Transfer {
    pub(super) fn new(agent: &Agent, completion: Arc<Completion>, is_seen: bool) -> Self {
        Self { completion, is_seen: is_seen.into(), agent: agent.clone() }
    }

    fn outcome(&self, get: impl FnOnce(&Completion) -> Option<&Result<Path>>) -> Option<Result<Path>> {
        match self.agent.state().check_process() {
            Ok(()) => get(&self.completion).cloned().inspect(|_| self.is_seen.store(true, Relaxed)),
            Err(error) => Some(Err(error)),
        }
    }

    /// Whether it has ended, so that `wait` would return at once.
    pub fn is_done(&self) -> bool {
        self.agent.state().is_inherited() || self.completion.check().is_some()
    }

    /// Blocks until it has ended. A peer that is lost ends it, and so does `IGNIS_TIMEOUT` without any progress.
    pub fn wait(&self) -> Result<Path> {
        self.wait_timeout(Duration::MAX).expect("the wait has no limit")
    }

    /// As [`wait`](Self::wait). If `timeout` passes first, this gives `None` and the transfer runs on.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<Path>> {
        self.outcome(|completion| completion.wait(timeout))
    }

    /// Has it end within a fraction of a second, with [`Cancelled`](crate::ErrorKind::Cancelled) unless it was too late.
    pub fn cancel(&self) {
        if !self.agent.state().is_inherited() {
            self.completion.cancel();
        }
    }

    /// For hand-written futures. Only the latest context is woken.
    pub fn poll_outcome(&self, context: &mut Context<'_>) -> Poll<Result<Path>> {
        self.outcome(|completion| completion.poll(context.waker())).map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if !*self.is_seen.get_mut() && !self.agent.state().is_inherited() {
            self.completion.abandon();
        }
    }
}

impl Future for Transfer {
    type Output = Result<Path>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_outcome(context)
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Transfer").field("outcome", &self.completion.outcome()).finish()
    }
}
