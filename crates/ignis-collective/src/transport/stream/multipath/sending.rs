//! Gives each segment to the path that would deliver it first, and keeps it until it is acknowledged.
//!
//! A path's queue is then about as long in time as any other's, so each carries a share in proportion to its rate,
//! and a slow one gets a segment only if that holds nobody up.

#![forbid(unsafe_code)]

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::health::Pace;
use super::loan::{LAST_PACKET, Loan};
use super::path::Path;
use super::rate::FIRST_GUESS;
use super::segment::{Header, LONGEST_SEGMENT, Segment, slice};
use super::{BULK, Multipath};

const SAMPLE_EVERY: Duration = Duration::from_millis(1);
/// Over a longer time, nobody knows how much of it the paths were held up by the receiver.
const LONGEST_SAMPLE: Duration = Duration::from_millis(50);
/// A path is overtaken if another would deliver its queue this many times sooner, and sooner by the margin.
const OVERTAKING_FACTOR: f64 = 3.0;
const OVERTAKING_MARGIN: f64 = 0.01;

impl Multipath {
    pub(super) fn send(
        &mut self,
        parts: &[IoSlice<'_>],
        may_lend: bool,
    ) -> io::Result<(usize, Option<Loan>)> {
        if self.is_cut_short {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        self.push();
        let room = (self.acknowledged + self.limit - self.sent) as usize;
        let length = parts.iter().map(|part| part.len()).sum::<usize>().min(room).min(LONGEST_SEGMENT);
        let Some(index) = self.choose(length).filter(|_| length > 0 && self.resend.is_empty()) else {
            return self.check().map(|()| (0, None));
        };
        let header = self.header(self.sent, length);
        let path = &mut self.paths[index];
        let borrows = may_lend && path.shares_kernel && length > LAST_PACKET;
        let begun = path.begin(&header, slice(parts, 0, length));
        let written = *begun.as_ref().unwrap_or(&0);
        let lent = if borrows { written.saturating_sub(header.bytes()) } else { 0 };
        let loan =
            (lent > 0).then(|| Loan::new(path.id, self.sent, path.written + written as u64, parts, lent));
        // The copy comes second, so that it delays nothing.
        let mut bytes =
            path.buffer_for(length - lent, &self.spare).inspect_err(|_| self.is_cut_short = true)?;
        let copy = Arc::make_mut(&mut bytes);
        slice(parts, lent, length - lent).for_each(|part| copy.extend_from_slice(part));
        path.keep(header, Segment { start: self.sent + lent as u64, bytes }, written);
        if borrows {
            path.release(self.acknowledged, &self.spare);
        }
        self.sent += length as u64;
        if let Err(error) = begun {
            self.remove(index, error);
        }
        if length >= BULK {
            self.note_bulk(length);
        }
        self.quicken(if length >= BULK && self.paths.len() > 1 { Pace::Fast } else { Pace::Slow });
        Ok((length, loan))
    }

    fn header(&mut self, start: u64, length: usize) -> Header {
        self.mentioned = self.received;
        let unacknowledged = start.saturating_sub(self.acknowledged) as u32;
        Header { start, received: self.received, length: length as u32, unacknowledged }
    }

    /// The path for a segment, unless the segment should wait for that path.
    fn choose(&mut self, length: usize) -> Option<usize> {
        // A small segment is judged as a larger one, so that the few bytes queued before it change nothing.
        let bytes = if length < BULK { 8 * BULK } else { length } as u64;
        let time = |path: &Path| {
            let is_preferred = length < BULK && path.id == self.preferred;
            path.time_for(bytes) / if is_preferred { 4.0 } else { 1.0 }
        };
        let (index, path) = match &self.paths[..] {
            [only] => (0, only),
            all => all.iter().enumerate().min_by(|(_, one), (_, other)| time(one).total_cmp(&time(other)))?,
        };
        if length < BULK {
            self.preferred = path.id;
        }
        (!path.is_busy()).then_some(index)
    }

    /// Writes what is halfway, and then what must be sent again.
    #[inline]
    pub(super) fn push(&mut self) {
        if !self.is_calm() {
            self.push_all();
        }
    }

    /// Whether it has one path, and nothing waits to be written. Small messages mostly find it so.
    #[inline]
    pub(super) fn is_calm(&self) -> bool {
        matches!(&self.paths[..], [only] if !only.is_busy()) && self.resend.is_empty()
    }

    #[inline(never)]
    fn push_all(&mut self) {
        if self.paths.len() > 1 {
            self.sample();
        }
        loop {
            for index in (0..self.paths.len()).rev() {
                if let Err(error) = self.paths[index].push() {
                    self.remove(index, error);
                }
            }
            let Some(length) = self.resend.front().map(|segment| segment.bytes.len()) else { return };
            let Some(index) = self.choose(length) else { return };
            let Some(segment) = self.resend.pop_front() else { return };
            let header = self.header(segment.start, length);
            self.paths[index].resend(header, segment);
            // A writer may be waiting behind it, and watching no socket.
            self.wake();
        }
    }

    pub(super) fn queue_again(&mut self, segments: impl Iterator<Item = Segment>) {
        self.resend.extend(segments.filter(|segment| segment.end() > self.acknowledged));
        self.resend.make_contiguous().sort_by_key(|segment| segment.start);
    }

    /// Takes note that the peer has read so many bytes, and frees them.
    pub(super) fn acknowledge(&mut self, received: u64) {
        if received <= self.acknowledged || received > self.sent {
            return;
        }
        if self.sent - self.acknowledged >= self.limit || !self.resend.is_empty() {
            self.wake();
        }
        self.acknowledged = received;
        self.paths.iter_mut().for_each(|path| path.release(received, &self.spare));
        if !self.resend.is_empty() {
            self.resend.retain(|segment| segment.end() > received);
        }
    }

    pub(super) fn best_rate(&self) -> f64 {
        self.paths.iter().map(|path| path.rate.get()).reduce(f64::max).unwrap_or(FIRST_GUESS)
    }

    /// The length of a segment where there are several paths. The fastest takes about two milliseconds for one.
    pub(super) fn stripe_bytes(&self) -> usize {
        ((self.best_rate() * 0.002) as usize).next_power_of_two().clamp(2 * BULK, LONGEST_SEGMENT)
    }

    /// Brings the paths' queues and rates up to date.
    fn sample(&mut self) {
        let now = Instant::now();
        let time = now - self.sampled;
        if time < SAMPLE_EVERY {
            return;
        }
        self.sampled = now;
        let best = self.best_rate();
        for path in &mut self.paths {
            let before = path.delivered;
            path.limit_unsent();
            if path.queued() == 0 {
                path.rate.rest(time.min(LONGEST_SAMPLE), best);
                continue;
            }
            path.refresh_delivered();
            let has_room = || path.socket.as_ref().is_none_or(|socket| !socket.is_window_closed());
            let is_busy = path.queued() >= BULK as u64 && has_room();
            let was_busy = std::mem::replace(&mut path.was_busy, is_busy);
            path.rate.record(path.delivered - before, time, was_busy && is_busy && time <= LONGEST_SAMPLE);
            path.is_overtaken &= path.queued() > 0;
        }
        self.overtake();
    }

    /// Sends again what a path has yet to deliver, if it has turned out far slower than was thought.
    fn overtake(&mut self) {
        for index in 0..self.paths.len() {
            let slow = &self.paths[index];
            let (bytes, delivered) = (slow.queued(), slow.delivered);
            if !slow.was_busy || slow.unacknowledged.back().is_none_or(|(_, end)| *end <= delivered) {
                continue;
            }
            // On its own network, the copies would only take room from the originals.
            let others = self.paths.iter().filter(|path| path.far != slow.far);
            let elsewhere = others.map(|path| path.time_for(bytes)).fold(f64::INFINITY, f64::min);
            if slow.time_for(0) > OVERTAKING_FACTOR * elsewhere + OVERTAKING_MARGIN {
                let slow = &mut self.paths[index];
                let kept = slow.unacknowledged.partition_point(|(_, end)| *end <= delivered);
                let moved = slow.unacknowledged.split_off(kept);
                slow.is_overtaken = true;
                self.queue_again(moved.into_iter().map(|(segment, _)| segment));
            }
        }
    }
}
