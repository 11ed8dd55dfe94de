//! Stands in for the endpoints and the network between them.
//!
//! A connection delivers in order, and resumes after an outage with nothing lost. An end that has heard nothing for
//! the peer timeout and a heartbeat drops it, with the frames that wait. A rank that is gone refuses connections,
//! which is the evidence of its exit. One that cannot be dialled may leave none.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::fault::Paths;
use super::world::{Happening, World};
use super::{HEARTBEAT_TIME, TIMEOUT_TIME, Time};
use crate::membership::contacts::Absence;
use crate::membership::detector::Input;
use crate::membership::message::Message;

pub enum Payload {
    Control(Message),
    /// The endpoint's, which goes to every connected process whatever the failure detector thinks of it.
    Heartbeat,
    Data,
    /// The evidence of an exit.
    End,
}

pub struct Packet {
    pub from: usize,
    pub to: usize,
    /// How many connections between the two ranks the sender knew to have been dropped.
    generation: u32,
    payload: Payload,
}

/// One rank's end of its connection to another.
#[derive(Default)]
pub struct Connection {
    generation: u32,
    /// When the peer was last heard from, or else first dialled, by this rank's clock. `None` if it is not in use.
    heard: Option<Time>,
    is_answered: bool,
    last_arrival: Time,
}

#[derive(Default)]
pub struct Network {
    /// Each with the time at which it ends.
    pub outages: Vec<(Paths, Time)>,
    pub rejected: Vec<Paths>,
    /// What waits for a connection to be made again, by its sender and receiver.
    held: BTreeMap<(usize, usize), VecDeque<Packet>>,
}

impl World {
    fn connection(&mut self, rank: usize, peer: usize) -> &mut Connection {
        self.hosts[rank].connections.entry(peer).or_default()
    }

    fn can_dial(&self, rank: usize, peer: usize) -> bool {
        !self.hosts[peer].is_behind_nat || self.hosts[rank].is_behind_nat
    }

    pub fn delay(&mut self) -> Time {
        self.rng.u64(1..=self.longest_delay)
    }

    pub fn send(&mut self, from: usize, to: usize, payload: Payload) {
        let (clock, mut arrival) = (self.clock(from), self.now + self.delay());
        if matches!(payload, Payload::Control(_)) && self.connection(from, to).heard.is_none() {
            self.connection(from, to).heard = Some(clock);
            // The peer is asked, by way of other ranks, to dial back.
            arrival += if self.can_dial(from, to) { 0 } else { self.delay() / 4 };
        }
        let connection = self.connection(from, to);
        connection.last_arrival = connection.last_arrival.max(arrival);
        let (when, generation) = (connection.last_arrival, connection.generation);
        self.plan(when, Happening::Arrive(Packet { from, to, generation, payload }));
    }

    fn is_blocked(&self, from: usize, to: usize) -> bool {
        let is_answered = self.hosts[from].connections.get(&to).is_some_and(|it| it.is_answered);
        // The kernel takes a stopped process's bytes, but cannot finish a handshake for it.
        self.hosts[to].frozen_since.is_some() && !self.hosts[to].gone && !is_answered
            || self.network.outages.iter().any(|(paths, end)| self.now < *end && paths.contains(from, to))
    }

    /// Returns the rank that has something to do.
    pub fn arrive(&mut self, packet: Packet) -> Option<usize> {
        let pair = (packet.from, packet.to);
        if self.is_blocked(pair.0, pair.1) || self.network.held.contains_key(&pair) {
            self.network.held.entry(pair).or_default().push_back(packet);
            return None;
        }
        self.deliver(packet)
    }

    /// After the end of an outage, each direction of each connection resumes in its own time.
    pub fn redial(&mut self) {
        for (from, to) in self.network.held.keys().copied().collect::<Vec<_>>() {
            let when = self.now + self.delay();
            self.plan(when, Happening::Resume(from, to));
        }
    }

    pub fn resume(&mut self, from: usize, to: usize) -> Option<usize> {
        if self.is_blocked(from, to) {
            return None;
        }
        let mut packets = self.network.held.remove(&(from, to))?;
        if self.hosts[from].gone {
            // What a closed socket had yet to send may be lost to a reset.
            packets.truncate(self.rng.usize(..=packets.len()));
        }
        packets.into_iter().fold(None, |due, packet| self.deliver(packet).or(due))
    }

    fn deliver(&mut self, Packet { from, to, generation, payload }: Packet) -> Option<usize> {
        let is_rejected = self.network.rejected.iter().any(|paths| paths.contains(from, to));
        match payload {
            Payload::Data if is_rejected => None,
            Payload::Data => {
                self.ranks[to].work.receive(from);
                Some(to)
            }
            Payload::End => self.end(to, from, Absence::Refused),
            _ if generation != self.connection(from, to).generation => None,
            _ if is_rejected || self.hosts[to].gone => {
                if is_rejected || !self.hosts[to].killed || self.can_dial(from, to) {
                    self.refuse(from, to);
                }
                None
            }
            _ if generation < self.connection(to, from).generation => {
                // This tells the sender that the connection which it resumes has been dropped.
                self.send(to, from, Payload::Heartbeat);
                None
            }
            _ => {
                let mut due = None;
                if generation > std::mem::replace(&mut self.connection(to, from).generation, generation) {
                    due = self.end(to, from, Absence::Silent);
                }
                let is_new = !self.connection(to, from).is_answered;
                if matches!(payload, Payload::Control(_)) || self.connection(to, from).heard.is_some() {
                    let clock = self.clock(to);
                    let connection = self.connection(to, from);
                    (connection.heard, connection.is_answered) = (Some(clock), true);
                    if is_new {
                        self.send(to, from, Payload::Heartbeat);
                    }
                }
                let Payload::Control(message) = payload else { return due };
                self.ranks[to].inbox.push(Input::Message(from, message));
                Some(to)
            }
        }
    }

    fn refuse(&mut self, dialer: usize, peer: usize) {
        // A first contact that is refused is tried for a while longer.
        let patience = if self.connection(dialer, peer).is_answered { 0 } else { HEARTBEAT_TIME };
        let earliest = self.now + self.rng.u64(..=patience);
        let connection = self.connection(peer, dialer);
        connection.last_arrival = connection.last_arrival.max(earliest);
        self.send(peer, dialer, Payload::End);
    }

    /// Ends a rank's use of a connection, and tells its failure detector.
    fn end(&mut self, rank: usize, peer: usize, absence: Absence) -> Option<usize> {
        let connection = self.connection(rank, peer);
        let heard = Duration::from_millis(connection.heard.take()?);
        let input = match std::mem::take(&mut connection.is_answered) {
            true if absence == Absence::Refused => Input::Closed(peer),
            _ => Input::Unreachable(peer, absence, format!("host{peer}:1")),
        };
        self.ranks[rank].inbox.extend([Input::Heard(peer, heard), input]);
        Some(rank)
    }

    /// Tells a rank when it last heard from each peer, and drops the connections that have been down for too long.
    pub fn look_at_connections(&mut self, rank: usize) {
        let (clock, mut heard, mut down) = (self.clock(rank), Vec::new(), Vec::new());
        for (&peer, connection) in &self.hosts[rank].connections {
            let Some(time) = connection.heard else { continue };
            heard.push(Input::Heard(peer, Duration::from_millis(time)));
            if clock - time >= TIMEOUT_TIME + HEARTBEAT_TIME {
                down.push(peer);
            }
        }
        self.ranks[rank].inbox.splice(..0, heard);
        for peer in down {
            self.connection(rank, peer).generation += 1;
            self.end(rank, peer, Absence::Silent);
        }
    }

    pub fn peers(&self, rank: usize) -> Vec<usize> {
        let in_use = self.hosts[rank].connections.iter().filter(|(_, it)| it.heard.is_some());
        in_use.map(|(&peer, _)| peer).collect()
    }

    pub fn hang_up(&mut self, rank: usize) {
        self.hosts[rank].gone = true;
        for peer in self.peers(rank) {
            // A process that dies with unread bytes resets its connection, which by itself proves nothing.
            if !self.hosts[rank].killed || self.can_dial(peer, rank) || self.rng.bool() {
                self.send(rank, peer, Payload::End);
            }
        }
    }
}
