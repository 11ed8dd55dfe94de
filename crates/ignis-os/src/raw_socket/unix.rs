use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use crate::descriptors::{move_above_standard, open_inside};

/// A run of bytes for one scatter or gather call.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct IoVec(libc::iovec);

impl IoVec {
    /// Describes `len` bytes at `start`.
    pub const fn new(start: *mut u8, len: u32) -> Self {
        Self(libc::iovec { iov_base: start.cast(), iov_len: len as usize })
    }

    /// The first byte and the length.
    pub fn parts(self) -> (*mut u8, usize) {
        (self.0.iov_base.cast(), self.0.iov_len)
    }
}

fn message(io_vecs: &[IoVec]) -> libc::msghdr {
    // SAFETY: all zeros is a message with no address, data or control part.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = io_vecs.as_ptr().cast_mut().cast();
    message.msg_iovlen = io_vecs.len() as _;
    message
}

fn count(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// Sends from `io_vecs`, and returns how many bytes went.
///
/// # Safety
/// Every entry describes memory that is readable during the call.
pub unsafe fn send(socket: &impl AsFd, io_vecs: &[IoVec]) -> io::Result<usize> {
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the entries are readable, and `IoVec` has the layout of `iovec`.
    count(unsafe {
        match io_vecs {
            [only] => libc::send(fd, only.0.iov_base, only.0.iov_len, libc::MSG_NOSIGNAL),
            _ => libc::sendmsg(fd, &message(io_vecs), libc::MSG_NOSIGNAL),
        }
    })
}

/// Receives into `io_vecs`, and returns how many bytes came: 0 at the end of the stream.
///
/// # Safety
/// Every entry describes memory that is writable during the call.
pub unsafe fn receive(socket: &impl AsFd, io_vecs: &[IoVec]) -> io::Result<usize> {
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the entries are writable, and `IoVec` has the layout of `iovec`.
    count(unsafe {
        match io_vecs {
            [only] => libc::recv(fd, only.0.iov_base, only.0.iov_len, 0),
            _ => libc::recvmsg(fd, &mut message(io_vecs), 0),
        }
    })
}

/// Whether a non-blocking `connect` that gave this error is still under way.
pub fn is_connecting(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EINPROGRESS)
}

/// Fails a TCP connection whose data has gone unacknowledged for this long.
pub fn give_up_after(socket: &impl AsFd, silence: Duration) -> io::Result<()> {
    crate::extensions::give_up_after(socket.as_fd(), silence)
}

/// Linux lets no two sockets listen at one port on overlapping addresses.
#[cfg(target_os = "linux")]
pub fn bind_exclusively(socket: &socket2::Socket, address: SocketAddr) -> io::Result<()> {
    socket.bind(&address.into())
}

/// With `SO_REUSEADDR`, macOS refuses only the very same address, and a listener on one address takes the callers
/// of another on the wildcard. So the wildcard and the loopback addresses that overlap this one are tried first.
#[cfg(target_os = "macos")]
pub fn bind_exclusively(socket: &socket2::Socket, address: SocketAddr) -> io::Result<()> {
    use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
    let overlapping: &[IpAddr] = match address.ip().to_canonical() {
        _ if address.port() == 0 || !socket.reuse_address()? => &[],
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => &[Ipv4Addr::LOCALHOST.into()],
        IpAddr::V4(_) => &[Ipv4Addr::UNSPECIFIED.into()],
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => {
            &[Ipv6Addr::LOCALHOST.into(), Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::LOCALHOST.into()]
        }
        IpAddr::V6(_) => &[Ipv6Addr::UNSPECIFIED.into()],
    };
    let try_binding = |other: SocketAddr| {
        let trial = crate::socket::Socket::open(socket2::Domain::for_address(other))?;
        trial.inner.set_reuse_address(true)?;
        if other.is_ipv6() {
            trial.inner.set_only_v6(true)?;
        }
        trial.inner.bind(&other.into())
    };
    let mut refusals = overlapping.iter().filter_map(|&ip| try_binding((ip, address.port()).into()).err());
    match refusals.find(|error| error.kind() == io::ErrorKind::AddrInUse) {
        Some(taken) => Err(taken),
        None => socket.bind(&address.into()),
    }
}

/// Unix never repeats a connection that was refused.
pub fn report_refusal_at_once(_socket: &impl AsFd) {}

/// One socket's part in a [`wait`].
#[repr(transparent)]
pub struct Watch(libc::pollfd);

impl Watch {
    /// Watches for errors, and for the chance to read or write.
    pub fn new(socket: &impl AsFd, read: bool, write: bool) -> Self {
        let events = if read { libc::POLLIN } else { 0 } | if write { libc::POLLOUT } else { 0 };
        Self(libc::pollfd { fd: socket.as_fd().as_raw_fd(), events, revents: 0 })
    }

    /// Whether the last wait found anything.
    pub fn is_ready(&self) -> bool {
        self.0.revents != 0
    }
}

/// Sleeps until a socket is ready or the time is up. May return early.
pub fn wait(watches: &mut [Watch], timeout: Option<Duration>) {
    // SAFETY: `Watch` is a `pollfd`, and the count is the slice's.
    unsafe { libc::poll(watches.as_mut_ptr().cast(), watches.len() as _, super::milliseconds(timeout)) };
}

pub fn socket_pair() -> io::Result<(socket2::Socket, socket2::Socket)> {
    let (one, other) =
        open_inside(|| socket2::Socket::pair(socket2::Domain::UNIX, socket2::Type::STREAM, None))?;
    Ok((move_above_standard(one)?, move_above_standard(other)?))
}
