//! Leaves Diffie-Hellman out of the handshake on local sockets, where nobody can listen in.
//!
//! Each "public key" is then a random nonce, and the job's key alone authenticates the ends, as in TLS 1.3's
//! PSK-only mode. Curve arithmetic would cost an unoptimised build about 20 ms for each connection.

use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::CryptoResolver;
use snow::types::{Cipher, Dh, Hash, Random};

#[derive(Default)]
pub struct NoKeyExchange([u8; 32]);

impl Dh for NoKeyExchange {
    fn name(&self) -> &'static str {
        "none"
    }

    fn pub_len(&self) -> usize {
        self.0.len()
    }

    fn priv_len(&self) -> usize {
        0
    }

    fn set(&mut self, _private_key: &[u8]) {}

    fn generate(&mut self, random: &mut dyn Random) -> Result<(), snow::Error> {
        random.try_fill_bytes(&mut self.0)
    }

    fn pubkey(&self) -> &[u8] {
        &self.0
    }

    fn privkey(&self) -> &[u8] {
        &[]
    }

    fn dh(&self, _public_key: &[u8], shared: &mut [u8]) -> Result<(), snow::Error> {
        shared.fill(0);
        Ok(())
    }
}

impl CryptoResolver for NoKeyExchange {
    fn resolve_dh(&self, _: &DHChoice) -> Option<Box<dyn Dh>> {
        Some(Box::<Self>::default())
    }

    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        None
    }

    fn resolve_hash(&self, _: &HashChoice) -> Option<Box<dyn Hash>> {
        None
    }

    fn resolve_cipher(&self, _: &CipherChoice) -> Option<Box<dyn Cipher>> {
        None
    }
}
