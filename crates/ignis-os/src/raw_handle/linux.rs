use std::ffi::c_void;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::{io, ptr};

use crate::Handle;

pub type RawHandle = RawFd;

pub unsafe fn own(raw: RawHandle) -> Handle {
    // SAFETY: the caller's promise.
    let handle = unsafe { Handle::from_raw_fd(raw) };
    // The library may not have kept it from child processes.
    let _ = rustix::io::fcntl_setfd(&handle, rustix::io::FdFlags::CLOEXEC);
    handle
}

pub fn as_pointer(handle: &Handle) -> *mut c_void {
    ptr::without_provenance_mut(handle.as_raw_fd() as usize)
}

pub fn owner_only_attributes() -> io::Result<*mut c_void> {
    Ok(ptr::null_mut())
}
