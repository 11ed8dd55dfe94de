//! The MPA request and reply that open a connection (RFC 5044 and RFC 6581).

use super::u16_at;

/// The bytes before the private data.
pub const SETUP_HEADER: usize = 20;
const MAX_PRIVATE: usize = 512;

const MARKERS: u8 = 0x80;
const CRC: u8 = 0x40;
const REJECT: u8 = 0x20;
const ENHANCED: u8 = 0x10;
const HIGH: u16 = 0x8000;
const LOW: u16 = 0x4000;
const COUNT: u16 = 0x3fff;

/// Which of the two frames this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The frame of the end that connects.
    Request,
    /// The frame of the end that listens.
    Reply,
}

impl Role {
    fn key(self) -> &'static [u8; 16] {
        match self {
            Self::Request => b"MPA ID Req Frame",
            Self::Reply => b"MPA ID Rep Frame",
        }
    }
}

/// Revision 2's read limits, and the ready-to-receive messages offered or picked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Enhanced {
    /// How many Reads the sender serves at once (IRD).
    pub inbound: u16,
    /// How many Reads the sender issues at once (ORD).
    pub outbound: u16,
    /// The connecting end's first message says that it is ready to receive.
    pub peer_to_peer: bool,
    /// The ready-to-receive message may be an empty Send.
    pub ready_by_send: bool,
    /// The ready-to-receive message may be an empty Write.
    pub ready_by_write: bool,
    /// The ready-to-receive message may be an empty Read.
    pub ready_by_read: bool,
}

/// An MPA request or reply.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Setup {
    /// The sender wants CRCs.
    pub crc: bool,
    /// The reply refuses the connection.
    pub reject: bool,
    /// The fields that only revision 2 has.
    pub enhanced: Option<Enhanced>,
    /// The application's bytes.
    pub private_data: Vec<u8>,
}

impl Setup {
    /// The frame's bytes.
    pub fn encode(&self, role: Role) -> Vec<u8> {
        let bit = |on: bool, bit: u8| if on { bit } else { 0 };
        let word = |count: u16, high: bool, low: bool| {
            (count & COUNT | if high { HIGH } else { 0 } | if low { LOW } else { 0 }).to_be_bytes()
        };
        let enhanced = self.enhanced.is_some();
        let mut bytes = role.key().to_vec();
        bytes.push(bit(self.crc, CRC) | bit(self.reject, REJECT) | bit(enhanced, ENHANCED));
        bytes.push(if enhanced { 2 } else { 1 });
        bytes.extend(((self.private_data.len() + if enhanced { 4 } else { 0 }) as u16).to_be_bytes());
        if let Some(it) = self.enhanced {
            bytes.extend(word(it.inbound, it.peer_to_peer, it.ready_by_send));
            bytes.extend(word(it.outbound, it.ready_by_write, it.ready_by_read));
        }
        bytes.extend(&self.private_data);
        bytes
    }

    /// The length of the frame that starts with `bytes`, or the header's if too few have arrived to tell.
    pub fn expected_len(role: Role, bytes: &[u8]) -> Result<usize, &'static str> {
        if !role.key().starts_with(&bytes[..bytes.len().min(16)]) {
            return Err("its first bytes are not an MPA frame");
        }
        if bytes.len() < SETUP_HEADER {
            return Ok(SETUP_HEADER);
        }
        match usize::from(u16_at(bytes, 18)) {
            private @ ..=MAX_PRIVATE => Ok(SETUP_HEADER + private),
            _ => Err("it announces more than 512 bytes of private data"),
        }
    }

    /// Reads one whole frame.
    pub fn decode(role: Role, bytes: &[u8]) -> Result<Self, &'static str> {
        if Self::expected_len(role, bytes)? != bytes.len() {
            return Err("its MPA frame has the wrong length");
        }
        let (flags, revision, mut private) = (bytes[16], bytes[17], &bytes[SETUP_HEADER..]);
        if !matches!(revision, 1 | 2) {
            return Err("its MPA revision is neither 1 nor 2");
        }
        if flags & MARKERS != 0 {
            return Err("it needs MPA markers");
        }
        let mut enhanced = None;
        if revision == 2 && flags & ENHANCED != 0 {
            let words = private.split_off(..4).ok_or("its enhanced setup is cut short")?;
            let (inbound, outbound) = (u16_at(words, 0), u16_at(words, 2));
            enhanced = Some(Enhanced {
                inbound: inbound & COUNT,
                outbound: outbound & COUNT,
                peer_to_peer: inbound & HIGH != 0,
                ready_by_send: inbound & LOW != 0,
                ready_by_write: outbound & HIGH != 0,
                ready_by_read: outbound & LOW != 0,
            });
        }
        let (crc, reject) = (flags & CRC != 0, flags & REJECT != 0);
        Ok(Self { crc, reject, enhanced, private_data: private.to_vec() })
    }
}
