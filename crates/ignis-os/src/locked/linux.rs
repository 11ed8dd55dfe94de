use std::ptr::{self, NonNull};

use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use super::LockError;

pub const REMEDY: &str = "raise `ulimit -l` (in a container, `--ulimit memlock=-1`) or use less memory";

pub fn limit() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}

pub fn allocate(len: usize) -> Result<NonNull<u8>, LockError> {
    let protection = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks the address, so no existing mapping is replaced.
    let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, protection, MapFlags::PRIVATE) }
        .map_err(|error| LockError::Allocate(error.into()))?;
    let pages = NonNull::new(start.cast()).expect("mmap does not choose address zero");
    // SAFETY: the range was mapped above.
    if let Err(error) = unsafe { mm::mlock(start, len) } {
        // SAFETY: nothing else has seen the mapping.
        unsafe { free(pages, len) };
        return Err(LockError::Lock(error.into()));
    }
    Ok(pages)
}

/// # Safety
/// `start` and `len` are those of one `allocate`, and the pages are not used again.
pub unsafe fn free(start: NonNull<u8>, len: usize) {
    // SAFETY: the range is one whole mapping, which is not used again. Unmapping also unlocks.
    let _ = unsafe { mm::munmap(start.as_ptr().cast(), len) };
}
