//! The control connection to another process, and the ports that talk over it.
//!
//! Two ports that have exchanged hellos are *in contact*. The connection is closed when no contact is left on it.
//! That may cross a new hello from the other end, so a port that has had no answer yet just dials again.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use ignis_os::doorbell::Watch;
use ignis_os::liveness::LivenessWatch;

use super::event_loop::LoopState;
use super::frame::{Frame, PortFrame};
use super::interface::Interface;
use super::links::Links;
use super::{Action, Event, PeerEvent};
use crate::Error;
use crate::base::{lock, random};
use crate::net::{Channel, Dial, DialError, Hello, Incoming, Reason};

/// The most frames taken from one peer at a time, so that no other is kept waiting.
const BATCH: usize = 64;
/// How often to check that a process on this host is alive, where its sockets could outlive it.
const CHECK_LIVENESS_EVERY: Duration = Duration::from_millis(250);
/// The purpose of a control connection. Any other is the index of a transport.
const CONTROL: u8 = u8::MAX;

/// A connection that is being dialled, or is open.
#[derive(Default)]
pub enum Slot<T> {
    #[default]
    Idle,
    /// With the local port that it is dialled for, whose remote port's key it proves.
    Dialing(Box<Dial>, u32),
    Open(T),
}

impl<T> Slot<T> {
    /// Whether a connection from the peer should take this slot. When both ends dial at once and both may have
    /// been accepted already, the dial of the lower id stands.
    pub fn yields_to(&self, hello: &Hello) -> bool {
        match self {
            Self::Idle => true,
            Self::Dialing(dial, _) => !dial.has_answered() || hello.from < hello.to,
            Self::Open(_) => false,
        }
    }

    pub fn dial(&self) -> Option<&Dial> {
        if let Self::Dialing(dial, _) = self { Some(dial) } else { None }
    }
}

pub struct Contact {
    pub rank: usize,
    pub port: u32,
    /// Frames that wait for the remote port's hello. It is `None` once that has come.
    waiting: Option<Vec<PortFrame>>,
}

pub struct Peer {
    pub key: usize,
    pub interface: Arc<Interface>,
    /// The id of its interface.
    pub id: u128,
    /// When anything last came from it.
    pub heard: Duration,
    control: Slot<Channel>,
    pub(super) process: u32,
    /// By the numbers of their local ports.
    pub(super) contacts: BTreeMap<u32, Contact>,
    /// The local ports that have had no hello yet.
    unanswered: BTreeSet<u32>,
    /// Whether a contact has ended, so that the connection should close if none is left.
    has_lost_a_contact: bool,
    pub(super) links: Links,
    /// The shortest heartbeat and the longest peer timeout of the communicators that have used it.
    heartbeat: Duration,
    longest_timeout: Duration,
    next_heartbeat: Duration,
    /// Its liveness event, if it is on this host and has one.
    liveness: Option<LivenessWatch>,
}

impl Peer {
    pub fn new(key: usize, interface: Arc<Interface>, id: u128, now: Duration) -> Self {
        Self {
            key,
            links: Links::new(interface.transports.len()),
            interface,
            id,
            heard: now,
            control: Slot::Idle,
            process: 0,
            contacts: BTreeMap::new(),
            unanswered: BTreeSet::new(),
            has_lost_a_contact: false,
            heartbeat: Duration::MAX,
            longest_timeout: Duration::ZERO,
            next_heartbeat: Duration::MAX,
            liveness: None,
        }
    }

    /// Whether its connection has been silent for longer than the peer timeout of any communicator on it.
    pub fn is_silent(&self, now: Duration) -> bool {
        matches!(self.control, Slot::Open(_))
            && !self.longest_timeout.is_zero()
            && now - self.heard >= self.longest_timeout
    }

    /// Whether its host has been silent for that long too.
    pub fn is_given_up(&self, now: Duration) -> bool {
        self.is_silent(now) && now - self.host_answered(now) >= self.longest_timeout
    }

    /// When anything last came from its host, which acknowledges heartbeats even while the process is stopped.
    fn host_answered(&self, now: Duration) -> Duration {
        let answered = match &self.control {
            // Asking the system is worth its cost only once a heartbeat is missing.
            Slot::Open(channel) if now - self.heard > self.heartbeat => {
                now.saturating_sub(channel.socket.host_silence())
            }
            Slot::Dialing(dial, _) => dial.host_answered,
            _ => self.heard,
        };
        answered.max(self.heard)
    }

    pub fn last_heard(&self, now: Duration) -> PeerEvent {
        PeerEvent::Heard(self.heard, self.host_answered(now))
    }

    /// Whether the last messages of a port that began to close at `since` are still on their way to a host that
    /// answers. If this process exited now, they could be lost, and the peer would take the exit for a death.
    pub fn is_delivering(&mut self, port: u32, since: Duration, now: Duration) -> bool {
        let is_in_time =
            self.is_answered(port) && now - self.host_answered(now).min(since) < self.longest_timeout;
        is_in_time && self.channel().is_some_and(|channel| !channel.is_delivered())
    }

    fn channel(&mut self) -> Option<&mut Channel> {
        if let Slot::Open(channel) = &mut self.control { Some(channel) } else { None }
    }

    pub fn send(&mut self, frame: &Frame) {
        if let Some(channel) = self.channel() {
            channel.send(frame);
        }
    }

    /// Sends a frame from a local port to the remote port that it is in contact with.
    pub fn send_to_port(&mut self, from: u32, frame: PortFrame) {
        match self.contacts.get_mut(&from) {
            Some(Contact { waiting: Some(waiting), .. }) => waiting.push(frame),
            Some(&mut Contact { port, .. }) => self.send(&Frame::Port(port, frame)),
            None => {}
        }
    }

    pub fn act(&mut self, port: u32, rank: usize, action: Action, context: &mut LoopState) {
        self.contact(port, rank, context);
        match action {
            Action::Send(message) => self.send_to_port(port, PortFrame::Message(message)),
            Action::OpenLink(lane) => self.links.request(port, lane, None),
        }
    }

    /// Puts an open local port in contact with a rank of its roster, unless it is already.
    fn contact(&mut self, port: u32, rank: usize, context: &mut LoopState) {
        let Some(state) = context.ports.get_mut(&port).filter(|_| !self.contacts.contains_key(&port)) else {
            return;
        };
        let Some(roster) = state.open.as_ref().map(|open| &open.roster) else { return };
        self.heartbeat = self.heartbeat.min(roster.heartbeat);
        self.next_heartbeat = self.next_heartbeat.min(context.now + self.heartbeat);
        if roster.settings.peer_timeout > self.longest_timeout {
            self.longest_timeout = roster.settings.peer_timeout;
            self.channel().inspect(|channel| channel.socket.tolerate_silence(roster.settings.peer_timeout));
        }
        let (address, remote) = &roster.members[rank];
        if self.contacts.is_empty() {
            self.liveness = LivenessWatch::of_event(address.local_name());
        }
        self.contacts.insert(port, Contact { rank, port: *remote, waiting: Some(Vec::new()) });
        self.unanswered.insert(port);
        state.contacts.insert(rank, self.key);
        self.send_hello(port, context);
    }

    fn send_hello(&mut self, port: u32, context: &LoopState) {
        if let Some(open) = context.ports.get(&port).and_then(|state| state.open.as_ref()) {
            self.send(&Frame::Port(
                self.contacts[&port].port,
                PortFrame::Hello { port, rank: open.roster.rank },
            ));
        }
    }

    /// Drops the contact of a local port that has closed.
    pub fn forget(&mut self, port: u32) {
        self.contacts.remove(&port);
        self.unanswered.remove(&port);
        self.links.forget(port);
        self.has_lost_a_contact = true;
    }

    /// Ends a contact, and tells its port why.
    fn end_contact(&mut self, port: u32, event: PeerEvent, context: &mut LoopState) {
        self.end_contact_with(port, |rank| Event::Peer(rank, event), context);
    }

    fn end_contact_with(&mut self, port: u32, event: impl FnOnce(usize) -> Event, context: &mut LoopState) {
        let Some(rank) = self.contacts.get(&port).map(|contact| contact.rank) else { return };
        self.end_links(port, context);
        self.forget(port);
        if let Some(state) = context.ports.get_mut(&port) {
            state.contacts.remove(&rank);
        }
        context.report(port, Event::Peer(rank, PeerEvent::Heard(self.heard, self.heard)));
        context.report(port, event(rank));
    }

    /// Ends all contacts. `tried` says why the peer counts as out of reach.
    pub fn end(mut self, tried: &str, context: &mut LoopState) {
        while let Some((&port, _)) = self.contacts.first_key_value() {
            self.end_contact(port, PeerEvent::Unreachable(Reason::Unreachable, tried.into()), context);
        }
    }

    /// A dial on behalf of a local port's contact.
    pub(super) fn dial<T>(&self, port: u32, purpose: u8, context: &LoopState) -> Slot<T> {
        let (contact, state) = (&self.contacts[&port], &context.ports[&port]);
        let roster = &state.open.as_ref().expect("only an open port has contacts").roster;
        let (from, connection) = (self.interface.address.id, u64::from_le_bytes(random()));
        let hello = Hello {
            from,
            to: self.id,
            key_id: contact.port,
            purpose,
            connection,
            process: std::process::id(),
            is_encrypted: roster.settings.encrypt,
        };
        let dial =
            Dial::new(roster.addresses(contact.rank), state.key, hello, context.now, *lock(&roster.limits));
        Slot::Dialing(Box::new(dial), port)
    }

    pub fn accept(&mut self, incoming: Incoming, context: &mut LoopState) {
        let hello = incoming.hello;
        if hello.purpose != CONTROL {
            self.accept_data(incoming, context);
        } else if self.control.yields_to(&hello) {
            self.open(incoming.accept(), hello.process, context);
        } else {
            incoming.defer();
        }
    }

    fn open(&mut self, channel: Channel, process: u32, context: &mut LoopState) {
        if !self.longest_timeout.is_zero() {
            channel.socket.tolerate_silence(self.longest_timeout);
        }
        (self.control, self.process, self.heard) = (Slot::Open(channel), process, context.now);
        for port in self.unanswered.clone() {
            self.send_hello(port, context);
        }
    }

    /// Does all that can be done now. Returns when to serve it again, or `None` if it has no more use.
    pub fn serve(&mut self, context: &mut LoopState) -> Option<Duration> {
        let now = context.now;
        if let Err(error) = self.read(context) {
            self.lose_connection(&error, context);
        }
        self.advance_dial(context);
        if self.contacts.is_empty() && (self.has_lost_a_contact || !matches!(self.control, Slot::Open(_))) {
            return None;
        }
        if now >= self.next_heartbeat {
            self.next_heartbeat = now + self.heartbeat;
            // Bytes that are still waiting will do as well, and a stopped peer must not make them pile up.
            if let Some(channel) = self.channel()
                && channel.flush()
            {
                channel.send(&Frame::Heartbeat);
            }
        }
        let wake = self.advance_links(context).min(self.next_heartbeat);
        let next_check = self.liveness.as_ref().map(|_| now + CHECK_LIVENESS_EVERY);
        Some(self.control.dial().map(Dial::next_wake).into_iter().chain(next_check).fold(wake, Duration::min))
    }

    fn advance_dial(&mut self, context: &mut LoopState) {
        loop {
            if let (Slot::Idle, Some(&port)) = (&self.control, self.unanswered.first()) {
                self.control = self.dial(port, CONTROL, context);
            }
            let Slot::Dialing(dial, port) = &mut self.control else { return };
            match (dial.poll(context.now), *port) {
                (Poll::Pending, _) => return,
                (Poll::Ready(Ok((channel, process))), _) => return self.open(channel, process, context),
                // The peer may have closed only that port, so the next one dials for itself.
                (Poll::Ready(Err(DialError { reason, tried, exhaustion })), port) => {
                    self.control = Slot::Idle;
                    let event = |rank| match exhaustion {
                        Some(error) => {
                            Event::Exhausted(Error::system(format_args!("connect to rank {rank}"), error))
                        }
                        None => Event::Peer(rank, PeerEvent::Unreachable(reason, tried)),
                    };
                    self.end_contact_with(port, event, context);
                }
            }
        }
    }

    fn read(&mut self, context: &mut LoopState) -> io::Result<()> {
        // The check comes first, so that all that a dead peer sent is read before it counts as gone.
        let has_died = self.liveness.as_ref().is_some_and(LivenessWatch::has_ended);
        for _ in 0..BATCH {
            let Slot::Open(channel) = &mut self.control else { break };
            let Some(frame) = channel.receive()? else {
                return if has_died { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) };
            };
            self.heard = context.now;
            match frame {
                Frame::Heartbeat => {}
                Frame::Port(port, frame) => self.receive_for_port(port, frame, context),
                Frame::Connection(id, message) => self.links.receive(id, &message),
                Frame::Reset(id) => self.links.reset(id),
            }
        }
        Ok(())
    }

    pub fn receive_for_port(&mut self, port: u32, frame: PortFrame, context: &mut LoopState) {
        let rank = self.contacts.get(&port).map(|contact| contact.rank);
        match (frame, rank) {
            (PortFrame::Hello { port: remote, rank }, _) => self.receive_hello(port, remote, rank, context),
            (PortFrame::Close(remote), _) => {
                self.send(&Frame::Port(remote, PortFrame::Closed));
                self.end_contact(port, PeerEvent::Closed, context);
            }
            (PortFrame::Closed, _) => self.end_contact(port, PeerEvent::Closed, context),
            (PortFrame::Message(message), Some(rank)) => {
                context.report(port, Event::Peer(rank, PeerEvent::Message(message)))
            }
            (PortFrame::Open(lane, id), Some(_)) => self.links.request(port, lane, Some(id)),
            (_, None) => {}
        }
    }

    fn receive_hello(&mut self, port: u32, remote: u32, rank: usize, context: &mut LoopState) {
        let state =
            context.ports.get_mut(&port).filter(|state| Arc::ptr_eq(&state.interface, &self.interface));
        let is_welcome = match state {
            Some(state) if state.open.is_none() => {
                return state.early.push((self.key, PortFrame::Hello { port: remote, rank }));
            }
            Some(state) if state.closing_until.is_some() => self.contacts.contains_key(&port),
            Some(state) => {
                let member = state.open.as_ref().and_then(|open| open.roster.members.get(rank));
                member.is_some_and(|(address, port)| (address.id, *port) == (self.id, remote))
            }
            None => false,
        };
        if !is_welcome {
            return self.send(&Frame::Port(remote, PortFrame::Closed));
        }
        self.contact(port, rank, context);
        self.unanswered.remove(&port);
        let Some(Contact { waiting, .. }) = self.contacts.get_mut(&port) else { return };
        for frame in waiting.take().into_iter().flatten() {
            self.send(&Frame::Port(remote, frame));
        }
    }

    pub(super) fn is_answered(&self, port: u32) -> bool {
        !self.unanswered.contains(&port)
    }

    fn lose_connection(&mut self, error: &io::Error, context: &mut LoopState) {
        use io::ErrorKind::{ConnectionAborted, ConnectionReset, UnexpectedEof};
        let is_closed = matches!(error.kind(), UnexpectedEof | ConnectionReset | ConnectionAborted);
        for port in self.contacts.keys().copied().collect::<Vec<_>>() {
            if !is_closed {
                let tried = format!("the open connection ({error})");
                self.end_contact(port, PeerEvent::Unreachable(Reason::Unreachable, tried), context);
            } else if self.is_answered(port) {
                self.end_contact(port, PeerEvent::Closed, context);
            }
        }
        // Hellos that came on this connection will come again on the next.
        context.ports.values_mut().for_each(|port| port.early.retain(|(key, _)| *key != self.key));
        (self.control, self.liveness) = (Slot::Idle, None);
        self.links.disconnect();
    }

    pub fn watches(&self) -> Vec<Watch<'_>> {
        let mut watches = self.links.watches();
        match &self.control {
            Slot::Idle => {}
            Slot::Dialing(dial, _) => watches.extend(dial.watches()),
            Slot::Open(channel) => watches.push(channel.watch()),
        }
        watches
    }
}
