use std::io;
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd, RawFd};

use rustix::fs::{Mode, OFlags};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const FIRST_ORDINARY: RawFd = 3;
/// macOS usually has no hard limit on descriptors, and its `poll` takes at most this many.
const OPEN_MAX: u64 = 10_240;

/// Something that is one descriptor.
pub trait Descriptor: From<OwnedFd> + Into<OwnedFd> {}

impl<T: From<OwnedFd> + Into<OwnedFd>> Descriptor for T {}

/// A placeholder is never closed, since the program may put a file of its own there at any moment.
pub fn reserve_standard() {
    // SAFETY: the call only asks whether the number is in use.
    let is_closed = |number| unsafe { libc::fcntl(number, libc::F_GETFD) } < 0;
    for number in (0..FIRST_ORDINARY).filter(|&number| is_closed(number)) {
        let open = |path| rustix::fs::open(path, no_access(number) | OFlags::CLOEXEC, Mode::empty());
        if let Ok(placeholder) = open("/dev/null").or_else(|_| open("/"))
            && placeholder.as_raw_fd() < FIRST_ORDINARY
        {
            let _ = placeholder.into_raw_fd();
        }
    }
}

#[cfg(linux)]
fn no_access(_number: RawFd) -> OFlags {
    OFlags::PATH
}

/// POSIX cannot open a file for nothing, so it is opened for the direction in which the number is never used.
#[cfg(posix)]
fn no_access(number: RawFd) -> OFlags {
    if number == libc::STDIN_FILENO { OFlags::WRONLY } else { OFlags::RDONLY }
}

/// Another thread may close a standard descriptor just after `reserve_standard` has looked.
pub fn move_above_standard<T: Descriptor>(made: T) -> io::Result<T> {
    let made: OwnedFd = made.into();
    if made.as_raw_fd() >= FIRST_ORDINARY {
        return Ok(made.into());
    }
    Ok(super::open_inside(|| Ok(rustix::io::fcntl_dupfd_cloexec(&made, FIRST_ORDINARY)?))?.into())
}

/// Raises the soft limit to the hard one, if that limit caused `error`. Returns whether it did cause it.
pub fn raise_limit_after(error: &io::Error) -> bool {
    let is_limit = matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ETOOMANYREFS));
    if is_limit {
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        let raise_to = |count| setrlimit(Resource::Nofile, Rlimit { current: Some(count), maximum }).is_ok();
        if !maximum.is_some_and(raise_to) && current.is_some_and(|count| count < OPEN_MAX) {
            raise_to(OPEN_MAX);
        }
    }
    is_limit
}

pub fn write_error(bytes: &[u8]) -> io::Result<usize> {
    match rustix::io::write(io::stderr(), bytes) {
        // As in the standard library, what is written to a closed standard error is dropped.
        Err(rustix::io::Errno::BADF) => Ok(bytes.len()),
        other => Ok(other?),
    }
}
