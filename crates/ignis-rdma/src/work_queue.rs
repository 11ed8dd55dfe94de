//! A send queue, a receive queue or a shared receive queue, as its completion queue's request table knows it.
#![forbid(unsafe_code)]

use std::sync::Arc;

use crate::error::check_limit;
use crate::provider::{MAX_SGE, Queue, Sge};
use crate::request_table::{Liveness, Posted};
use crate::{Adapter, Buffers, Error, Refused, Result, completion_queue};

pub(crate) struct WorkQueueRef {
    pub cq: Arc<completion_queue::Core>,
    pub id: u32,
    sge_count: usize,
}

impl WorkQueueRef {
    /// `pair` is the id and the state of the queue pair, or `None` for a shared receive queue.
    pub fn new(
        adapter: &Adapter,
        cq: &Arc<completion_queue::Core>,
        (depth, sge_count): (usize, usize),
        pair: Option<(u64, Arc<Liveness>)>,
    ) -> Result<Self> {
        if !cq.adapter.is(adapter) {
            return Err(Error::invalid("the completion queue belongs to another adapter"));
        }
        let id = cq.state().requests.add_work_queue(depth, pair)?;
        Ok(Self { cq: cq.clone(), id, sge_count })
    }

    /// The provider's completion queue.
    pub fn raw_cq(&self) -> Result<Arc<dyn Queue>> {
        self.cq.state().queue.clone().ok_or_else(Error::closed)
    }

    /// Records `request` and has `post` pass it to the provider, with its tag and whether to signal it.
    /// Calls for one work queue must not overlap, so that the provider and the table see the same order.
    pub fn submit(
        &self,
        request: Posted,
        post: impl FnOnce(u64, bool, &[Sge]) -> Result<()>,
    ) -> Result<(), Refused<Buffers>> {
        let mut state = self.cq.state();
        if let Err(error) = self.check(&request.buffers).and_then(|()| state.requests.check_room(self.id)) {
            return Err(Refused { error, value: request.buffers });
        }
        let mut sges = [Sge { start: std::ptr::null_mut(), len: 0, token: 0 }; MAX_SGE];
        let count = sges.iter_mut().zip(request.buffers.sges()).map(|(place, sge)| *place = sge).count();
        let (tag, signalled) = state.requests.record(self.id, request);
        drop(state);
        post(tag, signalled, &sges[..count])
            .map_err(|error| Refused { error, value: self.cq.state().requests.retract(self.id) })
    }

    fn check(&self, buffers: &Buffers) -> Result<()> {
        if !buffers.belongs_to(&self.cq.adapter) {
            return Err(Error::invalid("the buffer is registered with another adapter"));
        }
        buffers.check_not_stale()?;
        check_limit("the number of buffers (see sge_count)", buffers.sges().count(), 0, self.sge_count)?;
        let limit = self.cq.adapter.capabilities().max_transfer_bytes;
        check_limit("the request's size in bytes", buffers.total_len(), 0, limit)
    }

    /// Completes what is left as flushed. Unless the device has `stopped`, the buffers are leaked.
    pub fn flush(&self, stopped: bool) {
        self.cq.state().requests.flush(self.id, stopped);
        self.cq.waiters.wake_all();
    }
}

impl Drop for WorkQueueRef {
    fn drop(&mut self) {
        let mut state = self.cq.state();
        state.pairs.remove(&self.id);
        state.requests.remove_work_queue(self.id);
    }
}
