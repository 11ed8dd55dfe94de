//! A doorbell is a socket pair. Ringing a pipe whose sleeper has died would raise `SIGPIPE`.

#![forbid(unsafe_code)]

use std::borrow::Borrow;
use std::io;
use std::mem::MaybeUninit;
use std::time::Duration;

use socket2::SockRef;

use super::Watch;
use crate::{Handle, raw_socket};

#[derive(Debug)]
pub struct Event {
    writer: Handle,
    /// Only the process that made the doorbell has this end.
    reader: Option<socket2::Socket>,
}

impl From<Handle> for Event {
    fn from(writer: Handle) -> Self {
        Self { writer, reader: None }
    }
}

impl Borrow<Handle> for Event {
    fn borrow(&self) -> &Handle {
        &self.writer
    }
}

pub fn open() -> io::Result<Event> {
    let (writer, reader) = raw_socket::nonblocking_pair()?;
    Ok(Event { writer: writer.into(), reader: Some(reader) })
}

pub fn ring(writer: &Handle) {
    // This fails only when the socket is full, which is a rung doorbell, or when the sleeper has gone.
    let _ = SockRef::from(writer).send_with_flags(&[0], libc::MSG_NOSIGNAL);
}

/// The limit is rounded up to milliseconds, since macOS has no `ppoll`.
pub fn sleep(doorbell: &Event, watches: &mut [Watch<'_>], limit: Duration) -> bool {
    let sockets = watches.iter().map(|it| raw_socket::Watch::new(&it.socket.inner, it.input, it.output));
    let own = doorbell.reader.iter().map(|reader| raw_socket::Watch::new(reader, true, false));
    let mut polled: Vec<_> = sockets.chain(own).collect();
    raw_socket::wait(&mut polled, Some(limit));
    for (watch, result) in watches.iter_mut().zip(&polled) {
        watch.ready = result.is_ready();
    }
    let rung = doorbell.reader.as_ref().filter(|_| polled[watches.len()].is_ready());
    if let Some(reader) = rung {
        let mut rings = [MaybeUninit::uninit(); 1024];
        while reader.recv(&mut rings).is_ok_and(|count| count == rings.len()) {}
    }
    rung.is_some()
}
