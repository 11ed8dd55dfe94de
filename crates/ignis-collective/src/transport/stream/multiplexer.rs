//! The connection that a stream's links share.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use ignis_os::fork::Generation;
use serde::{Deserialize, Serialize};

use super::link::StreamLink;
use super::reading::{Inbox, Reader};
use super::writing::Writer;
use super::{Stream, WINDOW};
use crate::base::lock;
use crate::net::encode;
use crate::transport::{Connection, Control, LinkSlot, LinkSpec, Opening};

/// How long a link that closes waits for its last bytes to be delivered.
pub const DELIVERY_TIMEOUT: Duration = Duration::from_secs(3);

/// Every multiplexer of the process, for the exit handler.
static ALL: Mutex<Vec<(Generation, Weak<Multiplexer>)>> = Mutex::new(Vec::new());

#[derive(Serialize, Deserialize)]
pub enum ControlMessage {
    /// The reader of the link with this id has consumed so many bytes since the link was opened.
    Credit(u64, u64),
    /// Asks that the stream be read up to this position, whether or not any link wants the bytes.
    Drain(u64),
}

pub struct Multiplexer {
    transport: &'static str,
    pub(super) shared: Mutex<Shared>,
    pub(super) armed: Arc<Armed>,
}

/// All that the links of a stream change.
pub struct Shared {
    pub stream: Box<dyn Stream>,
    pub links: BTreeMap<u64, LinkState>,
    pub reader: Reader,
    pub writer: Writer,
    pub is_broken: bool,
    control: Control,
}

pub struct LinkState {
    pub peer_id: u64,
    pub waker: Waker,
    pub inbox: Inbox,
    /// How many more bytes the link may send.
    pub credit: u64,
    /// How many of this link's bytes the peer is known to have consumed.
    pub acknowledged: u64,
    /// Whether the backlog holds a frame of this link's.
    pub is_queued: bool,
}

impl LinkState {
    /// Takes note that the peer has `consumed` so many bytes since the link was opened.
    pub fn acknowledge(&mut self, consumed: u64) {
        if consumed > self.acknowledged {
            if self.credit == 0 {
                self.waker.wake_by_ref();
            }
            self.credit = self.credit.saturating_add(consumed - self.acknowledged);
            self.acknowledged = consumed;
        }
    }
}

/// The links that sleep on a stream that has no socket, by their ids. The stream wakes them all.
#[derive(Default)]
pub struct Armed(pub Mutex<BTreeMap<u64, Waker>>);

impl Wake for Armed {
    fn wake(self: Arc<Self>) {
        let wakers = std::mem::take(&mut *lock(&self.0));
        wakers.into_values().for_each(Waker::wake);
    }
}

impl Shared {
    pub fn link(&mut self, id: u64) -> &mut LinkState {
        self.links.get_mut(&id).expect("a link's state lives as long as the link")
    }

    pub fn tell_peer(&self, message: &ControlMessage) {
        (self.control.send)(encode(message));
    }
}

impl Multiplexer {
    pub fn start(
        transport: &'static str,
        stream: impl Stream + 'static,
        control: Control,
    ) -> Arc<dyn Connection> {
        let (stream, links, reader, writer) =
            (Box::new(stream), BTreeMap::new(), Reader::default(), Writer::default());
        let shared = Mutex::new(Shared { stream, links, reader, writer, is_broken: false, control });
        let this = Arc::new(Self { transport, shared, armed: Arc::default() });
        let mut all = lock(&ALL);
        all.retain(|(_, other)| other.strong_count() > 0);
        all.push((Generation::current(), Arc::downgrade(&this)));
        this
    }

    /// Waits until the stream has delivered what was written up to `position`, or until `deadline`.
    pub(super) fn deliver(&self, position: u64, deadline: Instant) {
        // The lock is only tried, because at exit its holder may have been ended. Other links go on meanwhile.
        let is_delivered = || {
            let shared = self.shared.try_lock();
            shared.is_ok_and(|mut it| it.writer.position - it.stream.undelivered() >= position)
        };
        while !is_delivered() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

impl Connection for Multiplexer {
    fn transport(&self) -> &'static str {
        self.transport
    }

    fn open(self: Arc<Self>, LinkSpec { id, peer_id, waker, .. }: LinkSpec) -> Opening {
        let state = LinkState {
            peer_id,
            waker,
            inbox: Inbox::default(),
            credit: WINDOW,
            acknowledged: 0,
            is_queued: false,
        };
        lock(&self.shared).links.insert(id, state);
        let mut link = Some(LinkSlot::Other(Box::new(StreamLink::new(self, id))));
        Box::new(move || Ok(link.take()))
    }

    fn is_broken(&self) -> bool {
        lock(&self.shared).is_broken
    }

    fn receive(&self, message: &[u8]) {
        let mut shared = lock(&self.shared);
        match postcard::from_bytes(message) {
            Ok(ControlMessage::Credit(id, consumed)) => {
                if let Some(link) = shared.links.get_mut(&id) {
                    link.acknowledge(consumed);
                }
            }
            Ok(ControlMessage::Drain(position)) => shared.reader.drain = Some((position, Instant::now())),
            Err(_) => shared.is_broken = true,
        }
    }

    fn poll(&self) -> Duration {
        lock(&self.shared).drain()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.read_all();
    }
}

/// Keeps an exit from losing sent data. A kernel delivers what an exiting process has given to TCP, unless the
/// socket has unread input. Nothing delivers what it has given to RDMA.
pub fn deliver_before_exit() {
    // Other threads may have been ended while they held these locks.
    let Ok(all) = ALL.try_lock() else { return };
    let deadline = Instant::now() + DELIVERY_TIMEOUT;
    for multiplexer in all.iter().filter(|(made, _)| !made.is_inherited()).filter_map(|(_, it)| it.upgrade())
    {
        let Ok(mut shared) = multiplexer.shared.try_lock() else { continue };
        shared.read_all();
        let position = shared.writer.position;
        drop(shared);
        multiplexer.deliver(position, deadline);
    }
}
