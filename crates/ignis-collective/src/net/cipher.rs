//! A faster AES-GCM for `snow`, on processors that have the instructions for it.
//!
//! Other processors keep `snow`'s own. Both are Noise's `AESGCM`, so their ranks understand each other.

use graviola::aead::AesGcm;
use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::CryptoResolver;
use snow::types::{Cipher, Dh, Hash, Random};

/// It has no key until the handshake gives it one.
#[derive(Default)]
pub struct FastCipher(Option<AesGcm>);

/// `graviola` panics on a processor that lacks any of these.
fn is_supported() -> bool {
    #[cfg(target_arch = "aarch64")]
    use std::arch::is_aarch64_feature_detected as has;
    #[cfg(target_arch = "x86_64")]
    use std::arch::is_x86_feature_detected as has;

    #[cfg(target_arch = "aarch64")]
    let features = [has!("neon"), has!("aes"), has!("pmull"), has!("sha2")];
    #[cfg(target_arch = "x86_64")]
    let features = [
        has!("aes"),
        has!("pclmulqdq"),
        has!("ssse3"),
        has!("avx"),
        has!("avx2"),
        has!("bmi1"),
        has!("bmi2"),
        has!("adx"),
    ];
    !features.contains(&false)
}

/// Noise puts its counter after four zero bytes, big-endian.
fn nonce(counter: u64) -> [u8; 12] {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&counter.to_be_bytes());
    nonce
}

impl Cipher for FastCipher {
    fn name(&self) -> &'static str {
        "AESGCM"
    }

    fn set(&mut self, key: &[u8; 32]) {
        self.0 = Some(AesGcm::new(key));
    }

    fn encrypt(&self, counter: u64, associated: &[u8], plaintext: &[u8], out: &mut [u8]) -> usize {
        let (text, rest) = out.split_at_mut(plaintext.len());
        let tag = rest.first_chunk_mut().expect("snow leaves room for the tag");
        text.copy_from_slice(plaintext);
        self.0.as_ref().expect("snow sets a key first").encrypt(&nonce(counter), associated, text, tag);
        text.len() + tag.len()
    }

    fn decrypt(
        &self,
        counter: u64,
        associated: &[u8],
        message: &[u8],
        out: &mut [u8],
    ) -> Result<usize, snow::Error> {
        let (cipher, (ciphertext, tag)) =
            self.0.as_ref().zip(message.split_last_chunk::<16>()).ok_or(snow::Error::Decrypt)?;
        let text = &mut out[..ciphertext.len()];
        text.copy_from_slice(ciphertext);
        cipher.decrypt(&nonce(counter), associated, text, tag).map_err(|_| snow::Error::Decrypt)?;
        Ok(text.len())
    }
}

impl CryptoResolver for FastCipher {
    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn Cipher>> {
        (*choice == CipherChoice::AESGCM && is_supported()).then(|| Box::<Self>::default() as _)
    }

    fn resolve_hash(&self, _: &HashChoice) -> Option<Box<dyn Hash>> {
        None
    }

    fn resolve_dh(&self, _: &DHChoice) -> Option<Box<dyn Dh>> {
        None
    }

    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        None
    }
}
