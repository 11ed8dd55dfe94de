//! One direction of a shared-memory link: a queue of frames, and the allocator of the byte area beside it.
//!
//! A frame is one cache line whose first word also says that it is ready, so a small message moves
//! only one line between cores. This file touches only atomics, so that loom can run it.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
#[cfg(not(loom))]
use std::sync::atomic::{AtomicU32, AtomicU64};

#[cfg(loom)]
use loom::sync::atomic::{AtomicU32, AtomicU64};

pub const FRAMES: usize = if cfg!(loom) { 2 } else { 64 };
const LINE: usize = 64;

/// 32 bits and 7 words, whose meaning is the link's.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Frame {
    pub label: u32,
    pub words: [u64; 7],
}

#[derive(Default)]
#[repr(C, align(64))]
struct Slot {
    /// The frame's number, from 1, in the high half, and its label in the low.
    stamp: AtomicU64,
    words: [AtomicU64; 7],
}

/// Takes two cache lines, because processors fetch them in pairs.
#[derive(Default)]
#[repr(C, align(128))]
struct Padded<T>(T);

/// The part that both ends map. All zeros is its starting state.
#[repr(C)]
pub struct Ring {
    slots: [Slot; FRAMES],
    consumed: Padded<AtomicU64>,
    /// The doorbell of the thread at the writing end, if that sleeps or is about to. Otherwise it is 0.
    sleeper: Padded<AtomicU32>,
}

impl Default for Ring {
    fn default() -> Self {
        Self {
            slots: std::array::from_fn(|_| Slot::default()),
            consumed: Padded::default(),
            sleeper: Padded::default(),
        }
    }
}

impl Ring {
    #[inline]
    fn slot(&self, frame: u64) -> &Slot {
        &self.slots[frame as usize % FRAMES]
    }

    /// After setting its doorbell's id, a sleeper makes a sequentially consistent fence and looks for work once more.
    pub fn set_sleeper(&self, id: u32) {
        self.sleeper.0.store(id, Relaxed);
    }

    /// The doorbell that the caller must ring, if any. The caller has made such a fence since its own progress,
    /// so either the sleeper sees that progress, or this sees the sleeper.
    #[inline]
    pub fn take_sleeper(&self) -> Option<u32> {
        (self.sleeper.0.load(Relaxed) != 0).then(|| self.sleeper.0.swap(0, Relaxed)).filter(|&id| id != 0)
    }
}

pub struct Writer {
    published: u64,
    /// The reader's count when it was last looked at. Looking moves a line between cores.
    consumed: u64,
    capacity: u64,
    /// Bytes handed out, and bytes handed back, since the start.
    head: u64,
    tail: u64,
    /// `head` after each frame in flight.
    heads: [u64; FRAMES],
}

impl Writer {
    /// `capacity` is the size of the byte area, a power of two.
    pub fn new(capacity: usize) -> Self {
        Self { published: 0, consumed: 0, capacity: capacity as u64, head: 0, tail: 0, heads: [0; FRAMES] }
    }

    pub fn capacity(&self) -> usize {
        self.capacity as usize
    }

    pub fn has_free_frame(&self) -> bool {
        self.published - self.consumed < FRAMES as u64
    }

    /// Extends the byte area to `capacity`, a larger power of two. The reader need not know, since frames carry
    /// offsets. All of the old area counts as in use until a frame from the new part has been consumed.
    pub fn grow(&mut self, capacity: usize) {
        self.tail = self.head.next_multiple_of(capacity as u64);
        self.heads = [self.tail; FRAMES];
        (self.head, self.capacity) = (self.tail + self.capacity, capacity as u64);
    }

    #[inline]
    fn catch_up(&mut self, ring: &Ring) {
        let consumed = ring.consumed.0.load(Acquire).min(self.published);
        if consumed > self.consumed {
            (self.consumed, self.tail) = (consumed, self.heads[(consumed - 1) as usize % FRAMES]);
        }
    }

    /// The bytes that the reader has yet to hand back.
    #[cfg(not(loom))]
    pub fn in_use(&mut self, ring: &Ring) -> usize {
        self.catch_up(ring);
        (self.head - self.tail) as usize
    }

    /// Finds room for a frame and for `bytes`, at most half the area, in one piece. Returns their offset.
    /// The caller fills them, and then publishes.
    #[inline]
    pub fn reserve(&mut self, ring: &Ring, bytes: usize) -> Option<usize> {
        let bytes = bytes.next_multiple_of(LINE) as u64;
        let to_end = self.capacity - self.next_offset() as u64;
        let start = if bytes <= to_end { self.head } else { self.head + to_end };
        let fits = |this: &Self| this.has_free_frame() && start + bytes - this.tail <= this.capacity;
        if !fits(self) {
            self.catch_up(ring);
            if !fits(self) {
                return None;
            }
        }
        self.head = start + bytes;
        Some((start & (self.capacity - 1)) as usize)
    }

    #[inline]
    pub fn publish(&mut self, ring: &Ring, frame: Frame) {
        let slot = ring.slot(self.published);
        slot.words.iter().zip(frame.words).for_each(|(shared, word)| shared.store(word, Relaxed));
        self.stamp(ring, frame.label);
    }

    /// Publishes a frame whose words have been written.
    #[inline]
    pub fn stamp(&mut self, ring: &Ring, label: u32) {
        ring.slot(self.published).stamp.store((self.published + 1) << 32 | u64::from(label), Release);
        self.heads[self.published as usize % FRAMES] = self.head;
        self.published += 1;
    }

    /// The words of the next frame, or of one further `ahead`.
    #[cfg(not(loom))]
    #[inline]
    pub fn words(&self, ring: &Ring, ahead: usize) -> *mut u64 {
        ring.slot(self.published + ahead as u64).words.as_ptr().cast_mut().cast()
    }

    /// Where the next bytes go, unless they must wrap.
    #[inline]
    pub fn next_offset(&self) -> usize {
        (self.head & (self.capacity - 1)) as usize
    }
}

#[derive(Default)]
pub struct Reader {
    consumed: u64,
    /// The frames and bytes that the writer has not been told of.
    untold: (usize, usize),
}

impl Reader {
    /// A copy of the next frame. Its bytes stay as they are until `consume`.
    #[inline]
    pub fn peek(&self, ring: &Ring) -> Option<Frame> {
        let (label, slot) = (self.label(ring)?, ring.slot(self.consumed));
        Some(Frame { label, words: std::array::from_fn(|index| slot.words[index].load(Relaxed)) })
    }

    /// The next frame's label, once it has been published.
    #[inline]
    pub fn label(&self, ring: &Ring) -> Option<u32> {
        let stamp = ring.slot(self.consumed).stamp.load(Acquire);
        ((stamp >> 32) as u32 == (self.consumed + 1) as u32).then_some(stamp as u32)
    }

    /// The words of the next frame, or of one further `ahead`.
    #[cfg(not(loom))]
    #[inline]
    pub fn words(&self, ring: &Ring, ahead: usize) -> *const u64 {
        ring.slot(self.consumed + ahead as u64).words.as_ptr().cast()
    }

    #[inline]
    pub fn consume(&mut self, ring: &Ring) {
        self.consumed += 1;
        self.untold = (0, 0);
        ring.consumed.0.store(self.consumed, Release);
    }

    /// Tells the writer of all that has been consumed quietly. Returns whether there was any.
    #[inline]
    pub fn tell(&mut self, ring: &Ring) -> bool {
        let has_news = self.untold.0 > 0;
        if has_news {
            self.untold = (0, 0);
            ring.consumed.0.store(self.consumed, Release);
        }
        has_news
    }

    /// As `consume`, but tells the writer only once a good part of the ring, of `capacity` bytes, is free,
    /// since a writer that waits for room keeps taking the counter's cache line away. Returns whether it told.
    #[inline]
    pub fn consume_quietly(&mut self, ring: &Ring, bytes: usize, capacity: usize) -> bool {
        self.untold = (self.untold.0 + 1, self.untold.1 + bytes + LINE);
        let tells = self.untold.0 >= FRAMES / 4 || self.untold.1 >= capacity / 8;
        if tells {
            self.consume(ring)
        } else {
            self.consumed += 1
        }
        tells
    }
}
