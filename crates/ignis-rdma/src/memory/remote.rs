#![forbid(unsafe_code)]

use std::ops::RangeBounds;

use crate::{Error, Result};

const VERSION: [u8; 4] = [1, 0, 0, 0];

/// What a peer needs to read or write a region: its address, token and size.
///
/// Any peer that is connected to the adapter can use it, until the region is deregistered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteRegion {
    address: u64,
    token: u32,
    size: u64,
}

impl RemoteRegion {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const BYTES: usize = 24;

    /// Describes memory that a peer advertised in a format of its own.
    pub fn new(address: u64, token: u32, size: u64) -> Self {
        Self { address, token, size }
    }

    /// The address of the first byte, in its owner's process.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The token, also called rkey or STag. Its big-endian bytes are those on the wire.
    pub fn token(&self) -> u32 {
        self.token
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// A part of the region. The token still reaches the whole.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = super::resolve(range, self.size.try_into().unwrap_or(usize::MAX))?;
        Ok(Self::new(self.address.wrapping_add(range.start as u64), self.token, range.len() as u64))
    }

    /// Encodes the same bytes everywhere: 1, 0, 0, 0, then the token, address and size, big-endian.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..4].copy_from_slice(&VERSION);
        bytes[4..8].copy_from_slice(&self.token.to_be_bytes());
        bytes[8..16].copy_from_slice(&self.address.to_be_bytes());
        bytes[16..].copy_from_slice(&self.size.to_be_bytes());
        bytes
    }

    /// Decodes the start of `bytes`. What follows is ignored, since private data may be padded.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if bytes.len() < Self::BYTES {
            let message = format!("a remote region takes {} bytes, not {}", Self::BYTES, bytes.len());
            return Err(Error::invalid(message));
        }
        if bytes[..4] != VERSION {
            return Err(Error::invalid("these bytes are not a remote region, or are from a newer Ignis"));
        }
        let number = |bytes: &[u8]| bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte));
        Ok(Self::new(number(&bytes[8..16]), number(&bytes[4..8]) as u32, number(&bytes[16..24])))
    }
}
