//! Spares a caller that starts calls and waits for them at once the cost of waking the progress thread.
//!
//! Waking it takes microseconds, and it then competes with the caller for the engine. So once several calls in a row
//! have been waited for at once, the thread only *watches* the communicator: it looks every [`LOOK_EVERY`] for calls
//! that have been left alone. Each time that it finds one, twice as many must be waited for before it is spared again.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

pub(super) const LOOK_EVERY: Duration = Duration::from_millis(1);
/// The thread stops watching once no call has been started for this long.
const WATCH_FOR: Duration = Duration::from_millis(20);
/// A wait that follows its start within this time comes at once.
const AT_ONCE: Duration = Duration::from_micros(30);
const LONGEST_STREAK: u32 = 1024;

/// What the progress thread is asked to do for a communicator.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Request {
    Advance,
    Watch,
}

/// What the thread has found by looking.
#[derive(Debug, PartialEq)]
pub(super) enum Finding {
    Nothing,
    /// It must advance the calls, and need not watch any more.
    LeftAlone,
    /// It need not watch any more.
    Quiet,
}

/// Threads may race on all fields but `is_watched`, which then only makes a guess worse.
pub(super) struct Deferral {
    opened: Instant,
    /// When the latest call was started, in nanoseconds since `opened`, and whether a wait has followed it.
    started: AtomicU64,
    is_unwaited: AtomicBool,
    /// How many calls in a row have been waited for at once, and how many must be.
    streak: AtomicU32,
    needed: AtomicU32,
    /// Whether the thread has been spared the latest call.
    is_deferred: AtomicBool,
    is_watched: AtomicBool,
}

impl Deferral {
    pub fn new() -> Self {
        let (started, is_unwaited, streak, is_deferred, is_watched) = Default::default();
        Self {
            opened: Instant::now(),
            started,
            is_unwaited,
            streak,
            needed: 2.into(),
            is_deferred,
            is_watched,
        }
    }

    fn now(&self) -> u64 {
        self.opened.elapsed().as_nanos() as u64
    }

    fn age(&self) -> Duration {
        Duration::from_nanos(self.now().saturating_sub(self.started.load(Relaxed)))
    }

    /// Notes that a call has been started. It is counted as outstanding already, which a thread that stops watching
    /// looks at afterwards, so either that thread sees the call or this sees that it has stopped.
    pub fn start(&self, tell_thread: impl FnOnce(Request)) {
        if self.is_unwaited.load(Relaxed) && self.age() > AT_ONCE {
            self.give_up();
        }
        let defers = self.streak.load(Relaxed) >= self.needed.load(Relaxed);
        self.is_deferred.store(defers, Relaxed);
        if !defers {
            tell_thread(Request::Advance);
        } else if !self.is_watched.swap(true, SeqCst) {
            tell_thread(Request::Watch);
        }
        // The woken thread may have taken this one's processor, and that time is not the caller's.
        self.started.store(self.now(), Relaxed);
        self.is_unwaited.store(true, Relaxed);
    }

    /// Notes that a caller begins to run the engine until a call has ended.
    #[inline]
    pub fn wait(&self) {
        if self.is_unwaited.load(Relaxed) {
            self.is_unwaited.store(false, Relaxed);
            match self.age() <= AT_ONCE {
                true => self.streak.store(self.streak.load(Relaxed).saturating_add(1), Relaxed),
                false => _ = self.give_up(),
            }
        }
    }

    /// Ends the streak. Returns whether the thread has been spared the latest call, and so must be woken if it is needed.
    pub fn give_up(&self) -> bool {
        self.streak.store(0, Relaxed);
        let was_deferred = self.is_deferred.swap(false, Relaxed);
        if was_deferred {
            self.needed.store(LONGEST_STREAK.min(2 * self.needed.load(Relaxed)), Relaxed);
        }
        was_deferred
    }

    /// The thread's look at a communicator that it watches.
    pub fn look(&self, has_calls: impl Fn() -> bool, is_unattended: impl FnOnce() -> bool) -> Finding {
        let age = self.age();
        let is_left_alone = age > AT_ONCE && is_unattended();
        if !is_left_alone && age < WATCH_FOR {
            return Finding::Nothing;
        } else if is_left_alone {
            self.give_up();
        }
        self.is_watched.store(false, SeqCst);
        if has_calls() { Finding::LeftAlone } else { Finding::Quiet }
    }
}
