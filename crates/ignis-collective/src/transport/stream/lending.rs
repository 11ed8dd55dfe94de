//! A link's part in [loans](super::multipath::Loan): its send does not end while the stream relies on the payload.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use super::multipath::Loan;
use super::multiplexer::Shared;

/// A send waits this long for its loans, from the last time that anything moved either way.
const PATIENCE: Duration = Duration::from_micros(50);

#[derive(Default)]
pub struct Loans {
    /// Each with the place of its bytes in the payload.
    open: VecDeque<(Loan, usize)>,
    /// When the wait last saw a change, and what it saw: the bytes read, and those missing.
    waited: Option<(Instant, [u64; 2])>,
    /// Whether the link's thread is about to sleep, and so could not hand the bytes over after a reset.
    must_end: bool,
}

impl Loans {
    pub fn add(&mut self, loan: Loan, place: usize) {
        self.open.push_back((loan, place));
    }

    /// The place of the first byte that is lent. The caller may overwrite only those before it.
    pub fn first(&self) -> Option<usize> {
        self.open.front().map(|(_, place)| *place)
    }

    pub fn end_soon(&mut self) {
        self.must_end = !self.open.is_empty();
    }

    /// Ends the loans that it should. Returns whether none is left.
    #[inline]
    pub fn advance(&mut self, shared: &mut Shared, payload: &[u8], is_written: bool) -> io::Result<bool> {
        while let Some((loan, place)) = self.open.front() {
            let Some(stream) = shared.stream.multipath() else { break };
            let missing = stream.missing(loan);
            if missing > 0 && !self.must_end {
                let seen = [shared.reader.position, missing as u64];
                let (since, _) = *self.waited.insert(match self.waited {
                    Some(before) if before.1 == seen => before,
                    _ => (Instant::now(), seen),
                });
                // Later bytes make the kernel acknowledge even the last packet of this loan.
                let is_last = is_written && self.open.len() == 1;
                if since.elapsed() < PATIENCE
                    && stream.is_worth_waiting(loan, if is_last { missing } else { usize::MAX })
                {
                    return Ok(false);
                }
                self.must_end = true;
            }
            stream.settle(loan, &payload[*place..][..loan.lent], missing)?;
            self.open.pop_front();
        }
        (self.waited, self.must_end) = (None, false);
        Ok(true)
    }

    /// The payload is no longer at hand.
    pub fn abandon(&mut self, shared: &mut Shared) {
        if let Some(stream) = shared.stream.multipath() {
            self.open.drain(..).for_each(|(loan, _)| stream.abandon(&loan));
        }
    }
}
