use std::io;

/// The result of a memory operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why memory could not be allocated or used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A size of zero was asked for.
    #[error("cannot allocate 0 bytes; ask for at least 1")]
    Empty,
    /// The system has too little memory or address space.
    #[error("cannot allocate {bytes} bytes: {source}; ask for less")]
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
}

fn why_not(limit: Option<u64>, source: &io::Error) -> String {
    match limit {
        Some(limit) => format!("this process may lock only {limit} bytes in all"),
        None => source.to_string(),
    }
}
