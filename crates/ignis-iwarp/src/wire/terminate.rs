//! The message that says why a connection ends (RFC 5040).

use super::{Header, MAX_HEADER, ReadRequest};

const HAS_LENGTH: u16 = 0x8000;
const HAS_HEADER: u16 = 0x4000;
const HAS_READ: u16 = 0x2000;

/// A fault's layer, type and code, as the nibbles `0xLTCC`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault(pub u16);

#[allow(missing_docs)]
impl Fault {
    pub const LOCAL: Self = Self(0x0000);
    pub const READ_TOKEN: Self = Self(0x0100);
    pub const READ_BOUNDS: Self = Self(0x0101);
    pub const RIGHTS: Self = Self(0x0102);
    pub const CANNOT_INVALIDATE: Self = Self(0x0109);
    /// The standard's "unspecified protection error". Ignis uses it for a token that was withdrawn.
    pub const REVOKED: Self = Self(0x01ff);
    pub const RDMAP_VERSION: Self = Self(0x0205);
    pub const OPCODE: Self = Self(0x0206);
    pub const BROKEN_STREAM: Self = Self(0x0207);
    pub const TAGGED_TOKEN: Self = Self(0x1100);
    pub const TAGGED_BOUNDS: Self = Self(0x1101);
    pub const TAGGED_VERSION: Self = Self(0x1104);
    pub const QUEUE: Self = Self(0x1201);
    pub const NO_RECEIVE: Self = Self(0x1202);
    pub const NUMBER: Self = Self(0x1203);
    pub const OFFSET: Self = Self(0x1204);
    pub const TOO_LONG: Self = Self(0x1205);
    pub const UNTAGGED_VERSION: Self = Self(0x1206);
    pub const CRC: Self = Self(0x2002);
}

/// A Terminate's payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terminate {
    /// What went wrong.
    pub fault: Fault,
    /// The header and payload length of the frame at fault.
    pub frame: Option<(Header, usize)>,
    /// The payload of the frame at fault, if that is a Read Request.
    pub read: Option<ReadRequest>,
}

impl Terminate {
    /// A Terminate that blames no frame.
    pub fn bare(fault: Fault) -> Self {
        Self { fault, frame: None, read: None }
    }

    /// Encodes the payload.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = self.fault.0.to_be_bytes().to_vec();
        let Some((header, payload)) = self.frame else {
            bytes.extend([0, 0]);
            return bytes;
        };
        bytes.extend((HAS_LENGTH | HAS_HEADER | self.read.map_or(0, |_| HAS_READ)).to_be_bytes());
        let mut head = [0; MAX_HEADER];
        let size = header.encode(payload, &mut head);
        bytes.extend(&head[..size]);
        bytes.extend(self.read.iter().flat_map(ReadRequest::encode));
        bytes
    }

    /// The fault that a Terminate reports. Any Terminate ends the connection, so none is refused.
    pub fn decode(bytes: &[u8]) -> Fault {
        match *bytes {
            // Linux's soft-iWARP puts its flags in the low bits, and swaps layer and type.
            [class, code, flags, ..] if flags & 0x07 != 0 => {
                Fault(u16::from_be_bytes([class.rotate_left(4), code]))
            }
            [class, code, ..] => Fault(u16::from_be_bytes([class, code])),
            _ => Fault::LOCAL,
        }
    }
}
