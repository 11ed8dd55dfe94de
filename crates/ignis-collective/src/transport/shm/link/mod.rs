//! Messages through a pair of shared segments.
//!
//! A payload travels in its frame, in chunks through a ping-pong buffer or the ring, or as a zero-copy payload.
//! A message may take many frames, and a zero-copy payload may turn into chunks at any time. So whichever way a
//! message goes, it waits until the one before it is done.

mod neighbour;
mod short;
#[cfg(test)]
mod tests;
mod zero_copy;

use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

use ignis_os::limits::describe;

use super::adaptive_copy::AdaptiveCopy;
use super::chunk_bytes;
use super::connection::{Inbox, ShmConnection};
use super::ping_pong::{HeldBuffers, PingPongBuffer};
use super::regions::{Exported, Imported};
use super::ring::{Frame, Reader, Writer};
use super::segment::{FIRST_RING_BYTES, Segment};
use crate::base::error::garbled;
use crate::base::log::log_later;
use crate::transport::link::receive_by_peeking;
use crate::transport::{Connection, Cursor, Direction, Header, Link, Sleeper, View, WaitSet, ZeroCopy};

// A frame's label is one of these kinds, and above it the length of an inline payload or a chunk.
// The frame's first three words are the message's header, and the other four are its body.
/// The body is the payload.
const INLINE: u32 = 0;
/// The body is an offset in the ring, or the mark of a ping-pong buffer.
const CHUNK: u32 = 1;
/// The body is a length and an address in the sender's process.
const PULL: u32 = 2;
/// The body is a length, an offset, a slot and a count of handles.
const MAP: u32 = 3;
const KIND_BITS: u32 = 2;

const INLINE_BYTES: usize = 32;
/// A zero-copy payload costs an acknowledgement. Below these sizes, copying twice costs less.
pub const LEAST_MAPPED: usize = 16 << 10;
pub const LEAST_PULLED: usize = 32 << 10;
/// A pipeline is cut no finer than this.
pub const LEAST_CHUNK: usize = 8 << 10;

const LARGEST_DOUBLED: usize = 64 << 10;

pub struct ShmLink {
    outgoing: Segment,
    writer: Writer,
    /// The longest chunk that the segments have memory for so far.
    longest_chunk: usize,
    /// Whether more memory has been refused, so that payloads must make do with shorter chunks.
    is_full_grown: bool,
    buffers: HeldBuffers,
    /// Whether a message has begun and is not done. No other may begin meanwhile.
    is_sending: bool,
    copier: AdaptiveCopy,
    /// While a zero-copy payload is on offer: its kind, and what had been acknowledged before it.
    offered: Option<(u32, u64)>,
    declined: u64,
    exported: Exported,

    incoming: Segment,
    reader: Reader,
    /// The size of the incoming ring, when this end last looked.
    incoming_capacity: usize,

    /// The frame being read, the bytes of it that are left, and how many came before them.
    frame: Frame,
    left: usize,
    position: usize,
    /// The ping-pong buffer that the frame lies in. This end holds it once it is read, unless a reply takes it.
    arriving_buffer: Option<PingPongBuffer>,
    acknowledged: u64,
    imported: Imported,

    connection: Arc<ShmConnection>,
    inbox: Arc<Inbox>,
    id: u64,
    peer_id: u64,
}

fn frame(kind: u32, len: usize, header: &Header, body: [u64; 4]) -> Frame {
    let ([a, b, c], [d, e, f, g]) = (*header, body);
    Frame { label: kind | (len as u32) << KIND_BITS, words: [a, b, c, d, e, f, g] }
}

impl ShmLink {
    pub(super) fn new(
        [outgoing, incoming]: [Segment; 2],
        connection: Arc<ShmConnection>,
        [id, peer_id]: [u64; 2],
        inbox: Arc<Inbox>,
    ) -> Self {
        Self {
            outgoing,
            writer: Writer::new(FIRST_RING_BYTES),
            longest_chunk: chunk_bytes(FIRST_RING_BYTES),
            is_full_grown: false,
            buffers: HeldBuffers::new(),
            is_sending: false,
            copier: AdaptiveCopy::default(),
            offered: None,
            declined: 0,
            exported: Exported::default(),
            incoming,
            reader: Reader::default(),
            incoming_capacity: FIRST_RING_BYTES,
            frame: Frame::default(),
            left: 0,
            position: 0,
            arriving_buffer: None,
            acknowledged: 0,
            imported: Imported::default(),
            connection,
            inbox,
            id,
            peer_id,
        }
    }

    /// Takes more memory for a chunk of `bytes` that has found no room, if the lack of memory was the reason.
    /// Small chunks double the ring when they fill it. Heavier traffic gets the whole ring, which is faster.
    #[cold]
    fn grow(&mut self, bytes: usize) -> io::Result<bool> {
        let (most, is_large) = (self.outgoing.ring_bytes(), bytes > self.longest_chunk);
        if is_large {
            self.outgoing.commit_ping_pong(chunk_bytes(most))?;
            self.incoming.commit_ping_pong(chunk_bytes(most))?;
        } else if !self.writer.has_free_frame() {
            return Ok(false);
        }
        let doubled = 2 * self.writer.capacity();
        let capacity = if is_large || doubled > LARGEST_DOUBLED { most } else { most.min(doubled) };
        let grows = capacity > self.writer.capacity();
        if grows {
            self.outgoing.commit_ring(capacity)?;
            self.outgoing.control().owner.capacity.store(capacity, Relaxed);
            self.writer.grow(capacity);
        }
        if is_large {
            self.longest_chunk = chunk_bytes(most);
        }
        Ok(grows || is_large)
    }

    #[inline]
    fn send_inline(&mut self, header: &Header, payload: &[u8], cursor: &mut Cursor) {
        let ring = &self.outgoing.control().ring;
        if self.writer.reserve(ring, 0).is_some() {
            let mut body = [[0; 8]; 4];
            body.as_flattened_mut()[..payload.len()].copy_from_slice(payload);
            self.writer.publish(ring, frame(INLINE, payload.len(), header, body.map(u64::from_ne_bytes)));
            *cursor = Cursor::at(payload.len());
        }
    }

    #[inline]
    fn send_chunk(&mut self, header: &Header, payload: &[u8], zero_copy: ZeroCopy, cursor: &mut Cursor) {
        let pieces = if matches!(zero_copy, ZeroCopy::Pipelined | ZeroCopy::Preferred) { 4 } else { 1 };
        let step = (payload.len() / pieces).next_power_of_two().max(LEAST_CHUNK).min(if self.is_full_grown {
            self.longest_chunk
        } else {
            chunk_bytes(self.outgoing.ring_bytes())
        });
        let chunk = &payload[cursor.bytes..payload.len().min(cursor.bytes + step)];
        // SAFETY: the pointer and the length are a slice's.
        let put = |link: &mut Self| unsafe { link.put_chunk(chunk.as_ptr(), chunk.len()) };
        let mut place = put(self);
        if place.is_none() && !self.is_full_grown {
            match self.grow(chunk.len()) {
                Ok(true) => place = put(self),
                Ok(false) => {}
                Err(error) => {
                    log_later!(
                        INFO,
                        "a shared-memory link stays small, which is slower: {}",
                        describe(&error)
                    );
                    self.is_full_grown = true;
                    return self.send_chunk(header, payload, zero_copy, cursor);
                }
            }
        }
        if let Some(place) = place {
            self.writer
                .publish(&self.outgoing.control().ring, frame(CHUNK, chunk.len(), header, [place, 0, 0, 0]));
            *cursor = Cursor::at(cursor.bytes + chunk.len());
        }
    }

    fn send_reply(&mut self, header: &Header, bytes: usize, buffer: PingPongBuffer, cursor: &mut Cursor) {
        let ring = &self.outgoing.control().ring;
        if self.writer.reserve(ring, 0).is_some() {
            self.writer.publish(ring, frame(CHUNK, bytes, header, [buffer.mark(), 0, 0, 0]));
            *cursor = Cursor::at(bytes);
        }
    }

    /// Reserves a frame, and copies a chunk to where the peer will find it. Returns that place, if there is room.
    ///
    /// # Safety
    /// `chunk` is valid for `bytes`.
    #[inline]
    unsafe fn put_chunk(&mut self, chunk: *const u8, bytes: usize) -> Option<u64> {
        let ring = &self.outgoing.control().ring;
        if bytes > self.longest_chunk {
            return None;
        }
        let offset = self.writer.reserve(ring, if self.buffers.is_empty() { bytes } else { 0 })?;
        // SAFETY: the range lies inside a segment, and the peer has finished with it.
        unsafe {
            if let Some(buffer) = self.buffers.take() {
                ignis_reduce::copy(
                    chunk,
                    self.ping_pong(buffer, bytes).expect("a chunk fits the buffer"),
                    bytes,
                    false,
                );
                return Some(buffer.mark());
            }
            self.copier.copy(
                chunk,
                self.outgoing.bytes(offset, bytes).expect("a chunk fits the ring"),
                bytes,
            );
        }
        Some(offset as u64)
    }

    #[inline]
    fn ping_pong(&self, buffer: PingPongBuffer, bytes: usize) -> Option<*mut u8> {
        if buffer == PingPongBuffer::Outgoing {
            self.outgoing.ping_pong(bytes)
        } else {
            self.incoming.ping_pong(bytes)
        }
    }

    /// The chunk at the place that the peer named, if it lies inside a segment.
    #[inline]
    fn find_chunk(&self, place: u64, bytes: usize) -> Option<*const u8> {
        let start = match PingPongBuffer::marked(place) {
            Some(buffer) => self.ping_pong(buffer, bytes),
            None => self.incoming.bytes(place as usize, bytes),
        };
        start.map(<*mut u8>::cast_const)
    }

    #[inline]
    fn kind(&self) -> u32 {
        self.frame.label & ((1 << KIND_BITS) - 1)
    }

    /// Moves on to the next frame, if it has arrived.
    #[inline]
    fn next_frame(&mut self) -> bool {
        let Some(frame) = self.reader.peek(&self.incoming.control().ring) else { return false };
        (self.frame, self.position) = (frame, 0);
        self.left =
            if self.kind() >= PULL { frame.words[3] as usize } else { (frame.label >> KIND_BITS) as usize };
        self.arriving_buffer = PingPongBuffer::marked(frame.words[3]).filter(|_| self.kind() == CHUNK);
        if self.left == 0 {
            self.reader.consume(&self.incoming.control().ring);
        }
        true
    }
}

impl Link for ShmLink {
    #[inline]
    fn send(
        &mut self,
        header: &Header,
        payload: &[u8],
        zero_copy: ZeroCopy,
        cursor: &mut Cursor,
    ) -> io::Result<()> {
        if self.is_sending && !cursor.begun {
            return Ok(());
        }
        if let Some(buffer) = cursor.reply {
            self.send_reply(header, payload.len(), buffer, cursor);
        } else if payload.len() <= INLINE_BYTES {
            self.send_inline(header, payload, cursor);
        } else if payload.len() < LEAST_MAPPED && zero_copy != ZeroCopy::Shared
            || zero_copy == ZeroCopy::Never
        {
            self.send_chunk(header, payload, zero_copy, cursor);
        } else {
            self.send_large(header, payload, zero_copy, cursor);
        }
        self.is_sending = cursor.begun && cursor.bytes < payload.len();
        Ok(())
    }

    #[inline]
    fn header(&mut self) -> io::Result<Option<Header>> {
        if self.left > 0 {
            return Err(garbled("more than its header promised"));
        }
        if self.next_frame() {
            return Ok(Some(std::array::from_fn(|index| self.frame.words[index])));
        }
        // A writer whose ring cannot grow may be waiting for the room that was freed quietly.
        if self.reader.tell(&self.incoming.control().ring) {
            fence(SeqCst);
            self.wake_peer();
        }
        Ok(None)
    }

    #[inline]
    fn peek(&mut self, least: usize, _left: usize) -> io::Result<View> {
        if self.left == 0 && !self.next_frame() {
            return Ok(View::NOTHING);
        }
        let start = match self.kind() {
            _ if self.left < least => None,
            INLINE => (self.position + self.left <= INLINE_BYTES)
                .then_some(self.frame.words[3..].as_ptr().cast::<u8>()),
            CHUNK => self.find_chunk(self.frame.words[3], self.position + self.left),
            MAP => return self.peek_mapped(),
            _ => None,
        };
        let start = start.ok_or_else(|| garbled("a frame that does not fit its message"))?;
        Ok(View { start: start.wrapping_add(self.position), bytes: self.left })
    }

    #[inline]
    fn consume(&mut self, bytes: usize) -> io::Result<()> {
        if self.kind() >= PULL {
            self.acknowledge(bytes)?;
        }
        self.position += bytes;
        self.left -= bytes;
        if self.left == 0 {
            if let Some(buffer) = self.arriving_buffer.take() {
                self.buffers.keep(buffer);
            }
            self.reader.consume(&self.incoming.control().ring);
        }
        Ok(())
    }

    #[inline]
    fn receive(&mut self, into: &mut [MaybeUninit<u8>], streamed: bool) -> io::Result<usize> {
        if self.left > 0 && self.kind() == PULL {
            self.pull(into)
        } else {
            receive_by_peeking(self, into, streamed)
        }
    }

    #[inline]
    fn reply_in_place(&mut self, bytes: usize, reply: &mut Cursor) -> Option<*mut u8> {
        debug_assert_eq!(*reply, Cursor::default());
        let buffer = self.arriving_buffer.filter(|_| self.position == 0 && self.left == bytes)?;
        let start = self.ping_pong(buffer, bytes)?;
        reply.reply = self.arriving_buffer.take();
        Some(start)
    }

    fn arm(&mut self, _: Direction, sleeper: &Sleeper, wait: &mut WaitSet) {
        if self.connection.give_doorbell(sleeper) {
            self.outgoing.control().ring.set_sleeper(sleeper.id);
        } else if !self.connection.is_broken() {
            wait.at_most(Duration::from_millis(1));
        }
    }

    fn disarm(&mut self) {
        self.outgoing.control().ring.set_sleeper(0);
    }

    #[inline]
    fn wake_peer(&mut self) {
        if let Some(id) = self.incoming.control().ring.take_sleeper() {
            self.connection.ring(id);
        }
    }

    fn revoke(&mut self) {
        if self.offered.take().is_some() {
            self.outgoing.control().owner.revoked.store(true, Relaxed);
            fence(SeqCst);
        }
    }
}

impl Drop for ShmLink {
    fn drop(&mut self) {
        self.revoke();
        self.connection.close_link(self.id);
    }
}
