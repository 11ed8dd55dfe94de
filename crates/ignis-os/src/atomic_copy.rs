//! Copies of memory that a device, a peer or another thread may be writing.

use std::sync::atomic::{AtomicU8, Ordering};

/// Copies `len` bytes as if each were a relaxed atomic, so a race mixes old and new bytes and is
/// not undefined.
///
/// # Safety
/// Both ranges are valid and do not overlap. Any concurrent access to them is of this kind, or is
/// made by the kernel or a device.
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: both ranges are valid for `len` bytes, and the instruction acts as atomics of one byte.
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
        // SAFETY: both ranges are valid, and racing accesses are atomic. A relaxed load may read read-only
        // memory.
        unsafe {
            let byte = AtomicU8::from_ptr(from.add(index).cast_mut()).load(Ordering::Relaxed);
            AtomicU8::from_ptr(to.add(index)).store(byte, Ordering::Relaxed);
        }
    }
}

/// Like [`copy`], but a reader that sees a new byte also sees all the bytes before it.
///
/// # Safety
/// Both ranges are valid and do not overlap. Nothing writes to `from` meanwhile, and any concurrent
/// access to `to` is made by this module, the kernel or a device.
pub unsafe fn copy_in_order(from: *const u8, to: *mut u8, len: usize) {
    let mut at = 0;
    while at < len {
        // SAFETY: both ranges hold `len` bytes, and every access to `to` acts as atomics of one byte.
        unsafe {
            let (from, to) = (from.add(at), to.add(at));
            // Rust forbids racing atomics of different sizes, so a word cannot be an `AtomicU64`.
            // On x86-64, an aligned word's store is one way in which eight stores of a byte may appear.
            #[cfg(all(target_arch = "x86_64", not(miri)))]
            if len - at >= 8 && to.addr().is_multiple_of(8) {
                let word = from.cast::<u64>().read_unaligned();
                std::arch::asm!("mov [{}], {}", in(reg) to, in(reg) word, options(nostack, preserves_flags));
                at += 8;
                continue;
            }
            AtomicU8::from_ptr(to).store(*from, Ordering::Release);
            at += 1;
        }
    }
}

#[test]
fn an_ordered_copy_fills_exactly_its_range_at_any_alignment() {
    let source: Vec<u8> = (1..=27).collect();
    for (offset, len) in (0..8).flat_map(|offset| (0..=source.len()).map(move |len| (offset, len))) {
        let (mut got, mut expected) = ([0; 40], [0; 40]);
        expected[offset..][..len].copy_from_slice(&source[..len]);
        // SAFETY: both ranges lie inside their arrays, which no other thread has.
        unsafe { copy_in_order(source.as_ptr(), got[offset..].as_mut_ptr(), len) };
        assert_eq!(got, expected);
    }
}
