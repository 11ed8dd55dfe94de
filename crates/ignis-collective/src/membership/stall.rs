//! Finds out why a call has stopped making progress.

use std::collections::BTreeSet;
use std::time::Duration;

use super::detector::{GRACE, Membership, Output};
use super::message::Message;
use crate::base::error::WireError;
use crate::model::recorder::FlightRecorder;
use crate::{Error, ErrorKind};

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

#[derive(Clone)]
pub struct StallInquiry {
    stall: Stall,
    next_query: Duration,
    /// When the stall's suspicion was first reported.
    suspected: Duration,
}

impl StallInquiry {
    pub fn new(stall: Stall, before: Option<Self>, now: Duration) -> Self {
        let same = before.filter(|before| before.stall.suspicion == stall.suspicion);
        Self { stall, next_query: now, suspected: same.map_or(now, |before| before.suspected) }
    }
}

impl Membership {
    pub fn stall(&self) -> Option<&Stall> {
        self.stall.as_ref().map(|inquiry| &inquiry.stall)
    }

    pub(super) fn look_into_stall(&mut self, recorder: &FlightRecorder) {
        let Some(StallInquiry { stall, next_query, suspected }) = self.stall.clone() else { return };
        let rank = self.contacts.rank;
        if self.contacts.is_due(next_query) {
            self.stall = Some(StallInquiry {
                stall: stall.clone(),
                next_query: self.contacts.now + QUERY_EVERY,
                suspected,
            });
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
            self.contacts.wake = self.contacts.wake.min(self.contacts.now + QUERY_EVERY);
        }
        // A peer that left after the call has sent all its part, however slowly that comes.
        let owing: Vec<usize> = stall
            .peers
            .iter()
            .copied()
            .filter(|peer| self.contacts.known.get(peer).is_none_or(|it| it.left_after < stall.call))
            .collect();
        let mut diagnosis =
            owing.into_iter().chain(stall.partners).find(|&peer| self.has_long_gone(peer)).map(|peer| {
                Error::about(
                    ErrorKind::RankLost,
                    [peer],
                    format!(
                        "rank {peer} exited or dropped its communicator, but rank {rank} is waiting for it{}",
                        self.unless_rejected(peer)
                    ),
                )
            });
        if stall.anyone && self.contacts.size > 1 {
            // Ranks are contacted one at a time, since one that is still there shows that a message may yet come.
            match self.contacts.others().find(|&peer| !self.has_long_gone(peer)) {
                Some(peer) => self.contacts.watch(peer),
                None => {
                    let others: Vec<usize> = self.contacts.others().collect();
                    let message = format!(
                        "rank {rank} is waiting for any rank, but {} exited or dropped the communicator",
                        crate::base::error::name_ranks(&others)
                    );
                    diagnosis = Some(Error::about(ErrorKind::RankLost, others, message));
                }
            }
        }
        let suspicion =
            stall.suspicion.filter(|_| self.contacts.is_due(suspected + 2 * GRACE)).map(Error::from);
        self.outputs.extend(diagnosis.or(suspicion).map(Output::Diagnosis));
    }
}
