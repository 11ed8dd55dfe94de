//! Sends and receives as the fronts describe them, and what they report.

#![forbid(unsafe_code)]

use std::time::Duration;

use crate::Result;
use crate::model::call::{Region, check_rank, invalid};
use crate::model::element::ElementType;
use crate::model::signature::Signature;

/// Whom to receive from. A rank converts into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// This rank only.
    Rank(usize),
    /// Whichever rank's message comes first.
    Any,
}

impl From<usize> for Source {
    fn from(rank: usize) -> Self {
        Self::Rank(rank)
    }
}

/// Which tag to receive. A `u32` converts into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    /// This tag only.
    Value(u32),
    /// Whichever tag the sender's next message has.
    Any,
}

impl From<u32> for Tag {
    fn from(tag: u32) -> Self {
        Self::Value(tag)
    }
}

/// The message that a receive took, or that a probe found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// The rank that sent it.
    pub source: usize,
    /// Its tag.
    pub tag: u32,
    /// How many elements it has. A probe knows no type, so it counts a struct of 1 KiB or more in bytes.
    pub count: usize,
    /// Its length in bytes.
    pub bytes: usize,
}

impl Received {
    /// What a call that receives no message reports.
    #[inline]
    pub(crate) fn nothing(rank: usize) -> Self {
        Self { source: rank, tag: 0, count: 0, bytes: 0 }
    }
}

/// Which way a [`Message`] goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// A send.
    To(usize),
    /// A receive.
    From(Source),
}

/// What a receive does with the message that it matches. If that does not fit, `Exact` and `UpToBytes` fail the
/// communicator. The others end with a mismatch of their own, and leave the message for another receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit {
    /// The message has the buffer's type and length. A send, and any call on a GPU, is always this.
    Exact,
    /// The message has the buffer's type, and at most its length.
    UpTo,
    /// The message has any type, and at most the buffer's bytes.
    UpToBytes,
    /// The message has this type and any length. The region is not used: the engine allocates memory with this
    /// alignment, which the caller takes or puts back.
    Allocated {
        /// A power of two.
        alignment: usize,
    },
    /// The call only reports the message. The region and the type are not used.
    Probe,
    /// As `Probe`, but the call is cancelled if no message has come.
    TryProbe,
}

/// A send, a receive or a probe.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// The direction and the peer.
    pub route: Route,
    /// A send has a value.
    pub tag: Tag,
    /// The type of its elements.
    pub element: ElementType,
    /// Its buffer.
    pub region: Region,
    /// What a receive accepts.
    pub fit: Fit,
    /// Replaces the communicator's timeout. `Duration::MAX` is none.
    pub timeout: Option<Duration>,
}

impl Message {
    /// An exact one, with the communicator's timeout.
    #[inline]
    pub fn new(route: Route, tag: impl Into<Tag>, element: impl Into<ElementType>, region: Region) -> Self {
        Self { route, tag: tag.into(), element: element.into(), region, fit: Fit::Exact, timeout: None }
    }

    #[inline]
    pub(crate) fn is_send(&self) -> bool {
        matches!(self.route, Route::To(_))
    }

    #[inline]
    pub(crate) fn peer(&self) -> Option<usize> {
        match self.route {
            Route::To(rank) | Route::From(Source::Rank(rank)) => Some(rank),
            Route::From(Source::Any) => None,
        }
    }

    #[inline]
    pub(crate) fn tag(&self) -> Option<u32> {
        if let Tag::Value(tag) = self.tag { Some(tag) } else { None }
    }

    #[inline(always)]
    pub(crate) fn signature(&self) -> Signature {
        let (tag, bytes) = (self.tag().unwrap_or(0), self.region.bytes);
        Signature::message(self.is_send(), self.element, self.peer(), tag, bytes)
            .receiving(self.tag, self.fit)
    }

    #[inline(always)]
    pub(crate) fn check(&self, size: usize) -> Result<()> {
        self.peer().map(|peer| check_rank("peer", peer, size)).transpose()?;
        if self.is_send() && self.tag == Tag::Any {
            return Err(invalid("a send must have a tag; only a receive can take any"));
        }
        self.region.count(self.element, "buffer").map(drop)
    }
}
