//! A shared receive queue.

use std::sync::Arc;

use ignis_nd_sys::IND2SharedReceiveQueue;

use super::loader::create;
use super::pair::{list, release};
use super::reactor::Reactor;
use super::status::check;
use crate::provider::{Sge, SharedQueue, last_reference};
use crate::{Error, ErrorKind, Result};

pub struct NdSharedQueue {
    pub queue: IND2SharedReceiveQueue,
    _reactor: Arc<Reactor>,
}

impl NdSharedQueue {
    pub fn new(reactor: Arc<Reactor>, depth: usize, sge_count: usize) -> Result<Self> {
        let (adapter, depth, sge_count) = (reactor.adapter(), depth as u32, sge_count as u32);
        // SAFETY: `create` passes valid pointers. The zeros ask for no notification and no affinity.
        let queue = create("CreateSharedReceiveQueue", |iid, out| unsafe {
            adapter.CreateSharedReceiveQueue(iid, reactor.file(), depth, sge_count, 0, 0, 0, out)
        })?;
        Ok(Self { queue, _reactor: reactor })
    }
}

impl SharedQueue for NdSharedQueue {
    unsafe fn receive(&self, tag: u64, sges: &[Sge]) -> Result<()> {
        // SAFETY: the caller keeps the memory valid until completion. The provider copies the list.
        check("Receive", unsafe { self.queue.Receive(tag as usize, list(sges).as_ptr(), sges.len() as u32) })
    }

    fn destroy(self: Arc<Self>) -> Result<()> {
        let Self { queue, _reactor } = last_reference(self)?;
        let is_gone = release(queue.into());
        is_gone
            .then_some(())
            .ok_or_else(|| Error::new(ErrorKind::Provider, "the provider did not destroy it"))
    }
}
