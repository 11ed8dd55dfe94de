//! The clock, the network and the faults. Connections behave as TCP's do: ordered, held up by a
//! partition, closed by a death, and reset or refused by a rank that is no longer there.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use fastrand::Rng;

use super::rank::{Phase, Rank};
use super::work::Work;
use super::{HEARTBEAT, PEER_TIMEOUT, Scenario};
use crate::membership::contacts::Absence;
use crate::membership::detector::Input;
use crate::membership::message::Message;

/// Milliseconds.
pub type Time = u64;
/// Whatever has not ended this long after the last fault hangs.
const HORIZON: Time = 15 * PEER_TIMEOUT.as_millis() as Time;

/// One with no length lasts for good.
#[derive(Clone, Debug)]
pub enum Fault {
    Kill(usize),
    Freeze(usize, Option<Time>),
    Cut(BTreeSet<usize>, Option<Time>),
}

enum Packet {
    Control(Message),
    /// The endpoint's, which goes to every connected process whatever the failure detector thinks of it.
    Heartbeat,
    Data,
    End,
}

enum Happening {
    Arrive(usize, usize, Packet),
    Wake(usize),
    Thaw(usize, Time),
    Heal,
    Close(usize),
}

#[derive(Default)]
pub struct Host {
    pub killed: bool,
    pub frozen: bool,
    /// Killed, or it has dropped the communicator.
    gone: bool,
    /// Its clock stands still while it is frozen.
    behind: Time,
    wake: Time,
    last_heartbeat: Time,
    connected: BTreeSet<usize>,
    last_arrival: BTreeMap<usize, Time>,
    pub sent: usize,
}

pub struct World {
    pub ranks: Vec<Rank>,
    pub hosts: Vec<Host>,
    /// YieldPolicy in which more than heartbeats were sent.
    pub steps: usize,
    /// The faults that have struck.
    pub struck: Vec<Fault>,
    pending: VecDeque<(usize, Fault)>,
    rng: Rng,
    now: Time,
    last_fault: Time,
    longest_delay: Time,
    agenda: BTreeMap<Time, Vec<Happening>>,
    cut: BTreeSet<usize>,
    held: Vec<(usize, usize, Packet)>,
    closing: bool,
}

impl World {
    pub fn new(scenario: &Scenario) -> Self {
        let (mut rng, size) = (Rng::with_seed(scenario.seed), scenario.topology.size());
        let most_delay = [0, 20, 3 * PEER_TIMEOUT.as_millis() as Time][rng.usize(..3)];
        let mut start =
            |(rank, work)| Rank::new(rank, size, work, Duration::from_millis(rng.u64(0..=most_delay)));
        Self {
            ranks: Work::for_all(&scenario.request, &scenario.topology)
                .into_iter()
                .enumerate()
                .map(&mut start)
                .collect(),
            hosts: (0..size).map(|_| Host::default()).collect(),
            steps: 0,
            struck: Vec::new(),
            pending: scenario.faults.iter().cloned().collect(),
            longest_delay: scenario.longest_delay,
            rng,
            now: 0,
            last_fault: 0,
            agenda: [(0, (0..size).map(Happening::Wake).collect())].into(),
            cut: BTreeSet::new(),
            held: Vec::new(),
            closing: false,
        }
    }

    /// Until every running rank has ended its shrink, or nothing is left to wait for.
    pub fn run(&mut self) {
        let is_over = |world: &Self| {
            let mut phases = world.ranks.iter().zip(&world.hosts).filter(|(_, host)| !host.killed);
            phases.all(|(rank, _)| match rank.phase {
                Phase::Idle => world.struck.is_empty(),
                Phase::Done(_) => true,
                _ => false,
            })
        };
        while self.now < self.last_fault + HORIZON && !is_over(self) && self.tick() {}
    }

    pub fn run_for(&mut self, time: Duration) {
        let until = self.now + time.as_millis() as Time;
        while self.agenda.first_key_value().is_some_and(|(&next, _)| next <= until) && self.tick() {}
    }

    fn tick(&mut self) -> bool {
        let Some((now, happenings)) = self.agenda.pop_first() else { return false };
        self.now = now;
        let mut due = BTreeSet::new();
        for happening in happenings {
            match happening {
                Happening::Arrive(from, to, packet) => due.extend(self.arrive(from, to, packet)),
                Happening::Wake(rank) => due.extend((self.hosts[rank].wake == now).then_some(rank)),
                Happening::Thaw(rank, length) => {
                    self.hosts[rank].frozen = false;
                    self.hosts[rank].behind += length;
                    let at = Duration::from_millis(now - self.hosts[rank].behind);
                    self.ranks[rank].inbox.insert(0, Input::Paused(Duration::from_millis(length), at));
                    due.insert(rank);
                }
                Happening::Heal => {
                    self.cut.clear();
                    for (from, to, packet) in std::mem::take(&mut self.held) {
                        // What a closed socket had yet to send may be lost to a reset.
                        if !self.hosts[from].gone {
                            due.extend(self.arrive(from, to, packet));
                        }
                    }
                }
                Happening::Close(rank) if !self.hosts[rank].gone && !self.hosts[rank].frozen => {
                    self.ranks[rank].inbox.push(Input::Close);
                    self.turn(rank);
                    self.hang_up(rank);
                }
                Happening::Close(_) => {}
            }
        }
        let mut due: Vec<usize> = due.into_iter().collect();
        self.rng.shuffle(&mut due);
        due.into_iter().for_each(|rank| self.turn(rank));
        self.close_when_all_have_moved();
        true
    }

    /// Returns the rank that has something to do.
    fn arrive(&mut self, from: usize, to: usize, packet: Packet) -> Option<usize> {
        if self.cut.contains(&from) != self.cut.contains(&to) {
            self.held.push((from, to, packet));
            return None;
        }
        match packet {
            Packet::Control(_) | Packet::Heartbeat if self.hosts[to].gone => self.send(to, from, Packet::End),
            Packet::Control(message) => {
                self.hosts[from].connected.insert(to);
                self.hosts[to].connected.insert(from);
                self.ranks[to].inbox.push(Input::Message(from, message));
            }
            // The time is filled in when the rank takes its turn.
            Packet::Heartbeat => self.ranks[to].inbox.push(Input::Heard(from, Duration::ZERO)),
            Packet::Data => self.ranks[to].work.receive(from),
            Packet::End if self.hosts[to].connected.remove(&from) => {
                self.ranks[to].inbox.push(Input::Closed(from))
            }
            Packet::End => {
                self.ranks[to].inbox.push(Input::Unreachable(from, Absence::Refused, String::new()))
            }
        }
        Some(to)
    }

    fn turn(&mut self, rank: usize) {
        if self.hosts[rank].gone || self.hosts[rank].frozen {
            return;
        }
        let (mut data, behind) = (Vec::new(), self.hosts[rank].behind);
        let wake = self.ranks[rank].turn(Duration::from_millis(self.now - behind), &mut data);
        let period = HEARTBEAT.as_millis() as Time;
        if self.now >= self.hosts[rank].last_heartbeat + period {
            self.hosts[rank].last_heartbeat = self.now;
            self.hosts[rank].sent += self.hosts[rank].connected.len();
            self.hosts[rank]
                .connected
                .clone()
                .into_iter()
                .for_each(|peer| self.send(rank, peer, Packet::Heartbeat));
        }
        let wake = (wake.as_millis().min(HORIZON as u128 + self.now as u128) as Time + behind)
            .min(self.hosts[rank].last_heartbeat + period)
            .max(self.now + 1);
        if std::mem::replace(&mut self.hosts[rank].wake, wake) != wake {
            self.plan(wake, Happening::Wake(rank));
        }
        let mut outbox = std::mem::take(&mut self.ranks[rank].membership.contacts.outbox);
        self.hosts[rank].sent += outbox.len();
        self.steps += usize::from(!data.is_empty() || outbox.iter().any(|(_, it)| *it != Message::Hello));
        let fault = self.pending.front().is_some_and(|(step, _)| *step <= self.steps);
        let fault = fault.then(|| self.pending.pop_front().unwrap().1);
        if matches!(fault, Some(Fault::Kill(victim)) if victim == rank) {
            outbox.truncate(self.rng.usize(0..=outbox.len()));
        }
        data.into_iter().for_each(|peer| self.send(rank, peer, Packet::Data));
        outbox.into_iter().for_each(|(peer, message)| self.send(rank, peer, Packet::Control(message)));
        if let Some(fault) = fault {
            self.strike(fault);
        }
    }

    fn strike(&mut self, fault: Fault) {
        match fault.clone() {
            Fault::Kill(rank) if !self.hosts[rank].gone => {
                self.hosts[rank].killed = true;
                self.hang_up(rank);
            }
            Fault::Freeze(rank, length) if !self.hosts[rank].frozen => {
                self.hosts[rank].frozen = true;
                if let Some(length) = length {
                    self.plan(self.now + length, Happening::Thaw(rank, length));
                }
            }
            Fault::Cut(side, length) if self.cut.is_empty() => {
                self.cut = side;
                if let Some(length) = length {
                    self.plan(self.now + length, Happening::Heal);
                }
            }
            _ => return,
        }
        self.last_fault = self.now;
        self.struck.push(fault);
    }

    /// Programs drop the old communicator once the new one works. Those left out must not take that for death.
    fn close_when_all_have_moved(&mut self) {
        let has_moved =
            |rank: usize| self.hosts[rank].killed || matches!(self.ranks[rank].phase, Phase::Done(_));
        let decision = self.ranks.iter().find_map(|rank| match &rank.phase {
            Phase::Done(Ok(decision)) if !self.closing => Some(decision),
            _ => None,
        });
        let members: Vec<usize> =
            decision.iter().flat_map(|decision| &decision.members).map(|it| it.0).collect();
        if !members.is_empty() && members.iter().all(|&member| has_moved(member)) {
            self.closing = true;
            let when = self.now + [1, 100, HORIZON][self.rng.usize(..3)];
            members.into_iter().for_each(|member| self.plan(when, Happening::Close(member)));
        }
    }

    fn hang_up(&mut self, rank: usize) {
        self.hosts[rank].gone = true;
        self.hosts[rank].connected.clone().into_iter().for_each(|peer| self.send(rank, peer, Packet::End));
    }

    fn send(&mut self, from: usize, to: usize, packet: Packet) {
        let last = self.hosts[from].last_arrival.entry(to).or_default();
        *last = (*last).max(self.now + self.rng.u64(1..=self.longest_delay));
        let when = *last;
        self.plan(when, Happening::Arrive(from, to, packet));
    }

    fn plan(&mut self, when: Time, happening: Happening) {
        self.agenda.entry(when).or_default().push(happening);
    }
}
