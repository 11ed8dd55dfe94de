//! Puts the segments of all paths in order.
//!
//! A segment whose turn has not come stays in its path, and so is copied only once. It is set aside only when the
//! reader has nothing else to do, which keeps its path moving and uncovers what has been sent again behind it.

#![forbid(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use ignis_os::limits;

use super::segment::{Header, LONGEST_SEGMENT};
use super::{BULK, Multipath, PathMessage};
use crate::base::error::garbled;
use crate::transport::stream::copy_to_uninit;

/// A reader that spins asks the other paths only this often, since small segments keep to one.
const SEARCH_EVERY: Duration = Duration::from_micros(50);
/// Where no segments go the other way, a message acknowledges this many bytes at most.
const ACKNOWLEDGE_EVERY: u64 = 2 << 20;
/// The most that one read sets aside.
const LONGEST_READ: u64 = 256 << 10;

impl Multipath {
    pub(super) fn receive(&mut self, into: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
        let mut done = 0;
        if !self.read_in_order(into, &mut done) {
            self.read_in_any_order(into, &mut done)?;
        }
        // A peer that only sends never reads the segments that carry acknowledgements.
        if self.received - self.reported >= self.limit / 2
            || self.received - self.mentioned >= ACKNOWLEDGE_EVERY
        {
            (self.reported, self.mentioned) = (self.received, self.received);
            self.tell_peer(PathMessage::Received(self.received));
        }
        // Another link's thread may be asleep on a socket whose bytes this call has taken.
        if self.waker.is_some() && (done == into.len() || self.holds_next_bytes()) {
            self.wake();
        }
        if done > 0 { Ok(done) } else { self.check().map(|()| 0) }
    }

    /// Reads a stream that has one path and nothing out of order. Returns false if that is not, or is no longer, so.
    fn read_in_order(&mut self, into: &mut [MaybeUninit<u8>], done: &mut usize) -> bool {
        let ([only], true) = (&mut self.paths[..], self.early.is_empty()) else { return false };
        only.is_dry = false;
        while *done < into.len() {
            match self.step(0, into, done) {
                Ok(true) => {}
                Ok(false) => {
                    return self.paths[0].incoming.is_empty()
                        || self.paths[0].incoming.start <= self.received;
                }
                Err(error) => {
                    self.remove(0, error);
                    return false;
                }
            }
        }
        true
    }

    #[inline(never)]
    fn read_in_any_order(&mut self, into: &mut [MaybeUninit<u8>], done: &mut usize) -> io::Result<()> {
        let only = self.expected.filter(|_| self.paths.len() > 1 && !self.is_search_due());
        self.paths.iter_mut().for_each(|path| path.is_dry = only.is_some_and(|id| id != path.id));
        loop {
            *done += self.take_early(&mut into[*done..]);
            if *done == into.len() {
                return Ok(());
            }
            // Reading another path costs a system call, so it waits while the next bytes are known to be on this one.
            let is_next = |index: &usize| self.paths[*index].incoming.contains(&self.received);
            let next = (0..self.paths.len()).find(is_next);
            let moved = next.into_iter().chain(0..self.paths.len()).any(|index| {
                self.step(index, into, done).unwrap_or_else(|error| {
                    self.remove(index, error);
                    true
                })
            });
            if !moved && (*done > 0 || !self.set_aside_any()?) {
                return Ok(());
            }
        }
    }

    fn is_search_due(&mut self) -> bool {
        let now = Instant::now();
        let is_due = now - self.searched >= SEARCH_EVERY;
        self.searched = if is_due { now } else { self.searched };
        is_due
    }

    /// Whether a read may find bytes although no path has any more.
    pub(super) fn holds_next_bytes(&self) -> bool {
        self.early.first_key_value().is_some_and(|(&start, _)| start <= self.received)
            || self.paths.iter().any(|path| path.holds_input())
    }

    /// Reads a header, or bytes that are not early, from one path. Returns whether anything moved.
    fn step(&mut self, index: usize, into: &mut [MaybeUninit<u8>], done: &mut usize) -> io::Result<bool> {
        let path = &mut self.paths[index];
        if path.incoming.is_empty() {
            self.begin_segment(index)
        } else if path.incoming.start < self.received {
            path.skip(self.received - path.incoming.start)
        } else if path.incoming.start == self.received {
            let got = path.take(&mut into[*done..])?;
            (self.received, *done) = (self.received + got as u64, *done + got);
            Ok(got > 0)
        } else {
            Ok(false)
        }
    }

    fn begin_segment(&mut self, index: usize) -> io::Result<bool> {
        let path = &mut self.paths[index];
        let Some(Header { start, received, length, unacknowledged }) = path.header()? else {
            return Ok(false);
        };
        let end = start.saturating_add(length.into());
        if length as usize > LONGEST_SEGMENT || end > self.received + self.limit || received > self.sent {
            return Err(garbled("a segment outside its window"));
        }
        path.incoming = start..end;
        self.expected = ((length as usize) < BULK).then_some(path.id);
        self.reported = self.reported.max(start.saturating_sub(unacknowledged.into()).min(self.received));
        self.acknowledge(received);
        if length as usize >= BULK {
            self.note_bulk(length as usize);
        }
        Ok(true)
    }

    fn take_early(&mut self, into: &mut [MaybeUninit<u8>]) -> usize {
        let mut done = 0;
        while let Some(first) = self.early.first_entry().filter(|first| *first.key() <= self.received) {
            let rest = first.get().get((self.received - first.key()) as usize..).unwrap_or_default();
            let copied = copy_to_uninit(rest, &mut into[done..]);
            (self.received, done) = (self.received + copied as u64, done + copied);
            if copied < rest.len() {
                break;
            }
            first.remove();
        }
        done
    }

    /// Returns whether anything moved.
    fn set_aside_any(&mut self) -> io::Result<bool> {
        let mut moved = false;
        for index in (0..self.paths.len()).rev() {
            match self.set_aside(index) {
                Ok(has_moved) => moved |= has_moved,
                Err(error) if limits::is_exhaustion(&error) => return Err(error),
                Err(error) => {
                    self.remove(index, error);
                    moved = true;
                }
            }
        }
        Ok(moved)
    }

    /// Moves some of a path's current segment to `early`, or drops it if it has come before.
    fn set_aside(&mut self, index: usize) -> io::Result<bool> {
        let path = &mut self.paths[index];
        let (start, end) = (path.incoming.start, path.incoming.end);
        if start == end || path.is_dry && !path.holds_input() {
            return Ok(false);
        }
        let before = self.early.range(..=start).next_back();
        let known_until = before.map_or(0, |(start, bytes)| start + bytes.len() as u64).max(self.received);
        if known_until > start {
            return path.skip(known_until - start);
        }
        let end = self.early.range(start..end).next().map_or(end, |(&next, _)| next);
        let (most, mut bytes) = ((end - start).min(LONGEST_READ) as usize, Vec::new());
        bytes.try_reserve_exact(most).map_err(|_| io::ErrorKind::OutOfMemory)?;
        path.take_into(&mut bytes, most)?;
        if bytes.is_empty() {
            return Ok(false);
        }
        bytes.shrink_to_fit();
        self.early.insert(start, bytes);
        Ok(true)
    }

    /// Sets aside all that has arrived on a path that is about to be dropped. A peer that has exited cannot send
    /// it again, and one on this host has not kept it.
    pub(super) fn salvage(&mut self, index: usize) {
        let path = &mut self.paths[index];
        if let Some(socket) = path.socket.as_ref().filter(|_| path.shares_kernel) {
            socket.shut_down();
        }
        path.is_dry = false;
        loop {
            let is_between = self.paths[index].incoming.is_empty();
            let moved = if is_between { self.begin_segment(index) } else { self.set_aside(index) };
            if !matches!(moved, Ok(true)) {
                return;
            }
        }
    }
}
