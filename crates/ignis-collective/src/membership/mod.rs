//! Finds lost ranks and mismatched calls, tells everyone, and agrees on who is left.
//!
//! These are state machines that are handed events and time and do no I/O, so the simulation runs the real code.

#![forbid(unsafe_code)]

mod agreement;
mod contacts;
mod detector;
#[cfg(any(test, fuzzing))]
pub mod harness;
mod loss;
mod message;
mod query;
mod quorum;
#[cfg(test)]
mod simulation;
mod stall;
mod subgroup;
mod survey;
#[cfg(test)]
mod survey_tests;

pub(crate) use agreement::Terms;
pub(crate) use contacts::Absence;
pub(crate) use detector::{Input, Membership, Output};
pub(crate) use message::{Decision, GiveUp, Message};
pub(crate) use stall::Stall;
pub(crate) use subgroup::Subgroup;
