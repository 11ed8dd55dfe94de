//! What the system knows of a socket's traffic. A host acknowledges TCP data even while the process that should
//! read it is stopped, so this tells a stopped process from a host that is out of reach.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod sys;

use std::time::Duration;

use crate::raw_socket::{Watch, wait};
use crate::socket::Socket;

impl Socket {
    /// Whether bytes, a connection or an error wait to be taken. Asking needs no descriptor.
    pub fn has_input(&self) -> bool {
        let mut watches = [Watch::new(&self.inner, true, false)];
        wait(&mut watches, Some(Duration::ZERO));
        watches[0].is_ready()
    }

    /// Whether the connection has been made, which the other end's host does with no help from its process.
    pub fn is_connected(&self) -> bool {
        self.inner.peer_addr().is_ok()
    }

    /// How many bytes that were sent have yet to reach the other end's host, or `None` if the system does not say.
    /// Windows leaves out those that wait for room at the receiver.
    pub fn unacknowledged(&self) -> Option<usize> {
        sys::unacknowledged(&self.inner)
    }

    /// Whether bytes that wait to be sent are held back because the receiver has no room for them.
    pub fn is_window_closed(&self) -> bool {
        sys::is_window_closed(&self.inner)
    }

    /// The connection's smoothed round-trip time, or zero if the system does not say.
    pub fn round_trip(&self) -> Duration {
        sys::round_trip(&self.inner)
    }

    /// How long ago the other end's host last acknowledged anything. That grows on an idle connection too.
    ///
    /// It is zero for a local socket, and on Windows and macOS, which tell of a silent host only by ending the connection.
    pub fn host_silence(&self) -> Duration {
        sys::host_silence(&self.inner)
    }

    /// Keeps the system from ending the connection until the other end's host has been silent for `silence`.
    pub fn tolerate_silence(&self, silence: Duration) {
        // Linux waits for about 15 minutes by itself, and would apply the limit to a full window too.
        if !cfg!(target_os = "linux") {
            let _ = crate::raw_socket::give_up_after(&self.inner, silence.max(Duration::from_secs(1)));
        }
    }
}
