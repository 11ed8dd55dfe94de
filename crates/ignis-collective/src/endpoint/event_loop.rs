//! The endpoint thread. It serves only what is due, so idle ports and peers cost it nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak, mpsc};
use std::task::Waker;
use std::time::Duration;

use ignis_os::doorbell::Watch;

use super::dialing::PROBE;
use super::frame::{Frame, PortFrame};
use super::interface::Interface;
use super::pairs::{Applicant, CONNECTOR, Role};
use super::peer::Peer;
use super::port::LINGER;
use super::thread::Endpoint;
use super::{Event, Listener, Periodic, PortWaker, Roster, Service};
use crate::Error;
use crate::base::clock::RunningClock;
use crate::base::lock;
use crate::net::Key;
use crate::transport::Connected;

/// The most that the thread's clock moves in one turn, beyond the sleep that it asked for. If the thread
/// itself was stopped or starved for longer, its peers have not been silent meanwhile.
const LONGEST_TURN: Duration = Duration::from_millis(20);
/// How long to leave a socket after the system has refused something for it.
const RETRY: Duration = Duration::from_millis(50);

pub enum Command {
    /// The sender is dropped once the port is reserved.
    Reserve(u32, Arc<Interface>, Key, mpsc::Sender<()>),
    Open(u32, Arc<Roster>, Box<dyn Service>, Waker),
    Assign(u32, Role),
    Wake(u32),
    /// The sender is dropped once the port has closed.
    Close(u32, mpsc::Sender<()>),
    CloseAll(mpsc::Sender<()>),
    Listen(Weak<dyn Listener>),
    Repeat(Weak<dyn Periodic>),
    /// A frame for a peer.
    Send(usize, Frame),
    /// Makes a peer due.
    Serve(usize),
    /// The set-up of a peer's data connection with this id has ended.
    Connected(usize, u64, Connected),
}

/// Something that the loop serves. Interfaces, peers, listeners and periodic work are known by their keys in the poller.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Task {
    Sockets(usize),
    Port(u32),
}

pub struct PortState {
    pub interface: Arc<Interface>,
    pub key: Key,
    pub role: Role,
    pub open: Option<OpenPort>,
    /// The hellos that came while it was only reserved, each with its peer's key.
    pub early: Vec<(usize, PortFrame)>,
    /// The key of the peer of each rank that it is in contact with.
    pub contacts: BTreeMap<usize, usize>,
    pub closing_until: Option<Duration>,
    events: Vec<Event>,
    close_waiters: Vec<mpsc::Sender<()>>,
}

pub struct OpenPort {
    pub roster: Arc<Roster>,
    pub waker: Waker,
    service: Box<dyn Service>,
}

/// A request that the rank `callee` dial `caller`, which a local port is to pass on or to obey.
pub struct CallBack {
    pub port: u32,
    pub caller: usize,
    pub callee: usize,
    /// How often this port has made the request before.
    pub count: usize,
}

/// What a peer needs of the loop while it is served.
pub struct LoopState {
    pub endpoint: Arc<Endpoint>,
    pub now: Duration,
    pub ports: BTreeMap<u32, PortState>,
    /// The hosts that have accepted a dial, and so have no firewall that refuses them all.
    pub reached: BTreeSet<IpAddr>,
    pub call_backs: Vec<CallBack>,
    pub applicants: Vec<Applicant>,
    /// When each task is due, in both orders.
    agenda: BTreeSet<(Duration, Task)>,
    due: BTreeMap<Task, Duration>,
}

impl LoopState {
    /// Makes a task due no later than `time`.
    pub fn schedule(&mut self, task: Task, time: Duration) {
        let before = self.due.get(&task).copied().unwrap_or(Duration::MAX);
        if time < before {
            self.agenda.remove(&(before, task));
            self.agenda.insert((time, task));
            self.due.insert(task, time);
        }
    }

    fn unschedule(&mut self, task: Task) -> bool {
        self.due.remove(&task).is_some_and(|time| self.agenda.remove(&(time, task)))
    }

    pub fn report(&mut self, port: u32, event: Event) {
        if let Some(state) = self.ports.get_mut(&port) {
            state.events.push(event);
            self.schedule(Task::Port(port), self.now);
        }
    }

    /// Makes a task due when one of its sockets is ready, or at `time`.
    fn watch<'a>(&mut self, key: usize, watches: impl IntoIterator<Item = Watch<'a>>, time: Duration) {
        let refused =
            watches.into_iter().filter(|watch| self.endpoint.poller.watch(watch, key).is_err()).count();
        self.schedule(Task::Sockets(key), if refused > 0 { time.min(self.now + RETRY) } else { time });
    }
}

pub struct EventLoop {
    context: LoopState,
    clock: RunningClock,
    /// The wait that the last turn asked for.
    limit: Duration,
    next_key: usize,
    /// Each interface that has ports, with how many.
    interfaces: BTreeMap<usize, (Arc<Interface>, usize)>,
    listeners: BTreeMap<usize, Weak<dyn Listener>>,
    periodic: BTreeMap<usize, Weak<dyn Periodic>>,
    peers: BTreeMap<usize, Peer>,
    /// The keys of peers, by the ids of the interfaces at both ends.
    peer_keys: BTreeMap<(u128, u128), usize>,
}

impl EventLoop {
    pub fn new(endpoint: Arc<Endpoint>) -> Self {
        let (ports, agenda, due, interfaces, listeners, periodic, peers, peer_keys) = Default::default();
        let (reached, call_backs, applicants) = Default::default();
        let context =
            LoopState { endpoint, now: Duration::ZERO, ports, reached, call_backs, applicants, agenda, due };
        let (clock, limit) = (RunningClock::new(), Duration::ZERO);
        Self { context, clock, limit, next_key: 0, interfaces, listeners, periodic, peers, peer_keys }
    }

    /// Serves the sockets with the `ready` keys, and whatever else is due. Returns how long to wait for more, or
    /// `None` once the loop should end.
    pub fn turn(&mut self, ready: Vec<usize>) -> Option<Duration> {
        self.read_clock();
        for command in self.context.endpoint.take_commands()? {
            // The thread must outlive a bug, since every communicator of the process relies on it.
            let _ = catch_unwind(AssertUnwindSafe(|| self.obey(command)));
        }
        let now = self.context.now;
        ready.into_iter().for_each(|key| self.context.schedule(Task::Sockets(key), now));
        let due = self.context.agenda.iter().take_while(|(time, _)| *time <= now);
        // Sockets come first, so that no rank is given up while its bytes wait to be read.
        for task in due.map(|(_, task)| *task).collect::<BTreeSet<_>>() {
            if self.context.unschedule(task) && catch_unwind(AssertUnwindSafe(|| self.serve(task))).is_err() {
                self.abandon(task);
            }
        }
        self.limit = self.context.agenda.first().map_or(Duration::MAX, |(time, _)| time.saturating_sub(now));
        Some(self.limit)
    }

    pub fn peer_keys(&self) -> Vec<usize> {
        self.peers.keys().copied().collect()
    }

    fn read_clock(&mut self) {
        let pause = self.clock.advance(self.limit.saturating_add(LONGEST_TURN));
        self.context.now = self.clock.now();
        if let Some(elapsed) = pause {
            // Ports hear of it with their next event, so that a slow turn does not cause another.
            for port in self.context.ports.values_mut() {
                match port.events.last_mut() {
                    Some(Event::Paused(length, at)) if *length <= elapsed => {
                        (*length, *at) = (elapsed, self.context.now)
                    }
                    _ => port.events.push(Event::Paused(elapsed, self.context.now)),
                }
            }
        }
    }

    fn obey(&mut self, command: Command) {
        let now = self.context.now;
        match command {
            Command::Reserve(number, interface, key, _waiter) => {
                match self.interfaces.values_mut().find(|(known, _)| Arc::ptr_eq(known, &interface)) {
                    Some((_, ports)) => *ports += 1,
                    None => {
                        let key = self.new_key();
                        self.interfaces.insert(key, (Arc::clone(&interface), 1));
                    }
                }
                let (early, contacts, events, close_waiters) = Default::default();
                let port = PortState {
                    interface,
                    key,
                    role: Role::Member,
                    open: None,
                    early,
                    contacts,
                    closing_until: None,
                    events,
                    close_waiters,
                };
                self.context.ports.insert(number, port);
            }
            Command::Open(number, roster, service, waker) => {
                let Some(port) = self.context.ports.get_mut(&number) else { return };
                port.open = Some(OpenPort { roster, waker, service });
                self.replay_early(number, Vec::new());
                self.context.schedule(Task::Port(number), now);
            }
            Command::Assign(number, role) => {
                if let Some(port) = self.context.ports.get_mut(&number) {
                    port.role = role;
                }
            }
            Command::Wake(number) => self.context.schedule(Task::Port(number), now),
            Command::Close(number, waiter) => self.close(number, waiter),
            Command::CloseAll(waiter) => {
                for number in self.context.ports.keys().copied().collect::<Vec<_>>() {
                    self.close(number, waiter.clone());
                }
            }
            Command::Listen(listener) => {
                self.listeners.retain(|_, listener| listener.strong_count() > 0);
                let key = self.new_key();
                self.listeners.insert(key, listener);
            }
            Command::Repeat(work) => {
                let key = self.new_key();
                self.periodic.insert(key, work);
            }
            Command::Send(key, frame) => self.with_peer(key, |peer, _| peer.send(frame)),
            Command::Serve(key) => self.with_peer(key, |_, _| ()),
            Command::Connected(key, id, outcome) => {
                self.with_peer(key, |peer, context| peer.connected(id, outcome, context))
            }
        }
    }

    /// A key for a new task, which is due at once.
    fn new_key(&mut self) -> usize {
        self.next_key += 1;
        self.context.schedule(Task::Sockets(self.next_key), self.context.now);
        self.next_key
    }

    /// Changes a peer, if it is still there, and makes it due.
    fn with_peer(&mut self, key: usize, change: impl FnOnce(&mut Peer, &mut LoopState)) {
        if let Some(peer) = self.peers.get_mut(&key) {
            change(peer, &mut self.context);
            self.context.schedule(Task::Sockets(key), self.context.now);
        }
    }

    /// The key of the peer with this id, which is made if there is none. One whose host has been silent
    /// for longer than anyone waits is replaced, since a healed network may take minutes to revive that connection.
    fn peer_key(&mut self, interface: &Arc<Interface>, id: u128) -> usize {
        let ids = (interface.address.id, id);
        match self.peer_keys.get(&ids).copied() {
            Some(key) if !self.peers[&key].is_given_up(self.context.now) => return key,
            Some(key) => self.remove_peer(key, "the open connection (it fell silent)"),
            None => {}
        }
        let key = self.new_key();
        self.peers.insert(key, Peer::new(key, Arc::clone(interface), id, self.context.now));
        self.peer_keys.insert(ids, key);
        key
    }

    fn remove_peer(&mut self, key: usize, why: &str) {
        if let Some(peer) = self.peers.remove(&key) {
            self.peer_keys.remove(&(peer.interface.address.id, peer.id));
            self.context.unschedule(Task::Sockets(key));
            peer.end(why, &mut self.context);
        }
    }

    fn replay_early(&mut self, number: u32, mut early: Vec<(usize, PortFrame)>) {
        early.extend(self.context.ports.get_mut(&number).into_iter().flat_map(|port| port.early.drain(..)));
        for (key, hello) in early {
            self.with_peer(key, |peer, context| peer.receive_for_port(number, hello, context));
        }
    }

    fn close(&mut self, number: u32, waiter: mpsc::Sender<()>) {
        let Some(port) = self.context.ports.get_mut(&number) else { return };
        port.close_waiters.push(waiter);
        if port.closing_until.is_none() {
            port.closing_until = Some(self.context.now + LINGER);
            self.context.report(number, Event::Close);
        }
    }

    fn serve(&mut self, task: Task) {
        let (key, now) = match task {
            Task::Port(number) => return self.serve_port(number),
            Task::Sockets(key) => (key, self.context.now),
        };
        if let Some(peer) = self.peers.get_mut(&key) {
            match peer.serve(&mut self.context) {
                Some(wake) => self.context.watch(key, peer.watches(), wake),
                None => self.remove_peer(key, ""),
            }
            std::mem::take(&mut self.context.call_backs).into_iter().for_each(|it| self.route(it));
            std::mem::take(&mut self.context.applicants).into_iter().for_each(|it| self.admit(it));
        } else if let Some((interface, _)) = self.interfaces.get(&key).cloned() {
            let mut acceptor = lock(&interface.acceptor);
            let own_port = |number| {
                self.context.ports.get(&number).filter(|port| Arc::ptr_eq(&port.interface, &interface))
            };
            let incoming = acceptor.poll(now, |number| own_port(number).map(|port| port.key));
            self.context.watch(key, acceptor.watches(), acceptor.next_wake());
            let exhaustion =
                acceptor.take_exhaustion().map(|error| Error::system("accept a connection", error));
            drop(acceptor);
            if let Some(error) = exhaustion {
                // Which port the dialer wants is not known.
                let own = self
                    .context
                    .ports
                    .iter()
                    .filter(|(_, port)| port.open.is_some() && Arc::ptr_eq(&port.interface, &interface));
                for number in own.map(|(&number, _)| number).collect::<Vec<_>>() {
                    self.context.report(number, Event::Exhausted(error.clone()));
                }
            }
            for incoming in incoming {
                let hello = incoming.hello;
                if hello.to != interface.address.id
                    || interface.options.is_encrypted && !incoming.is_private()
                {
                    incoming.deny();
                } else if hello.purpose == PROBE {
                    drop(incoming.accept());
                } else {
                    let key = self.peer_key(&interface, hello.from);
                    self.with_peer(key, |peer, context| peer.accept(incoming, context));
                }
            }
        } else if let Some(listener) = self.listeners.get(&key).and_then(Weak::upgrade) {
            match listener.socket().accept() {
                Ok(socket) => {
                    self.context.watch(key, [Watch::new(listener.socket(), true, false)], Duration::MAX);
                    if let Some(socket) = socket {
                        listener.accepted(socket);
                    }
                }
                Err(_) => self.context.schedule(task, now + RETRY),
            }
        } else if let Some(work) = self.periodic.remove(&key).and_then(|work| work.upgrade()) {
            self.context.schedule(task, now + work.run());
            self.periodic.insert(key, Arc::downgrade(&work));
        }
    }

    /// Opens a new port for a peer that has connected to a listening one.
    fn admit(&mut self, Applicant { listening_port, peer, address, port, introduction }: Applicant) {
        let Some(applicant) = self.peers.get(&peer) else { return };
        let is_itself = address.id == applicant.id;
        let is_usable = |state: &&PortState| {
            is_itself && state.closing_until.is_none() && Arc::ptr_eq(&state.interface, &applicant.interface)
        };
        let number = self.context.endpoint.next_port();
        let admitted = self.context.ports.get(&listening_port).filter(is_usable).and_then(|state| {
            let Role::Listening(admission) = &state.role else { return None };
            let new = PortWaker::new(&self.context.endpoint, number);
            let opening = admission.admit(new, (Arc::new(address), port), &introduction)?;
            Some((Arc::clone(&state.interface), state.key, opening))
        });
        let Some((interface, key, (roster, service, waker))) = admitted else {
            return self.with_peer(peer, |peer, _| peer.send(Frame::Port(port, PortFrame::Closed)));
        };
        self.obey(Command::Reserve(number, interface, key, mpsc::channel().0));
        self.obey(Command::Open(number, roster, service, waker));
        self.replay_early(number, vec![(peer, PortFrame::Hello { port, rank: CONNECTOR })]);
    }

    /// Every rank is connected to those a power of two away, so each step can halve the distance to the callee.
    fn route(&mut self, CallBack { port, caller, callee, count }: CallBack) {
        let Some(state) = self.context.ports.get(&port).filter(|state| state.closing_until.is_none()) else {
            return;
        };
        let Some(roster) = state.open.as_ref().map(|open| Arc::clone(&open.roster)) else { return };
        let size = roster.members.len();
        if caller.max(callee) >= size || caller == callee {
            return;
        } else if callee == roster.rank {
            let key = self.peer_key(&Arc::clone(&state.interface), roster.members[caller].0.id);
            return self.with_peer(key, |peer, context| peer.call_back(port, caller, context));
        }
        let distance = |rank: usize| rank.abs_diff(callee).min(size - rank.abs_diff(callee));
        // The caller tries each of its contacts in turn, in case the way through one is cut.
        let helps = |rank| rank != callee && caller == roster.rank || distance(rank) < distance(roster.rank);
        let usable = |&(&rank, key): &(&usize, &usize)| {
            helps(rank) && self.peers[key].can_relay(port, self.context.now)
        };
        let mut next: Vec<_> =
            state.contacts.iter().filter(usable).map(|(&rank, &key)| (distance(rank), key)).collect();
        next.sort_unstable();
        if let Some(&(_, key)) = next.get(count % next.len().max(1)) {
            self.with_peer(key, |peer, _| peer.send_to_port(port, PortFrame::CallBack { caller, callee }));
        }
    }

    fn serve_port(&mut self, number: u32) {
        let now = self.context.now;
        let Some(port) = self.context.ports.get_mut(&number) else { return };
        let Some(open) = &mut port.open else {
            return if port.closing_until.is_some() {
                self.remove_port(number)
            };
        };
        let heard = |(&rank, key)| Event::Peer(rank, self.peers[key].last_heard(now));
        let events: Vec<_> = port.contacts.iter().map(heard).chain(port.events.drain(..)).collect();
        let (closes, mut actions) = (events.iter().any(|event| matches!(event, Event::Close)), Vec::new());
        let wake = open.service.advance(now, events, &mut actions);
        let (roster, interface, closing_until) =
            (Arc::clone(&open.roster), Arc::clone(&port.interface), port.closing_until);
        for (rank, action) in actions.into_iter().filter(|_| closes || closing_until.is_none()) {
            let known = self.context.ports[&number].contacts.get(&rank).copied();
            let key = known.unwrap_or_else(|| self.peer_key(&interface, roster.members[rank].0.id));
            self.with_peer(key, |peer, context| peer.act(number, rank, action, context));
        }
        let Some(until) = closing_until else { return self.context.schedule(Task::Port(number), wake) };
        let keys: Vec<usize> = self.context.ports[&number].contacts.values().copied().collect();
        if closes {
            keys.iter().for_each(|&key| {
                self.with_peer(key, |peer, _| peer.send_to_port(number, PortFrame::Close(number)))
            });
        }
        let is_awaited = |key: &usize| {
            self.peers.get_mut(key).is_some_and(|peer| {
                now < until && !peer.is_silent(now) || peer.is_delivering(number, until - LINGER, now)
            })
        };
        if keys.iter().any(is_awaited) {
            self.context.schedule(Task::Port(number), if now < until { until } else { now + RETRY });
        } else {
            self.remove_port(number);
        }
    }

    fn remove_port(&mut self, number: u32) {
        let Some(PortState { interface, open, early, contacts, close_waiters, .. }) =
            self.context.ports.remove(&number)
        else {
            return;
        };
        self.context.unschedule(Task::Port(number));
        self.replay_early(number, early);
        for key in contacts.into_values() {
            self.with_peer(key, |peer, _| peer.forget(number));
        }
        self.interfaces.retain(|_, (known, ports)| {
            *ports -= usize::from(Arc::ptr_eq(known, &interface));
            *ports > 0
        });
        let is_unused =
            |peer: &Peer| !self.interfaces.values().any(|(known, _)| Arc::ptr_eq(known, &peer.interface));
        if !self.interfaces.values().any(|(known, _)| Arc::ptr_eq(known, &interface)) {
            for key in
                self.peers.iter().filter(|(_, peer)| is_unused(peer)).map(|(&key, _)| key).collect::<Vec<_>>()
            {
                self.remove_peer(key, "");
            }
        }
        // Whoever waits for the port to close finds its service and its listeners released.
        drop((open, interface));
        drop(close_waiters);
    }

    /// A bug that struck one port or peer must not leave the others unwatched.
    fn abandon(&mut self, task: Task) {
        match task {
            Task::Port(number) => self.remove_port(number),
            Task::Sockets(key) => {
                self.remove_peer(key, "the open connection (Ignis panicked; please report this)")
            }
        }
    }
}
