//! Finds lost ranks and mismatched calls, tells everyone, and agrees on who is left.
//!
//! These are state machines that are handed events and time and do no I/O, so the simulation runs the real code.

#![forbid(unsafe_code)]

mod agreement;
pub mod contacts;
pub mod detector;
#[cfg(any(test, fuzzing))]
pub mod harness;
pub mod message;
mod query;
#[cfg(test)]
mod simulation;

pub(crate) use agreement::Terms;
pub(crate) use detector::Stall;
