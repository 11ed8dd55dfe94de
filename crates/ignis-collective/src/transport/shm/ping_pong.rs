//! Two ping-pong buffers that a pair of ranks passes back and forth, each together with the chunk in it.
//!
//! A rank that writes to a ring must take each cache line back from the reader's cache. A rank that replies in the
//! buffer that it has just read finds those lines in its own cache. A rank that holds neither buffer uses the ring,
//! so nobody ever waits for one.

#![forbid(unsafe_code)]

/// One of the two buffers, named by the segment that it lies in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PingPongBuffer {
    Outgoing,
    Incoming,
}

impl PingPongBuffer {
    /// What a frame carries in place of an offset in the ring.
    #[inline]
    pub fn mark(self) -> u64 {
        u64::MAX - self as u64
    }

    /// The buffer that the peer means by a mark. The peer's outgoing segment is this rank's incoming one.
    #[inline]
    pub fn marked(offset: u64) -> Option<Self> {
        match u64::MAX - offset {
            0 => Some(Self::Incoming),
            1 => Some(Self::Outgoing),
            _ => None,
        }
    }
}

/// The buffers that this rank holds. The one that it read last comes first.
pub struct HeldBuffers([Option<PingPongBuffer>; 2]);

impl HeldBuffers {
    pub fn new() -> Self {
        Self([Some(PingPongBuffer::Outgoing), None])
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0[0].is_none()
    }

    #[inline]
    pub fn take(&mut self) -> Option<PingPongBuffer> {
        std::mem::replace(self, Self([self.0[1], None])).0[0]
    }

    #[inline]
    pub fn keep(&mut self, buffer: PingPongBuffer) {
        self.0 = [Some(buffer), self.0[0]];
    }
}
