//! How the two ends of a connection prove that they hold the job's key, without sending it.
//!
//! The listener sends a challenge. The caller answers with a keyed hash of both ends' nonces and of who
//! it is. Only then does the listener prove itself, so a stranger gets nothing to guess the key from.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Covers every wire and shared-memory format, and the plans. Raise it when any of them changes.
pub(crate) const PROTOCOL: u16 = 1;
pub const MAGIC: [u8; 5] = *b"IGNIS";

#[derive(Clone, Copy)]
pub(crate) struct Key([u8; 32]);

impl Key {
    pub fn new(secret: &[u8]) -> Self {
        Self(blake3::derive_key("ignis 2026-12 job key", secret))
    }

    /// An independent key for each `context`.
    pub fn derive(&self, context: &impl Serialize) -> Self {
        Self(
            blake3::keyed_hash(&self.0, &postcard::to_stdvec(context).expect("contexts are plain data"))
                .into(),
        )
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

/// The first message each way starts with this in every version, so that any two versions can tell.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Preamble {
    pub magic: [u8; 5],
    pub protocol: u16,
    pub nonce: [u8; 16],
}

impl Preamble {
    pub fn new() -> Self {
        Self { magic: MAGIC, protocol: PROTOCOL, nonce: super::random() }
    }
}

/// Who calls whom, and what for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Intro {
    pub from: usize,
    pub to: usize,
    pub purpose: u8,
    pub process: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub preamble: Preamble,
    /// Absent when the caller has only come to say that its version differs.
    pub proof: Option<(Intro, [u8; 32])>,
}

#[derive(Serialize, Deserialize)]
pub enum Verdict {
    Accepted {
        signature: [u8; 32],
        process: u32,
    },
    /// The listener is itself calling the caller.
    Busy,
    Denied,
}

/// What each end signs.
#[derive(Clone, Copy, Serialize)]
pub struct Transcript {
    pub challenge: Preamble,
    pub answer: Preamble,
    pub intro: Intro,
    pub by_listener: bool,
}
