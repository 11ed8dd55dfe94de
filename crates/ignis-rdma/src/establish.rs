//! A connect or an accept that is under way. The blocking calls and the futures both wait on it.
#![forbid(unsafe_code)]

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use crate::provider::{Attempt, Pair};
use crate::{Adapter, Result, queue_pair};

/// Dropping this before its outcome disconnects the queue pair, since the peer may count it as connected.
pub(crate) struct Establishing {
    pair: Arc<queue_pair::Core>,
    is_over: bool,
}

impl Establishing {
    pub fn begin(
        pair: &Arc<queue_pair::Core>,
        adapter: &Adapter,
        begin: impl FnOnce(&dyn Pair) -> Result<Box<dyn Attempt>>,
    ) -> Result<Self> {
        pair.begin_attempt(adapter, begin)?;
        Ok(Self { pair: pair.clone(), is_over: false })
    }

    /// Blocks for the peer's private data.
    pub fn wait(mut self) -> Result<Vec<u8>> {
        let liveness = self.pair.liveness.clone();
        liveness.waiters.wait_for(None, || self.advance()).expect("the wait has no timeout")
    }

    /// [`wait`](Self::wait), on any executor.
    pub async fn finished(mut self) -> Result<Vec<u8>> {
        let finished = poll_fn(|context| {
            self.pair.adapter.check_process()?;
            self.pair.liveness.waiters.register(context.waker());
            self.advance().map_or(Poll::Pending, Poll::Ready)
        });
        finished.await
    }

    fn advance(&mut self) -> Option<Result<Vec<u8>>> {
        let outcome = self.pair.advance_attempt();
        self.is_over = outcome.is_some();
        outcome
    }
}

impl Drop for Establishing {
    fn drop(&mut self) {
        if !self.pair.adapter.leak_if_inherited(&self.pair) && !self.is_over {
            self.pair.abandon_attempt();
        }
    }
}
