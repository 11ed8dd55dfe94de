//! The clock, the hosts, and the faults that strike them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use fastrand::Rng;

use super::fault::{Fault, Paths};
use super::network::{Connection, Network, Packet, Payload};
use super::rank::{Phase, Rank};
use super::work::Work;
use super::{HEARTBEAT_TIME, Scenario, TIMEOUT_TIME, Time};
use crate::membership::detector::Input;
use crate::membership::message::Message;

/// Whatever has not ended this long after the last fault hangs.
const HORIZON: Time = 15 * TIMEOUT_TIME;

pub enum Happening {
    Arrive(Packet),
    Wake(usize),
    Strike(Fault),
    Thaw(usize),
    Heal,
    Resume(usize, usize),
    Close(usize),
}

#[derive(Default)]
pub struct Host {
    pub killed: bool,
    pub frozen_since: Option<Time>,
    /// Killed, or it has dropped the communicator.
    pub gone: bool,
    /// Only ranks behind the same NAT can dial it.
    pub is_behind_nat: bool,
    /// Its clock stands still while it is frozen.
    behind: Time,
    wake: Time,
    last_heartbeat: Time,
    pub connections: BTreeMap<usize, Connection>,
    pub sent: usize,
}

pub struct World {
    pub ranks: Vec<Rank>,
    pub hosts: Vec<Host>,
    pub network: Network,
    /// Turns in which more than heartbeats were sent.
    pub steps: usize,
    /// The faults that have struck.
    pub struck: Vec<Fault>,
    pending: VecDeque<(usize, Fault)>,
    pub rng: Rng,
    pub now: Time,
    last_fault: Time,
    pub longest_delay: Time,
    agenda: BTreeMap<Time, Vec<Happening>>,
    closing: bool,
}

impl World {
    pub fn new(scenario: &Scenario) -> Self {
        let (mut rng, size) = (Rng::with_seed(scenario.seed), scenario.topology.size());
        let most_delay = [0, 20, 3 * TIMEOUT_TIME][rng.usize(..3)];
        let mut start = |(rank, work)| {
            let delay = scenario.shrink_delays.get(rank).copied().unwrap_or_else(|| rng.u64(0..=most_delay));
            Rank::new(rank, size, work, Duration::from_millis(delay))
        };
        Self {
            ranks: Work::for_all(&scenario.request, &scenario.topology)
                .into_iter()
                .enumerate()
                .map(&mut start)
                .collect(),
            hosts: (0..size)
                .map(|rank| Host { is_behind_nat: scenario.behind_nat.contains(&rank), ..Host::default() })
                .collect(),
            network: Network::default(),
            steps: 0,
            struck: Vec::new(),
            pending: scenario.faults.iter().cloned().collect(),
            longest_delay: scenario.longest_delay,
            rng,
            now: 0,
            last_fault: 0,
            agenda: [(0, (0..size).map(Happening::Wake).collect())].into(),
            closing: false,
        }
    }

    /// Until every running rank has ended its shrink, or nothing is left to wait for.
    pub fn run(&mut self) {
        let is_over = |world: &Self| {
            let mut phases = world.ranks.iter().zip(&world.hosts).filter(|(_, host)| !host.killed);
            phases.all(|(rank, _)| match rank.phase {
                Phase::Idle => world.last_fault == 0 && world.struck.is_empty(),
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
                Happening::Arrive(packet) => due.extend(self.arrive(packet)),
                Happening::Wake(rank) => due.extend((self.hosts[rank].wake == now).then_some(rank)),
                Happening::Strike(fault) => self.strike(fault),
                Happening::Thaw(rank) => {
                    let length = now - self.hosts[rank].frozen_since.take().unwrap();
                    self.hosts[rank].behind += length;
                    let at = Duration::from_millis(self.clock(rank));
                    self.ranks[rank].inbox.insert(0, Input::Paused(Duration::from_millis(length), at));
                    due.insert(rank);
                    self.redial();
                }
                Happening::Heal => self.redial(),
                Happening::Resume(from, to) => due.extend(self.resume(from, to)),
                Happening::Close(rank) if self.is_running(rank) => {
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

    pub fn clock(&self, rank: usize) -> Time {
        self.hosts[rank].frozen_since.unwrap_or(self.now) - self.hosts[rank].behind
    }

    fn is_running(&self, rank: usize) -> bool {
        !self.hosts[rank].gone && self.hosts[rank].frozen_since.is_none()
    }

    fn turn(&mut self, rank: usize) {
        if !self.is_running(rank) {
            return;
        }
        self.look_at_connections(rank);
        let (mut data, behind) = (Vec::new(), self.hosts[rank].behind);
        let wake = self.ranks[rank].turn(Duration::from_millis(self.now - behind), &mut data);
        if self.now >= self.hosts[rank].last_heartbeat + HEARTBEAT_TIME {
            let peers = self.peers(rank);
            self.hosts[rank].last_heartbeat = self.now;
            self.hosts[rank].sent += peers.len();
            peers.into_iter().for_each(|peer| self.send(rank, peer, Payload::Heartbeat));
        }
        let wake = (wake.as_millis().min(HORIZON as u128 + self.now as u128) as Time + behind)
            .min(self.hosts[rank].last_heartbeat + HEARTBEAT_TIME)
            .max(self.now + 1);
        if std::mem::replace(&mut self.hosts[rank].wake, wake) != wake {
            self.plan(wake, Happening::Wake(rank));
        }
        let mut outbox = std::mem::take(&mut self.ranks[rank].membership.contacts.outbox);
        self.hosts[rank].sent += outbox.len();
        self.steps += usize::from(!data.is_empty() || outbox.iter().any(|(_, it)| *it != Message::Hello));
        let due = self.pending.iter().take_while(|(step, _)| *step <= self.steps).count();
        let faults: Vec<_> = self.pending.drain(..due).map(|(_, fault)| fault).collect();
        if faults.iter().any(|fault| matches!(fault, Fault::Kill(victim) if *victim == rank)) {
            outbox.truncate(self.rng.usize(0..=outbox.len()));
        }
        data.into_iter().for_each(|peer| self.send(rank, peer, Payload::Data));
        outbox.into_iter().for_each(|(peer, message)| self.send(rank, peer, Payload::Control(message)));
        faults.into_iter().for_each(|fault| self.strike(fault));
    }

    fn strike(&mut self, fault: Fault) {
        self.last_fault = self.last_fault.max(self.now);
        match fault.clone() {
            Fault::Kill(rank) if !self.hosts[rank].gone => {
                self.hosts[rank].killed = true;
                self.hang_up(rank);
                self.redial();
            }
            Fault::Freeze(rank, length) if self.hosts[rank].frozen_since.is_none() => {
                self.hosts[rank].frozen_since = Some(self.now);
                if let Some(length) = length {
                    self.plan(self.now + length, Happening::Thaw(rank));
                }
            }
            Fault::Reset(paths) => {
                let redial = self.delay();
                self.block(paths, Some(redial));
            }
            Fault::BlackHole(paths, length) => self.block(paths, length),
            Fault::Reject(paths) => self.network.rejected.push(paths),
            Fault::After(time, fault) => {
                self.last_fault = self.last_fault.max(self.now + time);
                return self.plan(self.now + time, Happening::Strike(*fault));
            }
            Fault::Kill(_) | Fault::Freeze(..) => return,
        }
        self.struck.push(fault);
    }

    fn block(&mut self, paths: Paths, length: Option<Time>) {
        let end = length.map(|length| self.now + length);
        self.network.outages.push((paths, end.unwrap_or(Time::MAX)));
        if let Some(end) = end {
            self.plan(end, Happening::Heal);
        }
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

    pub fn plan(&mut self, when: Time, happening: Happening) {
        self.agenda.entry(when).or_default().push(happening);
    }
}
