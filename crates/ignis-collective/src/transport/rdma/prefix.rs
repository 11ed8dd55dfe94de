//! What every RDMA send of a stream starts with.

#![forbid(unsafe_code)]

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Credits {
    pub buffers: usize,
    pub ring_bytes: usize,
}

/// The send's own payload follows it. A send that has neither payload nor chunk only returns credits, and uses none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prefix {
    pub credits: Credits,
    /// The length of a chunk that has been written to the receiver's ring.
    pub chunk: usize,
}

impl Prefix {
    /// Three little-endian 32-bit numbers.
    pub const BYTES: usize = 12;

    pub fn write(self, into: &mut [u8]) {
        let numbers = [self.credits.buffers, self.credits.ring_bytes, self.chunk];
        into[..Self::BYTES]
            .copy_from_slice(numbers.map(|number| (number as u32).to_le_bytes()).as_flattened());
    }

    pub fn read(bytes: &[u8]) -> Option<Self> {
        let [buffers, ring_bytes, chunk] =
            bytes.as_chunks().0.first_chunk()?.map(|it| u32::from_le_bytes(it) as usize);
        Some(Self { credits: Credits { buffers, ring_bytes }, chunk })
    }
}
