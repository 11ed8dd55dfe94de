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
use super::status::{check, number_to_token};
use crate::provider::{
    self, Attempt, ConnectRequest, MAX_SGE, Pair, PairConfig, Setup, Sge, Verb, WorkRequest,
};
use crate::{Error, ErrorKind, QueuePairOptions, Result};

pub struct NdPair {
    pair: IND2QueuePair,
    connection: Arc<Connection>,
    _queues: [Arc<NdQueue>; 2],
}

impl NdPair {
    pub fn new(device: NdDevice, PairConfig { queues, options, liveness }: PairConfig) -> Result<Self> {
        let [send, receive] = queues.map(provider::downcast_queue::<NdQueue>);
        let QueuePairOptions { send_depth, recv_depth, sge_count, inline_bytes, read_limit, .. } = options;
        // SAFETY: `create` passes valid pointers, and the queues are this adapter's.
        let pair: IND2QueuePair = create("CreateQueuePair", |iid, out| unsafe {
            device.reactor.adapter().CreateQueuePair(
                iid,
                receive.queue.as_raw(),
                send.queue.as_raw(),
                0,
                recv_depth as u32,
                send_depth as u32,
                sge_count as u32,
                sge_count as u32,
                inline_bytes as u32,
                out,
            )
        })?;
        let connection = Arc::new(Connection::new(device, pair.clone(), read_limit as u32, liveness));
        Ok(Self { pair, connection, _queues: [send, receive] })
    }
}

fn list(sges: &[Sge]) -> [nd::Sge; MAX_SGE] {
    let mut list = [nd::Sge::default(); MAX_SGE];
    for (entry, &Sge { start, len, token }) in list.iter_mut().zip(sges) {
        *entry = nd::Sge { buffer: start.cast(), buffer_length: len, memory_region_token: token };
    }
    list
}

impl Pair for NdPair {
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
        let pair = IUnknown::from(self.pair);
        let release = pair.vtable().Release;
        // SAFETY: this gives up our last reference.
        let is_gone = unsafe { release(pair.into_raw()) } == 0;
        if drained || is_gone {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Provider, "the provider neither flushed nor destroyed it"))
    }
}
