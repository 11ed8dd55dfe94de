//! Ordered messages to and from one peer. Nothing here blocks, and nothing knows about collectives.
//!
//! A message is a header and a payload. The receiver learns the payload's length from the header,
//! and takes exactly that much before it asks for the next header.

use std::io;
use std::mem::MaybeUninit;
use std::task::Poll;

use ignis_os::doorbell::{Doorbell, Watch};
use ignis_os::socket::Socket;

use super::{LinkKind, loopback, shm, tcp};
use crate::Error;

pub(crate) type Header = [u64; 3];

/// What a connection between two ranks is for. Each has its own, so that none waits behind another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lane {
    Collectives,
    Messages,
    Control,
}

/// Whether the peer may read a payload where it lies. The send then lasts until it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ZeroCopy {
    Never,
    /// Only memory that the peer can map.
    Mapped,
    /// Any memory. The peer must take the payload with `receive`.
    Any,
    /// As `Any`, where the reader has nothing else to do, and so should be given the first bytes early.
    Pipelined,
    /// As `Pipelined`, where the sender's copying would hold its readers up.
    Preferred,
}

/// How far a send has got.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Cursor {
    /// Whether the link has taken the header.
    pub begun: bool,
    /// Payload bytes that the link no longer needs.
    pub bytes: usize,
    /// A tray that already holds the whole payload. Only this send may use it.
    pub(super) tray: Option<shm::Tray>,
}

impl Cursor {
    /// A send whose header the link has taken, with `bytes` of its payload.
    #[inline]
    pub fn at(bytes: usize) -> Self {
        Self { begun: true, bytes, tray: None }
    }

    #[inline]
    pub fn is_done(self, payload_bytes: usize) -> bool {
        self.begun && self.bytes == payload_bytes
    }
}

/// Received bytes that still lie in the link, valid until its next call. A peer that has failed may
/// be changing them, so they are not a slice.
#[derive(Clone, Copy, Debug)]
pub(crate) struct View {
    pub start: *const u8,
    pub bytes: usize,
}

impl View {
    pub const NOTHING: Self = Self { start: std::ptr::dangling(), bytes: 0 };

    #[inline]
    pub fn of(bytes: &[u8]) -> Self {
        Self { start: bytes.as_ptr(), bytes: bytes.len() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Send,
    Receive,
}

/// What each kind of link implements. An error ends the link.
pub(crate) trait Carrier: Send {
    /// Sends some more of a message. The caller repeats the same arguments until `cursor` is done,
    /// and only then begins the next message.
    fn send(
        &mut self,
        header: &Header,
        payload: &[u8],
        zero_copy: ZeroCopy,
        cursor: &mut Cursor,
    ) -> io::Result<()>;

    /// Takes the next message's header, if it has arrived.
    fn header(&mut self) -> io::Result<Option<Header>>;

    /// Shows the next bytes of the payload, of which `left` remain. It shows at least `least`, or none.
    fn borrow(&mut self, least: usize, left: usize) -> io::Result<View>;

    /// Takes bytes that `borrow` showed. An error means that they were not to be trusted.
    fn release(&mut self, bytes: usize) -> io::Result<()>;

    /// Copies out some more of the payload, which `into` is the rest of. Returns how much.
    fn receive(&mut self, into: &mut [MaybeUninit<u8>], streamed: bool) -> io::Result<usize> {
        receive_by_borrowing(self, into, streamed)
    }

    /// Says whether this rank is about to sleep, for links whose peer rings the doorbell.
    fn set_asleep(&mut self, _asleep: bool) {}

    /// The socket to sleep on, for links that have one.
    fn watch(&self, _direction: Direction) -> Option<Watch<'_>> {
        None
    }

    /// Wakes the peer if it sleeps. Follows any progress on the link, after a sequentially consistent fence.
    fn wake_peer(&mut self) {}

    /// Takes back a payload that was lent, because its call has failed.
    fn withdraw(&mut self) {}
}

#[inline]
pub(crate) fn receive_by_borrowing(
    link: &mut (impl Carrier + ?Sized),
    into: &mut [MaybeUninit<u8>],
    streamed: bool,
) -> io::Result<usize> {
    let lent = link.borrow(1, into.len())?;
    let bytes = lent.bytes.min(into.len());
    if bytes > 0 {
        // SAFETY: both ranges hold `bytes`, and the link's memory is not the caller's.
        unsafe { ignis_reduce::copy(lent.start, into.as_mut_ptr().cast(), bytes, streamed) };
        link.release(bytes)?;
    }
    Ok(bytes)
}

/// A link in any state. One that is not open moves nothing.
pub(crate) enum Link {
    /// Not needed so far.
    Absent,
    /// The endpoint thread is connecting it.
    Requested,
    /// Why it is of no use. The endpoint thread decides what that means.
    Broken(Error),
    /// Apart from the others, so that its calls are inlined.
    Shm(Box<shm::Shm>),
    Other(Box<dyn Carrier>),
}

/// Calls a [`Carrier`] method. Gives `$nothing` if the link is not open, or breaks now.
macro_rules! carry {
    ($link:ident, $nothing:expr, |$carrier:ident| $call:expr) => {{
        let result: io::Result<_> = match $link {
            Link::Shm($carrier) => $call,
            Link::Other($carrier) => $call,
            _ => Ok($nothing),
        };
        result.unwrap_or_else(|error| {
            $link.fail(error);
            $nothing
        })
    }};
}

impl Link {
    /// A rank's link to itself.
    pub fn own() -> Self {
        Self::Other(Box::<loopback::Loopback>::default())
    }

    #[cold]
    pub fn fail(&mut self, error: io::Error) {
        *self = Self::Broken(Error::new(crate::ErrorKind::RankLost, error.to_string()));
    }

    #[inline]
    pub fn send(&mut self, header: &Header, payload: &[u8], zero_copy: ZeroCopy, cursor: &mut Cursor) {
        carry!(self, (), |carrier| carrier.send(header, payload, zero_copy, cursor));
    }

    #[inline]
    pub fn header(&mut self) -> Option<Header> {
        carry!(self, None, |carrier| carrier.header())
    }

    #[inline]
    pub fn borrow(&mut self, least: usize, left: usize) -> View {
        carry!(self, View::NOTHING, |carrier| carrier.borrow(least, left))
    }

    /// Returns whether the bytes were good.
    #[inline]
    pub fn release(&mut self, bytes: usize) -> bool {
        carry!(self, false, |carrier| carrier.release(bytes).map(|()| true))
    }

    #[inline]
    pub fn receive(&mut self, into: &mut [MaybeUninit<u8>], streamed: bool) -> usize {
        carry!(self, 0, |carrier| carrier.receive(into, streamed))
    }

    #[inline]
    pub fn wake_peer(&mut self) {
        if let Self::Shm(carrier) = self {
            carrier.wake_peer();
        } else if let Some(carrier) = self.carrier() {
            carrier.wake_peer();
        }
    }

    pub fn watch(&self, direction: Direction) -> Option<Watch<'_>> {
        if let Self::Other(carrier) = self { carrier.watch(direction) } else { None }
    }

    pub fn carrier(&mut self) -> Option<&mut dyn Carrier> {
        match self {
            Self::Shm(carrier) => Some(&mut **carrier),
            Self::Other(carrier) => Some(&mut **carrier),
            _ => None,
        }
    }
}

/// A link whose ends have proved who they are, and are now setting it up.
pub(crate) enum Opening {
    Shm(shm::Opening),
    Tcp(Socket),
}

impl Opening {
    /// `doorbell` is this rank's, and `process` is the id that the peer gave.
    pub fn begin(
        kind: LinkKind,
        socket: Socket,
        process: u32,
        doorbell: &Doorbell,
        ring_bytes: usize,
    ) -> io::Result<Self> {
        match kind {
            LinkKind::SharedMemory => {
                shm::Opening::begin(socket, process, doorbell, ring_bytes).map(Self::Shm)
            }
            LinkKind::Tcp => Ok(Self::Tcp(socket)),
            LinkKind::Rdma => unreachable!("its setup blocks, so it has an opening of its own"),
        }
    }

    /// Call `advance` again when this is readable.
    pub fn socket(&self) -> &Socket {
        match self {
            Self::Shm(opening) => opening.socket(),
            Self::Tcp(socket) => socket,
        }
    }

    /// The link once it is open. Until then, `slot` keeps the opening.
    pub fn advance(self, slot: &mut Option<Self>) -> Poll<io::Result<Link>> {
        match self {
            Self::Shm(opening) => match opening.receive_offer().transpose() {
                Some(offer) => Poll::Ready(
                    offer.and_then(|offer| opening.finish(offer)).map(|link| Link::Shm(Box::new(link))),
                ),
                None => {
                    *slot = Some(Self::Shm(opening));
                    Poll::Pending
                }
            },
            Self::Tcp(socket) => Poll::Ready(Ok(Link::Other(Box::new(tcp::Tcp::new(socket))))),
        }
    }
}

pub(crate) use crate::base::error::garbled;
