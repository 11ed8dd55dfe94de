//! Estimates how fast a path delivers, from how its queue drains.

#![forbid(unsafe_code)]

use std::time::Duration;

/// In bytes a second, for a path when no other is known.
pub const FIRST_GUESS: f64 = 100e6;
/// A guess counts as much as a measurement over this many seconds.
const WEIGHT_OF_A_GUESS: f64 = 0.002;
/// Older measurements fade by a factor of e in this many seconds of newer ones.
const MEMORY: f64 = 0.1;
/// A path that has not been used for this long is guessed to be faster, so that it gets a chance to show it.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// A moving average over the time in which the path had bytes to deliver.
pub struct Rate {
    bytes: f64,
    seconds: f64,
    unused_for: Duration,
}

impl Rate {
    pub fn guess(bytes_per_second: f64) -> Self {
        Self {
            bytes: bytes_per_second * WEIGHT_OF_A_GUESS,
            seconds: WEIGHT_OF_A_GUESS,
            unused_for: Duration::ZERO,
        }
    }

    pub fn assume(&mut self, bytes_per_second: f64) {
        *self = Self::guess(bytes_per_second);
    }

    /// In bytes a second. It is never zero.
    pub fn get(&self) -> f64 {
        (self.bytes / self.seconds).max(1.0)
    }

    /// Takes note that the path delivered `bytes` in `time`. If it ran out of bytes meanwhile, it could have
    /// delivered more, so only a high figure counts.
    pub fn record(&mut self, bytes: u64, time: Duration, was_busy: bool) {
        let (bytes, seconds) = (bytes as f64, time.as_secs_f64());
        if was_busy || bytes > self.get() * seconds {
            let kept = (-seconds / MEMORY).exp();
            (self.bytes, self.seconds) = (self.bytes * kept + bytes, self.seconds * kept + seconds);
            self.unused_for = Duration::ZERO;
        }
    }

    /// Takes note that the path was passed over for `time`, while the fastest had the rate `best`.
    pub fn rest(&mut self, time: Duration, best: f64) {
        self.unused_for += time;
        if self.unused_for >= RETRY_AFTER {
            self.assume((2.0 * self.get()).min(best));
        }
    }
}
