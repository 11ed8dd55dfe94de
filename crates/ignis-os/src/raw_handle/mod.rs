//! Handles in the form that a C library, such as a GPU driver, makes and takes them.

#[cfg_attr(unix, path = "linux.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod sys;

use std::ffi::c_void;
use std::io;

use crate::Handle;

/// A descriptor or a Win32 handle, as C stores it.
pub type RawHandle = sys::RawHandle;

/// Owns a handle that a C library has returned.
///
/// # Safety
/// `raw` is open, and nothing else owns it.
pub unsafe fn own(raw: RawHandle) -> Handle {
    // SAFETY: `raw` is open, and nothing else owns it.
    unsafe { sys::own(raw) }
}

/// The handle's value, for a function that takes either kind as a pointer.
pub fn as_pointer(handle: &Handle) -> *mut c_void {
    sys::as_pointer(handle)
}

/// On Windows, `OBJECT_ATTRIBUTES` that admit only this process's user and live for ever. Elsewhere null.
pub fn owner_only_attributes() -> io::Result<*mut c_void> {
    sys::owner_only_attributes()
}
