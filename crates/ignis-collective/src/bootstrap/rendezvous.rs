//! The rendezvous, which holds [rounds](super::rounds) in which every rank contributes a payload and gets an answer.
//!
//! It also watches the ranks, and its word decides for all of them whether they have joined.

#![forbid(unsafe_code)]

use std::collections::btree_map::{BTreeMap, Entry};
use std::io;
use std::time::Duration;

use ignis_os::doorbell::Doorbell;
use ignis_os::poller::Poller;

use super::address::Role;
use super::protocol::{ProcessKey, Progress, RESUMES, ROUNDS_BEFORE_LISTENING, Reply, Request, round_count};
use super::rounds::Rounds;
use super::session::Session;
use super::table::ROOTS;
use crate::base::MOST_RANKS;
use crate::base::clock::RunningClock;
use crate::base::error::name_ranks;
use crate::base::naming::Location;
use crate::base::settings::USUAL_PEER_TIMEOUT;
use crate::net::{Acceptor, Channel, Hello, Key, Listeners, SilenceLimits};
use crate::{Error, ErrorKind};

/// The most that a rank contributes in a round.
const LONGEST_PAYLOAD: usize = 1000;
/// The most missing ranks that a waiting one hears of.
const MOST_REPORTED: usize = 64;
/// After a failure, rank 0's rendezvous stays open until all ranks have come, or none has for this long. Rank 0
/// may exit then, and later ranks would find nobody to tell them.
const LATECOMERS: Duration = Duration::from_secs(2);
/// How much longer a failure is held for a rank that has connected, but has not finished its handshake.
const SLOW_DIALERS: Duration = Duration::from_secs(6);
/// How often waiting ranks hear of progress, unless heartbeats are more frequent.
const REPORT_EVERY: Duration = Duration::from_millis(250);
/// The limits until a rank has given its own.
const USUAL_LIMITS: SilenceLimits = SilenceLimits { peer_timeout: USUAL_PEER_TIMEOUT, pause_timeout: None };

/// What to do with a dial that has proved the key.
#[derive(PartialEq)]
pub(super) enum Verdict {
    Accept,
    Defer,
    Deny,
}

pub struct Rendezvous {
    acceptor: Acceptor,
    /// Whether it takes new sessions. It listens for longer than that, for the ranks that may have to dial again.
    is_admitting: bool,
    key: Key,
    role: Role,
    /// What to check if ranks do not come.
    pub(super) advice: Option<String>,
    /// How many ports `IGNIS_PORTS` has, if the rendezvous listens on one of them.
    pub(super) shared_ports: Option<usize>,
    clock: RunningClock,
    /// The most that the clock may move before the next turn.
    longest_sleep: Duration,
    /// The first rank to arrive, and the size that it gave.
    size: Option<(usize, usize)>,
    /// The first rank to contribute, and whether it encrypts.
    encryption: Option<(usize, bool)>,
    limits: Option<SilenceLimits>,
    clients: BTreeMap<usize, Session>,
    /// Those that have been sent their last reply. They leave first, because closing on a request that has not
    /// been read would reset the connection and lose the reply.
    told: Vec<Session>,
    /// Every rank that has come, with where it runs once it has said.
    arrivals: BTreeMap<usize, Option<Location>>,
    payloads: BTreeMap<usize, Vec<u8>>,
    round: usize,
    rounds: Rounds,
    /// Each rank's reply in the round before, in case its connection has lost it.
    last_round: Vec<Reply>,
    progress: Progress,
    next_report: Duration,
    next_heartbeat: Duration,
    /// The last reply, and when to stop waiting for more ranks to give it to.
    outcome: Option<(Reply, Duration)>,
    /// A descriptor that is freed on a failure, so that ranks can still be accepted and told if a lack of them caused it.
    spare: Option<Doorbell>,
}

impl Rendezvous {
    /// How soon to look again at something that gives no sign when it changes.
    pub(super) const RETRY: Duration = Duration::from_millis(20);

    pub(super) fn new(listeners: Listeners, key: Key, own_user_only: bool, role: Role) -> Self {
        let holder_rank = matches!(role, Role::RankZero).then_some(0);
        let (size, limits, clients, told, arrivals, payloads, outcome) = Default::default();
        Self {
            acceptor: Acceptor::new(listeners, own_user_only),
            is_admitting: true,
            key,
            role,
            advice: None,
            shared_ports: None,
            clock: RunningClock::new(),
            longest_sleep: Duration::ZERO,
            size,
            encryption: None,
            limits,
            clients,
            told,
            arrivals,
            payloads,
            round: 0,
            rounds: Rounds::default(),
            last_round: Vec::new(),
            progress: Progress {
                holder: Location::here(),
                holder_key: ProcessKey::own(),
                holder_rank,
                ..Progress::default()
            },
            next_report: Duration::ZERO,
            next_heartbeat: Duration::ZERO,
            outcome,
            spare: None,
        }
    }

    /// Holds the spare descriptor. If there is none, it frees what it can for telling the ranks so.
    pub(super) fn reserve_descriptor(&mut self) -> io::Result<()> {
        let spare = Doorbell::new().inspect_err(|_| self.acceptor.keep_one_kind_of_listener())?;
        self.spare = Some(spare);
        Ok(())
    }

    /// Lets a launched rank 0 open its next rendezvous. That of a unique id goes on telling the ranks that come late.
    pub(super) fn free_address(&mut self) {
        if matches!(self.role, Role::RankZero) {
            self.is_admitting = false;
            self.acceptor.stop_listening();
        }
    }

    /// Closes the listeners that no rank needs any more, so that the same address can hold the next rendezvous.
    fn stop_admitting(&mut self) {
        self.is_admitting = false;
        match self.clients.values().chain(&self.told).any(Session::may_resume) {
            true => self.acceptor.keep_one_kind_of_listener(),
            false => self.acceptor.stop_listening(),
        }
    }

    fn limits(&self) -> SilenceLimits {
        self.limits.unwrap_or(USUAL_LIMITS)
    }

    /// The ranks that have come and have not had their last reply.
    pub(super) fn ranks(&self) -> Vec<usize> {
        self.clients.keys().copied().collect()
    }

    /// Reads from the `ready` ranks and does what is due. It adds the ranks whose sockets must be watched anew, and
    /// returns how soon to call it again, or `None` once the rendezvous has ended.
    pub(super) fn turn(&mut self, ready: &mut Vec<usize>) -> Option<Duration> {
        self.clock.advance(self.longest_sleep);
        let now = self.clock.now();
        ready.extend(self.admit(now));
        ready.iter().for_each(|&rank| self.listen(rank, now));
        let has_replied = self.end_round(now);
        if self.report(now) || has_replied {
            *ready = self.ranks();
        }
        self.conclude(now);
        let expiry = if let Role::Independent(Some(limit)) = self.role { limit } else { Duration::MAX };
        let is_empty = self.clients.is_empty() && self.told.is_empty();
        let wake = match (&self.outcome, &self.role) {
            _ if is_empty && (now >= expiry || !self.acceptor.is_listening()) => {
                self.acceptor.stop_listening();
                return None;
            }
            (Some(_), Role::RankZero) => now + Self::RETRY,
            _ if is_empty => expiry,
            (Some(_), _) => now + Self::RETRY,
            (None, _) => self.next_report,
        };
        let limit = wake.min(self.acceptor.next_wake()).saturating_sub(now);
        self.longest_sleep = limit.saturating_add(Self::RETRY);
        Some(limit)
    }

    /// Watches the sockets of these ranks, and those of no rank. Returns whether the system took them all.
    pub(super) fn watch(&self, poller: &Poller, ranks: &[usize]) -> bool {
        let clients = ranks.iter().filter_map(|&rank| Some((self.clients.get(&rank)?.watch()?, rank)));
        let others = self.acceptor.watches().chain(self.told.iter().filter_map(Session::watch));
        let watches = clients.chain(others.map(|watch| (watch, MOST_RANKS)));
        watches.filter(|(watch, key)| poller.watch(watch, *key).is_err()).count() == 0
    }

    /// Returns the ranks that have come.
    fn admit(&mut self, now: Duration) -> Vec<usize> {
        let mut admitted = Vec::new();
        for incoming in self.acceptor.poll(now, |_| Some(self.key)) {
            let hello = incoming.hello;
            match self.judge(&hello) {
                Verdict::Deny => incoming.deny(),
                Verdict::Defer => incoming.defer(),
                Verdict::Accept => admitted.push(self.accept(hello, Some(incoming.accept()), now)),
            }
        }
        if let Some(error) = self.acceptor.take_exhaustion() {
            let error = Error::system("accept a rank at the rendezvous", error);
            let error = match self.progress.holder_rank {
                Some(rank) => error.on_rank(rank),
                None => Error::new(error.kind(), format!("{}: {error}", self.progress.holder)),
            };
            self.fail(error, now);
        }
        admitted
    }

    /// The session that a dial belongs to, if it has begun.
    pub(super) fn session(&mut self, hello: &Hello) -> Option<&mut Session> {
        let untold = self.clients.get_mut(&(hello.from as usize));
        untold.into_iter().chain(&mut self.told).find(|session| session.is_dialled_by(hello))
    }

    pub(super) fn judge(&mut self, hello: &Hello) -> Verdict {
        match self.session(hello).map(|session| session.hello.to) {
            _ if hello.from >= MOST_RANKS as u128 => Verdict::Deny,
            // The rank has given this dial up, and a later one has overtaken it.
            Some(latest) if hello.to <= latest => Verdict::Defer,
            Some(_) => Verdict::Accept,
            None if hello.purpose == RESUMES => Verdict::Deny,
            None if !self.is_admitting || self.should_try_later(hello.from as usize, hello.process) => {
                Verdict::Defer
            }
            None => Verdict::Accept,
        }
    }

    /// Begins or resumes a session, and returns its rank.
    pub(super) fn accept(&mut self, hello: Hello, channel: Option<Channel>, now: Duration) -> usize {
        let rank = hello.from as usize;
        // A rank that has contributed to this round has had the reply of the last.
        let missed = self.last_round.get(rank).filter(|_| !self.payloads.contains_key(&rank));
        if let Some(client) = self.clients.get_mut(&rank).filter(|client| client.is_dialled_by(&hello)) {
            client.resume(hello, channel);
            if let Some(table) = self.rounds.table.as_ref().filter(|_| client.has_table && missed.is_some()) {
                client.send(&Reply::Table(table.clone()));
            }
            missed.into_iter().for_each(|reply| client.send(reply));
            client.send(&Reply::Waiting(self.progress.clone()));
        } else if let Some(client) = self.told.iter_mut().find(|client| client.is_dialled_by(&hello)) {
            client.resume(hello, channel);
            let outcome = self.outcome.iter().map(|(reply, _)| reply);
            missed.into_iter().chain(outcome).for_each(|reply| client.send(reply));
        } else if let Entry::Vacant(entry) = self.clients.entry(rank) {
            entry.insert(Session::new(hello, channel, now));
            self.arrivals.entry(rank).or_default();
            self.outcome.iter_mut().for_each(|(_, until)| *until = now + LATECOMERS);
        } else {
            let message = format!(
                "two processes joined as rank {rank}, of which the second has the id {}; give each process its own rank, and each job its own MASTER_PORT or unique id",
                hello.process
            );
            self.fail(Error::about(ErrorKind::Mismatch, [rank], message), now);
            let mut second = Session::new(hello, channel, now);
            self.outcome.iter().for_each(|(reply, _)| second.send(reply));
            self.told.push(second);
        }
        rank
    }

    fn should_try_later(&self, rank: usize, process: u32) -> bool {
        match self.arrivals.get(&rank) {
            // The first connection may be one that the same rank has given up, whose end is still on its way.
            Some(None) => self.clients.contains_key(&rank),
            // A process that has been told of the failure wants the next rendezvous, which rank 0 has yet to open.
            Some(Some(location)) => {
                matches!(self.role, Role::RankZero)
                    && location.process == process
                    && !self.clients.contains_key(&rank)
            }
            None => false,
        }
    }

    fn listen(&mut self, rank: usize, now: Duration) {
        while let Some(request) = self.clients.get_mut(&rank).and_then(|client| client.receive(now)) {
            self.hear(rank, request, now);
        }
        let Some(client) = self.clients.get(&rank) else { return };
        if !client.has_left && !client.is_gone(now, self.acceptor.has_dialers()) {
            let check = client.next_check().map_or(Duration::MAX, |time| time.max(now + Self::RETRY / 4));
            self.next_report = self.next_report.min(check);
        } else if self.arrivals[&rank].is_none() {
            // It has given up its dial just as that succeeded, and may dial again to say why.
            self.clients.remove(&rank);
            self.arrivals.remove(&rank);
        } else {
            self.told.extend(self.clients.remove(&rank).filter(|client| client.has_left));
            let message = format!("rank {rank} died while the ranks were joining");
            self.fail(Error::about(ErrorKind::RankLost, [rank], message), now);
        }
    }

    pub(super) fn hear(&mut self, rank: usize, request: Request, now: Duration) {
        let past_limits = || {
            Error::about(ErrorKind::Connection, [rank], format!("rank {rank} sent a request past the limits"))
        };
        match request {
            Request::Heartbeat | Request::Leave => {}
            Request::WantTable => self.send_table(rank),
            Request::Arrive { size, location, process, limits } => {
                self.arrivals.insert(rank, Some(location));
                self.welcome(rank, process, limits, now);
                let (first, agreed) = *self.size.get_or_insert((rank, size));
                if size != agreed {
                    let message =
                        format!("rank {first} expects {agreed} ranks, but rank {rank} expects {size}");
                    self.fail(Error::about(ErrorKind::Mismatch, [first, rank], message), now);
                } else if rank >= size || size > MOST_RANKS {
                    self.fail(past_limits(), now);
                }
            }
            Request::Contribute(payload) if payload.len() > LONGEST_PAYLOAD || rank >= self.size() => {
                self.fail(past_limits(), now)
            }
            // A round goes out only once all have contributed, so none does if they disagree on encryption.
            Request::Contribute(payload) => match self.check_encryption(rank) {
                Ok(()) => drop(self.payloads.insert(rank, payload)),
                Err(error) => self.fail(error, now),
            },
            Request::Fail(fault) => {
                let error = Error::from(fault);
                // A rank that cannot be reached has no fault in its addresses if it has fallen silent here too.
                let is_quiet = |rank: &&usize| {
                    self.clients.get(rank).is_some_and(|it| now - it.heard >= self.limits().heartbeat() * 3)
                };
                match error.ranks().iter().find(is_quiet).filter(|_| error.kind() == ErrorKind::Connection) {
                    Some(&lost) => self.lose(lost, now),
                    None => self.fail(error, now),
                }
            }
            Request::GiveUp(limit) => {
                let missing: Vec<usize> = self.missing().collect();
                let denial = self.acceptor.last_denial.as_ref();
                let hint = denial.map(|why| format!("; a process was turned away because {why}"));
                let advice = self.advice.as_ref().filter(|_| self.round == 0);
                let hint = hint.or(advice.map(|advice| format!("; {advice}")));
                let message = format!(
                    "{} did not join within {limit:?}{}",
                    name_ranks(&missing),
                    hint.unwrap_or_default()
                );
                self.fail(Error::about(ErrorKind::Timeout, missing, message), now);
                self.outcome.iter_mut().for_each(|(_, until)| *until = now);
            }
        }
    }

    /// This is not checked on arrival, since a rank whose settings cannot be read arrives to say so.
    fn check_encryption(&mut self, rank: usize) -> Result<(), Error> {
        let is_encrypted = self.clients.get(&rank).is_some_and(|client| client.hello.is_encrypted);
        let (first, agreed) = *self.encryption.get_or_insert((rank, is_encrypted));
        if is_encrypted == agreed {
            return Ok(());
        }
        let (on, off) = if is_encrypted { (rank, first) } else { (first, rank) };
        let message = format!(
            "rank {on} has IGNIS_ENCRYPT=1, but rank {off} has IGNIS_ENCRYPT=0; give all ranks the same"
        );
        Err(Error::about(ErrorKind::Mismatch, [on.min(off), on.max(off)], message))
    }

    /// Takes the failure of a rank of this process, which need not be connected. Returns the first failure.
    pub(super) fn hear_own_rank_fail(&mut self, rank: usize, size: usize, error: Error) -> Option<Error> {
        // The thread may be in a long sleep, during which the clock has not been read.
        self.clock.advance(self.longest_sleep);
        let now = self.clock.now();
        self.arrivals.entry(rank).or_default().get_or_insert_with(Location::here);
        self.size.get_or_insert((rank, size));
        self.fail(error, now);
        if let Some((Reply::Failed(first), _)) = &self.outcome { Some(first.clone().into()) } else { None }
    }

    /// Takes on a rank's limits, and tells it who holds the rendezvous.
    fn welcome(&mut self, rank: usize, process: ProcessKey, limits: SilenceLimits, now: Duration) {
        let is_holder = process == self.progress.holder_key;
        let limits = self.limits.map_or(limits, |known| known.min(limits));
        let is_stricter = self.limits.replace(limits) != Some(limits);
        if is_stricter {
            // The others could not know that they had to send heartbeats so often.
            self.clients.values_mut().for_each(|client| client.heard = now);
            self.progress.heartbeat = limits.heartbeat();
        }
        if is_stricter || is_holder && self.progress.holder_rank.is_none() {
            self.progress.holder_rank = self.progress.holder_rank.or(is_holder.then_some(rank));
            (self.next_report, self.next_heartbeat) = (now, now);
        }
        if let Some(client) = self.clients.get_mut(&rank) {
            client.is_holder = is_holder;
            client.send(&Reply::Waiting(self.progress.clone()));
        }
    }

    fn size(&self) -> usize {
        self.size.map_or(0, |(_, size)| size.min(MOST_RANKS))
    }

    fn missing(&self) -> impl Iterator<Item = usize> {
        (0..self.size()).filter(|rank| !self.payloads.contains_key(rank))
    }

    /// Returns whether the round was complete.
    fn end_round(&mut self, now: Duration) -> bool {
        if self.outcome.is_some() || self.payloads.is_empty() || self.payloads.len() < self.size() {
            return false;
        }
        // This finds a process that is connected but is none of the ranks.
        if let Err(error) = self.ranks().into_iter().try_for_each(|rank| self.check_encryption(rank)) {
            self.fail(error, now);
            return false;
        }
        // Before any rank goes on, since it may then look for the next rendezvous.
        self.stop_admitting();
        let (round, payloads) =
            (self.round, Vec::from_iter(std::mem::take(&mut self.payloads).into_values()));
        let Ok(answers) = self.rounds.answer(round, &payloads).map_err(|error| self.fail(error, now)) else {
            return true;
        };
        self.round += 1;
        if self.round == ROUNDS_BEFORE_LISTENING {
            self.free_port_if_needed();
        }
        if self.round == round_count(self.size()) {
            (self.outcome, self.last_round) = (Some((Reply::Round(round, Vec::new()), now)), Vec::new());
        } else {
            (0..ROOTS).for_each(|rank| self.send_table(rank));
            self.last_round = answers.into_iter().map(|answer| Reply::Round(round, answer)).collect();
            for (rank, client) in &mut self.clients {
                self.last_round.get(*rank).into_iter().for_each(|reply| client.send(reply));
            }
        }
        true
    }

    /// Sends the table, if there is one yet, and the rank has not been sent it.
    fn send_table(&mut self, rank: usize) {
        if let Some((table, client)) = self.rounds.table.as_ref().zip(self.clients.get_mut(&rank))
            && !std::mem::replace(&mut client.has_table, true)
        {
            client.send(&Reply::Table(table.clone()));
        }
    }

    /// A join that cannot resume its last rounds is better than one that fails for lack of a port.
    fn free_port_if_needed(&mut self) {
        let near = || self.clients.values().filter(|client| client.is_near).count();
        if self.shared_ports.is_some_and(|ports| ports <= near()) {
            self.acceptor.stop_listening();
            self.progress.has_freed_port = true;
            self.clients.values_mut().for_each(|client| client.send(&Reply::Waiting(self.progress.clone())));
        }
    }

    /// Looks for dead and silent ranks, and tells the others how far they have got. Returns whether that was due.
    fn report(&mut self, now: Duration) -> bool {
        if now < self.next_report {
            return false;
        }
        let limits = self.limits();
        self.next_report = now + limits.heartbeat().min(REPORT_EVERY);
        let doubted = self.clients.iter().filter(|(_, client)| client.next_check().is_some());
        for rank in doubted.map(|(&rank, _)| rank).collect::<Vec<_>>() {
            self.listen(rank, now);
        }
        if let Some((&rank, _)) = self.clients.iter().find(|(_, client)| client.is_silent(limits, now)) {
            self.lose(rank, now);
        }
        let contributions = self.round * self.size() + self.payloads.len();
        if contributions != self.progress.contributions || now >= self.next_heartbeat {
            self.next_heartbeat = now + limits.heartbeat().saturating_sub(REPORT_EVERY);
            self.progress.contributions = contributions;
            self.progress.missing = self.missing().take(MOST_REPORTED).collect();
            let reply = Reply::Waiting(self.progress.clone());
            for client in self.clients.values_mut() {
                // Bytes that are still waiting will do as well, and a stopped rank must not make them pile up.
                if client.flush() {
                    client.send(&reply);
                }
            }
        }
        true
    }

    /// Gives out the last reply, if there is one.
    fn conclude(&mut self, now: Duration) {
        let Some((reply, until)) = &self.outcome else { return };
        // A stopped rank is not waited for long, since it finds the reply in its socket when it goes on.
        let limits = SilenceLimits { pause_timeout: None, ..self.limits() };
        let is_independent = matches!(self.role, Role::Independent(_));
        let all_came = self.size.is_some() && self.arrivals.len() >= self.size();
        let is_over = all_came || !is_independent && self.is_overdue(*until) || !self.is_admitting;
        // Ranks of this process hear of success once the others have, as they may then exit. After a failure they
        // wait for that in `Holder::withdraw`, once they have freed their descriptors.
        let holder_is_last = !matches!(reply, Reply::Failed(_));
        let tell = |mut client: Session| (client.send(reply), client).1;
        for (rank, client) in std::mem::take(&mut self.clients) {
            // Whether a rank is of this process is known only once it has said where it runs.
            if self.arrivals[&rank].is_some() && !(client.is_holder && holder_is_last) {
                self.told.push(tell(client));
            } else if client.is_holder || !client.is_silent(limits, now) {
                self.clients.insert(rank, client);
            }
        }
        let (is_anyone_dialling, mut leavers) = (self.acceptor.has_dialers(), Vec::new());
        for mut client in std::mem::take(&mut self.told) {
            while client.receive(now).is_some() {}
            if client.has_left {
                leavers.push(client);
            } else if !client.is_gone(now, is_anyone_dialling) && !client.is_silent(limits, now) {
                self.told.push(client);
            }
        }
        if others_know(&self.clients, &mut self.told, Session::is_delivered) {
            self.told.extend(std::mem::take(&mut self.clients).into_values().map(tell));
        }
        // This comes before the farewells, after which rank 0 may open its next rendezvous.
        if is_over {
            self.stop_admitting();
        }
        leavers.iter_mut().for_each(|client| client.send(&Reply::Farewell));
    }

    fn is_overdue(&self, until: Duration) -> bool {
        self.clock.now() >= until + if self.acceptor.has_dialers() { SLOW_DIALERS } else { Duration::ZERO }
    }

    /// Whether the last reply has reached every rank that has come, and no other is waited for.
    pub(super) fn has_told_all(&mut self) -> bool {
        let awaits_more = match (&self.role, &self.outcome) {
            // A rank that finds an id's rendezvous gone gets an error, so only those that are at it are waited for.
            (Role::Independent(_), Some((_, until))) => {
                self.acceptor.has_dialers() && !self.is_overdue(*until)
            }
            _ => self.is_admitting,
        };
        // A rank that is running has had time to dial again. Any other finds the reply in its socket, if it goes on.
        let has_waited = self.outcome.as_ref().is_some_and(|(_, until)| self.is_overdue(*until + LATECOMERS));
        let is_told = if has_waited { Session::has_reached_host } else { Session::is_delivered };
        !awaits_more && others_know(&self.clients, &mut self.told, is_told)
    }

    fn lose(&mut self, rank: usize, now: Duration) {
        let limits = self.limits();
        let host_answers = self.clients[&rank].host_silence(now) < limits.peer_timeout / 2;
        let silence = limits.describe(host_answers);
        let message = format!("rank {rank} is lost: the rendezvous has not heard from it {silence}");
        self.fail(Error::about(ErrorKind::RankLost, [rank], message), now);
    }

    fn fail(&mut self, error: Error, now: Duration) {
        self.spare = None;
        if self.outcome.is_none() {
            let error = error.located(|rank| self.arrivals.get(&rank)?.clone());
            self.outcome = Some((Reply::Failed((&error).into()), now + LATECOMERS));
        }
    }
}

/// Whether the last reply has reached the ranks of all other processes that have come.
fn others_know(
    untold: &BTreeMap<usize, Session>,
    told: &mut [Session],
    is_told: fn(&mut Session) -> bool,
) -> bool {
    untold.values().all(|client| client.is_holder) && told.iter_mut().all(is_told)
}
