//! Making a queue pair and posting to it.

use std::net::SocketAddr;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use super::abi::{self, Opaque, Qp, QpAttr, QpInitAttr, RecvWr, SendWr};
use super::connection::Connection;
use super::device::Domain;
use super::library::{Owned, Shared, check, locked};
use super::queue::{RECEIVE, VerbsQueue};
use super::shared_queue::{Sharer, VerbsSharedQueue};
use crate::provider::{
    self, Attempt, ConnectRequest, MAX_SGE, Pair, PairConfig, Setup, Sge, Verb, WorkRequest,
};
use crate::{QueuePairOptions, Result, lock};

pub struct VerbsPair {
    /// A copy of the pointer, so that posting takes no lock. Only `destroy` makes it invalid.
    qp: Shared<Qp>,
    connection: Arc<Connection>,
    sharer: Option<Sharer>,
    _queues: [Arc<VerbsQueue>; 2],
    domain: Arc<Domain>,
}

pub fn attributes(send_cq: Opaque, recv_cq: Opaque, options: &QueuePairOptions) -> QpInitAttr {
    QpInitAttr {
        send_cq,
        recv_cq,
        max_send_wr: options.send_depth as u32,
        max_recv_wr: options.recv_depth as u32,
        max_send_sge: options.sge_count as u32,
        max_recv_sge: options.sge_count as u32,
        max_inline_data: options.inline_bytes as u32,
        qp_type: abi::IBV_QPT_RC,
        ..QpInitAttr::default()
    }
}

impl VerbsPair {
    pub fn new(domain: Arc<Domain>, config: PairConfig) -> Result<Self> {
        let PairConfig { queues, shared_queue, options, liveness, .. } = config;
        let shared_queue = shared_queue.map(provider::downcast_shared_queue::<VerbsSharedQueue>);
        let queues = queues.map(provider::downcast_queue::<VerbsQueue>);
        let (lib, mut attributes) =
            (domain.lib, attributes(queues[0].cq.get(), queues[1].cq.get(), &options));
        if let Some(queue) = &shared_queue {
            (attributes.srq, attributes.max_recv_wr, attributes.max_recv_sge) = (queue.srq.get(), 0, 0);
        }
        // SAFETY: the domain and the queues outlive the queue pair, which can be read if it is not null.
        let (qp, qp_num, owned) = unsafe {
            let qp = locked("ibv_create_qp", (lib.ibv_create_qp)(domain.pd.get(), &mut attributes), None)?;
            (qp, (*qp).qp_num, Owned::new(qp, lib.ibv_destroy_qp))
        };
        let (read_limit, network) = (options.read_limit as u8, options.network);
        let connection = Connection {
            lib,
            qp: Mutex::new(owned),
            id: Mutex::default(),
            liveness,
            qp_num,
            read_limit,
            has_shared_receives: shared_queue.is_some(),
            network,
        };
        // In the INIT state the queue pair takes receives. Each region still has its own rights.
        let atomic = if domain.atomics { abi::IBV_ACCESS_REMOTE_ATOMIC } else { 0 };
        let mut attributes = QpAttr {
            qp_state: abi::IBV_QPS_INIT,
            qp_access_flags: abi::IBV_ACCESS_REMOTE_READ | abi::IBV_ACCESS_REMOTE_WRITE | atomic,
            port_num: domain.bound_id.port(),
            ..QpAttr::default()
        };
        let mask = abi::IBV_QP_STATE | abi::IBV_QP_ACCESS_FLAGS | abi::IBV_QP_PKEY_INDEX | abi::IBV_QP_PORT;
        connection.modify(&mut attributes, mask)?;
        let sharer = shared_queue.map(|queue| Sharer::new(queue, qp));
        Ok(Self { qp: Shared(qp), connection: Arc::new(connection), sharer, _queues: queues, domain })
    }
}

fn list(sges: &[Sge]) -> [abi::Sge; MAX_SGE] {
    let mut list = [abi::Sge::default(); MAX_SGE];
    for (entry, sge) in list.iter_mut().zip(sges) {
        *entry = abi::Sge { addr: sge.start.expose_provenance() as u64, length: sge.len, lkey: sge.token };
    }
    list
}

/// Has `post` pass a receive to the driver.
pub fn with_receive<T>(tag: u64, sges: &[Sge], post: impl FnOnce(&mut RecvWr) -> T) -> T {
    let (mut list, wr_id, num_sge) = (list(sges), tag | RECEIVE, sges.len() as i32);
    post(&mut RecvWr { wr_id, sg_list: list.as_mut_ptr(), num_sge, ..RecvWr::default() })
}

fn request(work: &WorkRequest) -> SendWr {
    let flag = |on, flag| if on { flag } else { 0 };
    let mut request = SendWr {
        wr_id: work.tag,
        send_flags: flag(work.signalled, abi::IBV_SEND_SIGNALED)
            | flag(work.inline, abi::IBV_SEND_INLINE)
            | flag(work.fenced, abi::IBV_SEND_FENCE),
        imm_data: work.immediate.unwrap_or(0).to_be(),
        ..SendWr::default()
    };
    let (opcode, target, operands) = match work.verb {
        Verb::Send => return SendWr { opcode: abi::IBV_WR_SEND, ..request },
        Verb::Write(target) if work.immediate.is_some() => (abi::IBV_WR_RDMA_WRITE_WITH_IMM, target, None),
        Verb::Write(target) => (abi::IBV_WR_RDMA_WRITE, target, None),
        Verb::Read(target) => (abi::IBV_WR_RDMA_READ, target, None),
        Verb::FetchAdd { target, add } => (abi::IBV_WR_ATOMIC_FETCH_AND_ADD, target, Some((add, 0))),
        Verb::CompareSwap { target, expected, new } => {
            (abi::IBV_WR_ATOMIC_CMP_AND_SWP, target, Some((expected, new)))
        }
    };
    (request.opcode, request.remote_addr) = (opcode, target.address);
    match operands {
        None => request.rkey_or_operand[..4].copy_from_slice(&target.token.to_ne_bytes()),
        Some((operand, swap)) => {
            (request.rkey_or_operand, request.swap, request.atomic_rkey) =
                (operand.to_ne_bytes(), swap, target.token);
        }
    }
    request
}

impl Pair for VerbsPair {
    fn number(&self) -> u32 {
        self.connection.qp_num
    }

    fn connect(&self, peer: SocketAddr, setup: Setup) -> Result<Box<dyn Attempt>> {
        let local = SocketAddr::new(self.domain.bound_id.local_addr().ip(), 0);
        self.connection.connect(&self.domain.events, [local, peer], setup)
    }

    fn accept(&self, request: Box<dyn ConnectRequest>, setup: Setup) -> Result<Box<dyn Attempt>> {
        self.connection.accept(&self.domain.events, *provider::downcast_request(request), setup)
    }

    unsafe fn post(&self, work: &WorkRequest) -> Result<()> {
        let (mut sges, post) = (list(work.sges), self.domain.calls().post_send.expect("every driver posts"));
        let mut request =
            SendWr { sg_list: sges.as_mut_ptr(), num_sge: work.sges.len() as i32, ..request(work) };
        // SAFETY: the queue pair is live, and the caller keeps the memory valid.
        check("ibv_post_send", unsafe { post(self.qp.0, &mut request, &mut null_mut()) })
    }

    unsafe fn receive(&self, tag: u64, sges: &[Sge]) -> Result<()> {
        let post = self.domain.calls().post_recv.expect("every driver posts");
        // SAFETY: the queue pair is live, and the caller keeps the memory valid.
        let post = |request: &mut _| unsafe { post(self.qp.0, request, &mut null_mut()) };
        check("ibv_post_recv", with_receive(tag, sges, post))
    }

    fn disconnect(&self) {
        self.connection.end();
    }

    fn release_shared_receives(&self) {
        self.sharer.iter().for_each(Sharer::wait_for_last_receive);
    }

    fn destroy(mut self: Box<Self>, _: bool) -> Result<()> {
        // The queue pair's address may be used again as soon as it is destroyed.
        let _shared_queue = self.sharer.take().map(|sharer| sharer.queue.clone());
        // On iWARP the identifier holds a reference to the queue pair, so it is destroyed first.
        let id = lock(&self.connection.id).take();
        drop(id);
        lock(&self.connection.qp).release("ibv_destroy_qp")
    }
}
