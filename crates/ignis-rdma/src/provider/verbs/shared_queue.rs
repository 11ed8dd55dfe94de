//! Shared receive queues, and learning when a queue pair that has ended has finished with one.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ignis_os::fork::ForkSafe;

use super::abi::{self, AsyncEvent, Qp, SrqInitAttr};
use super::device::Domain;
use super::library::{Owned, check, locked};
use super::pair::with_receive;
use crate::provider::{Sge, SharedQueue, last_reference};
use crate::{Error, Result, lock};

/// How long a device may take to say that a queue pair has used its last receive.
const LAST_RECEIVE_TIMEOUT: Duration = Duration::from_millis(500);

/// The addresses of the queue pairs that share a queue, and whether each has used its last receive. It is global
/// because librdmacm gives all adapters on a device one context, whose events any of them may read.
static SHARERS: ForkSafe<Mutex<BTreeMap<usize, bool>>> = ForkSafe::new(Mutex::new(BTreeMap::new()));

pub struct VerbsSharedQueue {
    pub srq: Owned<c_void>,
    /// Whether the device failed to report the last receive when it was last waited for. Some never do.
    is_silent: AtomicBool,
    domain: Arc<Domain>,
}

/// A queue pair's use of a shared queue. It is dropped before the queue pair is destroyed.
pub struct Sharer {
    pub queue: Arc<VerbsSharedQueue>,
    qp: usize,
}

impl VerbsSharedQueue {
    pub fn new(domain: Arc<Domain>, depth: usize, sge_count: usize) -> Result<Self> {
        let lib = domain.lib;
        // SAFETY: `domain` keeps the context and its descriptor open.
        let events = unsafe { BorrowedFd::borrow_raw(domain.calls().async_fd) };
        rustix::io::ioctl_fionbio(events, true).map_err(|error| Error::os(error.into()))?;
        let mut attributes =
            SrqInitAttr { max_wr: depth as u32, max_sge: sge_count as u32, ..SrqInitAttr::default() };
        // SAFETY: `domain` keeps the protection domain for longer than the queue, which `ibv_destroy_srq` frees.
        let srq = unsafe {
            let srq = (lib.ibv_create_srq)(domain.pd.get(), &mut attributes);
            Owned::new(locked("ibv_create_srq", srq, None)?, lib.ibv_destroy_srq)
        };
        Ok(Self { srq, is_silent: false.into(), domain })
    }
}

impl SharedQueue for VerbsSharedQueue {
    unsafe fn receive(&self, tag: u64, sges: &[Sge]) -> Result<()> {
        let post =
            self.domain.calls().post_srq_recv.expect("a driver that makes shared queues posts to them");
        // SAFETY: the queue is live, and the caller keeps the memory valid.
        let post = |request: &mut _| unsafe { post(self.srq.get(), request, &mut null_mut()) };
        check("ibv_post_srq_recv", with_receive(tag, sges, post))
    }

    fn destroy(self: Arc<Self>) -> Result<()> {
        last_reference(self)?.srq.release("ibv_destroy_srq")
    }
}

impl Sharer {
    pub fn new(queue: Arc<VerbsSharedQueue>, qp: *mut Qp) -> Self {
        lock(&SHARERS).insert(qp.addr(), false);
        Self { queue, qp: qp.addr() }
    }

    /// Waits until the queue pair, which is in the error state, has completed every receive that it took.
    /// Destroying it earlier would lose them.
    pub fn wait_for_last_receive(&self) {
        let (is_silent, start) = (&self.queue.is_silent, Instant::now());
        while !self.has_used_last_receive() {
            if is_silent.load(SeqCst) || start.elapsed() >= LAST_RECEIVE_TIMEOUT {
                return is_silent.store(true, SeqCst);
            }
            std::thread::sleep(Duration::from_micros(100));
        }
        is_silent.store(false, SeqCst);
    }

    fn has_used_last_receive(&self) -> bool {
        let (domain, mut sharers, mut event) = (&self.queue.domain, lock(&SHARERS), AsyncEvent::default());
        // SAFETY: the context is open, and its descriptor does not block.
        while unsafe { (domain.lib.ibv_get_async_event)(domain.bound_id.context(), &mut event) } == 0 {
            if event.event_type == abi::IBV_EVENT_QP_LAST_WQE_REACHED {
                sharers.entry(event.element).and_modify(|has_used| *has_used = true);
            }
            // SAFETY: the event has just been read, and its object cannot be destroyed before this call.
            unsafe { (domain.lib.ibv_ack_async_event)(&mut event) };
        }
        sharers.get(&self.qp) == Some(&true)
    }
}

impl Drop for Sharer {
    fn drop(&mut self) {
        lock(&SHARERS).remove(&self.qp);
    }
}
