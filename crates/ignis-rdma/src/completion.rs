#![forbid(unsafe_code)]

use std::fmt;

use crate::{Buffer, Buffers, Error, ErrorKind, NativeCode, Result};

/// What a request was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// A receive, filled by the peer's send.
    Receive,
    /// A receive, used up by the peer's write with an immediate value. Its buffers are untouched.
    ReceiveImmediate,
    /// A send.
    Send,
    /// A write to the peer's memory.
    Write,
    /// A read of the peer's memory.
    Read,
    /// A fetch-and-add.
    FetchAdd,
    /// A compare-and-swap.
    CompareSwap,
}

/// The types of queue pair, by number, for programs that store or exchange one.
///
/// There is none to choose: on every provider, each queue pair is of the type [`Rdma`](Self::Rdma).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum QueuePairType {
    /// It sends and receives.
    SendReceive = 0,
    /// It also reads and writes the peer's memory.
    Rdma = 1,
}

/// The class of a [`Status`], with a number that is the same on every provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum CompletionCode {
    /// The request was carried out.
    Success = 0,
    /// The connection ended first.
    Flushed = 1,
    /// The local adapter refused the request.
    LocalError = 2,
    /// The request failed between the two ends: the peer was lost or refused it, or the message did not fit.
    TransportError = 3,
    /// The peer had no receive posted.
    ReceiverNotReady = 4,
}

/// How a request ended. Anything but success ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Status {
    /// The request was carried out.
    Success,
    /// The connection ended first. The request may have been carried out, in whole or in part.
    Flushed,
    /// The local adapter refused the request.
    LocalError,
    /// The peer closed, vanished or stopped answering while the request was under way.
    TransportError,
    /// The peer had no receive posted. Sends are never retried.
    ReceiverNotReady,
    /// The message is longer than the receive.
    ReceiveTooSmall,
    /// The peer refused the token, range or kind of access, and did not say which. Cards report this.
    RemoteAccessError,
    /// The peer does not know the token.
    InvalidToken,
    /// The peer has deregistered the region.
    Deregistered,
    /// The range is not inside the peer's region.
    OutOfBounds,
    /// The peer's region lacks the right.
    AccessDenied,
    /// The peer failed the request in another way.
    RemoteError,
}

impl Status {
    /// The status's class. `as u32` gives its number.
    pub fn code(self) -> CompletionCode {
        use Status::*;
        match self {
            Success => CompletionCode::Success,
            Flushed => CompletionCode::Flushed,
            LocalError => CompletionCode::LocalError,
            ReceiverNotReady => CompletionCode::ReceiverNotReady,
            TransportError | ReceiveTooSmall | RemoteAccessError | InvalidToken | Deregistered
            | OutOfBounds | AccessDenied | RemoteError => CompletionCode::TransportError,
        }
    }

    /// Whether the peer refused access to its memory, with or without saying why.
    pub fn is_remote_access_error(self) -> bool {
        use Status::*;
        matches!(self, RemoteAccessError | InvalidToken | Deregistered | OutOfBounds | AccessDenied)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Success => "success",
            Self::Flushed => "the connection ended first",
            Self::LocalError => "the local adapter refused it",
            Self::TransportError => "the peer closed or vanished",
            Self::ReceiverNotReady => "the peer had no receive posted; post it before the send",
            Self::ReceiveTooSmall => "the message is longer than the receive",
            Self::RemoteAccessError => "the peer refused the token, the range or the kind of access",
            Self::InvalidToken => "the peer does not know the token",
            Self::Deregistered => "the peer has deregistered the region",
            Self::OutOfBounds => "the range is outside the peer's region",
            Self::AccessDenied => "the peer's region lacks the right for this access",
            Self::RemoteError => "the peer could not carry it out",
        })
    }
}

/// A finished request, with its buffers, whether it succeeded or not.
#[derive(Debug)]
#[must_use = "the request may have failed"]
pub struct Completion {
    pub(crate) id: u64,
    pub(crate) queue_pair: Option<u64>,
    pub(crate) operation: Operation,
    pub(crate) status: Status,
    pub(crate) native: Option<NativeCode>,
    pub(crate) bytes: usize,
    pub(crate) immediate: Option<u32>,
    pub(crate) buffers: Buffers,
}

impl Completion {
    /// The number that the request was posted with.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The [`id`](crate::QueuePair::id) of the queue pair that carried the request. It is `None` for a shared
    /// receive that was flushed before any queue pair took it.
    pub fn queue_pair(&self) -> Option<u64> {
        self.queue_pair
    }

    /// What the request was.
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// How the request ended.
    pub fn status(&self) -> Status {
        self.status
    }

    /// The bytes transferred, or the status as an error.
    pub fn result(&self) -> Result<usize> {
        if self.status == Status::Success {
            return Ok(self.bytes);
        }
        let message = format!("{:?} {} failed: {}", self.operation, self.id, self.status);
        Err(Error::new(ErrorKind::Failed(self.status), message).with_native(self.native))
    }

    /// The value that came with the peer's write.
    pub fn immediate(&self) -> Option<u32> {
        self.immediate
    }

    /// The first buffer that was posted, at the length it was posted with.
    pub fn into_buffer(self) -> Option<Buffer> {
        self.buffers.into_buffers().next()
    }

    /// The whole list that was posted.
    pub fn into_list(self) -> Buffers {
        self.buffers
    }
}
