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

mod bootstrap;
mod buffer;
mod builder;
mod call;
mod communicator;
mod device;
mod driver;
mod engine;
mod error;
#[cfg(any(test, fuzzing))]
pub mod harness;
mod health;
mod journal;
mod layout;
mod link;
mod net;
mod pending;
mod plan;
#[doc(hidden)]
pub mod raw;
mod settings;
mod signature;
mod status;
mod ticket;

pub use bootstrap::UniqueId;
pub use buffer::{Buffer, BufferMut, Buffers, OwnedBuffer, OwnedBuffers};
pub use builder::Builder;
pub use call::{Received, Source};
pub use communicator::{AbortHandle, Communicator, Group, ShrinkOptions, Shrunk};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use ignis_reduce::{DataType, Element, Op};
pub use journal::CallRecord;
pub use link::LinkKind;
pub use pending::{Failed, Pending};
pub use settings::Transport;

/// Memory that peers and devices can reach.
pub mod memory {
    pub use ignis_memory::{Error, PinnedMemory, PinnedPool, Pinning, PooledMemory, Result, SharedMemory};
}

/// GPU memory, sharing it between processes, and collectives on it. See [`Communicator::for_device`].
///
/// The driver is loaded on first use. Without one, every call gives the reason.
pub mod cuda {
    pub use ignis_memory::cuda::{
        Allocation, Copying, Device, DeviceBuffer, DeviceInfo, DriverError, Event, MemoryHandle, Offer,
        Pinned, PinnedBuffer, ReadOnlyBuffer, Refused, Stream, available, device_location, device_rw_access,
        driver_version, load_error, pinned_device_prop, sys,
    };

    pub use crate::device::{
        DeviceBuffers, DeviceCommunicator, DeviceGroup, DeviceInput, DeviceOutput, DevicePath, DeviceSlice,
    };
}

/// Queue pairs, with no `unsafe` and no need for a card.
pub mod rdma {
    pub use ignis_rdma::{
        Access, Adapter, AdapterBuilder, AdapterInfo, Buffer, Buffers, Capabilities, Completion,
        CompletionQueue, ConnectionRequest, Connector, DeviceRegion, Error, ErrorKind, Listener, Memory,
        MemoryRegion, NativeCode, Operation, PinnedMemory, Provider, QueuePair, QueuePairOptions, RawMemory,
        Refused, RemoteRegion, Request, Result, Span, Status,
    };
}

/// The most ranks in one communicator.
const MOST_RANKS: usize = 1 << 16;

/// Locks a mutex whose data stays consistent even if a holder panicked.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
