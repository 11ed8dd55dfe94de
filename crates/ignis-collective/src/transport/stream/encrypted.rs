//! The byte stream of a TCP connection whose handshake's session goes on to encrypt it.

#![forbid(unsafe_code)]

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::task::Waker;

use ignis_os::socket::Socket;

use super::{Stream, copy_to_uninit};
use crate::net::{Buffer, LONGEST_RECORD, Records};
use crate::transport::{Direction, WaitSet};

/// How much is encrypted for one system call. It is still in the processor's cache when the kernel copies it.
const BATCH: usize = 2 * LONGEST_RECORD;
/// Parts that are this short together share a record. Joining longer ones would cost more than another record.
const LONGEST_JOINED: usize = 2 << 10;

pub struct Encrypted {
    socket: Arc<Socket>,
    records: Box<Records>,
    /// Records that the socket has had no room for, and how much plaintext their batch had.
    outbound: Buffer,
    waiting: u64,
    written: u64,
    /// What ended a read that still had bytes to give. The socket reports a reset only once.
    failure: Option<io::Error>,
}

impl Encrypted {
    pub fn new(socket: Arc<Socket>, mut records: Box<Records>, outbound: Buffer) -> Self {
        records.read_ahead();
        Self { socket, records, outbound, waiting: 0, written: 0, failure: None }
    }

    /// Encrypts a batch of `parts`, less their first `skipped` bytes. Returns its length.
    fn seal(&mut self, parts: &[IoSlice<'_>], mut skipped: usize) -> usize {
        let (mut joined, mut held, mut sealed) = ([0; LONGEST_JOINED], 0, 0);
        for part in parts {
            let (before, part) = part.split_at(skipped.min(part.len()));
            let part = &part[..part.len().min(BATCH - sealed)];
            (skipped, sealed) = (skipped - before.len(), sealed + part.len());
            if let Some(room) = joined.get_mut(held..held + part.len()) {
                room.copy_from_slice(part);
                held += part.len();
            } else {
                self.records.seal(&joined[..std::mem::take(&mut held)], &mut self.outbound);
                self.records.seal(part, &mut self.outbound);
            }
        }
        self.records.seal(&joined[..held], &mut self.outbound);
        sealed
    }
}

impl Stream for Encrypted {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let (length, mut taken) = (parts.iter().map(|part| part.len()).sum::<usize>(), 0);
        while self.outbound.send_on(&self.socket)? && taken < length {
            let sealed = self.seal(parts, taken);
            (taken, self.waiting) = (taken + sealed, sealed as u64);
        }
        self.written += taken as u64;
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<u64> {
        Ok(if self.outbound.send_on(&self.socket)? { 0 } else { self.waiting })
    }

    fn read(&mut self, into: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
        self.failure.take().map_or(Ok(()), Err)?;
        let (mut done, mut is_drained) = (0, false);
        let mut receive = |room: &mut [u8]| match is_drained {
            true => Ok(0),
            false => self.socket.receive(room).inspect(|&got| is_drained = got < room.len()),
        };
        while done < into.len() {
            let count = match self.records.peek(&mut receive) {
                Ok([]) => break,
                Ok(bytes) => copy_to_uninit(bytes, &mut into[done..]),
                Err(error) if done == 0 => return Err(error),
                Err(error) => {
                    self.failure = Some(error);
                    break;
                }
            };
            self.records.consume(count);
            done += count;
        }
        Ok(done)
    }

    fn arm(&mut self, direction: Direction, waker: &Waker, wait: &mut WaitSet) {
        if matches!(direction, Direction::Receive) && (self.records.is_ready() || self.failure.is_some()) {
            waker.wake_by_ref();
        }
        self.socket.arm(direction, waker, wait);
    }

    fn undelivered(&mut self) -> u64 {
        self.flush().unwrap_or(0)
    }

    fn unacknowledged(&mut self) -> Option<u64> {
        // These are bytes of records, which are somewhat more than their plaintext.
        let bytes = Stream::unacknowledged(&mut self.socket)? + self.outbound.bytes().len() as u64;
        Some(bytes.min(self.written))
    }
}
