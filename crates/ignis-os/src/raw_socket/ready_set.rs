//! Finding the sockets that have input, at a cost that does not grow with those that have none.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use super::Socket;

/// Sockets under keys. A socket is reported for as long as it has input or has ended, and may be in several sets.
pub struct ReadySet {
    sockets: BTreeMap<usize, Arc<Socket>>,
    selector: sys::Selector,
}

impl ReadySet {
    /// The most keys that one call of [`ready`](Self::ready) gives. The next call goes on with the others.
    pub const BATCH: usize = 64;

    /// An empty set, which holds a descriptor or handle.
    pub fn new() -> io::Result<Self> {
        let selector = crate::descriptors::open_inside(sys::Selector::new)?;
        Ok(Self { sockets: BTreeMap::new(), selector })
    }

    /// Adds a socket, in place of any other under that key.
    pub fn add(&mut self, key: usize, socket: &Arc<Socket>) -> io::Result<()> {
        self.remove(key);
        // SAFETY: the set keeps the socket open until it has removed it.
        unsafe { self.selector.add(socket, key) }?;
        self.sockets.insert(key, socket.clone());
        Ok(())
    }

    /// Removes the socket under `key`, if there is one.
    pub fn remove(&mut self, key: usize) {
        if let Some(socket) = self.sockets.remove(&key) {
            self.selector.remove(&socket);
        }
    }

    /// Fills the start of `keys` with those of ready sockets, and returns how many. It does not block.
    pub fn ready(&mut self, keys: &mut [usize; Self::BATCH]) -> usize {
        self.selector.ready(keys)
    }
}

impl Drop for ReadySet {
    fn drop(&mut self) {
        self.sockets.values().for_each(|socket| self.selector.remove(socket));
    }
}

/// The `polling` crate would make several system calls for each look.
#[cfg(linux)]
mod sys {
    use std::io;
    use std::mem::MaybeUninit;
    use std::os::fd::OwnedFd;

    use rustix::event::{Timespec, epoll};

    use super::ReadySet;

    pub struct Selector(OwnedFd);

    impl Selector {
        pub fn new() -> io::Result<Self> {
            Ok(Self(epoll::create(epoll::CreateFlags::CLOEXEC)?))
        }

        /// # Safety
        /// The socket is removed before it is closed.
        pub unsafe fn add(&self, socket: &socket2::Socket, key: usize) -> io::Result<()> {
            Ok(epoll::add(&self.0, socket, epoll::EventData::new_u64(key as u64), epoll::EventFlags::IN)?)
        }

        pub fn remove(&self, socket: &socket2::Socket) {
            let _ = epoll::delete(&self.0, socket);
        }

        pub fn ready(&mut self, keys: &mut [usize]) -> usize {
            let mut events = [const { MaybeUninit::uninit() }; ReadySet::BATCH];
            let Ok((events, _)) = epoll::wait(&self.0, &mut events, Some(&Timespec::default())) else {
                return 0;
            };
            keys.iter_mut().zip(events).map(|(key, event)| *key = event.data.u64() as usize).count()
        }
    }
}

#[cfg(not(linux))]
mod sys {
    use std::io;
    use std::num::NonZero;
    use std::time::Duration;

    use polling::{Event, Events, PollMode, Poller};

    use super::ReadySet;
    use crate::exit::other_threads_have_ended;

    pub struct Selector(Poller, Events);

    impl Selector {
        pub fn new() -> io::Result<Self> {
            Ok(Self(Poller::new()?, Events::with_capacity(const { NonZero::new(ReadySet::BATCH).unwrap() })))
        }

        /// # Safety
        /// The socket is removed before it is closed.
        pub unsafe fn add(&self, socket: &socket2::Socket, key: usize) -> io::Result<()> {
            // SAFETY: the caller removes the socket before it is closed.
            unsafe { self.0.add_with_mode(socket, Event::readable(key), PollMode::Level) }
        }

        pub fn remove(&self, socket: &socket2::Socket) {
            // An exit may have ended a thread inside the poller's locks.
            if !other_threads_have_ended() {
                let _ = self.0.delete(socket);
            }
        }

        pub fn ready(&mut self, keys: &mut [usize]) -> usize {
            self.1.clear();
            let _ = self.0.wait(&mut self.1, Some(Duration::ZERO));
            keys.iter_mut().zip(self.1.iter()).map(|(key, event)| *key = event.key).count()
        }
    }
}
