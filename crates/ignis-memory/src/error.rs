#![forbid(unsafe_code)]

use std::io;

use ignis_os::limits;

use crate::cuda::DriverError;

/// The result of a memory operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why memory could not be allocated or used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A size of zero was asked for.
    #[error("cannot allocate 0 bytes; ask for at least 1")]
    Empty,
    /// The system has too little memory, or this process has reached a limit that the message names.
    #[error("cannot allocate {bytes} bytes: {source}; {}", remedy(source))]
    #[non_exhaustive]
    OutOfMemory {
        /// The size asked for.
        bytes: usize,
        /// What the OS said.
        source: io::Error,
    },
    /// The OS will not lock this much memory.
    #[error("cannot lock {bytes} bytes in RAM: {}; {}", why_not(*limit, source), ignis_os::locked::REMEDY)]
    #[non_exhaustive]
    LockedMemoryLimit {
        /// The size asked for.
        bytes: usize,
        /// How many bytes the process may lock in all, where the OS sets a fixed limit.
        limit: Option<u64>,
        /// What the OS said.
        source: io::Error,
    },
    /// The memory was used after `free`.
    #[error("the memory has been freed; allocate it again")]
    Freed,
    /// A range does not lie inside the memory.
    #[error("{count} bytes at offset {offset} do not fit in {size} bytes of memory")]
    #[non_exhaustive]
    OutOfBounds {
        /// Where the range starts.
        offset: usize,
        /// The length of the range, in bytes.
        count: usize,
        /// The size of the memory, in bytes.
        size: usize,
    },
    /// There is no working CUDA driver, or no GPU.
    #[error("CUDA is not available: {reason}")]
    #[non_exhaustive]
    NoCuda {
        /// Why CUDA is not available, and what to do.
        reason: String,
    },
    /// No GPU has this ordinal.
    #[error(
        "there is no GPU {ordinal}: this process sees {count}, counted from 0; check CUDA_VISIBLE_DEVICES"
    )]
    #[non_exhaustive]
    NoSuchDevice {
        /// The ordinal asked for.
        ordinal: usize,
        /// How many GPUs there are.
        count: usize,
    },
    /// The GPU or its driver lacks a feature.
    #[error("GPU {device} does not support {what}; `ignis info` shows what it does support")]
    #[non_exhaustive]
    Unsupported {
        /// The GPU's ordinal.
        device: usize,
        /// The feature.
        what: &'static str,
    },
    /// The GPU has too little free memory.
    #[error("GPU {device} has no room for {bytes} bytes; ask for less, or free other buffers")]
    #[non_exhaustive]
    OutOfDeviceMemory {
        /// The GPU's ordinal.
        device: usize,
        /// The size asked for.
        bytes: usize,
    },
    /// The CUDA driver refused a call.
    #[error(transparent)]
    Driver(#[from] DriverError),
    /// CUDA was used in a forked child of the process that had started it.
    #[error("CUDA does not work after a fork; start the process afresh instead")]
    Forked,
    /// A stream was given something of another GPU's.
    #[error(
        "the stream is on GPU {stream} but the buffer or event is on GPU {other}; use a stream of that GPU"
    )]
    #[non_exhaustive]
    WrongDevice {
        /// The ordinal of the stream's GPU.
        stream: usize,
        /// The ordinal of the other GPU.
        other: usize,
    },
    /// A raw stream belongs to another GPU, or to a context that is not a primary one.
    #[error("the stream is not in GPU {device}'s primary context; make it after cudaSetDevice({device})")]
    #[non_exhaustive]
    ForeignStream {
        /// The ordinal of the GPU that the stream should belong to.
        device: usize,
    },
    /// The stream is being captured into a graph.
    #[error("Ignis calls cannot be captured into a CUDA graph; make this one outside the capture")]
    Capturing,
    /// The buffer was not allocated in the way that the call needs.
    #[error("this needs a buffer that this process allocated with {needed}")]
    #[non_exhaustive]
    WrongAllocation {
        /// The kind of allocation that the call needs.
        needed: &'static str,
    },
    /// Imported memory does not hold a whole number of elements.
    #[error(
        "{bytes} bytes are not a whole number of {element}-byte elements; import it as the exporter's type"
    )]
    #[non_exhaustive]
    PartialElement {
        /// The size of the memory.
        bytes: usize,
        /// The size of one element.
        element: usize,
    },
    /// The text is not the ticket of an offer.
    #[error("this is not a ticket for GPU memory; pass the text of Offer::ticket unchanged")]
    BadTicket,
    /// Nothing is offered under the ticket.
    #[error(
        "nothing is offered under this ticket; the Offer must still exist, on this host and for this user"
    )]
    NoOffer,
    /// The OS failed to pass a handle between processes.
    #[error("cannot share GPU memory with another process: {}", limits::describe(source))]
    #[non_exhaustive]
    Sharing {
        /// What the OS said.
        source: io::Error,
    },
}

/// The result keeps the error, which `io::Error::downcast` gives back.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use Error::*;
        let kind = match &error {
            OutOfMemory { .. } | LockedMemoryLimit { .. } | OutOfDeviceMemory { .. } => {
                io::ErrorKind::OutOfMemory
            }
            NoCuda { .. } | NoSuchDevice { .. } | NoOffer => io::ErrorKind::NotFound,
            Unsupported { .. } | Forked | Capturing => io::ErrorKind::Unsupported,
            Sharing { source } => source.kind(),
            Driver(_) => io::ErrorKind::Other,
            _ => io::ErrorKind::InvalidInput,
        };
        Self::new(kind, error)
    }
}

fn remedy(source: &io::Error) -> String {
    limits::explain(source).unwrap_or_else(|| "ask for less".into())
}

fn why_not(limit: Option<u64>, source: &io::Error) -> String {
    match limit {
        Some(limit) => format!("this process may lock only {limit} bytes in all"),
        None => source.to_string(),
    }
}
