//! The process's one endpoint: the listeners, connections, heartbeats and thread that its communicators and agents share.
//!
//! ```text
//! endpoint     one for each process, with one thread
//!   Interface  listeners and open transports; a process has one unless its communicators differ in settings
//!     Peer     another process: one control connection, and one data connection for each transport in use
//!     Port     one rank of one communicator, or one end of a pair of agents, known by a number as in TCP
//! ```
//!
//! A port costs no descriptor, and making one takes no exchange with any peer. The endpoint knows nothing of
//! calls or failures: it carries bytes between ports, opens links, and tells each port's [`Service`] what
//! happened to the ranks that it has been in contact with.

#![forbid(unsafe_code)]

mod background;
mod control;
mod dialing;
mod event_loop;
mod frame;
#[cfg(any(test, fuzzing))]
pub mod harness;
mod interface;
mod links;
mod pairs;
mod paths;
mod peer;
mod port;
mod roster;
mod sentinel;
mod session;
mod thread;

use std::io;
use std::time::Duration;

pub use self::background::park_endpoint_thread;
pub(crate) use self::background::{Listener, Periodic};
pub(crate) use self::interface::{InterfaceAddress, InterfaceOptions, SleeperPool};
pub(crate) use self::pairs::{Admission, CONNECTOR, LISTENER, Opening};
pub(crate) use self::port::{Port, PortWaker};
pub(crate) use self::roster::Roster;
pub(crate) use self::thread::Lease;
pub(crate) use self::thread::{can_close, pause, say_goodbye};
use crate::net::Reason;
use crate::transport::{Lane, LinkSlot};

/// What runs on an open port. The endpoint thread calls it, so it must not block. Time is that thread's own
/// clock, which stands still while the process is stopped. It is dropped once its port has closed.
pub(crate) trait Service: Send {
    /// Takes the `events` that have happened since the last call, adds to `actions`, and returns when to call it
    /// again. It is also called after a [`PortWaker::wake`].
    fn advance(&mut self, now: Duration, events: Vec<Event>, actions: &mut Vec<(usize, Action)>) -> Duration;
}

pub(crate) enum Event {
    /// Something has happened with this rank.
    Peer(usize, PeerEvent),
    /// This process was stopped for so long, just before this time.
    Paused(Duration, Duration),
    /// This process has run out of something, and so cannot make or accept a connection.
    Exhausted(crate::Error),
    /// The port is closing. The actions that follow are the last that it sends.
    Close,
}

pub(crate) enum PeerEvent {
    /// When anything last came from the rank's process, and when from its host. This precedes every other event of a call.
    Heard(Duration, Duration),
    Message(Vec<u8>),
    /// The rank's port has closed, or its process has exited. A connection that merely breaks is made again.
    Closed,
    /// The rank could not be reached, with what was tried.
    Unreachable(Reason, String),
    /// A link that either end asked for, with the name of its transport.
    Link(Lane, &'static str, io::Result<LinkSlot>),
    /// The links to the rank go over this transport from now on, since their own has failed.
    Fallback(&'static str),
}

/// What a service wants done with a rank. The first action for a rank connects to it.
pub(crate) enum Action {
    /// Messages to one rank arrive in order.
    Send(Vec<u8>),
    OpenLink(Lane),
}
