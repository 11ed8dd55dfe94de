//! Which entries of the Winsock catalog are NetworkDirect providers.
#![forbid(unsafe_code)]

use ignis_nd_sys::{ND_VERSION_1, ND_VERSION_2};

use super::admin::Installed;
use crate::{Error, ErrorKind, Result};

/// The flags for guaranteed delivery, guaranteed order, message boundaries and connect data.
const SERVICE_FLAGS: u32 = 0x8e;
const HIDDEN: u32 = 0x04;
const NETWORK_DIRECT: u32 = 0x10;
/// Windows' `AF_INET` and `AF_INET6`.
pub const FAMILIES: [i32; 2] = [2, 23];

/// The fields of a `WSAPROTOCOL_INFOW` that identify a NetworkDirect provider.
#[derive(Clone, Copy, Debug)]
pub struct Protocol {
    pub service_flags: u32,
    pub provider_flags: u32,
    pub version: i32,
    pub family: i32,
    pub socket_type: i32,
    pub protocol: i32,
    pub protocol_max_offset: i32,
}

impl Protocol {
    /// The entry of a version 2 provider.
    pub fn version_2(family: i32) -> Self {
        Self {
            service_flags: SERVICE_FLAGS,
            provider_flags: HIDDEN | NETWORK_DIRECT,
            version: ND_VERSION_2 as i32,
            family,
            socket_type: -1,
            protocol: 0,
            protocol_max_offset: 0,
        }
    }

    /// The version of the SPI, if Microsoft's loader would take this entry.
    pub fn spi_version(&self) -> Option<u8> {
        let (version, flags) = match self.version as u32 {
            // Version 1 predates the `NETWORK_DIRECT` flag.
            ND_VERSION_1 => (1, HIDDEN),
            ND_VERSION_2 => (2, HIDDEN | NETWORK_DIRECT),
            _ => return None,
        };
        let fits = self.service_flags & SERVICE_FLAGS == SERVICE_FLAGS
            && self.provider_flags & flags == flags
            && FAMILIES.contains(&self.family)
            && (self.socket_type, self.protocol, self.protocol_max_offset) == (-1, 0, 0);
        fits.then_some(version)
    }
}

/// The version 2 providers, or why there are none.
pub fn usable(installed: Vec<Installed>) -> Result<Vec<Installed>> {
    let (usable, old): (Vec<_>, Vec<_>) = installed.into_iter().partition(|it| it.version == 2);
    match old.first() {
        _ if !usable.is_empty() => Ok(usable),
        Some(old) => Err(only_version_1(format_args!("{:?}", old.name))),
        None => Err(Error::new(
            ErrorKind::Unavailable,
            "no provider is in the Winsock catalog; install the card's driver with NetworkDirect, run \
             `ignis nd install` for the software provider, or name a DLL in IGNIS_ND_PROVIDER",
        )),
    }
}

pub fn only_version_1(provider: impl std::fmt::Display) -> Error {
    let message =
        format!("{provider} has only version 1 of NetworkDirect; update its driver to one with version 2");
    Error::new(ErrorKind::Unsupported, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_are_filtered_as_microsofts_loader_does() {
        let good = Protocol::version_2(2);
        for (entry, version) in [
            (good, Some(2)),
            (Protocol { family: 23, service_flags: 0x2_008e, provider_flags: 0x1c, ..good }, Some(2)),
            (Protocol { version: 1, provider_flags: 0x04, ..good }, Some(1)),
            // The documentation asks for version 2, but TCP's entry has that too.
            (Protocol { version: 2, ..good }, None),
            (Protocol { provider_flags: 0x04, ..good }, None),
            (Protocol { provider_flags: 0x10, ..good }, None),
            (Protocol { service_flags: 0x0e, ..good }, None),
            (Protocol { family: 34, ..good }, None),
            (Protocol { socket_type: 1, ..good }, None),
            (Protocol { protocol: 6, ..good }, None),
            (Protocol { protocol_max_offset: 255, ..good }, None),
        ] {
            assert_eq!(entry.spi_version(), version, "{entry:?}");
        }
    }

    #[test]
    fn no_provider_and_an_old_one_are_different_errors() {
        let provider = |version| Installed { id: 7, name: "Card".into(), version, path: None };
        let none = usable(vec![]).unwrap_err();
        assert!(none.kind() == ErrorKind::Unavailable && none.to_string().contains("ignis nd install"));
        let old = usable(vec![provider(1)]).unwrap_err();
        assert_eq!(old.kind(), ErrorKind::Unsupported);
        assert!(old.to_string().contains("\"Card\" has only version 1"), "{old}");
        assert_eq!(usable(vec![provider(1), provider(2)]).unwrap(), [provider(2)]);
    }
}
