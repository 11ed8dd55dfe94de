//! Locks that keep the user's code out: wakers, the destructors of memory, and `tracing` subscribers.
//!
//! Such code may call back into this crate, or panic. So every lock here is taken through this module,
//! which counts the locks that a thread holds, and such code is called through [`run_unlocked`].
//! Poisoning is ignored: teardown must reach the state after a panic, or a device could be left running.

#![forbid(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{LockResult, Mutex, MutexGuard, PoisonError};

type Action = Box<dyn FnOnce()>;

thread_local! {
    static HELD: Cell<usize> = const { Cell::new(0) };
    /// This is empty between calls. With no destructor, it also works inside other thread-locals' destructors.
    static DEFERRED: ManuallyDrop<RefCell<Vec<Action>>> = const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

/// Runs `action` now, or as soon as this thread has released its last lock. A panic ends only the action.
pub(crate) fn run_unlocked(action: impl FnOnce() + 'static) {
    if HELD.get() > 0 {
        DEFERRED.with(|deferred| deferred.borrow_mut().push(Box::new(action)));
    } else {
        // The panic hook has reported any panic. Its payload is leaked, since dropping that could panic too.
        std::mem::forget(catch_unwind(AssertUnwindSafe(action)));
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> Guard<MutexGuard<'_, T>> {
    Guard::new(mutex.lock())
}

/// A standard lock guard that is counted. Fields drop in order, so the lock is free before the count falls.
pub(crate) struct Guard<G>(G, Counted);

struct Counted;

impl<G> Guard<G> {
    pub fn new(locked: LockResult<G>) -> Self {
        HELD.set(HELD.get() + 1);
        Self(locked.unwrap_or_else(PoisonError::into_inner), Counted)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        if HELD.replace(HELD.get() - 1) == 1 {
            for action in DEFERRED.with(|deferred| deferred.take()) {
                run_unlocked(action);
            }
        }
    }
}

impl<G: Deref> Deref for Guard<G> {
    type Target = G::Target;

    fn deref(&self) -> &G::Target {
        &self.0
    }
}

impl<G: DerefMut> DerefMut for Guard<G> {
    fn deref_mut(&mut self) -> &mut G::Target {
        &mut self.0
    }
}
