//! A session's queue pair, and the one-sided requests that the initiator posts on it.

#![forbid(unsafe_code)]

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use ignis_rdma::{
    Access, Completion, CompletionQueue, ForeignRegion, MemoryRegion, Provider, QueuePair, RemoteRegion,
    Request, Result, UnforkedMemory,
};

use super::STEP;
use super::pieces::{Pieces, Position};
use super::place::Place;
use super::wire::Invitation;
use crate::base::random;
use crate::transport::OneSided;

/// The most requests in flight, and their most bytes. A recall waits for them.
const DEPTH: usize = 128;
const WINDOW: usize = 8 << 20;
const SCRATCH_BYTES: usize = 8;
/// How long a connect may take where TCP can stand in.
const CONNECT_WITHIN: Duration = Duration::from_secs(5);

pub type Pending<T> = Pin<Box<dyn Future<Output = Result<T>> + Send>>;

/// An agent's adapter.
pub struct Rdma {
    one_sided: OneSided,
    scratch: MemoryRegion<UnforkedMemory>,
}

impl Rdma {
    pub fn new(one_sided: OneSided) -> Result<Self> {
        let (memory, access) =
            (UnforkedMemory::new(SCRATCH_BYTES)?, Access::REMOTE_READ | Access::REMOTE_WRITE);
        Ok(Self { scratch: one_sided.adapter.register_memory(memory, access)?, one_sided })
    }

    pub fn is_required(&self) -> bool {
        self.one_sided.is_required
    }

    /// The rights with which to register memory for a ticket with `access`.
    pub fn rights(&self, place: &Place, access: super::Access) -> (&ignis_rdma::Adapter, Access) {
        let adapter = &self.one_sided.adapter;
        // On an iWARP card, the response to a read is a remote write.
        let is_iwarp = adapter.provider() == Provider::Verbs && !adapter.capabilities().write_with_immediate;
        let right = |is_given, right| if is_given { right } else { Access::LOCAL };
        let writes = access.allows(true) || is_iwarp && place.is_writable;
        (adapter, right(access.allows(false), Access::REMOTE_READ) | right(writes, Access::REMOTE_WRITE))
    }

    fn queue_pair(&self, depth: usize) -> Result<(QueuePair, CompletionQueue)> {
        let OneSided { adapter, options, .. } = &self.one_sided;
        let queue = adapter.create_completion_queue(depth + 1)?;
        Ok((adapter.create_queue_pair(&queue, &queue, options.send_depth(depth).recv_depth(1))?, queue))
    }

    /// Makes the owner's queue pair, which the result connects to whoever comes with the invitation's secret.
    pub fn invite(&self) -> Result<(Invitation, Arc<QueuePair>, Pending<()>)> {
        let (listener, queue_pair) = (self.one_sided.adapter.listen(0)?, Arc::new(self.queue_pair(1)?.0));
        let (secret, accepting) = (random(), Arc::clone(&queue_pair));
        let invitation =
            Invitation { address: listener.local_addr(), secret, scratch: self.scratch.remote()?.to_bytes() };
        let accept = async move {
            loop {
                let request = listener.next().await?;
                if request.private_data().starts_with(&secret) {
                    return request.accept_async(&accepting, &[]).await;
                }
            }
        };
        Ok((invitation, queue_pair, Box::pin(accept)))
    }

    pub fn connect(self: Arc<Self>, invitation: Invitation, peer_timeout: Duration) -> Pending<Connection> {
        let timeout = if self.is_required() { peer_timeout } else { peer_timeout.min(CONNECT_WITHIN) };
        Box::pin(async move {
            let depth = DEPTH.min(self.one_sided.adapter.capabilities().max_send_depth);
            let ((queue_pair, queue), scratch) =
                (self.queue_pair(depth)?, RemoteRegion::from_bytes(&invitation.scratch)?);
            let connector = self.one_sided.adapter.create_connector()?.timeout(timeout);
            connector.connect_async(&queue_pair, invitation.address, &invitation.secret).await?;
            let (posted, bytes, is_fenced) = (0, 0, true);
            Ok(Connection {
                queue_pair,
                queue,
                rdma: self,
                scratch,
                depth,
                posted,
                bytes,
                is_fenced,
                early: None,
            })
        })
    }
}

/// The initiator's end. Dropping it stops the adapter.
pub struct Connection {
    queue_pair: QueuePair,
    queue: CompletionQueue,
    rdma: Arc<Rdma>,
    scratch: RemoteRegion,
    depth: usize,
    /// The requests in flight, and their bytes. Each has its length as its id.
    posted: usize,
    bytes: usize,
    /// Whether a read has been posted since the last write.
    is_fenced: bool,
    /// A completion that was found while arming.
    early: Option<Result<Completion>>,
}

impl Connection {
    pub fn is_connected(&self) -> bool {
        self.queue_pair.is_connected()
    }

    /// Posts as many of the next pieces as there is room for. Returns whether there were any.
    pub fn post(
        &mut self,
        (local, remote): (&ForeignRegion, RemoteRegion),
        (pieces, position): (&Pieces, &mut Position),
        writes: bool,
    ) -> Result<bool> {
        let (longest, before) =
            (STEP.min(self.rdma.one_sided.adapter.capabilities().max_transfer_bytes), self.posted);
        while self.posted < self.depth && self.bytes < WINDOW {
            let Some(piece) = pieces.take(position, longest).next() else { break };
            let (local, remote) = (local.span(piece.local_range())?, remote.slice(piece.remote_range())?);
            let request = if writes { Request::write(local, remote) } else { Request::read(local, remote) };
            self.queue_pair.post(request.id(piece.len as u64))?;
            (self.posted, self.bytes, self.is_fenced) = (self.posted + 1, self.bytes + piece.len, !writes);
        }
        Ok(self.posted > before)
    }

    /// Returns whether all that was posted has been placed. A write completes sooner than that, so a read follows it.
    pub fn settle(&mut self) -> Result<bool> {
        if !self.is_fenced && self.posted < self.depth {
            self.queue_pair.read(self.rdma.scratch.span(..)?, self.scratch, 0)?;
            (self.posted, self.is_fenced) = (self.posted + 1, true);
        }
        Ok(self.posted == 0 && self.is_fenced)
    }

    /// Takes the completions that have come, and returns whether there were any.
    pub fn collect(&mut self) -> Result<bool> {
        let before = self.posted;
        while self.posted > 0
            && let Some(completion) =
                self.early.take().transpose()?.map_or_else(|| self.queue.poll(), |it| Ok(Some(it)))?
        {
            completion.result()?;
            (self.posted, self.bytes) = (self.posted - 1, self.bytes - completion.id() as usize);
        }
        Ok(self.posted < before)
    }

    /// Has `waker` woken by the next completion.
    pub fn arm(&mut self, waker: &Waker) {
        if self.posted > 0
            && self.early.is_none()
            && let Poll::Ready(completion) = self.queue.poll_next(&mut Context::from_waker(waker))
        {
            self.early = Some(completion);
        }
    }
}
