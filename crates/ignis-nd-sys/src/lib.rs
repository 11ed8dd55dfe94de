//! The NetworkDirect SPI v2 ABI. Internal to Ignis: not for direct use.
//!
//! Both sides of the interface are built on this: the `networkdirect` provider of `ignis-rdma`
//! calls it, and `ignis-nd-provider` implements it. Names follow Microsoft's `ndspi.h` and `nddef.h`,
//! whose documentation applies. Only the interfaces need Windows.

mod address;
#[cfg(windows)]
mod interfaces;
mod status;
mod types;

pub use address::Sockaddr;
#[cfg(windows)]
pub use interfaces::*;
pub use status::Status;
pub use types::*;

/// The id of `ignis_nd_provider.dll` in the Winsock catalog.
pub const IGNIS_PROVIDER_ID: u128 = 0x6f1d3c52_8b47_4e0a_9d26_49474e495332;
