//! Ports that come in pairs, for peers that belong to no common job.
//!
//! One process has a *listening* port. Another *connects* to it from a port of its own, and is answered by a new
//! port, as with TCP. The two then form a roster of their own, and have the listening port's key.

use std::sync::{Arc, mpsc};
use std::task::Waker;

use super::event_loop::Command;
use super::{InterfaceAddress, Port, PortWaker, Roster, Service};
use crate::net::Key;

/// The ranks in a pair's roster.
pub(crate) const LISTENER: usize = 0;
pub(crate) const CONNECTOR: usize = 1;

/// What a port is opened with. The waker wakes the thread that waits on its links.
pub(crate) type Opening = (Arc<Roster>, Box<dyn Service>, Waker);

/// What a listening port does with a peer. The endpoint thread calls it, so it must not block.
pub(crate) trait Admission: Send {
    /// Opens the new `port` for the port of a `peer`, or turns that away.
    fn admit(
        &self,
        port: PortWaker,
        peer: (Arc<InterfaceAddress>, u32),
        introduction: &[u8],
    ) -> Option<Opening>;
}

#[derive(Default)]
pub enum Role {
    /// All members of its roster knew each other's ports beforehand.
    #[default]
    Member,
    Listening(Box<dyn Admission>),
    /// With what it tells the listening port.
    Connecting(Vec<u8>),
}

/// A peer's request to a listening port.
pub struct Applicant {
    pub listening_port: u32,
    /// The peer's key in the loop.
    pub peer: usize,
    pub address: InterfaceAddress,
    pub port: u32,
    pub introduction: Vec<u8>,
}

impl Port {
    /// Makes this a listening port, in place of opening it.
    pub fn listen(&self, admission: Box<dyn Admission>) {
        self.lease().endpoint.send(Command::Assign(self.number, Role::Listening(admission)));
    }

    /// Connects from a new port on the same interface to a listening port that has `key`. That port is the
    /// [`LISTENER`] of the roster which `open` gives. The new port stays open until it is closed.
    pub fn connect(&self, key: Key, introduction: Vec<u8>, open: impl FnOnce(PortWaker) -> Opening) {
        let endpoint = &self.lease().endpoint;
        let number = endpoint.next_port();
        endpoint.send(Command::Reserve(number, Arc::clone(&self.interface), key, mpsc::channel().0));
        endpoint.send(Command::Assign(number, Role::Connecting(introduction)));
        let (roster, service, waker) = open(PortWaker::new(endpoint, number));
        endpoint.send(Command::Open(number, roster, service, waker));
    }
}
