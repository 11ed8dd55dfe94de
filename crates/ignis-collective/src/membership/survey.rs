//! Finds out that every rank has completed a call, by asking only neighbours.
//!
//! A rank *covers* the next so many ranks, itself included, once it knows that they have all completed the call after the
//! same calls. It doubles that span by asking the neighbour at its end, which does the same, whether or not it is closing.
//! Where that cannot go on, because a neighbour has left, the ranks that are closing ask every rank themselves.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::contacts::Contacts;
use super::message::{Message, Report};
use super::query::next_query;
use crate::model::recorder::FlightRecorder;

/// A survey is dropped once nobody has asked about it for this long.
const UNWANTED_AFTER: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Coverage {
    pub span: usize,
    /// Whether the span cannot grow any more.
    pub is_blocked: bool,
}

#[derive(Default)]
struct Survey {
    own: Coverage,
    neighbours: BTreeMap<usize, Coverage>,
    /// The ranks that hear of each change, and those among them that have yet to be answered.
    askers: BTreeSet<usize>,
    unanswered: BTreeSet<usize>,
    begun: Duration,
    wanted: Duration,
    /// The neighbour that was last asked, and when to ask again.
    asked: Option<usize>,
    next_query: Duration,
}

#[derive(Default)]
pub struct Surveys {
    /// By the call's number.
    all: BTreeMap<u64, Survey>,
    /// The last call that all ranks are known to have completed.
    pub verified: u64,
}

impl Surveys {
    /// Begins or keeps up the survey of a call, for a neighbour or for this rank. Returns whether it is blocked.
    pub fn want(&mut self, sequence: u64, asker: Option<usize>, now: Duration) -> bool {
        let survey = self.all.entry(sequence).or_insert_with(|| Survey { begun: now, ..Survey::default() });
        survey.wanted = now;
        survey.askers.extend(asker);
        survey.unanswered.extend(asker);
        survey.own.is_blocked
    }

    /// Takes the answer of a neighbour whose calls have been compared with this rank's.
    pub fn hear(&mut self, peer: usize, sequence: u64, coverage: Coverage) {
        if let Some(survey) = self.all.get_mut(&sequence) {
            survey.neighbours.insert(peer, coverage);
        }
    }

    pub fn advance(&mut self, contacts: &mut Contacts, recorder: &FlightRecorder) {
        self.all.retain(|_, survey| !contacts.is_due(survey.wanted + UNWANTED_AFTER));
        for (&sequence, survey) in &mut self.all {
            let before = survey.own;
            if sequence <= self.verified {
                survey.own = Coverage { span: contacts.size, is_blocked: false };
            } else {
                survey.extend(sequence, contacts, recorder);
            }
            if survey.own.span >= contacts.size {
                self.verified = self.verified.max(sequence);
            }
            let unanswered = std::mem::take(&mut survey.unanswered);
            for &asker in if survey.own == before { &unanswered } else { &survey.askers } {
                contacts.send(asker, Message::Covered(sequence, survey.own, Report::of(recorder, sequence)));
            }
        }
    }
}

impl Survey {
    fn extend(&mut self, sequence: u64, contacts: &mut Contacts, recorder: &FlightRecorder) {
        let (now, size, own) = (contacts.now, contacts.size, &mut self.own);
        own.span = own.span.max(usize::from(recorder.completed() >= sequence));
        let mut awaited = None;
        while (1..size).contains(&own.span) && awaited.is_none() {
            let distance = 1 << own.span.ilog2();
            let peer = (contacts.rank + distance) % size;
            let theirs = self.neighbours.get(&peer).copied().unwrap_or_default();
            own.span = own.span.max(distance.saturating_add(theirs.span)).min(size);
            if own.span < size.min(2 * distance) {
                own.is_blocked |= theirs.is_blocked || contacts.is_gone(peer);
                awaited = Some(peer);
            }
        }
        // Nothing tells the detector when this rank completes a call, so it also looks again for that.
        if own.span < size && !own.is_blocked && (awaited != self.asked || contacts.is_due(self.next_query)) {
            awaited.into_iter().for_each(|peer| contacts.send(peer, Message::Survey(sequence)));
            (self.asked, self.next_query) = (awaited, next_query(now, now - self.begun));
            contacts.is_due(self.next_query);
        }
    }
}
