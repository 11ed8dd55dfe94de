//! Bounds the payloads that a receiver keeps for one sender, without ever leaving the link unread.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

/// The sizes of the window within a domain, and on a network, where more is in flight.
pub const NEAR: usize = 8 << 20;
pub const FAR: usize = 24 << 20;
/// A receiver gives credit in steps of this size.
const STEP: usize = 1 << 20;

/// How much of the window a message takes.
pub fn weight(bytes: usize) -> usize {
    bytes + 64
}

/// Both directions of a pair of ranks.
pub struct Window {
    pub size: usize,
    /// What this rank has sent before a receive asked for it, and has had no credit for.
    used: usize,
    /// The small sends that found no room and sent a request instead, with their weights.
    pub deferred: VecDeque<(u64, usize)>,
    /// What this rank has let go of, and has yet to give credit for.
    released: usize,
}

impl Window {
    pub fn new(size: usize) -> Self {
        Self { size, used: 0, deferred: VecDeque::new(), released: 0 }
    }

    /// Takes room for a message, if there is any.
    #[inline]
    pub fn take(&mut self, weight: usize) -> bool {
        let fits = self.used + weight <= self.size;
        self.used += if fits { weight } else { 0 };
        fits
    }

    pub fn credit(&mut self, weight: usize) {
        self.used = self.used.saturating_sub(weight);
    }

    /// Returns the credit that is due to the peer.
    #[inline]
    pub fn release(&mut self, weight: usize) -> Option<usize> {
        self.released += weight;
        (self.released >= STEP).then(|| std::mem::take(&mut self.released))
    }
}
