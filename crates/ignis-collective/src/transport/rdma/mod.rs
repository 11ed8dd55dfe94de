//! Messages over an RDMA queue pair, on any provider. All memory is registered when the link opens.
//!
//! A small payload travels in a send, between bounce buffers. A large one is copied to a staging
//! ring in chunks; each is written to the same place in the peer's ring, and announced by a send.
//! So data lands without the receiver's help, and a sender that has handed it over may leave.
//!
//! A send that finds no receive is fatal, so the sender holds *credits*: one for each of the peer's
//! bounce buffers, and one for each byte of its ring. They come back on every send in the other
//! direction, or in a send of their own once enough are owed.

mod adapter;
mod connect;
mod notice;
mod stream;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::{Arc, Mutex, Once, Weak};
use std::task::{Wake, Waker};

use ignis_os::doorbell::Doorbell;
use ignis_os::fork::Generation;

pub(crate) use self::adapter::{Fabric, Options};
pub(crate) use self::connect::Opening;
use self::stream::Stream;
use super::{Carrier, Cursor, Header, View, ZeroCopy};
use crate::lock;

/// A kernel delivers what an exiting process has given to TCP. Nobody does that for RDMA.
static OPEN: Mutex<Vec<(Generation, Weak<Mutex<Stream>>)>> = Mutex::new(Vec::new());

extern "C" fn deliver_before_exit() {
    // Other threads may have been ended while they held these locks.
    let Ok(open) = OPEN.try_lock() else { return };

    for stream in open.iter().filter(|(made, _)| !made.is_inherited()).filter_map(|(_, it)| it.upgrade()) {
        if let Ok(mut stream) = stream.try_lock() {
            stream.deliver();
        }
    }
}

struct Rdma {
    /// Contended only at exit.
    stream: Arc<Mutex<Stream>>,
    waker: Waker,
    generation: Generation,
}

struct Ringer(Doorbell);

impl Wake for Ringer {
    fn wake(self: Arc<Self>) {
        self.0.ring();
    }
}

impl Rdma {
    /// `doorbell` is what this rank's engine sleeps on.
    fn new(stream: Stream, doorbell: Doorbell) -> Self {
        static AT_EXIT: Once = Once::new();
        AT_EXIT.call_once(|| ignis_os::process::at_exit(deliver_before_exit));
        let (stream, generation) = (Arc::new(Mutex::new(stream)), Generation::current());
        let mut open = lock(&OPEN);
        open.retain(|(_, other)| other.strong_count() > 0);
        open.push((generation, Arc::downgrade(&stream)));
        Self { stream, waker: Arc::new(Ringer(doorbell)).into(), generation }
    }
}

impl Carrier for Rdma {
    fn send(&mut self, header: &Header, payload: &[u8], _: ZeroCopy, cursor: &mut Cursor) -> io::Result<()> {
        lock(&self.stream).send(header, payload, cursor)
    }

    fn header(&mut self) -> io::Result<Option<Header>> {
        lock(&self.stream).header()
    }

    fn borrow(&mut self, least: usize, left: usize) -> io::Result<View> {
        lock(&self.stream).borrow(least, left)
    }

    fn release(&mut self, bytes: usize) -> io::Result<()> {
        lock(&self.stream).release(bytes);
        Ok(())
    }

    fn set_asleep(&mut self, asleep: bool) {
        if asleep {
            lock(&self.stream).wake_on_news(&self.waker);
        }
    }
}

impl Drop for Rdma {
    fn drop(&mut self) {
        if !self.generation.is_inherited() {
            lock(&self.stream).deliver();
        }
    }
}
