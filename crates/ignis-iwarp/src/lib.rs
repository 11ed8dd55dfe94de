//! iWARP (MPA, DDP and RDMAP) over TCP sockets. Internal to Ignis: not for direct use.
//!
//! This is a software adapter with a hardware-like interface: raw pointers, tokens, queues and
//! callbacks. Making it safe is left to `ignis-rdma`.
//!
//! - `wire` holds the byte formats.
//! - `protocol` is one connection's state. It knows no socket, thread or clock.
//! - `connection` ties that to a socket, `polling` serves the sockets while the application polls,
//!   and `progress` is the thread that serves them otherwise.
//!
//! A [`Callback`] runs exactly once, with no lock of this crate held. It may run on the progress
//! thread or inside any call into this crate, including the one that was given it. It must not block.
//! If it panics, the panic goes no further than the callback.

mod completion;
mod connection;
mod device;
mod error;
mod grants;
mod handshake;
mod listener;
mod memory;
mod polling;
mod progress;
mod protocol;
mod queue_pair;
mod request;
mod shared_receive;
pub mod wire;

pub use completion::{Completion, CompletionQueue, Kind, Notify, Status};
pub use device::Device;
pub use error::{Error, Result};
pub use grants::Access;
pub use handshake::{Params, PeerParams, Port, ReadLimits};
pub use listener::{ConnectionRequest, Listener, Waiter};
pub use memory::{Region, Window};
pub use protocol::harness;
pub use queue_pair::{QueuePair, QueuePairConfig, Receives};
pub use request::{Flags, Remote, Sge};
pub use shared_receive::SharedReceiveQueue;

/// The most entries in a scatter/gather list.
pub const MAX_SGE: usize = 16;
/// The most bytes in an inline request.
pub const MAX_INLINE: usize = 256;
/// The most bytes in one request.
pub const MAX_TRANSFER: usize = 1 << 31;
/// The most requests in a send, receive or shared receive queue.
pub const MAX_QUEUE_DEPTH: usize = 1 << 14;
/// The most entries in a completion queue.
pub const MAX_COMPLETION_DEPTH: usize = 1 << 20;
/// The most Reads under way in one direction. Linux's soft-iWARP stops here too.
pub const MAX_READS: u16 = 128;
/// The most bytes of private data. With enhanced setup's 4 bytes, this is the 256 that Linux allows.
pub const MAX_PRIVATE_DATA: usize = 252;

/// Receives the outcome of something that finishes later.
pub type Callback<T = ()> = Box<dyn FnOnce(Result<T>) + Send>;

/// Callbacks that have their outcomes, and run once no lock is held.
#[derive(Default)]
struct ReadyCallbacks(Vec<Box<dyn FnOnce() + Send>>);

impl ReadyCallbacks {
    fn add<T: Send + 'static>(&mut self, callback: Callback<T>, outcome: Result<T>) {
        self.0.push(Box::new(move || call(callback, outcome)));
    }

    fn succeed_all(&mut self, callbacks: &mut Vec<Callback>) {
        for callback in callbacks.drain(..) {
            self.add(callback, Ok(()));
        }
    }

    fn run(self) {
        for callback in self.0 {
            callback();
        }
    }
}

/// Runs a callback. Its panic must neither end the progress thread nor skip the callbacks behind it.
fn call<T>(callback: Callback<T>, outcome: Result<T>) {
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| callback(outcome)));
}

fn cancel_all<T>(callbacks: impl IntoIterator<Item = Callback<T>>) {
    for callback in callbacks {
        call(callback, Err(Error::Cancelled));
    }
}

/// Ignores poisoning: teardown must still reach the state after a panic, or memory would stay granted.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
