//! Connections that carry small messages: dialling, accepting, and proving the job's secret.
//!
//! Nothing here blocks. Time is a `Duration` on the caller's own clock.

#![forbid(unsafe_code)]

mod acceptor;
mod binding;
mod buffer;
mod channel;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod cipher;
mod dial;
mod exposure;
mod handshake;
#[cfg(any(test, fuzzing))]
pub mod harness;
mod interfaces;
mod key_exchange;
mod records;
mod sealed;
mod silence;

use std::fmt;
use std::net::SocketAddr;

pub(crate) use acceptor::{Acceptor, Incoming, Listeners};
pub(crate) use binding::Binding;
pub(crate) use buffer::Buffer;
pub(crate) use channel::Channel;
pub(crate) use dial::{Dial, DialError, Reason};
pub(crate) use exposure::Exposure;
#[cfg(any(test, fuzzing))]
pub(crate) use handshake::{Answer, Handshake, Preamble};
pub(crate) use handshake::{Hello, Key, PROTOCOL, encode};
pub use interfaces::interfaces;
pub(crate) use interfaces::parse_address;
pub(crate) use records::{LONGEST_RECORD, Records};
pub(crate) use silence::SilenceLimits;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Address {
    /// A name on this host.
    Local(String),
    Tcp(SocketAddr),
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(_) => formatter.write_str("this host's local socket"),
            Self::Tcp(address) => address.fmt(formatter),
        }
    }
}
