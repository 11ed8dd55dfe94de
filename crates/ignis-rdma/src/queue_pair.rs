use std::fmt;
use std::future::poll_fn;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, RwLock};
use std::task::Poll;
use std::time::{Duration, Instant};

use crate::adapter::{Child, Stage};
use crate::provider::{Attempt, Device, Pair, PairConfig, Sge, SharedQueue, Verb, WorkRequest};
use crate::request_table::{Liveness, Posted};
use crate::work_queue::WorkQueueRef;
use crate::{
    Adapter, Buffers, CompletionQueue, Error, ErrorKind, Guard, Operation, QueuePairOptions, Refused,
    RemoteRegion, Request, Result, completion_queue, lock, run_unlocked, shared_receive_queue,
};

/// How long a flush waits for the provider's completions before it destroys the queue pair anyway.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(if cfg!(test) { 0 } else { 2 });

/// One end of a reliable connection: a send queue and a receive queue, each completing in order.
///
/// No post blocks. A refused post hands its buffers back and leaves the queue pair usable; a failed
/// completion ends the connection. Dropping it [flushes](Self::flush) it.
pub struct QueuePair(pub(crate) Arc<Core>);

pub(crate) struct Core {
    id: u64,
    options: QueuePairOptions,
    send: WorkQueueRef,
    receive: WorkQueueRef,
    shared: Option<Arc<shared_receive_queue::Core>>,
    pub liveness: Arc<Liveness>,
    pair: RwLock<Option<Box<dyn Pair>>>,
    /// This is locked through a post, so that the provider and the request table see the same order.
    phase: Mutex<Phase>,
    /// This is kept here, not in its future, so that a flush can end it while nobody polls.
    attempt: Mutex<Option<Box<dyn Attempt>>>,
    pub adapter: Adapter,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    New,
    Connecting,
    Connected,
}

impl Adapter {
    /// Makes an unconnected queue pair. The two completion queues may be the same one.
    pub fn create_queue_pair(
        &self,
        send_cq: &CompletionQueue,
        recv_cq: &CompletionQueue,
        options: QueuePairOptions,
    ) -> Result<QueuePair> {
        QueuePair::create(self, |device| Core::new(self, device, [&send_cq.0, &recv_cq.0], options, None))
    }
}

impl QueuePair {
    pub(crate) fn create(
        adapter: &Adapter,
        make: impl FnOnce(&dyn Device) -> Result<Arc<Core>>,
    ) -> Result<Self> {
        let created = adapter.adopt(Stage::QueuePair, make);
        created.map(Self).map_err(|error| error.context("cannot create a queue pair"))
    }

    /// A number that no other queue pair of this process ever has. Its completions carry it.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Posts a receive for the peer's next send. It may be posted before connecting, and must be
    /// posted before that send arrives. It is refused if the queue pair has a shared receive queue.
    pub fn receive(&self, into: impl Into<Buffers>, id: u64) -> Result<(), Refused<Buffers>> {
        let request = Posted::receive(into.into(), id);
        if self.0.shared.is_some() {
            let error = Error::invalid("this queue pair has a shared receive queue; post the receive there");
            return Err(Refused { error, value: request.buffers });
        }
        // SAFETY: the request table keeps the buffers until the receive completes or the pair is destroyed.
        self.0.submit(&self.0.receive, request, |pair, tag, _, sges| unsafe { pair.receive(tag, sges) })
    }

    /// Posts [`Request::send`].
    pub fn send(&self, from: impl Into<Buffers>, id: u64) -> Result<(), Refused<Buffers>> {
        self.post(Request::send(from).id(id))
    }

    /// Posts [`Request::write`].
    pub fn write(&self, from: impl Into<Buffers>, to: RemoteRegion, id: u64) -> Result<(), Refused<Buffers>> {
        self.post(Request::write(from, to).id(id))
    }

    /// Posts [`Request::read`].
    pub fn read(
        &self,
        into: impl Into<Buffers>,
        from: RemoteRegion,
        id: u64,
    ) -> Result<(), Refused<Buffers>> {
        self.post(Request::read(into, from).id(id))
    }

    /// Posts to the send queue, which owns the request's buffers until it completes.
    pub fn post(&self, request: Request) -> Result<(), Refused<Buffers>> {
        if let Err(error) = request.check(&self.0.options, self.0.adapter.capabilities()) {
            return Err(Refused { error, value: request.buffers });
        }
        let (operation, len) = (request.operation(), request.len());
        let Request { verb, buffers, inline, id, immediate, signalled, fenced, .. } = request;
        let inline = inline.filter(|bytes| !bytes.is_empty());
        let inline =
            inline.map(|bytes| [Sge { start: bytes.as_ptr().cast_mut(), len: len as u32, token: 0 }]);
        let request = Posted { id, operation, len, buffers, wants_completion: signalled };
        self.0.submit(&self.0.send, request, |pair, tag, signalled, sges| {
            let sges = inline.as_ref().map_or(sges, |sges| sges);
            // SAFETY: inline bytes outlive this call, and the request table keeps the buffers until
            // completion.
            unsafe {
                pair.post(&WorkRequest {
                    tag,
                    verb,
                    sges,
                    immediate,
                    inline: inline.is_some(),
                    signalled,
                    fenced,
                })
            }
        })
    }

    /// Takes back the buffers of the oldest unsignalled request that is known to have succeeded.
    pub fn reclaim(&self) -> Option<Buffers> {
        self.0.send.cq.state().requests.reclaim(self.0.send.id)
    }

    /// The most bytes in an inline request.
    pub fn inline_bytes(&self) -> usize {
        self.0.options.inline_bytes
    }

    /// Ends the connection for good, and tells the peer. Outstanding requests soon complete as flushed.
    pub fn disconnect(&self) {
        if self.0.adapter.check_process().is_ok() {
            self.0.liveness.explain();
            self.0.end_connection();
        }
    }

    /// Disconnects, and blocks until every buffer is in a completion or in [`reclaim`](Self::reclaim).
    /// It needs nothing from the peer.
    ///
    /// If the provider cannot stop the device, the buffers are leaked and this reports why.
    pub fn flush(&self) -> Result<()> {
        self.0.adapter.check_process()?;
        self.0.close()
    }

    /// Whether the queue pair has been connected, and the connection is not known to have ended.
    pub fn is_connected(&self) -> bool {
        *lock(&self.0.phase) == Phase::Connected && !self.0.liveness.has_ended()
    }

    /// Blocks until the connection has ended, by either side or by a failure. `None` waits without a limit.
    pub fn wait_disconnected(&self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        self.0.adapter.check_process()?;
        let liveness = &self.0.liveness;
        let ended = liveness.waiters.wait_for(timeout.into(), || liveness.has_ended().then_some(()));
        ended.ok_or_else(|| Error::new(ErrorKind::TimedOut, "the connection has not ended"))
    }

    /// [`wait_disconnected`](Self::wait_disconnected), on any executor.
    pub async fn disconnected(&self) {
        let ended = poll_fn(|context| {
            self.0.liveness.waiters.register(context.waker());
            if self.0.liveness.has_ended() { Poll::Ready(()) } else { Poll::Pending }
        });
        ended.await;
    }
}

impl Core {
    /// `cqs` are the completion queues of the send queue and of the receive queue.
    pub fn new(
        adapter: &Adapter,
        device: &dyn Device,
        cqs: [&Arc<completion_queue::Core>; 2],
        options: QueuePairOptions,
        shared: Option<(Arc<shared_receive_queue::Core>, Arc<dyn SharedQueue>)>,
    ) -> Result<Arc<Self>> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let options = options.within(adapter.capabilities())?;
        let (id, liveness) = (NEXT_ID.fetch_add(1, SeqCst), Arc::<Liveness>::default());
        let add = |cq, depth| {
            WorkQueueRef::new(adapter, cq, (depth, options.sge_count), Some((id, liveness.clone())))
        };
        let (send, receive) = (add(cqs[0], options.send_depth)?, add(cqs[1], options.recv_depth)?);
        let (queues, (shared, shared_queue)) = ([send.raw_cq()?, receive.raw_cq()?], shared.unzip());
        let config =
            PairConfig { queues, shared_queue, number: receive.id, options, liveness: liveness.clone() };
        let pair = device.create_pair(config)?;
        if shared.is_some() {
            receive.cq.state().requests.add_sharer(pair.number(), receive.id);
        }
        let (adapter, pair) = (adapter.clone(), RwLock::new(Some(pair)));
        let (phase, attempt) = (Mutex::new(Phase::New), Mutex::default());
        let core =
            Arc::new(Self { id, adapter, options, send, receive, shared, liveness, pair, phase, attempt });
        for wq in [&core.send, &core.receive] {
            wq.cq.state().pairs.insert(wq.id, Arc::downgrade(&core));
        }
        Ok(core)
    }

    fn ended(&self) -> Error {
        if self.adapter.is_closed() {
            return Error::closed();
        }
        Error::new(ErrorKind::Disconnected, "the connection has ended; make a new queue pair")
    }

    /// Begins a connect or an accept.
    pub fn begin_attempt(
        &self,
        adapter: &Adapter,
        begin: impl FnOnce(&dyn Pair) -> Result<Box<dyn Attempt>>,
    ) -> Result<()> {
        self.adapter.check_process()?;
        if !adapter.is(&self.adapter) {
            return Err(Error::invalid("the queue pair belongs to another adapter"));
        }
        let pair = Guard::new(self.pair.read());
        let pair = pair.as_deref().filter(|_| !self.liveness.has_ended()).ok_or_else(|| self.ended())?;
        match &mut *lock(&self.phase) {
            phase @ Phase::New => *phase = Phase::Connecting,
            _ => return Err(Error::invalid("the queue pair is connected or connecting already")),
        }
        let attempt = begin(pair).inspect_err(|_| *lock(&self.phase) = Phase::New)?;
        *lock(&self.attempt) = Some(attempt);
        Ok(())
    }

    /// The outcome of the attempt, once it has one.
    pub fn advance_attempt(&self) -> Option<Result<Vec<u8>>> {
        let mut slot = lock(&self.attempt);
        let Some(attempt) = slot.as_mut() else { return Some(Err(self.ended())) };
        let outcome = attempt.advance().transpose()?;
        *slot = None;
        *lock(&self.phase) = if outcome.is_ok() { Phase::Connected } else { Phase::New };
        Some(outcome)
    }

    pub fn abandon_attempt(&self) {
        self.liveness.explain();
        self.end_connection();
        *lock(&self.attempt) = None;
    }

    /// Records `request` and has `post` pass it to the provider, with its tag and whether to signal it.
    fn submit(
        &self,
        wq: &WorkQueueRef,
        request: Posted,
        post: impl FnOnce(&dyn Pair, u64, bool, &[Sge]) -> Result<()>,
    ) -> Result<(), Refused<Buffers>> {
        if let Err(error) = self.adapter.check_process() {
            return Err(Refused { error, value: request.buffers });
        }
        let pair = Guard::new(self.pair.read());
        let phase = lock(&self.phase);
        let Some(pair) = pair.as_deref().filter(|_| !self.liveness.has_ended()) else {
            return Err(Refused { error: self.ended(), value: request.buffers });
        };
        if request.operation != Operation::Receive && *phase != Phase::Connected {
            let error = Error::new(ErrorKind::NotConnected, "only receives can be posted before connecting");
            return Err(Refused { error, value: request.buffers });
        }
        wq.submit(request, |tag, signalled, sges| {
            let posted = post(pair, tag, signalled, sges);
            posted.map_err(|error| if self.liveness.has_ended() { self.ended() } else { error })
        })
    }

    pub fn end_connection(&self) {
        self.liveness.end();
        // If the lock is taken, another thread is destroying the pair and disconnects it.
        if let Ok(slot) = self.pair.try_read()
            && let Some(pair) = Guard::new(Ok(slot)).as_deref()
        {
            pair.disconnect();
        }
    }

    /// Collects completions until none is awaited, or time is up. Returns whether no request is left.
    fn drain(&self, pair: &dyn Pair) -> bool {
        let _flush_slot = lock(&self.send.cq.flush_slot);
        let marker = self.send.cq.state().requests.record_marker(self.send.id);
        if let Some(tag) = marker {
            let marker = WorkRequest {
                tag,
                verb: Verb::Send,
                sges: &[],
                immediate: None,
                inline: false,
                signalled: true,
                fenced: false,
            };
            // SAFETY: the marker names no memory.
            if unsafe { pair.post(&marker) }.is_err() {
                self.send.cq.state().requests.retract(self.send.id);
            }
        }
        let (deadline, mut failed) = (Instant::now() + DRAIN_TIMEOUT, Vec::new());
        let drained = [&self.send, &self.receive].map(|wq| {
            loop {
                let mut state = wq.cq.state();
                let collected = state.collect(&mut failed);
                if !state.requests.awaits(wq.id) || collected.is_err() || Instant::now() >= deadline {
                    break state.requests.is_empty(wq.id);
                }
                drop(state);
                std::thread::sleep(Duration::from_micros(100));
            }
        });
        completion_queue::end_connections(failed);
        drained == [true; 2]
    }

    /// Destroys a pair that has a shared receive queue, and collects the receives that it took.
    fn destroy_sharer(
        &self,
        pair: Box<dyn Pair>,
        drained: bool,
        shared: &shared_receive_queue::Core,
    ) -> Result<()> {
        let (cq, number, mut failed) = (&self.receive.cq, pair.number(), Vec::new());
        // Verbs discards the completions of a pair that it destroys, and NetworkDirect may add some.
        pair.release_shared_receives();
        cq.state().collect_all(&mut failed);
        let destroyed = pair.destroy(drained);
        shared.has_stuck_pair.fetch_or(destroyed.is_err(), SeqCst);
        let mut state = cq.state();
        state.collect_all(&mut failed);
        state.requests.remove_sharer(number, self.receive.id);
        drop(state);
        completion_queue::end_connections(failed);
        destroyed
    }
}

impl Child for Core {
    fn close(&self) -> Result<()> {
        self.liveness.explain();
        self.end_connection();
        let mut slot = Guard::new(self.pair.write());
        let Some(pair) = slot.take() else { return Ok(()) };
        pair.disconnect();
        *lock(&self.attempt) = None;
        let drained = self.drain(&*pair);
        let destroyed = match &self.shared {
            Some(shared) => self.destroy_sharer(pair, drained, shared),
            None => pair.destroy(drained),
        };
        self.send.flush(destroyed.is_ok());
        self.receive.flush(destroyed.is_ok());
        destroyed.map_err(|error| error.context("leaking the buffers of a queue pair that would not stop"))
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if !self.0.adapter.leak_if_inherited(&self.0)
            && let Err(error) = self.0.close()
        {
            run_unlocked(move || tracing::error!("{error}"));
        }
    }
}

impl fmt::Debug for QueuePair {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("QueuePair")
            .field("connected", &self.is_connected())
            .field("options", &self.0.options)
            .finish()
    }
}
