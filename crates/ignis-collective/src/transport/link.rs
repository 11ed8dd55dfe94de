//! Ordered messages between two ranks of one communicator. No method blocks, and none knows about collectives.
//!
//! A message is a header and a payload. The receiver learns the payload's length from the header, and takes
//! exactly that much before it asks for the next header.

use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;

use ignis_os::limits::{describe, is_exhaustion};
use serde::{Deserialize, Serialize};

use super::loopback::Loopback;
use super::shm::{PingPongBuffer, ShmLink};
use super::{RdmaPeer, Receipt, Sleeper, Transit, WaitSet};
use crate::{Error, ErrorKind};

pub(crate) type Header = [u64; 3];

/// What a link is for. A pair of ranks has one for each, so that a message never waits behind a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Lane {
    Collectives,
    Messages,
}

/// Whether the peer may read a payload straight from the sender's memory. The send then lasts until it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ZeroCopy {
    /// The send must not wait for the peer to use the payload. A link may still let it [read ahead](Link::read_ahead).
    Never,
    /// Only from memory that the peer can map, or that a card can read.
    Mapped,
    /// As `Mapped`, however short it is, for a payload that so many peers read that copying it to each would cost more.
    Shared,
    /// From any memory. The peer must take the payload with [`Link::receive`].
    Any,
    /// As `Any`, for a reader that has nothing else to do and so should get the first bytes early.
    Pipelined,
    /// As `Pipelined`, for a sender with so many readers that its own copying would hold them up.
    Preferred,
}

/// How far a send has got.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Cursor {
    /// Whether the link has taken the header.
    pub begun: bool,
    /// Payload bytes that the link no longer needs.
    pub bytes: usize,
    /// A buffer of the link's that already holds the whole payload. See [`Link::reply_in_place`].
    pub(super) reply: Option<PingPongBuffer>,
}

impl Cursor {
    /// A send whose header the link has taken, with `bytes` of its payload.
    #[inline]
    pub fn at(bytes: usize) -> Self {
        Self { begun: true, bytes, reply: None }
    }

    #[inline]
    pub fn is_done(self, payload_bytes: usize) -> bool {
        self.begun && self.bytes == payload_bytes
    }
}

/// Received bytes that still lie in the link, and stay valid until its next call. A peer that has failed may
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Direction {
    Send,
    Receive,
}

/// An open link. An error from any method ends it.
pub(crate) trait Link: Send {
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
    fn peek(&mut self, least: usize, left: usize) -> io::Result<View>;

    /// Takes bytes that `peek` showed. An error means that the sender may have changed them meanwhile.
    fn consume(&mut self, bytes: usize) -> io::Result<()>;

    /// Copies out some more of the payload, whose rest `into` has room for. Returns how many bytes.
    /// With `streamed`, the stores may bypass the cache. A device may go on filling `into` after this returns, so the
    /// memory must stay the link's until the whole payload is counted, or the link is revoked or dropped.
    fn receive(&mut self, into: &mut [MaybeUninit<u8>], streamed: bool) -> io::Result<usize> {
        receive_by_peeking(self, into, streamed)
    }

    /// Takes in more of a payload that the caller has no room for yet, if its sender waits for that. Returns whether
    /// the link should be armed for receiving.
    fn read_ahead(&mut self) -> io::Result<bool> {
        Ok(false)
    }

    /// Offers the memory that `peek` has just shown, all `bytes` of it, as the place to write a reply of the same
    /// length. The later send with the cursor `reply` then copies nothing. The bytes must be consumed at once.
    fn reply_in_place(&mut self, _bytes: usize, _reply: &mut Cursor) -> Option<*mut u8> {
        None
    }

    /// Arranges that `sleeper` is woken once the link can move in `direction`, by adding to `wait` if need be.
    /// The caller then makes a sequentially consistent fence, and tries the link once more before it sleeps.
    fn arm(&mut self, _direction: Direction, _sleeper: &Sleeper, _wait: &mut WaitSet) {}

    /// Undoes `arm`.
    fn disarm(&mut self) {}

    /// Wakes the peer if it sleeps. The caller has made a sequentially consistent fence since its progress.
    fn wake_peer(&mut self) {}

    /// Makes sure that the peer no longer trusts what it reads of a zero-copy payload, whose call has failed, and
    /// that nothing more is written to a receive's memory. The link is of no use afterwards.
    fn revoke(&mut self) {}

    /// How its queued bytes have fared since the last call. A link whose peer sees them at once has none.
    fn transit(&mut self) -> Transit {
        Transit::default()
    }

    /// What tells when its messages have been delivered, unless that is so as soon as they are sent.
    fn receipt(&self) -> Option<Arc<dyn Receipt>> {
        None
    }

    /// What reads the peer's GPU memory, if the link runs on RDMA.
    fn rdma_peer(&self) -> Option<RdmaPeer> {
        None
    }
}

#[inline]
pub(super) fn receive_by_peeking(
    link: &mut (impl Link + ?Sized),
    into: &mut [MaybeUninit<u8>],
    streamed: bool,
) -> io::Result<usize> {
    let view = link.peek(1, into.len())?;
    let bytes = view.bytes.min(into.len());
    if bytes > 0 {
        // SAFETY: both ranges hold `bytes`, and `into` is borrowed exclusively, so it is not the link's memory.
        unsafe { ignis_reduce::copy(view.start, into.as_mut_ptr().cast(), bytes, streamed) };
        link.consume(bytes)?;
    }
    Ok(bytes)
}

/// A link in any state. One that is not open moves nothing.
pub(crate) enum LinkSlot {
    /// Not needed so far.
    Absent,
    /// The endpoint thread is opening it.
    Requested,
    /// Why it is of no use. The failure detector decides what that means for the communicator.
    Broken(Error),
    /// Shared memory has a variant of its own so that its calls are inlined.
    Shm(Box<ShmLink>),
    Other(Box<dyn Link>),
}

/// Calls a [`Link`] method. Gives `$nothing` if the link is not open, or breaks now.
macro_rules! if_open {
    ($slot:ident, $nothing:expr, |$link:ident| $call:expr) => {{
        let result: io::Result<_> = match $slot {
            LinkSlot::Shm($link) => $call,
            LinkSlot::Other($link) => $call,
            _ => Ok($nothing),
        };
        result.unwrap_or_else(|error| {
            *$slot = LinkSlot::broken(error);
            $nothing
        })
    }};
}

impl LinkSlot {
    /// A rank's link to itself.
    pub fn loopback() -> Self {
        Self::Other(Box::<Loopback>::default())
    }

    #[cold]
    pub fn broken(error: io::Error) -> Self {
        Self::Broken(match is_exhaustion(&error) {
            true => Error::new(ErrorKind::System, describe(&error)),
            false => Error::new(ErrorKind::RankLost, error.to_string()),
        })
    }

    #[inline]
    pub fn send(&mut self, header: &Header, payload: &[u8], zero_copy: ZeroCopy, cursor: &mut Cursor) {
        if_open!(self, (), |link| link.send(header, payload, zero_copy, cursor));
    }

    #[inline]
    pub fn header(&mut self) -> Option<Header> {
        if_open!(self, None, |link| link.header())
    }

    #[inline]
    pub fn peek(&mut self, least: usize, left: usize) -> View {
        if_open!(self, View::NOTHING, |link| link.peek(least, left))
    }

    /// Returns whether the bytes were good.
    #[inline]
    pub fn consume(&mut self, bytes: usize) -> bool {
        if_open!(self, false, |link| link.consume(bytes).map(|()| true))
    }

    #[inline]
    pub fn receive(&mut self, into: &mut [MaybeUninit<u8>], streamed: bool) -> usize {
        if_open!(self, 0, |link| link.receive(into, streamed))
    }

    #[inline]
    pub fn read_ahead(&mut self) -> bool {
        if_open!(self, false, |link| link.read_ahead())
    }

    #[inline]
    pub fn reply_in_place(&mut self, bytes: usize, reply: &mut Cursor) -> Option<*mut u8> {
        if_open!(self, None, |link| Ok(link.reply_in_place(bytes, reply)))
    }

    #[inline]
    pub fn wake_peer(&mut self) {
        match self {
            Self::Shm(link) => link.wake_peer(),
            Self::Other(link) => link.wake_peer(),
            _ => {}
        }
    }

    /// The link, if it is open.
    pub fn link(&mut self) -> Option<&mut dyn Link> {
        match self {
            Self::Shm(link) => Some(&mut **link),
            Self::Other(link) => Some(&mut **link),
            _ => None,
        }
    }
}
