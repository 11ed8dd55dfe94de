//! The engine's lock. Unlocking it is a plain store, where `std`'s mutex takes an atomic swap to find out whether a
//! thread waits. That is a tenth of a small call's time, and the threads that make calls never wait here.

#![forbid(unsafe_code)]

use std::thread;
use std::time::{Duration, Instant};

pub use spin::mutex::{SpinMutex as EngineLock, SpinMutexGuard as EngineLockGuard};

/// Sleeping takes about this long.
const YIELD_FOR: Duration = Duration::from_micros(50);
const LONGEST_SLEEP: Duration = Duration::from_millis(5);

/// Waits for the lock. Nothing wakes the thread, so it looks less often the longer it has waited.
pub fn wait_for<T>(lock: &EngineLock<T>) -> EngineLockGuard<'_, T> {
    let mut begun = None;
    loop {
        if let Some(guard) = lock.try_lock() {
            return guard;
        }
        match begun.get_or_insert_with(Instant::now).elapsed() {
            waited if waited < YIELD_FOR => thread::yield_now(),
            waited => thread::sleep((waited / 8).min(LONGEST_SLEEP)),
        }
    }
}
