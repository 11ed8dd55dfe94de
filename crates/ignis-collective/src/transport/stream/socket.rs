//! The byte stream of a TCP connection.

#![forbid(unsafe_code)]

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::task::Waker;

use ignis_os::socket::Socket;

use super::Stream;
use super::encrypted::Encrypted;
use crate::net::Channel;
use crate::transport::{Direction, WaitSet};

/// Turns a channel that has no more messages to carry into a stream. The socket is for asking about its state.
pub fn over(channel: Channel) -> (Box<dyn Stream>, Arc<Socket>) {
    channel.socket.skip_pacing_within_host();
    let (socket, encryption) = channel.into_parts();
    let socket = Arc::new(socket);
    match encryption {
        Some((records, unsent)) => (Box::new(Encrypted::new(Arc::clone(&socket), records, unsent)), socket),
        None => (Box::new(Arc::clone(&socket)), socket),
    }
}

impl Stream for Arc<Socket> {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        fn send_joined<const ROOM: usize>(socket: &Socket, parts: &[IoSlice<'_>]) -> io::Result<usize> {
            let mut joined = [0; ROOM];
            let bytes = io::Write::write_vectored(&mut &mut joined[..], parts)?;
            socket.send(&[IoSlice::new(&joined[..bytes])])
        }
        // Joining short parts here costs less than having the kernel gather them.
        match parts.iter().map(|part| part.len()).sum::<usize>() {
            ..=192 => send_joined::<192>(self, parts),
            193..=1280 => send_joined::<1280>(self, parts),
            _ => self.send(parts),
        }
    }

    fn read(&mut self, into: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
        self.receive_uninit(into)
    }

    fn arm(&mut self, direction: Direction, _: &Waker, wait: &mut WaitSet) {
        wait.sockets.push((Arc::clone(self), direction));
    }

    fn unacknowledged(&mut self) -> Option<u64> {
        // Windows does not count what it has yet to send, and discards that when the process exits.
        Socket::unacknowledged(self).filter(|_| !cfg!(windows)).map(|bytes| bytes as u64)
    }
}
