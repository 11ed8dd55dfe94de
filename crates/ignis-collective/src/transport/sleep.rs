//! How a thread sleeps until one of its links can move.

#![forbid(unsafe_code)]

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::task::Wake;
use std::time::Duration;

use ignis_os::doorbell::{Doorbell, Watch};
use ignis_os::socket::Socket;

use super::Direction;

/// A doorbell for one sleeping thread at a time. Peers on this host are given it once, and then know it by its id.
pub(crate) struct Sleeper {
    /// Unique in this process, and never 0.
    pub id: u32,
    pub doorbell: Doorbell,
}

impl Sleeper {
    pub fn new() -> io::Result<Arc<Self>> {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        Ok(Arc::new(Self { id: NEXT.fetch_add(1, Relaxed), doorbell: Doorbell::new()? }))
    }

    /// Sleeps until the doorbell rings, a socket is ready or the limit passes. Returns false only for the last.
    pub fn sleep(&self, wait: &WaitSet) -> bool {
        let mut sockets: Vec<_> =
            wait.sockets.iter().map(|(socket, direction)| (&**socket, *direction)).collect();
        // Many links may wait on one socket, which must be listed once.
        sockets.sort_unstable_by_key(|&(socket, _)| std::ptr::from_ref(socket));
        let groups = sockets.chunk_by(|one, other| std::ptr::eq(one.0, other.0));
        let mut watches: Vec<_> = groups
            .map(|group| {
                let wants = |direction| group.iter().any(|entry| entry.1 == direction);
                Watch::new(group[0].0, wants(Direction::Receive), wants(Direction::Send))
            })
            .collect();
        self.doorbell.sleep(&mut watches, wait.limit) || watches.iter().any(|watch| watch.ready)
    }
}

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.doorbell.ring();
    }
}

/// What ends a sleep, beside the doorbell.
pub(crate) struct WaitSet {
    pub sockets: Vec<(Arc<Socket>, Direction)>,
    pub limit: Duration,
}

impl WaitSet {
    pub fn new(limit: Duration) -> Self {
        Self { sockets: Vec::new(), limit }
    }

    pub fn at_most(&mut self, limit: Duration) {
        self.limit = self.limit.min(limit);
    }
}
