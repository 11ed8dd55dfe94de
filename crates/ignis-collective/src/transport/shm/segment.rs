//! The memory of one direction of a link. Its writer makes it, and passes it to the reader.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use ignis_os::Handle;
use ignis_os::process::Fingerprint;
use ignis_os::segment::{self, Mapping};

use super::chunk_bytes;
use super::ring::Ring;

/// How much of its ring a link starts with. Chunks of up to a quarter of this need no more.
pub const FIRST_RING_BYTES: usize = 16 << 10;

/// The start of a segment. All zeros is its starting state.
#[repr(C, align(4096))]
pub struct ControlBlock {
    pub ring: Ring,
    /// Bytes of all zero-copy payloads that the reader has finished with.
    pub acknowledged: AtomicU64,
    /// A bit for each kind of zero-copy payload that the reader has found it cannot read.
    pub declined: AtomicU64,
    pub owner: Owner,
}

/// What the writer sets, on a cache line that seldom changes.
#[repr(C, align(128))]
pub struct Owner {
    /// The writer's call has failed, so its zero-copy payload may have changed.
    pub revoked: AtomicBool,
    /// How much of the ring has memory.
    pub capacity: AtomicUsize,
    /// A random number, and its address in the writer's process.
    fingerprint: [AtomicU64; 2],
}

/// A [`ControlBlock`], then the ring's bytes, then a ping-pong buffer of one chunk.
pub struct Segment {
    mapping: Mapping,
    ring_bytes: usize,
}

fn segment_bytes(ring_bytes: usize) -> usize {
    size_of::<ControlBlock>() + ring_bytes + chunk_bytes(ring_bytes)
}

impl Segment {
    /// The memory lies on the reader's node, if that is given. A load waits for far memory, and a store does not.
    pub fn create(ring_bytes: usize, reader_node: Option<u32>) -> io::Result<(Handle, Self)> {
        let (handle, mapping) = segment::create_sparse(segment_bytes(ring_bytes))?;
        reader_node.into_iter().for_each(|node| mapping.prefer_node(node));
        let this = Self { mapping, ring_bytes };
        this.commit_ring(FIRST_RING_BYTES)?;
        this.commit_ping_pong(chunk_bytes(FIRST_RING_BYTES))?;
        let [value, address] = &this.control().owner.fingerprint;
        value.store(getrandom::u64()?, Release);
        address.store(value.as_ptr() as u64, Release);
        Ok((handle, this))
    }

    pub fn open(handle: &Handle, ring_bytes: usize) -> io::Result<Self> {
        Ok(Self { mapping: Mapping::writable(handle, segment_bytes(ring_bytes))?, ring_bytes })
    }

    /// Gives memory to the control block and to the first `bytes` of the ring.
    pub fn commit_ring(&self, bytes: usize) -> io::Result<()> {
        self.mapping.commit(0..size_of::<ControlBlock>() + bytes)
    }

    /// Gives memory to the first `bytes` of the ping-pong buffer.
    pub fn commit_ping_pong(&self, bytes: usize) -> io::Result<()> {
        let start = size_of::<ControlBlock>() + self.ring_bytes;
        self.mapping.commit(start..start + bytes)
    }

    /// Tells the writer's process from a later one with the same id.
    pub fn fingerprint(&self) -> Fingerprint {
        let [value, address] = self.control().owner.fingerprint.each_ref().map(|word| word.load(Acquire));
        Fingerprint { address, value }
    }

    #[inline]
    pub fn control(&self) -> &ControlBlock {
        // SAFETY: the mapping is page-aligned and long enough, and a control block holds only atomics.
        unsafe { &*self.mapping.start().cast() }
    }

    /// The size that the ring may grow to.
    #[inline]
    pub fn ring_bytes(&self) -> usize {
        self.ring_bytes
    }

    /// The address of a range of the ring's bytes, if it lies inside them.
    #[inline]
    pub fn bytes(&self, offset: usize, len: usize) -> Option<*mut u8> {
        (offset.checked_add(len)? <= self.ring_bytes())
            .then(|| self.mapping.start().wrapping_add(size_of::<ControlBlock>() + offset))
    }

    /// The address of the ping-pong buffer, if it holds `len` bytes.
    #[inline]
    pub fn ping_pong(&self, len: usize) -> Option<*mut u8> {
        (len <= chunk_bytes(self.ring_bytes))
            .then(|| self.mapping.start().wrapping_add(size_of::<ControlBlock>() + self.ring_bytes))
    }
}
