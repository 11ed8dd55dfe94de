use std::ops::{Deref, DerefMut, Range};
use std::{ptr, slice};

use ignis_os::limits;
use ignis_os::locked::{self, LockError, LockedPages};
use ignis_os::registrable::Registrable;

use crate::cuda::{self, Device, HostBlock};
use crate::{Error, Result};

/// Host memory that stays in RAM at one address. It starts zeroed and page-aligned.
///
/// It dereferences to its bytes; after [`free`](Self::free) there are none. Dropping frees it too.
#[derive(Debug)]
pub struct PinnedMemory {
    /// This comes first, so that the pages are deregistered before they are freed.
    registrable: Option<Registrable>,
    pages: Option<Pages>,
    size: usize,
    pinning: Pinning,
}

/// Who keeps [`PinnedMemory`] in RAM.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pinning {
    /// The CUDA driver. Every GPU copies to and from it at full speed, in the background.
    Cuda,
    /// The operating system. A copy to or from a GPU works, but is slower and may block.
    Os,
}

#[derive(Debug)]
enum Pages {
    Cuda(HostBlock),
    Os(LockedPages),
}

impl PinnedMemory {
    /// Allocates `size` bytes, pinned by the CUDA driver if there is one and it agrees, or else as
    /// [`locked`](Self::locked) does. Freeing what the driver has pinned may wait for all work on a GPU.
    pub fn new(size: usize) -> Result<Self> {
        if size > 0 && cuda::available() {
            limits::check_memory(size).map_err(|source| Error::OutOfMemory { bytes: size, source })?;
            match Device::any().and_then(|device| HostBlock::new(device, size)) {
                Ok(block) => return Ok(Self::of(Pages::Cuda(block), size, Pinning::Cuda)),
                Err(error) => crate::log(|| {
                    tracing::warn!("CUDA cannot pin {size} bytes, so the OS is asked to: {error}")
                }),
            }
        }
        Self::locked(size)
    }

    /// Allocates `size` bytes without touching CUDA. Fails if that is zero, or more than the OS will lock.
    pub fn locked(size: usize) -> Result<Self> {
        if size == 0 {
            return Err(Error::Empty);
        }
        let pages = LockedPages::new(size).map_err(|error| match error {
            LockError::Allocate(source) => Error::OutOfMemory { bytes: size, source },
            LockError::Lock(source) => {
                Error::LockedMemoryLimit { bytes: size, limit: locked::limit(), source }
            }
        })?;
        Ok(Self::of(Pages::Os(pages), size, Pinning::Os))
    }

    fn of(pages: Pages, size: usize, pinning: Pinning) -> Self {
        let mut this = Self { registrable: None, pages: Some(pages), size, pinning };
        // SAFETY: the pages hold `size` bytes, and both `free` and a drop end the listing first.
        this.registrable = Some(unsafe { Registrable::new(this.host_ptr(), size) });
        this
    }

    /// Who pinned the memory.
    pub fn pinning(&self) -> Pinning {
        self.pinning
    }

    /// The size that was allocated, in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The address of the first byte, or null once freed. Moving `self` does not change it.
    pub fn host_ptr(&self) -> *mut u8 {
        match &self.pages {
            Some(Pages::Cuda(block)) => block.start(),
            Some(Pages::Os(pages)) => pages.as_ptr().as_ptr(),
            None => ptr::null_mut(),
        }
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
        self.registrable = None;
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
        if self.is_freed() {
            return &[];
        }
        // SAFETY: the pages hold `size` initialised bytes and live as long as the borrow.
        unsafe { slice::from_raw_parts(self.host_ptr(), self.size) }
    }
}

impl DerefMut for PinnedMemory {
    fn deref_mut(&mut self) -> &mut [u8] {
        if self.is_freed() {
            return &mut [];
        }
        // SAFETY: the pages hold `size` initialised bytes, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.host_ptr(), self.size) }
    }
}
