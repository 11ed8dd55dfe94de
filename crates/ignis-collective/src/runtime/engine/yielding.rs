//! Giving the processor away during a short wait.

use std::time::{Duration, Instant};

/// Ranks hand the processor back within this. A thread that keeps it for a whole time slice does not.
const SLOW_TURN: Duration = Duration::from_millis(2);
/// More slow turns than this, close together, are taken as a sign of such a thread.
const MOST_SLOW_TURNS: u32 = 2;
const SHUN_FOR: Duration = Duration::from_millis(100);

/// Yielding is the quickest way for ranks to share a processor. Beside a busy thread it costs a time
/// slice each time, whereas a sleeper is let back in when it is woken.
#[derive(Default)]
pub struct YieldPolicy {
    /// Rises with each slow turn, and falls slowly with quick ones.
    slowness: u32,
    shunned_until: Option<Instant>,
}

impl YieldPolicy {
    /// Returns false, without yielding, if the caller had better sleep.
    pub fn give_way(&mut self) -> bool {
        const QUICK_TURNS_PER_SLOW: u32 = 16;
        let before = Instant::now();
        if self.shunned_until.is_some_and(|until| before < until) {
            return false;
        }
        std::thread::yield_now();
        let after = Instant::now();
        self.slowness = if after - before > SLOW_TURN {
            self.slowness + QUICK_TURNS_PER_SLOW
        } else {
            self.slowness.saturating_sub(1)
        };
        self.shunned_until =
            (self.slowness > MOST_SLOW_TURNS * QUICK_TURNS_PER_SLOW).then(|| after + SHUN_FOR);
        self.slowness = self.slowness.min(MOST_SLOW_TURNS * QUICK_TURNS_PER_SLOW);
        true
    }

    pub fn are_shunned(&self) -> bool {
        self.shunned_until.is_some()
    }
}
