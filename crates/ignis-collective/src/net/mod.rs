//! Connections that carry small messages: dialling, answering, and proving the job's secret.
//!
//! Nothing here blocks. Time is a `Duration` on the caller's own clock.

mod acceptor;
mod binding;
mod channel;
mod dial;
mod handshake;

use std::fmt;
use std::net::SocketAddr;

pub(crate) use acceptor::{Acceptor, Caller, Listeners};
pub use binding::interfaces;
pub(crate) use binding::{Binding, parse_address};
pub(crate) use channel::Channel;
pub(crate) use dial::{Dial, Failure, Reason};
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

pub(crate) use crate::base::{hex, random};
