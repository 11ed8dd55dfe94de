//! The headers on a link for messages.

#![forbid(unsafe_code)]

use crate::Received;
use crate::model::element::ElementType;
use crate::model::message::{Fit, Message};
use crate::transport::Header;

/// The largest message that is always sent before its receive is posted.
pub const LARGEST_EAGER: usize = 32 << 10;
/// The largest that is sent so if its link has room to spare for it.
pub const LARGEST_SHORT: usize = 128 << 10;

/// What a receive needs to know of a message to match it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Envelope {
    pub element: ElementType,
    pub tag: u32,
    pub bytes: usize,
}

impl Envelope {
    /// Whether a receive that matches the message can take it. A probe takes none.
    #[inline]
    pub fn fits(self, &Message { element, region, fit, .. }: &Message) -> bool {
        let has_type = element == self.element;
        match fit {
            Fit::Exact => has_type && self.bytes == region.bytes,
            Fit::UpTo => has_type && self.bytes <= region.bytes,
            Fit::UpToBytes => self.bytes <= region.bytes,
            Fit::Allocated { .. } => has_type && self.bytes.is_multiple_of(element.size()),
            Fit::Probe | Fit::TryProbe => false,
        }
    }

    /// What a call that counts in elements of `element` reports.
    pub fn received(self, source: usize, element: ElementType) -> Received {
        Received { source, tag: self.tag, count: self.bytes / element.size(), bytes: self.bytes }
    }
}

/// A message is named by its sender's number for it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Frame {
    /// The payload follows.
    Eager(Envelope, u64),
    RequestToSend(Envelope, u64),
    ClearToSend(u64),
    /// The payload of a message that was cleared follows.
    Data(u64),
    /// The payload of a small message follows, without a clear to send, because its sender has credit again.
    Pushed(u64),
    /// The receiver has let go of this many bytes of the sender's window.
    Credit(usize),
    /// No new message will follow, nor any collective after the one with this number.
    Closing(u64),
    /// The answer to `Closing` from a rank that is closing too: no clear to send will follow.
    Closed,
}

const EAGER: u64 = 0;
const REQUEST_TO_SEND: u64 = 1;
/// The frames that have no envelope. The second word says which one it is.
const OTHER: u64 = 2;

impl Frame {
    #[inline]
    pub fn pack(self) -> Header {
        let with = |kind, Envelope { element, tag, bytes }, id| {
            [kind | u64::from(element.code()) << 2 | u64::from(tag) << 32, bytes as u64, id]
        };
        match self {
            Self::Eager(envelope, id) => with(EAGER, envelope, id),
            Self::RequestToSend(envelope, id) => with(REQUEST_TO_SEND, envelope, id),
            Self::ClearToSend(id) => [OTHER, 0, id],
            Self::Data(id) => [OTHER, 1, id],
            Self::Pushed(id) => [OTHER, 2, id],
            Self::Credit(bytes) => [OTHER, 3, bytes as u64],
            Self::Closing(last) => [OTHER, 4, last],
            Self::Closed => [OTHER, 5, 0],
        }
    }

    #[inline(always)]
    pub fn unpack([first, second, last]: Header) -> Option<Self> {
        let envelope = || {
            let element = ElementType::from_code(first as u32 >> 2)?;
            Some(Envelope { element, tag: (first >> 32) as u32, bytes: second as usize })
        };
        Some(match (first & 3, second) {
            (EAGER, bytes) if bytes <= LARGEST_SHORT as u64 => Self::Eager(envelope()?, last),
            (REQUEST_TO_SEND, _) => Self::RequestToSend(envelope()?, last),
            (OTHER, 0) => Self::ClearToSend(last),
            (OTHER, 1) => Self::Data(last),
            (OTHER, 2) => Self::Pushed(last),
            (OTHER, 3) => Self::Credit(last as usize),
            (OTHER, 4) => Self::Closing(last),
            (OTHER, 5) => Self::Closed,
            _ => return None,
        })
    }

    /// The send whose payload follows the header.
    #[inline]
    pub fn payload_of(self) -> Option<u64> {
        if let Self::Eager(_, id) | Self::Data(id) | Self::Pushed(id) = self { Some(id) } else { None }
    }
}
