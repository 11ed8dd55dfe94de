//! Decides when a rank is lost, and on what evidence.

use super::contacts::{Absence, Contact, Doubt};
use super::detector::Membership;
use super::message::{Failure, Message};
use crate::{Error, ErrorKind};

const REMEDY: &str = "if it is alive, open that port in any firewall (IGNIS_PORTS chooses the ports), \
    or set IGNIS_ADVERTISE to an address that reaches it, or IGNIS_INTERFACE to a network that both hosts are on";

impl Membership {
    pub(super) fn notice_closed(&mut self, peer: usize) {
        let (rank, now, long_silence) = (self.contacts.rank, self.contacts.now, self.contacts.long_silence());
        let (is_neighbour, heartbeat) = (self.contacts.neighbours.contains(&peer), self.contacts.heartbeat);
        let contact = self.contacts.entry(peer);
        if !contact.has_spoken {
            // A rank that closes just as it is first contacted has no time to say goodbye.
            return self.notice_unreachable(
                peer,
                Absence::Refused,
                "a connection that it closed at once".into(),
            );
        }
        (contact.is_told, contact.has_closed) = (true, true);
        // After a silence, the peer may have given this rank up, and a reset may have destroyed the message that said so.
        let (absence, words) = if now < self.paused_until {
            (Absence::Silent, "is lost")
        } else if now - contact.heard >= long_silence || contact.heard < contact.trusted_from {
            (Absence::ExitedLate, "is lost")
        } else if !is_neighbour && contact.heard < contact.first_heard.saturating_add(heartbeat) {
            // Its first words may have waited out a partition, which this rank was not yet watching for.
            (Absence::Refused, "died")
        } else {
            (Absence::Exited, "died")
        };
        if self.contacts.mark(peer, absence) && self.contacts.entry(peer).left_after.is_none() {
            let message = format!("rank {peer} {words}: its connection to rank {rank} was closed");
            self.lose(peer, ErrorKind::RankLost, message);
        }
    }

    pub(super) fn notice_unreachable(&mut self, peer: usize, absence: Absence, tried: String) {
        let contact = self.contacts.entry(peer);
        (contact.tried, contact.is_told) = (tried, true);
        contact.has_closed |= absence == Absence::Refused;
        let was_quiet = contact.is_quiet;
        if !self.contacts.mark(peer, absence) {
            return;
        }
        if absence == Absence::Silent {
            self.lose_unreachable(peer);
        } else if was_quiet || self.contacts.now < self.paused_until {
            self.contacts.raise(Doubt::Silence);
        }
    }

    pub(super) fn notice_silence(&mut self) {
        let present = self.contacts.known.iter().filter(|(_, contact)| contact.absence.is_none());
        for peer in present.map(|(&peer, _)| peer).collect::<Vec<_>>() {
            let &mut Contact { heard, host_answered, .. } = self.contacts.entry(peer);
            if self.contacts.is_due(heard.saturating_add(self.contacts.long_silence())) {
                self.contacts.entry(peer).is_quiet = true;
            }
            if self.contacts.is_due(self.limits.deadline(heard, host_answered)) {
                self.lose_to_silence(peer, self.contacts.now < host_answered + self.limits.peer_timeout);
            } else {
                self.test_suspicion(peer);
            }
        }
    }

    /// Adopts another rank's word that the peer is lost, unless the peer answers a ping.
    fn test_suspicion(&mut self, peer: usize) {
        let contact = self.contacts.entry(peer);
        let Some((absence, pinged)) = contact.suspicion else { return };
        if contact.has_answered_ping(pinged) {
            contact.suspicion = None;
        } else if contact.is_quiet || self.contacts.is_ping_overdue(pinged) {
            self.contacts.mark(peer, absence);
        }
    }

    pub(super) fn hear_failure(&mut self, failure: Failure) {
        let gone = failure.gone.filter(|&(lost, _)| lost < self.contacts.size && self.failure.is_none());
        match gone {
            Some((lost, absence)) if lost == self.contacts.rank => self.take_blame(absence),
            // Dialling a dead rank would slow every recovery down. If it matters, a shrink's check does so.
            Some((lost, absence)) if absence != Absence::Silent && !self.contacts.entry(lost).has_spoken => {
                self.contacts.mark(lost, absence);
            }
            // The fault may lie with the rank that lost it, or with the path between the two.
            Some((lost, absence)) if self.contacts.entry(lost).absence.is_none() => {
                self.contacts.entry(lost).suspicion = Some((absence, self.contacts.now));
                self.contacts.ping(lost);
            }
            _ => {}
        }
        self.spread(Failure { gone, ..failure });
    }

    pub(super) fn hear_ignoring(&mut self, peer: usize, absence: Absence) {
        self.take_blame(absence);
        self.contacts.entry(peer).ignores_us = true;
        if self.contacts.mark(peer, Absence::Silent) {
            let rank = self.contacts.rank;
            let message = format!("rank {rank} is lost: rank {peer} could not reach it, and has given it up");
            self.spread(Failure::new(&Error::about(ErrorKind::RankLost, [rank], message), None, 0));
        }
    }

    /// Another rank takes this one for absent.
    fn take_blame(&mut self, absence: Absence) {
        self.is_blamed |= self.failure.is_none();
        self.contacts.raise(if absence == Absence::Silent { Doubt::Silence } else { Doubt::FalseExit });
    }

    /// A refused connection counts as an exit only while no rank knows of a silence. So after a failure, each rank
    /// watches the next one that has not closed, which leaves no partition unseen, and passes its doubts on.
    pub(super) fn keep_survivors_informed(&mut self) {
        if self.failure.is_none() || !self.is_in_use() {
            return;
        }
        let (rank, size) = (self.contacts.rank, self.contacts.size);
        let may_be_open = |&peer: &usize| self.contacts.absence(peer).is_none_or(|it| it == Absence::Silent);
        if let Some(next) = (rank + 1..size).chain(0..rank).find(may_be_open) {
            self.contacts.watch(next);
        }
        if std::mem::replace(&mut self.shared_doubt, self.contacts.doubt) < self.contacts.doubt {
            self.contacts.tell_all(&Message::Doubt(self.contacts.doubt));
        }
    }

    pub(super) fn lose_unreachable(&mut self, peer: usize) {
        let (rank, is_joining) = (self.contacts.rank, !self.ready && !self.is_derived);
        if self.contacts.absence(peer) != Some(Absence::Silent) && !is_joining {
            let message = format!(
                "rank {peer} died or left before rank {rank} could reach it{}",
                self.unless_rejected(peer)
            );
            return match &self.parent_failure {
                Some(cause) => self.spread(Failure::new(cause, None, 0)),
                None => self.lose(peer, ErrorKind::RankLost, message),
            };
        }
        let contact = self.contacts.entry(peer);
        let remedy = if contact.has_spoken { String::new() } else { format!("; {REMEDY}") };
        let message = format!("rank {rank} cannot reach rank {peer}: tried {}{remedy}", contact.tried);
        self.lose(peer, if is_joining { ErrorKind::Connection } else { ErrorKind::RankLost }, message);
    }

    /// The end of an error that says a rank has exited, if a firewall would explain the evidence as well.
    pub(super) fn unless_rejected(&self, peer: usize) -> String {
        let refuses = |it: &Contact| !it.has_spoken && it.absence == Some(Absence::Refused);
        match (self.remote_addresses)(peer).filter(|_| self.contacts.known.get(&peer).is_some_and(refuses)) {
            Some(addresses) => format!("; it takes no connection at {addresses}; {REMEDY}"),
            None => String::new(),
        }
    }

    pub(super) fn lose_to_silence(&mut self, peer: usize, host_answers: bool) {
        if !self.contacts.mark(peer, Absence::Silent) {
            return;
        }
        let (rank, silence) = (self.contacts.rank, self.limits.describe(host_answers));
        let contact = self.contacts.entry(peer);
        match (self.remote_addresses)(peer).filter(|_| !contact.has_spoken && !host_answers) {
            Some(addresses) => {
                contact.tried = format!("{addresses} {silence}");
                self.lose_unreachable(peer);
            }
            None => {
                let message = format!("rank {peer} is lost: rank {rank} has not heard from it {silence}");
                self.lose(peer, ErrorKind::RankLost, message);
            }
        }
    }

    fn lose(&mut self, peer: usize, kind: ErrorKind, message: String) {
        let gone = self.contacts.absence(peer).map(|absence| (peer, absence));
        let failure = Failure::new(&Error::about(kind, [peer], message), gone, 0);
        if gone == Some((peer, Absence::Silent)) && self.contacts.entry(peer).has_spoken {
            // If it resumes, this tells it why it has been given up.
            self.contacts.outbox.push((peer, Message::Failed(failure.clone())));
        }
        self.spread(failure);
    }
}
