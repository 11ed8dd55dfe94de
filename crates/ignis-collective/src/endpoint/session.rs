//! The frames that two endpoints exchange, carried over one connection after another with none lost or repeated.
//!
//! Each end numbers its frames, keeps them until they are acknowledged, and sends them all again on a new
//! connection. It does no I/O.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::frame::Frame;
use crate::base::random;

/// What travels on a control connection. `F` is a frame, or a reference to one.
#[derive(Serialize, Deserialize)]
pub enum Packet<F> {
    /// The first on each connection: the sender's session, and the receiver's as the sender knows it.
    Begin {
        session: u64,
        known: Option<u64>,
    },
    /// Asks for `Received`.
    Heartbeat,
    /// How many frames the sender has received.
    Received(u64),
    Frame {
        number: u64,
        received: u64,
        frame: F,
    },
}

/// What a packet has turned out to be.
pub enum Arrival {
    Frame(Frame),
    /// It shows only that the peer is there.
    Life,
    /// It is meant for an earlier session of this end's, as the peer will soon find.
    Stale,
    /// The peer has ended the session, and with it all contacts.
    Ended,
    Garbled,
}

pub struct Session {
    id: u64,
    peer: Option<u64>,
    /// Whether the peer has shown on the present connection that it is in this session.
    is_confirmed: bool,
    /// The frames from number `acknowledged` on.
    unacknowledged: VecDeque<Frame>,
    acknowledged: u64,
    received: u64,
    owes_answer: bool,
}

impl Session {
    pub fn new() -> Self {
        Self {
            id: u64::from_le_bytes(random()),
            peer: None,
            is_confirmed: false,
            unacknowledged: VecDeque::new(),
            acknowledged: 0,
            received: 0,
            owes_answer: false,
        }
    }

    /// Whether the peer has ever answered.
    pub fn is_established(&self) -> bool {
        self.peer.is_some()
    }

    pub fn is_confirmed(&self) -> bool {
        self.is_confirmed
    }

    pub fn has_unacknowledged(&self) -> bool {
        !self.unacknowledged.is_empty()
    }

    pub fn owes_answer(&self) -> bool {
        self.owes_answer
    }

    /// The packets that open a new connection.
    pub fn begin(&mut self) -> impl Iterator<Item = Packet<&Frame>> {
        self.is_confirmed = false;
        let frames = (self.acknowledged..).zip(&self.unacknowledged);
        let frames = frames.map(|(number, frame)| Packet::Frame { number, received: self.received, frame });
        [Packet::Begin { session: self.id, known: self.peer }].into_iter().chain(frames)
    }

    /// Keeps a frame. Returns its packet, for the present connection if there is one.
    pub fn send(&mut self, frame: Frame) -> Packet<&Frame> {
        let index = self.unacknowledged.len();
        self.unacknowledged.push_back(frame);
        self.owes_answer = false;
        let (number, frame) = (self.acknowledged + index as u64, &self.unacknowledged[index]);
        Packet::Frame { number, received: self.received, frame }
    }

    pub fn answer(&mut self) -> Packet<&Frame> {
        self.owes_answer = false;
        Packet::Received(self.received)
    }

    /// Counts all frames as delivered, on a connection that ends only with its peer.
    pub fn forget_sent(&mut self) {
        self.acknowledge(self.acknowledged + self.unacknowledged.len() as u64);
    }

    /// Returns false if the peer claims more than was sent.
    fn acknowledge(&mut self, received: u64) -> bool {
        let count = received.saturating_sub(self.acknowledged);
        let is_possible = count <= self.unacknowledged.len() as u64;
        if is_possible {
            self.unacknowledged.drain(..count as usize);
            self.acknowledged += count;
        }
        is_possible
    }

    pub fn receive(&mut self, packet: Packet<Frame>) -> Arrival {
        match packet {
            Packet::Begin { session, .. } if self.peer.is_some_and(|known| known != session) => {
                Arrival::Ended
            }
            Packet::Begin { known, .. } if known.is_some_and(|known| known != self.id) => Arrival::Stale,
            Packet::Begin { session, .. } => {
                (self.peer, self.is_confirmed, self.owes_answer) = (Some(session), true, true);
                Arrival::Life
            }
            _ if !self.is_confirmed => Arrival::Stale,
            Packet::Heartbeat => {
                self.owes_answer = true;
                Arrival::Life
            }
            Packet::Received(received) if self.acknowledge(received) => Arrival::Life,
            Packet::Frame { number, received, frame }
                if number <= self.received && self.acknowledge(received) =>
            {
                self.owes_answer = true;
                if number < self.received {
                    return Arrival::Life;
                }
                self.received += 1;
                Arrival::Frame(frame)
            }
            Packet::Received(_) | Packet::Frame { .. } => Arrival::Garbled,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::encode;

    #[test]
    fn frames_arrive_once_and_in_order_whenever_connections_break() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut ends, mut wires) =
                ([Session::new(), Session::new()], [VecDeque::new(), VecDeque::new()]);
            let (mut sent, mut received) = ([0; 2], [0; 2]);
            for step in 0..1000 {
                let (end, is_calm) = (random.usize(..2), step >= 400);
                match random.u8(..20) {
                    choice if step == 0 || choice == 0 && !is_calm => {
                        wires = [0, 1].map(|end| ends[end].begin().map(|packet| encode(&packet)).collect());
                    }
                    1..5 if !is_calm => {
                        wires[end].push_back(encode(&ends[end].send(Frame::Reset(sent[end]))));
                        sent[end] += 1;
                    }
                    5 => wires[end].push_back(encode(&ends[end].answer())),
                    _ => match wires[1 - end]
                        .pop_front()
                        .map(|it| ends[end].receive(postcard::from_bytes(&it).unwrap()))
                    {
                        Some(Arrival::Frame(Frame::Reset(number))) => {
                            assert_eq!(number, received[end], "seed {seed}");
                            received[end] += 1;
                        }
                        other => assert!(matches!(other, None | Some(Arrival::Life)), "seed {seed}"),
                    },
                }
            }
            assert_eq!(sent, [received[1], received[0]], "seed {seed}");
            assert!(!ends.iter().any(Session::has_unacknowledged), "seed {seed}");
        }
    }

    #[test]
    fn a_new_session_at_one_end_ends_the_old_one_and_takes_none_of_its_frames() {
        let greet = |from: &mut Session| Vec::from_iter(from.begin().map(|packet| encode(&packet)));
        let take = |to: &mut Session, packets: Vec<Vec<u8>>| {
            Vec::from_iter(packets.iter().map(|packet| to.receive(postcard::from_bytes(packet).unwrap())))
        };
        let (mut old, mut new) = (Session::new(), Session::new());
        take(&mut old, greet(&mut Session::new()));
        old.send(Frame::Reset(1));
        let (from_old, from_new) = (greet(&mut old), greet(&mut new));
        assert!(matches!(take(&mut new, from_old)[..], [Arrival::Stale, Arrival::Stale]));
        assert!(matches!(take(&mut old, from_new)[..], [Arrival::Ended]));
    }
}
