//! How ranks find each other, and learn which of them share memory.
//!
//! They all call one *rendezvous*, which holds a [`UniqueId`]'s address or the one that a launcher
//! implies. It relays a few rounds in which everyone hears everyone. Then it is gone, and no rank is special.

mod address;
#[cfg(any(test, fuzzing))]
pub mod harness;
mod id;
mod join;
mod launch;
mod locality;

mod rendezvous;
mod roster;
mod torch_store;

pub(crate) use address::RendezvousAddress;
pub use id::UniqueId;
pub(crate) use join::{alone, check_size, join};
pub use launch::Launch;

pub(crate) use roster::{Card, Doors, Roster};

/// Asked during a wait. An error ends it.
pub(crate) type Stop<'a> = &'a dyn Fn() -> Option<crate::Error>;
