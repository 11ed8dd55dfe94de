//! Keeps a forked child away from its parent's connections.
//!
//! Peers learn of a death when the dead process's sockets close, so a child must not hold them open.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// One bit per descriptor, up to Linux's default ceiling. A lock could be held across the fork.
static OURS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);

pub fn remember(descriptor: RawFd) {
    super::handlers::install();
    let index = descriptor as usize / 64;
    if let Some(word) = OURS.get(index) {
        WORDS_USED.fetch_max(index + 1, SeqCst);
        word.fetch_or(1 << (descriptor % 64), SeqCst);
    }
}

pub fn forget(descriptor: RawFd) {
    if let Some(word) = OURS.get(descriptor as usize / 64) {
        word.fetch_and(!(1 << (descriptor % 64)), SeqCst);
    }
}

/// Replaces each socket with a dead one. Closing would let a later drop hit someone else's descriptor.
pub(super) fn replace_all() {
    let mut dead = None;
    for (index, word) in OURS[..WORDS_USED.load(SeqCst)].iter().enumerate() {
        let bits = word.swap(0, SeqCst);
        for descriptor in (0..64).filter(|bit| bits >> bit & 1 == 1).map(|bit| (index * 64 + bit) as RawFd) {
            // SAFETY: the descriptor belongs to a socket of ours, and the child has no other thread that could
            // take its number while it is closed.
            unsafe {
                match dead {
                    Some(dead) => _ = libc::dup2(dead, descriptor),
                    None => {
                        // Closing comes first, since the process may have no descriptor to spare.
                        libc::close(descriptor);
                        let made = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM, 0);
                        if made != descriptor {
                            libc::dup2(made, descriptor);
                            libc::close(made);
                        }
                        dead = Some(descriptor);
                    }
                }
                libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
            }
        }
    }
}
