//! Listening, and the requests that come of it.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use super::cm::Id;
use super::device::Domain;
use super::events::Subscription;
use super::library::check;
use crate::provider::{ConnectRequest, Listener};
use crate::waiters::Waiters;
use crate::{Result, lock};

const BACKLOG: usize = 1024;

pub struct VerbsListener {
    id: Id,
    _subscription: Subscription,
    backlog: Arc<Mutex<VecDeque<VerbsRequest>>>,
    _domain: Arc<Domain>,
}

pub struct VerbsRequest {
    /// This is `None` once the request has been accepted or rejected.
    pub id: Option<(Id, Subscription)>,
    pub reads: (u8, u8),
    peer: SocketAddr,
    private_data: Vec<u8>,
}

impl VerbsListener {
    pub fn new(domain: Arc<Domain>, port: u16, waiters: Arc<Waiters>) -> Result<Self> {
        let (subscription, backlog) = (domain.events.subscription(), Arc::<Mutex<VecDeque<_>>>::default());
        let shared = backlog.clone();
        subscription.handle(move |event| {
            let Some(id) = event.request else { return };
            let peer = id.0.peer_addr();
            let request =
                VerbsRequest { id: Some(id), reads: event.reads, peer, private_data: event.private_data };
            if lock(&shared).len() < BACKLOG {
                lock(&shared).push_back(request);
                waiters.wake_all();
            }
        });
        let id =
            domain.events.channel.bind((domain.bound_id.local_addr().ip(), port).into(), subscription.key)?;
        // SAFETY: the identifier is live.
        check("rdma_listen", unsafe { (domain.lib.rdma_listen)(id.raw(), BACKLOG as i32) })?;
        Ok(Self { id, _subscription: subscription, backlog, _domain: domain })
    }
}

impl Listener for VerbsListener {
    fn local_addr(&self) -> SocketAddr {
        self.id.local_addr()
    }

    fn take_request(&self) -> Result<Option<Box<dyn ConnectRequest>>> {
        Ok(lock(&self.backlog).pop_front().map(|request| Box::new(request) as _))
    }
}

impl VerbsRequest {
    fn refuse(&mut self, private_data: &[u8]) -> Result<()> {
        let Some((id, _subscription)) = self.id.take() else { return Ok(()) };
        let (data, len) = (private_data.as_ptr(), private_data.len() as u8);
        // SAFETY: the identifier is live, and the data has that length.
        check("rdma_reject", unsafe { (id.channel.lib.rdma_reject)(id.raw(), data, len) })
    }
}

impl ConnectRequest for VerbsRequest {
    fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    fn reject(mut self: Box<Self>, private_data: &[u8]) -> Result<()> {
        self.refuse(private_data)
    }
}

impl Drop for VerbsRequest {
    fn drop(&mut self) {
        let _ = self.refuse(&[]);
    }
}
