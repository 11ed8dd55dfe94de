#![forbid(unsafe_code)]

use std::sync::Arc;
use std::{fmt, io};

use ignis_os::limits;

use crate::Status;

/// The result of an RDMA call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The kind of an [`Error`], for a program to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The provider or adapter is not there.
    Unavailable,
    /// An argument or setting is wrong, or past a limit.
    InvalidInput,
    /// The adapter lacks this optional capability.
    Unsupported,
    /// The OS will not lock that much memory.
    LockedMemoryLimit,
    /// The memory is lent out or posted.
    InUse,
    /// The send or receive queue is full. Poll its completions, then post again.
    QueueFull,
    /// Every place in the completion queue is reserved. Poll it, then post again.
    CompletionQueueFull,
    /// The queue pair has not been connected yet.
    NotConnected,
    /// The connection has ended.
    Disconnected,
    /// Nothing listens at that address, or it cannot be reached.
    Unreachable,
    /// The peer's application refused the connection; see [`Error::private_data`].
    Rejected,
    /// The port is taken.
    AddressInUse,
    /// The time ran out. Nothing was cancelled by it, except a connect or accept.
    TimedOut,
    /// The adapter has been closed.
    Closed,
    /// A request completed with this status.
    Failed(Status),
    /// The provider or the OS failed in another way.
    Provider,
}

/// A provider's own status, by name and number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NativeCode {
    /// The name in the provider's header, such as `IBV_WC_REM_ACCESS_ERR`.
    pub name: &'static str,
    /// The status's value in that header.
    pub value: u32,
}

impl fmt::Display for NativeCode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}, {:#010x}", self.name, self.value)
    }
}

/// What failed, and what to try.
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    /// The limit that `source` stands for, and the remedy, unless the message has them.
    limit: Option<String>,
    source: Option<Arc<io::Error>>,
    native: Option<NativeCode>,
    private_data: Vec<u8>,
}

impl Error {
    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The provider's own status, if it gave one.
    pub fn native_code(&self) -> Option<NativeCode> {
        self.0.native
    }

    /// What the peer said when it rejected the connection. InfiniBand and RoCE pad it with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.0.private_data
    }

    /// If this process has run out of something, the same failure for `ignis_os::limits` to explain.
    #[doc(hidden)]
    pub fn exhaustion(&self) -> Option<io::Error> {
        let unexplained = || Self(Box::new(Details { limit: None, ..(*self.0).clone() }));
        self.is_exhaustion().then(|| io::Error::other(unexplained()))
    }

    pub(crate) fn is_exhaustion(&self) -> bool {
        self.0.source.as_deref().is_some_and(limits::is_exhaustion)
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Box::new(Details {
            kind,
            message,
            limit: None,
            source: None,
            native: None,
            private_data: Vec::new(),
        }))
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn closed() -> Self {
        Self::new(ErrorKind::Closed, "the adapter has been closed")
    }

    #[cfg_attr(target_os = "macos", expect(dead_code, reason = "macOS has only the soft provider"))]
    pub(crate) fn unanswered() -> Self {
        Self::new(ErrorKind::TimedOut, "the peer did not answer in time")
    }

    pub(crate) fn rejected(private_data: Vec<u8>) -> Self {
        let mut error = Self::new(ErrorKind::Rejected, "the peer rejected the connection");
        error.0.private_data = private_data;
        error
    }

    pub(crate) fn os(source: io::Error) -> Self {
        Self::shared_os(Arc::new(source))
    }

    pub(crate) fn shared_os(source: Arc<io::Error>) -> Self {
        use io::ErrorKind::*;
        let kind = match source.kind() {
            AddrInUse => ErrorKind::AddressInUse,
            ConnectionRefused | HostUnreachable | NetworkUnreachable => ErrorKind::Unreachable,
            TimedOut => ErrorKind::TimedOut,
            _ => ErrorKind::Provider,
        };
        let mut error = Self::new(kind, source.to_string());
        (error.0.limit, error.0.source) = (limits::explain(&source), Some(source));
        error
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    pub(crate) fn with_source(mut self, source: io::Error) -> Self {
        self.0.source = Some(Arc::new(source));
        self
    }

    pub(crate) fn with_native(mut self, native: Option<NativeCode>) -> Self {
        self.0.native = native;
        self
    }

    /// Puts what was being done before the message.
    pub(crate) fn context(mut self, doing: impl fmt::Display) -> Self {
        self.0.message = format!("{doing}: {}", self.0.message);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0.message)?;
        self.0.native.map_or(Ok(()), |native| write!(f, " ({native})"))?;
        self.0.limit.as_ref().map_or(Ok(()), |limit| write!(f, "; {limit}"))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

impl From<ignis_memory::Error> for Error {
    fn from(error: ignis_memory::Error) -> Self {
        let kind = match error {
            ignis_memory::Error::LockedMemoryLimit { .. } => ErrorKind::LockedMemoryLimit,
            ignis_memory::Error::OutOfMemory { .. } => ErrorKind::Provider,
            _ => ErrorKind::InvalidInput,
        };
        Self::new(kind, error.to_string()).with_source(io::Error::other(error))
    }
}

impl<B> From<ignis_memory::cuda::Refused<B>> for Error {
    fn from(refused: ignis_memory::cuda::Refused<B>) -> Self {
        refused.error.into()
    }
}

/// The result keeps the error, which `io::Error::downcast` gives back.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind as Io;
        let kind = match error.kind() {
            ErrorKind::Unavailable => Io::NotFound,
            ErrorKind::InvalidInput | ErrorKind::Failed(Status::ReceiveTooSmall) => Io::InvalidInput,
            ErrorKind::Unsupported => Io::Unsupported,
            ErrorKind::LockedMemoryLimit => Io::OutOfMemory,
            ErrorKind::InUse => Io::ResourceBusy,
            ErrorKind::QueueFull | ErrorKind::CompletionQueueFull => Io::WouldBlock,
            ErrorKind::NotConnected => Io::NotConnected,
            ErrorKind::Disconnected | ErrorKind::Closed | ErrorKind::Failed(Status::Flushed) => {
                Io::ConnectionAborted
            }
            ErrorKind::Failed(Status::TransportError) => Io::ConnectionReset,
            ErrorKind::Failed(status) if status.is_remote_access_error() => Io::PermissionDenied,
            ErrorKind::Rejected => Io::ConnectionRefused,
            ErrorKind::AddressInUse => Io::AddrInUse,
            ErrorKind::TimedOut => Io::TimedOut,
            ErrorKind::Unreachable => error.0.source.as_ref().map_or(Io::HostUnreachable, |it| it.kind()),
            ErrorKind::Failed(_) | ErrorKind::Provider => {
                error.0.source.as_ref().map_or(Io::Other, |it| it.kind())
            }
        };
        Self::new(kind, error)
    }
}

/// An error, with the value that the failed call would have taken.
///
/// It is `Send + Sync`. Converting it to [`Error`] or `io::Error`, as `?` does, keeps only the error.
#[non_exhaustive]
pub struct Refused<T> {
    /// Why the call was refused.
    pub error: Error,
    /// What was passed in, untouched.
    pub value: T,
}

impl<T> Refused<T> {
    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}

impl<T> From<Refused<T>> for io::Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error.into()
    }
}

impl<T> fmt::Display for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> std::error::Error for Refused<T> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

/// Refuses a number outside `min..=max`.
pub(crate) fn check_limit(what: &str, value: usize, min: usize, max: usize) -> Result<()> {
    if (min..=max).contains(&value) {
        return Ok(());
    }
    Err(Error::invalid(format!("{what} is {value}, but must be from {min} to {max}")))
}
