//! What ranks say on the control lane.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::contacts::Absence;
use crate::Error;
use crate::base::error::WireError;
use crate::bootstrap::Card;
use crate::model::recorder::{Entry, FlightRecorder};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    Heartbeat,
    Failed(Failure),
    /// Asks for a report of the calls up to this one.
    Query(u64),
    Report(Report),
    /// The sender makes no more calls.
    Goodbye(Report),
    /// The sender's last message. It has `moved_on` if it lives on in a shrunk communicator.
    Closing {
        moved_on: bool,
    },
    Shrink(Attempt, Ballot),
}

/// Why the communicator has failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub fault: WireError,
    pub gone: Option<(usize, Absence)>,
    /// Calls up to this one are not to blame, so a rank that is still in one may finish it.
    pub spares: u64,
}

impl Failure {
    pub fn new(error: &Error, gone: Option<(usize, Absence)>, spares: u64) -> Self {
        Self { fault: error.into(), gone, spares }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub completed: u64,
    pub latest: Option<Entry>,
    pub calls: Vec<Entry>,
}

impl Report {
    const CALLS: u64 = 32;

    pub fn of(recorder: &FlightRecorder, last: u64) -> Self {
        let calls = &recorder.collectives;
        Self {
            completed: recorder.completed(),
            latest: calls.entries(u64::MAX, 1).pop(),
            calls: calls.entries(last, Self::CALLS),
        }
    }
}

/// Names one shrink of a communicator.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Attempt {
    pub exclude: Vec<usize>,
    /// How many came before it with the same exclusions.
    pub number: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ballot {
    /// A leader asks whether the outcome is known already.
    Poll,
    Vote(Vote),
    Propose(View),
    Accept,
    /// A voter's timeout has passed.
    GiveUp(Duration),
    Decided(Result<View, WireError>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Vote {
    pub completed: u64,
    pub card: Card,
    /// The ranks that the voter knows to be gone.
    pub absences: Vec<(usize, Absence)>,
    /// The last proposal that the voter accepted, and its leader.
    pub accepted: Option<(usize, View)>,
}

/// The outcome of a shrink.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct View {
    /// Old ranks, rising, each with where it listens in the new communicator.
    pub members: Vec<(usize, Card)>,
    pub completed: u64,
}
