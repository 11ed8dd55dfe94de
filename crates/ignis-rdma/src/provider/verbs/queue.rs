//! Completion queues and statuses.

use std::ffi::c_void;
use std::sync::Arc;

use super::abi::{self, Wc};
use super::device::Domain;
use super::events::Subscription;
use super::library::{Owned, check, locked};
use crate::provider::{Queue, WorkCompletion};
use crate::waiters::Waiters;
use crate::{Error, ErrorKind, NativeCode, Result, Status};

/// `enum ibv_wc_status`, in order.
pub const STATUSES: [(&str, Status); 22] = [
    ("IBV_WC_SUCCESS", Status::Success),
    ("IBV_WC_LOC_LEN_ERR", Status::ReceiveTooSmall),
    ("IBV_WC_LOC_QP_OP_ERR", Status::LocalError),
    ("IBV_WC_LOC_EEC_OP_ERR", Status::LocalError),
    ("IBV_WC_LOC_PROT_ERR", Status::LocalError),
    ("IBV_WC_WR_FLUSH_ERR", Status::Flushed),
    ("IBV_WC_MW_BIND_ERR", Status::LocalError),
    ("IBV_WC_BAD_RESP_ERR", Status::TransportError),
    ("IBV_WC_LOC_ACCESS_ERR", Status::LocalError),
    ("IBV_WC_REM_INV_REQ_ERR", Status::ReceiveTooSmall),
    ("IBV_WC_REM_ACCESS_ERR", Status::RemoteAccessError),
    ("IBV_WC_REM_OP_ERR", Status::RemoteError),
    ("IBV_WC_RETRY_EXC_ERR", Status::TransportError),
    ("IBV_WC_RNR_RETRY_EXC_ERR", Status::ReceiverNotReady),
    ("IBV_WC_LOC_RDD_VIOL_ERR", Status::LocalError),
    ("IBV_WC_REM_INV_RD_REQ_ERR", Status::RemoteError),
    ("IBV_WC_REM_ABORT_ERR", Status::RemoteError),
    ("IBV_WC_INV_EECN_ERR", Status::LocalError),
    ("IBV_WC_INV_EEC_STATE_ERR", Status::LocalError),
    ("IBV_WC_FATAL_ERR", Status::LocalError),
    ("IBV_WC_RESP_TIMEOUT_ERR", Status::TransportError),
    ("IBV_WC_GENERAL_ERR", Status::LocalError),
];

/// Set in a receive's `wr_id`, since a failed completion does not say what it was for.
pub const RECEIVE: u64 = 1 << 63;

pub struct VerbsQueue {
    pub cq: Owned<c_void>,
    _subscription: Subscription,
    domain: Arc<Domain>,
}

impl VerbsQueue {
    pub fn new(domain: Arc<Domain>, depth: usize, waiters: Arc<Waiters>) -> Result<Self> {
        let (lib, subscription) = (domain.lib, domain.events.subscription());
        subscription.handle(move |_| waiters.wake_all());
        let (context, channel) = (domain.bound_id.context(), domain.events.completions.get());
        // SAFETY: `domain` keeps the context and the channel open for longer than the queue.
        let cq = unsafe {
            let cq = (lib.ibv_create_cq)(context, depth as i32, subscription.key, channel, 0);
            Owned::new(locked("ibv_create_cq", cq, None)?, lib.ibv_destroy_cq)
        };
        Ok(Self { cq, _subscription: subscription, domain })
    }
}

impl Queue for VerbsQueue {
    fn poll(&self, out: &mut Vec<WorkCompletion>) -> Result<()> {
        let mut batch = [Wc::default(); 16];
        let poll = self.domain.calls().poll_cq.expect("every driver polls");
        // SAFETY: the queue is live, and the count is the array's.
        let count = unsafe { poll(self.cq.get(), batch.len() as i32, batch.as_mut_ptr()) };
        let failed = |_| Error::new(ErrorKind::Provider, format!("ibv_poll_cq failed with {count}"));
        out.extend(batch[..usize::try_from(count).map_err(failed)?].iter().map(outcome));
        Ok(())
    }

    fn arm(&self) -> Result<()> {
        let arm = self.domain.calls().req_notify_cq.expect("every driver notifies");
        // SAFETY: the queue is live.
        check("ibv_req_notify_cq", unsafe { arm(self.cq.get(), 0) })
    }
}

fn outcome(wc: &Wc) -> WorkCompletion {
    let (name, status) = *STATUSES.get(wc.status as usize).unwrap_or(&("ibv_wc_status", Status::LocalError));
    let (tag, is_receive) = (wc.wr_id & !RECEIVE, wc.wr_id & RECEIVE != 0);
    if status != Status::Success {
        // Soft-RoCE reports a short receive as malformed. No other fault gets past our own checks.
        let status =
            if is_receive && name == "IBV_WC_LOC_QP_OP_ERR" { Status::ReceiveTooSmall } else { status };
        // The other fields mean nothing after a failure.
        return WorkCompletion {
            pair: wc.qp_num,
            native: Some(NativeCode { name, value: wc.status }),
            ..WorkCompletion::bare(tag, status, 0)
        };
    }

    WorkCompletion {
        immediate: (is_receive && wc.wc_flags & abi::IBV_WC_WITH_IMM != 0)
            .then_some(u32::from_be(wc.imm_data)),
        pair: wc.qp_num,
        by_write: wc.opcode == abi::IBV_WC_RECV_RDMA_WITH_IMM,
        ..WorkCompletion::bare(tag, status, wc.byte_len)
    }
}
