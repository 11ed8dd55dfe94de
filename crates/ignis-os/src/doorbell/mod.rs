//! Sleeping and waking, across threads and processes.

#[cfg_attr(linux, path = "linux.rs")]
#[cfg_attr(posix, path = "posix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod sys;

use std::borrow::Borrow;
use std::io;
use std::time::Duration;

use crate::Handle;
use crate::socket::Socket;

/// Wakes the one thread that sleeps on it. A ring is kept until that thread next sleeps.
#[derive(Debug)]
pub struct Doorbell(sys::Event);

/// A socket to wake for, beside the doorbell. A failed connection always counts as ready.
#[derive(Debug)]
pub struct Watch<'a> {
    pub(crate) socket: &'a Socket,
    pub(crate) input: bool,
    pub(crate) output: bool,
    /// Set by [`Doorbell::sleep`].
    pub ready: bool,
}

impl<'a> Watch<'a> {
    /// Waits for bytes or a connection to arrive, for room to send, or for both.
    pub fn new(socket: &'a Socket, input: bool, output: bool) -> Self {
        Self { socket, input, output, ready: false }
    }
}

impl Doorbell {
    /// A doorbell that has not been rung.
    pub fn new() -> io::Result<Self> {
        sys::open().map(Self)
    }

    /// The doorbell behind a handle that another process passed. It is only for ringing.
    pub fn from_handle(handle: Handle) -> Self {
        Self(sys::Event::from(handle))
    }

    /// The handle to pass to a process that is to ring this doorbell.
    pub fn handle(&self) -> &Handle {
        self.0.borrow()
    }

    /// Wakes the sleeper. Never blocks.
    pub fn ring(&self) {
        sys::ring(self.handle());
    }

    /// Sleeps until the doorbell rings, a socket is ready or `limit` passes. It may return early.
    /// Returns whether the doorbell may have rung.
    pub fn sleep(&self, watches: &mut [Watch<'_>], limit: Duration) -> bool {
        const LONGEST: Duration = Duration::from_secs(3600);
        sys::sleep(&self.0, watches, limit.min(LONGEST))
    }
}
