//! Gets a peer's control connection made, and made again, and judges what a failure to make it shows.
//!
//! Both ends dial, so it is enough that one of them can. A refusal shows that the peer has exited, unless a
//! firewall may have given it. The end that was dialled finds that out beforehand, with a *probe* of its own.

use std::net::SocketAddr;
use std::task::Poll;
use std::time::Duration;

use ignis_os::doorbell::Watch;

use super::event_loop::{CallBack, LoopState};
use super::frame::Frame;
use super::peer::Peer;
use super::{Event, PeerEvent, Roster};
use crate::Error;
use crate::base::lock;
use crate::base::log::log;
use crate::net::{Address, Channel, Dial, DialError, Hello, Incoming, Reason, SilenceLimits};

/// The purposes of connections. Any other is the index of a transport.
pub const CONTROL: u8 = u8::MAX;
pub const PROBE: u8 = u8::MAX - 1;
/// Another path for a data connection that exists.
pub const PATH: u8 = u8::MAX - 2;
pub const SENTINEL: u8 = u8::MAX - 3;

/// A dial that has not succeeded after this long has the peer asked to call back, and again after each period.
const CALL_BACK_AFTER: Duration = Duration::from_millis(100);
const CALL_BACK_EVERY: Duration = Duration::from_millis(500);
/// How long a peer has to call, if a host that has never accepted a dial refuses the first.
const CALL_WITHIN: Duration = Duration::from_secs(2);
/// A peer whose host has not taken a probe by then is asked for a sentinel.
const CONNECT_WITHIN: Duration = Duration::from_millis(30);
const PROBE_FOR: Duration = Duration::from_secs(5);
/// How long to wait before dialling again beside a channel that is only suspect.
const PAUSE: Duration = Duration::from_millis(250);

/// What is known of dials from this end.
#[derive(Clone, Copy, Default, PartialEq)]
enum Reach {
    #[default]
    Untried,
    /// A probe is under way, or has had no answer.
    Unknown,
    At(SocketAddr),
    /// They are refused although the peer lives.
    Refused,
}

#[derive(Default)]
pub struct Dialer {
    /// With the local port that it is dialled for, whose remote port's key it proves.
    dial: Option<(Box<Dial>, u32)>,
    /// With the time by which the peer's host should have taken it.
    probe: Option<(Box<Dial>, Duration)>,
    reach: Reach,
    /// Whether this end made the present connection, and so is known to be able to.
    pub has_dialled: bool,
    paused_until: Duration,
    /// When to ask for a call next, and how often that has been done.
    call_back: (Duration, usize),
    /// When the peer's host closed the connection or refused the next, and when that is to count as an exit.
    closed: Option<(Duration, Duration)>,
    /// Whether it closed the connection in an orderly way, so that a refusal leaves no doubt.
    was_closed: bool,
}

/// Whether a connection from the peer should stand, rather than this dial. When both ends dial at once and both may
/// have been accepted already, the dial of the lower id stands.
pub fn yields_to(dial: &Dial, hello: &Hello) -> bool {
    !dial.has_answered() || hello.from < hello.to
}

impl Dialer {
    pub fn host_answered(&self) -> Duration {
        self.dial.as_ref().map_or(Duration::ZERO, |(dial, _)| dial.host_answered)
    }

    /// Takes note that the channel has ended. A dial that was begun beside it would not trust a refusal.
    pub fn lose_channel(&mut self) {
        self.dial.take_if(|(dial, _)| !dial.has_answered());
        (self.closed, self.was_closed, self.paused_until) = (None, false, Duration::ZERO);
    }

    /// Takes note that the peer has exited, unless a new connection is made within `wait`.
    pub fn note_close(&mut self, now: Duration, wait: Duration) {
        self.closed.get_or_insert((now, now + wait));
        self.was_closed = true;
    }

    pub fn watches(&self) -> impl Iterator<Item = Watch<'_>> {
        let probe = self.probe.iter().flat_map(|(probe, _)| probe.watches());
        self.dial.iter().flat_map(|(dial, _)| dial.watches()).chain(probe)
    }
}

impl Peer {
    pub(super) fn roster<'a>(&self, port: u32, context: &'a LoopState) -> &'a Roster {
        &context.ports[&port].open.as_ref().expect("only an open port has contacts").roster
    }

    /// Where to dial the peer, with the address that last worked first.
    pub(super) fn addresses(&self, port: u32, context: &LoopState) -> Vec<Address> {
        let mut addresses = self.roster(port, context).addresses(self.contacts[&port].rank);
        addresses.sort_by_key(
            |it| !matches!((it, self.dialer.reach), (Address::Tcp(it), Reach::At(known)) if *it == known),
        );
        addresses
    }

    fn has_remote_address(&self, port: u32, context: &LoopState) -> bool {
        self.addresses(port, context)
            .iter()
            .any(|it| matches!(it, Address::Tcp(it) if !it.ip().is_loopback()))
    }

    /// A dial on behalf of a local port's contact.
    pub(super) fn dial(
        &self,
        port: u32,
        (purpose, connection): (u8, u64),
        addresses: Vec<Address>,
        context: &LoopState,
    ) -> Dial {
        let roster = self.roster(port, context);
        let hello = Hello {
            from: self.interface.address.id,
            to: self.id,
            key_id: self.contacts[&port].port,
            purpose,
            connection,
            process: std::process::id(),
            is_encrypted: roster.settings.encrypt,
            ..Hello::default()
        };
        Dial::new(addresses, context.ports[&port].key, hello, context.now, *lock(&roster.limits))
    }

    /// The contact to dial for once the peer is known. It is the one that would wait longest.
    pub(super) fn most_patient_port(&self, context: &LoopState) -> Option<u32> {
        let limits = |port: u32| -> SilenceLimits { *lock(&self.roster(port, context).limits) };
        let answered = self.contacts.keys().copied().filter(|&port| self.is_answered(port));
        answered.max_by_key(|&port| (limits(port).peer_timeout, limits(port).longest()))
    }

    fn start_dial(&mut self, context: &LoopState) {
        let now = context.now;
        let Some(port) = self.most_patient_port(context).or(self.contacts.keys().next().copied()) else {
            return;
        };
        let addresses = self.addresses(port, context);
        let is_open = |address: &Address| match address {
            Address::Tcp(address) => address.ip().is_loopback() || context.reached.contains(&address.ip()),
            Address::Local(_) => true,
        };
        let trusts_refusals_from = match self.dialer.reach {
            // An exit would have ended the old connection too.
            _ if self.control.channel.is_some() => Duration::MAX,
            Reach::Refused => Duration::MAX,
            Reach::Untried if !addresses.first().is_some_and(is_open) => {
                now + CALL_WITHIN.min(self.roster(port, context).settings.peer_timeout / 2)
            }
            _ => now,
        };
        let dial = self.dial(port, (CONTROL, self.control.latest), addresses, context);
        self.dialer.dial = Some((Box::new(dial.persisting(now, trusts_refusals_from)), port));
        self.dialer.call_back = (now + CALL_BACK_AFTER, 0);
    }

    /// Returns when to call it again.
    pub(super) fn advance_dial(&mut self, context: &mut LoopState) -> Duration {
        let now = context.now;
        loop {
            let is_needed = self.control.channel.is_none() || self.control.is_suspect(now);
            let is_useless = |(dial, port): &mut (Box<Dial>, u32)| {
                !(dial.has_answered() || is_needed && self.contacts.contains_key(port))
            };
            self.dialer.dial.take_if(is_useless);
            if is_needed && self.dialer.dial.is_none() && now >= self.dialer.paused_until {
                self.start_dial(context);
            }
            let Some((dial, port)) = &mut self.dialer.dial else { break };
            let (outcome, port) = (dial.poll(now), *port);
            // Whatever takes a new connection is not the host of a process that has exited.
            self.dialer.closed.take_if(|(since, _)| dial.last_connected >= *since);
            match outcome {
                Poll::Pending => break,
                Poll::Ready(Ok((channel, process))) => {
                    self.note_reached(&channel, context);
                    self.open(channel, process, true, context.now);
                }
                Poll::Ready(Err(error)) => {
                    self.dialer.dial = None;
                    self.fail_dial(port, error, context);
                }
            }
        }
        let paused = Some(self.dialer.paused_until).filter(|&time| time > now);
        let dial = self.dialer.dial.as_ref().map(|(dial, _)| dial.next_wake());
        let times =
            [paused, dial, self.judge_close(context), self.ask_for_call(context), self.probe(context)];
        times.into_iter().flatten().min().unwrap_or(Duration::MAX)
    }

    fn fail_dial(&mut self, port: u32, error: DialError, context: &mut LoopState) {
        let DialError { reason, tried, exhaustion } = error;
        let is_known = self.contacts.contains_key(&port) && self.is_answered(port);
        match (reason, exhaustion) {
            _ if self.control.channel.is_some() => self.dialer.paused_until = context.now + PAUSE,
            (_, Some(error)) => {
                let event =
                    |rank| Event::Exhausted(Error::system(format_args!("connect to rank {rank}"), error));
                self.end_contact_with(port, event, context);
            }
            // The peer may have closed only that port, so the next one dials for itself.
            (Reason::Denied, _) if is_known => self.end_contact(port, PeerEvent::Closed, context),
            _ if !is_known => self.end_contact(port, PeerEvent::Unreachable(reason, tried), context),
            // A firewall may have gone up since the last dial, and the peer then dials this end.
            (Reason::Refused, _) if !self.dialer.was_closed && self.has_remote_address(port, context) => {
                let deadline = context.now + self.control.returns_within;
                (self.dialer.closed, self.dialer.paused_until) =
                    (Some((context.now, deadline)), Duration::MAX);
                self.dialer.reach = Reach::Untried;
            }
            (Reason::Refused | Reason::Version(_), _) => self.end_session(|| PeerEvent::Closed, context),
            _ => {
                let tried = format!("{tried}, after their connection had broken");
                self.end_session(|| PeerEvent::Unreachable(reason, tried.clone()), context);
            }
        }
    }

    /// Takes an orderly end of the connection, or a refusal, for an exit, once the peer has had time to come back.
    fn judge_close(&mut self, context: &mut LoopState) -> Option<Duration> {
        let (since, deadline) = self.dialer.closed?;
        if context.now < deadline {
            return Some(deadline);
        } else if context.now < since + CALL_WITHIN && lock(&self.interface.acceptor).has_dialers() {
            return Some(context.now + Duration::from_millis(10));
        }
        self.end_session(|| PeerEvent::Closed, context);
        Some(context.now)
    }

    fn ask_for_call(&mut self, context: &mut LoopState) -> Option<Duration> {
        let (dial, port) = self.dialer.dial.as_ref()?;
        let (callee, (time, count)) = (self.contacts.get(port)?.rank, self.dialer.call_back);
        if context.now >= time {
            self.dialer.call_back = (context.now + CALL_BACK_EVERY, count + 1);
            // A host that takes the connection needs no help, however slow its process is.
            if dial.host_answered < context.now {
                let caller = self.roster(*port, context).rank;
                context.call_backs.push(CallBack { port: *port, caller, callee, count });
            }
        }
        Some(self.dialer.call_back.0)
    }

    fn probe(&mut self, context: &mut LoopState) -> Option<Duration> {
        if self.dialer.reach == Reach::Untried && self.control.channel.is_some() {
            let port = self.most_patient_port(context)?;
            self.dialer.reach = Reach::Unknown;
            if self.has_remote_address(port, context) {
                let addresses = self.addresses(port, context);
                let probe = self.dial(port, (PROBE, 0), addresses, context).until(context.now + PROBE_FOR);
                self.dialer.probe = Some((Box::new(probe), context.now + CONNECT_WITHIN));
            }
        }
        let (probe, due) = self.dialer.probe.as_mut()?;
        let (outcome, due, wake) = (probe.poll(context.now), *due, probe.next_wake());
        let is_late = context.now >= due && probe.last_connected.is_zero();
        match outcome {
            Poll::Pending if is_late => {
                self.ask_for_sentinel();
                return Some(wake);
            }
            Poll::Pending => return Some(if context.now < due { wake.min(due) } else { wake }),
            Poll::Ready(Ok((channel, _))) => self.note_reached(&channel, context),
            Poll::Ready(Err(error)) if matches!(error.reason, Reason::Refused | Reason::Denied) => {
                self.dialer.reach = Reach::Refused;
                self.ask_for_sentinel();
            }
            Poll::Ready(Err(_)) => self.ask_for_sentinel(),
        }
        self.dialer.probe = None;
        None
    }

    fn ask_for_sentinel(&mut self) {
        if !std::mem::replace(&mut self.sentinel.has_asked, true) {
            self.send(Frame::Undialable);
        }
    }

    fn note_reached(&mut self, channel: &Channel, context: &mut LoopState) {
        if let Some(address) = channel.socket.peer_address() {
            (self.dialer.reach, self.dialer.probe) = (Reach::At(address), None);
            context.reached.insert(address.ip());
        }
    }

    pub(super) fn accept_control(&mut self, incoming: Incoming, now: Duration) {
        let hello = incoming.hello;
        // A dial that crossed the present connection names an earlier one.
        let is_replaced = |channel: &Channel| hello.connection == channel.id || self.control.is_suspect(now);
        if !self.control.channel.as_ref().is_none_or(is_replaced) {
            // If the peer has in fact lost the present connection, this finds that out.
            self.control.send_heartbeat(now);
            incoming.defer();
        } else if self.dialer.dial.as_ref().is_none_or(|(dial, _)| yields_to(dial, &hello)) {
            self.open(incoming.accept(), hello.process, false, now);
        } else {
            incoming.defer();
        }
    }

    fn open(&mut self, channel: Channel, process: u32, has_dialled: bool, now: Duration) {
        if !self.longest_timeout.is_zero() {
            channel.socket.tolerate_silence(self.longest_timeout);
        }
        if self.control.session.is_established() {
            log!(INFO, "connected to process {process} again");
            self.sentinel.renew();
            // The peer may have come by another network because the one that was probed has failed.
            let far = channel.socket.peer_address().map(|address| address.ip());
            if !has_dialled && matches!(self.dialer.reach, Reach::At(known) if Some(known.ip()) != far) {
                self.dialer.reach = Reach::Untried;
            }
        } else {
            self.heard = now;
        }
        (self.dialer.dial, self.dialer.closed, self.dialer.has_dialled) = (None, None, has_dialled);
        (self.process, self.dialer.paused_until) = (process, Duration::ZERO);
        self.control.open(channel, now);
    }
}
