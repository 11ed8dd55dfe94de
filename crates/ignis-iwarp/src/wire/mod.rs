//! iWARP's byte formats. Integers are big-endian, except the CRC.
#![forbid(unsafe_code)]

mod segment;
mod setup;
mod terminate;

pub use segment::{Header, MAX_HEADER, MAX_PAYLOAD, ReadRequest, crc_is_good, seal, trailer_len};
pub use setup::{Enhanced, Role, SETUP_HEADER, Setup};
pub use terminate::{Fault, Terminate};

/// The `N` bytes at `at`, which the caller knows to be there.
fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    *bytes[at..].first_chunk().expect("the length was checked")
}

fn u16_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes(field(bytes, at))
}

fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(field(bytes, at))
}

fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_be_bytes(field(bytes, at))
}
