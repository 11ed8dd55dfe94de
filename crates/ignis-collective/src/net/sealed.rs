//! A short secret that has to pass through a place where others can read and write, such as PyTorch's store.
//!
//! It travels as the payload of the first message of Noise's `NNpsk0`, which only a holder of the key can write or read.

use snow::{Builder, HandshakeState};

use super::Key;

const PATTERN: &str = "Noise_NNpsk0_25519_AESGCM_BLAKE2s";
/// A public key and a tag.
const OVERHEAD: usize = 32 + 16;

impl Key {
    fn sealing(&self, writes: bool) -> HandshakeState {
        let (builder, key) =
            (Builder::new(PATTERN.parse().expect("the pattern is valid")), self.sign(&"sealed"));
        let builder = builder.psk(0, &key).expect("the pattern has a key there");
        let state = if writes { builder.build_initiator() } else { builder.build_responder() };
        state.expect("the pattern's algorithms are compiled in")
    }

    pub fn seal(&self, secret: &[u8]) -> Vec<u8> {
        let mut message = vec![0; secret.len() + OVERHEAD];
        self.sealing(true).write_message(secret, &mut message).expect("the secret is short");
        message
    }

    /// `None` if the message was altered, or sealed with another key.
    pub fn unseal(&self, message: &[u8]) -> Option<Vec<u8>> {
        let mut secret = vec![0; message.len().checked_sub(OVERHEAD)?];
        self.sealing(false).read_message(message, &mut secret).ok().map(|_| secret)
    }
}
