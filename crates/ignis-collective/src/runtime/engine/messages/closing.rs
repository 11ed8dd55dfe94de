//! Withdraws the calls of a closing rank that can no longer match.
//!
//! A rank that closes with calls in flight tells its peers, behind its last message. A peer that is closing too then
//! knows that its receives from that rank are in vain, and its answer says the same of that rank's sends. A rank
//! that has no call in flight just leaves, which the failure detector reports.

#![forbid(unsafe_code)]

use super::frame::Frame;
use super::{Links, Matcher, PostedMessage};
use crate::{Error, ErrorKind};

/// What a peer has said.
#[derive(Default)]
pub struct Closing {
    sends_no_more: bool,
}

impl Closing {
    /// A binding may let a rank go on after it has finished its calls.
    #[inline]
    pub fn note_message(&mut self) {
        self.sends_no_more = false;
    }
}

impl Matcher {
    pub fn set_closing(&mut self, is_closing: bool, links: &Links) {
        self.is_closing = is_closing && !self.posted.is_empty();
        if self.is_closing {
            self.known.clone().into_iter().for_each(|peer| self.announce_closing(peer));
            if self.from_anyone > 0 {
                (0..links.state.topology.size()).for_each(|peer| self.introduce(peer, links));
            }
            self.withdraw_receives(links);
        }
    }

    pub(super) fn announce_closing(&mut self, peer: usize) {
        self.queue(peer, Frame::Closing);
        if self.peer(peer).closing.sends_no_more {
            self.queue(peer, Frame::Closed);
        }
    }

    pub(super) fn hear_closing(&mut self, peer: usize, links: &Links) {
        self.peer(peer).closing.sends_no_more = true;
        if self.is_closing {
            self.queue(peer, Frame::Closed);
            self.withdraw_receives(links);
        }
    }

    pub(super) fn hear_closed(&mut self, peer: usize, links: &Links) {
        if self.is_closing {
            self.withdraw_all(|send| send.awaits_clearance && send.peer == Some(peer), links);
        }
    }

    /// Takes the failure detector's word that these ranks have left. Returns whether that settles anything.
    pub fn hear_departure(&mut self, ranks: &[usize], links: &Links) -> bool {
        let before = (self.posted.len(), self.possible_senders().map(|ranks| ranks.len()));
        if self.is_closing {
            for &peer in ranks {
                self.introduce(peer, links);
                self.peer(peer).closing.sends_no_more = true;
                self.hear_closed(peer, links);
            }
            self.withdraw_receives(links);
        }
        before != (self.posted.len(), self.possible_senders().map(|ranks| ranks.len()))
    }

    /// While this rank is closing, the ranks from which a message may still come.
    pub fn possible_senders(&self) -> Option<Vec<usize>> {
        let may_send = |&peer: &usize| self.peers[peer].as_ref().is_none_or(|it| !it.closing.sends_no_more);
        self.is_closing.then(|| (0..self.peers.len()).filter(may_send).collect())
    }

    fn withdraw_receives(&mut self, links: &Links) {
        let senders = self.possible_senders().unwrap_or_default();
        let is_in_vain =
            |peer: Option<usize>| peer.map_or(senders.is_empty(), |it| senders.binary_search(&it).is_err());
        self.withdraw_all(|receive| !receive.committed && is_in_vain(receive.peer), links);
    }

    fn withdraw_all(&mut self, is_in_vain: impl Fn(&PostedMessage) -> bool, links: &Links) {
        let rank = links.state.rank;
        for id in Vec::from_iter(self.posted.iter().filter(|(_, it)| is_in_vain(it)).map(|(&id, _)| id)) {
            self.end(id, |posted| {
                let call = posted.message.signature();
                let message = format!(
                    "{call} was withdrawn when rank {rank} closed, since no call can match it any more"
                );
                Err(Error::about(ErrorKind::Cancelled, posted.peer, message))
            });
        }
    }
}
