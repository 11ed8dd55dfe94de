//! An open adapter, and its registrations.

use std::ffi::{c_int, c_void};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use ignis_memory::cuda::DeviceMemory;
use ignis_os::thread::{self, JoinHandle};

use super::abi::{self, Mr};
use super::cm::{Channel, Id};
use super::events::Events;
use super::fork::Protection;
use super::library::{Library, Owned, locked, made, opening};
use super::shared_queue::VerbsSharedQueue;
use super::{listener::VerbsListener, pair::VerbsPair, queue::VerbsQueue};
use crate::memory::Backing;
use crate::provider::{Device, Listener, Pair, PairConfig, Queue, Registration, SharedQueue};
use crate::waiters::Waiters;
use crate::{Access, Error, ErrorKind, Result};

pub struct VerbsDevice(Arc<Domain>);

/// What an adapter's objects share.
pub struct Domain {
    pub lib: &'static Library,
    pub pd: Owned<c_void>,
    pub events: Arc<Events>,
    /// An identifier that is bound to the adapter's address, which keeps the device open.
    pub bound_id: Id,
    pub atomics: bool,
    thread: Option<JoinHandle<()>>,
}

impl Domain {
    /// The device's table of fast-path calls.
    pub fn calls(&self) -> &abi::Context {
        // SAFETY: `bound_id` keeps the context open, and this part of it never changes.
        unsafe { &*self.bound_id.context() }
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        self.events.stop();
        // A waker may drop the last object on the event thread, which cannot join itself.
        if let Some(thread) = self.thread.take().filter(|it| !it.is_current()) {
            let _ = thread.join();
        }
    }
}

impl VerbsDevice {
    /// # Safety
    /// `mr` is a new region of this device.
    unsafe fn registration(&self, mr: *mut Mr) -> Box<dyn Registration> {
        // SAFETY: `mr` is a live region that nothing else owns, and `ibv_dereg_mr` frees it.
        let (Mr { lkey, rkey, .. }, mr) = unsafe { (mr.read(), Owned::new(mr, self.0.lib.ibv_dereg_mr)) };
        Box::new(VerbsRegistration { mr, lkey, rkey, _domain: self.0.clone() })
    }

    pub fn open(lib: &'static Library, address: IpAddr, atomics: bool) -> Result<Self> {
        let channel = Channel::new(lib)?;
        let bound_id = channel.bind((address, 0).into(), 0)?;
        let context = made("finding the address's device", bound_id.context())?;
        // SAFETY: the context is open, and each object is paired with its release call.
        let (pd, completions) = unsafe {
            let pd = Owned::new(made("ibv_alloc_pd", (lib.ibv_alloc_pd)(context))?, lib.ibv_dealloc_pd);
            let completions =
                opening(|| made("ibv_create_comp_channel", (lib.ibv_create_comp_channel)(context)))?;
            (pd, Owned::new(completions, lib.ibv_destroy_comp_channel))
        };
        let events = Events::new(channel, completions)?;
        let served = events.clone();
        let thread = thread::spawn("ignis-verbs", || served.run()).map_err(Error::os)?;
        Ok(Self(Arc::new(Domain { lib, pd, events, bound_id, atomics, thread: Some(thread) })))
    }
}

fn flags(access: Access) -> c_int {
    let right = |ours, theirs| if access.contains(ours) { theirs } else { 0 };
    (abi::IBV_ACCESS_LOCAL_WRITE & !right(Access::NO_LOCAL_WRITE, abi::IBV_ACCESS_LOCAL_WRITE))
        | right(Access::REMOTE_READ, abi::IBV_ACCESS_REMOTE_READ)
        | right(Access::REMOTE_WRITE, abi::IBV_ACCESS_REMOTE_WRITE)
        | right(Access::REMOTE_ATOMIC, abi::IBV_ACCESS_REMOTE_ATOMIC)
}

impl Device for VerbsDevice {
    fn handle(&self) -> usize {
        self.0.bound_id.context().expose_provenance()
    }

    unsafe fn register(&self, start: *mut u8, len: usize, access: Access) -> Result<Box<dyn Registration>> {
        // SAFETY: the caller keeps the memory valid.
        unsafe {
            let (pd, relaxed) = (self.0.pd.get(), flags(access) | abi::IBV_ACCESS_RELAXED_ORDERING);
            let register = self.0.lib.ibv_reg_mr_iova2.filter(|_| access.contains(Access::RELAXED_ORDERING));
            let mr = register.map(|register| register(pd, start, len, start.addr() as u64, relaxed));
            // Some drivers refuse relaxed ordering, rather than ignore it.
            let mr = mr.filter(|mr| !mr.is_null());
            let mr = mr.unwrap_or_else(|| (self.0.lib.ibv_reg_mr)(pd, start, len, flags(access)));
            Ok(self.registration(locked("ibv_reg_mr", mr, Some(len))?))
        }
    }

    fn survives_fork(&self, backing: Backing) -> bool {
        self.0.lib.fork_protection.covers(backing)
    }

    fn leave_to_children(&self, start: *mut u8, len: usize) {
        if self.0.lib.fork_protection == Protection::Withheld {
            // The kernel has just taken the opposite advice for the same pages.
            let _ = ignis_os::dma::allow_forking(start, len);
        }
    }

    unsafe fn register_gpu(&self, memory: &DeviceMemory, access: Access) -> Result<Box<dyn Registration>> {
        let too_old =
            || Error::new(ErrorKind::Unsupported, "libibverbs has no ibv_reg_dmabuf_mr; update rdma-core");
        let (register, dma_buf) = (self.0.lib.ibv_reg_dmabuf_mr.ok_or_else(too_old)?, memory.dma_buf()?);
        let (pd, size, address) = (self.0.pd.get(), memory.size(), memory.address());
        // SAFETY: the caller keeps the memory valid, and the kernel takes its own reference to the dma-buf.
        unsafe {
            let mr = register(pd, 0, size, address, dma_buf.as_raw_fd(), flags(access));
            Ok(self.registration(made("ibv_reg_dmabuf_mr", mr)?))
        }
    }

    fn create_queue(&self, depth: usize, waiters: Arc<Waiters>) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(VerbsQueue::new(self.0.clone(), depth, waiters)?))
    }

    fn create_shared_queue(&self, depth: usize, sge_count: usize) -> Result<Arc<dyn SharedQueue>> {
        Ok(Arc::new(VerbsSharedQueue::new(self.0.clone(), depth, sge_count)?))
    }

    fn create_pair(&self, config: PairConfig) -> Result<Box<dyn Pair>> {
        Ok(Box::new(VerbsPair::new(self.0.clone(), config)?))
    }

    fn listen(&self, port: u16, waiters: Arc<Waiters>) -> Result<Box<dyn Listener>> {
        Ok(Box::new(VerbsListener::new(self.0.clone(), port, waiters)?))
    }
}

struct VerbsRegistration {
    mr: Owned<Mr>,
    lkey: u32,
    rkey: u32,
    _domain: Arc<Domain>,
}

impl Registration for VerbsRegistration {
    fn handle(&self) -> usize {
        self.mr.get().expose_provenance()
    }

    fn local_token(&self) -> u32 {
        self.lkey
    }

    fn remote_token(&self) -> u32 {
        self.rkey
    }

    fn deregister(&mut self) -> Result<()> {
        self.mr.release("ibv_dereg_mr")
    }
}
