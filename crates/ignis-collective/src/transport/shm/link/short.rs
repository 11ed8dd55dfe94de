//! Messages of one frame, sent and taken in one step each. They are the same frames as any others.

use std::sync::atomic::Ordering::Relaxed;

use ignis_os::cpu::{prefetch_for_read, prefetch_for_write};
use ignis_os::shared::SharedRegion;

use super::{CHUNK, INLINE, INLINE_BYTES, KIND_BITS, LEAST_MAPPED, PingPongBuffer, ShmLink};
use crate::transport::Header;

/// How many frames ahead a rank fetches the slots that it will use.
const AHEAD: usize = 4;
/// Longer copies do not fetch the lines that they overwrite.
const MOST_PREFETCHED: usize = 2 << 10;

#[inline]
fn label(bytes: usize) -> u32 {
    (if bytes <= INLINE_BYTES { INLINE } else { CHUNK }) | (bytes as u32) << KIND_BITS
}

impl ShmLink {
    /// Returns false if there is no room, if another message is unfinished, or if the payload is better read in place.
    ///
    /// # Safety
    /// `payload` is valid for `bytes`.
    #[inline(always)]
    pub unsafe fn send_short(&mut self, header: &Header, payload: *const u8, bytes: usize) -> bool {
        if self.is_sending || bytes >= LEAST_MAPPED && SharedRegion::containing(payload, bytes).is_some() {
            return false;
        }
        let is_inline = bytes <= INLINE_BYTES;
        let place = match is_inline {
            true => self.writer.reserve(&self.outgoing.control().ring, 0).map(|_| 0),
            // SAFETY: this function's caller keeps `payload` valid for `bytes`.
            false => unsafe { self.put_chunk(payload, bytes) },
        };
        let (ring, Some(place)) = (&self.outgoing.control().ring, place) else { return false };
        let words = self.writer.words(ring, 0);
        // SAFETY: the slot is the writer's until it stamps the frame. It is written last and all at once,
        // because a reader that polls keeps taking the cache line back.
        unsafe {
            if is_inline {
                copy_few(payload, words.add(3).cast(), bytes);
            } else {
                words.add(3).write(place);
            }
            words.cast::<Header>().write(*header);
        }
        self.writer.stamp(ring, label(bytes));
        true
    }

    /// Prefetches for writing the cache lines that further messages of this size will be written to.
    #[inline]
    pub fn prepare_to_send(&self, bytes: usize, expects_a_buffer: bool) {
        prefetch_for_write(self.writer.words(&self.outgoing.control().ring, AHEAD).cast());
        if let Some(next) = self
            .outgoing
            .bytes(self.writer.next_offset(), bytes)
            .filter(|_| !expects_a_buffer && (INLINE_BYTES + 1..=MOST_PREFETCHED).contains(&bytes))
        {
            (0..bytes).step_by(64).for_each(|at| prefetch_for_write(next.wrapping_add(at)));
        }
    }

    /// Whether a chunk of `bytes` would leave half of the ring free.
    #[inline]
    pub fn has_room_to_spare(&mut self, bytes: usize) -> bool {
        !self.buffers.is_empty()
            || self.writer.in_use(&self.outgoing.control().ring) + bytes <= self.writer.capacity() / 2
    }

    #[inline]
    pub fn has_frame(&self) -> bool {
        self.reader.label(&self.incoming.control().ring).is_some()
    }

    /// The header in the next frame, unless a message is being read. It stays until `take_short`.
    #[inline(always)]
    pub fn next_header(&self) -> Option<Header> {
        let ring = &self.incoming.control().ring;
        let [first, second, third, ..] = self.reader.peek(ring).filter(|_| self.left == 0)?.words;
        Some([first, second, third])
    }

    /// The payload of the next frame, if that is the whole of the expected message. It stays until `take_short`.
    #[inline(always)]
    pub fn peek_short(&self, header: &Header, bytes: usize) -> Option<*const u8> {
        let ring = &self.incoming.control().ring;
        let words = self.reader.words(ring, 0);
        // SAFETY: the slot is the reader's once its label shows.
        unsafe {
            if self.reader.label(ring)? != label(bytes)
                || self.left > 0
                || (0..3).any(|at| words.add(at).read() != header[at])
            {
                return None;
            }
            if bytes <= INLINE_BYTES {
                Some(words.add(3).cast())
            } else {
                self.find_chunk(words.add(3).read(), bytes)
            }
        }
    }

    /// Returns whether the peer may need waking.
    #[inline(always)]
    pub fn take_short(&mut self, bytes: usize, sender_runs_ahead: bool) -> bool {
        let ring = &self.incoming.control().ring;

        // SAFETY: `peek_short` has seen the slot's label.
        let buffer = PingPongBuffer::marked(unsafe { self.reader.words(ring, 0).add(3).read() })
            .filter(|_| bytes > INLINE_BYTES);
        if let Some(buffer) = buffer {
            self.buffers.keep(buffer);
        }
        if sender_runs_ahead {
            prefetch_for_read(self.reader.words(ring, AHEAD).cast());
        }
        let in_ring = if buffer.is_some() { 0 } else { bytes };
        let tells = self.reader.consume_quietly(ring, in_ring, self.incoming.ring_bytes());
        if tells && self.incoming.control().owner.capacity.load(Relaxed) > self.incoming_capacity {
            self.map_grown_ring();
        }
        tells
    }

    /// Maps the new pages of the incoming ring in one step, since a page fault takes as long as dozens of short messages.
    #[cold]
    fn map_grown_ring(&mut self) {
        let capacity = self.incoming.control().owner.capacity.load(Relaxed);
        self.incoming_capacity = capacity.min(self.incoming.ring_bytes());
        // The writer has given these pages their memory, so a failure only leaves them to be mapped on first use.
        let _ = self.incoming.commit_ring(self.incoming_capacity);
    }
}

/// Copies up to 32 bytes with two moves that may overlap, rather than a call.
///
/// # Safety
/// Both pointers are valid for `bytes`, and the ranges do not overlap.
#[inline]
unsafe fn copy_few(from: *const u8, into: *mut u8, bytes: usize) {
    #[inline]
    unsafe fn ends<T>(from: *const u8, into: *mut u8, bytes: usize) {
        for at in [0, bytes - size_of::<T>()] {
            // SAFETY: both pointers are valid for `bytes`, and `T` is no longer than that.
            unsafe { into.add(at).cast::<T>().write_unaligned(from.add(at).cast::<T>().read_unaligned()) };
        }
    }
    // SAFETY: both pointers are valid for `bytes`, and each arm's type is no longer than that.
    unsafe {
        match bytes {
            16.. => ends::<u128>(from, into, bytes),
            8.. => ends::<u64>(from, into, bytes),
            4.. => ends::<u32>(from, into, bytes),
            2.. => ends::<u16>(from, into, bytes),
            1 => ends::<u8>(from, into, bytes),
            0 => {}
        }
    }
}
