//! One byte stream over the queue pairs of several equal cards, which take turns of a fixed length.

#![forbid(unsafe_code)]

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::task::Waker;

use smallvec::SmallVec;

use super::stream::{RdmaStream, SMALL};
use crate::transport::stream::Stream;
use crate::transport::{Direction, WaitSet};

const STRIPE: u64 = 256 << 10;

pub struct Striped {
    streams: Vec<RdmaStream>,
    written: u64,
    read: u64,
}

impl Striped {
    /// Both ends give their streams in the same order.
    pub fn over(mut streams: Vec<RdmaStream>) -> Box<dyn Stream> {
        match streams.len() {
            1 => Box::new(streams.remove(0)),
            _ => Box::new(Self { streams, written: 0, read: 0 }),
        }
    }

    /// The stream that carries the byte at `position`, and how many it carries from there.
    fn turn(&self, position: u64) -> (usize, usize) {
        ((position / STRIPE % self.streams.len() as u64) as usize, (STRIPE - position % STRIPE) as usize)
    }
}

impl Stream for Striped {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let (index, mut room) = self.turn(self.written);
        let mut within = SmallVec::<[_; 4]>::new();
        for part in parts {
            let bytes = part.len().min(room);
            within.push(IoSlice::new(&part[..bytes]));
            room -= bytes;
        }
        self.streams[index].write(&within).inspect(|&bytes| self.written += bytes as u64)
    }

    fn read(&mut self, into: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
        let mut done = 0;
        // A short read tells the caller that nothing more has arrived.
        while done < into.len() {
            let (index, left) = self.turn(self.read);
            let wanted = left.min(into.len() - done);
            let got = match self.streams[index].read(&mut into[done..][..wanted]) {
                Err(_) if done > 0 => break,
                outcome => outcome?,
            };
            (self.read, done) = (self.read + got as u64, done + got);
            if got < wanted {
                break;
            }
        }
        Ok(done)
    }

    fn arm(&mut self, direction: Direction, waker: &Waker, wait: &mut WaitSet) {
        let (index, _) = self.turn(if direction == Direction::Send { self.written } else { self.read });
        self.streams[index].arm(direction, waker, wait);
    }

    fn longest_write(&self) -> usize {
        let (index, room) = self.turn(self.written);
        self.streams[index].longest_write().min(room.max(SMALL))
    }

    // The bytes that are missing need not be the last, so all count as missing until none is.
    fn undelivered(&mut self) -> u64 {
        if self.streams.iter_mut().all(|stream| stream.undelivered() == 0) { 0 } else { self.written }
    }

    fn has_threads(&self) -> bool {
        true
    }

    fn unacknowledged(&mut self) -> Option<u64> {
        self.streams.iter_mut().all(|stream| stream.unacknowledged() == Some(0)).then_some(0)
    }
}
