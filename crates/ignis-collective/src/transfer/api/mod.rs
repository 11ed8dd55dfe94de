//! The public, typed API of transfers.

mod agent;
mod memory;
mod region;
mod transfer;

pub use self::agent::{Agent, RemoteRegion};
pub use self::memory::{HostMemory, HostMemoryMut, Memory, RawMemory};
pub use self::region::{Region, Taken, TakenBuffer, View};
pub use self::transfer::Transfer;
