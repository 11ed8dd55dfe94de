//! The public names of the built-in transports.

#![forbid(unsafe_code)]

use strum::{Display, VariantArray};

use crate::{Error, ErrorKind};

/// How ranks move data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, VariantArray)]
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

impl std::str::FromStr for Transport {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let found =
            Self::VARIANTS.iter().copied().find(|it| text.trim().eq_ignore_ascii_case(&it.to_string()));
        found.ok_or_else(|| Error::new(ErrorKind::InvalidSetting, "use auto, shm, tcp or rdma"))
    }
}

/// What carries the data between two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, VariantArray)]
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
    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::VARIANTS.iter().copied().find(|kind| kind.to_string() == name)
    }
}
