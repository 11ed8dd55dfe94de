//! What ranks say to each other about their communicator.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::contacts::{Absence, Doubt};
use super::subgroup::{Subgroup, SubgroupStep};
use super::survey::Coverage;
use crate::Error;
use crate::base::error::WireError;
use crate::model::recorder::{Entry, FlightRecorder};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// The first message to a new contact, if there is nothing else to say. It makes the contact answer.
    Hello,
    /// The sender has given the receiver up, and takes it for this. The receiver gives the sender up in return.
    Ignoring(Absence),
    /// Asks for a `Pong` with the same time, which is the sender's. Even a rank that is ignored gets one.
    Ping(Duration),
    Pong(Duration),
    /// Passed on to all ranks, so that it outlives the rank that found the reason.
    Doubt(Doubt),
    Failed(Failure),
    /// Asks for a report of the calls up to this one.
    Query(u64),
    Report(Report),
    /// Asks how many ranks the receiver knows to have completed this call, and to find out about more.
    Survey(u64),
    Covered(u64, Coverage, Report),
    /// The sender makes no more calls. The number is the last call that it knows all ranks to have completed.
    Goodbye(Report, u64),
    /// The sender's last message. It has `moved_on` if it lives on in a shrunk communicator.
    Closing {
        moved_on: bool,
    },
    Shrink(Attempt, Ballot),
    Subgroup(Subgroup, SubgroupStep),
}

/// Why the communicator has failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub fault: WireError,
    pub gone: Option<(usize, Absence)>,
    /// Calls up to this one are not to blame, so a rank that is still in one may finish it.
    pub last_allowed: u64,
}

impl Failure {
    pub fn new(error: &Error, gone: Option<(usize, Absence)>, last_allowed: u64) -> Self {
        Self { fault: error.into(), gone, last_allowed }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub completed: u64,
    pub latest: Option<Entry>,
    pub calls: Vec<Entry>,
    /// How long ago the sender's data last moved.
    pub idle: Duration,
}

impl Report {
    const CALLS: u64 = 32;

    pub fn of(recorder: &FlightRecorder, last: u64) -> Self {
        let calls = &recorder.collectives;
        Self {
            completed: recorder.completed(),
            latest: calls.entries(u64::MAX, 1).pop(),
            calls: calls.entries(last, Self::CALLS),
            idle: recorder.idle(),
        }
    }
}

/// Why a rank stops waiting for a shrink or a subgroup.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum GiveUp {
    TimedOut(Duration),
    /// Its user has interrupted or aborted it.
    Aborted,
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
    /// With the number of the leader's round, which the answer repeats.
    Request(u32, Request),
    /// Answers a check, with the absent ranks that the voter has reached.
    Checked(u32, View, Vec<usize>),
    Accept(u32),
    /// The sender has found no majority, and takes no more part. Others may still find one.
    Abstain,
    GiveUp(GiveUp),
    Decided(Result<Decision, WireError>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Vote {
    pub completed: u64,
    pub port: u32,
    pub view: View,
    /// The last proposal that the voter accepted, and its leader.
    pub accepted: Option<(usize, Decision)>,
}

/// What a voter knows of the ranks that are gone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct View {
    pub absences: Vec<(usize, Absence)>,
    pub doubt: Doubt,
}

/// What a leader asks of its voters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// The ranks that are neither voters nor excluded.
    pub absent: Vec<(usize, Absence)>,
    /// With no proposal, it is a check: the voters try to reach the absent ranks.
    pub proposal: Option<Decision>,
}

/// The outcome of a shrink.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    /// Old ranks, rising, each with its port in the new communicator.
    pub members: Vec<(usize, u32)>,
    pub completed: u64,
}
