//! Socket I/O on raw pointers, and level-triggered waiting.
//!
//! The standard calls take slices, which must not exist for memory that a peer may write.

#[cfg(windows)]
pub(crate) mod listeners;
#[cfg(windows)]
mod poll;
mod ready_set;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod sys;

#[cfg(windows)]
pub(crate) use poll::poll;
pub use ready_set::ReadySet;
pub use sys::{IoVec, Watch, give_up_after, is_connecting, receive, send, wait};
pub(crate) use sys::{bind_exclusively, report_refusal_at_once};

/// A socket that a forked child does not hold open.
pub struct Socket(crate::socket::Socket);

impl Socket {
    /// A non-blocking TCP socket.
    pub fn open(domain: socket2::Domain) -> std::io::Result<Self> {
        crate::socket::Socket::open(domain).map(Self)
    }

    /// Binds a socket that is to listen. It gives `AddrInUse` if another listens at the port on any of its addresses.
    pub fn bind_exclusively(&self, address: std::net::SocketAddr) -> std::io::Result<()> {
        self.0.bind_exclusively(address)
    }

    /// Accepts a connection, which is non-blocking too. It gives `WouldBlock` if none is waiting.
    pub fn accept_next(&self) -> std::io::Result<Self> {
        self.0.accept_now().map(|(socket, _)| Self(socket))
    }

    /// Starts to connect. That the connection is still under way is no error.
    pub fn start_connecting(&self, address: std::net::SocketAddr) -> std::io::Result<()> {
        self.0.start_connecting(address)
    }

    /// As [`crate::socket::Socket::unacknowledged`].
    pub fn unacknowledged(&self) -> Option<usize> {
        self.0.unacknowledged()
    }

    /// Takes over a socket, and makes it non-blocking.
    pub fn adopt(socket: socket2::Socket) -> std::io::Result<Self> {
        crate::socket::Socket::adopt(socket).map(Self)
    }
}

impl std::ops::Deref for Socket {
    type Target = socket2::Socket;

    fn deref(&self) -> &socket2::Socket {
        &self.0.inner
    }
}

/// Ends a [`wait`] from another thread.
pub struct PollWaker {
    writer: socket2::Socket,
    reader: socket2::Socket,
}

impl PollWaker {
    /// Makes a waker whose watch is not ready.
    pub fn new() -> std::io::Result<Self> {
        nonblocking_pair().map(|(writer, reader)| Self { writer, reader })
    }

    /// Makes the watch ready until [`reset`](Self::reset).
    pub fn wake(&self) {
        // If the socket is full, the watch is ready already.
        let _ = self.writer.send(&[0]);
    }

    /// Discards earlier wake-ups.
    pub fn reset(&self) {
        // One read empties a stream socket, but takes only one datagram on Windows.
        while self.reader.recv(&mut [std::mem::MaybeUninit::uninit(); 512]).is_ok() && cfg!(windows) {}
    }

    /// What to wait on.
    pub fn watch(&self) -> Watch {
        Watch::new(&self.reader, true, false)
    }
}

pub(crate) fn nonblocking_pair() -> std::io::Result<(socket2::Socket, socket2::Socket)> {
    let (one, other) = sys::socket_pair()?;
    one.set_nonblocking(true)?;
    other.set_nonblocking(true)?;
    Ok((one, other))
}

/// A timeout as `poll` takes it: rounded up to milliseconds, and -1 for none.
fn milliseconds(timeout: Option<std::time::Duration>) -> i32 {
    timeout.map_or(-1, |timeout| timeout.as_micros().div_ceil(1000).min(i32::MAX as u128) as i32)
}
