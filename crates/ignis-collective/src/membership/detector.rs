//! One rank's view of its communicator's health. It is handed events and time, and does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::agreement::{Agreement, Terms};
use super::contacts::{Absence, Contacts};
use super::message::{Attempt, Failure, Message, Report, View, Vote};
use super::query::{ProgressQuery, compare};
use crate::base::error::WireError;
use crate::bootstrap::Card;
use crate::model::recorder::FlightRecorder;
use crate::{Error, ErrorKind, Result};

/// A rank that has failed may leave before its reason arrives here by way of others. So a departure
/// that gives no reason is blamed only after this.
const GRACE: Duration = Duration::from_millis(200);
const QUERY_EVERY: Duration = Duration::from_millis(500);
/// The most ranks that one stall makes new contacts of.
const MOST_ASKED: usize = 8;

/// What the engine has been waiting for, for a while.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Stall {
    /// The collective, and the ranks that it waits for.
    pub call: Option<u64>,
    pub peers: BTreeSet<usize>,
    /// The ranks that sends and receives wait for, and whether one waits for any rank.
    pub partners: BTreeSet<usize>,
    pub anyone: bool,
    /// What the engine saw go wrong, in case no better cause is found.
    pub suspicion: Option<WireError>,
}

impl Stall {
    pub fn waits_for(&self, ranks: &[usize], size: usize) -> bool {
        self.anyone && ranks.len() + 1 == size
            || ranks.iter().any(|rank| self.peers.contains(rank) || self.partners.contains(rank))
    }
}

pub enum Event {
    Message(usize, Message),
    /// An open connection has ended.
    Closed(usize),
    /// A rank could not be called: its port is closed, or else it is out of reach. With what was tried.
    Unreached(usize, Absence, String),
    /// This process was stopped for so long, which its clock does not show.
    Paused(Duration),
    Failed(Error),
    Stalled(Option<Stall>),
    TimedOut {
        sequence: u64,
        limit: Duration,
    },
    /// Check that all ranks complete the calls that this one has made.
    Verify(Duration),
    Shrink(Terms, Card),
    /// The shrink's timeout has passed.
    GiveUp(Duration),
    Leave,
    Close,
}

#[derive(Debug)]
pub enum Notice {
    /// Every neighbour has been heard from.
    Ready,
    /// With the last call that it spares.
    Failed(Error, u64),
    /// An error for the engine to fail with, if it still waits for those ranks.
    Verdict(Error),
    Verified,
    Shrunk(Result<View>),
}

pub struct Membership {
    pub contacts: Contacts,
    pub notices: Vec<Notice>,
    peer_timeout: Duration,
    heartbeat: Duration,
    next_heartbeat: Duration,
    ready: bool,
    failure: Option<Failure>,
    /// The others took this rank for lost.
    expelled: bool,
    left: bool,
    /// Until when a closed connection may be the result of this process's own pause.
    dazed_until: Duration,
    /// With when to ask again, and when its suspicion was first heard.
    pub stall: Option<(Stall, Duration, Duration)>,
    query: Option<ProgressQuery>,
    agreements: BTreeMap<Attempt, Agreement>,
    /// This rank's shrinks so far. It may still be waiting for the last.
    attempts: Vec<Attempt>,
    pub shrinking: bool,
    /// The earliest time, other than those above, at which something is due.
    wake: Duration,
}

impl Membership {
    pub fn new(rank: usize, size: usize, peer_timeout: Duration, heartbeat: Duration, now: Duration) -> Self {
        let mut contacts = Contacts::new(rank, size, now);
        contacts.neighbours.clone().into_iter().for_each(|peer| contacts.watch(peer));
        Self {
            contacts,
            notices: Vec::new(),
            peer_timeout,
            heartbeat,
            next_heartbeat: now + heartbeat,
            ready: false,
            failure: None,
            expelled: false,
            left: false,
            dazed_until: now,
            stall: None,
            query: None,
            agreements: BTreeMap::new(),
            attempts: Vec::new(),
            shrinking: false,
            wake: now,
        }
    }

    /// Follow any number of these with one `advance`.
    pub fn handle(&mut self, event: Event, now: Duration, recorder: &FlightRecorder) {
        self.contacts.now = now;
        let rank = self.contacts.rank;
        match event {
            Event::Message(peer, message) => self.hear(peer, message, recorder),
            Event::Closed(peer) => {
                // After a silence, the peer may have given this rank up, and a reset may have cost its last words.
                let was_apart =
                    now < self.dazed_until || now - self.contacts.entry(peer).heard >= self.long_silence();
                let absence = if was_apart { Absence::Silent } else { Absence::Exited };
                if self.contacts.mark(peer, absence) && self.contacts.entry(peer).left_after.is_none() {
                    self.lose(
                        peer,
                        ErrorKind::RankLost,
                        format!(
                            "rank {peer} {}: its connection to rank {rank} was closed",
                            if was_apart { "is lost" } else { "died" }
                        ),
                    );
                }
            }
            Event::Paused(length) if length >= self.long_silence() => {
                self.dazed_until = now + self.peer_timeout
            }
            Event::Paused(_) => {}
            Event::Unreached(peer, absence, tried) => {
                self.contacts.entry(peer).tried = tried;
                if self.contacts.mark(peer, absence) && absence == Absence::Silent {
                    self.lose_unreached(peer);
                }
            }
            Event::Failed(error) => self.fail(&error, recorder),
            Event::Stalled(stall) => {
                let before = self.stall.take();
                let suspected = |stall: &Stall| {
                    before
                        .as_ref()
                        .filter(|before| before.0.suspicion == stall.suspicion)
                        .map_or(now, |before| before.2)
                };
                self.stall = stall
                    .map(|stall| (suspected(&stall), stall))
                    .map(|(suspected, stall)| (stall, now, suspected));
            }
            Event::TimedOut { sequence, limit } => {
                self.query = Some(ProgressQuery::new(sequence, limit, false, now))
            }
            Event::Verify(limit) => {
                self.query = Some(ProgressQuery::new(recorder.collectives.entered(), limit, true, now))
            }
            Event::Shrink(terms, card) => self.shrink(
                terms,
                Vote { completed: recorder.completed(), card, absences: Vec::new(), accepted: None },
            ),
            Event::GiveUp(limit) => {
                if let Some(agreement) =
                    self.attempts.last().and_then(|attempt| self.agreements.get_mut(attempt))
                {
                    agreement.give_up(&mut self.contacts, limit);
                }
            }
            Event::Leave if !self.left => {
                self.left = true;
                self.contacts.tell_all(&Message::Goodbye(Report::of(recorder, u64::MAX)));
            }
            Event::Leave => {}
            Event::Close => {
                self.handle(Event::Leave, now, recorder);
                let closing = Message::Closing { moved_on: self.has_moved_on() };
                // Silent ranks too: one that wakes to closed connections must not think itself the last alive.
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

    /// Whether it is more than a remnant, kept to answer slower ranks.
    pub fn is_in_use(&self) -> bool {
        !self.left && !self.has_moved_on()
    }

    /// The least that this rank sees of a silence that made a peer give it up.
    fn long_silence(&self) -> Duration {
        self.heartbeat * 3
    }

    fn hear(&mut self, peer: usize, message: Message, recorder: &FlightRecorder) {
        let (rank, now) = (self.contacts.rank, self.contacts.now);
        let contact = self.contacts.entry(peer);
        if contact.absence.is_some() {
            return;
        }
        (contact.heard, contact.has_spoken) = (now, true);
        match message {
            Message::Heartbeat => {}
            Message::Failed(failure) => {
                let gone =
                    failure.gone.filter(|&(lost, _)| lost < self.contacts.size && self.failure.is_none());
                match gone {
                    Some((lost, _)) if lost == rank => self.expelled = true,
                    Some((lost, absence)) => {
                        let is_news = self.contacts.mark(lost, absence);
                        if is_news && absence == Absence::Silent && self.contacts.entry(lost).has_spoken {
                            // If it wakes, it may read this connection before the accuser's.
                            self.contacts.outbox.push((lost, Message::Failed(failure.clone())));
                        }
                    }
                    None => {}
                }
                self.spread(Failure { gone, ..failure });
                if gone.is_some_and(|(lost, _)| lost == rank) {
                    self.contacts.tell_all(&Message::Closing { moved_on: true });
                }
            }
            Message::Query(last) => match &self.failure {
                Some(failure) => self.contacts.send(peer, Message::Failed(failure.clone())),
                None if self.left => self.contacts.send(peer, Message::Goodbye(Report::of(recorder, last))),
                None => self.contacts.send(peer, Message::Report(Report::of(recorder, last))),
            },
            Message::Report(report) => self.weigh(peer, &report, recorder),
            Message::Goodbye(report) => {
                if contact.left_after.replace(report.completed).is_none() {
                    contact.since = now;
                }
                self.weigh(peer, &report, recorder);
                self.check_left(peer, recorder);
            }
            Message::Closing { moved_on } => {
                _ = self.contacts.mark(peer, if moved_on { Absence::Silent } else { Absence::Exited });
            }
            // It takes no part in a shrink, and a rank that has not heard so must not wait for it.
            Message::Shrink(..) if self.expelled => {
                self.contacts.send(peer, Message::Closing { moved_on: true })
            }
            Message::Shrink(attempt, ballot) => {
                let agreement =
                    self.agreements.entry(attempt.clone()).or_insert_with(|| Agreement::new(attempt));
                agreement.hear(&mut self.contacts, peer, ballot);
            }
        }
    }

    fn weigh(&mut self, peer: usize, report: &Report, recorder: &FlightRecorder) {
        self.query.iter_mut().for_each(|query| query.hear(peer, report));
        if let Err(error) = compare(recorder, self.contacts.rank, peer, report) {
            self.fail(&error, recorder);
        }
    }

    /// Fails if a peer left before a call that this rank has made.
    fn check_left(&mut self, peer: usize, recorder: &FlightRecorder) {
        let (rank, made) = (self.contacts.rank, recorder.collectives.entered());
        if let Some(completed) = self.contacts.entry(peer).left_after.filter(|&completed| completed < made) {
            let message = format!(
                "rank {peer} exited or dropped its communicator after {completed} calls, but rank {rank} has made {made}"
            );
            self.spread(Failure::new(&Error::about(ErrorKind::RankLost, [peer], message), None, completed));
        }
    }

    fn lose_unreached(&mut self, peer: usize) {
        let kind = if self.ready { ErrorKind::RankLost } else { ErrorKind::Connection };
        let (rank, tried) = (self.contacts.rank, &self.contacts.entry(peer).tried);
        let remedy = "if it is alive, set IGNIS_INTERFACE to a network that both hosts are on";
        let message = format!("rank {rank} cannot reach rank {peer}: tried {tried}; {remedy}");
        self.lose(peer, kind, message);
    }

    fn lose(&mut self, peer: usize, kind: ErrorKind, message: String) {
        let gone = self.contacts.absence(peer).map(|absence| (peer, absence));
        let failure = Failure::new(&Error::about(kind, [peer], message), gone, 0);
        if gone == Some((peer, Absence::Silent)) && self.contacts.entry(peer).has_spoken {
            // If it wakes, this is the first thing that it reads.
            self.contacts.outbox.push((peer, Message::Failed(failure.clone())));
        }
        self.spread(failure);
    }

    fn fail(&mut self, error: &Error, recorder: &FlightRecorder) {
        self.spread(Failure::new(error, None, recorder.completed()));
    }

    fn spread(&mut self, failure: Failure) {
        if self.failure.is_none() && !self.left {
            self.contacts.tell_all(&Message::Failed(failure.clone()));
            self.notices.push(Notice::Failed(failure.fault.clone().into(), failure.spares));
            (self.failure, self.stall, self.query) = (Some(failure), None, None);
        }
    }

    fn shrink(&mut self, terms: Terms, vote: Vote) {
        if let Some(failure) = self.failure.as_ref().filter(|_| self.expelled) {
            let error = Error::from(failure.fault.clone());
            let message =
                format!("the other ranks have given this one up, so it can only join them anew: {error}");
            return self.notices.push(Notice::Shrunk(Err(Error::about(
                ErrorKind::NoMajority,
                [self.contacts.rank],
                message,
            ))));
        }
        let number = self.attempts.iter().filter(|earlier| earlier.exclude == terms.exclude).count() as u32;
        let attempt = Attempt { exclude: terms.exclude, number };
        self.agreements
            .entry(attempt.clone())
            .or_insert_with(|| Agreement::new(attempt.clone()))
            .enter(vote, terms.allow_minority);
        self.attempts.push(attempt);
        self.shrinking = true;
    }

    /// Does what is due. Returns when to call it again, if no event comes first.
    pub fn advance(&mut self, now: Duration, recorder: &FlightRecorder) -> Duration {
        (self.contacts.now, self.wake) = (now, Duration::MAX);
        if now >= self.next_heartbeat {
            self.contacts.tell_all(&Message::Heartbeat);
            self.next_heartbeat = now + self.heartbeat;
        }
        self.notice_silence();
        if !self.ready {
            self.await_neighbours();
        }
        if self.failure.is_none() {
            self.look_into_stall(recorder);
        }
        match self.query.as_mut().and_then(|query| query.advance(&mut self.contacts, recorder)) {
            Some(Ok(())) => {
                self.query = None;
                self.contacts
                    .known
                    .keys()
                    .copied()
                    .collect::<Vec<_>>()
                    .into_iter()
                    .for_each(|peer| self.check_left(peer, recorder));
                self.notices.push(Notice::Verified);
            }
            Some(Err(error)) => {
                self.query = None;
                self.fail(&error, recorder);
            }
            None => {}
        }
        self.advance_agreements();
        self.wake
            .min(self.next_heartbeat)
            .min(self.query.as_ref().map_or(Duration::MAX, ProgressQuery::next_wake))
    }

    /// Whether `time` has come. If not, `advance` asks to be called then.
    fn is_due(&mut self, time: Duration) -> bool {
        if time > self.contacts.now {
            self.wake = self.wake.min(time);
        }
        time <= self.contacts.now
    }

    fn notice_silence(&mut self) {
        let present = self.contacts.known.iter().filter(|(_, contact)| contact.absence.is_none());
        let deadlines: Vec<_> =
            present.map(|(&peer, contact)| (peer, contact.heard + self.peer_timeout)).collect();
        for (peer, deadline) in deadlines {
            if self.is_due(deadline) && self.contacts.mark(peer, Absence::Silent) {
                let (rank, limit) = (self.contacts.rank, self.peer_timeout);
                let message = format!(
                    "rank {peer} is lost: rank {rank} has not heard from it for {limit:?} (IGNIS_PEER_TIMEOUT)"
                );
                self.lose(peer, ErrorKind::RankLost, message);
            }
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
            self.notices.push(Notice::Ready);
        }
        for peer in unheard {
            if self.failure.is_none() && self.has_long_gone(peer) {
                self.lose_unreached(peer);
            }
        }
    }

    fn has_long_gone(&mut self, peer: usize) -> bool {
        let departure = self
            .contacts
            .known
            .get(&peer)
            .filter(|contact| contact.absence.is_some() || contact.left_after.is_some());
        departure.map(|contact| contact.since + GRACE).is_some_and(|time| self.is_due(time))
    }

    fn look_into_stall(&mut self, recorder: &FlightRecorder) {
        let Some((stall, next_query, suspected)) = self.stall.clone() else { return };
        let rank = self.contacts.rank;
        if self.is_due(next_query) {
            self.stall = Some((stall.clone(), self.contacts.now + QUERY_EVERY, suspected));
            stall.partners.iter().for_each(|&peer| self.contacts.watch(peer));
            if let Some(sequence) = stall.call {
                // Ranks that disagree need not be waiting for each other, so the neighbours are asked too.
                let asked: BTreeSet<usize> =
                    stall.peers.iter().take(MOST_ASKED).chain(&self.contacts.neighbours).copied().collect();
                for peer in asked {
                    self.contacts.send(peer, Message::Query(sequence));
                    self.check_left(peer, recorder);
                }
            }
            self.wake = self.wake.min(self.contacts.now + QUERY_EVERY);
        }
        // A peer that left after the call has sent all its part, however slowly that comes.
        let owing: Vec<usize> = stall
            .peers
            .iter()
            .copied()
            .filter(|peer| self.contacts.known.get(peer).is_none_or(|it| it.left_after < stall.call))
            .collect();
        let mut verdict =
            owing.into_iter().chain(stall.partners).find(|&peer| self.has_long_gone(peer)).map(|peer| {
                Error::about(
                    ErrorKind::RankLost,
                    [peer],
                    format!(
                        "rank {peer} exited or dropped its communicator, but rank {rank} is waiting for it"
                    ),
                )
            });
        if stall.anyone && self.contacts.size > 1 {
            // One at a time, as the first that is still there settles it.
            match self.contacts.others().find(|&peer| !self.has_long_gone(peer)) {
                Some(peer) => self.contacts.watch(peer),
                None => {
                    let others: Vec<usize> = self.contacts.others().collect();
                    let message = format!(
                        "rank {rank} is waiting for any rank, but {} exited or dropped the communicator",
                        crate::base::error::name_ranks(&others)
                    );
                    verdict = Some(Error::about(ErrorKind::RankLost, others, message));
                }
            }
        }
        let suspicion = stall.suspicion.filter(|_| self.is_due(suspected + 2 * GRACE)).map(Error::from);
        self.notices.extend(verdict.or(suspicion).map(Notice::Verdict));
    }

    fn advance_agreements(&mut self) {
        self.agreements.values_mut().for_each(|agreement| agreement.advance(&mut self.contacts));
        let awaited = self.attempts.last().filter(|_| self.shrinking);
        let Some(outcome) = awaited.and_then(|attempt| self.agreements[attempt].outcome.clone()) else {
            return;
        };
        let (rank, size) = (self.contacts.rank, self.contacts.size);
        let admits = |view: &View| {
            view.members.iter().any(|member| member.0 == rank)
                && view.members.iter().all(|member| member.0 < size)
                && view.members.is_sorted_by(|one, next| one.0 < next.0)
        };
        let left_out = || {
            Error::about(
                ErrorKind::NoMajority,
                [rank],
                format!("the other ranks have gone on without rank {rank}; it can only join them anew"),
            )
        };
        self.shrinking = false;
        self.notices.push(Notice::Shrunk(
            outcome.map_err(Error::from).and_then(|view| Some(view).filter(admits).ok_or_else(left_out)),
        ));
    }
}
