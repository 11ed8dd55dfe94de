//! Says which limit of the process or its host an error stands for, and what to do about it.
//!
//! Some error codes have one meaning, such as `EMFILE`. Others depend on the call: `EAGAIN` is a lack of threads only
//! when it comes from starting one. The caller marks those with [`Limit::caused`].

#[cfg_attr(linux, path = "linux.rs")]
#[cfg_attr(posix, path = "posix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod sys;
#[cfg(unix)]
mod unix;

use std::{error, fmt, io};

/// Something that a process can run out of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// This process's descriptors, handles or sockets.
    Descriptors,
    /// The open files of the whole host.
    HostFiles,
    /// Descriptors that have been sent to another process and not yet received.
    DescriptorsInFlight,
    /// Memory, address space or mappings.
    Memory,
    /// Memory that is kept in RAM, as an RDMA card needs it to be.
    LockedMemory,
    /// The size of a file, which shared memory is too.
    FileSize,
    /// Threads and processes.
    Threads,
    /// The ports that the system picks from.
    Ports,
    /// The kernel's memory for sockets.
    SocketBuffers,
    /// The sockets that pollers watch.
    Watches,
}

impl Limit {
    /// Marks `error` as this limit's doing. Its text stays the same, but it no longer has an OS code.
    pub fn caused(self, error: io::Error) -> io::Error {
        exhausted(error, sys::explain(self))
    }

    /// The limit's name, its present value and the remedy.
    pub fn explain(self) -> String {
        sys::explain(self)
    }
}

#[derive(Debug)]
struct Exhausted {
    error: io::Error,
    explanation: String,
}

impl fmt::Display for Exhausted {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(formatter)
    }
}

impl error::Error for Exhausted {}

fn exhausted(error: io::Error, explanation: String) -> io::Error {
    // The original kind may be one that callers retry, such as `WouldBlock`.
    let kind = match error.kind() {
        io::ErrorKind::OutOfMemory => io::ErrorKind::OutOfMemory,
        _ => io::ErrorKind::QuotaExceeded,
    };
    io::Error::new(kind, Exhausted { error, explanation })
}

enum Cause<'a> {
    Marked(&'a str),
    Code(Limit),
}

/// Looks at the error, and at those that it wraps.
fn cause(error: &io::Error) -> Option<Cause<'_>> {
    let Some(inner) = error.get_ref() else {
        let by_kind = (error.kind() == io::ErrorKind::OutOfMemory).then_some(Limit::Memory);
        return error.raw_os_error().and_then(sys::limit_of).or(by_kind).map(Cause::Code);
    };
    let mut chain = std::iter::successors(Some(inner as &dyn error::Error), |inner| inner.source());
    let wrapped = chain.find_map(|inner| match inner.downcast_ref::<Exhausted>() {
        Some(marked) => Some(Cause::Marked(&marked.explanation)),
        None => cause(inner.downcast_ref()?),
    });
    wrapped.or((error.kind() == io::ErrorKind::OutOfMemory).then_some(Cause::Code(Limit::Memory)))
}

/// Whether the error is a lack of something in this process or on its host, and so says nothing about a peer.
pub fn is_exhaustion(error: &io::Error) -> bool {
    cause(error).is_some()
}

/// The limit that the error stands for, its value and the remedy. The error's own text is not part of it.
pub fn explain(error: &io::Error) -> Option<String> {
    cause(error).map(|cause| match cause {
        Cause::Marked(explanation) => explanation.to_owned(),
        Cause::Code(limit) => limit.explain(),
    })
}

/// The error's text, followed by what [`explain`] says.
pub fn describe(error: &io::Error) -> String {
    explain(error).map_or_else(|| error.to_string(), |explanation| format!("{error}; {explanation}"))
}

/// Fails unless the process can map `bytes` more and still have a few megabytes of address space. Rust aborts when
/// a small allocation fails, so a large one must not take the last of it. Without a limit, this is two system calls.
pub fn check_address_space(bytes: usize) -> io::Result<()> {
    sys::check_address_space(bytes)
}

/// Fails if using `bytes` more of memory would bring a cgroup's out-of-memory killer. It reads several files, so
/// less than 256 KiB passes unchecked.
pub fn check_memory(bytes: usize) -> io::Result<()> {
    sys::check_memory(bytes, true)
}

/// As `Vec::reserve`, but a large growth is first checked against the limits, and a refusal is an error.
#[inline]
pub fn reserve<T>(vector: &mut Vec<T>, additional: usize) -> io::Result<()> {
    #[cold]
    fn grow<T>(vector: &mut Vec<T>, additional: usize) -> io::Result<()> {
        let capacity = vector.len().saturating_add(additional).max(vector.capacity().saturating_mul(2));
        let bytes = capacity.saturating_mul(size_of::<T>());
        if bytes >= 64 << 10 {
            check_address_space(bytes)?;
            check_memory(additional.saturating_mul(size_of::<T>()))?;
        }
        vector.try_reserve(additional).map_err(|_| io::ErrorKind::OutOfMemory.into())
    }
    if vector.capacity() - vector.len() >= additional { Ok(()) } else { grow(vector, additional) }
}

#[cfg(unix)]
pub(crate) use unix::{check_file_size, take_memory};

/// A size for people to read.
fn size(bytes: u64) -> String {
    match bytes {
        ..0x400 => format!("{bytes} bytes"),
        0x400..0x10_0000 => format!("{} KiB", bytes >> 10),
        _ => format!("{} MiB", bytes >> 20),
    }
}
