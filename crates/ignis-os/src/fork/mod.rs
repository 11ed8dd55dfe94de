//! Lets a process fork at any moment.
//!
//! A child has only the thread that forked, so a lock that another thread held stays locked there. Every static
//! lock is therefore a [`ForkSafe`]. A lock inside another library is out of reach, so a short call that takes one
//! runs under [`postpone`].

#[cfg(unix)]
mod barrier;
mod locks;
#[cfg(unix)]
pub(crate) mod sockets;

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub use locks::{ForkSafe, Lock};

/// Rises in each child.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Identifies the process that made something. Comparing costs no system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    /// This process's generation.
    #[inline]
    pub fn current() -> Self {
        #[cfg(unix)]
        handlers::install();
        Self(FORKS.load(Relaxed))
    }

    /// Whether this process is a forked child of the one that made `self`.
    ///
    /// Windows has no fork, but the end of an [exit](crate::exit) is like one: the other threads are gone, and their
    /// locks stay held. The destructors that run then must leave things alone as a child does, so this is true there.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Relaxed) || crate::exit::is_outside_handler()
    }
}

#[cfg(unix)]
pub(crate) use barrier::Postponed;
#[cfg(linux)]
pub(crate) use barrier::forks_begun;
#[cfg(unix)]
pub use barrier::is_postponing;

/// Runs `work`, and makes another thread that forks meanwhile wait for it, though for no more than two seconds.
pub fn postpone<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(unix)]
    let _postponed = Postponed::new();
    work()
}

#[cfg(unix)]
mod handlers {
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

    use super::{barrier, sockets};

    /// A fork that has begun does not run handlers that are installed later, so they are installed on loading.
    #[used]
    #[cfg_attr(target_os = "linux", unsafe(link_section = ".init_array"))]
    #[cfg_attr(target_os = "macos", unsafe(link_section = "__DATA,__mod_init_func,mod_init_funcs"))]
    static ON_LOAD: extern "C" fn() = install;

    /// Threads that race here each install the handlers, which may safely run twice. Waiting would need a lock.
    #[inline]
    pub extern "C" fn install() {
        static INSTALLED: AtomicBool = AtomicBool::new(false);
        if !INSTALLED.load(Acquire) {
            // SAFETY: the child's handler makes only calls that are safe in a forked child.
            unsafe { libc::pthread_atfork(Some(barrier::close), Some(barrier::reopen), Some(in_child)) };
            INSTALLED.store(true, Release);
        }
    }

    extern "C" fn in_child() {
        super::FORKS.fetch_add(1, Relaxed);
        barrier::reset();
        sockets::replace_all();
    }
}
