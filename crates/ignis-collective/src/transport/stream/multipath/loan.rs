//! Spares a sender the copy of a long segment, where both ends of its path are sockets of one Linux kernel.
//!
//! What that kernel has acknowledged can be read even after a reset, and it acknowledges within microseconds. So the
//! writer *lends* the bytes: it keeps them at hand for that moment, and only what is still missing then is copied.

#![forbid(unsafe_code)]

use std::io::{self, IoSlice};
use std::sync::Arc;

use smallvec::SmallVec;

use super::segment::{Segment, slice};
use super::{Multipath, PathMessage};

/// The kernel may put off acknowledging a last packet, which holds up to this much on loopback. So a segment that
/// is no longer is copied at once.
pub const LAST_PACKET: usize = 65_483;

/// The start of a segment that is written, and of which the stream has no copy.
pub struct Loan {
    path: u64,
    /// The offset of its end in the stream, and on its path.
    end: u64,
    end_on_path: u64,
    /// It consists of these bytes, and then of so many from the start of the write's last part.
    head: SmallVec<[u8; 64]>,
    pub lent: usize,
}

impl Loan {
    /// For the first `bytes` of a write that begins at `start` in the stream.
    pub(super) fn new(path: u64, start: u64, end_on_path: u64, parts: &[IoSlice<'_>], bytes: usize) -> Self {
        let before_last = parts.iter().rev().skip(1).map(|part| part.len()).sum::<usize>().min(bytes);
        let head = slice(parts, 0, before_last).flatten().copied().collect();
        Self { path, end: start + bytes as u64, end_on_path, head, lent: bytes - before_last }
    }
}

impl Multipath {
    /// As `write`. The caller must end a loan with [`settle`](Self::settle) or [`abandon`](Self::abandon).
    pub fn lend(&mut self, parts: &[IoSlice<'_>]) -> io::Result<(usize, Option<Loan>)> {
        self.send(parts, true)
    }

    /// How many of a loan's last bytes would be lost in a reset.
    pub fn missing(&mut self, loan: &Loan) -> usize {
        let path = self.paths.iter_mut().find(|path| path.id == loan.path);
        let on_path = path.map_or(u64::MAX, |path| path.unsafe_before(loan.end_on_path));
        (on_path.min(loan.end.saturating_sub(self.acknowledged)) as usize).min(loan.head.len() + loan.lent)
    }

    /// Whether to wait, rather than copy the `missing` bytes of a loan now.
    pub fn is_worth_waiting(&self, loan: &Loan, missing: usize) -> bool {
        missing > LAST_PACKET && self.paths.iter().any(|path| path.id == loan.path)
    }

    /// Ends a loan by copying its last `missing` bytes. `lent` holds those that the caller has lent.
    pub fn settle(&mut self, loan: &Loan, lent: &[u8], missing: usize) -> io::Result<()> {
        if missing == 0 {
            return Ok(());
        }
        let (parts, mut bytes) = ([IoSlice::new(&loan.head), IoSlice::new(lent)], self.spare.take(missing)?);
        let safe = loan.head.len() + lent.len() - missing;
        slice(&parts, safe, missing).for_each(|part| bytes.extend_from_slice(part));
        let segment = Segment { start: loan.end - missing as u64, bytes: Arc::new(bytes) };
        match self.paths.iter_mut().find(|path| path.id == loan.path) {
            Some(path) => {
                let place = path.unacknowledged.partition_point(|(_, end)| *end < loan.end_on_path);
                path.unacknowledged.insert(place, (segment, loan.end_on_path));
            }
            None => {
                self.queue_again([segment].into_iter());
                (self.control.wake)();
            }
        }
        Ok(())
    }

    /// Ends the loan of a call that has failed. If a reset loses those bytes, the stream fails.
    pub fn abandon(&mut self, loan: &Loan) {
        match self.paths.iter_mut().find(|path| path.id == loan.path) {
            Some(path) => path.abandoned_until = path.abandoned_until.max(loan.end_on_path),
            None => {
                let (received, uncopied) = (self.received, loan.end_on_path);
                self.tell_peer(PathMessage::Lost { path: loan.path, received, uncopied });
            }
        }
    }
}
