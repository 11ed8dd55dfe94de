use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};

use crate::adapter::{Child, Stage};
use crate::error::check_limit;
use crate::provider::SharedQueue;
use crate::request_table::Posted;
use crate::work_queue::WorkQueueRef;
use crate::{
    Adapter, Buffers, CompletionQueue, Error, ErrorKind, QueuePair, QueuePairOptions, Refused, Result, lock,
    queue_pair, run_unlocked,
};

/// Receives that many queue pairs draw on, so that a server need not keep buffers for each idle connection.
///
/// A message takes the oldest receive, and [`Completion::queue_pair`](crate::Completion::queue_pair) says where it
/// arrived. While the queue is empty, a message waits. A queue pair that ends leaves the other receives posted.
///
/// Its queue pairs keep it open. Once it and they have all been dropped, its receives complete as flushed.
pub struct SharedReceiveQueue(Arc<Core>);

pub(crate) struct Core {
    /// This is locked through a post.
    state: Mutex<State>,
    /// Whether one of its queue pairs would not stop, and may still fill a receive.
    pub has_stuck_pair: AtomicBool,
    closing: Mutex<()>,
    depth: usize,
    pub receives: WorkQueueRef,
}

struct State {
    queue: Option<Arc<dyn SharedQueue>>,
    pairs: Vec<Weak<queue_pair::Core>>,
}

impl Adapter {
    /// Makes a queue for `depth` receives of up to `sge_count` buffers each, which complete in `cq`.
    /// Needs a [`max_shared_receive_depth`](crate::Capabilities::max_shared_receive_depth) above 0.
    pub fn create_shared_receive_queue(
        &self,
        cq: &CompletionQueue,
        depth: usize,
        sge_count: usize,
    ) -> Result<SharedReceiveQueue> {
        let created = self.adopt(Stage::SharedReceiveQueue, |device| {
            let limits = self.capabilities();
            if limits.max_shared_receive_depth == 0 {
                let message = "the adapter has none; post receives to each queue pair instead";
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            check_limit("the depth", depth, 1, limits.max_shared_receive_depth)?;
            check_limit("sge_count", sge_count, 1, limits.max_sge)?;
            let receives = WorkQueueRef::new(self, &cq.0, (depth, sge_count), None)?;
            let queue = Some(device.create_shared_queue(depth, sge_count)?);
            let (state, (has_stuck_pair, closing)) = (State { queue, pairs: Vec::new() }, Default::default());
            Ok(Arc::new(Core { state: Mutex::new(state), has_stuck_pair, closing, depth, receives }))
        });
        created.map(SharedReceiveQueue).map_err(|error| error.context("cannot create a shared receive queue"))
    }
}

impl SharedReceiveQueue {
    /// How many receives may be outstanding.
    pub fn depth(&self) -> usize {
        self.0.depth
    }

    /// Makes an unconnected queue pair that receives from this queue. It has no receive queue of its own, so
    /// the `recv_depth` of the options is not used.
    pub fn create_queue_pair(
        &self,
        send_cq: &CompletionQueue,
        options: QueuePairOptions,
    ) -> Result<QueuePair> {
        let core = &self.0;
        QueuePair::create(core.adapter(), |device| {
            let mut state = lock(&core.state);
            let shared = Some((core.clone(), state.queue.clone().ok_or_else(flushed)?));
            let cqs = [&send_cq.0, &core.receives.cq];
            let pair = queue_pair::Core::new(core.adapter(), device, cqs, options.recv_depth(1), shared)?;
            if state.pairs.len() == state.pairs.capacity() {
                state.pairs.retain(|pair| pair.strong_count() > 0);
            }
            state.pairs.push(Arc::downgrade(&pair));
            Ok(pair)
        })
    }

    /// Posts a receive for the next send on any of the queue pairs. The queue owns the buffers until it completes.
    pub fn receive(&self, into: impl Into<Buffers>, id: u64) -> Result<(), Refused<Buffers>> {
        let request = Posted::receive(into.into(), id);
        if let Err(error) = self.0.adapter().check_process() {
            return Err(Refused { error, value: request.buffers });
        }
        let state = lock(&self.0.state);
        let Some(queue) = &state.queue else {
            return Err(Refused { error: flushed(), value: request.buffers });
        };
        // SAFETY: the request table keeps the buffers until the receive completes or the queue is destroyed.
        self.0.receives.submit(request, |tag, _, sges| unsafe { queue.receive(tag, sges) })
    }

    /// [Flushes](QueuePair::flush) its queue pairs, and then completes every receive that is left as flushed.
    /// The queue cannot be used afterwards.
    ///
    /// If the provider cannot stop the device, the buffers are leaked and this reports why.
    pub fn flush(&self) -> Result<()> {
        self.0.adapter().check_process()?;
        self.0.close()
    }
}

fn flushed() -> Error {
    Error::new(ErrorKind::Closed, "the shared receive queue has been flushed, or its adapter closed")
}

impl Core {
    fn adapter(&self) -> &Adapter {
        &self.receives.cq.adapter
    }
}

impl Child for Core {
    fn close(&self) -> Result<()> {
        let _one_at_a_time = lock(&self.closing);
        let State { queue, pairs } =
            std::mem::replace(&mut *lock(&self.state), State { queue: None, pairs: Vec::new() });
        let Some(queue) = queue else { return Ok(()) };
        let closed: Vec<_> = pairs.iter().filter_map(Weak::upgrade).map(|pair| pair.close()).collect();
        let destroyed = if self.has_stuck_pair.load(SeqCst) {
            std::mem::forget(queue);
            Err(Error::new(ErrorKind::Provider, "one of its queue pairs would not stop"))
        } else {
            queue.destroy()
        };
        self.receives.flush(destroyed.is_ok());
        let destroyed =
            destroyed.map_err(|error| error.context("leaking the buffers of a shared receive queue"));
        closed.into_iter().chain([destroyed]).collect()
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            run_unlocked(move || tracing::error!("{error}"));
        }
    }
}

impl Drop for SharedReceiveQueue {
    fn drop(&mut self) {
        self.0.adapter().leak_if_inherited(&self.0);
    }
}

impl fmt::Debug for SharedReceiveQueue {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("SharedReceiveQueue").field("depth", &self.0.depth).finish()
    }
}
