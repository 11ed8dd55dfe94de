//! Pages that the OS keeps in RAM.

use std::{io, ptr::NonNull};

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod sys;

/// What to do when the OS refuses to lock memory.
pub const REMEDY: &str = sys::REMEDY;

/// How many bytes this process may lock, where the OS sets a fixed limit.
pub fn limit() -> Option<u64> {
    sys::limit()
}

/// The step at which [`LockedPages::new`] failed.
#[derive(Debug)]
pub enum LockError {
    /// The pages could not be allocated.
    Allocate(io::Error),
    /// The pages could not be locked.
    Lock(io::Error),
}

/// Zeroed, page-aligned memory that is never paged out.
#[derive(Debug)]
pub struct LockedPages {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the pages belong to this value alone and are tied to no thread.
unsafe impl Send for LockedPages {}
// SAFETY: a shared reference yields only the address.
unsafe impl Sync for LockedPages {}

impl LockedPages {
    /// Allocates and locks at least `len` bytes. Zero is refused.
    pub fn new(len: usize) -> Result<Self, LockError> {
        if len == 0 || len > isize::MAX as usize / 2 {
            return Err(LockError::Allocate(io::ErrorKind::OutOfMemory.into()));
        }
        Ok(Self { start: sys::allocate(len)?, len })
    }

    /// The first byte.
    pub fn as_ptr(&self) -> NonNull<u8> {
        self.start
    }
}

impl Drop for LockedPages {
    fn drop(&mut self) {
        // SAFETY: these are the pages that `allocate` returned, and they are not used again.
        unsafe { sys::free(self.start, self.len) }
    }
}
