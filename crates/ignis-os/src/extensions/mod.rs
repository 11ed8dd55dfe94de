//! The few things that POSIX lacks, and that Linux and macOS each offer in their own way.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
mod sys;

use std::io;
use std::os::fd::RawFd;

pub use sys::*;

/// Reads an option. Bytes that the system does not fill are zero.
///
/// # Safety
/// Any bytes are a valid `T`.
pub unsafe fn socket_option<T>(socket: RawFd, level: i32, name: i32) -> io::Result<T> {
    // SAFETY: zeros are a valid `T`, and the kernel writes at most `size` bytes of it.
    unsafe {
        let (mut value, mut size) = (std::mem::zeroed::<T>(), size_of::<T>() as libc::socklen_t);
        check(libc::getsockopt(socket, level, name, (&raw mut value).cast(), &mut size)).map(|()| value)
    }
}

/// The size of this host's RAM.
#[cfg(posix)]
pub fn physical_memory() -> Option<u64> {
    // SAFETY: the call takes no pointers.
    let pages = u64::try_from(unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) }).ok()?;
    Some(pages * rustix::param::page_size() as u64)
}

fn check(result: i32) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
