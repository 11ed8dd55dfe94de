//! A queue pair: posting to it and destroying it.

use std::net::SocketAddr;
use std::sync::Arc;

use ignis_nd_sys::{self as nd, IND2QueuePair};
use windows_core::{IUnknown, Interface};

use super::attempt::NdAttempt;
use super::connection::Connection;
use super::device::NdDevice;
use super::loader::create;
use super::queue::NdQueue;
use super::shared_queue::NdSharedQueue;
use super::status::{check, number_to_token};
use crate::provider::{
    self, Attempt, ConnectRequest, MAX_SGE, Pair, PairConfig, Setup, Sge, Verb, WorkRequest,
};
use crate::{Error, ErrorKind, QueuePairOptions, Result};

pub struct NdPair {
    pair: IND2QueuePair,
    connection: Arc<Connection>,
    number: u32,
    shared_queue: Option<Arc<NdSharedQueue>>,
    _queues: [Arc<NdQueue>; 2],
}

impl NdPair {
    pub fn new(device: NdDevice, config: PairConfig) -> Result<Self> {
        let PairConfig { queues, shared_queue, number, options, liveness } = config;
        let shared_queue = shared_queue.map(provider::downcast_shared_queue::<NdSharedQueue>);
        let [send, receive] = queues.map(provider::downcast_queue::<NdQueue>);
        let QueuePairOptions { send_depth, recv_depth, sge_count, inline_bytes, read_limit, .. } = options;
        let [sends, receives, sges, inline] =
            [send_depth, recv_depth, sge_count, inline_bytes].map(|it| it as u32);
        let (adapter, context) = (device.reactor.adapter(), number as usize);
        let (send_cq, recv_cq) = (send.queue.as_raw(), receive.queue.as_raw());
        // SAFETY: `create` passes valid pointers, and the queues are this adapter's.
        let pair: IND2QueuePair = unsafe {
            match shared_queue.as_ref().map(|shared| shared.queue.as_raw()) {
                None => create("CreateQueuePair", |iid, out| {
                    adapter.CreateQueuePair(
                        iid, recv_cq, send_cq, context, receives, sends, sges, sges, inline, out,
                    )
                }),
                Some(shared) => create("CreateQueuePairWithSrq", |iid, out| {
                    adapter.CreateQueuePairWithSrq(
                        iid, recv_cq, send_cq, shared, context, sends, sges, inline, out,
                    )
                }),
            }
        }?;
        let connection = Arc::new(Connection::new(device, pair.clone(), read_limit as u32, liveness));
        Ok(Self { pair, connection, number, shared_queue, _queues: [send, receive] })
    }
}

/// Gives up a reference, and returns whether it was the last.
pub fn release(object: IUnknown) -> bool {
    let release = object.vtable().Release;
    // SAFETY: `into_raw` hands over the reference that is released.
    unsafe { release(object.into_raw()) == 0 }
}

pub fn list(sges: &[Sge]) -> [nd::Sge; MAX_SGE] {
    let mut list = [nd::Sge::default(); MAX_SGE];
    for (entry, &Sge { start, len, token }) in list.iter_mut().zip(sges) {
        *entry = nd::Sge { buffer: start.cast(), buffer_length: len, memory_region_token: token };
    }
    list
}

impl Pair for NdPair {
    fn number(&self) -> u32 {
        self.number
    }

    fn connect(&self, peer: SocketAddr, setup: Setup) -> Result<Box<dyn Attempt>> {
        Ok(Box::new(NdAttempt::connect(&self.connection, peer, setup)?))
    }

    fn accept(&self, request: Box<dyn ConnectRequest>, setup: Setup) -> Result<Box<dyn Attempt>> {
        Ok(Box::new(NdAttempt::accept(&self.connection, *provider::downcast_request(request), setup)?))
    }

    unsafe fn post(&self, work: &WorkRequest) -> Result<()> {
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        let flags = flag(!work.signalled, nd::ND_OP_FLAG_SILENT_SUCCESS)
            | flag(work.fenced, nd::ND_OP_FLAG_READ_FENCE)
            | flag(work.inline, nd::ND_OP_FLAG_INLINE);
        let list = list(work.sges);
        let (tag, sges, count) = (work.tag as usize, list.as_ptr(), work.sges.len() as u32);
        // SAFETY: the caller keeps the memory valid until completion. The provider copies the list.
        unsafe {
            match work.verb {
                Verb::Send => check("Send", self.pair.Send(tag, sges, count, flags)),
                Verb::Write(to) => {
                    let token = number_to_token(to.token);
                    check("Write", self.pair.Write(tag, sges, count, to.address, token, flags))
                }
                Verb::Read(from) => {
                    let token = number_to_token(from.token);
                    check("Read", self.pair.Read(tag, sges, count, from.address, token, flags))
                }
                Verb::FetchAdd { .. } | Verb::CompareSwap { .. } => {
                    Err(Error::new(ErrorKind::Unsupported, "NetworkDirect has no atomics"))
                }
            }
        }
    }

    unsafe fn receive(&self, tag: u64, sges: &[Sge]) -> Result<()> {
        // SAFETY: the caller keeps the memory valid until completion. The provider copies the list.
        check("Receive", unsafe { self.pair.Receive(tag as usize, list(sges).as_ptr(), sges.len() as u32) })
    }

    fn disconnect(&self) {
        self.connection.end();
    }

    fn destroy(self: Box<Self>, drained: bool) -> Result<()> {
        self.connection.release();
        let is_gone = release(self.pair.into());
        if !is_gone {
            // The pair may still be filling a shared receive, so that queue must keep its memory.
            std::mem::forget(self.shared_queue);
        }
        if drained || is_gone {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Provider, "the provider neither flushed nor destroyed it"))
    }
}
