//! What the processor says about itself.

use std::sync::OnceLock;

use crate::fork::ForkSafe;

/// Cache sizes in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Caches {
    /// The largest cache that a core has to itself.
    pub private: usize,
    /// The last-level cache.
    pub shared: usize,
}

/// This processor's caches, or typical ones if it does not say.
pub fn caches() -> Caches {
    static CACHES: ForkSafe<OnceLock<Caches>> = ForkSafe::new(OnceLock::new());
    *CACHES.get_or_init(|| Caches {
        private: cache_size(2).unwrap_or(1 << 20),
        shared: cache_size(3).unwrap_or(32 << 20),
    })
}

#[cfg(target_arch = "x86_64")]
fn cache_size(level: u32) -> Option<usize> {
    // Intel and AMD describe caches alike, under different leaves.
    const LEAVES: [u32; 2] = [4, 0x8000_001d];
    #[allow(unused_unsafe, reason = "older compilers mark it unsafe")]
    // SAFETY: every x86-64 processor has this instruction.
    let ask = |leaf, index| unsafe { std::arch::x86_64::__cpuid_count(leaf, index) };
    let known = LEAVES.into_iter().filter(|leaf| ask(leaf & 0x8000_0000, 0).eax >= *leaf);
    let mut all =
        known.flat_map(|leaf| (0..8).map(move |index| ask(leaf, index)).take_while(|it| it.eax & 31 != 0));
    let cache = all.find(|cache| cache.eax >> 5 & 7 == level)?;
    let (ways, partitions, line, sets) =
        (cache.ebx >> 22, cache.ebx >> 12 & 0x3ff, cache.ebx & 0xfff, cache.ecx);
    Some([ways, partitions, line, sets].iter().map(|&less_one| less_one as usize + 1).product())
}

#[cfg(all(not(target_arch = "x86_64"), target_os = "macos"))]
use crate::extensions::cache_size;

#[cfg(not(any(target_arch = "x86_64", target_os = "macos")))]
fn cache_size(level: u32) -> Option<usize> {
    let text =
        std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{level}/size")).ok()?;
    Some(text.trim().strip_suffix('K')?.parse::<usize>().ok()? << 10)
}

/// A counter that rises steadily, at an unknown rate. Cheaper to read than the clock.
#[inline]
pub fn ticks() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has this instruction.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    {
        static START: ForkSafe<OnceLock<std::time::Instant>> = ForkSafe::new(OnceLock::new());
        START.get_or_init(std::time::Instant::now).elapsed().as_nanos() as u64 + 1
    }
}

/// As `ticks`, read once all earlier loads and stores have ended.
#[inline]
pub fn settled_ticks() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has these instructions.
    unsafe {
        std::arch::x86_64::_mm_mfence();
        std::arch::x86_64::_mm_lfence();
    }
    #[cfg(not(target_arch = "x86_64"))]
    std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    ticks()
}

/// Starts to fetch a cache line that is about to be written. Any address will do.
#[inline]
pub fn prefetch_for_write(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and processors that lack this one ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address.addr(), options(nostack, preserves_flags, nomem));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Starts to fetch a cache line that is about to be read. Any address will do.
#[inline]
pub fn prefetch_for_read(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// The processors that a Windows process may use, given each group's size and its affinity mask.
/// A mask covers one group only, so it counts only where there is one.
pub fn processors_in_groups(groups: &[u32], mask: u64) -> Vec<usize> {
    let all = 0..groups.iter().sum::<u32>() as usize;
    all.filter(|&processor| groups.len() > 1 || mask == 0 || mask >> processor & 1 == 1).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_processor_group_counts() {
        assert_eq!(processors_in_groups(&[48, 48], u64::MAX >> 16), (0..96).collect::<Vec<_>>());
        assert_eq!(processors_in_groups(&[64], 1 << 63 | 2), [1, 63]);
    }
}
