//! Feeds arbitrary bytes to the decoders, and what they decode to the code behind them. For the fuzzer
//! and the property tests. Each entry point returns how many messages it decoded.

use serde::de::DeserializeOwned;

pub use crate::bootstrap::harness::bootstrap;
pub use crate::endpoint::harness::session;
pub use crate::membership::harness::control;
pub use crate::net::harness::records;
pub use crate::transfer::harness::transfers;
pub use crate::transport::segments;

/// The values at the start of `bytes`, up to the first that cannot be read.
pub(crate) fn decode<T: DeserializeOwned>(mut bytes: &[u8]) -> impl Iterator<Item = T> {
    let next = move || {
        let value;
        (value, bytes) = postcard::take_from_bytes(bytes).ok()?;
        Some(value)
    };
    std::iter::from_fn(next).take(64)
}

#[cfg(test)]
mod tests {
    fn survives_random_bytes(target: fn(&[u8]) -> usize) {
        let mut decoded = 0;
        for seed in 0..4000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            // Tags and lengths are small numbers, so small bytes get furthest.
            let most = [1, 2, 3, 6, 8][rng.usize(..5)];
            let bytes: Vec<u8> = (0..rng.usize(..400))
                .map(|_| if rng.u8(..40) == 0 { rng.u8(..) } else { rng.u8(..=most) })
                .collect();
            decoded +=
                std::panic::catch_unwind(|| target(&bytes)).unwrap_or_else(|_| panic!("seed {seed} failed"));
        }
        assert!(decoded > 2000, "only {decoded} messages were decoded");
    }

    #[test]
    fn bootstrap_survives_random_bytes() {
        survives_random_bytes(super::bootstrap);
    }

    #[test]
    fn records_survive_random_bytes() {
        survives_random_bytes(super::records);
    }

    #[test]
    fn control_survives_random_bytes() {
        survives_random_bytes(super::control);
    }

    #[test]
    fn segments_survive_random_bytes() {
        survives_random_bytes(super::segments);
    }

    #[test]
    fn transfers_survive_random_bytes() {
        survives_random_bytes(super::transfers);
    }

    #[test]
    fn a_session_survives_random_bytes() {
        survives_random_bytes(super::session);
    }
}
