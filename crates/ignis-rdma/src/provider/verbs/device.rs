//! An open adapter, and its registrations.

use std::ffi::c_void;
use std::net::IpAddr;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use super::abi::{self, Mr};
use super::cm::{Channel, Id};
use super::events::Events;
use super::library::{Library, Owned, locked, made};
use super::{listener::VerbsDoor, pair::VerbsPair, queue::VerbsQueue};
use crate::ledger::Liveness;
use crate::provider::{Device, Door, Keys, Pair, Queue, own_queue};
use crate::signal::Signal;
use crate::{Access, Error, QueuePairOptions, Result};

pub struct VerbsDevice(Arc<Domain>);

/// What an adapter's objects share.
pub struct Domain {
    pub lib: &'static Library,
    pub pd: Owned<c_void>,
    pub events: Arc<Events>,
    /// Bound to the adapter's address, which keeps its device open.
    pub anchor: Id,
    pub atomics: bool,
    thread: Option<JoinHandle<()>>,
}

impl Domain {
    /// The device's table of fast-path calls.
    pub fn calls(&self) -> &abi::Context {
        // SAFETY: the anchor keeps the context open, and this part of it never changes.
        unsafe { &*self.anchor.context() }
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        self.events.stop();
        // A waker may drop the last object on the thread itself.
        if let Some(thread) = self.thread.take().filter(|it| it.thread().id() != thread::current().id()) {
            let _ = thread.join();
        }
    }
}

impl VerbsDevice {
    pub fn open(lib: &'static Library, address: IpAddr, atomics: bool) -> Result<Self> {
        let channel = Channel::new(lib)?;
        let anchor = channel.bind((address, 0).into(), 0)?;
        let context = made("finding the address's device", anchor.context())?;
        // SAFETY: the context is open, and each object is paired with its release call.
        let (pd, completions) = unsafe {
            let pd = Owned::new(made("ibv_alloc_pd", (lib.ibv_alloc_pd)(context))?, lib.ibv_dealloc_pd);
            let completions = made("ibv_create_comp_channel", (lib.ibv_create_comp_channel)(context))?;
            (pd, Owned::new(completions, lib.ibv_destroy_comp_channel))
        };
        let events = Events::new(channel, completions)?;
        let served = events.clone();
        let thread =
            thread::Builder::new().name("ignis-verbs".into()).spawn(|| served.run()).map_err(Error::os)?;
        Ok(Self(Arc::new(Domain { lib, pd, events, anchor, atomics, thread: Some(thread) })))
    }
}

impl Device for VerbsDevice {
    fn handle(&self) -> usize {
        self.0.anchor.context().expose_provenance()
    }

    unsafe fn register(&self, start: *mut u8, len: usize, access: Access) -> Result<Box<dyn Keys>> {
        let right = |ours, theirs| if access.contains(ours) { theirs } else { 0 };
        let flags = abi::IBV_ACCESS_LOCAL_WRITE
            | right(Access::REMOTE_READ, abi::IBV_ACCESS_REMOTE_READ)
            | right(Access::REMOTE_WRITE, abi::IBV_ACCESS_REMOTE_WRITE)
            | right(Access::REMOTE_ATOMIC, abi::IBV_ACCESS_REMOTE_ATOMIC);
        let lib = self.0.lib;
        // SAFETY: the caller keeps the memory valid, and a region that is not null can be read.
        unsafe {
            let mr = locked("ibv_reg_mr", (lib.ibv_reg_mr)(self.0.pd.get(), start, len, flags), Some(len))?;
            let Mr { lkey, rkey, .. } = *mr;
            Ok(Box::new(VerbsKeys {
                mr: Owned::new(mr, lib.ibv_dereg_mr),
                lkey,
                rkey,
                _domain: self.0.clone(),
            }))
        }
    }

    fn create_queue(&self, depth: usize, signal: Arc<Signal>) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(VerbsQueue::new(self.0.clone(), depth, signal)?))
    }

    fn create_pair(
        &self,
        send: Arc<dyn Queue>,
        receive: Arc<dyn Queue>,
        options: &QueuePairOptions,
        liveness: Arc<Liveness>,
    ) -> Result<Box<dyn Pair>> {
        Ok(Box::new(VerbsPair::new(self.0.clone(), [send, receive].map(own_queue), options, liveness)?))
    }

    fn listen(&self, port: u16) -> Result<Box<dyn Door>> {
        Ok(Box::new(VerbsDoor::new(self.0.clone(), port)?))
    }
}

struct VerbsKeys {
    mr: Owned<Mr>,
    lkey: u32,
    rkey: u32,
    _domain: Arc<Domain>,
}

impl Keys for VerbsKeys {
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
