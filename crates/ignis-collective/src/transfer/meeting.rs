//! A session's part of the endpoint thread: its roster, its control messages, and the judgement that its peer is lost.

#![forbid(unsafe_code)]

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use ignis_os::descriptors::StandardError;
use ignis_os::limits::is_exhaustion;

use super::agent::AgentState;
use super::mailbox::Mailbox;
use super::wire::{Message, Profile, Route};
use crate::base::settings::{LONGEST_WAIT, SHORTEST_PEER_TIMEOUT, Settings};
use crate::endpoint::{
    Action, CONNECTOR, Event, InterfaceAddress, LISTENER, Opening, PeerEvent, Roster, Service,
};
use crate::model::topology::{Place, Topology};
use crate::net::{Key, Reason, SilenceLimits, encode};
use crate::transport::Lane;
use crate::{Error, ErrorKind};

/// How long a session stays after its last remote region has been dropped, in case another is opened.
const KEEP_UNUSED_FOR: Duration = Duration::from_secs(10);

/// One end of a session.
pub struct Member<'a> {
    pub profile: &'a Profile,
    pub address: Arc<InterfaceAddress>,
    pub port: u32,
}

/// How errors name an agent.
pub fn describe(profile: &Profile, address: &InterfaceAddress) -> String {
    match &profile.name[..] {
        "" => format!("the agent of {}", address.location),
        name => format!("agent {name:?} ({})", address.location),
    }
}

/// No call of an owner's fails when it turns a peer away, so this is printed whether or not logging is on.
fn warn_once(cause: &Error) {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    if !HAS_WARNED.swap(true, Relaxed) {
        StandardError::print_line(&format!("ignis: warning: an agent is turning peers away: {cause}"));
    }
}

pub struct Meeting {
    mailbox: Arc<Mailbox>,
    /// The initiator's agent, and the id of the owner's. An owner has none.
    initiator: Option<(Weak<AgentState>, u128)>,
    peer: usize,
    limits: SilenceLimits,
    timeout: Option<Duration>,
    has_link: bool,
    /// Whether the peer is on this host, and whether it is not although it has only loopback addresses.
    is_local: bool,
    is_out_of_sight: bool,
    /// When the peer was last heard, and its host.
    heard: Option<[Duration; 2]>,
    /// The session's count of moves, and since when it has had that.
    moves: (u64, Duration),
}

impl Meeting {
    /// What to open the port of `own` with.
    pub fn open(
        mailbox: &Arc<Mailbox>,
        initiator: Option<Weak<AgentState>>,
        [own, other]: [Member<'_>; 2],
        route: Route,
        settings: &Settings,
    ) -> Opening {
        let (rank, peer) = if initiator.is_some() { (CONNECTOR, LISTENER) } else { (LISTENER, CONNECTOR) };
        let mut limits = SilenceLimits::of(settings);
        // A stopped initiator holds nothing up, and may go on later.
        limits.pause_timeout = initiator.is_none().then_some(LONGEST_WAIT);
        let shortest = limits.peer_timeout.min(other.profile.peer_timeout).max(SHORTEST_PEER_TIMEOUT);
        let (domain, host) =
            (usize::from(route != Route::Local), usize::from(own.profile.host != other.profile.host));
        let places = [(0, 0), (domain, host)].map(|(domain, host)| Place { domain, ..Place::on_host(host) });
        let mut settings = settings.clone();
        settings.encrypt |= other.profile.encrypts;
        let service = Self {
            mailbox: Arc::clone(mailbox),
            initiator: initiator.map(|agent| (agent, other.address.id)),
            peer,
            limits,
            timeout: settings.timeout,
            has_link: false,
            is_local: host == 0,
            is_out_of_sight: host != 0 && other.address.tcp.iter().all(|address| address.ip().is_loopback()),
            heard: None,
            moves: (0, Duration::MAX),
        };
        let mut members = vec![(own.address, own.port), (other.address, other.port)];
        members.swap(0, rank);
        let roster = Roster {
            rank,
            identity: Key::new(&[]),
            settings: Arc::new(settings),
            topology: Arc::new(Topology::new(places.into(), false)),
            members,
            heartbeat: SilenceLimits { peer_timeout: shortest, ..limits }.heartbeat(),
            limits: Mutex::new(limits),
            naming: Mutex::default(),
        };
        (Arc::new(roster), Box::new(service), mailbox.waker.clone())
    }

    /// This process has run out of something. An owner says so to its peer.
    fn exhausted(&self, cause: Error) -> Error {
        if self.initiator.is_none() {
            warn_once(&cause);
            self.mailbox.send(&Message::Full(cause.to_string()));
        }
        cause
    }

    fn hear(&mut self, event: PeerEvent) -> Result<(), Error> {
        let (mailbox, peer) = (&self.mailbox, &self.mailbox.peer);
        match event {
            PeerEvent::Heard(process, host) => {
                self.heard = self.heard.map(|[before, its_host]| [before.max(process), its_host.max(host)])
            }
            PeerEvent::Message(bytes) => match postcard::from_bytes(&bytes) {
                Ok(Message::Full(why)) => {
                    let message =
                        format!("{peer} cannot take another peer: {why}; try again once some have left");
                    return Err(Error::new(ErrorKind::Connection, message));
                }
                Ok(message) => mailbox.deliver(|mail| mail.messages.push_back(message)),
                Err(_) => {
                    return Err(mailbox.lost("is given up, because it sent a message that cannot be read"));
                }
            },
            PeerEvent::Link(_, _, Ok(link)) => {
                self.has_link = true;
                mailbox.deliver(|mail| mail.link = Some(link));
            }
            PeerEvent::Link(_, _, Err(error)) if is_exhaustion(&error) => {
                return Err(self.exhausted(Error::system(format_args!("set up a link to {peer}"), error)));
            }
            PeerEvent::Link(_, _, Err(error)) => {
                return Err(mailbox.lost(format_args!("gave no link: {error}")));
            }
            PeerEvent::Fallback(_) => {}
            PeerEvent::Closed => return Err(mailbox.lost("has closed or died")),
            PeerEvent::Unreachable(_, tried) if self.is_out_of_sight && !self.has_link => {
                let why = "it listens only on loopback, and is not on this host; change its IGNIS_INTERFACE";
                return Err(Error::new(
                    ErrorKind::Connection,
                    format!("cannot reach {peer}: {why} (tried {tried})"),
                ));
            }
            PeerEvent::Unreachable(Reason::Denied, _) => {
                return Err(
                    mailbox.lost("has closed or died, and another has its port; ask for a new ticket")
                );
            }
            PeerEvent::Unreachable(Reason::Refused, tried) => {
                let doubt = if self.is_local { "" } else { ", or a firewall refuses for it" };
                return Err(mailbox.lost(format_args!("has closed or died{doubt}: tried {tried}")));
            }
            PeerEvent::Unreachable(reason, tried) if self.has_link || reason == Reason::Unresponsive => {
                let doubt = if self.has_link { "" } else { ", and may be stopped or out of descriptors" };
                return Err(mailbox.lost(format_args!("does not answer{doubt}: tried {tried}")));
            }
            PeerEvent::Unreachable(_, tried) => {
                let remedy = "check the firewall, and its IGNIS_INTERFACE or IGNIS_ADVERTISE";
                return Err(Error::new(
                    ErrorKind::Connection,
                    format!("cannot reach {peer}: tried {tried}; {remedy}"),
                ));
            }
        }
        Ok(())
    }

    /// Returns when to look again.
    fn check_time(
        &mut self,
        now: Duration,
        [heard, host_answered]: [Duration; 2],
    ) -> Result<Duration, Error> {
        let silent_at = self.limits.deadline(heard, host_answered);
        if now >= silent_at {
            let limit = self.limits.describe(false);
            return Err(self.mailbox.lost(format_args!("is lost: nothing has come from it {limit}")));
        }
        let Some((agent, owner)) = &self.initiator else { return Ok(silent_at) };
        let moves = self.mailbox.moves.load(Relaxed);
        self.moves = (moves, if moves == self.moves.0 { self.moves.1.min(now) } else { now });
        let (still_for, timeout) = (now - self.moves.1, self.timeout.unwrap_or(LONGEST_WAIT));
        if self.mailbox.is_busy.load(Relaxed) && still_for >= timeout {
            let message = format!(
                "transfers with {} have not moved for {timeout:?} (IGNIS_TIMEOUT); it may be stopped, or not taking its notifications",
                self.mailbox.peer
            );
            return Err(Error::new(ErrorKind::Timeout, message));
        }
        if let Some(agent) = agent.upgrade().filter(|_| still_for >= KEEP_UNUSED_FOR) {
            agent.end_if_unused(*owner, &self.mailbox);
        }
        Ok(silent_at.min(now + (timeout / 8).min(KEEP_UNUSED_FOR)))
    }
}

impl Service for Meeting {
    fn advance(
        &mut self,
        now: Duration,
        mut events: Vec<Event>,
        actions: &mut Vec<(usize, Action)>,
    ) -> Duration {
        if self.heard.is_none() && self.initiator.is_some() {
            actions.push((self.peer, Action::OpenLink(Lane::Messages)));
        }
        self.heard.get_or_insert([now; 2]);
        let mut closes = false;
        // A link that fails because its peer is gone says less than the event that follows it.
        events.sort_by_key(|event| matches!(event, Event::Peer(_, PeerEvent::Link(_, _, Err(_)))));
        for event in events {
            let outcome = match event {
                Event::Peer(_, event) => self.hear(event),
                Event::Exhausted(error) if !self.has_link => Err(self.exhausted(error)),
                Event::Exhausted(error) if self.initiator.is_none() => {
                    warn_once(&error);
                    Ok(())
                }
                Event::Exhausted(_) | Event::Paused(..) => Ok(()),
                Event::Close => {
                    closes = true;
                    Err(super::agent::closed())
                }
            };
            outcome.unwrap_or_else(|cause| self.mailbox.end(cause));
        }
        // An action for a peer that has gone would connect to it again.
        if self
            .mailbox
            .cause()
            .is_none_or(|cause| matches!(cause.kind(), ErrorKind::InvalidUsage | ErrorKind::System))
        {
            let (answered, landed) = (self.mailbox.answered.load(SeqCst), self.mailbox.landed.load(SeqCst));
            let goodbye =
                (closes && answered.max(landed) > 0).then(|| encode(&Message::Goodbye { answered, landed }));
            actions.extend(
                self.mailbox.take_outbox().into_iter().chain(goodbye).map(|it| (self.peer, Action::Send(it))),
            );
        }
        if self.mailbox.has_ended() {
            return Duration::MAX;
        }
        self.check_time(now, self.heard.unwrap_or_default()).unwrap_or_else(|cause| {
            self.mailbox.end(cause);
            Duration::MAX
        })
    }
}

impl Drop for Meeting {
    fn drop(&mut self) {
        self.mailbox.end(Error::new(ErrorKind::System, "the endpoint thread panicked; please report this"));
    }
}
