//! What every send on a link starts with. Numbers are little-endian.

use crate::transport::Header;

/// The first byte. It also stands for the version.
const KINDS: [u8; 4] = [0x10, 0x11, 0x12, 0x13];

/// What a send brings beside credits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cargo {
    /// Nothing. It uses no credit itself.
    Nothing,
    /// A whole message, whose payload follows the notice.
    Small(Header),
    /// The first chunk of a message, which has this many bytes in the ring.
    First(Header, usize),
    /// A later chunk.
    Next(usize),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Credits {
    pub buffers: usize,
    pub ring_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Notice {
    pub cargo: Cargo,
    pub credits: Credits,
}

impl Notice {
    /// Kind and bounce buffers, a byte each; ring bytes at 8, and the chunk's at 12; then the header.
    pub const BYTES: usize = 16 + size_of::<Header>();

    pub fn write(self, into: &mut [u8]) {
        let (kind, header, chunk) = match self.cargo {
            Cargo::Nothing => (0, [0; 3], 0),
            Cargo::Small(header) => (1, header, 0),
            Cargo::First(header, chunk) => (2, header, chunk),
            Cargo::Next(chunk) => (3, [0; 3], chunk),
        };
        let first = u64::from(KINDS[kind]) | (self.credits.buffers as u64) << 8;
        let words =
            [first, self.credits.ring_bytes as u64 | (chunk as u64) << 32, header[0], header[1], header[2]];
        into[..Self::BYTES].copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
    }

    pub fn read(bytes: &[u8]) -> Option<Self> {
        let [first, second, header @ ..] = bytes.as_chunks().0.first_chunk::<5>()?.map(u64::from_le_bytes);
        let chunk = (second >> 32) as usize;
        let cargoes = [Cargo::Nothing, Cargo::Small(header), Cargo::First(header, chunk), Cargo::Next(chunk)];
        Some(Self {
            cargo: cargoes[KINDS.iter().position(|&kind| kind == first as u8)?],
            credits: Credits { buffers: usize::from((first >> 8) as u8), ring_bytes: second as u32 as usize },
        })
    }
}
