//! Work at the end of a process on Windows, where `ExitProcess` skips a program's exit handlers.
//!
//! It first ends all other threads, wherever they are, and only then runs the handlers of libraries. So such a
//! handler must do all its work itself, and must not wait for a lock. Elsewhere, `process::at_exit` is enough.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod sys;

use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Duration;

/// Runs `handler` if this thread calls `ExitProcess`. A thread has one such handler.
pub fn at_abrupt_exit(handler: extern "C" fn()) {
    sys::at_abrupt_exit(handler);
}

/// Whether the process is exiting, and this is the only thread that is left.
#[inline]
pub fn other_threads_have_ended() -> bool {
    sys::other_threads_have_ended()
}

/// Whether other threads have ended, and this is not the handler, which alone is written for that.
#[inline]
pub(crate) fn is_outside_handler() -> bool {
    sys::is_outside_handler()
}

/// While this lives, an exit's status can be read from its thread, which the exit ends with that status.
pub struct StatusSource {
    _registration: sys::StatusSource,
}

impl StatusSource {
    /// Takes the place of any earlier one.
    pub fn this_thread() -> Self {
        Self { _registration: sys::StatusSource::this_thread() }
    }
}

/// Locks a mutex, even if it is poisoned.
///
/// If an exit has ended its holder and there is a [`StatusSource`], the process ends at once with the exit's status.
/// Windows does the same for its own locks, since the wait would never end.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    #[cfg(windows)]
    match mutex.try_lock() {
        Ok(guard) => return guard,
        Err(TryLockError::WouldBlock) if other_threads_have_ended() => sys::finish_exit(),
        Err(_) => {}
    }
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Locks a mutex in an exit handler, unless it seems that its holder will never go on. That may be a thread that
/// has been ended, or this one if it exits from a signal handler.
pub fn lock_at_exit<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    for _ in 0..if other_threads_have_ended() { 1 } else { 2000 } {
        match mutex.try_lock() {
            Ok(guard) => return Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(1)),
        }
    }
    None
}
