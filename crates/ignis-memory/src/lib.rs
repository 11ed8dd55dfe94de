//! Memory that devices can reach. Registering it with an RDMA adapter is left to `ignis-rdma`.
//!
//! ```
//! let mut memory = ignis_memory::PinnedMemory::new(4096)?;
//! memory.write(b"hello", 16)?;
//! assert_eq!(memory.read(5, 16)?, b"hello");
//! # Ok::<(), ignis_memory::Error>(())
//! ```

pub mod cuda;
mod error;
mod pinned;
mod pool;
mod registered;
mod shared;

pub use error::{Error, Result};
pub use pinned::{PinnedMemory, Pinning};
pub use pool::{PinnedPool, PooledMemory};
pub use registered::RegisteredMemory;
pub use shared::SharedMemory;

/// Emits a `tracing` event. A subscriber's panic must not leave a destructor or end a background thread.
fn log(event: impl FnOnce()) {
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(event));
}
