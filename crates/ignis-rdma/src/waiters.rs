//! The threads and tasks that wait for something to happen.

#![forbid(unsafe_code)]

use std::sync::Mutex;
use std::task::Waker;
use std::time::{Duration, Instant};

use event_listener::{Event, Listener};

use crate::locks::{lock, run_unlocked};

#[derive(Default)]
pub(crate) struct Waiters {
    threads: Event,
    /// Users' wakers stay out of `threads`, which would call them under its own lock.
    tasks: Mutex<Vec<Waker>>,
}

impl Waiters {
    /// Has the next `wake_all` wake a task. This clones the user's waker, so no lock may be held.
    pub fn register(&self, waker: &Waker) {
        if !lock(&self.tasks).iter().any(|known| known.will_wake(waker)) {
            let waker = waker.clone();
            lock(&self.tasks).push(waker);
        }
    }

    pub fn wake_all(&self) {
        self.threads.notify(usize::MAX);
        let wakers = std::mem::take(&mut *lock(&self.tasks));
        for waker in wakers {
            run_unlocked(|| waker.wake());
        }
    }

    /// Blocks until `check` gives a value, trying it after each wake-up. Returns `None` at the timeout.
    pub fn wait_for<T>(&self, timeout: Option<Duration>, mut check: impl FnMut() -> Option<T>) -> Option<T> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        loop {
            let listener = self.threads.listen();
            match (check(), deadline) {
                (Some(value), _) => return Some(value),
                (None, None) => listener.wait(),
                (None, Some(end)) => _ = listener.wait_timeout(end.checked_duration_since(Instant::now())?),
            }
        }
    }
}

impl Drop for Waiters {
    /// Dropping a waker runs the user's code too, so the wakers go the same way as when they are woken.
    fn drop(&mut self) {
        self.wake_all();
    }
}
