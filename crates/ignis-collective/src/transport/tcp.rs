//! Messages over a TCP stream: the header as three little-endian words, then the payload.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;

use ignis_os::doorbell::Watch;
use ignis_os::socket::Socket;

use super::{Carrier, Cursor, Direction, Header, View, ZeroCopy, receive_by_borrowing};

const HEADER_BYTES: usize = size_of::<Header>();
/// Read along with a header, so that a small message takes one system call.
const READ_AHEAD: usize = 8 << 10;
/// The most that one system call moves, so that sending and receiving take turns while data is in the cache.
const CHUNK: usize = 256 << 10;
/// The same for sending a message that no core's own cache would hold anyway.
const LONG_CHUNK: usize = 512 << 10;

pub struct Tcp {
    socket: Socket,
    /// How much of the current header has been sent.
    header_sent: usize,
    /// Grows to a chunk only if payloads are reduced from it.
    buffer: Vec<u8>,
    unread: std::ops::Range<usize>,
}

impl Tcp {
    pub fn new(socket: Socket) -> Self {
        socket.skip_pacing_within_host();
        Self { socket, header_sent: 0, buffer: Vec::new(), unread: 0..0 }
    }

    /// Reads up to `wanted` bytes more, unless `least` are there already. Returns whether they are now.
    fn fill(&mut self, least: usize, wanted: usize) -> io::Result<bool> {
        if self.unread.len() < least {
            self.buffer.copy_within(self.unread.clone(), 0);
            let (kept, end) = (self.unread.len(), self.unread.len() + wanted);
            self.buffer.resize(self.buffer.len().max(end), 0);
            self.unread = 0..kept + self.socket.receive(&mut self.buffer[kept..end])?;
        }
        Ok(self.unread.len() >= least)
    }
}

impl Carrier for Tcp {
    fn send(&mut self, header: &Header, payload: &[u8], _: ZeroCopy, cursor: &mut Cursor) -> io::Result<()> {
        let step = (payload.len() / 2).clamp(CHUNK, LONG_CHUNK);
        let chunk = IoSlice::new(&payload[cursor.bytes..payload.len().min(cursor.bytes + step)]);
        if cursor.begun {
            cursor.bytes += self.socket.send(&[chunk])?;
            return Ok(());
        }
        let header = header.map(u64::to_le_bytes);
        self.header_sent +=
            self.socket.send(&[IoSlice::new(&header.as_flattened()[self.header_sent..]), chunk])?;
        if self.header_sent >= HEADER_BYTES {
            *cursor = Cursor::at(std::mem::take(&mut self.header_sent) - HEADER_BYTES);
        }
        Ok(())
    }

    fn header(&mut self) -> io::Result<Option<Header>> {
        if !self.fill(HEADER_BYTES, HEADER_BYTES + READ_AHEAD)? {
            return Ok(None);
        }
        let words = self.buffer[self.unread.clone()].as_chunks().0;
        self.unread.start += HEADER_BYTES;
        Ok(Some(std::array::from_fn(|index| u64::from_le_bytes(words[index]))))
    }

    fn borrow(&mut self, least: usize, left: usize) -> io::Result<View> {
        let enough = self.fill(least, left.min(CHUNK))?;
        Ok(if enough { View::of(&self.buffer[self.unread.clone()]) } else { View::NOTHING })
    }

    fn release(&mut self, bytes: usize) -> io::Result<()> {
        self.unread.start += bytes;
        Ok(())
    }

    fn receive(&mut self, into: &mut [MaybeUninit<u8>], _streamed: bool) -> io::Result<usize> {
        if !self.unread.is_empty() {
            return receive_by_borrowing(self, into, false);
        }
        let chunk = into.len().min(CHUNK);
        self.socket.receive_uninit(&mut into[..chunk])
    }

    fn watch(&self, direction: Direction) -> Option<Watch<'_>> {
        Some(Watch::new(&self.socket, direction == Direction::Receive, direction == Direction::Send))
    }
}
