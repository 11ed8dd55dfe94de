//! One simulated process: a real membership, under a program that makes a few calls and shrinks if one fails.

use std::time::Duration;

use super::work::Work;
use super::{HEARTBEAT, PEER_TIMEOUT};
use crate::membership::detector::{Input, Membership, Output};
use crate::membership::message::Decision;
use crate::membership::{Stall, Terms};
use crate::model::recorder::FlightRecorder;
use crate::model::signature::Signature;
use crate::{Error, Result};

pub const CALLS: u64 = 2;
const BETWEEN_CALLS: Duration = Duration::from_millis(30);
const STALLED_AFTER: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub enum Phase {
    Joining,
    /// Until the next call.
    Computing(Duration),
    /// With when it counts as stalled.
    Calling(Duration),
    Idle,
    /// Until it calls shrink.
    Failed(Duration),
    Shrinking,
    Done(Result<Decision>),
}

pub struct Rank {
    pub membership: Membership,
    pub recorder: FlightRecorder,
    pub work: Work,
    pub phase: Phase,
    pub error: Option<Error>,
    pub inbox: Vec<Input>,
    /// How long its program takes to call shrink.
    delay: Duration,
    stall: Option<Stall>,
}

impl Rank {
    pub fn new(rank: usize, size: usize, work: Work, delay: Duration) -> Self {
        let mut membership = Membership::new(rank, size, PEER_TIMEOUT, HEARTBEAT);
        membership.remote_addresses = Box::new(|peer| Some(format!("host{peer}:1")));
        membership.start(Duration::ZERO);
        let (recorder, phase) = (FlightRecorder::new(), Phase::Joining);
        Self { membership, recorder, work, phase, error: None, inbox: Vec::new(), delay, stall: None }
    }

    /// Takes a turn, and adds the ranks that get data to `sends`. Returns when the next is due.
    pub fn turn(&mut self, now: Duration, sends: &mut Vec<usize>) -> Duration {
        self.run_program(now, sends);
        for input in self.inbox.drain(..) {
            self.membership.handle(input, now, &self.recorder);
        }
        let wake = self.membership.advance(now, &self.recorder);
        for output in std::mem::take(&mut self.membership.outputs) {
            match output {
                Output::Ready if matches!(self.phase, Phase::Joining) => self.phase = Phase::Computing(now),
                Output::Failed(error, _) => {
                    (self.phase, self.error) = (Phase::Failed(now + self.delay), Some(error))
                }
                Output::Shrunk(outcome) => self.phase = Phase::Done(outcome),
                Output::Diagnosis(error) => {
                    let size = self.membership.contacts.size;
                    if self.stall.as_ref().is_some_and(|stall| stall.waits_for(error.ranks(), size)) {
                        self.inbox.push(Input::Failed(error));
                    }
                }
                Output::LateMismatch(error) => panic!("the ranks make the same calls: {error}"),
                Output::Ready | Output::Verified | Output::Unopened(_) | Output::Subgroup(..) => {}
            }
        }
        match self.phase {
            _ if !self.inbox.is_empty() => now,
            Phase::Computing(due) | Phase::Failed(due) => wake.min(due),
            Phase::Calling(due) if due > now => wake.min(due),
            _ => wake,
        }
    }

    fn run_program(&mut self, now: Duration, sends: &mut Vec<usize>) {
        if matches!(self.phase, Phase::Computing(due) if due <= now) {
            self.recorder.collectives.enter(Signature::default());
            self.phase = Phase::Calling(now + STALLED_AFTER);
        }
        let (call, mut stall) = (self.recorder.collectives.entered(), None);
        match self.phase {
            Phase::Calling(_) if self.work.advance(sends) => {
                self.recorder.complete(call);
                self.phase = if call < CALLS { Phase::Computing(now + BETWEEN_CALLS) } else { Phase::Idle };
            }
            Phase::Calling(due) if due <= now => {
                stall = Some(Stall { call: Some(call), peers: self.work.awaited.clone(), ..Stall::default() })
            }
            Phase::Failed(due) if due <= now => {
                self.inbox.push(Input::Shrink(Terms::default(), 0));
                self.phase = Phase::Shrinking;
            }
            _ => {}
        }
        if stall != self.stall {
            self.stall = stall.clone();
            self.inbox.push(Input::Stalled(stall));
        }
    }
}
