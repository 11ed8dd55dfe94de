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

/// Like [`copy`], but whoever sees a new byte also sees all those before it.
///
/// # Safety
/// As for `copy`, and nobody else writes to `from`.
pub unsafe fn copy_in_order(from: *const u8, to: *mut u8, len: usize) {
    use std::sync::atomic::Ordering::Release;
    use std::sync::atomic::{AtomicU8, AtomicU64};
    let mut at = 0;
    while at < len {
        // SAFETY: the caller's promise. A word is stored only where it is aligned and fits.
        unsafe {
            let (from, to) = (from.add(at), to.add(at));
            if len - at >= 8 && to.addr() % 8 == 0 {
                AtomicU64::from_ptr(to.cast()).store(from.cast::<u64>().read_unaligned(), Release);
                at += 8;
            } else {
                AtomicU8::from_ptr(to).store(*from, Release);
                at += 1;
            }
        }
    }
}
