//! An open adapter, and its memory regions.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ignis_nd_sys::{self as nd, IND2Adapter, IND2Connector, IND2MemoryRegion};
use windows_core::Interface;

use super::listener::NdListener;
use super::loader::create;
use super::pair::NdPair;
use super::queue::NdQueue;
use super::reactor::Reactor;
use super::shared_queue::NdSharedQueue;
use super::status::token_to_number;
use crate::provider::{Device, Listener, Pair, PairConfig, Queue, Registration, SharedQueue};
use crate::waiters::Waiters;
use crate::{Access, Error, ErrorKind, Result};

#[derive(Clone)]
pub struct NdDevice {
    pub reactor: Arc<Reactor>,
    address: IpAddr,
}

impl NdDevice {
    pub fn new(adapter: IND2Adapter, address: IpAddr) -> Result<Self> {
        // A request's 64-bit tag is passed as a pointer-sized context.
        if size_of::<usize>() < size_of::<u64>() {
            return Err(Error::new(ErrorKind::Unsupported, "NetworkDirect needs a 64-bit program"));
        }
        Ok(Self { reactor: Arc::new(Reactor::new(adapter)?), address })
    }

    pub fn at(&self, port: u16) -> SocketAddr {
        SocketAddr::new(self.address, port)
    }

    pub fn create_connector(&self) -> Result<IND2Connector> {
        let reactor = &self.reactor;
        // SAFETY: `create` passes valid pointers.
        create("CreateConnector", |iid, out| unsafe {
            reactor.adapter().CreateConnector(iid, reactor.file(), out)
        })
    }
}

impl Device for NdDevice {
    fn handle(&self) -> usize {
        self.reactor.adapter().as_raw() as usize
    }

    unsafe fn register(&self, start: *mut u8, len: usize, access: Access) -> Result<Box<dyn Registration>> {
        let right = |ours, theirs| if access.contains(ours) { theirs } else { 0 };
        // Any buffer may be the destination of a read, and iWARP cards need a flag for that.
        let local = nd::ND_MR_FLAG_ALLOW_LOCAL_WRITE | nd::ND_MR_FLAG_RDMA_READ_SINK;
        let flags = (local & !right(Access::NO_LOCAL_WRITE, local))
            | right(Access::REMOTE_READ, nd::ND_MR_FLAG_ALLOW_REMOTE_READ)
            | right(Access::REMOTE_WRITE, nd::ND_MR_FLAG_ALLOW_REMOTE_WRITE);
        let reactor = self.reactor.clone();
        // SAFETY: the caller keeps the memory valid. A registration that is given up can finish
        // late, but nobody learns its tokens.
        unsafe {
            let region: IND2MemoryRegion = create("CreateMemoryRegion", |iid, out| {
                reactor.adapter().CreateMemoryRegion(iid, reactor.file(), out)
            })?;
            reactor.finish("Register", &region, |overlapped| {
                region.Register(start.cast(), len, flags, overlapped)
            })?;
            let (local, remote) = (region.GetLocalToken(), token_to_number(region.GetRemoteToken()));
            Ok(Box::new(Region { region, local, remote, reactor }))
        }
    }

    fn create_queue(&self, depth: usize, waiters: Arc<Waiters>) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(NdQueue::new(self.reactor.clone(), depth, waiters)?))
    }

    fn create_shared_queue(&self, depth: usize, sge_count: usize) -> Result<Arc<dyn SharedQueue>> {
        Ok(Arc::new(NdSharedQueue::new(self.reactor.clone(), depth, sge_count)?))
    }

    fn create_pair(&self, config: PairConfig) -> Result<Box<dyn Pair>> {
        Ok(Box::new(NdPair::new(self.clone(), config)?))
    }

    fn listen(&self, port: u16, waiters: Arc<Waiters>) -> Result<Box<dyn Listener>> {
        Ok(Box::new(NdListener::new(self.clone(), port, waiters)?))
    }
}

struct Region {
    region: IND2MemoryRegion,
    local: u32,
    remote: u32,
    reactor: Arc<Reactor>,
}

impl Registration for Region {
    fn handle(&self) -> usize {
        self.region.as_raw() as usize
    }

    fn local_token(&self) -> u32 {
        self.local
    }

    fn remote_token(&self) -> u32 {
        self.remote
    }

    fn deregister(&mut self) -> Result<()> {
        // SAFETY: the reactor keeps the `OVERLAPPED` alive until the call ends.
        self.reactor
            .finish("Deregister", &self.region, |overlapped| unsafe { self.region.Deregister(overlapped) })
    }
}
