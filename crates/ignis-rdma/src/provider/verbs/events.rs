//! The thread that reads an adapter's two event channels, and passes each event to its object.

use std::collections::HashMap;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use ignis_os::raw_socket::{self, PollWaker, Watch};

use super::abi::{self, CompChannel};
use super::cm::{Channel, Id};
use super::library::Owned;
use crate::provider::alarms::{Alarm, Alarms};
use crate::request_table::Liveness;
use crate::{Error, Result, lock};

/// An event of the connection manager; or, with all fields at their defaults, of a completion queue.
#[derive(Default)]
pub struct Event {
    pub kind: u32,
    pub status: i32,
    pub private_data: Vec<u8>,
    /// The most reads that this end may be asked to serve, and may issue.
    pub reads: (u8, u8),
    /// For a connection request: its new identifier, and the subscription to that identifier's events.
    pub request: Option<(Id, Subscription)>,
}

type Handler = Arc<dyn Fn(Event) + Send + Sync>;

pub struct Events {
    pub channel: Arc<Channel>,
    pub completions: Owned<CompChannel>,
    /// Events name their object by a key, not an address, since the object may be gone by then.
    handlers: Mutex<HashMap<usize, Handler>>,
    next_key: AtomicUsize,
    alarms: Arc<Alarms>,
    waker: PollWaker,
    stopping: AtomicBool,
}

/// A key whose events go to a handler, until this is dropped.
pub struct Subscription {
    pub key: usize,
    events: Arc<Events>,
}

impl Subscription {
    pub fn handle(&self, handler: impl Fn(Event) + Send + Sync + 'static) {
        lock(&self.events.handlers).insert(self.key, Arc::new(handler));
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let handler = lock(&self.events.handlers).remove(&self.key);
        drop(handler);
    }
}

impl Events {
    pub fn new(channel: Arc<Channel>, completions: Owned<CompChannel>) -> Result<Arc<Self>> {
        let (waker, next_key) = (PollWaker::new().map_err(Error::os)?, AtomicUsize::new(1));
        let events = Self {
            channel,
            completions,
            handlers: Mutex::default(),
            next_key,
            alarms: Arc::default(),
            waker,
            stopping: false.into(),
        };
        // Destroying an object takes back its unread events, so a read may find none.
        for descriptor in events.descriptors() {
            rustix::io::ioctl_fionbio(descriptor, true).map_err(|error| Error::os(error.into()))?;
        }
        Ok(Arc::new(events))
    }

    pub fn subscription(self: &Arc<Self>) -> Subscription {
        Subscription { key: self.next_key.fetch_add(1, SeqCst), events: self.clone() }
    }

    pub fn alarm(&self, at: Instant, liveness: &Arc<Liveness>) -> Alarm {
        let alarm = self.alarms.set(at, liveness);
        self.waker.wake();
        alarm
    }

    pub fn stop(&self) {
        self.stopping.store(true, SeqCst);
        self.waker.wake();
    }

    fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        // SAFETY: both channels are open for as long as `self` lives.
        unsafe {
            [(*self.channel.raw.0).fd, (*self.completions.get()).fd].map(|fd| BorrowedFd::borrow_raw(fd))
        }
    }

    pub fn run(self: Arc<Self>) {
        let [connections, completions] = self.descriptors().map(|fd| Watch::new(&fd, true, false));
        let mut watches = [connections, completions, self.waker.watch()];
        while !self.stopping.load(SeqCst) {
            raw_socket::wait(&mut watches, self.alarms.ring());
            if watches[2].is_ready() {
                self.waker.reset();
            }
            let connection = watches[0].is_ready().then(|| self.connection_event()).flatten();
            let completion = watches[1].is_ready().then(|| self.completion_event()).flatten();
            for (key, event) in connection.into_iter().chain(completion) {
                let handler = lock(&self.handlers).get(&key).cloned();
                if let Some(handler) = handler {
                    handler(event);
                }
            }
        }
    }

    fn completion_event(&self) -> Option<(usize, Event)> {
        let (lib, mut cq, mut key) = (self.channel.lib, null_mut(), 0);
        // SAFETY: the channel is open, and the queue cannot be destroyed before the acknowledgement.
        unsafe {
            if (lib.ibv_get_cq_event)(self.completions.get(), &mut cq, &mut key) != 0 {
                return None;
            }
            (lib.ibv_ack_cq_events)(cq, 1);
        }
        Some((key, Event::default()))
    }

    fn connection_event(self: &Arc<Self>) -> Option<(usize, Event)> {
        let (lib, mut raw) = (self.channel.lib, null_mut());
        // SAFETY: the channel is open. The event, its private data and its identifier last until the
        // acknowledgement. A request's identifier is new and ours, and has its listener's key.
        unsafe {
            if (lib.rdma_get_cm_event)(self.channel.raw.0, &mut raw) != 0 {
                return None;
            }
            let abi::CmEvent { id, event: kind, status, conn, .. } = *raw;
            let key = (*id).context;
            let private_data = match conn.private_data.is_null() {
                true => Vec::new(),
                false => std::slice::from_raw_parts(conn.private_data, conn.private_data_len.into()).to_vec(),
            };
            let request = (kind == abi::RDMA_CM_EVENT_CONNECT_REQUEST).then(|| {
                let subscription = self.subscription();
                (*id).context = subscription.key;
                (self.channel.adopt(id), subscription)
            });
            (lib.rdma_ack_cm_event)(raw);
            let reads = (conn.responder_resources, conn.initiator_depth);
            Some((key, Event { kind, status, private_data, reads, request }))
        }
    }
}
