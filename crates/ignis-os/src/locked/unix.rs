use std::ops::Range;
use std::ptr::{self, NonNull};

use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use super::LockError;
use crate::limits;

pub const REMEDY: &str = "raise `ulimit -l` (in a container, `--ulimit memlock=-1`) or use less memory";

pub fn limit() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}

pub fn allocate(len: usize) -> Result<NonNull<u8>, LockError> {
    limits::check_address_space(len).map_err(LockError::Allocate)?;
    let protection = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks the address, so no existing mapping is replaced.
    let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, protection, MapFlags::PRIVATE) }
        .map_err(|error| LockError::Allocate(error.into()))?;
    let pages = NonNull::new(start.cast()).expect("mmap does not choose address zero");
    // Locking as pages are touched takes no memory yet, so the limit on locked memory is the first to be met.
    #[cfg(linux)]
    // SAFETY: the range was mapped above.
    let allowed = unsafe { mm::mlock_with(start, len, mm::MlockFlags::ONFAULT) };
    #[cfg(posix)]
    let allowed = Ok(());
    let locked = match allowed {
        Ok(()) | Err(Errno::NOSYS | Errno::INVAL) => {
            // SAFETY: each piece lies in the range that was mapped above.
            let lock =
                |piece: Range<usize>| Ok(unsafe { mm::mlock(start.byte_add(piece.start), piece.len()) }?);
            limits::take_memory(len, false, lock).map_err(|error| match error.raw_os_error() {
                Some(_) => LockError::Lock(error),
                None => LockError::Allocate(error),
            })
        }
        Err(error) => Err(LockError::Lock(error.into())),
    };
    if let Err(error) = locked {
        // SAFETY: nothing else has seen the mapping.
        unsafe { free(pages, len) };
        return Err(error);
    }
    Ok(pages)
}

/// # Safety
/// `start` and `len` are those of one `allocate`, and the pages are not used again.
pub unsafe fn free(start: NonNull<u8>, len: usize) {
    // SAFETY: the range is one whole mapping, which is not used again. Unmapping also unlocks.
    let _ = unsafe { mm::munmap(start.as_ptr().cast(), len) };
}
