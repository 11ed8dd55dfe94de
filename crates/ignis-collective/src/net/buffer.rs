//! A queue of bytes in one piece of memory, which is used again and so is zeroed only when it grows.

use std::io::{self, IoSlice, Read};
use std::ops::Range;

use ignis_os::socket::Socket;

#[derive(Default)]
pub(crate) struct Buffer {
    memory: Vec<u8>,
    held: Range<usize>,
}

impl Buffer {
    pub fn bytes(&self) -> &[u8] {
        &self.memory[self.held.clone()]
    }

    pub fn extend(&mut self, mut bytes: &[u8]) {
        self.append(bytes.len(), |into| bytes.read(into)).expect("a slice can be read");
    }

    pub fn consume(&mut self, count: usize) {
        self.held.start += count;
        if self.held.is_empty() {
            self.held = 0..0;
        }
    }

    /// Appends what `write` puts at the start of `room` bytes.
    pub fn append<E>(
        &mut self,
        room: usize,
        write: impl FnOnce(&mut [u8]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        if self.held.end + room > self.memory.len() && self.held.start > 0 {
            self.memory.copy_within(self.held.clone(), 0);
            self.held = 0..self.held.len();
        }
        let end = self.held.end + room;
        self.memory.resize(self.memory.len().max(end), 0);
        write(&mut self.memory[self.held.end..end]).inspect(|count| self.held.end += count)
    }

    /// Sends what fits. Returns whether nothing is left.
    pub fn send_on(&mut self, socket: &Socket) -> io::Result<bool> {
        // Windows tells of room only after a send has found none.
        while !self.held.is_empty() {
            match socket.send(&[IoSlice::new(self.bytes())])? {
                0 => break,
                sent => self.consume(sent),
            }
        }
        Ok(self.held.is_empty())
    }
}
