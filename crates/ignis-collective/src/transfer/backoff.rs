//! What a thread does while its sessions cannot move: it spins, then yields, and then says that it is time to sleep.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use ignis_os::process::{allowed_processors, current_processor, move_to_processor};

use crate::runtime::YieldPolicy;

/// A peer that has a processor of its own answers within this.
const SPIN_FOR: Duration = Duration::from_micros(20);
/// Sleeping costs tens of microseconds, which is little beside a wait this long.
const YIELD_FOR: Duration = Duration::from_millis(1);
/// A yield that takes longer has let another thread run.
const LONG_YIELD: Duration = Duration::from_micros(4);
/// After this many turns in a row with the peer on one processor, the worker moves to another.
const MOST_TURNS: u32 = 3;
const MOVE_EVERY: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Backoff {
    idle_since: Option<Instant>,
    yields: YieldPolicy,
    /// Whether this wait has let another thread run, and how many waits in a row have before it.
    has_given_way: bool,
    turns: u32,
    moved: Option<Instant>,
}

impl Backoff {
    /// Something has moved.
    pub fn reset(&mut self) {
        if self.idle_since.take().is_some() {
            self.turns =
                if std::mem::take(&mut self.has_given_way) { self.turns.saturating_add(1) } else { 0 };
        }
    }

    /// Returns false once the thread had better sleep.
    pub fn pause(&mut self, now: Instant) -> bool {
        let waited = now - *self.idle_since.get_or_insert(now);
        // Spinning would only hold up a peer that waits for this very processor.
        let yields = (waited >= SPIN_FOR || self.turns > 0) && waited < YIELD_FOR && self.yields.give_way();
        self.has_given_way |= yields && now.elapsed() >= LONG_YIELD;
        yields || waited < SPIN_FOR
    }

    /// Leaves a processor that the peer is using too. The system puts threads that wake each other on the same one,
    /// and is slow to spread threads that keep yielding.
    pub fn spread_out(&mut self) {
        if self.turns >= MOST_TURNS && self.moved.is_none_or(|time| time.elapsed() >= MOVE_EVERY) {
            (self.turns, self.moved) = (0, Some(Instant::now()));
            let index = |own| allowed_processors().iter().position(|&processor| processor == own);
            current_processor().and_then(index).inspect(|index| move_to_processor(index + 1));
        }
    }
}
