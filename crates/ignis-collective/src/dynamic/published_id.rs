//! Unique ids that pass through a framework's store, which is neither encrypted nor authenticated.
//!
//! An id holds its job's secret, so an encrypted job seals it with `IGNIS_TOKEN`.

#![forbid(unsafe_code)]

use super::{Communicator, Interrupted, Options};
use crate::base::hex;
use crate::base::settings::Settings;
use crate::net::Key;
use crate::{Error, ErrorKind, Result, UniqueId};

const SEALED: &str = "sealed:";

fn sealing_key(settings: &Settings) -> Option<Key> {
    settings.secret().map(|secret| Key::new(secret.as_bytes()))
}

fn unseal(digits: &str, settings: &Settings) -> Option<Vec<u8>> {
    let byte = |at| u8::from_str_radix(digits.get(at..at + 2)?, 16).ok();
    sealing_key(settings)?.unseal(&(0..digits.len()).step_by(2).map(byte).collect::<Option<Vec<_>>>()?)
}

impl Options {
    /// As [`unique_id`](Self::unique_id), but as text for a store.
    pub fn published_id(&self) -> Result<String> {
        let settings = self.settings()?;
        if !settings.encrypt {
            return Ok(self.unique_id()?.to_string());
        }
        let key = sealing_key(&settings).ok_or_else(Settings::lacks_secret)?;
        Ok(format!("{SEALED}{}", hex(&key.seal(&self.unique_id()?.to_bytes()))))
    }

    /// Joins with what [`published_id`](Self::published_id) gave rank 0.
    pub fn join_published(
        &self,
        text: &str,
        rank: usize,
        size: usize,
        stop: Interrupted,
    ) -> Result<Communicator> {
        let (settings, problem) = self.resolve();
        let mut options = self.clone();
        let id = if let Some(digits) = text.strip_prefix(SEALED) {
            let message = format!(
                "rank 0 has IGNIS_ENCRYPT=1, and rank {rank} does not have its IGNIS_TOKEN; give all ranks the same"
            );
            let bytes = unseal(digits, &settings);
            UniqueId::from_bytes(&bytes.ok_or(Error::about(ErrorKind::Mismatch, [0, rank], message))?)?
        } else {
            // Anyone could have written this id, so its rendezvous is only told why this rank does not join.
            if settings.encrypt && problem.is_ok() {
                let message = format!(
                    "rank 0 has IGNIS_ENCRYPT=0, but rank {rank} has IGNIS_ENCRYPT=1; give all ranks the same"
                );
                options.2 = Some(Error::about(ErrorKind::Mismatch, [0, rank], message));
            }
            text.parse()?
        };
        options.join(Some((&id, rank, size)), stop)
    }
}
