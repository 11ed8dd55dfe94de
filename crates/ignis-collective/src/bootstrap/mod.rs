//! How ranks find each other, and learn which of them share memory.
//!
//! They all dial one *rendezvous*, which holds a [`UniqueId`]'s address or the one that a launcher
//! implies. It relays a few rounds in each of which every rank gets every rank's payload. Then it is gone,
//! and no rank is special. The result is a roster, and the port that this rank has reserved for the communicator.

mod address;
mod client;
#[cfg(any(test, fuzzing))]
pub mod harness;
mod id;
mod join;
mod launch;
mod locality;

mod rendezvous;

mod torch_store;

pub(crate) use address::RendezvousAddress;
pub use id::UniqueId;
pub(crate) use join::{alone, check_size, join};
pub use launch::Launch;

/// Asked during a wait. An error ends it.
pub(crate) type Stop<'a> = &'a dyn Fn() -> Option<crate::Error>;
