//! How the two ends of a connection prove that they hold the job's key, without sending it.
//!
//! The handshake is Noise's `NNpsk2`, with the listener as its initiator. The dialer therefore proves the key
//! first, and a stranger that dials gets nothing to guess the key from. The session ends with the listener's
//! reply, unless the dialer asks for it to encrypt the connection.

use std::fmt;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use snow::resolvers::{BoxedCryptoResolver, DefaultResolver, FallbackResolver};
use snow::{Builder, HandshakeState, TransportState};

use super::Channel;
use super::key_exchange::NoKeyExchange;

/// Covers every wire and shared-memory format, and the plans. Raise it when any differs from the last release's.
pub(crate) const PROTOCOL: u16 = 9;
pub const MAGIC: [u8; 5] = *b"IGNIS";
const PATTERN: &str = "Noise_NNpsk2_25519_AESGCM_BLAKE2s";
/// The message of the pattern that the key is mixed into.
const KEY_LOCATION: usize = 2;
const LONGEST_MESSAGE: usize = 192;

#[derive(Clone, Copy)]
pub(crate) struct Key([u8; 32]);

impl Key {
    pub fn new(secret: &[u8]) -> Self {
        Self(blake3::derive_key("ignis 2026-12 job key", secret))
    }

    /// An independent key for each `context`.
    pub fn derive(&self, context: &impl Serialize) -> Self {
        Self(blake3::keyed_hash(&self.0, &encode(context)).into())
    }

    /// Bytes that only a holder of the key can compute, and that say nothing about it.
    pub fn sign(&self, message: &impl Serialize) -> [u8; 32] {
        self.derive(&("signature", message)).0
    }

    /// Compares in constant time.
    pub fn verify(&self, message: &impl Serialize, signature: [u8; 32]) -> bool {
        blake3::Hash::from(self.sign(message)) == signature
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Key")
    }
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("messages are plain data")
}

/// The first message each way starts with this in every version, so that any two versions can tell.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Preamble {
    pub magic: [u8; 5],
    pub protocol: u16,
    /// Protocol 1 cannot read a shorter preamble.
    padding: [u8; 16],
}

impl Preamble {
    pub const OURS: Self = Self { magic: MAGIC, protocol: PROTOCOL, padding: [0; 16] };
}

/// Who dials whom, and what for. The layer above gives the numbers their meaning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub from: u128,
    pub to: u128,
    /// Tells the listener which of its keys the dialer holds.
    pub key_id: u32,
    pub purpose: u8,
    /// Names the connection at both ends.
    pub connection: u64,
    pub process: u32,
    /// Whether all that follows the handshake is encrypted, on a connection that is not local.
    pub is_encrypted: bool,
    /// The dialer's TCP port and the one that it has dialled, which it fills in for each attempt.
    pub ports: [u16; 2],
}

/// The dialer's only message.
#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub preamble: Preamble,
    /// The key's id, and Noise's second message with the [`Hello`]. A dialer of another version sends none.
    pub proof: Option<(u32, Vec<u8>)>,
}

/// The listener's last message, which it encrypts. It sends no bytes in its place if it denies the dialer.
#[derive(Serialize, Deserialize)]
pub enum Reply {
    Accepted {
        process: u32,
        /// See [`Channel::is_direct`].
        is_direct: bool,
    },
    /// The listener is itself dialling the dialer.
    Busy,
}

/// One end of a handshake.
pub struct Handshake {
    state: Box<HandshakeState>,
    is_local: bool,
}

impl Handshake {
    pub fn new(listens: bool, is_local: bool) -> Self {
        let algorithms: BoxedCryptoResolver = Box::new(DefaultResolver);
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        let algorithms =
            Box::new(FallbackResolver::new(Box::<super::cipher::FastCipher>::default(), algorithms));
        Self::with(algorithms, listens, is_local)
    }

    /// A local end as a processor without AES instructions makes it.
    #[cfg(any(test, fuzzing))]
    pub(super) fn portable(listens: bool) -> Self {
        Self::with(Box::new(DefaultResolver), listens, true)
    }

    fn with(mut algorithms: BoxedCryptoResolver, listens: bool, is_local: bool) -> Self {
        if is_local {
            algorithms = Box::new(FallbackResolver::new(Box::<NoKeyExchange>::default(), algorithms));
        }
        let builder = Builder::with_resolver(PATTERN.parse().expect("the pattern is valid"), algorithms);
        let state = if listens { builder.build_initiator() } else { builder.build_responder() };
        Self { state: Box::new(state.expect("the pattern's algorithms are compiled in")), is_local }
    }

    pub fn set_key(&mut self, key: &Key) {
        self.state.set_psk(KEY_LOCATION, &key.0).expect("a key has 32 bytes");
    }

    /// This end's handshake message. It is empty, and so refused, if the peer's public key was unusable.
    pub fn write(&mut self, payload: &impl Serialize) -> Vec<u8> {
        written(|into| self.state.write_message(&encode(payload), into))
    }

    /// The payload of the peer's handshake message, if that is authentic.
    pub fn read<T: DeserializeOwned>(&mut self, message: &[u8]) -> Option<T> {
        read(|into| self.state.read_message(message, into))
    }

    /// A number for the connection, which both ends work out alike once the dialer has answered.
    fn id(&self) -> u64 {
        u64::from_le_bytes(blake3::hash(self.state.get_handshake_hash()).as_bytes().as_chunks().0[0])
    }

    pub(super) fn into_session(self) -> Option<TransportState> {
        self.state.into_transport_mode().ok()
    }

    /// Ends the handshake on `channel` with `last`, which sends or reads the listener's reply.
    fn end<T>(
        self,
        hello: &Hello,
        channel: &mut Channel,
        last: impl FnOnce(&mut TransportState, &mut Channel) -> Option<T>,
    ) -> Option<T> {
        channel.id = self.id();
        let (encrypts, mut session) = (hello.is_encrypted && !self.is_local, self.into_session()?);
        let outcome = last(&mut session, channel);
        if encrypts {
            channel.encrypt(session);
        }
        outcome
    }

    pub(super) fn write_reply(self, reply: &Reply, hello: &Hello, channel: &mut Channel) {
        let sent = self.end(hello, channel, |session, channel| {
            channel.send(&written(|into| session.write_message(&encode(reply), into)));
            Some(())
        });
        sent.expect("the listener has read the dialer's answer");
    }

    pub(super) fn read_reply(self, message: &[u8], hello: &Hello, channel: &mut Channel) -> Option<Reply> {
        self.end(hello, channel, |session, _| read(|into| session.read_message(message, into)))
    }
}

fn written(write: impl FnOnce(&mut [u8]) -> Result<usize, snow::Error>) -> Vec<u8> {
    let mut message = [0; LONGEST_MESSAGE];
    let length = write(&mut message).unwrap_or(0);
    message[..length].to_vec()
}

fn read<T: DeserializeOwned>(read: impl FnOnce(&mut [u8]) -> Result<usize, snow::Error>) -> Option<T> {
    let mut payload = [0; LONGEST_MESSAGE];
    let length = read(&mut payload).ok()?;
    postcard::from_bytes(&payload[..length]).ok()
}
