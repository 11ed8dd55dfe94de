//! The limits that `ulimit` sets, which both Unix back ends have.

#![forbid(unsafe_code)]

use std::io;
use std::ops::Range;

use rustix::process::{Resource, getrlimit};

use super::sys::check_memory;
use super::{Limit, exhausted, size};

pub fn limit_of(code: i32) -> Option<Limit> {
    match code {
        libc::EMFILE => Some(Limit::Descriptors),
        libc::ENFILE => Some(Limit::HostFiles),
        libc::ETOOMANYREFS => Some(Limit::DescriptorsInFlight),
        libc::ENOMEM => Some(Limit::Memory),
        libc::ENOBUFS => Some(Limit::SocketBuffers),
        libc::EFBIG => Some(Limit::FileSize),
        _ => None,
    }
}

/// Explains a limit on locked memory or on the size of a file. Any other is taken for one on descriptors.
pub fn explain_resource(limit: Limit) -> String {
    let value =
        |resource, show: fn(u64) -> String| getrlimit(resource).current.map_or("unlimited".into(), show);
    let descriptors = || value(Resource::Nofile, |count| count.to_string());
    match limit {
        Limit::LockedMemory => {
            format!(
                "this process may lock {} in all; {}",
                value(Resource::Memlock, size),
                crate::locked::REMEDY
            )
        }
        Limit::FileSize => format!(
            "this process's limit on the size of a file, shared memory included, is {}; raise `ulimit -f`",
            value(Resource::Fsize, size)
        ),
        Limit::DescriptorsInFlight => format!(
            "this user may have only {} descriptors on their way between processes; raise `ulimit -n`",
            descriptors()
        ),
        _ => format!(
            "this process may have only {} descriptors open; raise `ulimit -n` (in a container, `--ulimit nofile`)",
            descriptors()
        ),
    }
}

pub fn too_little(what: &str, bytes: usize, explanation: String) -> io::Error {
    let text = format!("there is too little {what} left for {} more", size(bytes as u64));
    exhausted(io::Error::new(io::ErrorKind::OutOfMemory, text), explanation)
}

/// Has `take` give memory to `0..len` piece by piece, as long as the rest fits. One check at the start would pass
/// on each of several ranks that share a cgroup and allocate at once.
pub fn take_memory(
    len: usize,
    may_swap: bool,
    mut take: impl FnMut(Range<usize>) -> io::Result<()>,
) -> io::Result<()> {
    const PIECE: usize = 4 << 20;
    (0..len).step_by(PIECE).try_for_each(|start| {
        check_memory(len - start, may_swap)?;
        take(start..len.min(start + PIECE))
    })
}

/// The kernel answers a file that is too large with `SIGXFSZ`, which ends the process.
pub fn check_file_size(bytes: usize) -> io::Result<()> {
    match getrlimit(Resource::Fsize).current {
        Some(most) if bytes as u64 > most => Err(io::Error::from_raw_os_error(libc::EFBIG)),
        _ => Ok(()),
    }
}
