//! The connection manager's channel, identifiers and addresses.

use std::net::{IpAddr, SocketAddr};
use std::ptr::null_mut;
use std::sync::Arc;

use super::abi::{self, CmId, EventChannel};
use super::library::{Library, Owned, Shared, check, made, opening};
use crate::Result;

const AF_INET: u16 = 2;

/// Reads the address and port of a `sockaddr_in` or `sockaddr_in6`.
fn parse(bytes: [u8; 128]) -> SocketAddr {
    let ip = if bytes[..2] == AF_INET.to_ne_bytes() {
        IpAddr::from(std::array::from_fn::<u8, 4, _>(|at| bytes[4 + at]))
    } else {
        IpAddr::from(std::array::from_fn::<u8, 16, _>(|at| bytes[8 + at]))
    };
    SocketAddr::new(ip, u16::from_be_bytes([bytes[2], bytes[3]]))
}

/// An event channel, where the events of its identifiers arrive.
pub struct Channel {
    pub lib: &'static Library,
    pub raw: Shared<EventChannel>,
}

impl Channel {
    pub fn new(lib: &'static Library) -> Result<Arc<Self>> {
        // SAFETY: the call has no preconditions.
        let raw =
            opening(|| made("rdma_create_event_channel", unsafe { (lib.rdma_create_event_channel)() }))?;
        Ok(Arc::new(Self { lib, raw: Shared(raw) }))
    }

    /// An identifier whose events carry `key`.
    pub fn create_id(self: &Arc<Self>, key: usize) -> Result<Id> {
        let mut raw = null_mut();
        // SAFETY: the channel is open, and on success `raw` is a new identifier on it.
        unsafe {
            let create = self.lib.rdma_create_id;
            opening(|| check("rdma_create_id", create(self.raw.0, &mut raw, key, abi::RDMA_PS_TCP)))?;
            Ok(self.adopt(raw))
        }
    }

    /// # Safety
    /// `raw` is an identifier on this channel that nothing else owns.
    pub unsafe fn adopt(self: &Arc<Self>, raw: *mut CmId) -> Id {
        // SAFETY: nothing else owns `raw`, and `rdma_destroy_id` is the call that frees it.
        Id { raw: unsafe { Owned::new(raw, self.lib.rdma_destroy_id) }, channel: self.clone() }
    }

    pub fn bind(self: &Arc<Self>, address: SocketAddr, key: usize) -> Result<Id> {
        let (id, address) = (self.create_id(key)?, socket2::SockAddr::from(address));
        let bind = self.lib.rdma_bind_addr;
        // SAFETY: the identifier is live, and the address outlives the call.
        opening(|| check("rdma_bind_addr", unsafe { bind(id.raw(), address.as_ptr().cast()) }))?;
        Ok(id)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: each identifier keeps its channel alive, so none is left on this one.
        unsafe { (self.lib.rdma_destroy_event_channel)(self.raw.0) }
    }
}

/// The connection manager's counterpart of a socket.
pub struct Id {
    raw: Owned<CmId>,
    pub channel: Arc<Channel>,
}

impl Id {
    pub fn raw(&self) -> *mut CmId {
        self.raw.get()
    }

    /// The device that the identifier is bound to, or null.
    pub fn context(&self) -> *mut abi::Context {
        // SAFETY: the identifier is live.
        unsafe { (*self.raw()).verbs }
    }

    /// This must come before the route is resolved, which maps the class to a priority.
    pub fn set_traffic_class(&self, class: u8) -> Result<()> {
        let set = self.channel.lib.rdma_set_option;
        // SAFETY: the identifier is live, and the option is one byte.
        check("rdma_set_option", unsafe {
            set(self.raw(), abi::RDMA_OPTION_ID, abi::RDMA_OPTION_ID_TOS, &class, 1)
        })
    }

    pub fn port(&self) -> u8 {
        // SAFETY: the identifier is live.
        unsafe { (*self.raw()).port_num }
    }

    pub fn local_addr(&self) -> SocketAddr {
        // SAFETY: the identifier is live.
        parse(unsafe { (*self.raw()).source })
    }

    pub fn peer_addr(&self) -> SocketAddr {
        // SAFETY: the identifier is live.
        parse(unsafe { (*self.raw()).destination })
    }
}
