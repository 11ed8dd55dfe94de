//! Ends the calls that can no longer match, because this rank or its peer is closing, or the peer has left.
//!
//! A rank that closes with calls in flight tells its peers, behind its last message. A peer then knows that its
//! receives from that rank are in vain. If it is closing too, its answer says the same of that rank's sends. A rank
//! that has no call in flight just leaves, which the failure detector reports.

#![forbid(unsafe_code)]

use super::frame::Frame;
use super::{Links, Matcher, PostedMessage};
use crate::model::message::Fit;
use crate::{Error, ErrorKind};

/// The number of a rank's last collective, once it is closing.
pub type Closing = Option<u64>;

fn is_closing(peer: usize, rank: usize) -> Error {
    let message = format!("rank {peer} is closing its communicator, but rank {rank} is waiting for it");
    Error::about(ErrorKind::RankLost, [peer], message)
}

impl Matcher {
    pub fn set_closing(&mut self, closing: Closing, links: &Links) {
        self.closing = closing.filter(|_| !self.posted.is_empty());
        if self.closing.is_some() {
            self.known.clone().into_iter().for_each(|peer| self.announce_closing(peer));
            if self.from_anyone > 0 {
                (0..links.state.topology.size()).for_each(|peer| self.introduce(peer, links));
            }
            self.withdraw_receives(links);
        }
    }

    pub(super) fn announce_closing(&mut self, peer: usize) {
        let Some(last) = self.closing else { return };
        self.queue(peer, Frame::Closing(last));
        if self.peer(peer).closing.is_some() {
            self.queue(peer, Frame::Closed);
        }
    }

    pub(super) fn hear_closing(&mut self, peer: usize, last: u64, links: &Links) {
        self.peer(peer).closing = Some(last);
        if self.closing.is_some() {
            self.queue(peer, Frame::Closed);
            self.withdraw_receives(links);
        } else {
            let error = is_closing(peer, links.state.rank);
            self.end_all(|receive| !receive.committed && receive.peer == Some(peer), |_| error.clone());
        }
    }

    pub(super) fn hear_closed(&mut self, peer: usize, links: &Links) {
        if self.closing.is_some() {
            self.withdraw_all(|send| send.awaits_clearance && send.peer == Some(peer), links);
        }
    }

    /// The error for a new receive from `peer`, if no message can come any more.
    #[inline]
    pub(super) fn refusal(&mut self, peer: usize, links: &Links) -> Option<Error> {
        self.peer(peer).closing.map(|_| is_closing(peer, links.state.rank))
    }

    /// The error for a collective that a closing peer will never make.
    pub fn absentee(&self, sequence: u64, links: &Links) -> Option<Error> {
        let is_absent = |&&peer: &&usize| {
            self.peers[peer].as_ref().is_some_and(|it| it.closing.is_some_and(|last| last < sequence))
        };
        self.known.iter().find(is_absent).map(|&peer| is_closing(peer, links.state.rank))
    }

    /// Takes the failure detector's word that the ranks of `departure` have left. Returns whether that settles
    /// anything. If not, the error must fail the communicator.
    pub fn hear_departure(&mut self, departure: &Error, links: &Links) -> bool {
        let (ranks, size) = (departure.ranks(), links.state.topology.size());
        let before = (self.posted.len(), self.possible_senders().map(|ranks| ranks.len()));
        if self.closing.is_some() {
            for &peer in ranks {
                self.introduce(peer, links);
                self.peer(peer).closing.get_or_insert(u64::MAX);
                self.hear_closed(peer, links);
            }
            self.withdraw_receives(links);
        } else {
            // An exact receive is part of a fixed pattern, as a collective is. The others may only be listening.
            let is_optional = |call: &PostedMessage| !call.committed && call.message.fit != Fit::Exact;
            let has_left =
                |peer: Option<usize>| peer.map_or(ranks.len() + 1 == size, |it| ranks.contains(&it));
            self.end_all(|call| is_optional(call) && has_left(call.peer), |_| departure.clone());
        }
        before != (self.posted.len(), self.possible_senders().map(|ranks| ranks.len()))
    }

    /// While this rank is closing, the ranks from which a message may still come.
    pub fn possible_senders(&self) -> Option<Vec<usize>> {
        let may_send = |&peer: &usize| self.peers[peer].as_ref().is_none_or(|it| it.closing.is_none());
        self.closing.map(|_| (0..self.peers.len()).filter(may_send).collect())
    }

    fn withdraw_receives(&mut self, links: &Links) {
        let senders = self.possible_senders().unwrap_or_default();
        let is_in_vain =
            |peer: Option<usize>| peer.map_or(senders.is_empty(), |it| senders.binary_search(&it).is_err());
        self.withdraw_all(|receive| !receive.committed && is_in_vain(receive.peer), links);
    }

    fn withdraw_all(&mut self, is_in_vain: impl Fn(&PostedMessage) -> bool, links: &Links) {
        self.end_all(is_in_vain, |posted| {
            let (call, rank) = (posted.message.signature(), links.state.rank);
            let message =
                format!("{call} was withdrawn when rank {rank} closed, since no call can match it any more");
            Error::about(ErrorKind::Cancelled, posted.peer, message)
        });
    }

    fn end_all(
        &mut self,
        is_in_vain: impl Fn(&PostedMessage) -> bool,
        error: impl Fn(&PostedMessage) -> Error,
    ) {
        for id in Vec::from_iter(self.posted.iter().filter(|(_, it)| is_in_vain(it)).map(|(&id, _)| id)) {
            self.end(id, |posted| Err(error(posted)));
        }
    }
}
