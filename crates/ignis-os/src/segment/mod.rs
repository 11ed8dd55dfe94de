//! Memory that other processes can map. It has no name, and goes when its last user does.

#[cfg_attr(linux, path = "linux.rs")]
#[cfg_attr(posix, path = "posix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod sys;
#[cfg(unix)]
mod unix;

use std::io;
use std::ops::Range;
use std::ptr::NonNull;

#[cfg(linux)]
pub(crate) use sys::discard;

use crate::Handle;

/// A view of a segment. Other processes may change its bytes, so it hands out only a pointer.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to the process, and gives no access without `unsafe`.
unsafe impl Send for Mapping {}
// SAFETY: a shared reference gives only the address, and no access without `unsafe`.
unsafe impl Sync for Mapping {}

/// Makes a zeroed segment and maps it. Its pages are reserved now where the system can, so no later access fails.
pub fn create(len: usize) -> io::Result<(Handle, Mapping)> {
    create_with(len, |handle| Mapping::writable(handle, len))
}

/// As [`create`], but `map` makes the view.
pub(crate) fn create_with<V>(
    len: usize,
    map: impl FnOnce(&Handle) -> io::Result<V>,
) -> io::Result<(Handle, V)> {
    crate::limits::check_memory(len)?;
    let handle = crate::descriptors::open(|| sys::create(len))?;
    let view = map(&handle)?;
    sys::reserve(&handle, len)?;
    Ok((handle, view))
}

/// As [`create`], but a range takes memory only once it is used. Call [`Mapping::commit`] for it first.
pub fn create_sparse(len: usize) -> io::Result<(Handle, Mapping)> {
    let handle = crate::descriptors::open(|| sys::create(len))?;
    let mapping = Mapping::writable(&handle, len)?;
    Ok((handle, mapping))
}

impl Mapping {
    /// Maps the first `len` bytes. Refuses a segment that is shorter, or that could shrink.
    pub fn writable(segment: &Handle, len: usize) -> io::Result<Self> {
        Ok(Self { start: sys::map(segment, len, true)?, len })
    }

    /// As `writable`, for reading only.
    pub fn read_only(segment: &Handle, len: usize) -> io::Result<Self> {
        Ok(Self { start: sys::map(segment, len, false)?, len })
    }

    /// Gives a range its pages now, so that a lack of memory is an error here and not a signal later.
    pub fn commit(&self, range: Range<usize>) -> io::Result<()> {
        sys::commit(self.start, range.start..range.end.min(self.len))
    }

    /// Asks that the pages which the segment gets from now on lie on a NUMA node. Only Linux does so.
    pub fn prefer_node(&self, node: u32) {
        #[cfg(linux)]
        sys::prefer_node(self.start, self.len, node);
        #[cfg(not(linux))]
        let _ = node;
    }

    /// The first byte, on a page boundary.
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The length in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` returned, and it is unmapped once.
        unsafe { sys::unmap(self.start, self.len) };
    }
}
