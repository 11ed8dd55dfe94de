//! Two buffers that a pair passes back and forth, each going with the chunk in it.
//!
//! Writing a ring means taking every line back from the reader's cache. A rank that answers in the tray
//! that it has just read finds the lines in its own. Whoever holds no tray uses the ring, so none is waited for.

/// A tray, by the segment that it lies in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tray {
    Outgoing,
    Incoming,
}

impl Tray {
    /// What a frame carries in place of an offset in the ring.
    #[inline]
    pub fn mark(self) -> u64 {
        u64::MAX - self as u64
    }

    /// The tray that the peer means by a mark, whose outgoing segment is this rank's incoming one.
    #[inline]
    pub fn marked(offset: u64) -> Option<Self> {
        match u64::MAX - offset {
            0 => Some(Self::Incoming),
            1 => Some(Self::Outgoing),
            _ => None,
        }
    }
}

/// The trays that this rank holds, the one it read last first.
pub struct Trays([Option<Tray>; 2]);

impl Trays {
    pub fn new() -> Self {
        Self([Some(Tray::Outgoing), None])
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0[0].is_none()
    }

    #[inline]
    pub fn take(&mut self) -> Option<Tray> {
        std::mem::replace(self, Self([self.0[1], None])).0[0]
    }

    #[inline]
    pub fn keep(&mut self, tray: Tray) {
        self.0 = [Some(tray), self.0[0]];
    }
}
