//! A frame (FPDU): a length, the DDP and RDMAP header, payload, padding and a CRC.

use super::{Fault, u16_at, u32_at, u64_at};

/// The longest header, with the length before it.
pub const MAX_HEADER: usize = 20;
const TAGGED_HEADER: usize = 16;
/// The payload of the frames that we send: whole cache lines, within MPA's limit of 64768.
pub const MAX_PAYLOAD: usize = 64704;

const TAGGED: u8 = 0x80;
const LAST: u8 = 0x40;
const DDP_VERSION: u8 = 0x01;
const RDMAP_VERSION: u8 = 0x40;

/// What a frame is. `token` is iWARP's STag, and `number` counts messages from 1 in each queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Header {
    Write { token: u32, address: u64, last: bool },
    ReadResponse { token: u32, address: u64, last: bool },
    Send { number: u32, offset: u32, last: bool, solicited: bool, invalidate: Option<u32> },
    ReadRequest { number: u32 },
    Terminate,
}

impl Header {
    /// Writes the length and header of a frame with `payload` bytes, and returns their size.
    pub fn encode(self, payload: usize, out: &mut [u8; MAX_HEADER]) -> usize {
        let mut untagged = |words: [u32; 4]| {
            for (place, word) in out[4..].chunks_exact_mut(4).zip(words) {
                place.copy_from_slice(&word.to_be_bytes());
            }
        };
        let (opcode, last) = match self {
            Self::Send { number, offset, last, solicited, invalidate } => {
                untagged([invalidate.unwrap_or(0), 0, number, offset]);
                (3 + u8::from(invalidate.is_some()) + 2 * u8::from(solicited), last)
            }
            Self::ReadRequest { number } => {
                untagged([0, 1, number, 0]);
                (1, true)
            }
            Self::Terminate => {
                untagged([0, 2, 1, 0]);
                (7, true)
            }
            Self::Write { token, address, last } | Self::ReadResponse { token, address, last } => {
                out[4..8].copy_from_slice(&token.to_be_bytes());
                out[8..16].copy_from_slice(&address.to_be_bytes());
                (if matches!(self, Self::Write { .. }) { 0 } else { 2 }, last)
            }
        };
        let size = self.size();
        out[..2].copy_from_slice(&((size - 2 + payload) as u16).to_be_bytes());
        out[2] = DDP_VERSION | if size == TAGGED_HEADER { TAGGED } else { 0 } | if last { LAST } else { 0 };
        out[3] = RDMAP_VERSION | opcode;
        size
    }

    /// The size of the header, with the length before it.
    pub fn size(self) -> usize {
        match self {
            Self::Write { .. } | Self::ReadResponse { .. } => TAGGED_HEADER,
            _ => MAX_HEADER,
        }
    }

    /// Reads the header and the payload's length, or `None` if more bytes are needed.
    pub fn decode(bytes: &[u8]) -> Result<Option<(Self, usize)>, Fault> {
        let &[_, _, ddp, rdmap, ..] = bytes else { return Ok(None) };
        let (tagged, last, opcode) = (ddp & TAGGED != 0, ddp & LAST != 0, rdmap & 0x0f);
        if ddp & 0x03 != DDP_VERSION {
            return Err(if tagged { Fault::TAGGED_VERSION } else { Fault::UNTAGGED_VERSION });
        }
        if rdmap & 0xc0 != RDMAP_VERSION {
            return Err(Fault::RDMAP_VERSION);
        }
        let size = if tagged { TAGGED_HEADER } else { MAX_HEADER };
        let payload = (usize::from(u16_at(bytes, 0)) + 2).checked_sub(size).ok_or(Fault::BROKEN_STREAM)?;
        if bytes.len() < size {
            return Ok(None);
        }
        let token = u32_at(bytes, 4);
        let header = if tagged {
            let address = u64_at(bytes, 8);
            match opcode {
                0 => Self::Write { token, address, last },
                2 => Self::ReadResponse { token, address, last },
                _ => return Err(Fault::OPCODE),
            }
        } else {
            let (queue, number, offset) = (u32_at(bytes, 8), u32_at(bytes, 12), u32_at(bytes, 16));
            match (opcode, queue) {
                (3..=6, 0) => {
                    let invalidate = matches!(opcode, 4 | 6).then_some(token);
                    Self::Send { number, offset, last, solicited: opcode >= 5, invalidate }
                }
                (1, 1) if last && offset == 0 && payload == ReadRequest::SIZE => Self::ReadRequest { number },
                (1, 1) => return Err(Fault::BROKEN_STREAM),
                (7, 2) => Self::Terminate,
                (1 | 3..=7, _) => return Err(Fault::QUEUE),
                _ => return Err(Fault::OPCODE),
            }
        };
        Ok(Some((header, payload)))
    }
}

/// The padding and CRC behind `payload` bytes. Headers are multiples of 4 already.
pub fn trailer_len(payload: usize) -> usize {
    payload.wrapping_neg() % 4 + 4
}

/// Pads the frame that starts at `out[start]` and ends it with its CRC, or with zeros.
pub fn seal(out: &mut Vec<u8>, start: usize, crc: bool) {
    out.resize(start + (out.len() - start).next_multiple_of(4), 0);
    let sum = if crc { crc32c::crc32c(&out[start..]) } else { 0 };
    out.extend_from_slice(&sum.to_le_bytes());
}

/// Checks a whole frame's CRC.
pub fn crc_is_good(frame: &[u8]) -> bool {
    frame.split_last_chunk().is_some_and(|(body, sum)| crc32c::crc32c(body).to_le_bytes() == *sum)
}

/// The payload of a Read Request: copy `len` bytes from the source to the sink.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct ReadRequest {
    pub sink_token: u32,
    pub sink_address: u64,
    pub len: u32,
    pub source_token: u32,
    pub source_address: u64,
}

impl ReadRequest {
    /// The payload's size on the wire.
    pub const SIZE: usize = 28;

    /// Encodes the payload.
    pub fn encode(&self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        bytes[..4].copy_from_slice(&self.sink_token.to_be_bytes());
        bytes[4..12].copy_from_slice(&self.sink_address.to_be_bytes());
        bytes[12..16].copy_from_slice(&self.len.to_be_bytes());
        bytes[16..20].copy_from_slice(&self.source_token.to_be_bytes());
        bytes[20..].copy_from_slice(&self.source_address.to_be_bytes());
        bytes
    }

    /// Decodes the payload from the start of `bytes`.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        (bytes.len() >= Self::SIZE).then(|| Self {
            sink_token: u32_at(bytes, 0),
            sink_address: u64_at(bytes, 4),
            len: u32_at(bytes, 12),
            source_token: u32_at(bytes, 16),
            source_address: u64_at(bytes, 20),
        })
    }
}
