//! Another process, and the ports that talk to it.
//!
//! Two ports that have exchanged hellos are *in contact*. The session ends when no contact is left in it. That may
//! cross a new hello from the other end, so a port that has had no answer yet just says it again in a new session.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use ignis_os::doorbell::Watch;
use ignis_os::liveness::LivenessWatch;

use super::control::{ControlConnection, Loss};
use super::dialing::{CONTROL, Dialer, SENTINEL};
use super::event_loop::{CallBack, LoopState, PortState};
use super::frame::{Frame, PortFrame};
use super::interface::Interface;
use super::links::Links;
use super::pairs::{Applicant, Role};
use super::sentinel::Sentinel;
use super::session::Arrival;
use super::{Action, Event, PeerEvent};
use crate::base::log::log;
use crate::net::{Incoming, Reason};

/// The most frames taken from one peer at a time, so that no other is kept waiting.
const BATCH: usize = 64;
/// How often to check that a process on this host is alive, where its sockets could outlive it.
const CHECK_LIVENESS_EVERY: Duration = Duration::from_millis(250);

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
    pub(super) control: ControlConnection,
    pub(super) dialer: Dialer,
    pub(super) sentinel: Sentinel,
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
    pub(super) longest_timeout: Duration,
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
            control: ControlConnection::new(),
            dialer: Dialer::default(),
            sentinel: Sentinel::default(),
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

    /// Whether it has been silent for longer than the peer timeout of any communicator that uses it.
    pub fn is_silent(&self, now: Duration) -> bool {
        (self.control.channel.is_some() || self.control.session.is_established())
            && !self.longest_timeout.is_zero()
            && now - self.heard >= self.longest_timeout
    }

    /// Whether its host has been silent for that long too.
    pub fn is_given_up(&self, now: Duration) -> bool {
        self.is_silent(now) && now - self.host_answered(now) >= self.longest_timeout
    }

    /// When anything last came from its host, which acknowledges heartbeats even while the process is stopped.
    fn host_answered(&self, now: Duration) -> Duration {
        let answered = match &self.control.channel {
            // Asking the system is worth its cost only once a heartbeat is missing.
            Some(channel) if now - self.heard > self.heartbeat => {
                now.saturating_sub(channel.socket.host_silence())
            }
            _ => self.heard,
        };
        answered.max(self.heard).max(self.dialer.host_answered())
    }

    pub fn last_heard(&self, now: Duration) -> PeerEvent {
        PeerEvent::Heard(self.heard, self.host_answered(now))
    }

    /// Whether the last messages of a port that began to close at `since` are still on their way to a host that
    /// answers. If this process exited now, they could be lost, and the peer would take the exit for a death.
    pub fn is_delivering(&mut self, port: u32, since: Duration, now: Duration) -> bool {
        let is_in_time =
            self.is_answered(port) && now - self.host_answered(now).min(since) < self.longest_timeout;
        is_in_time && !self.control.is_delivered()
    }

    pub fn send(&mut self, frame: Frame) {
        self.control.send(frame);
    }

    /// Whether a frame from this local port would reach the peer soon.
    pub fn can_relay(&self, port: u32, now: Duration) -> bool {
        self.is_answered(port) && self.control.channel.is_some() && !self.control.is_suspect(now)
    }

    /// The rank has asked to be dialled. If a connection seems to be open, the heartbeat finds that it is not.
    pub fn call_back(&mut self, port: u32, rank: usize, context: &mut LoopState) {
        self.contact(port, rank, context);
        self.control.send_heartbeat(context.now);
    }

    /// Sends a frame from a local port to the remote port that it is in contact with.
    pub fn send_to_port(&mut self, from: u32, frame: PortFrame) {
        match self.contacts.get_mut(&from) {
            Some(Contact { waiting: Some(waiting), .. }) => waiting.push(frame),
            Some(&mut Contact { port, .. }) => self.send(Frame::Port(port, frame)),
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
            self.control
                .channel
                .as_ref()
                .inspect(|channel| channel.socket.tolerate_silence(roster.settings.peer_timeout));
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
        let Some(PortState { open: Some(open), role, .. }) = context.ports.get(&port) else { return };
        let hello = match role {
            Role::Connecting(introduction) => {
                let address = Box::new((*self.interface.address).clone());
                PortFrame::Connect { port, address, introduction: introduction.clone() }
            }
            _ => PortFrame::Hello { port, rank: open.roster.rank },
        };
        self.send(Frame::Port(self.contacts[&port].port, hello));
    }

    /// Drops the contact of a local port that has closed.
    pub fn forget(&mut self, port: u32) {
        self.contacts.remove(&port);
        self.unanswered.remove(&port);
        self.links.forget(port);
        self.has_lost_a_contact = true;
    }

    /// Ends a contact, and tells its port why.
    pub(super) fn end_contact(&mut self, port: u32, event: PeerEvent, context: &mut LoopState) {
        self.end_contact_with(port, |rank| Event::Peer(rank, event), context);
    }

    pub(super) fn end_contact_with(
        &mut self,
        port: u32,
        event: impl FnOnce(usize) -> Event,
        context: &mut LoopState,
    ) {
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

    pub fn accept(&mut self, incoming: Incoming, context: &mut LoopState) {
        match incoming.hello.purpose {
            CONTROL => self.accept_control(incoming, context.now),
            SENTINEL => self.sentinel.open(incoming.accept(), context.now),
            _ => self.accept_data(incoming, context),
        }
    }

    /// Does all that can be done now. Returns when to serve it again, or `None` if it has no more use.
    pub fn serve(&mut self, context: &mut LoopState) -> Option<Duration> {
        let now = context.now;
        if let Err(loss) = self.read(context) {
            self.lose_connection(loss, context);
        }
        let mut wake = self.advance_sentinel(context).min(self.advance_dial(context));
        if self.contacts.is_empty() && (self.has_lost_a_contact || self.control.channel.is_none()) {
            return None;
        }
        if now >= self.next_heartbeat {
            self.next_heartbeat = now + self.heartbeat;
            self.control.send_heartbeat(now);
        }
        wake = wake.min(self.advance_links(context)).min(self.control.advance(now)).min(self.next_heartbeat);
        Some(if self.liveness.is_some() { wake.min(now + CHECK_LIVENESS_EVERY) } else { wake })
    }

    fn read(&mut self, context: &mut LoopState) -> Result<(), Loss> {
        // The check comes first, so that all that a dead peer sent is read before it counts as gone.
        let has_died = self.liveness.as_ref().is_some_and(LivenessWatch::has_ended);
        for _ in 0..BATCH {
            let frame = match self.control.receive()? {
                None if has_died => return Err(Loss::Final),
                None => break,
                Some(Arrival::Frame(frame)) => Some(frame),
                Some(Arrival::Life) => None,
                Some(_) => continue,
            };
            self.heard = context.now;
            match frame {
                None => {}
                Some(Frame::Port(port, frame)) => self.receive_for_port(port, frame, context),
                Some(Frame::Connection(id, message)) => self.links.receive(id, &message),
                Some(Frame::Reset(id)) => self.links.reset(id),
                Some(Frame::Undialable) => self.sentinel.is_wanted = true,
            }
        }
        Ok(())
    }

    pub fn receive_for_port(&mut self, port: u32, frame: PortFrame, context: &mut LoopState) {
        let rank = self.contacts.get(&port).map(|contact| contact.rank);
        match (frame, rank) {
            (PortFrame::Hello { port: remote, rank }, _) => self.receive_hello(port, remote, rank, context),
            (PortFrame::Connect { port: remote, address, introduction }, _) => {
                let (peer, address) = (self.key, *address);
                context.applicants.push(Applicant {
                    listening_port: port,
                    peer,
                    address,
                    port: remote,
                    introduction,
                })
            }
            (PortFrame::Close(remote), _) => {
                self.send(Frame::Port(remote, PortFrame::Closed));
                self.end_contact(port, PeerEvent::Closed, context);
            }
            (PortFrame::Closed, _) => self.end_contact(port, PeerEvent::Closed, context),
            (PortFrame::Message(message), Some(rank)) => {
                context.report(port, Event::Peer(rank, PeerEvent::Message(message)))
            }
            (PortFrame::Open(lane, id), Some(_)) => self.links.request(port, lane, Some(id)),
            (PortFrame::Want(lane), Some(_)) => self.links.request(port, lane, None),
            (PortFrame::CallBack { caller, callee }, Some(_)) => {
                context.call_backs.push(CallBack { port, caller, callee, count: 0 })
            }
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
                let is_answer = matches!(state.role, Role::Connecting(_)) && self.unanswered.contains(&port);
                member.is_some_and(|(address, port)| address.id == self.id && (*port == remote || is_answer))
            }
            None => false,
        };
        if !is_welcome {
            return self.send(Frame::Port(remote, PortFrame::Closed));
        }
        self.contact(port, rank, context);
        self.unanswered.remove(&port);
        let Some(contact) = self.contacts.get_mut(&port) else { return };
        contact.port = remote;
        for frame in contact.waiting.take().into_iter().flatten() {
            self.send(Frame::Port(remote, frame));
        }
    }

    pub(super) fn is_answered(&self, port: u32) -> bool {
        !self.unanswered.contains(&port)
    }

    fn lose_connection(&mut self, loss: Loss, context: &mut LoopState) {
        match loss {
            // After a long silence, the peer has more likely given this process up than closed its ports.
            Loss::Replaced if (context.now - self.heard) / 3 >= self.heartbeat => {
                let tried = "a new connection (it has given the old one up)";
                self.end_session(|| PeerEvent::Unreachable(Reason::Unreachable, tried.into()), context);
            }
            Loss::Final | Loss::Replaced => self.end_session(|| PeerEvent::Closed, context),
            // The system has waited for as long as any communicator would.
            Loss::Broken(error) if error.kind() == io::ErrorKind::TimedOut && self.is_silent(context.now) => {
                let tried = format!("the open connection ({error})");
                self.end_session(|| PeerEvent::Unreachable(Reason::Unreachable, tried.clone()), context);
            }
            Loss::Broken(error) => {
                log!(DEBUG, "lost the connection to process {}: {error}", self.process);
                self.dialer.lose_channel();
            }
            Loss::Closed => {
                self.dialer.lose_channel();
                self.dialer.note_close(context.now, self.control.returns_within);
            }
        }
    }

    /// Ends the contacts that have been answered, each with an `event`. The others begin a new session.
    pub(super) fn end_session(&mut self, event: impl Fn() -> PeerEvent, context: &mut LoopState) {
        for port in Vec::from_iter(self.contacts.keys().copied().filter(|&port| self.is_answered(port))) {
            self.end_contact(port, event(), context);
        }
        // Hellos that came in this session will come again in the next.
        context.ports.values_mut().for_each(|port| port.early.retain(|(key, _)| *key != self.key));
        self.control.abort();
        self.dialer = Dialer::default();
        (self.control, self.sentinel, self.liveness) = (ControlConnection::new(), Sentinel::default(), None);
        self.links.disconnect();
        for port in self.unanswered.clone() {
            self.send_hello(port, context);
        }
    }

    pub fn watches(&self) -> Vec<Watch<'_>> {
        let control = self.dialer.watches().chain(self.sentinel.watches()).chain(self.control.watch());
        self.links.watches().chain(control).collect()
    }
}
