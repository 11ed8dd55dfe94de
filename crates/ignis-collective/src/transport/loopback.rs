//! A rank's link to itself, so that sending to oneself is no special case.

#![forbid(unsafe_code)]

use std::io;

use super::{Cursor, Header, Link, View, ZeroCopy};

const CHUNK: usize = 64 << 10;

/// Holds one header and one chunk.
#[derive(Default)]
pub struct Loopback {
    header: Option<Header>,
    chunk: Vec<u8>,
    taken: usize,
}

impl Link for Loopback {
    fn send(&mut self, header: &Header, payload: &[u8], _: ZeroCopy, cursor: &mut Cursor) -> io::Result<()> {
        if self.header.is_none() && self.taken == self.chunk.len() {
            self.header = (!cursor.begun).then_some(*header);
            self.chunk.clear();
            self.chunk.extend_from_slice(&payload[cursor.bytes..payload.len().min(cursor.bytes + CHUNK)]);
            self.taken = 0;
            *cursor = Cursor::at(cursor.bytes + self.chunk.len());
        }
        Ok(())
    }

    fn header(&mut self) -> io::Result<Option<Header>> {
        Ok(self.header.take())
    }

    fn peek(&mut self, _least: usize, _left: usize) -> io::Result<View> {
        Ok(View::of(&self.chunk[self.taken..]))
    }

    fn consume(&mut self, bytes: usize) -> io::Result<()> {
        self.taken += bytes;
        Ok(())
    }
}
