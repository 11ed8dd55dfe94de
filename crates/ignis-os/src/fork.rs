//! Keeps a forked child away from its parent's connections.
//!
//! Peers learn of a death when the dead process's sockets close, so a child must not hold them open.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Identifies the process that made something. Comparing costs no system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    /// This process's generation.
    pub fn current() -> Self {
        #[cfg(unix)]
        sockets::watch_for_forks();
        Self(FORKS.load(Relaxed))
    }

    /// Whether this process is a forked child of the one that made `self`.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}

#[cfg(unix)]
pub(crate) mod sockets {
    use std::os::fd::RawFd;
    use std::sync::atomic::Ordering::SeqCst;
    use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

    /// One bit per descriptor, up to Linux's default ceiling. A lock could be held across the fork.
    static OURS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
    static WORDS_USED: AtomicUsize = AtomicUsize::new(0);

    pub(super) fn watch_for_forks() {
        static WATCHING: AtomicBool = AtomicBool::new(false);
        if !WATCHING.swap(true, SeqCst) {
            // SAFETY: the handler makes only calls that are safe in a forked child.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        }
    }

    pub(crate) fn remember(descriptor: RawFd) {
        watch_for_forks();
        let index = descriptor as usize / 64;
        if let Some(word) = OURS.get(index) {
            WORDS_USED.fetch_max(index + 1, SeqCst);
            word.fetch_or(1 << (descriptor % 64), SeqCst);
        }
    }

    pub(crate) fn forget(descriptor: RawFd) {
        if let Some(word) = OURS.get(descriptor as usize / 64) {
            word.fetch_and(!(1 << (descriptor % 64)), SeqCst);
        }
    }

    /// Replaces each socket with a dead one. Closing would let a later drop hit someone else's descriptor.
    extern "C" fn in_child() {
        super::FORKS.fetch_add(1, SeqCst);
        // SAFETY: only descriptors that our sockets own are replaced, and `dead` is ours to close.
        unsafe {
            let dead = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
            for (index, word) in OURS[..WORDS_USED.load(SeqCst)].iter().enumerate() {
                let bits = word.swap(0, SeqCst);
                for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
                    libc::dup3(dead, (index * 64 + bit) as RawFd, libc::O_CLOEXEC);
                }
            }
            libc::close(dead);
        }
    }
}
