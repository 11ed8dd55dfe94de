//! Waiting for many sockets at a cost that does not grow with their number.

use std::io;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use polling::{Event, Events};

use crate::doorbell::Watch;
use crate::exit::other_threads_have_ended;
use crate::limits::Limit;
use crate::socket::Socket;

/// Reports sockets that have become ready, by the keys that they were watched under.
#[derive(Clone, Debug)]
pub struct Poller(Arc<polling::Poller>, #[cfg(posix)] crate::fork::Generation);

impl Poller {
    /// A poller that watches nothing.
    pub fn new() -> io::Result<Self> {
        let poller = Arc::new(crate::descriptors::open_inside(polling::Poller::new)?);
        Ok(Self(
            poller,
            #[cfg(posix)]
            crate::fork::Generation::current(),
        ))
    }

    /// Reports `key` once, when the socket is ready. A socket is watched by only one poller.
    pub fn watch(&self, watch: &Watch<'_>, key: usize) -> io::Result<()> {
        // An exit may have ended a thread inside the poller's locks, and nobody will wait on it again.
        if other_threads_have_ended() {
            return Ok(());
        }
        let (socket, event) = (watch.socket, Event::new(key, watch.input, watch.output));
        let mut poller = socket.poller.lock().unwrap_or_else(PoisonError::into_inner);
        if poller.is_some() {
            return self.0.modify(&socket.inner, event);
        }
        // SAFETY: the socket records this poller below, and removes itself from it before it closes.
        unsafe { self.0.add(&socket.inner, event) }.map_err(|error| match error.kind() {
            io::ErrorKind::StorageFull => Limit::Watches.caused(error),
            _ => error,
        })?;
        *poller = Some(self.clone());
        Ok(())
    }

    /// Ends the current or the next [`wait`](Self::wait), from any thread.
    pub fn notify(&self) {
        // This fails only when a notification is already waiting.
        let _ = self.0.notify();
    }

    /// Sleeps until a socket is ready or `limit` passes, and returns the keys. It may return early.
    pub fn wait(&self, limit: Duration) -> Vec<usize> {
        const LONGEST: Duration = Duration::from_secs(3600);
        let mut events = Events::new();
        let _ = self.0.wait(&mut events, Some(limit.min(LONGEST)));
        events.iter().map(|event| event.key).collect()
    }
}

/// A forked child does not get a kqueue, so closing its number there could close another file.
#[cfg(posix)]
impl Drop for Poller {
    fn drop(&mut self) {
        if self.1.is_inherited() {
            std::mem::forget(Arc::clone(&self.0));
        }
    }
}

impl Socket {
    /// Removes the socket from its poller, if it has one.
    pub fn unwatch(&self) {
        if !other_threads_have_ended()
            && let Some(poller) = self.poller.lock().unwrap_or_else(PoisonError::into_inner).take()
        {
            let _ = poller.0.delete(&self.inner);
        }
    }
}
