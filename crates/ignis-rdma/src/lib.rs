//! RDMA without `unsafe`, and without a card: send, receive, and one-sided read and write.
//!
//! A buffer moves into the queue when it is posted and comes back in its [`Completion`], so no safe
//! program can touch or free memory that a device is using. Memory that peers can reach is only
//! ever copied in and out. Collectives on top of this are left to `ignis-collective`.
//!
//! ```
//! use ignis_rdma::{Access, Adapter, Provider, QueuePairOptions};
//! use std::time::Duration;
//!
//! let timeout = Duration::from_secs(60);
//! let adapter = Adapter::builder().provider(Provider::Soft).address([127, 0, 0, 1].into()).open()?;
//! let cq = adapter.create_completion_queue(256)?;
//! let [client, server] = [(); 2].map(|()| adapter.create_queue_pair(&cq, &cq, QueuePairOptions::default()));
//! let (client, server) = (client?, server?);
//! let region = adapter.register_memory(vec![0u8; 64], Access::LOCAL)?;
//! server.receive(region.buffer(..32)?, 1)?;
//!
//! let listener = adapter.listen(0)?;
//! std::thread::scope(|scope| {
//!     scope.spawn(|| listener.next_request(timeout)?.accept(&server, b""));
//!     adapter.create_connector()?.connect(&client, listener.local_addr(), b"")
//! })?;
//!
//! let mut greeting = region.buffer(32..37)?;
//! greeting.copy_from_slice(b"hello");
//! client.send(greeting, 2)?;
//! let received = cq.wait(timeout)?;
//! assert_eq!((received.id(), received.result()?), (1, 5));
//! assert_eq!(&received.into_buffer().unwrap()[..5], b"hello");
//! # Ok::<(), ignis_rdma::Error>(())
//! ```
//!
//! A task's waker runs on an adapter's thread or inside a call, with no lock held. It may use or drop any
//! object of this crate, but should not block. If it panics, the adapter and other tasks go on.
//!
//! No [`Provider`] has run on an RDMA card yet: `verbs` is tested on Linux's Soft-RoCE.

mod adapter;
#[cfg(doctest)]
mod compile_fail;
mod completion;
mod completion_queue;
mod connect;
mod discovery;
mod error;
mod establish;
mod locks;
mod memory;
pub mod networkdirect;
mod options;
mod port;
mod provider;
mod queue_pair;
mod request;
mod request_table;
mod shared_receive_queue;
mod waiters;
mod work_queue;

pub use adapter::Adapter;
pub use completion::{Completion, CompletionCode, Operation, QueuePairType, Status};
pub use completion_queue::CompletionQueue;
pub use connect::{ConnectionRequest, Connector, Listener};
pub use discovery::{AdapterBuilder, AdapterInfo, Capabilities, Provider};
pub use error::{Error, ErrorKind, NativeCode, Refused, Result};
pub use ignis_memory::PinnedMemory;
pub use memory::{
    Access, Buffer, Buffers, DeviceRegion, Memory, MemoryRegion, RawMemory, RemoteRegion, Span,
};
#[doc(hidden)]
pub use memory::{ForeignRegion, UnforkedMemory};
pub use options::QueuePairOptions;
#[doc(hidden)]
pub use port::PortInfo;
#[doc(hidden)]
pub use provider::networkdirect::admin as nd;
pub use queue_pair::QueuePair;
pub use request::Request;
pub use shared_receive_queue::SharedReceiveQueue;

use locks::{Guard, lock, run_unlocked};
