//! The memory of one direction of a link. Its writer makes it, and passes it to the reader.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64};

use ignis_os::Handle;
use ignis_os::segment::{self, Mapping};

use super::chunk_bytes;
use super::ring::Ring;

/// All zeros is its starting state.
#[repr(C, align(4096))]
pub struct Control {
    pub ring: Ring,
    /// Bytes of all loans that the reader has finished with.
    pub repaid: AtomicU64,
    /// A bit for each kind of loan that the reader has found it cannot take.
    pub refused: AtomicU64,
    pub owner: Owner,
}

/// What the writer sets, on a line that seldom changes.
#[repr(C, align(128))]
pub struct Owner {
    /// The writer's call has failed, so the memory that it lent may have changed.
    pub withdrawn: AtomicBool,
    pub fingerprint: AtomicU64,
}

/// A [`Control`], then the ring's bytes, then a tray of one chunk.
pub struct Segment {
    mapping: Mapping,
    ring_bytes: usize,
}

fn segment_bytes(ring_bytes: usize) -> usize {
    size_of::<Control>() + ring_bytes + chunk_bytes(ring_bytes)
}

impl Segment {
    pub fn create(ring_bytes: usize) -> io::Result<(Handle, Self)> {
        segment::create(segment_bytes(ring_bytes))
            .map(|(handle, mapping)| (handle, Self::touched(mapping, ring_bytes)))
    }

    pub fn open(handle: &Handle, ring_bytes: usize) -> io::Result<Self> {
        Mapping::writable(handle, segment_bytes(ring_bytes)).map(|mapping| Self::touched(mapping, ring_bytes))
    }

    /// Page faults would otherwise slow every message of the ring's first lap.
    fn touched(mapping: Mapping, ring_bytes: usize) -> Self {
        mapping.prefault();
        Self { mapping, ring_bytes }
    }

    #[inline]
    pub fn control(&self) -> &Control {
        // SAFETY: the mapping is page-aligned, is long enough, and holds only atomics here.
        unsafe { &*self.mapping.start().cast() }
    }

    #[inline]
    pub fn ring_bytes(&self) -> usize {
        self.ring_bytes
    }

    /// The address of a range of the ring's bytes, if it lies inside them.
    #[inline]
    pub fn bytes(&self, offset: usize, len: usize) -> Option<*mut u8> {
        (offset.checked_add(len)? <= self.ring_bytes())
            .then(|| self.mapping.start().wrapping_add(size_of::<Control>() + offset))
    }

    /// The address of the tray, if it holds `len` bytes.
    #[inline]
    pub fn tray(&self, len: usize) -> Option<*mut u8> {
        (len <= chunk_bytes(self.ring_bytes))
            .then(|| self.mapping.start().wrapping_add(size_of::<Control>() + self.ring_bytes))
    }
}
