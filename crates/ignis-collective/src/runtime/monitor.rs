//! A communicator's part of the endpoint thread. It feeds the failure detector, hands links to the engine, and
//! answers for the rank's status.

#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ignis_os::limits::is_exhaustion;
use serde::{Deserialize, Serialize};

use super::state::{State, closed};
use crate::base::error::WireError;
use crate::base::log::log;
use crate::endpoint::{Action, Event, PeerEvent, Service};
use crate::membership::{Absence, Input, Membership, Message, Output};
use crate::net::{Reason, encode};
use crate::status::{RankStatus, Registration, Reply};
use crate::transport::{Lane, LinkSlot};
use crate::{Error, ErrorKind, lock};

/// What other threads ask of the monitor.
pub(crate) enum Command {
    Input(Input),
    OpenLink(usize, Lane),
    /// Tells all ranks why this one stays away from the rendezvous of the grow that began with this call.
    GrowFailed(u64, WireError),
    /// Asks for a rank's status, with all its recent calls or not.
    Status(usize, bool, Reply),
}

/// What the monitors of two ranks say to each other.
#[derive(Serialize, Deserialize)]
enum Control {
    Membership(Message),
    StatusRequest(bool),
    Status(RankStatus),
    GrowFailed(u64, WireError),
}

/// Where a communicator's ranks come from.
pub(super) enum Origin {
    Rendezvous,
    /// They have all agreed to leave another communicator for this one.
    Agreement,
    /// They come from a collective of another communicator, which may have failed on some of them. This has each
    /// new rank's number there.
    Split(Weak<State>, Vec<usize>),
}

pub struct Monitor {
    state: Arc<State>,
    membership: Membership,
    /// The links that the engine has been given.
    links: BTreeSet<(usize, Lane)>,
    origin: Origin,
    status_requests: Vec<(usize, Reply)>,
    has_left: bool,
    _registration: Option<Registration>,
}

impl Service for Monitor {
    fn advance(&mut self, now: Duration, events: Vec<Event>, actions: &mut Vec<(usize, Action)>) -> Duration {
        self.membership.start(now);
        self.membership.limits = *lock(&self.state.roster.limits);
        let mut closes = false;
        for event in events {
            match event {
                Event::Peer(rank, event) => self.handle(rank, event, now, actions),
                Event::Paused(length, at) => self.input(Input::Paused(length, at), now),
                Event::Exhausted(error) if !self.has_left => drop(self.state.fail(error)),
                Event::Exhausted(_) => {}
                Event::Close => closes = true,
            }
        }
        let commands = std::mem::take(&mut *lock(&self.state.commands));
        for command in commands.into_iter().chain(closes.then_some(Command::Input(Input::Close))) {
            match command {
                Command::Input(input) => self.input(input, now),
                Command::OpenLink(rank, lane) if self.links.contains(&(rank, lane)) => {}
                Command::OpenLink(rank, lane) => actions.push((rank, Action::OpenLink(lane))),
                Command::GrowFailed(call, cause) => self.spread_grow_failure(call, cause, actions),
                Command::Status(..) if !self.membership.is_in_use() => {}
                Command::Status(rank, all_calls, reply) if rank == self.state.rank => {
                    reply.send(self.status(all_calls))
                }
                Command::Status(rank, all_calls, reply) => {
                    actions.push((rank, Action::Send(encode(&Control::StatusRequest(all_calls)))));
                    self.status_requests.push((rank, reply));
                }
            }
        }
        self.look_at_parent();
        let wake = self.membership.advance(now, &self.state.recorder);
        let messages = self.membership.contacts.outbox.drain(..);
        actions.extend(
            messages.map(|(rank, message)| (rank, Action::Send(encode(&Control::Membership(message))))),
        );
        for output in self.membership.outputs.drain(..) {
            match output {
                Output::Ready => self.state.answer(|answers| answers.is_ready = true),
                Output::Verified => self.state.answer(|answers| answers.is_verified = true),
                Output::Unopened(ranks) => self.state.answer(|answers| answers.unopened = Some(ranks)),
                Output::Shrunk(outcome) => self.state.answer(|answers| answers.shrunk = Some(outcome)),
                Output::Subgroup(port, outcome) => {
                    drop(self.state.answer(|answers| answers.subgroups.insert(port, outcome)))
                }
                Output::Diagnosis(error) => self.state.deliver(|inbox| inbox.diagnosis = Some(error)),
                Output::LateMismatch(error) => self.state.warn_of_mismatch(&self.state.explain(error)),
                Output::Failed(error, last_allowed) => {
                    let is_closed =
                        self.state.set_fault(error.clone(), last_allowed).kind() == closed().kind();
                    let error = self.state.explain(error);
                    if is_closed && error.kind() == ErrorKind::Mismatch {
                        self.state.warn_of_mismatch(&error);
                    }
                    log!(DEBUG, rank = self.state.rank, "failed: {error}");
                }
            }
        }
        wake
    }
}

impl Monitor {
    pub(super) fn new(state: Arc<State>, origin: Origin, registration: Option<Registration>) -> Self {
        let roster = &state.roster;
        let mut membership = Membership::new(
            roster.rank,
            roster.members.len(),
            roster.settings.peer_timeout,
            roster.heartbeat,
        );
        membership.is_derived = !matches!(origin, Origin::Rendezvous);
        let roster = Arc::clone(roster);
        membership.remote_addresses = Box::new(move |peer| roster.remote_addresses(peer));
        let (links, status_requests) = Default::default();
        Self {
            state,
            membership,
            links,
            origin,
            status_requests,
            has_left: false,
            _registration: registration,
        }
    }

    /// Tells the failure detector if the communicator that this one is being split from has failed.
    fn look_at_parent(&mut self) {
        let Origin::Split(parent, members) = &self.origin else { return };
        if self.membership.is_ready() {
            self.origin = Origin::Agreement;
        } else if let Some(cause) = parent.upgrade().and_then(|parent| parent.fault()) {
            let ranks =
                cause.ranks().iter().filter_map(|rank| members.iter().position(|member| member == rank));
            let message = "the split did not end on every rank, because of this earlier failure: ";
            self.membership.parent_failure = Some(Error::about(cause.kind(), ranks, message).quoting(&cause));
        }
    }

    fn input(&mut self, input: Input, now: Duration) {
        self.has_left |= matches!(input, Input::Leave | Input::Close);
        self.membership.handle(input, now, &self.state.recorder);
    }

    fn handle(&mut self, rank: usize, event: PeerEvent, now: Duration, actions: &mut Vec<(usize, Action)>) {
        let input = match event {
            PeerEvent::Link(lane, transport, link) => return self.hand_over(rank, lane, transport, link),
            PeerEvent::Fallback(transport) => {
                lock(&self.state.fallbacks).insert(rank, transport);
                return;
            }
            PeerEvent::Heard(time, host_answered) => {
                self.input(Input::HostAnswered(rank, host_answered), now);
                Input::Heard(rank, time)
            }
            PeerEvent::Closed => Input::Closed(rank),
            PeerEvent::Unreachable(Reason::Unresponsive, _) => Input::Unresponsive(rank),
            PeerEvent::Unreachable(Reason::Unreachable | Reason::Busy, tried) => {
                Input::Unreachable(rank, Absence::Silent, tried)
            }
            PeerEvent::Unreachable(_, tried) => Input::Unreachable(rank, Absence::Refused, tried),
            PeerEvent::Message(bytes) => match postcard::from_bytes(&bytes) {
                Ok(Control::Membership(message)) => {
                    if matches!(message, Message::Goodbye(..)) {
                        self.state.note_departure(rank);
                    }
                    Input::Message(rank, message)
                }
                Ok(Control::StatusRequest(all_calls)) => {
                    return actions
                        .push((rank, Action::Send(encode(&Control::Status(self.status(all_calls))))));
                }
                Ok(Control::GrowFailed(call, cause)) => {
                    return self.spread_grow_failure(call, cause, actions);
                }
                Ok(Control::Status(status)) => {
                    let asked = self.status_requests.extract_if(.., |(asked, _)| *asked == rank);
                    return asked.for_each(|(_, reply)| reply.send(status.clone()));
                }
                Err(_) => {
                    Input::Unreachable(rank, Absence::Silent, "the open connection (it sent nonsense)".into())
                }
            },
        };
        if matches!(input, Input::Closed(_) | Input::Unreachable(..) | Input::Unresponsive(_)) {
            self.status_requests.retain(|(asked, _)| *asked != rank);
            // A rank that was contacted only for a link or for its status is not the detector's concern yet.
            if !self.membership.contacts.known.contains_key(&rank) {
                return;
            }
        }
        self.input(input, now);
    }

    /// This leaves the communicator usable, as a grow that fails must.
    fn spread_grow_failure(&self, call: u64, cause: WireError, actions: &mut Vec<(usize, Action)>) {
        let is_news = self.state.answer(|answers| {
            let is_news = answers.grow_failure.as_ref().is_none_or(|(known, _)| *known < call);
            is_news.then(|| answers.grow_failure = Some((call, cause.clone().into()))).is_some()
        });
        let (message, contacts) = (encode(&Control::GrowFailed(call, cause)), &self.membership.contacts);
        let told = contacts.neighbours.iter().filter(|&&rank| is_news && !contacts.is_gone(rank));
        actions.extend(told.map(|&rank| (rank, Action::Send(message.clone()))));
    }

    fn hand_over(&mut self, peer: usize, lane: Lane, transport: &'static str, link: io::Result<LinkSlot>) {
        let (state, rank) = (&self.state, self.state.rank);
        if !self.links.insert((peer, lane)) || self.has_left {
            return;
        }
        if transport != state.roster.transport_name(peer) {
            lock(&state.fallbacks).insert(peer, transport);
        }
        if let (Lane::Messages, Ok(LinkSlot::Other(link))) = (lane, &link) {
            lock(&state.rdma_peers).extend(link.rdma_peer().map(|connection| (peer, connection)));
        }
        // The engine may not be waiting for this link, but its peer is. So a local cause fails the communicator now.
        let error = match link {
            Ok(link) => return state.deliver(|inbox| inbox.links.push((peer, lane, link))),
            Err(error) if is_exhaustion(&error) => {
                Error::system(format_args!("set up a link to rank {peer}"), error)
            }
            // The peer has run out of something while it set up the connection, and may have no link to report that on.
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Error::about(
                ErrorKind::System,
                [peer],
                format!("rank {peer} cannot set up a link to rank {rank}: {error}"),
            ),
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                let message =
                    format!("rank {rank} cannot reach rank {peer} with IGNIS_TRANSPORT={transport}: {error}");
                Error::about(ErrorKind::Connection, [rank, peer], message)
            }
            Err(error) => {
                return state.deliver(|inbox| inbox.links.push((peer, lane, LinkSlot::broken(error))));
            }
        };
        state.fail(error);
    }

    fn status(&self, all_calls: bool) -> RankStatus {
        let mut status = self.state.status(all_calls);
        if let Some(stall) = self.membership.stall() {
            let peers = stall.peers.iter().filter(|_| stall.call > Some(status.completed));
            status.waits_for = Vec::from_iter(peers.chain(&stall.partners).copied().collect::<BTreeSet<_>>());
        }

        if let Some((name, awaited)) = self.membership.subgroups.awaited() {
            (status.forming, status.waits_for) = (Some(name.into()), awaited);
        }
        (status.shrinking, status.excluded) = (self.membership.is_shrinking, self.membership.excluded());
        status
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let panicked = || Error::new(ErrorKind::System, "the endpoint thread panicked; please report this");
        self.state.set_fault(if self.has_left { closed() } else { panicked() }, 0);
        self.state.answer(|answers| answers.is_closed = true);
        // A status request refers to the state, so one that was left here would keep it alive.
        lock(&self.state.commands).clear();
    }
}
