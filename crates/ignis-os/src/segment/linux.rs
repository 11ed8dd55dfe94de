use std::io;
use std::ops::Range;
use std::ptr::NonNull;

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm;

pub use super::unix::unmap;
use crate::{Handle, limits};

pub fn create(len: usize) -> io::Result<Handle> {
    limits::check_file_size(len)?;
    let file = fs::memfd_create("ignis", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&file, len as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

pub fn reserve(segment: &Handle, len: usize) -> io::Result<()> {
    limits::take_memory(len, true, |piece| {
        let allocate =
            || fs::fallocate(segment, FallocateFlags::empty(), piece.start as u64, piece.len() as u64);
        // The file is in memory, so a lack of space is a lack of that.
        Ok(rustix::io::retry_on_intr(allocate)
            .map_err(|code| if code == Errno::NOSPC { Errno::NOMEM } else { code })?)
    })
}

/// Frees a segment's pages even though other processes still map it.
pub fn discard(segment: &Handle, len: usize) {
    let _ = fs::fallocate(segment, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, len as u64);
}

pub fn map(segment: &Handle, len: usize, writable: bool) -> io::Result<NonNull<u8>> {
    let sealed = fs::fcntl_get_seals(segment)?.contains(SealFlags::SHRINK);
    if !sealed || (fs::fstat(segment)?.st_size as u64) < len as u64 {
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "the shared segment is too short, or not sealed",
        ));
    }
    super::unix::map(segment, len, writable)
}

pub fn commit(start: NonNull<u8>, range: Range<usize>) -> io::Result<()> {
    limits::check_memory(range.len())?;
    let first = range.start - range.start % rustix::param::page_size();
    let address = start.as_ptr().wrapping_add(first).cast();
    // SAFETY: this advice changes no contents.
    match unsafe { mm::madvise(address, range.end - first, mm::Advice::LinuxPopulateWrite) } {
        Err(Errno::NOMEM | Errno::FAULT) => Err(io::ErrorKind::OutOfMemory.into()),
        // Kernels before 5.14 refuse the advice, and give each page when it is first touched.
        _ => Ok(()),
    }
}

pub fn prefer_node(start: NonNull<u8>, len: usize, node: u32) {
    const BITS: usize = libc::c_ulong::BITS as usize;
    let mut mask = vec![0 as libc::c_ulong; node as usize / BITS + 1];
    mask[node as usize / BITS] = 1 << (node as usize % BITS);
    // The kernel reads one bit fewer than it is told. A refusal, as in a container, only leaves the pages farther off.
    let bits = mask.len() * BITS + 1;
    // SAFETY: the call reads only the mask, and changes no contents.
    unsafe {
        libc::syscall(libc::SYS_mbind, start.as_ptr(), len, libc::MPOL_PREFERRED, mask.as_ptr(), bits, 0)
    };
}
