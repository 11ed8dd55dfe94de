//! The encrypted form of a byte stream. It does no I/O of its own.
//!
//! A *record* is two messages of the connection's Noise session: two bytes of length, little-endian, and then
//! that many bytes of the stream. An altered length is thus found at once, and is never waited for. Noise counts
//! its messages, so one that is dropped, replayed or moved does not decrypt.

use std::io;
use std::ops::Range;

use snow::TransportState;

use super::Buffer;

const TAG: usize = 16;
const HEADER: usize = size_of::<u16>() + TAG;
/// The most plaintext in a record. It fits a Noise message, and is a multiple of what the cipher takes in one step.
pub(crate) const LONGEST_RECORD: usize = 255 * 256;
/// Each direction changes its key after this many messages. That is under 2 GiB, where TLS 1.3 allows an AES-GCM key
/// about 360 GiB.
const MESSAGES_PER_KEY: u64 = 1 << 16;
/// The room for reading ahead starts small, and grows while reads fill it.
const READ_AHEAD: Range<usize> = 2 << 10..2 * (HEADER + LONGEST_RECORD + TAG);

/// One end of an encrypted connection.
pub(crate) struct Records {
    noise: TransportState,
    inbound: Buffer,
    /// The length of the record whose header has been read.
    length: Option<usize>,
    plaintext: Buffer,
    read_ahead: usize,
    is_broken: bool,
}

impl Records {
    pub(super) fn new(noise: TransportState) -> Self {
        let (inbound, plaintext) = Default::default();
        Self { noise, inbound, length: None, plaintext, read_ahead: 0, is_broken: false }
    }

    /// From now on it may receive more than the record that it needs. Its caller must then heed [`is_ready`](Self::is_ready).
    pub fn read_ahead(&mut self) {
        self.read_ahead = READ_AHEAD.start;
    }

    /// Appends the records of `plaintext` to `outbound`.
    pub fn seal(&mut self, plaintext: &[u8], outbound: &mut Buffer) {
        for body in plaintext.chunks(LONGEST_RECORD) {
            for message in [&(body.len() as u16).to_le_bytes(), body] {
                let written =
                    outbound.append(message.len() + TAG, |into| self.noise.write_message(message, into));
                written.expect("the message fits, and the count of messages does not run out");
                if self.noise.sending_nonce().is_multiple_of(MESSAGES_PER_KEY) {
                    self.noise.rekey_outgoing();
                }
            }
        }
    }

    /// The length of the next Noise message.
    fn needed(&self) -> usize {
        self.length.map_or(HEADER, |length| length + TAG)
    }

    /// Whether [`peek`](Self::peek) has work to do without receiving.
    pub fn is_ready(&self) -> bool {
        self.is_broken || !self.plaintext.bytes().is_empty() || self.inbound.bytes().len() >= self.needed()
    }

    /// The next bytes, all of which are authentic. There are none if `receive` gave none before a record was whole.
    pub fn peek(&mut self, mut receive: impl FnMut(&mut [u8]) -> io::Result<usize>) -> io::Result<&[u8]> {
        while !self.is_broken && self.plaintext.bytes().is_empty() {
            let held = self.inbound.bytes().len();
            if held >= self.needed() {
                self.is_broken = self.open().is_none();
                continue;
            }
            let room = self.needed().max(self.read_ahead) - held;
            match self.inbound.append(room, &mut receive)? {
                0 => break,
                got if got == room => self.read_ahead = (2 * self.read_ahead).min(READ_AHEAD.end),
                _ => {}
            }
        }
        match self.is_broken {
            true => {
                Err(io::Error::new(io::ErrorKind::InvalidData, "encrypted data was altered on its way here"))
            }
            false => Ok(self.plaintext.bytes()),
        }
    }

    pub fn consume(&mut self, count: usize) {
        self.plaintext.consume(count);
    }

    /// Decrypts the next Noise message, which has arrived whole.
    fn open(&mut self) -> Option<()> {
        let needed = self.needed();
        let message = &self.inbound.bytes()[..needed];
        if let Some(length) = self.length.take() {
            self.plaintext.append(length, |into| self.noise.read_message(message, into)).ok()?;
        } else {
            let mut length = [0; 2];
            self.noise.read_message(message, &mut length).ok()?;
            let length = usize::from(u16::from_le_bytes(length));
            self.length = Some((1..=LONGEST_RECORD).contains(&length).then_some(length)?);
        }
        self.inbound.consume(needed);
        if self.noise.receiving_nonce().is_multiple_of(MESSAGES_PER_KEY) {
            self.noise.rekey_incoming();
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::harness::{read_all, sessions};

    fn seal(sender: &mut Records, plaintext: &[u8]) -> Vec<u8> {
        let mut wire = Buffer::default();
        sender.seal(plaintext, &mut wire);
        wire.bytes().to_vec()
    }

    #[test]
    fn a_change_to_any_byte_is_found_before_its_record_is_given() {
        let record = HEADER + 5 + TAG;
        for at in 0..2 * record {
            let [mut sender, mut receiver] = sessions().map(Records::new);
            let mut wire = [seal(&mut sender, b"first"), seal(&mut sender, b"other")].concat();
            wire[at] ^= 1 << (at % 8);
            let (plaintext, outcome) = read_all(&mut receiver, &wire, 7);
            assert_eq!(plaintext, &b"first"[..at / record * 5], "{at}");
            assert_eq!(outcome.unwrap_err().kind(), io::ErrorKind::InvalidData);
            assert!(receiver.is_ready() && receiver.peek(|_| Ok(0)).is_err(), "the failure must last");
        }
    }

    #[test]
    fn a_record_that_is_sent_back_to_its_sender_is_refused() {
        let [mut sender, _] = sessions().map(Records::new);
        let wire = seal(&mut sender, b"echo");
        assert!(read_all(&mut sender, &wire, 100).1.is_err());
    }

    #[test]
    fn a_length_that_no_record_has_is_refused() {
        for length in [0, LONGEST_RECORD as u16 + 1, u16::MAX] {
            let ([mut sender, receiver], mut header) = (sessions(), [0; HEADER]);
            sender.write_message(&length.to_le_bytes(), &mut header).unwrap();
            assert!(read_all(&mut Records::new(receiver), &header, 100).1.is_err(), "{length}");
        }
    }

    #[test]
    fn both_ends_change_the_key_at_the_same_message() {
        let bytes: Vec<u8> = (0..MESSAGES_PER_KEY / 2 + 1).map(|index| index as u8).collect();
        let ([sender, mut receiver], mut wire) = (sessions(), Buffer::default());
        let mut sender = Records::new(sender);
        bytes.chunks(1).for_each(|byte| sender.seal(byte, &mut wire));
        let last_header = &wire.bytes()[wire.bytes().len() - (HEADER + 1 + TAG)..][..HEADER];
        receiver.set_receiving_nonce(MESSAGES_PER_KEY);
        assert!(receiver.read_message(last_header, &mut [0; 2]).is_err(), "the first key is still in use");
        receiver.set_receiving_nonce(0);
        assert!(read_all(&mut Records::new(receiver), wire.bytes(), 1000).0 == bytes);
    }
}
