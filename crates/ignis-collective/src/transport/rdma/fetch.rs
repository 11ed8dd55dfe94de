//! Reads one offered payload from its sender's memory, piece by piece.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use ignis_os::registrable::Extent;
use ignis_rdma::RemoteRegion;

use super::card::READ_BUFFER_BYTES;
use super::reads::{Read, Reads, Room};

/// The pieces that a link has under way or unused, for each card.
const PIECES: usize = 4;
const SHORTEST_PIECE: usize = 64 << 10;

/// Where the rest of a payload is to go: the caller's memory, and how much of it may be written.
pub type Destination = (*const u8, usize);

pub struct Fetch {
    reads: Arc<Reads>,
    /// The payload, as each card reaches it.
    sources: Vec<RemoteRegion>,
    pub len: usize,
    /// What has been asked for and not used, in order.
    pieces: VecDeque<(Range<usize>, Arc<Read>)>,
    /// How many bytes the caller has used, and how many have been asked for.
    pub used: usize,
    requested: usize,
    /// Whether the bytes that have not been asked for must come over the stream.
    is_declined: bool,
    /// The extent of the destination, once that has been looked for. It stays registered while it is held.
    extent: Option<Option<Arc<Extent>>>,
}

impl Fetch {
    pub fn new(reads: Arc<Reads>, sources: Vec<RemoteRegion>, len: usize) -> Self {
        let pieces = VecDeque::new();
        Self { reads, sources, len, pieces, used: 0, requested: 0, is_declined: false, extent: None }
    }

    /// Takes completions, and asks for more. With no destination that is registered, pieces land in read buffers.
    pub fn advance(&mut self, destination: Option<Destination>) {
        if self.is_under_way() {
            self.reads.poll();
        }
        if let Some(failed) = self.pieces.iter().position(|(_, read)| read.outcome.get() == Some(&false)) {
            self.is_declined = true;
            // Later pieces may be landing through other cards, where the stream's bytes will go too.
            if !self.is_under_way() {
                self.requested = self.pieces[failed].0.start;
                self.pieces.truncate(failed);
            }
        }
        while !self.is_declined
            && self.requested < self.len
            && self.pieces.len() < PIECES * self.sources.len()
        {
            match self.reads.room() {
                Room::OnCard(card) if self.request(card, destination) => {}
                Room::OnCard(_) | Room::Later => break,
                Room::Never => self.is_declined = true,
            }
        }
    }

    /// Returns whether it has asked for a piece.
    fn request(&mut self, index: usize, destination: Option<Destination>) -> bool {
        let (card, ahead) = (&self.reads.cards[index], self.requested - self.used);
        // Each card gets at least two pieces, so that using one overlaps reading the next.
        let usual = (self.len / (2 * self.sources.len())).next_multiple_of(4096);
        let bytes = usual.clamp(SHORTEST_PIECE, READ_BUFFER_BYTES).min(self.len - self.requested);
        let direct = destination.filter(|&(_, room)| ahead + bytes <= room).and_then(|(start, _)| {
            let extent = self.extent.get_or_insert_with(|| Extent::containing(start, self.len - self.used));
            card.destination(extent.as_ref()?, start.wrapping_add(ahead), bytes)
        });
        let buffer = direct.is_none().then(|| card.read_buffer(self.pieces.is_empty())).flatten();
        let place = self.requested..self.requested + bytes;
        let into = direct.or_else(|| buffer.as_ref()?.region().span(..bytes).ok());
        let Some((into, from)) = into.zip(self.sources[index].slice(place.clone()).ok()) else {
            self.is_declined = self.pieces.is_empty();
            return false;
        };
        let Some(read) = self.reads.post(index, into, buffer, from) else { return false };
        self.requested = place.end;
        self.pieces.push_back((place, read));
        true
    }

    fn is_under_way(&self) -> bool {
        self.pieces.iter().any(|(_, read)| read.outcome.get().is_none())
    }

    /// How many of the first bytes have been read.
    pub fn landed(&self) -> usize {
        let missing = self.pieces.iter().find(|(_, read)| read.outcome.get() != Some(&true));
        missing.map_or(self.requested, |(place, _)| place.start)
    }

    /// How many bytes have been read in all, once no more will be.
    pub fn end(&self) -> Option<usize> {
        Some(self.landed()).filter(|&end| end == self.requested && (self.is_declined || end == self.len))
    }

    /// The read that has the next bytes, with their place in it. The last piece shows only if `is_confirmed`.
    pub fn next(&self, is_confirmed: bool) -> Option<(&Read, Range<usize>)> {
        let (place, read) = self.pieces.front()?;
        let is_shown = read.outcome.get() == Some(&true) && (is_confirmed || place.end < self.len);
        is_shown.then(|| (&**read, self.used - place.start..place.len()))
    }

    pub fn consume(&mut self, bytes: usize) {
        self.used += bytes;
        if self.pieces.front().is_some_and(|(place, _)| place.end <= self.used) {
            self.pieces.pop_front();
        }
    }
}

impl Drop for Fetch {
    /// The caller is about to get its memory back. Reads into buffers may go on, since they hold those.
    fn drop(&mut self) {
        let direct = self.pieces.drain(..).map(|(_, read)| read).filter(|read| read.buffer.is_none());
        self.reads.settle(&direct.collect::<Vec<_>>());
    }
}
