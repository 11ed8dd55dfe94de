//! Stream sockets that never block, never raise `SIGPIPE`, and are not inherited by children.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::Duration;

use socket2::{Domain, Type};

use crate::limits::Limit;
use crate::poller::Poller;
use crate::{descriptors, fork, raw_socket};

#[cfg(unix)]
const SEND_FLAGS: i32 = libc::MSG_NOSIGNAL;
#[cfg(windows)]
const SEND_FLAGS: i32 = 0;

/// The system lowers this to its own ceiling.
const BACKLOG: i32 = 65535;

/// A connected or listening socket.
#[derive(Debug)]
pub struct Socket {
    pub(crate) inner: socket2::Socket,
    pub(crate) poller: Mutex<Option<Poller>>,
    /// Whether a sleeping thread has tied an event to it. Winsock allows one at a time.
    #[cfg(windows)]
    pub(crate) has_event: std::sync::atomic::AtomicBool,
    /// Set when the socket is dropped. It comes last, so no fork falls between forgetting `inner` and closing it.
    #[cfg(unix)]
    closing: Option<fork::Postponed>,
}

impl Socket {
    pub(crate) fn adopt(socket: socket2::Socket) -> io::Result<Self> {
        #[cfg(unix)]
        fork::sockets::remember(std::os::fd::AsRawFd::as_raw_fd(&socket));
        let socket = Self {
            inner: socket,
            poller: Mutex::new(None),
            #[cfg(windows)]
            has_event: false.into(),
            #[cfg(unix)]
            closing: None,
        };
        socket.inner.set_nonblocking(true)?;
        Ok(socket)
    }

    pub(crate) fn open(domain: Domain) -> io::Result<Self> {
        fork::postpone(|| {
            Self::adopt(descriptors::open(|| socket2::Socket::new(domain, Type::STREAM, None))?)
        })
    }

    /// As `accept`, but `WouldBlock` if no connection is waiting.
    pub(crate) fn accept_now(&self) -> io::Result<(Self, socket2::SockAddr)> {
        fork::postpone(|| {
            let (socket, from) = loop {
                match descriptors::open_inside(|| self.inner.accept()) {
                    // macOS reports a connection that was reset while it waited, and others may be behind it.
                    Err(error) if cfg!(posix) && error.kind() == io::ErrorKind::ConnectionAborted => {}
                    accepted => break accepted?,
                }
            };
            #[cfg(unix)]
            let socket = descriptors::move_above_standard(socket)?;
            Ok((Self::adopt(socket)?, from))
        })
    }

    #[cfg(unix)]
    pub(crate) fn listen_at(self, address: &socket2::SockAddr) -> io::Result<Self> {
        self.inner.bind(address)?;
        self.inner.listen(BACKLOG)?;
        Ok(self)
    }

    /// Listens for TCP. The IPv6 wildcard takes IPv4 as well.
    pub fn listen(address: SocketAddr) -> io::Result<Self> {
        let socket = Self::open(Domain::for_address(address))?;
        if address.is_ipv6() {
            socket.inner.set_only_v6(false)?;
        }
        // Lets a job restart on its fixed port. On Windows the same flag would share a held port.
        if cfg!(unix) && address.port() != 0 {
            socket.inner.set_reuse_address(true)?;
        }
        socket.bind_exclusively(address)?;
        socket.inner.listen(BACKLOG)?;
        Ok(socket)
    }

    pub(crate) fn bind_exclusively(&self, address: SocketAddr) -> io::Result<()> {
        raw_socket::bind_exclusively(&self.inner, address).map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse if address.port() == 0 => Limit::Ports.caused(error),
            _ => error,
        })
    }

    /// Starts a TCP connection. Its outcome shows in the first `receive`.
    pub fn connect(address: SocketAddr) -> io::Result<Self> {
        let socket = Self::open(Domain::for_address(address))?;
        socket.inner.set_tcp_nodelay(true)?;
        socket.start_connecting(address).map(|()| socket)
    }

    /// As `connect`, for a caller that tries again by itself. Windows then reports a refusal at once, and not
    /// after two seconds of its own tries.
    pub fn connect_once(address: SocketAddr) -> io::Result<Self> {
        let socket = Self::open(Domain::for_address(address))?;
        socket.inner.set_tcp_nodelay(true)?;
        raw_socket::report_refusal_at_once(&socket.inner);
        socket.start_connecting(address).map(|()| socket)
    }

    /// Closes the connection with a reset, so that the other end does not take it for an orderly end.
    pub fn abort(self) {
        let _ = self.inner.set_linger(Some(Duration::ZERO));
    }

    /// Makes the socket count as full while it holds so many bytes that it has not begun to send. Only Linux does so.
    pub fn limit_unsent(&self, _bytes: usize) {
        #[cfg(linux)]
        let _ = self.inner.set_tcp_notsent_lowat(_bytes as u32);
    }

    /// Has the system send an empty packet whenever the connection has been idle for half a minute.
    pub fn keep_alive(&self) {
        let _ =
            self.inner.set_tcp_keepalive(&socket2::TcpKeepalive::new().with_time(Duration::from_secs(30)));
    }

    /// Ends the connection both ways. What has arrived can still be read, and this host acknowledges no more.
    pub fn shut_down(&self) {
        let _ = self.inner.shutdown(std::net::Shutdown::Both);
    }

    pub(crate) fn start_connecting(&self, address: SocketAddr) -> io::Result<()> {
        if address.ip().to_canonical().is_loopback() {
            raw_socket::report_refusal_at_once(&self.inner);
        }
        match self.inner.connect(&address.into()) {
            Err(error) if raw_socket::is_connecting(&error) => Ok(()),
            Err(error) if is_out_of_ports(&error, address) => Err(Limit::Ports.caused(error)),
            other => other,
        }
    }

    /// The next waiting connection, if there is one.
    pub fn accept(&self) -> io::Result<Option<Self>> {
        let Some((socket, from)) = ready(self.accept_now())? else {
            return Ok(None);
        };
        if from.as_socket().is_some() {
            match socket.inner.set_tcp_nodelay(true) {
                // macOS sets no option on a connection that has been reset. The first `receive` reports that.
                Err(_) if cfg!(posix) => {}
                set => set?,
            }
        }
        Ok(Some(socket))
    }

    /// This end's TCP address, with IPv4 in its own form.
    pub fn local_address(&self) -> Option<SocketAddr> {
        self.inner.local_addr().ok()?.as_socket().map(canonical)
    }

    /// The other end's TCP address, with IPv4 in its own form.
    pub fn peer_address(&self) -> Option<SocketAddr> {
        self.inner.peer_addr().ok()?.as_socket().map(canonical)
    }

    /// The TCP ports of this end and of the other, or zeros.
    pub fn ports(&self) -> [u16; 2] {
        [self.local_address(), self.peer_address()].map(|address| address.map_or(0, |it| it.port()))
    }

    /// Whether both ends of the TCP connection are on this host.
    pub fn is_within_host(&self) -> bool {
        let ends = self.local_address().zip(self.peer_address());
        ends.is_some_and(|(own, far)| own.ip() == far.ip() || far.ip().is_loopback())
    }

    /// Where both ends are on this host there is no congestion to avoid, and the pacing of a congestion
    /// control such as BBR only lets data leave the cache. Linux lets anyone choose Reno, which has none.
    pub fn skip_pacing_within_host(&self) {
        #[cfg(linux)]
        if self.is_within_host() {
            let _ = self.inner.set_tcp_congestion(b"reno");
        }
    }

    /// Sends as much as fits now, in one system call.
    pub fn send(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let sent = match parts {
            [only] => self.inner.send_with_flags(only, SEND_FLAGS),
            _ => self.inner.send_vectored_with_flags(parts, SEND_FLAGS),
        };
        Ok(ready(sent)?.unwrap_or(0))
    }

    /// Receives what has arrived, which may be nothing. A closed connection is `UnexpectedEof`.
    pub fn receive(&self, into: &mut [u8]) -> io::Result<usize> {
        // SAFETY: the layouts are equal, and the kernel writes only initialised bytes.
        self.receive_uninit(unsafe { &mut *(into as *mut [u8] as *mut [MaybeUninit<u8>]) })
    }

    /// As `receive`, into memory that need not be initialised.
    pub fn receive_uninit(&self, into: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
        match self.inner.recv(into) {
            // Wine ends the stream of a refused connection, and gives the reason only when asked.
            Ok(0) if cfg!(windows) && !into.is_empty() => {
                let refusal =
                    self.inner.take_error()?.filter(|it| it.kind() == io::ErrorKind::ConnectionRefused);
                Err(refusal.unwrap_or_else(closed))
            }
            Ok(0) if !into.is_empty() => Err(closed()),
            // Windows answers so while it connects, and reports a failure only when asked.
            Err(error) if cfg!(windows) && error.kind() == io::ErrorKind::NotConnected => {
                self.inner.take_error()?.map_or(Ok(0), Err)
            }
            other => Ok(ready(other)?.unwrap_or(0)),
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.unwatch();
        #[cfg(unix)]
        {
            self.closing = Some(fork::Postponed::new());
            fork::sockets::forget(std::os::fd::AsRawFd::as_raw_fd(&self.inner));
        }
        // A child that starts during `accept` may inherit the socket, and so keep the connection open.
        #[cfg(windows)]
        if !self.inner.linger().is_ok_and(|linger| linger == Some(Duration::ZERO)) {
            let _ = self.inner.shutdown(std::net::Shutdown::Write);
        }
    }
}

pub(crate) fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed")
}

/// Turns "not yet" from an error into `None`.
pub(crate) fn ready<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// Linux gives the same error if this host has no address to send from, as where IPv6 is turned off. A datagram
/// socket tells the two apart, since it has ports of its own. Connecting one sends nothing.
fn is_out_of_ports(error: &io::Error, to: SocketAddr) -> bool {
    let has_source = || {
        let probe = descriptors::open(|| socket2::Socket::new(Domain::for_address(to), Type::DGRAM, None));
        probe.and_then(|probe| probe.connect(&to.into())).is_ok()
    };
    cfg!(unix) && error.kind() == io::ErrorKind::AddrNotAvailable && has_source()
}

fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

/// Linux leaves a socket so once it has been disconnected, and a send has taken the error.
#[cfg(all(test, unix))]
#[test]
fn a_socket_with_no_connection_does_not_pass_for_an_idle_one() {
    let socket = Socket::open(Domain::IPV4).unwrap();
    assert_eq!(socket.receive(&mut [0]).unwrap_err().kind(), io::ErrorKind::NotConnected);
}

#[cfg(all(test, windows))]
mod tests {
    use std::io::Read;
    use std::net::{TcpListener, TcpStream};
    use std::time::Duration;

    use super::Socket;

    #[test]
    fn a_port_is_taken_if_a_listener_has_it_on_an_overlapping_address() {
        for (first, second) in [("0.0.0.0", "127.0.0.1"), ("127.0.0.1", "0.0.0.0")] {
            let other = TcpListener::bind((first, 0)).unwrap();
            let held = other.local_addr().unwrap();
            let refusal = Socket::listen(std::net::SocketAddr::new(second.parse().unwrap(), held.port()));
            assert_eq!(refusal.unwrap_err().kind(), std::io::ErrorKind::AddrInUse);
            assert!(crate::raw_socket::listeners::all().contains(&held));
        }
        let own = Socket::listen(([0, 0, 0, 0], 0).into()).unwrap();
        assert!(TcpListener::bind(("127.0.0.1", own.local_address().unwrap().port())).is_err());
    }

    #[test]
    fn a_dropped_socket_ends_its_connection_although_a_copy_is_open() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut far = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (near, _) = listener.accept().unwrap();
        let _copy = near.try_clone().unwrap();
        drop(Socket::adopt(near.into()).unwrap());
        far.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        assert_eq!(far.read(&mut [0]).unwrap(), 0);
    }
}
