use std::ffi::c_void;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::{io, ptr};

use crate::Handle;

pub type RawHandle = RawFd;

pub unsafe fn own(raw: RawHandle) -> Handle {
    // SAFETY: `raw` is open, and nothing else owns it.
    let handle = unsafe { Handle::from_raw_fd(raw) };
    // The library that made the descriptor may not have set close-on-exec.
    let _ = rustix::io::fcntl_setfd(&handle, rustix::io::FdFlags::CLOEXEC);
    handle
}

pub fn as_pointer(handle: &Handle) -> *mut c_void {
    ptr::without_provenance_mut(handle.as_raw_fd() as usize)
}

pub fn owner_only_attributes() -> io::Result<*mut c_void> {
    Ok(ptr::null_mut())
}
