//! How ranks find each other, and learn which of them share memory.
//!
//! They all dial one *rendezvous*, which holds a [`UniqueId`]'s address or the one that a launcher
//! implies. It holds a few rounds, in each of which every rank contributes a payload and gets an answer. Then it is
//! gone, and no rank is special. The result is a roster, and the port that this rank has reserved for the communicator.

mod address;
mod client;
mod connection;
mod contact;
mod dialer;
#[cfg(any(test, fuzzing))]
pub mod harness;
mod holder;
mod id;
mod join;
mod launch;
mod locality;
mod lookup;
mod protocol;
mod quota;
mod rendezvous;
mod rounds;
#[cfg(test)]
mod rounds_tests;
mod routes;
mod session;
mod table;
mod torch_store;

use std::sync::{Arc, Mutex};

pub(crate) use address::RendezvousAddress;
pub(crate) use client::{Client, Outcome};
pub use id::UniqueId;
pub(crate) use join::{alone, check_secret, check_size, withdraw, withdraw_from_launch};
pub use launch::Launch;

/// Asked during a wait. An error ends it.
pub(crate) type Stop<'a> = &'a dyn Fn() -> Option<crate::Error>;

/// A rank that wants to join.
pub(crate) struct Applicant<'a, 'lease> {
    pub rank: usize,
    pub size: usize,
    pub is_encrypted: bool,
    pub stop: Stop<'a>,
    /// The endpoint thread, which sends the rank's heartbeats while its own thread is busy.
    pub lease: Option<&'lease crate::endpoint::Lease>,
    /// Gets the first of the ranks that the rendezvous waits for.
    pub awaited: Arc<Mutex<Vec<usize>>>,
}

impl Launch {
    /// What is the same on all ranks of a launched job, and tells it from others on their host.
    pub(crate) fn identity(&self) -> impl serde::Serialize {
        (&self.job, self.port)
    }
}
