//! Stream sockets that never block, never raise `SIGPIPE`, and are not inherited by children.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::sync::Mutex;

use socket2::{Domain, Type};

use crate::poller::Poller;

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
}

impl Socket {
    pub(crate) fn adopt(socket: socket2::Socket) -> io::Result<Self> {
        #[cfg(unix)]
        crate::fork::sockets::remember(std::os::fd::AsRawFd::as_raw_fd(&socket));
        let socket = Self {
            inner: socket,
            poller: Mutex::new(None),
            #[cfg(windows)]
            has_event: false.into(),
        };
        socket.inner.set_nonblocking(true)?;
        Ok(socket)
    }

    pub(crate) fn open(domain: Domain) -> io::Result<Self> {
        Self::adopt(crate::process::with_room_for_handles(|| {
            socket2::Socket::new(domain, Type::STREAM, None)
        })?)
    }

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
        socket.listen_at(&address.into())
    }

    /// Starts a TCP connection. Its outcome shows in the first `receive`.
    pub fn connect(address: SocketAddr) -> io::Result<Self> {
        let socket = Self::open(Domain::for_address(address))?;
        socket.inner.set_tcp_nodelay(true)?;
        match socket.inner.connect(&address.into()) {
            Err(error) if !is_under_way(&error) => Err(error),
            _ => Ok(socket),
        }
    }

    /// The next waiting connection, if there is one.
    pub fn accept(&self) -> io::Result<Option<Self>> {
        let Some((socket, from)) = ready(crate::process::with_room_for_handles(|| self.inner.accept()))?
        else {
            return Ok(None);
        };
        if from.as_socket().is_some() {
            socket.set_tcp_nodelay(true)?;
        }
        Self::adopt(socket).map(Some)
    }

    /// This end's TCP address, with IPv4 in its own form.
    pub fn local_address(&self) -> Option<SocketAddr> {
        self.inner.local_addr().ok()?.as_socket().map(canonical)
    }

    /// The other end's TCP address, with IPv4 in its own form.
    pub fn peer_address(&self) -> Option<SocketAddr> {
        self.inner.peer_addr().ok()?.as_socket().map(canonical)
    }

    /// Where both ends are on this host there is no congestion to avoid, and the pacing of a congestion
    /// control such as BBR only lets data leave the cache. Linux lets anyone choose Reno, which has none.
    pub fn skip_pacing_within_host(&self) {
        #[cfg(target_os = "linux")]
        if let Some((own, far)) = self.local_address().zip(self.peer_address())
            && (own.ip() == far.ip() || far.ip().is_loopback())
        {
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
            Err(error) if error.kind() == io::ErrorKind::NotConnected => {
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
        crate::fork::sockets::forget(std::os::fd::AsRawFd::as_raw_fd(&self.inner));
        // A child that starts during `accept` may inherit the socket, and so keep the connection open.
        #[cfg(windows)]
        let _ = self.inner.shutdown(std::net::Shutdown::Write);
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

fn is_under_way(error: &io::Error) -> bool {
    #[cfg(unix)]
    return error.raw_os_error() == Some(libc::EINPROGRESS);
    #[cfg(windows)]
    return error.kind() == io::ErrorKind::WouldBlock;
}

fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

#[cfg(all(test, windows))]
mod tests {
    use std::io::Read;
    use std::net::{TcpListener, TcpStream};
    use std::time::Duration;

    use super::Socket;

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
