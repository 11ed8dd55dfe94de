//! What every RDMA send of a stream starts with.

#![forbid(unsafe_code)]

/// Chunks start on cache lines.
pub const LINE: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Credits {
    pub buffers: usize,
    /// For the first ring, and for the large one that may replace it.
    pub ring_bytes: [usize; 2],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// A payload, a chunk in the first ring, or only credits.
    Plain,
    /// A chunk in the first ring, whose sender asks for a large one.
    Asking,
    /// The answer, which uses no credit. Its payload describes the large ring, or is empty.
    Answer,
    /// A chunk in that ring.
    Grown,
}

/// The send's own payload follows it. A send that has neither payload nor chunk only returns credits, and uses none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prefix {
    pub kind: Kind,
    pub credits: Credits,
    /// The length of a chunk that has been written to the receiver's ring.
    pub chunk: usize,
}

impl Prefix {
    /// Little-endian numbers: 16 bits each for the kind, the buffers and each ring's lines, and 32 for the chunk.
    pub const BYTES: usize = 12;

    pub fn write(self, into: &mut [u8]) {
        let Credits { buffers, ring_bytes: [first, second] } = self.credits;
        let numbers =
            [self.kind as usize, buffers, first / LINE, second / LINE, self.chunk, self.chunk >> 16];
        into[..Self::BYTES]
            .copy_from_slice(numbers.map(|number| (number as u16).to_le_bytes()).as_flattened());
    }

    pub fn read(bytes: &[u8]) -> Option<Self> {
        let [kind, buffers, first, second, low, high] =
            bytes.as_chunks().0.first_chunk()?.map(|it| usize::from(u16::from_le_bytes(it)));
        let kind = *[Kind::Plain, Kind::Asking, Kind::Answer, Kind::Grown].get(kind)?;
        let credits = Credits { buffers, ring_bytes: [first * LINE, second * LINE] };
        Some(Self { kind, credits, chunk: high << 16 | low })
    }
}
