//! A receive queue that several queue pairs draw on.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crate::error::require;
use crate::request::{Data, Occupancy, Receive};
use crate::{Access, Callback, Device, Error, MAX_QUEUE_DEPTH, MAX_SGE, ReadyCallbacks, Result, Sge, lock};

/// A receive queue for several queue pairs. While it is empty, a Send waits instead of failing. Dropping it
/// cancels its notifications; its queue pairs go on using what was posted.
pub struct SharedReceiveQueue {
    pub(crate) shared: Arc<SharedReceives>,
    device: Device,
    max_sge: usize,
}

#[derive(Default)]
pub(crate) struct SharedReceives {
    state: Mutex<State>,
    pub occupancy: Occupancy,
}

#[derive(Default)]
struct State {
    receives: VecDeque<Receive>,
    depth: usize,
    threshold: usize,
    waiters: Vec<Callback>,
    /// Whether a connection has found the queue empty, and waits for the next post.
    missed: bool,
}

impl State {
    fn trigger(&mut self, callbacks: &mut ReadyCallbacks) {
        if self.receives.len() < self.threshold {
            callbacks.succeed_all(&mut self.waiters);
        }
    }
}

impl SharedReceives {
    pub fn take(&self, callbacks: &mut ReadyCallbacks) -> Option<Receive> {
        let mut state = lock(&self.state);
        let receive = state.receives.pop_front();
        state.missed |= receive.is_none();
        state.trigger(callbacks);
        receive
    }

    /// Whether no Receive is posted. If none is, the next post wakes the progress thread.
    pub fn is_empty(&self) -> bool {
        let mut state = lock(&self.state);
        state.missed |= state.receives.is_empty();
        state.receives.is_empty()
    }
}

impl Device {
    /// Makes a queue of `depth` Receives, which notifies when fewer than `threshold` are posted.
    pub fn create_shared_receive_queue(
        &self,
        depth: usize,
        max_sge: usize,
        threshold: usize,
    ) -> Result<SharedReceiveQueue> {
        require(max_sge <= MAX_SGE, "number of scatter/gather entries")?;
        let queue = SharedReceiveQueue { shared: Arc::default(), device: self.clone(), max_sge };
        queue.modify(Some(depth), Some(threshold))?;
        Ok(queue)
    }
}

impl SharedReceiveQueue {
    /// Posts a Receive. It completes on the queue pair whose message fills it.
    ///
    /// # Safety
    /// The memory stays writable, and free of Rust references, until the completion is polled or
    /// every queue pair that uses this queue has ended.
    pub unsafe fn receive(&self, context: u64, sges: &[Sge]) -> Result<()> {
        let (data, allowed) = Data::list(sges, self.max_sge, self.device.grants(), Access::LOCAL_WRITE)?;
        let mut state = lock(&self.shared.state);
        self.shared.occupancy.take(state.depth)?;
        state.receives.push_back(Receive { context, data, allowed });
        if std::mem::take(&mut state.missed) {
            self.device.progress().wake();
        }
        Ok(())
    }

    /// Changes the depth, the threshold or both. `Busy` if more Receives than the depth are out.
    pub fn modify(&self, depth: Option<usize>, threshold: Option<usize>) -> Result<()> {
        self.update(|state| {
            let depth = depth.unwrap_or(state.depth);
            require((1..=MAX_QUEUE_DEPTH).contains(&depth), "shared receive queue depth")?;
            if depth < self.shared.occupancy.get() {
                return Err(Error::Busy);
            }
            (state.depth, state.threshold) = (depth, threshold.unwrap_or(state.threshold));
            Ok(())
        })
    }

    /// Calls back once, as soon as fewer Receives than the threshold are posted.
    pub fn notify(&self, callback: Callback) {
        self.update(|state| state.waiters.push(callback));
    }

    /// Ends pending notifications with `Cancelled`.
    pub fn cancel(&self) {
        let waiters = std::mem::take(&mut lock(&self.shared.state).waiters);
        crate::cancel_all(waiters);
    }

    fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut callbacks = ReadyCallbacks::default();
        let mut state = lock(&self.shared.state);
        let result = change(&mut state);
        state.trigger(&mut callbacks);
        drop(state);
        callbacks.run();
        result
    }
}

impl Drop for SharedReceiveQueue {
    fn drop(&mut self) {
        self.cancel();
    }
}
