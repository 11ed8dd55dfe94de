//! The public names of the built-in transports.

use std::fmt;
use std::str::FromStr;

use crate::{Error, ErrorKind, Result};

/// How ranks move data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// The fastest that each pair of ranks has.
    #[default]
    Auto,
    /// Shared memory. Joining fails unless all ranks can share it.
    SharedMemory,
    /// TCP, within a host too.
    Tcp,
    /// RDMA, within a host too: through a card if there is one, or else in software.
    Rdma,
}

impl fmt::Display for Transport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(["auto", "shm", "tcp", "rdma"][*self as usize])
    }
}

impl FromStr for Transport {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = [Self::Auto, Self::SharedMemory, Self::Tcp, Self::Rdma]
            .into_iter()
            .find(|it| text.trim().eq_ignore_ascii_case(&it.to_string()));
        found.ok_or_else(|| Error::new(ErrorKind::InvalidSetting, "use auto, shm, tcp or rdma"))
    }
}

/// What carries the data between two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkKind {
    /// Shared memory.
    SharedMemory,
    /// TCP.
    Tcp,
    /// RDMA.
    Rdma,
}

impl fmt::Display for LinkKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(["shm", "tcp", "rdma"][*self as usize])
    }
}
