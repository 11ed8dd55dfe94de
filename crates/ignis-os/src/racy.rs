//! Copies of memory that a device, a peer or another thread may be writing.

/// Copies `len` bytes as if each were a relaxed atomic, so a race mixes old and new bytes and is
/// not undefined.
///
/// # Safety
/// Both ranges are valid and do not overlap. Any concurrent access to them is of this kind, or is
/// made by the kernel or a device.
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: the caller's promise. The instruction behaves as the loop below, only faster.
    unsafe {
        std::arch::asm!(
            "rep movsb",
            inout("rsi") from => _,
            inout("rdi") to => _,
            inout("rcx") len => _,
            options(nostack, preserves_flags),
        );
    }
    #[cfg(not(all(target_arch = "x86_64", not(miri))))]
    for index in 0..len {
        use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
        // SAFETY: the caller's promise. A relaxed load is also allowed on read-only memory.
        unsafe {
            let byte = AtomicU8::from_ptr(from.add(index).cast_mut()).load(Relaxed);
            AtomicU8::from_ptr(to.add(index)).store(byte, Relaxed);
        }
    }
}
