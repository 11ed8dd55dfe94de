//! Connections that carry small messages: dialling, answering, and proving the job's secret.
//!
//! Nothing here blocks. Time is a `Duration` on the caller's own clock.

mod channel;
mod dial;
mod greeter;
mod handshake;

use std::fmt;
use std::net::SocketAddr;

pub(crate) use channel::Channel;
pub(crate) use dial::{Dial, Failure, Reason};
pub(crate) use greeter::{Caller, Greeter, Listeners};
#[cfg(any(test, fuzzing))]
pub(crate) use handshake::{Answer, Preamble, Verdict};
pub(crate) use handshake::{Intro, Key, PROTOCOL};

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

pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system has a source of random numbers");
    bytes
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
