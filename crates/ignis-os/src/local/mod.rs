//! Connections between processes of one host, found by name, that can carry handles.
//!
//! A name is free as soon as its listener has gone. On Linux names are abstract Unix sockets, so each network
//! namespace has its own. On Windows an owner-only section holds a loopback port. On macOS they are socket files, and
//! each user has their own.

#[cfg(posix)]
mod folder;
#[cfg_attr(linux, path = "linux.rs")]
#[cfg_attr(posix, path = "posix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod sys;
#[cfg(unix)]
mod unix;

use std::io;

#[cfg(posix)]
pub(crate) use sys::{release_names_at_exit, remove_stale_names};

use crate::Handle;
use crate::liveness::LivenessWatch;
use crate::process::Process;
use crate::socket::Socket;

/// The most handles in one [`HandleMessage`].
pub const MOST_HANDLES: usize = 4;

/// Known only to the listener's user, where the system cannot tell who connected. Otherwise zero.
pub type Cookie = [u8; 16];

/// Holds a name, and accepts connections to it.
#[derive(Debug)]
pub struct Listener {
    /// This is dropped first. Once the socket has closed, another process may take the name.
    _name: sys::Name,
    socket: Socket,
    cookie: Cookie,
}

impl Listener {
    /// Takes a name of at most 64 bytes. One that is held gives `AddrInUse`.
    pub fn bind(name: &str) -> io::Result<Self> {
        sys::bind(name)
    }

    /// The socket to watch and accept on.
    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// What [`connect`] tells those who may open this name.
    pub fn cookie(&self) -> Cookie {
        self.cookie
    }
}

/// Connects to a name. One that nobody holds gives `ConnectionRefused`.
pub fn connect(name: &str) -> io::Result<(Socket, Cookie)> {
    sys::connect(name)
}

/// Follows the process that holds a name, where its sockets could outlive it.
pub fn watch_listener(name: &str) -> Option<LivenessWatch> {
    sys::watch_listener(name)
}

/// The process ids `N` for which a name `{prefix}N` may be held.
pub fn numbered_names(prefix: &str) -> io::Result<Vec<u32>> {
    sys::numbered_names(prefix)
}

/// Whether the system says that the other end belongs to a different user.
pub fn is_other_user(socket: &Socket) -> bool {
    sys::is_other_user(socket)
}

/// The process at the other end. `claimed_id` is its own word, used only where the system has none.
pub fn peer(socket: &Socket, claimed_id: u32) -> io::Result<Process> {
    Process::open(sys::peer_id(socket)?.unwrap_or(claimed_id))
}

/// The process at the other end of a Unix socket that this one inherited, if that is what `descriptor` is.
pub fn inherited_peer_id(descriptor: i32) -> Option<u32> {
    sys::inherited_peer_id(descriptor)
}

/// Two numbers and some handles, sent as one unit.
#[derive(Debug)]
pub struct HandleMessage {
    /// Whatever the sender says about the handles.
    pub words: [u64; 2],
    /// The receiver's own copies.
    pub handles: Vec<Handle>,
}

/// Sends a [`HandleMessage`] to `peer`, whole or not at all. A full socket gives `WouldBlock`.
pub fn send_handles(socket: &Socket, peer: &Process, words: [u64; 2], handles: &[&Handle]) -> io::Result<()> {
    assert!(handles.len() <= MOST_HANDLES);
    sys::send_handles(socket, peer, words, handles)
}

/// The next message, if it has arrived. Call it only on a connection whose peer is trusted.
pub fn receive_handles(socket: &Socket) -> io::Result<Option<HandleMessage>> {
    sys::receive_handles(socket)
}

fn to_bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn word_at(bytes: &[u8], index: usize) -> u64 {
    u64::from_le_bytes(bytes.as_chunks().0[index])
}
