//! The connection that a stream's links share.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use ignis_os::exit::{lock_at_exit, other_threads_have_ended};
use ignis_os::fork::{ForkSafe, Generation};
use serde::{Deserialize, Serialize};

use super::link::StreamLink;
use super::multipath::PathMessage;
use super::reading::{Inbox, Reader};
use super::tracking::Marks;
use super::writing::Writer;
use super::{Stream, WINDOW};
use crate::base::lock;
use crate::net::{Channel, encode};
use crate::transport::{Connection, Control, Demand, LinkSlot, LinkSpec, Opening, TransportFactory, tcp};

/// How long a link of a communicator that has failed still waits for its last bytes. A healthy one has seen them
/// delivered before it closes.
pub const DELIVERY_TIMEOUT: Duration = Duration::from_secs(3);

/// Every multiplexer of the process, for the exit handler.
static ALL: ForkSafe<Mutex<Vec<Registered>>> = ForkSafe::new(Mutex::new(Vec::new()));
type Registered = (Generation, Weak<Multiplexer>);

#[derive(Serialize, Deserialize)]
pub enum ControlMessage {
    /// The reader of the link with this id has consumed so many bytes since the link was opened.
    Credit(u64, u64),
    /// Asks that the stream be read up to this position, whether or not any link wants the bytes. The answer is
    /// `Received` once it has been, or else `Broken`.
    Drain(u64),
    /// Asks for `Received`, and for `Queued` of the link with this id.
    Ask(u64),
    /// The stream has been read up to this position.
    Received(u64),
    /// What has been sent to the link with this id ends at this position.
    Queued(u64, u64),
    Broken,
    Path(PathMessage),
}

pub struct Multiplexer {
    transport: Mutex<&'static str>,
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
    pub marks: Marks,
    /// Why the inbox could not take the link's bytes. All later ones are dropped too.
    pub shortage: Option<Arc<io::Error>>,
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

    pub fn is_peer_gone(&self) -> bool {
        self.control.peer.strong_count() == 0
    }

    pub fn tell_peer(&self, message: &ControlMessage) {
        (self.control.send)(encode(message));
    }
}

impl Multiplexer {
    pub fn start(transport: &'static str, stream: Box<dyn Stream>, control: Control) -> Arc<dyn Connection> {
        let (stream, links, reader, writer) = (stream, BTreeMap::new(), Reader::default(), Writer::default());
        let shared = Mutex::new(Shared { stream, links, reader, writer, is_broken: false, control });
        let this = Arc::new(Self { transport: Mutex::new(transport), shared, armed: Arc::default() });
        let mut all = lock(&ALL);
        all.retain(|(_, other)| other.strong_count() > 0);
        all.push((Generation::current(), Arc::downgrade(&this)));
        this
    }

    /// Waits until the stream has delivered what was written up to `position`, or until `deadline`.
    pub(super) fn deliver(&self, position: u64, deadline: Instant) {
        let is_delivered = || {
            let Shared { writer, stream, .. } = &mut *lock(&self.shared);
            writer.delivered >= position || writer.position - stream.undelivered() >= position
        };
        while !is_delivered() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

impl Connection for Multiplexer {
    fn transport(&self) -> &'static str {
        *lock(&self.transport)
    }

    fn open(self: Arc<Self>, LinkSpec { id, peer_id, waker, .. }: LinkSpec) -> Opening {
        let state = LinkState {
            peer_id,
            waker,
            inbox: Inbox::default(),
            credit: WINDOW,
            acknowledged: 0,
            is_queued: false,
            marks: Marks::default(),
            shortage: None,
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
            Ok(ControlMessage::Drain(position)) => {
                let earlier = shared.reader.drain.map_or(0, |(earlier, _)| earlier);
                shared.reader.drain = Some((position.max(earlier), Instant::now()));
            }
            Ok(ControlMessage::Ask(id)) => shared.answer(id),
            Ok(ControlMessage::Received(position)) => {
                (shared.writer.delivered, shared.writer.answers) = (position, shared.writer.answers + 1);
            }
            Ok(ControlMessage::Queued(id, position)) => {
                if let Some(link) = shared.links.get_mut(&id) {
                    link.marks.expected_until = position;
                }
            }
            Ok(ControlMessage::Path(message)) => {
                if let Some(multipath) = shared.stream.multipath() {
                    multipath.hear(message);
                }
            }
            Ok(ControlMessage::Broken) | Err(_) => shared.is_broken = true,
        }
    }

    fn poll(&self) -> Duration {
        let mut shared = lock(&self.shared);
        shared.drain().min(shared.stream.multipath().map_or(Duration::MAX, |multipath| multipath.poll()))
    }

    fn demand(&self) -> Option<Demand> {
        lock(&self.shared).stream.multipath().map(|multipath| multipath.demand())
    }

    fn add_path(&self, channel: Channel) -> Option<String> {
        let mut shared = lock(&self.shared);
        let multipath = shared.stream.multipath()?;
        multipath.add_channel(channel);
        let before = std::mem::replace(&mut *lock(&self.transport), tcp::Factory.name());
        let cause =
            || multipath.failure().map_or("the other end has given it up".into(), ToString::to_string);
        (before != tcp::Factory.name()).then(cause)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.read_all();
    }
}

fn in_this_process(all: &[Registered]) -> Vec<Arc<Multiplexer>> {
    all.iter().filter(|(made, _)| !made.is_inherited()).filter_map(|(_, it)| it.upgrade()).collect()
}

/// Whether an exit handler can use every stream. The exit may have ended a thread that held a lock, or may come
/// from a signal that has interrupted one.
pub fn is_usable_at_exit() -> bool {
    let is_usable = |it: &Arc<Multiplexer>| {
        lock_at_exit(&it.shared)
            .is_some_and(|shared| !(other_threads_have_ended() && shared.stream.has_threads()))
    };
    lock_at_exit(&ALL).map(|all| in_this_process(&all)).is_some_and(|all| all.iter().all(is_usable))
}

/// Does what it can at exit for communicators that have failed. Linux delivers what an exiting process has given to
/// TCP, unless the socket has unread input. Nothing delivers what it has given to RDMA.
pub fn deliver_before_exit() {
    let (all, deadline) = (in_this_process(&lock(&ALL)), Instant::now() + DELIVERY_TIMEOUT);
    for multiplexer in all {
        let mut shared = lock(&multiplexer.shared);
        shared.read_all();
        let position = shared.writer.position;
        drop(shared);
        multiplexer.deliver(position, deadline);
    }
}
