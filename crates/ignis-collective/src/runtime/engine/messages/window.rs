//! Bounds the payloads that a receiver keeps for one sender, without ever leaving the link unread.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use super::frame::Envelope;

/// The sizes of the window within a domain, and on a network, where more is in flight.
pub const NEAR: usize = 8 << 20;
pub const FAR: usize = 24 << 20;
/// While sends of one tag wait for room, other tags may use this much more.
const RESERVE: usize = 2 << 20;
/// A receiver gives credit in steps of this size.
const STEP: usize = 1 << 20;

/// How much of a network's window is open to messages that are not promised to be eager. It is more than a step, which
/// may stay in use although the receiver keeps up.
const SPARE: usize = 2 * STEP;

/// How much of the window a message takes.
pub fn weight(bytes: usize) -> usize {
    bytes + 64
}

/// Both directions of a pair of ranks.
pub struct Window {
    pub size: usize,
    /// What this rank has sent before a receive asked for it, and has had no credit for.
    used: usize,
    /// The small sends that found no room and sent a request instead.
    pub deferred: VecDeque<(u64, Envelope)>,
    /// What this rank has let go of, and has yet to give credit for.
    released: usize,
}

impl Window {
    pub fn new(size: usize) -> Self {
        Self { size, used: 0, deferred: VecDeque::new(), released: 0 }
    }

    /// Takes room for a message, if there is any.
    #[inline]
    pub fn take(&mut self, message: Envelope) -> bool {
        let has_reserve = self.deferred.front().is_some_and(|(_, first)| first.tag != message.tag);
        let fits = self.used + weight(message.bytes) <= self.size + if has_reserve { RESERVE } else { 0 };
        self.used += if fits { weight(message.bytes) } else { 0 };
        fits
    }

    /// As `take`, for a longer message. On a network that saves it a round trip, which takes as long as its bytes.
    pub fn take_spare(&mut self, message: Envelope) -> bool {
        self.size == FAR && self.used + weight(message.bytes) <= SPARE && self.take(message)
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
