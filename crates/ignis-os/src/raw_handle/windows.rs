use std::ffi::c_void;
use std::io;
use std::mem::ManuallyDrop;
use std::os::windows::io::{AsRawHandle, FromRawHandle};
use std::sync::OnceLock;

use crate::Handle;
use crate::win32::OwnerOnly;

/// A Win32 handle, as C stores it.
pub type RawHandle = std::os::windows::io::RawHandle;

/// `OBJECT_ATTRIBUTES`, with its pointers as integers so that it can be a static.
#[repr(C)]
#[derive(Default)]
struct ObjectAttributes {
    length: u32,
    root_directory: usize,
    object_name: usize,
    attributes: u32,
    security_descriptor: usize,
    quality_of_service: usize,
}

/// Owns a handle that a C library has returned.
///
/// # Safety
/// `raw` is open, and nothing else owns it.
pub unsafe fn own(raw: RawHandle) -> Handle {
    // SAFETY: `raw` is open, and nothing else owns it.
    unsafe { Handle::from_raw_handle(raw) }
}

/// The handle's value, for a function that takes a descriptor or a Win32 handle as a pointer.
pub fn as_pointer(handle: &Handle) -> *mut c_void {
    handle.as_raw_handle()
}

/// `OBJECT_ATTRIBUTES` that admit only this process's user, and are never freed.
pub fn owner_only_attributes() -> io::Result<*mut c_void> {
    static ATTRIBUTES: OnceLock<ObjectAttributes> = OnceLock::new();
    let security = OwnerOnly::new()?;
    let attributes = ATTRIBUTES.get_or_init(|| ObjectAttributes {
        length: size_of::<ObjectAttributes>() as u32,
        security_descriptor: ManuallyDrop::new(security).attributes().lpSecurityDescriptor as usize,
        ..ObjectAttributes::default()
    });
    Ok(std::ptr::from_ref(attributes).cast_mut().cast())
}
