use std::io;
use std::ptr::{NonNull, null_mut};

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::{Handle, limits};

/// The caller has checked the segment's length.
pub fn map(segment: &Handle, len: usize, writable: bool) -> io::Result<NonNull<u8>> {
    limits::check_address_space(len)?;
    let access = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
    // SAFETY: the kernel picks an unused address.
    let start = unsafe { mm::mmap(null_mut(), len, access, MapFlags::SHARED, segment, 0)? };
    NonNull::new(start.cast()).ok_or_else(|| io::ErrorKind::OutOfMemory.into())
}

/// # Safety
/// The range came from `map`, and is not used again.
pub unsafe fn unmap(start: NonNull<u8>, len: usize) {
    // SAFETY: the range is a whole mapping that nothing uses any more.
    let _ = unsafe { mm::munmap(start.as_ptr().cast(), len) };
}
