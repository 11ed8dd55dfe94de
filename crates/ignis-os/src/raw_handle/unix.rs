use std::ffi::c_void;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::{io, ptr};

use crate::Handle;

/// A descriptor, as C stores it.
pub type RawHandle = RawFd;

/// Owns a descriptor that a C library has returned.
///
/// # Safety
/// `raw` is open, and nothing else owns it.
pub unsafe fn own(raw: RawHandle) -> Handle {
    // SAFETY: `raw` is open, and nothing else owns it.
    let handle = unsafe { Handle::from_raw_fd(raw) };
    // The library that made the descriptor may not have set close-on-exec.
    let _ = rustix::io::fcntl_setfd(&handle, rustix::io::FdFlags::CLOEXEC);
    if raw > 2 { handle } else { rustix::io::fcntl_dupfd_cloexec(&handle, 3).unwrap_or(handle) }
}

/// The descriptor's value, for a function that takes a descriptor or a Win32 handle as a pointer.
pub fn as_pointer(handle: &Handle) -> *mut c_void {
    ptr::without_provenance_mut(handle.as_raw_fd() as usize)
}

/// Null, since only Windows has security attributes.
pub fn owner_only_attributes() -> io::Result<*mut c_void> {
    Ok(ptr::null_mut())
}
