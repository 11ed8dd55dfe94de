//! Asks every rank how far it has got with one call: to say who is late, or to check before closing.
//!
//! A rank is late only if nothing moves. So the time is not up while data moves at one of the ranks that are
//! furthest behind, since all the others may be waiting for that.

use std::collections::BTreeMap;
use std::time::Duration;

use super::contacts::Contacts;
use super::message::{Message, Report};
use super::survey::Surveys;
use crate::base::error::{list, name_ranks};
use crate::model::recorder::{Entry, FlightRecorder};
use crate::model::signature::mismatch;
use crate::{Error, ErrorKind, Result};

/// How long ranks have to answer once the time is up, unless a quarter of the timeout is longer.
const ANSWER_WITHIN: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// When to ask again, for a rank that has `waited` so far.
pub fn next_query(now: Duration, waited: Duration) -> Duration {
    now + waited.clamp(Duration::from_millis(2), LONGEST_PAUSE)
}

/// Checks a peer's calls against this rank's.
pub fn compare(recorder: &FlightRecorder, rank: usize, peer: usize, report: &Report) -> Result<()> {
    let own = recorder
        .collectives
        .entries(report.calls.last().map_or(0, |entry| entry.sequence), report.calls.len() as u64);
    let paired = |theirs: &Entry| Some((*own.iter().find(|ours| ours.sequence == theirs.sequence)?, *theirs));
    match report.calls.iter().filter_map(paired).find(|(ours, theirs)| ours != theirs) {
        None => Ok(()),
        Some((ours, theirs)) if ours.signature != theirs.signature => {
            Err(mismatch(ours.sequence, [(rank, ours.signature), (peer, theirs.signature)]))
        }
        Some((ours, _)) => {
            let message = format!(
                "rank {peer} and rank {rank} made different calls at some point before call {}",
                ours.sequence
            );
            Err(Error::about(ErrorKind::Mismatch, [peer, rank], message))
        }
    }
}

pub struct ProgressQuery {
    sequence: u64,
    /// The timeout, and when it is up. For a call that has timed out, that is the start.
    limit: Duration,
    due: Duration,
    /// Whether it succeeds once every rank has completed the call.
    pub verifies: bool,
    /// Whether a survey has been given up.
    asks_all: bool,
    begun: Duration,
    next_query: Duration,
    /// Each rank's completed calls, and its latest.
    answers: BTreeMap<usize, (u64, Option<Entry>)>,
    /// When each rank will have gone without movement for `limit`, and the idle times that have yet to be put there.
    deadlines: BTreeMap<usize, Duration>,
    idle: Vec<(usize, Duration)>,
}

impl ProgressQuery {
    pub fn new(sequence: u64, limit: Duration, verifies: bool, now: Duration) -> Self {
        let due = if verifies { now.saturating_add(limit) } else { now };
        let (asks_all, answers, deadlines, idle) = Default::default();
        Self {
            sequence,
            limit,
            due,
            verifies,
            asks_all,
            begun: now,
            next_query: now,
            answers,
            deadlines,
            idle,
        }
    }

    pub fn hear(&mut self, peer: usize, report: &Report) {
        self.answers.insert(peer, (report.completed, report.latest));
        self.idle.push((peer, report.idle));
    }

    pub fn next_wake(&self) -> Duration {
        self.next_query
    }

    /// The outcome, once there is one.
    pub fn advance(
        &mut self,
        contacts: &mut Contacts,
        recorder: &FlightRecorder,
        surveys: &mut Surveys,
    ) -> Option<Result<()>> {
        let now = contacts.now;
        if self.verifies && !self.asks_all && contacts.neighbours.len() + 1 < contacts.size {
            surveys.want(self.sequence, None, now);
            surveys.advance(contacts, recorder);
            if surveys.verified >= self.sequence {
                return Some(Ok(()));
            } else if !surveys.want(self.sequence, None, now) && now < self.due {
                // Once the time is up, only the ranks themselves can say which of them is late.
                self.next_query = self.due.min(now + LONGEST_PAUSE);
                return None;
            }
            (self.asks_all, self.next_query) = (true, now);
        }
        if !self.verifies && recorder.completed() >= self.sequence {
            // The call has ended after all.
            self.next_query = Duration::MAX;
            return None;
        }
        for (rank, idle) in self.idle.drain(..).chain([(contacts.rank, recorder.idle())]) {
            self.deadlines.insert(rank, now.saturating_add(self.limit.saturating_sub(idle)));
        }
        let is_settled = |peer: &usize| {
            // A rank that left early is found by its neighbours, which it told how far it had got.
            let has_left = self.verifies && contacts.absence(*peer).is_some();
            let said_goodbye = contacts.known.get(peer).and_then(|contact| contact.left_after);
            let completed = said_goodbye.max(self.answers.get(peer).map(|&(completed, _)| completed));
            has_left || completed.is_some_and(|completed| completed >= self.sequence)
        };
        let unsettled: Vec<usize> = contacts.others().filter(|peer| !is_settled(peer)).collect();
        if unsettled.is_empty() && self.verifies {
            return Some(Ok(()));
        }
        let all_answered =
            unsettled.iter().all(|peer| self.answers.contains_key(peer) || contacts.absence(*peer).is_some());
        if now >= self.due {
            self.postpone(&unsettled, all_answered, contacts);
        }
        if now >= self.due && (all_answered || now - self.due >= ANSWER_WITHIN.max(self.limit / 4)) {
            return Some(Err(self.explain(&unsettled, contacts.rank, recorder)));
        }
        if now >= self.next_query {
            unsettled.iter().for_each(|&peer| contacts.send(peer, Message::Query(self.sequence)));
            self.next_query = next_query(now, (now - self.begun).min(self.limit / 4));
        }
        None
    }

    /// Allows more time if data has moved, within the timeout, at one of the ranks that are furthest behind.
    fn postpone(&mut self, unsettled: &[usize], all_answered: bool, contacts: &Contacts) {
        let made = |rank: &usize| {
            let (_, latest) = self.answers.get(rank)?;
            Some((latest.map_or(0, |entry| entry.sequence).min(self.sequence), *rank))
        };
        let own = (all_answered && !self.verifies).then_some((self.sequence, contacts.rank));
        let ranks: Vec<_> = unsettled.iter().filter_map(made).chain(own).collect();
        let fewest = ranks.iter().map(|&(calls, _)| calls).min();
        let behind = ranks.iter().filter(|&&(calls, _)| Some(calls) == fewest);
        let deadline = behind.filter_map(|(_, rank)| self.deadlines.get(rank).copied()).max();
        self.due = deadline.filter(|&deadline| deadline > contacts.now).unwrap_or(self.due);
    }

    fn explain(&self, unsettled: &[usize], rank: usize, recorder: &FlightRecorder) -> Error {
        let reason = |&peer: &usize| {
            let reason = match self.answers.get(&peer) {
                None => "does not answer".to_owned(),
                Some((_, None)) => "has not made it (nor any other)".to_owned(),
                Some((_, Some(last))) if last.sequence >= self.sequence => return None,
                Some((_, Some(last))) => {
                    format!("has not made it (its last was call {}, {})", last.sequence, last.signature)
                }
            };
            Some((peer, format!("rank {peer} {reason}")))
        };
        let (mut late, mut reasons): (Vec<usize>, Vec<String>) = unsettled.iter().filter_map(reason).unzip();
        if late.is_empty() {
            late = unsettled.to_vec();
            reasons.push(match unsettled {
                [] => "the others have completed it by now".to_owned(),
                _ => format!("every rank has made it, but it is still running on {}", name_ranks(unsettled)),
            });
        }
        let call = recorder
            .collectives
            .entries(self.sequence, 1)
            .pop()
            .map(|entry| format!(", {},", entry.signature));
        let message = format!(
            "call {}{} timed out on rank {rank} after {:?}: {}; if ranks may be this far apart, raise the timeout that the program sets, or else IGNIS_TIMEOUT",
            self.sequence,
            call.unwrap_or_default(),
            self.limit,
            list(reasons)
        );
        Error::about(ErrorKind::Timeout, late, message)
    }
}
