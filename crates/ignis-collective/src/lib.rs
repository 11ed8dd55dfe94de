//! All-reduce and its kin, between processes or threads, over shared memory, TCP and RDMA.
//!
//! Every rank holds a [`Communicator`] and makes the same calls in the same order. A call that does
//! not match its peers', or whose peer is gone, is an [`Error`] that names the ranks; it never hangs.
//!
//! ```
//! use ignis::{Communicator, Op};
//!
//! // Under `ignis run`, torchrun, Slurm or mpirun, each process calls `Communicator::from_env()`.
//! let ranks = Communicator::local(4)?;
//! std::thread::scope(|scope| {
//!     for mut comm in ranks {
//!         scope.spawn(move || {
//!             let mut gradients = vec![comm.rank() as f32; 1000];
//!             comm.all_reduce(&mut gradients, Op::Avg).unwrap();
//!             assert_eq!(gradients[0], 1.5);
//!         });
//!     }
//! });
//! # Ok::<(), ignis::Error>(())
//! ```

// The layers, lowest first. Each imports only from those listed before it, and `.ci/lint` checks that.

mod base;

mod model;

mod net;

mod transport;

mod endpoint;

mod algorithm;

mod membership;

mod bootstrap;

mod status;

mod runtime;

mod gpu;

pub mod transfer;

#[doc(hidden)]
pub mod dynamic;

mod api;

#[cfg(any(test, fuzzing))]
pub mod harness;
#[doc(hidden)]
pub mod raw;

pub use api::buffer::{Buffer, BufferMut, Buffers, Data, DataMut, OwnedBuffer, OwnedBuffers, OwnedData};
pub use api::builder::Builder;
pub use api::communicator::{AbortHandle, Communicator, Shrunk};
pub use api::messages::Group;
pub use api::pending::Pending;
pub use api::receiving::Receiving;
pub use api::scope::{Scope, Scoped};
pub use api::waiting::{InFlight, wait_any};
pub use base::error::{Error, ErrorKind, Result};
pub use base::failed::Failed;
use base::lock;
pub use bootstrap::UniqueId;
pub use half::{bf16, f16};
pub use ignis_reduce::{DataType, Element, Located, Op, Plain};
pub use model::compression::Compression;
pub use model::message::{Received, Source, Tag};
pub use model::recorder::CallRecord;
pub use num_complex::Complex;
pub use runtime::ShrinkOptions;
pub use transport::kind::{LinkKind, Transport};

/// Memory that peers and devices can reach.
pub mod memory {
    pub use ignis_memory::{
        Error, PinnedMemory, PinnedPool, Pinning, PooledMemory, RegisteredMemory, Result, SharedMemory,
    };

    pub use crate::api::typed_memory::TypedMemory;
}

/// GPU memory, sharing it between processes, and collectives on it. See [`Communicator::for_device`].
///
/// The driver is loaded on first use. Without one, every call gives the reason.
pub mod cuda {
    pub use ignis_memory::cuda::{
        Allocation, Copying, DRIVER_LIBRARY, Device, DeviceBuffer, DeviceInfo, DriverError, Event,
        MemoryHandle, Offer, Pinned, PinnedBuffer, ReadOnlyBuffer, Refused, Stream, available,
        device_location, device_rw_access, driver_version, load_error, pinned_device_prop, sys,
    };

    pub use crate::api::device_buffer::{DeviceBuffers, DeviceInput, DeviceOutput, DeviceSlice};
    pub use crate::api::device_communicator::{DeviceCommunicator, DeviceGroup};
    pub use crate::gpu::{DevicePath, OnFailure, Waiting};
}

/// Queue pairs, with no `unsafe` and no need for a card.
///
/// An [`Adapter`](rdma::Adapter) registers memory and makes queue pairs, which send, receive, and read or write a
/// peer's memory. A buffer moves into the queue when it is posted, and comes back in its
/// [`Completion`](rdma::Completion). Here a client reads a server's memory, on the software provider.
///
/// ```
/// use ignis::rdma::{Access, Adapter, Provider, QueuePairOptions, RemoteRegion};
/// use std::time::Duration;
///
/// let timeout = Duration::from_secs(60);
/// // The two ends would usually be on different hosts, each with an adapter of its own.
/// let adapter = Adapter::builder().provider(Provider::Soft).address([127, 0, 0, 1].into()).open()?;
/// let completions = adapter.create_completion_queue(16)?;
/// let server = adapter.create_queue_pair(&completions, &completions, QueuePairOptions::default())?;
/// let client = adapter.create_queue_pair(&completions, &completions, QueuePairOptions::default())?;
///
/// // The server's answer to the connection says where its region is.
/// let weights = adapter.register_memory(vec![7u8; 4096], Access::REMOTE_READ)?;
/// let (listener, offer) = (adapter.listen(0)?, weights.remote()?.to_bytes());
/// let answer = std::thread::scope(|scope| {
///     scope.spawn(|| listener.next_request(timeout)?.accept(&server, &offer));
///     adapter.create_connector()?.connect(&client, listener.local_addr(), b"")
/// })?;
///
/// let copy = adapter.register_memory(vec![0u8; 4096], Access::LOCAL)?;
/// client.read(copy.buffer(..)?, RemoteRegion::from_bytes(&answer)?, 0)?;
/// completions.wait(timeout)?.result()?;
/// assert_eq!(copy.deregister()?, [7; 4096]);
/// # Ok::<(), ignis::rdma::Error>(())
/// ```
pub mod rdma {
    pub use ignis_rdma::{
        Access, Adapter, AdapterBuilder, AdapterInfo, Buffer, Buffers, Capabilities, Completion,
        CompletionCode, CompletionQueue, ConnectionRequest, Connector, DeviceRegion, Error, ErrorKind,
        Listener, Memory, MemoryRegion, NativeCode, Operation, PinnedMemory, Provider, QueuePair,
        QueuePairOptions, QueuePairType, RawMemory, Refused, RemoteRegion, Request, Result,
        SharedReceiveQueue, Span, Status, networkdirect,
    };
}
