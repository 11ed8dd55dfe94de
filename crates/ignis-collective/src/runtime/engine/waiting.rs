//! What a thread does when the engine's calls cannot move: it spins, then yields, then sleeps.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::Engine;
use crate::base::log;
use crate::transport::{Sleeper, WaitSet};

/// Passes between looks at the clock, while spinning.
const SPINS: u32 = 128;
/// A peer that has a processor of its own answers within this.
const SPIN_FOR: Duration = Duration::from_micros(20);
/// Sleeping costs tens of microseconds, which is little beside a wait this long.
const YIELD_FOR: Duration = Duration::from_millis(1);
/// How often a wait that can be interrupted returns to its caller.
pub const INTERRUPT_EVERY: Duration = Duration::from_millis(25);
/// Passes between looks at the clock, while calls keep the engine busy.
const BUSY_PASSES: u32 = 64;

/// What the thread should do after a pass.
#[derive(Clone, Copy, PartialEq)]
pub enum Advice {
    Continue,
    /// As `Continue`, after a busy engine has reviewed its timeouts.
    Reviewed,
    Yield,
    Sleep,
}

/// How long the engine has been idle, or busy.
#[derive(Default)]
pub struct Backoff {
    idle_passes: u32,
    idle_since: Option<Instant>,
    busy_passes: u32,
}

impl Backoff {
    #[inline]
    pub fn reset(&mut self) {
        (self.idle_passes, self.idle_since) = (0, None);
    }
}

impl Engine {
    /// Advances all calls until `done`, which must hold once the engine has failed. Returns false if it stopped
    /// early so that the user's code can run unlocked: a callback, a log subscriber or a check for an interruption.
    #[inline]
    pub fn drive(&mut self, done: impl Fn(&Self) -> bool, is_interruptible: bool) -> bool {
        let work = |engine: &mut Self| {
            engine.disarm();
            engine.attend();
            let mut pause_at = None;
            while !done(engine) {
                if !engine.callbacks.is_empty() {
                    return false;
                }
                let advice = engine.poll();
                if advice != Advice::Continue
                    && !engine.wait(advice, is_interruptible.then_some(&mut pause_at))
                {
                    return done(engine);
                }
            }
            true
        };
        self.catching_panics(work).unwrap_or(true)
    }

    /// Follows the advice. Returns false if it is time for the caller to unlock the engine.
    fn wait(&mut self, advice: Advice, pause_at: Option<&mut Option<Instant>>) -> bool {
        if advice == Advice::Yield && self.links.yield_policy.give_way() {
            return true;
        }
        let longest = pause_at.map_or(Duration::MAX, |pause_at| {
            let now = Instant::now();
            pause_at.get_or_insert(now + INTERRUPT_EVERY).saturating_duration_since(now)
        });
        let goes_on = !longest.is_zero() && !log::has_deferred();
        if goes_on && advice != Advice::Reviewed {
            self.sleep(longest);
        }
        goes_on
    }

    /// Makes one pass for the progress thread.
    pub fn step(&mut self) -> Advice {
        let step = |engine: &mut Self| {
            let (was_parked, advice) = (engine.disarm(), engine.poll());
            if was_parked && advice == Advice::Continue {
                engine.links.spread_out();
            }
            advice
        };
        self.catching_panics(step).unwrap_or(Advice::Continue)
    }

    /// As `arm`, for the progress thread, which sleeps with the engine unlocked.
    pub fn park(&mut self, sleeper: &Sleeper, waker: &Waker) -> Option<WaitSet> {
        self.catching_panics(|engine| engine.arm(sleeper, waker)).flatten()
    }

    #[inline]
    fn poll(&mut self) -> Advice {
        let spins = if self.links.is_oversubscribed { 0 } else { SPINS };
        if self.pass() {
            self.backoff.reset();
            self.backoff.busy_passes = self.backoff.busy_passes.wrapping_add(1);
            if self.backoff.busy_passes.is_multiple_of(BUSY_PASSES) && self.is_review_due() {
                self.inspect();
                return Advice::Reviewed;
            }
        } else if self.backoff.idle_passes < spins {
            self.backoff.idle_passes += 1;
            std::hint::spin_loop();
        } else {
            let now = Instant::now();
            match now - *self.backoff.idle_since.get_or_insert(now) {
                waited if waited < SPIN_FOR && spins > 0 => self.backoff.idle_passes = 0,
                waited if waited < YIELD_FOR => return Advice::Yield,
                _ => return Advice::Sleep,
            }
        }
        Advice::Continue
    }

    /// A pass may take nanoseconds or milliseconds, so reviews go by time. A longer gap would pass for a stop of the
    /// process, and would not count towards any timeout.
    #[cold]
    fn is_review_due(&self) -> bool {
        self.clock.unread_for() >= self.review_within.min(INTERRUPT_EVERY)
    }

    /// Sleeps until something may have changed, or for `longest`.
    #[cold]
    fn sleep(&mut self, longest: Duration) {
        let pool = self.links.state.sleepers.upgrade();
        let Some((sleeper, pool)) = pool.and_then(|pool| Some((pool.take().ok()?, pool))) else {
            // With no doorbell to be woken by, the thread must look for itself.
            return self.inspect().map_or((), |limit| std::thread::sleep(limit.min(YIELD_FOR)));
        };
        if let Some(mut wait) = self.arm(&sleeper, &Waker::from(Arc::clone(&sleeper))) {
            wait.at_most(longest);
            sleeper.sleep(&wait);
            self.links.spread_out();
        }
        self.disarm();
        pool.give_back(sleeper);
    }

    /// Makes ready to sleep: peers will ring `sleeper`, and other threads will wake `waker`. Returns what else to
    /// wait for, unless something has moved meanwhile.
    #[cold]
    fn arm(&mut self, sleeper: &Sleeper, waker: &Waker) -> Option<WaitSet> {
        let wait = self.inspect().map(|limit| {
            self.links.state.waker.0.register(waker);
            self.is_armed = true;
            self.links.arm(sleeper, limit)
        });
        let wait = wait.filter(|_| !self.pass());
        if wait.is_none() {
            self.backoff.reset();
        }
        wait
    }

    /// Undoes `arm`. Returns whether there was anything to undo.
    #[inline]
    pub(super) fn disarm(&mut self) -> bool {
        let was_armed = std::mem::take(&mut self.is_armed);
        if was_armed {
            self.links.state.waker.0.take();
            self.links.disarm();
        }
        was_armed
    }

    /// Makes a pass that notes the blocked links, and reviews the timeouts. Returns how long the engine may sleep,
    /// unless something changed.
    #[cold]
    fn inspect(&mut self) -> Option<Duration> {
        self.links.blocked.clear();
        self.links.notes_blocked = true;
        let was_stalled = self.stall.is_some();
        if was_stalled {
            self.matcher.drain();
        }
        let moved = self.pass();
        self.links.notes_blocked = false;
        self.review().filter(|_| !moved && (was_stalled || self.stall.is_none()))
    }
}
