//! Whether a process uses CUDA at all. Asking the driver about a pointer takes as long as a small collective.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ignis_os::cpu::ticks;

use super::Device;

/// This is 0.2 ms at most. No thread makes a context and allocates in it within that.
const TRUSTED_FOR_TICKS: u64 = 200_000;
const IN_USE: u64 = u64::MAX;

/// When the process was last seen to have no context, or `IN_USE` once it has had one.
static SEEN_UNUSED: AtomicU64 = AtomicU64::new(0);

pub(super) fn note_use() {
    SEEN_UNUSED.store(IN_USE, Relaxed);
}

/// Whether no pointer can be CUDA's, because there is no driver or the process has never had a context.
#[inline]
pub fn is_unused() -> bool {
    !super::available() || SEEN_UNUSED.load(Relaxed) != IN_USE && has_no_context()
}

/// Every call needs both tests. The thread may have entered a context that is not a primary one, which only
/// `current` shows. Another thread may have made a primary one, which only the expiry brings to light.
fn has_no_context() -> bool {
    let (seen, now) = (SEEN_UNUSED.load(Relaxed), ticks());
    if matches!(Device::current(), Ok(None)) && seen != IN_USE {
        if now.wrapping_sub(seen) < TRUSTED_FOR_TICKS {
            return true;
        } else if Device::all().is_ok_and(|all| !all.into_iter().any(Device::has_primary_context)) {
            return SEEN_UNUSED.fetch_max(now, Relaxed) != IN_USE;
        }
    }
    note_use();
    false
}
