//! The failure detector: what one rank knows of its communicator's health.

use std::collections::BTreeMap;
use std::time::Duration;

use super::agreement::{Agreement, Terms};
use super::contacts::{Absence, Contacts, Doubt};
use super::message::{Attempt, Decision, Failure, GiveUp, Message, Report, View, Vote};
use super::query::{ProgressQuery, compare};
use super::stall::{Stall, StallInquiry};
use super::subgroup::{Subgroup, Subgroups};
use super::survey::Surveys;

use crate::model::recorder::FlightRecorder;
use crate::net::SilenceLimits;
use crate::{Error, ErrorKind, Result};

/// A rank that has failed may leave before its reason arrives here by way of others. So a departure
/// that gives no reason is blamed only after this.
pub(super) const GRACE: Duration = Duration::from_millis(200);
pub enum Input {
    Message(usize, Message),
    /// Something came from the rank's process at this time, if only a heartbeat.
    Heard(usize, Duration),
    /// The rank's host answered at this time.
    HostAnswered(usize, Duration),
    /// The rank's host has taken a connection, but its process has not answered within the limits.
    Unresponsive(usize),
    /// There is evidence that the rank's port has closed or its process has ended. A broken connection is none.
    Closed(usize),
    /// A rank could not be reached, because its port is closed or its host is silent. The text says what was tried.
    Unreachable(usize, Absence, String),
    /// This process was stopped for so long just before this time, which its clock does not show.
    Paused(Duration, Duration),
    Failed(Error),
    Stalled(Option<Stall>),
    TimedOut {
        sequence: u64,
        limit: Duration,
    },
    /// Check that all ranks complete the calls that this one has made.
    Verify(Duration),
    /// With the port that this rank has reserved for the new communicator.
    Shrink(Terms, u32),
    GiveUpShrink(GiveUp),
    Subgroup(Subgroup, u32),
    GiveUpSubgroup(Subgroup, GiveUp),
    /// Find the ranks that gave up joining before they opened their ports.
    RollCall,
    /// This rank makes no more calls. Later failures stay local.
    Leave,
    Close,
}

#[derive(Debug)]
pub enum Output {
    /// Every neighbour has been heard from.
    Ready,
    /// The error, and the last call that may still finish.
    Failed(Error, u64),
    /// An error for the engine to fail with, if it still waits for those ranks.
    Diagnosis(Error),
    /// A mismatch that has shown only after this rank has left, so no call can return it.
    LateMismatch(Error),
    Verified,
    /// The ranks that the roll call has found.
    Unopened(Vec<usize>),
    Shrunk(Result<Decision>),
    /// The members' ports, for the subgroup that this rank reserved this port for.
    Subgroup(u32, Result<Vec<u32>>),
}

pub struct Membership {
    pub contacts: Contacts,
    pub outputs: Vec<Output>,
    pub limits: SilenceLimits,
    /// Whether the ranks come from another communicator, and so are known to have had a network in common.
    pub is_derived: bool,
    /// What failed the communicator that this one is being split from. Ranks that it struck early never open their ports.
    pub parent_failure: Option<Error>,
    /// The addresses and ports of a rank on another host, for errors.
    pub remote_addresses: Box<dyn Fn(usize) -> Option<String> + Send>,
    /// The doubt that this rank has passed on.
    pub(super) shared_doubt: Doubt,
    calls_roll: bool,
    is_started: bool,
    pub(super) ready: bool,
    pub(super) failure: Option<Failure>,
    /// The communicator has failed because another rank took this one for lost.
    pub(super) is_blamed: bool,
    left: bool,
    /// Until when a closed connection may be the result of this process's own pause.
    pub(super) paused_until: Duration,
    pub(super) stall: Option<StallInquiry>,
    pub subgroups: Subgroups,
    query: Option<ProgressQuery>,
    surveys: Surveys,
    agreements: BTreeMap<Attempt, Agreement>,
    /// This rank's shrinks so far. It may still be waiting for the last.
    attempts: Vec<Attempt>,
    pub is_shrinking: bool,
}

impl Membership {
    pub fn new(rank: usize, size: usize, peer_timeout: Duration, heartbeat: Duration) -> Self {
        Self {
            contacts: Contacts::new(rank, size, heartbeat),
            outputs: Vec::new(),
            limits: SilenceLimits { peer_timeout, pause_timeout: None },
            is_derived: false,
            parent_failure: None,
            remote_addresses: Box::new(|_| None),
            shared_doubt: Doubt::None,
            calls_roll: false,
            is_started: false,
            ready: false,
            failure: None,
            is_blamed: false,
            left: false,
            paused_until: Duration::ZERO,
            subgroups: Subgroups::default(),
            stall: None,
            query: None,
            surveys: Surveys::default(),
            agreements: BTreeMap::new(),
            attempts: Vec::new(),
            is_shrinking: false,
        }
    }

    /// Contacts the neighbours, the first time that it is called. It comes before any input.
    pub fn start(&mut self, now: Duration) {
        if !std::mem::replace(&mut self.is_started, true) {
            self.contacts.now = now;
            self.contacts.neighbours.clone().into_iter().for_each(|peer| self.contacts.watch(peer));
        }
    }

    /// Follow any number of these with one `advance`.
    pub fn handle(&mut self, input: Input, now: Duration, recorder: &FlightRecorder) {
        self.contacts.now = now;
        match input {
            Input::Message(peer, message) => self.hear(peer, message, recorder),
            Input::Heard(peer, time) => {
                let (heartbeat, contact) = (self.contacts.heartbeat, self.contacts.known.get_mut(&peer));
                if let Some(contact) = contact.filter(|it| it.has_spoken && it.absence.is_none()) {
                    contact.hear(time, heartbeat);
                }
            }
            Input::HostAnswered(peer, time) => {
                if let Some(contact) = self.contacts.known.get_mut(&peer) {
                    contact.host_answered = contact.host_answered.max(time);
                }
            }
            Input::Unresponsive(peer) => {
                self.contacts.entry(peer).is_told = true;
                self.lose_to_silence(peer, true);
            }
            Input::RollCall => {
                self.calls_roll = true;
                self.contacts.others().for_each(|peer| self.contacts.watch(peer));
            }
            Input::Closed(peer) => self.notice_closed(peer),
            Input::Paused(length, at) if length >= self.contacts.long_silence() => {
                self.paused_until = at + self.limits.peer_timeout
            }
            Input::Paused(..) => {}
            Input::Unreachable(peer, absence, tried) => self.notice_unreachable(peer, absence, tried),
            Input::Failed(error) => self.fail(&error, recorder),
            Input::Stalled(stall) => {
                self.stall = stall.map(|stall| StallInquiry::new(stall, self.stall.take(), now))
            }
            Input::Subgroup(subgroup, port) => self.subgroups.join(subgroup, port, &mut self.contacts),
            Input::GiveUpSubgroup(subgroup, why) => self.subgroups.give_up(subgroup, why, &mut self.contacts),
            Input::TimedOut { sequence, limit } => {
                self.query = Some(ProgressQuery::new(sequence, limit, false, now))
            }
            Input::Verify(limit) => {
                self.query = Some(ProgressQuery::new(recorder.collectives.entered(), limit, true, now))
            }
            Input::Shrink(terms, port) => self.shrink(
                terms,
                Vote { completed: recorder.completed(), port, view: View::default(), accepted: None },
            ),
            Input::GiveUpShrink(why) => {
                if let Some(agreement) =
                    self.attempts.last().and_then(|attempt| self.agreements.get_mut(attempt))
                {
                    agreement.give_up(&mut self.contacts, why);
                }
            }
            Input::Leave if !self.left => {
                self.left = true;
                self.contacts
                    .tell_all(&Message::Goodbye(Report::of(recorder, u64::MAX), self.surveys.verified));
            }
            Input::Leave => {}
            Input::Close => {
                self.handle(Input::Leave, now, recorder);
                self.contacts.tell_the_ignored();
                let closing = Message::Closing { moved_on: self.has_moved_on() };
                // Silent ranks are told too. One that resumes and finds closed ports must not think itself the last alive.
                let told = self.contacts.known.iter().filter(|(_, contact)| match contact.absence {
                    Some(absence) => absence == Absence::Silent && contact.has_spoken,
                    None => true,
                });
                self.contacts.outbox.extend(told.map(|(&peer, _)| (peer, closing.clone())));
            }
        }
    }

    fn has_moved_on(&self) -> bool {
        self.failure.is_some()
            && self.agreements.values().any(|agreement| matches!(agreement.outcome, Some(Ok(_))))
    }

    /// The ranks that the shrink under way leaves out.
    pub fn excluded(&self) -> Vec<usize> {
        self.attempts
            .last()
            .filter(|_| self.is_shrinking)
            .map_or(Vec::new(), |attempt| attempt.exclude.clone())
    }

    /// Whether every neighbour has been heard from.
    pub fn is_ready(&self) -> bool {
        self.ready
    }

    /// Whether the communicator takes calls, and is not just kept open to answer slower ranks.
    pub fn is_in_use(&self) -> bool {
        !self.left && !self.has_moved_on()
    }

    fn hear(&mut self, peer: usize, message: Message, recorder: &FlightRecorder) {
        let (now, heartbeat) = (self.contacts.now, self.contacts.heartbeat);
        let contact = self.contacts.entry(peer);
        if !std::mem::replace(&mut contact.has_spoken, true) {
            contact.first_heard = now;
        }
        if contact.absence.is_none() {
            contact.hear(now, heartbeat);
        }
        // These count even if they come from a rank that has been given up.
        match message {
            Message::Ignoring(absence) => return self.hear_ignoring(peer, absence),
            Message::Closing { moved_on } => {
                (contact.is_told, contact.has_closed) = (true, true);
                _ = self.contacts.mark(peer, if moved_on { Absence::Silent } else { Absence::Exited });
                return;
            }
            Message::Pong(sent) => contact.answered_ping = contact.answered_ping.max(Some(sent)),
            Message::Ping(sent) => self.contacts.outbox.push((peer, Message::Pong(sent))),
            _ => {}
        }
        let contact = self.contacts.entry(peer);
        if contact.absence.is_some() {
            // The notice may have been dropped with an earlier connection.
            contact.is_told = contact.ignores_us;
            return;
        }
        if !matches!(message, Message::Goodbye(..)) {
            self.contacts.watch(peer);
        }
        let contact = self.contacts.entry(peer);
        match message {
            Message::Hello
            | Message::Ignoring(_)
            | Message::Closing { .. }
            | Message::Ping(_)
            | Message::Pong(_) => {}
            Message::Doubt(doubt) => self.contacts.raise(doubt),
            Message::Subgroup(subgroup, step) => {
                self.subgroups.hear(peer, subgroup, step, &mut self.contacts)
            }
            Message::Failed(failure) => self.hear_failure(failure),
            Message::Query(last) | Message::Survey(last) => match &self.failure {
                Some(failure) => self.contacts.send(peer, Message::Failed(failure.clone())),
                None if self.left => self
                    .contacts
                    .send(peer, Message::Goodbye(Report::of(recorder, last), self.surveys.verified)),
                None if message == Message::Survey(last) => _ = self.surveys.want(last, Some(peer), now),
                None => self.contacts.send(peer, Message::Report(Report::of(recorder, last))),
            },
            Message::Covered(sequence, coverage, report) => {
                self.compare_report(peer, &report, recorder);
                self.surveys.hear(peer, sequence, coverage);
            }
            Message::Report(report) => self.compare_report(peer, &report, recorder),
            Message::Goodbye(report, verified) => {
                self.surveys.verified = self.surveys.verified.max(verified);
                if contact.left_after.replace(report.completed).is_none() {
                    contact.since = now;
                }
                self.compare_report(peer, &report, recorder);
                self.check_left(peer, recorder);
            }
            Message::Shrink(attempt, ballot) => {
                let agreement =
                    self.agreements.entry(attempt.clone()).or_insert_with(|| Agreement::new(attempt));
                agreement.hear(&mut self.contacts, peer, ballot);
            }
        }
    }

    fn compare_report(&mut self, peer: usize, report: &Report, recorder: &FlightRecorder) {
        if let Some(query) = &mut self.query {
            query.hear(peer, report);
        }
        let Err(error) = compare(recorder, self.contacts.rank, peer, report) else { return };
        if self.left && self.failure.is_none() {
            self.failure = Some(Failure::new(&error, None, recorder.completed()));
            self.outputs.push(Output::LateMismatch(error));
        } else {
            self.fail(&error, recorder);
        }
    }

    /// Fails if a peer left before a call that this rank has made.
    pub(super) fn check_left(&mut self, peer: usize, recorder: &FlightRecorder) {
        let (rank, made) = (self.contacts.rank, recorder.collectives.entered());
        if let Some(completed) = self.contacts.entry(peer).left_after.filter(|&completed| completed < made) {
            let calls = if completed == 1 { "call" } else { "calls" };
            let message = format!(
                "rank {peer} exited or dropped its communicator after {completed} {calls}, but rank {rank} has made {made}"
            );
            self.spread(Failure::new(&Error::about(ErrorKind::RankLost, [peer], message), None, completed));
        }
    }

    fn fail(&mut self, error: &Error, recorder: &FlightRecorder) {
        self.spread(Failure::new(error, None, recorder.completed()));
    }

    pub(super) fn spread(&mut self, failure: Failure) {
        if self.failure.is_none() && !self.left {
            self.contacts.tell_all(&Message::Failed(failure.clone()));
            self.outputs.push(Output::Failed(failure.fault.clone().into(), failure.last_allowed));
            (self.failure, self.stall, self.query) = (Some(failure), None, None);
        }
    }

    fn shrink(&mut self, terms: Terms, vote: Vote) {
        // The others may well have gone on without a rank that they blame.
        let allow_minority = terms.allow_minority && !self.is_blamed;
        let number = self.attempts.iter().filter(|earlier| earlier.exclude == terms.exclude).count() as u32;
        let attempt = Attempt { exclude: terms.exclude, number };
        self.agreements
            .entry(attempt.clone())
            .or_insert_with(|| Agreement::new(attempt.clone()))
            .enter(vote, allow_minority);
        self.attempts.push(attempt);
        self.is_shrinking = true;
    }

    /// Does what is due. Returns when to call it again, if no input comes first.
    pub fn advance(&mut self, now: Duration, recorder: &FlightRecorder) -> Duration {
        (self.contacts.now, self.contacts.wake) = (now, Duration::MAX);
        self.notice_silence();
        if !self.ready {
            self.await_neighbours();
        }
        if self.calls_roll {
            self.call_roll();
        }
        if self.failure.is_none() {
            self.look_into_stall(recorder);
        }
        match self
            .query
            .as_mut()
            .and_then(|query| query.advance(&mut self.contacts, recorder, &mut self.surveys))
        {
            Some(Ok(())) => {
                self.query = None;
                for peer in self.contacts.known.keys().copied().collect::<Vec<_>>() {
                    self.check_left(peer, recorder);
                }
                self.outputs.push(Output::Verified);
            }
            Some(Err(error)) => {
                self.query = None;
                self.fail(&error, recorder);
            }
            None => {}
        }
        if self.failure.is_none() && !self.left {
            self.surveys.advance(&mut self.contacts, recorder);
        }
        self.advance_agreements();
        self.subgroups.advance(&mut self.contacts, &mut self.outputs);
        self.keep_survivors_informed();
        self.contacts.tell_the_ignored();
        self.contacts.wake.min(self.query.as_ref().map_or(Duration::MAX, ProgressQuery::next_wake))
    }

    fn call_roll(&mut self) {
        let unheard = || self.contacts.known.iter().filter(|(_, contact)| !contact.has_spoken);
        if unheard().all(|(_, contact)| contact.absence.is_some()) {
            let refused = unheard().filter(|(_, contact)| contact.absence == Some(Absence::Refused));
            self.outputs.push(Output::Unopened(refused.map(|(&peer, _)| peer).collect()));
            self.calls_roll = false;
        }
    }

    fn await_neighbours(&mut self) {
        let unheard: Vec<usize> = self
            .contacts
            .neighbours
            .iter()
            .copied()
            .filter(|peer| !self.contacts.known[peer].has_spoken)
            .collect();
        if unheard.is_empty() {
            self.ready = true;
            self.outputs.push(Output::Ready);
        }
        for peer in unheard {
            if self.failure.is_none() && self.has_long_gone(peer) {
                self.lose_unreachable(peer);
            }
        }
    }

    pub(super) fn has_long_gone(&mut self, peer: usize) -> bool {
        let departure = self
            .contacts
            .known
            .get(&peer)
            .filter(|contact| contact.absence.is_some() || contact.left_after.is_some());
        departure.map(|contact| contact.since + GRACE).is_some_and(|time| self.contacts.is_due(time))
    }

    fn advance_agreements(&mut self) {
        self.agreements.values_mut().for_each(|agreement| agreement.advance(&mut self.contacts));
        let awaited = self.attempts.last().filter(|_| self.is_shrinking);
        let Some(outcome) = awaited.and_then(|attempt| self.agreements[attempt].outcome.clone()) else {
            return;
        };
        let (rank, size) = (self.contacts.rank, self.contacts.size);
        let admits = |decision: &Decision| {
            decision.members.iter().any(|member| member.0 == rank)
                && decision.members.iter().all(|member| member.0 < size)
                && decision.members.is_sorted_by(|one, next| one.0 < next.0)
        };
        let left_out = || {
            Error::about(
                ErrorKind::NoMajority,
                [rank],
                format!("the other ranks have gone on without rank {rank}; it can only join them anew"),
            )
        };
        let explain = |error: Error| match self.failure.as_ref().filter(|_| self.is_blamed) {
            Some(failure) if error.kind() == ErrorKind::NoMajority => {
                let cause = Error::from(failure.fault.clone());
                let message =
                    format!("the other ranks have given this one up, so it can only join them anew: {cause}");
                Error::about(ErrorKind::NoMajority, [rank], message)
            }
            _ => error,
        };
        let outcome = outcome
            .map_err(|error| explain(error.into()))
            .and_then(|decision| Some(decision).filter(admits).ok_or_else(left_out));
        self.is_shrinking = false;
        self.outputs.push(Output::Shrunk(outcome));
    }
}
