//! The public names of the built-in transports.

#![forbid(unsafe_code)]

use strum::Display;

use crate::{Error, ErrorKind};

/// How ranks move data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display)]
#[cfg_attr(test, derive(strum::VariantArray))]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Transport {
    /// The fastest that each pair of ranks has.
    #[default]
    Auto,
    /// Shared memory. Joining fails unless all ranks can share it.
    #[strum(to_string = "shm")]
    SharedMemory,
    /// TCP, within a host too.
    Tcp,
    /// RDMA, within a host too: through a card if there is one, or else in software.
    Rdma,
}

impl Transport {
    const ALL: [Self; 4] = [Self::Auto, Self::SharedMemory, Self::Tcp, Self::Rdma];
}

impl std::str::FromStr for Transport {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let found = Self::ALL.into_iter().find(|it| text.trim().eq_ignore_ascii_case(&it.to_string()));
        found.ok_or_else(|| Error::new(ErrorKind::InvalidSetting, "use auto, shm, tcp or rdma"))
    }
}

/// What carries the data between two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
#[cfg_attr(test, derive(strum::VariantArray))]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum LinkKind {
    /// Shared memory.
    #[strum(to_string = "shm")]
    SharedMemory,
    /// TCP.
    Tcp,
    /// RDMA.
    Rdma,
}

impl LinkKind {
    const ALL: [Self; 3] = [Self::SharedMemory, Self::Tcp, Self::Rdma];

    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.to_string() == name)
    }
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    /// Only tests derive the trait, because on a public enum it would make strum part of the API.
    #[test]
    fn the_lists_hold_every_variant_in_order() {
        assert_eq!(Transport::ALL, Transport::VARIANTS);
        assert_eq!(LinkKind::ALL, LinkKind::VARIANTS);
    }
}
