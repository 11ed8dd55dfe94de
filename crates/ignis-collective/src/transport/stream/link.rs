//! A link on a shared stream. Its bytes are each message's header, as three little-endian words, and its payload.

use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::as_uninit;
use super::lending::Loans;
use super::multiplexer::{DELIVERY_TIMEOUT, Multiplexer};
use super::reading::LEAVE_FOR;
use super::tracking::StreamReceipt;
use crate::base::lock;
use crate::transport::link::receive_by_peeking;
use crate::transport::{Cursor, Direction, Header, Link, Receipt, Sleeper, Transit, View, WaitSet, ZeroCopy};

const HEADER_BYTES: usize = size_of::<Header>();
/// The most that one system call moves, so that sending and receiving take turns while data is in the cache.
const CHUNK: usize = 256 << 10;
/// The same limit for sending a message that no core's own cache would hold anyway.
const LONG_CHUNK: usize = 512 << 10;
/// A link that has been woken this often in a row for other links' bytes stops watching the stream. Their
/// readers pass its own bytes on, and it looks for itself every `LOOK_EVERY` in case they have stopped.
const MOST_FALSE_WAKES: u32 = 4;
const LOOK_EVERY: Duration = Duration::from_millis(1);

pub struct StreamLink {
    multiplexer: Arc<Multiplexer>,
    id: u64,
    /// How much of the current message, header included, the multiplexer has taken.
    taken: usize,
    loans: Loans,
    /// It grows to a chunk only if payloads are reduced from it.
    buffer: Vec<u8>,
    unread: Range<usize>,
    /// The stream's position and this link's consumed bytes when it last went to sleep.
    last_sleep: (u64, u64),
    false_wakes: u32,
}

impl StreamLink {
    pub fn new(multiplexer: Arc<Multiplexer>, id: u64) -> Self {
        Self {
            multiplexer,
            id,
            taken: 0,
            loans: Loans::default(),
            buffer: Vec::new(),
            unread: 0..0,
            last_sleep: (0, 0),
            false_wakes: 0,
        }
    }

    /// Reads until `most` bytes are unread, unless `least` are already. Returns whether `least` are now.
    fn fill(&mut self, least: usize, most: usize) -> io::Result<bool> {
        if self.unread.len() < least {
            if !self.unread.is_empty() {
                self.buffer.copy_within(self.unread.clone(), 0);
            }
            let missing = most.saturating_sub(self.buffer.len());
            ignis_os::limits::reserve(&mut self.buffer, missing)?;
            self.buffer.resize(self.buffer.len().max(most), 0);
            self.unread = 0..self.unread.len();
            // SAFETY: `read` writes only initialised bytes.
            let room = unsafe { as_uninit(&mut self.buffer[self.unread.end..most]) };
            self.unread.end += lock(&self.multiplexer.shared).read(self.id, room)?;
        }
        Ok(self.unread.len() >= least)
    }
}

impl Link for StreamLink {
    fn send(&mut self, header: &Header, payload: &[u8], _: ZeroCopy, cursor: &mut Cursor) -> io::Result<()> {
        let (header, total) = (header.map(u64::to_le_bytes), HEADER_BYTES + payload.len());
        let mut shared = lock(&self.multiplexer.shared);
        if self.taken < total {
            let rest = &payload[self.taken.saturating_sub(HEADER_BYTES)..];
            let chunk = &rest[..rest.len().min((payload.len() / 2).clamp(CHUNK, LONG_CHUNK))];
            let (taken, loan) =
                shared.write(self.id, [&header.as_flattened()[self.taken.min(HEADER_BYTES)..], chunk])?;
            if let Some(loan) = loan {
                self.loans.add(loan, payload.len() - rest.len());
            }
            self.taken += taken;
        }
        // Nobody would flush the backlog for a finished send, so the last byte counts only once it is written.
        let is_written = self.taken == total && shared.flush(self.id)?;
        let is_done = self.loans.advance(&mut shared, payload, is_written)? && is_written;
        if let Some(bytes) =
            (if is_done { total } else { self.taken.min(total - 1) }).checked_sub(HEADER_BYTES)
        {
            *cursor = Cursor::at(self.loans.first().unwrap_or(usize::MAX).min(bytes));
        }
        if is_done {
            let marks = &mut shared.link(self.id).marks;
            (self.taken, marks.sent_until) = (0, marks.queued_until);
        }
        Ok(())
    }

    fn header(&mut self) -> io::Result<Option<Header>> {
        if !self.fill(HEADER_BYTES, HEADER_BYTES)? {
            return Ok(None);
        }
        let words = self.buffer[self.unread.clone()].as_chunks().0;
        self.unread.start += HEADER_BYTES;
        Ok(Some(std::array::from_fn(|index| u64::from_le_bytes(words[index]))))
    }

    fn peek(&mut self, least: usize, left: usize) -> io::Result<View> {
        let has_enough = self.fill(least, left.min(CHUNK))?;
        Ok(if has_enough { View::of(&self.buffer[self.unread.clone()]) } else { View::NOTHING })
    }

    fn consume(&mut self, bytes: usize) -> io::Result<()> {
        self.unread.start += bytes;
        Ok(())
    }

    fn receive(&mut self, into: &mut [MaybeUninit<u8>], _streamed: bool) -> io::Result<usize> {
        if !self.unread.is_empty() {
            return receive_by_peeking(self, into, false);
        }
        let chunk = into.len().min(CHUNK);
        lock(&self.multiplexer.shared).read(self.id, &mut into[..chunk])
    }

    fn arm(&mut self, direction: Direction, _: &Sleeper, wait: &mut WaitSet) {
        let mut shared = lock(&self.multiplexer.shared);
        let (position, link) = (shared.reader.position, shared.link(self.id));
        let (waker, now) = (link.waker.clone(), (position, link.inbox.consumed));
        if direction == Direction::Send {
            self.loans.end_soon();
        }
        match direction {
            // The endpoint thread wakes the link when credit arrives.
            Direction::Send if link.credit == 0 && !link.is_queued => return,
            Direction::Send => shared.request_drain(self.id),
            Direction::Receive => {
                let before = std::mem::replace(&mut self.last_sleep, now);
                self.false_wakes = if now.0 != before.0 && now.1 == before.1 {
                    self.false_wakes.saturating_add(1)
                } else {
                    0
                };
                if shared.leaves_frame(Some(self.id)) {
                    return wait.at_most(LEAVE_FOR);
                } else if self.false_wakes >= MOST_FALSE_WAKES {
                    return wait.at_most(LOOK_EVERY);
                }
            }
        }
        lock(&self.multiplexer.armed.0).insert(self.id, waker);
        shared.stream.arm(direction, &Waker::from(Arc::clone(&self.multiplexer.armed)), wait);
    }

    fn disarm(&mut self) {
        lock(&self.multiplexer.armed.0).remove(&self.id);
    }

    fn revoke(&mut self) {
        self.loans.abandon(&mut lock(&self.multiplexer.shared));
    }

    fn transit(&mut self) -> Transit {
        lock(&self.multiplexer.shared).transit(self.id)
    }

    fn receipt(&self) -> Option<Arc<dyn Receipt>> {
        Some(Arc::new(StreamReceipt { multiplexer: Arc::downgrade(&self.multiplexer), id: self.id }))
    }
}

impl Drop for StreamLink {
    fn drop(&mut self) {
        self.disarm();
        self.revoke();
        let state = lock(&self.multiplexer.shared).links.remove(&self.id);
        if let Some(end) = state.map(|state| state.marks.sent_until).filter(|&end| end > 0) {
            self.multiplexer.deliver(end, Instant::now() + DELIVERY_TIMEOUT);
        }
    }
}
