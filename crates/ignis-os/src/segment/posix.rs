//! A segment is a POSIX shared memory object whose name is removed as soon as it is open.
//!
//! macOS lets its size be set only once, so it cannot shrink under a mapping. It rounds the size up to whole pages.

use std::ffi::CString;
use std::io;
use std::ops::Range;
use std::os::fd::FromRawFd;
use std::ptr::NonNull;

use rustix::fs;

pub use super::unix::unmap;
use crate::{Handle, limits};

pub fn create(len: usize) -> io::Result<Handle> {
    limits::check_file_size(len)?;
    // This has 23 characters, and macOS allows 31.
    let name = CString::new(format!("/ignis-{:016x}", getrandom::u64()?))?;
    const OWNER_ONLY: libc::c_uint = 0o600;
    // SAFETY: the name outlives the calls, and the descriptor is new. `shm_open` sets close-on-exec.
    let segment = unsafe {
        let raw = libc::shm_open(name.as_ptr(), libc::O_RDWR | libc::O_CREAT | libc::O_EXCL, OWNER_ONLY);
        if raw < 0 {
            return Err(io::Error::last_os_error());
        }
        libc::shm_unlink(name.as_ptr());
        Handle::from_raw_fd(raw)
    };
    fs::ftruncate(&segment, len as u64)?;
    Ok(segment)
}

pub fn map(segment: &Handle, len: usize, writable: bool) -> io::Result<NonNull<u8>> {
    if (fs::fstat(segment)?.st_size as u64) < len as u64 {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "the shared segment is too short"));
    }
    super::unix::map(segment, len, writable)
}

/// macOS backs a segment as it does private memory, and has no way to reserve either.
pub fn reserve(_segment: &Handle, _len: usize) -> io::Result<()> {
    Ok(())
}

pub fn commit(_start: NonNull<u8>, _range: Range<usize>) -> io::Result<()> {
    Ok(())
}
