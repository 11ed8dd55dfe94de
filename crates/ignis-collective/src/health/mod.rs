//! Finds lost ranks and mismatched calls, tells everyone, and agrees on who is left.
//!
//! `membership` and `agreement` are state machines that are handed events and time. `post` connects one
//! of them to sockets, and `thread` serves every post of the process. The engine sees only a [`Node`].

mod agreement;
mod contacts;
mod desk;
#[cfg(any(test, fuzzing))]
pub mod harness;
mod lookout;
mod membership;
mod message;
mod node;
mod portrait;
mod post;
mod rdma;
#[cfg(test)]
mod simulation;
mod station;
mod survey;
mod thread;

pub(crate) use agreement::Terms;
pub(crate) use membership::Stall;
pub(crate) use node::Node;
pub(crate) use station::Station;
pub use thread::say_goodbye;

/// What a connection between two ranks is for. Each has its own, so that none waits behind another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lane {
    Collectives,
    Messages,
    Control,
}
