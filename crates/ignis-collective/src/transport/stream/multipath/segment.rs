//! The pieces that a stream is cut into, and their headers.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::sync::{Arc, Mutex};

use ignis_os::limits;

use crate::base::lock;

const SHORTEST_HEADER: usize = 24;
/// The header of a long segment is padded to a cache line, which keeps the kernel's copies of its bytes aligned.
pub const LONGEST_HEADER: usize = 64;
const PADDED_FROM: u32 = 4 << 10;
pub const LONGEST_SEGMENT: usize = 1 << 20;
/// The allocator is quick enough for shorter buffers.
const POOLED_FROM: usize = 16 << 10;
const MOST_SPARE_BYTES: usize = 4 << 20;

/// On the wire, the four fields are little-endian and in this order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Header {
    pub start: u64,
    /// How much of the opposite stream the sender has read.
    pub received: u64,
    pub length: u32,
    /// How many of the bytes before `start` the sender had not seen acknowledged.
    pub unacknowledged: u32,
}

impl Header {
    pub fn bytes(&self) -> usize {
        if self.length < PADDED_FROM { SHORTEST_HEADER } else { LONGEST_HEADER }
    }

    /// The start of the result is the header.
    pub fn encode(&self) -> [u8; LONGEST_HEADER] {
        let lengths = u64::from(self.length) | u64::from(self.unacknowledged) << 32;
        let words = [self.start, self.received, lengths].map(u64::to_le_bytes);
        let mut bytes = [0; LONGEST_HEADER];
        bytes[..SHORTEST_HEADER].copy_from_slice(words.as_flattened());
        bytes
    }

    /// The header at the start of `bytes`, if all of it is there.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let [start, received, lengths] = bytes.as_chunks().0.first_chunk()?.map(u64::from_le_bytes);
        let header = Self { start, received, length: lengths as u32, unacknowledged: (lengths >> 32) as u32 };
        (bytes.len() >= header.bytes()).then_some(header)
    }
}

/// Bytes that are kept for resending. A path that is halfway through them shares them with the next.
#[derive(Clone)]
pub struct Segment {
    pub start: u64,
    pub bytes: Arc<Vec<u8>>,
}

impl Segment {
    pub fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }
}

/// The buffers of acknowledged segments, for all streams of a rank. The latest is used first, since it is the
/// likeliest to be in the cache.
#[derive(Clone, Default)]
pub struct SparePool(Arc<Mutex<VecDeque<Vec<u8>>>>);

impl SparePool {
    /// An empty buffer with room for `bytes`, and for no more than four times as many.
    pub fn take(&self, bytes: usize) -> io::Result<Vec<u8>> {
        let spare = if bytes >= POOLED_FROM { lock(&self.0).pop_back() } else { None };
        let mut buffer = spare.filter(|it| (bytes..=4 * bytes).contains(&it.capacity())).unwrap_or_default();
        buffer.clear();
        limits::reserve(&mut buffer, bytes).map(|()| buffer)
    }

    pub fn give_back(&self, buffer: Vec<u8>) {
        if buffer.capacity() < POOLED_FROM {
            return;
        }
        let mut spare = lock(&self.0);
        spare.push_back(buffer);
        while spare.iter().map(Vec::capacity).sum::<usize>() > MOST_SPARE_BYTES {
            spare.pop_front();
        }
    }

    pub fn clear(&self) {
        lock(&self.0).clear();
    }
}

/// `parts`, without their first `skip` bytes and cut off after `length` more.
pub fn slice<'a>(
    parts: &'a [IoSlice<'_>],
    mut skip: usize,
    mut length: usize,
) -> impl Iterator<Item = &'a [u8]> {
    parts.iter().map(move |part| {
        let rest = &part[skip.min(part.len())..];
        let taken = &rest[..length.min(rest.len())];
        (skip, length) = (skip.saturating_sub(part.len()), length - taken.len());
        taken
    })
}
