//! How survivors agree on who is left: one decision of Paxos.
//!
//! The *leader* is the lowest rank that is not gone, and its rank is its ballot number. Each rank votes
//! to it, and so promises to accept nothing from earlier leaders. When every rank has voted or is gone,
//! the leader proposes the voters, unless one of them has accepted an earlier proposal, which may have
//! been decided and so must stand. It decides once a quorum has accepted.
//!
//! [`Tally`] says what a quorum is. It leaves out ranks that have exited, which two more steps make safe:
//!
//! - A voter accepts only once no absent rank can take its later end for an exit.
//! - Voters that are not more than half of all ranks first *check* that the absent ranks are out of their reach too.
//!
//! A leader with no quorum abstains, so that its voters turn to the next, if the check shows that one may do better.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::contacts::{Absence, Contacts, Doubt};
use super::message::{Attempt, Ballot, Decision, GiveUp, Message, Request, Vote};
use super::quorum::Tally;
use crate::base::error::{WireError, name_ranks};
use crate::{Error, ErrorKind};

#[derive(Clone, Debug, Default)]
pub(crate) struct Terms {
    pub exclude: Vec<usize>,
    pub allow_minority: bool,
}

/// A leader's request to its voters. It is made anew if one of them is lost meanwhile.
struct Round {
    voters: Vec<usize>,
    awaited: BTreeSet<usize>,
    is_check: bool,
    /// The absent ranks that have answered a voter's check.
    reached: BTreeSet<usize>,
}

pub struct Agreement {
    attempt: Attempt,
    /// Set once this rank has called shrink. Others' votes may come before that.
    own: Option<Vote>,
    allow_minority: bool,
    leader: Option<usize>,
    /// Why this rank has stopped waiting, for each new leader to hear of.
    gave_up: Option<GiveUp>,
    votes: BTreeMap<usize, Vote>,
    /// Other leaders, which wait for this rank's vote or else for the outcome.
    pollers: BTreeSet<usize>,
    abstainers: BTreeSet<usize>,
    /// As a voter: the request that it has yet to answer, with its round and when it came.
    request: Option<(u32, Request, Duration)>,
    /// As the leader: the number of the last round, and that round until it ends.
    rounds: u32,
    round: Option<Round>,
    /// As the leader: what it has proposed, which later rounds must repeat.
    proposal: Option<Decision>,
    pub outcome: Option<Result<Decision, WireError>>,
}

impl Agreement {
    pub fn new(attempt: Attempt) -> Self {
        Self {
            attempt,
            own: None,
            allow_minority: false,
            leader: None,
            gave_up: None,
            votes: BTreeMap::new(),
            pollers: BTreeSet::new(),
            abstainers: BTreeSet::new(),
            request: None,
            rounds: 0,
            round: None,
            proposal: None,
            outcome: None,
        }
    }

    pub fn enter(&mut self, vote: Vote, allow_minority: bool) {
        (self.own, self.allow_minority) = (Some(vote), allow_minority);
    }

    fn send(&mut self, contacts: &mut Contacts, peer: usize, ballot: Ballot) {
        if peer == contacts.rank {
            self.hear(contacts, peer, ballot);
        } else {
            contacts.send(peer, Message::Shrink(self.attempt.clone(), ballot));
        }
    }

    fn is_excluded(&self, rank: usize) -> bool {
        self.attempt.exclude.binary_search(&rank).is_ok()
    }

    fn is_gone(&self, contacts: &Contacts, rank: usize) -> bool {
        self.is_excluded(rank) || self.abstainers.contains(&rank) || contacts.absence(rank).is_some()
    }

    fn missing(&self, contacts: &Contacts) -> impl Iterator<Item = usize> {
        (0..contacts.size).filter(|&rank| !self.votes.contains_key(&rank) && !self.is_gone(contacts, rank))
    }

    pub fn give_up(&mut self, contacts: &mut Contacts, why: GiveUp) {
        self.gave_up = Some(why);
        self.send(contacts, self.leader.unwrap_or(contacts.rank), Ballot::GiveUp(why));
    }

    pub fn hear(&mut self, contacts: &mut Contacts, peer: usize, ballot: Ballot) {
        match (ballot, &self.outcome) {
            (Ballot::Decided(_) | Ballot::Accept(_) | Ballot::Checked(..) | Ballot::Abstain, Some(_)) => {}
            (_, Some(_)) => self.tell_outcome(contacts, peer),
            (Ballot::Poll, None) => _ = self.pollers.insert(peer),
            (Ballot::Abstain, None) => _ = self.abstainers.insert(peer),
            (Ballot::Decided(outcome), None) => self.decide(contacts, outcome),
            (Ballot::Vote(vote), None) => drop(self.votes.insert(peer, vote)),
            (Ballot::Request(round, request), None) => {
                if self.leader == Some(peer) {
                    self.take_request(contacts, peer, round, request);
                }
            }
            (Ballot::Checked(number, view, reached), None) => {
                if let Some(round) = self.round.as_mut().filter(|_| number == self.rounds) {
                    round.awaited.remove(&peer);
                    round.reached.extend(reached);
                    self.votes.entry(peer).and_modify(|vote| vote.view = view);
                }
            }
            (Ballot::Accept(number), None) => {
                if let Some(round) = self.round.as_mut().filter(|_| number == self.rounds) {
                    round.awaited.remove(&peer);
                }
            }
            (Ballot::GiveUp(why), None) => {
                let missing: Vec<usize> = self.missing(contacts).collect();
                if !missing.is_empty() {
                    let error = match why {
                        GiveUp::TimedOut(limit) => {
                            let message = format!(
                                "shrink timed out after {limit:?}: {} did not call it",
                                name_ranks(&missing)
                            );
                            Error::about(ErrorKind::Timeout, missing, message)
                        }
                        GiveUp::Aborted => Error::about(
                            ErrorKind::Aborted,
                            [peer],
                            format!("rank {peer} aborted the shrink"),
                        ),
                    };
                    self.decide(contacts, Err((&error).into()));
                }
            }
        }
    }

    fn take_request(&mut self, contacts: &mut Contacts, leader: usize, round: u32, mut request: Request) {
        request.absent.retain(|&(rank, _)| rank < contacts.size && rank != contacts.rank);
        for &(rank, absence) in &request.absent {
            if request.proposal.is_some() {
                contacts.mark(rank, absence);
            } else if may_answer(contacts, rank) {
                contacts.ping(rank);
            }
        }
        if let (Some(own), Some(decision)) = (&mut self.own, &request.proposal) {
            own.accepted = Some((leader, decision.clone()));
        }
        self.request = Some((round, request, contacts.now));
    }

    /// Answers the leader's request, if this rank is ready to.
    fn answer(&mut self, contacts: &mut Contacts, leader: usize) {
        let Some((round, Request { absent, proposal }, since)) = &self.request else { return };
        let answer = if proposal.is_some() {
            let mut silent = absent.iter().filter(|(_, absence)| *absence == Absence::Silent);
            if !silent.all(|&(rank, _)| contacts.is_parted_from(rank)) {
                return;
            }
            Ballot::Accept(*round)
        } else {
            let (reached, unheard): (Vec<_>, Vec<_>) =
                absent.iter().partition(|(rank, _)| contacts.entry(*rank).has_answered_ping(*since));
            if unheard.iter().any(|&(rank, _)| may_answer(contacts, rank))
                && !contacts.is_ping_overdue(*since)
            {
                return;
            }
            if reached.iter().any(|&(_, absence)| absence != Absence::Silent) {
                contacts.raise(Doubt::FalseExit);
            }
            Ballot::Checked(*round, contacts.view(), reached.into_iter().map(|(rank, _)| rank).collect())
        };
        self.request = None;
        self.send(contacts, leader, answer);
    }

    /// Takes the next step, if there is one.
    pub fn advance(&mut self, contacts: &mut Contacts) {
        let (Some(own), None) = (&self.own, &self.outcome) else { return };
        let rank = contacts.rank;
        let leader =
            (self.leader.unwrap_or(0)..rank).find(|&lower| !self.is_gone(contacts, lower)).unwrap_or(rank);
        if self.leader.replace(leader) != Some(leader) {
            let own = Vote { view: contacts.view(), ..own.clone() };
            self.request = None;
            if leader == rank {
                self.votes.insert(rank, own);
                for peer in self.missing(contacts).collect::<Vec<_>>() {
                    self.send(contacts, peer, Ballot::Poll);
                }
            } else {
                self.send(contacts, leader, Ballot::Vote(own));
                // If many low ranks are gone, the next few may be too. They are all watched now, because finding
                // that out one timeout at a time would be too slow.
                (leader..rank.min(leader * 8))
                    .filter(|&next| !self.is_excluded(next))
                    .for_each(|next| contacts.watch(next));
            }
            if let Some(why) = self.gave_up {
                self.give_up(contacts, why);
            }
        }
        self.answer(contacts, leader);
        while leader == rank && self.outcome.is_none() && !self.waits(contacts) {
            self.lead(contacts);
            self.answer(contacts, leader);
        }
    }

    fn waits(&self, contacts: &Contacts) -> bool {
        match &self.round {
            None => self.missing(contacts).next().is_some(),
            Some(round) => round.awaited.iter().any(|&peer| !self.is_gone(contacts, peer)),
        }
    }

    /// Begins the next round, or decides.
    fn lead(&mut self, contacts: &mut Contacts) {
        let ranks = (0..contacts.size).filter(|&rank| !self.is_excluded(rank));
        let (absent, voters): (Vec<_>, Vec<_>) = ranks.partition(|&rank| self.is_gone(contacts, rank));
        let ended = self.round.take().filter(|round| round.voters == voters);
        let own = contacts.view();
        let tally = Tally::new(voters, &absent, self.votes.values().map(|vote| &vote.view).chain([&own]));
        let proposal = match (ended, self.proposal.clone()) {
            (Some(Round { is_check: false, .. }), Some(decision)) => {
                return self.decide(contacts, Ok(decision));
            }
            (Some(check), _) if !tally.is_quorum() => return self.refuse(contacts, &tally, &check.reached),
            (None, _) if !self.allow_minority && !tally.is_beyond_doubt() => None,
            (_, proposal) => Some(proposal.unwrap_or_else(|| self.choose(&tally))),
        };
        // A majority need not look for the absent ranks. But accepting parts the voters from them for good, so its
        // check shows first that no voter is just about to give this leader up.
        let absent = if proposal.is_none() && tally.is_majority_of_all() { Vec::new() } else { tally.absent };
        let voters = tally.voters;
        let (awaited, is_check) = (voters.iter().copied().collect(), proposal.is_none());
        self.rounds += 1;
        self.round = Some(Round { voters: voters.clone(), awaited, is_check, reached: BTreeSet::new() });
        self.proposal = self.proposal.take().or(proposal.clone());
        let request = Ballot::Request(self.rounds, Request { absent, proposal });
        voters.into_iter().for_each(|peer| self.send(contacts, peer, request.clone()));
    }

    fn choose(&self, tally: &Tally) -> Decision {
        let earlier =
            self.votes.values().filter_map(|vote| vote.accepted.as_ref()).max_by_key(|(leader, _)| *leader);
        earlier.map(|(_, decision)| decision.clone()).unwrap_or_else(|| {
            let members = tally.members(|rank| &self.votes[&rank].view);
            Decision {
                members: members.iter().map(|&rank| (rank, self.votes[&rank].port)).collect(),
                completed: members.iter().map(|rank| self.votes[rank].completed).min().unwrap_or(0),
            }
        })
    }

    fn refuse(&mut self, contacts: &mut Contacts, tally: &Tally, reached: &BTreeSet<usize>) {
        let outcome = Err(WireError::from(&tally.refusal()));
        if !tally.is_quorum_without_leader(reached.difference(&self.abstainers).count()) {
            let rank = contacts.rank;
            for &voter in tally.voters.iter().filter(|&&voter| voter != rank) {
                self.votes.remove(&voter);
                self.send(contacts, voter, Ballot::Decided(outcome.clone()));
            }
        }
        self.decide(contacts, outcome);
    }

    fn decide(&mut self, contacts: &mut Contacts, outcome: Result<Decision, WireError>) {
        (self.outcome, self.request) = (Some(outcome), None);
        self.votes.remove(&contacts.rank);
        let waiting = std::mem::take(&mut self.votes).into_keys().chain(std::mem::take(&mut self.pollers));
        waiting.for_each(|peer| self.tell_outcome(contacts, peer));
    }

    fn tell_outcome(&self, contacts: &mut Contacts, peer: usize) {
        let ballot = match self.outcome.clone() {
            // That holds only for one leader's voters. The peer may be on the side that has a majority.
            Some(Err(error)) if Error::from(error.clone()).kind() == ErrorKind::NoMajority => Ballot::Abstain,
            Some(outcome) => Ballot::Decided(outcome),
            None => return,
        };
        contacts.send(peer, Message::Shrink(self.attempt.clone(), ballot));
    }
}

/// Whether a ping is worth sending. It is for a rank that has exited only by another's word.
fn may_answer(contacts: &Contacts, rank: usize) -> bool {
    contacts.known.get(&rank).is_none_or(|it| !it.has_closed && it.absence != Some(Absence::Silent))
}
