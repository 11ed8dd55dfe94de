//! The local socket over which two processes pass handles. Only the endpoint thread reads it.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::Waker;
use std::time::Duration;

use ignis_os::Handle;
use ignis_os::doorbell::{Doorbell, Watch};
use ignis_os::limits::is_exhaustion;
use ignis_os::local;
use ignis_os::process::Process;
use ignis_os::segment::Mapping;
use ignis_os::socket::Socket;

use super::segment::Segment;
use super::{Factory, ShmLink, ring_bytes};
use crate::base::error::garbled;
use crate::base::lock;
use crate::transport::{
    Connection, Control, LINK_ID_BITS, LinkSlot, LinkSpec, Opening, Sleeper, TransportFactory, share,
};

// A handle comes with two words. The first has a link's id in its low bits, and one of these above them.
/// The sender's outgoing segment for the link.
const SEGMENT: u64 = 0;
/// A user's shared buffer. The second word is its size, and the slot that it takes is added to this number.
const REGION: u64 = 2;
/// A doorbell, whose id is the second word.
const DOORBELL: u64 = 1;
/// A handle that only the link's user understands.
const OPAQUE: u64 = 1 << 14;

/// How soon to try again to take a handle that this process had no descriptor for.
const RETRY: Duration = Duration::from_millis(20);

pub struct ShmConnection {
    socket: Socket,
    pub peer: Process,
    /// Its only message says that the sender has had no descriptor for a handle.
    control: Control,
    is_broken: AtomicBool,
    /// Whether a handle waits for a free descriptor here, and whether one ever has at the peer.
    is_short: AtomicBool,
    peer_was_short: AtomicBool,
    inboxes: Mutex<BTreeMap<u64, Weak<Inbox>>>,
    /// The peer's doorbells by their ids, and the ids of this process's that the peer has.
    doorbells: Mutex<BTreeMap<u32, Doorbell>>,
    given_doorbells: Mutex<BTreeSet<u32>>,
}

/// What has arrived for one link.
pub struct Inbox {
    waker: Waker,
    segment: Mutex<Option<Handle>>,
    /// Why a handle, which may have been this link's, could not be taken.
    pub shortage: OnceLock<Arc<io::Error>>,
    /// The slots of shared buffers, in the order of arrival, each with its mapping unless that failed.
    pub regions: Mutex<Vec<(usize, Option<Mapping>)>>,
    /// Opaque handles, in the order of arrival.
    pub handles: Mutex<Vec<Handle>>,
}

impl ShmConnection {
    pub fn new(socket: Socket, peer_process: u32, control: Control) -> io::Result<Self> {
        let peer = local::peer(&socket, peer_process)?;
        let (is_broken, is_short, peer_was_short, inboxes, doorbells, given_doorbells) = Default::default();
        Ok(Self {
            socket,
            peer,
            control,
            is_broken,
            is_short,
            peer_was_short,
            inboxes,
            doorbells,
            given_doorbells,
        })
    }

    fn send(&self, link: u64, kind: u64, word: u64, handle: &Handle) -> io::Result<()> {
        local::send_handles(&self.socket, &self.peer, [link | kind << LINK_ID_BITS, word], &[handle])
    }

    pub fn send_region(&self, link: u64, slot: usize, bytes: usize, handle: &Handle) -> io::Result<()> {
        self.send(link, REGION + slot as u64, bytes as u64, handle)
    }

    pub fn send_opaque(&self, link: u64, handle: &Handle) -> io::Result<()> {
        self.send(link, OPAQUE, 0, handle)
    }

    pub fn is_other_user(&self) -> bool {
        local::is_other_user(&self.socket)
    }

    /// Lets the peer ring a doorbell by its id. Returns false if the peer may not get it soon.
    pub fn give_doorbell(&self, sleeper: &Sleeper) -> bool {
        if self.peer_was_short.load(Relaxed) {
            return false;
        }
        let mut given = lock(&self.given_doorbells);
        given.contains(&sleeper.id)
            || self.send(0, DOORBELL, sleeper.id.into(), sleeper.doorbell.handle()).is_ok()
                && given.insert(sleeper.id)
    }

    /// Rings one of the peer's doorbells. One that has yet to arrive is rung when it does.
    #[cold]
    pub fn ring(&self, id: u32) {
        if let Some(doorbell) = lock(&self.doorbells).get(&id) {
            doorbell.ring();
        }
    }

    pub fn close_link(&self, id: u64) {
        lock(&self.inboxes).retain(|&other, inbox| other != id && inbox.strong_count() > 0);
    }

    fn open_inboxes(&self) -> Vec<Arc<Inbox>> {
        lock(&self.inboxes).values().filter_map(Weak::upgrade).collect()
    }

    /// Has the links at both ends do without the handle that cannot be taken. Only one that is opening must fail.
    fn note_shortage(&self, error: io::Error) {
        if !self.is_short.swap(true, Relaxed) {
            (self.control.send)(Vec::new());
        }
        let error = Arc::new(error);
        for inbox in self.open_inboxes() {
            if inbox.shortage.set(Arc::clone(&error)).is_ok() {
                inbox.waker.wake_by_ref();
            }
        }
    }

    /// Returns whether a handle had arrived.
    fn receive_handles(&self) -> io::Result<bool> {
        let Some(mut message) = local::receive_handles(&self.socket)? else { return Ok(false) };
        let [first, word] = message.words;
        let (link, kind) = (first & ((1 << LINK_ID_BITS) - 1), first >> LINK_ID_BITS);
        let handle = message.handles.pop().ok_or_else(|| garbled("a message with no handle"))?;
        let inbox = lock(&self.inboxes).get(&link).and_then(Weak::upgrade);
        match (kind, inbox) {
            (DOORBELL, _) => {
                lock(&self.doorbells).insert(word as u32, Doorbell::from_handle(handle));
                self.ring(word as u32);
            }
            (SEGMENT, Some(inbox)) => *lock(&inbox.segment) = Some(handle),
            (OPAQUE, Some(inbox)) => {
                lock(&inbox.handles).push(handle);
                inbox.waker.wake_by_ref();
            }
            (REGION.., Some(inbox)) => {
                let mapping = Mapping::read_only(&handle, word as usize).ok();
                lock(&inbox.regions).push(((kind - REGION) as usize, mapping));
                inbox.waker.wake_by_ref();
            }
            // The link has closed.
            (_, None) => {}
        }
        Ok(true)
    }
}

impl Connection for ShmConnection {
    fn transport(&self) -> &'static str {
        Factory.name()
    }

    fn open(self: Arc<Self>, LinkSpec { id, peer_id, topology, peer_node, waker }: LinkSpec) -> Opening {
        let (segment, shortage, regions, handles) = Default::default();
        let inbox = Arc::new(Inbox { waker, segment, shortage, regions, handles });
        lock(&self.inboxes).insert(id, Arc::downgrade(&inbox));
        let (ring_bytes, mut outgoing) = (ring_bytes(&topology), None);
        Box::new(move || {
            if outgoing.is_none() {
                let (handle, segment) = Segment::create(ring_bytes, peer_node)?;
                match self.send(peer_id, SEGMENT, 0, &handle) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                    sent => outgoing = Some(sent.map(|()| segment)?),
                }
            }
            let Some(handle) = lock(&inbox.segment).take() else {
                return match inbox.shortage.get() {
                    Some(shortage) => Err(share(shortage)),
                    None if self.is_broken() => Err(io::ErrorKind::UnexpectedEof.into()),
                    None => Ok(None),
                };
            };
            let segments = [outgoing.take().expect("it was made above"), Segment::open(&handle, ring_bytes)?];
            let link = ShmLink::new(segments, Arc::clone(&self), [id, peer_id], Arc::clone(&inbox));
            Ok(Some(LinkSlot::Shm(Box::new(link))))
        })
    }

    fn is_broken(&self) -> bool {
        self.is_broken.load(Relaxed)
    }

    fn receive(&self, _: &[u8]) {
        self.peer_was_short.store(true, Relaxed);
        self.open_inboxes().iter().for_each(|inbox| inbox.waker.wake_by_ref());
    }

    fn poll(&self) -> Duration {
        while !self.is_broken() {
            match self.receive_handles() {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) if is_exhaustion(&error) => {
                    self.note_shortage(error);
                    return RETRY;
                }
                Err(_) => self.is_broken.store(true, Relaxed),
            }
        }
        self.is_short.store(false, Relaxed);
        Duration::MAX
    }

    fn watch(&self) -> Option<Watch<'_>> {
        (!self.is_broken() && !self.is_short.load(Relaxed)).then(|| Watch::new(&self.socket, true, false))
    }
}
