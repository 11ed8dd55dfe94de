//! Turns errors into the exceptions of `ignis._errors`.

#![forbid(unsafe_code)]

use ignis::{ErrorKind, rdma};
use pyo3::prelude::*;

pub fn exception(class: &str, message: String, ranks: &[usize]) -> PyErr {
    with_global_ranks(class, message, ranks, ranks)
}

fn with_global_ranks(class: &str, message: String, ranks: &[usize], global_ranks: &[usize]) -> PyErr {
    Python::attach(|py| {
        let made = py
            .import("ignis._errors")
            .and_then(|errors| errors.call_method1(class, (message, ranks, global_ranks)));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

pub fn invalid(message: impl Into<String>) -> PyErr {
    exception("InvalidArgumentError", message.into(), &[])
}

pub fn misuse(message: impl Into<String>) -> PyErr {
    exception("UsageError", message.into(), &[])
}

pub fn in_use(message: impl Into<String>) -> PyErr {
    exception("InUseError", message.into(), &[])
}

pub trait Raise {
    fn raise(self) -> PyErr;
}

impl Raise for ignis::Error {
    fn raise(self) -> PyErr {
        let class = match self.kind() {
            ErrorKind::InvalidArgument | ErrorKind::InvalidSetting => "InvalidArgumentError",
            ErrorKind::InvalidUsage => "UsageError",
            ErrorKind::Mismatch => "MismatchError",
            ErrorKind::RankLost => "RankLostError",
            ErrorKind::Timeout => "TimedOutError",
            ErrorKind::Aborted => "AbortedError",
            ErrorKind::Connection => "UnreachableError",
            ErrorKind::NoMajority => "NoMajorityError",
            ErrorKind::PeerLost => "PeerLostError",
            ErrorKind::InvalidTicket => "InvalidTicketError",
            ErrorKind::Revoked => "RevokedError",
            ErrorKind::OutOfBounds => "OutOfBoundsError",
            ErrorKind::AccessDenied => "AccessDeniedError",
            ErrorKind::InUse => "InUseError",
            ErrorKind::Cancelled => "CancelledError",
            _ => "ResourceError",
        };
        with_global_ranks(class, self.to_string(), self.ranks(), self.global_ranks())
    }
}

impl Raise for ignis::memory::Error {
    fn raise(self) -> PyErr {
        let class = match self {
            Self::Empty
            | Self::OutOfBounds { .. }
            | Self::NoSuchDevice { .. }
            | Self::ForeignStream { .. }
            | Self::BadTicket => "InvalidArgumentError",
            Self::Freed | Self::Forked => "UsageError",
            _ => "ResourceError",
        };
        exception(class, self.to_string(), &[])
    }
}

impl Raise for rdma::Error {
    fn raise(self) -> PyErr {
        use rdma::ErrorKind::*;
        let class = match self.kind() {
            InvalidInput => "InvalidArgumentError",
            InUse => "InUseError",
            Closed | NotConnected => "UsageError",
            TimedOut => "TimedOutError",
            Unreachable | Rejected => "UnreachableError",
            Unavailable | Unsupported | LockedMemoryLimit | AddressInUse | QueueFull
            | CompletionQueueFull => "ResourceError",
            _ => "RdmaError",
        };
        rdma_exception(class, &self)
    }
}

/// An exception whose `code` and `code_name` are the provider's own status, if it gave one.
pub fn rdma_exception(class: &str, error: &rdma::Error) -> PyErr {
    let exception = exception(class, error.to_string(), &[]);
    let Some(native) = error.native_code() else { return exception };
    Python::attach(|py| {
        let value = exception.value(py);
        let set = value.setattr("code", native.value).and_then(|()| value.setattr("code_name", native.name));
        set.err().unwrap_or(exception)
    })
}
