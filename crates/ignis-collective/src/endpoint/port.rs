//! A rank's hold on the endpoint.

use std::sync::{Arc, Weak, mpsc};
use std::task::Waker;
use std::time::Duration;

use super::event_loop::Command;
use super::interface::{Interface, InterfaceAddress, InterfaceOptions, SleeperPool};
use super::thread::{Endpoint, Lease};
use super::{Roster, Service};
use crate::Result;
use crate::base::settings::Settings;
use crate::net::Key;

/// How long a closing port waits for its peers to read its last messages. Exiting first could destroy them.
/// It waits longer, up to the peer timeout, while those messages have not reached a peer's host.
pub const LINGER: Duration = Duration::from_millis(250);

/// A port is reserved first, so that its number can be put in a roster, and then opened with that roster.
/// Peers that write to it in between wait. Dropping it closes it, which waits as [`LINGER`] says.
pub(crate) struct Port {
    pub number: u32,
    key: Key,
    pub(super) interface: Arc<Interface>,
    lease: Lease,
}

impl Port {
    /// Reserves a port for a job with this key, and starts the endpoint if the process has none.
    pub fn reserve(options: InterfaceOptions, settings: &Settings, ranks: usize, key: Key) -> Result<Self> {
        let lease = Lease::new()?;
        Ok(Self::on(lease.endpoint.interface(options, settings, ranks)?, key, lease))
    }

    /// Reserves a port for a communicator of some of the same ranks.
    pub fn reserve_another(&self) -> Self {
        Self::on(Arc::clone(&self.interface), self.key, self.lease.clone())
    }

    fn on(interface: Arc<Interface>, key: Key, lease: Lease) -> Self {
        let number = lease.endpoint.next_port();
        // The endpoint thread must know the port before any peer can learn its number.
        let (sender, reserved) = mpsc::channel();
        lease.endpoint.send(Command::Reserve(number, Arc::clone(&interface), key, sender));
        let _ = reserved.recv();
        Self { number, key, interface, lease }
    }

    /// `waker` wakes the thread that waits on the port's links.
    pub fn open(&self, roster: Arc<Roster>, service: Box<dyn Service>, waker: Waker) {
        self.lease.endpoint.send(Command::Open(self.number, roster, service, waker));
    }

    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    pub fn address(&self) -> &InterfaceAddress {
        &self.interface.address
    }

    /// How many lower ranks of the job are threads of this process.
    pub fn thread(&self) -> usize {
        self.interface.options.thread
    }

    pub fn sleepers(&self) -> Weak<SleeperPool> {
        Arc::downgrade(&self.interface.sleepers)
    }

    pub fn waker(&self) -> PortWaker {
        PortWaker::new(&self.lease.endpoint, self.number)
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        let (sender, closed) = mpsc::channel();
        self.lease.endpoint.send(Command::Close(self.number, sender));
        // A log subscriber may drop a communicator on the very thread that would answer.
        if !self.lease.endpoint.is_this_thread() {
            let _ = closed.recv();
        }
    }
}

/// Makes the endpoint thread call a port's service. It holds nothing open.
pub(crate) struct PortWaker {
    endpoint: Weak<Endpoint>,
    pub port: u32,
}

impl PortWaker {
    pub(super) fn new(endpoint: &Arc<Endpoint>, port: u32) -> Self {
        Self { endpoint: Arc::downgrade(endpoint), port }
    }

    /// One that belongs to no endpoint.
    #[cfg(any(test, fuzzing))]
    pub fn detached() -> Self {
        Self { endpoint: Weak::new(), port: 0 }
    }

    /// Closes a port that no [`Port`] holds. `closed` is dropped once that is done.
    pub fn close(&self, closed: mpsc::Sender<()>) {
        if let Some(endpoint) = self.endpoint.upgrade() {
            endpoint.send(Command::Close(self.port, closed));
        }
    }

    pub fn wake(&self) {
        if let Some(endpoint) = self.endpoint.upgrade() {
            endpoint.send(Command::Wake(self.port));
        }
    }
}
