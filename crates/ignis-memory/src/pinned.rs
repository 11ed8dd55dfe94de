use std::ops::{Deref, DerefMut, Range};
use std::{ptr, slice};

use ignis_os::locked::{self, LockError, LockedPages};

use crate::{Error, Result};

/// Host memory that stays in RAM at one address. It starts zeroed and page-aligned.
///
/// It dereferences to its bytes; after [`free`](Self::free) there are none. Dropping frees it too.
#[derive(Debug)]
pub struct PinnedMemory {
    pages: Option<LockedPages>,
    size: usize,
}

impl PinnedMemory {
    /// Allocates `size` bytes. Fails if that is zero, or more than the OS will lock.
    pub fn new(size: usize) -> Result<Self> {
        if size == 0 {
            return Err(Error::Empty);
        }
        let pages = LockedPages::new(size).map_err(|error| match error {
            LockError::Allocate(source) => Error::OutOfMemory { bytes: size, source },
            LockError::Lock(source) => {
                Error::LockedMemoryLimit { bytes: size, limit: locked::limit(), source }
            }
        })?;
        Ok(Self { pages: Some(pages), size })
    }

    /// The size that was allocated, in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The address of the first byte, or null once freed. Moving `self` does not change it.
    pub fn host_ptr(&self) -> *mut u8 {
        self.pages.as_ref().map_or(ptr::null_mut(), |pages| pages.as_ptr().as_ptr())
    }

    /// Copies out `count` bytes from `offset`. Fails if freed or out of bounds.
    pub fn read(&self, count: usize, offset: usize) -> Result<Vec<u8>> {
        Ok(self[self.range(count, offset)?].to_vec())
    }

    /// Copies `data` in at `offset`. Fails, changing nothing, if freed or out of bounds.
    pub fn write(&mut self, data: &[u8], offset: usize) -> Result<()> {
        let range = self.range(data.len(), offset)?;
        self[range].copy_from_slice(data);
        Ok(())
    }

    /// Returns the memory to the system. Calling it again does nothing.
    pub fn free(&mut self) {
        self.pages = None;
    }

    /// Whether [`free`](Self::free) has been called.
    pub fn is_freed(&self) -> bool {
        self.pages.is_none()
    }

    fn range(&self, count: usize, offset: usize) -> Result<Range<usize>> {
        if self.is_freed() {
            return Err(Error::Freed);
        }
        match offset.checked_add(count) {
            Some(end) if end <= self.size => Ok(offset..end),
            _ => Err(Error::OutOfBounds { offset, count, size: self.size }),
        }
    }
}

impl Deref for PinnedMemory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let Some(pages) = &self.pages else { return &[] };
        // SAFETY: the pages hold `size` initialised bytes and live as long as the borrow.
        unsafe { slice::from_raw_parts(pages.as_ptr().as_ptr(), self.size) }
    }
}

impl DerefMut for PinnedMemory {
    fn deref_mut(&mut self) -> &mut [u8] {
        let Some(pages) = &self.pages else { return &mut [] };
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(pages.as_ptr().as_ptr(), self.size) }
    }
}
