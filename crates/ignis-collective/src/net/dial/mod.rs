//! Reaches a listener through the first of its addresses that works and proves to be it.

mod persistence;

use std::io;
use std::task::Poll;
use std::time::Duration;

use ignis_os::doorbell::Watch;
use ignis_os::limits::is_exhaustion;
use ignis_os::local;
use ignis_os::socket::Socket;

use self::persistence::Persistence;
use super::handshake::{Answer, Handshake, Hello, Key, MAGIC, PROTOCOL, Preamble, Reply};
use super::{Address, Channel, SilenceLimits};

/// An address that is silent for this long has the next one tried beside it.
const STAGGER: Duration = Duration::from_millis(200);
const RETRY: Duration = Duration::from_millis(20);

/// Why a dial failed. A later variant says more about the listener than an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reason {
    Unreachable,
    /// Its host takes the connection, but nothing comes. The process may be stopped.
    Unresponsive,
    /// Nothing of ours listens there.
    Refused,
    /// It is there, but hung up or is dialling this process.
    Busy,
    /// Ignis listens there, but does not hold this key.
    Denied,
    Version(u16),
}

#[derive(Debug)]
pub(crate) struct DialError {
    pub reason: Reason,
    /// Each address, with what happened.
    pub tried: String,
    /// What this process ran out of, if that kept it from trying an address.
    pub exhaustion: Option<io::Error>,
}

impl From<DialError> for io::Error {
    fn from(error: DialError) -> Self {
        error.exhaustion.unwrap_or_else(|| Self::other(format!("tried {}", error.tried)))
    }
}

/// What a live attempt waits for.
enum Stage {
    Preamble,
    Challenge,
    /// This end has answered, so the listener may accept the connection at any moment.
    Reply(Option<Handshake>),
}

enum Attempt {
    Live(Channel, Stage),
    Failed(Reason, String),
}

pub(crate) struct Dial {
    addresses: Vec<Address>,
    key: Key,
    pub hello: Hello,
    /// One for each address that has been started.
    attempts: Vec<Attempt>,
    next_start: Duration,
    /// When the attempts end. They start anew if the host has answered, until `last_deadline`.
    deadline: Duration,
    last_deadline: Duration,
    period: Duration,
    /// When an attempt was last seen to be connected.
    pub host_answered: Duration,
    /// The same, with the attempts that were connected but then ended.
    pub last_connected: Duration,
    exhaustion: Option<io::Error>,
    persistence: Option<Persistence>,
}

impl Dial {
    pub fn new(
        addresses: Vec<Address>,
        key: Key,
        hello: Hello,
        now: Duration,
        limits: SilenceLimits,
    ) -> Self {
        // The dial ends a little before the peer counts as silent, since it can say what was tried.
        let margin = limits.peer_timeout / 20;
        let period = limits.peer_timeout - margin;
        Self {
            addresses,
            key,
            hello,
            attempts: Vec::new(),
            next_start: Duration::ZERO,
            deadline: now + period,
            last_deadline: now.saturating_add(limits.longest() - margin),
            period,
            host_answered: Duration::ZERO,
            last_connected: Duration::ZERO,
            exhaustion: None,
            persistence: None,
        }
    }

    /// Ends the dial no later than `deadline`.
    pub fn until(self, deadline: Duration) -> Self {
        Self {
            deadline: self.deadline.min(deadline),
            last_deadline: self.last_deadline.min(deadline),
            ..self
        }
    }

    /// Ends with the connection and the process id that the listener gave.
    pub fn poll(&mut self, now: Duration) -> Poll<Result<(Channel, u32), DialError>> {
        let Some(mut persistence) = self.persistence.take() else { return self.poll_round(now, None) };
        let outcome = self.persist(&mut persistence, now);
        self.persistence = Some(persistence);
        outcome
    }

    /// Whether a live attempt has been taken by the listener's host.
    fn is_connected(&self) -> bool {
        self.attempts
            .iter()
            .any(|it| matches!(it, Attempt::Live(channel, _) if channel.socket.is_connected()))
    }

    /// Tries each address once, or for as long as the listener is busy.
    fn poll_round(
        &mut self,
        now: Duration,
        mut persistence: Option<&mut Persistence>,
    ) -> Poll<Result<(Channel, u32), DialError>> {
        let persists = persistence.is_some();
        loop {
            for index in 0..self.attempts.len() {
                match self.step(index) {
                    Ok(None) => {}
                    Ok(Some(process)) => {
                        if let Attempt::Live(channel, _) = self.attempts.swap_remove(index) {
                            return Poll::Ready(Ok((channel.trust(), process)));
                        }
                    }
                    // Its other listeners may have outlived it too, and would never answer.
                    Err(_) if matches!(&self.attempts[index], Attempt::Live(channel, _) if channel.peer_has_died()) =>
                    {
                        self.attempts[index] =
                            Attempt::Failed(Reason::Refused, "its process has ended".into());
                        self.addresses.truncate(self.attempts.len());
                    }
                    Err((reason, why)) => self.attempts[index] = Attempt::Failed(reason, why),
                }
            }
            if self.reason() == Reason::Busy || self.is_connected() {
                self.last_connected = now;
            }
            if self.reason() == Reason::Unresponsive || persists && self.is_connected() {
                self.host_answered = now;
                if !persists && (self.deadline..self.last_deadline).contains(&now) {
                    // Only a new connection shows that the host is still there. But a listener that resumes accepts
                    // one that has been answered, even if it is closed by then, and takes no second one.
                    if !self.has_answered() {
                        self.attempts.clear();
                    }
                    (self.next_start, self.deadline) = (now, self.last_deadline.min(now + self.period));
                }
            }
            let none_live = self.watches().next().is_none();
            let due = now >= self.next_start || none_live && !self.attempts.is_empty();
            match self.addresses.get(self.attempts.len()) {
                _ if now >= self.deadline => return Poll::Ready(Err(self.failure())),
                Some(address) if due && !self.is_engaged() && self.reason() != Reason::Busy => {
                    let attempt = start(address, persists).unwrap_or_else(|error| {
                        let (reason, why) = explain(&error);
                        self.exhaustion = self.exhaustion.take().or(is_exhaustion(&error).then_some(error));
                        Attempt::Failed(reason, why)
                    });
                    self.attempts.push(attempt);
                    self.next_start = now + STAGGER;
                }
                _ if none_live && self.reason() == Reason::Busy => {
                    if let Some(state) = &mut persistence {
                        state.note_busy(now, self.failure().tried);
                    }
                    self.attempts.clear();
                    self.next_start = now + RETRY;
                    return Poll::Pending;
                }
                None if none_live => return Poll::Ready(Err(self.failure())),
                _ => return Poll::Pending,
            }
        }
    }

    /// Whether an attempt is known to have reached Ignis, so that no other should go on.
    fn is_engaged(&self) -> bool {
        let engaged = |(attempt, address): (&Attempt, &Address)| {
            matches!(
                (attempt, address),
                (Attempt::Live(_, Stage::Reply(_)), _) | (Attempt::Live(..), Address::Local(_))
            )
        };
        self.attempts.iter().zip(&self.addresses).any(engaged)
    }

    /// Whether the listener may have accepted this dial already.
    pub fn has_answered(&self) -> bool {
        self.attempts.iter().any(|attempt| matches!(attempt, Attempt::Live(_, Stage::Reply(_))))
    }

    /// Returns the listener's process id once the attempt has succeeded.
    fn step(&mut self, index: usize) -> Result<Option<u32>, (Reason, String)> {
        let (another_answered, is_local) =
            (self.has_answered(), matches!(self.addresses[index], Address::Local(_)));
        let Attempt::Live(channel, stage) = &mut self.attempts[index] else { return Ok(None) };
        let explain = |error| explain(&error);
        let not_ignis = || explain(io::ErrorKind::InvalidData.into());
        if let Stage::Preamble = stage {
            let Some(theirs) = channel.receive::<Preamble>().map_err(explain)? else { return Ok(None) };
            if theirs.magic != MAGIC {
                return Err(not_ignis());
            } else if theirs.protocol != PROTOCOL {
                channel.send(&Answer { preamble: Preamble::OURS, proof: None });
                return Err((
                    Reason::Version(theirs.protocol),
                    format!("it speaks protocol {}", theirs.protocol),
                ));
            }
            *stage = Stage::Challenge;
        }
        let Some(message) = channel.receive::<Vec<u8>>().map_err(explain)? else { return Ok(None) };
        if let Stage::Reply(handshake) = stage {
            return match handshake
                .take()
                .and_then(|handshake| handshake.read_reply(&message, &self.hello, channel))
            {
                Some(Reply::Accepted { process, is_direct }) => {
                    channel.is_direct = is_direct;
                    Ok(Some(process))
                }
                Some(Reply::Busy) => Err((Reason::Busy, "it is busy".into())),
                None => Err((Reason::Denied, "it holds a different secret".into())),
            };
        } else if another_answered {
            return Err((Reason::Unreachable, "another address answered first".into()));
        }
        let mut handshake = Handshake::new(false, is_local);
        handshake.set_key(&self.key);
        handshake.read::<()>(&message).ok_or_else(not_ignis)?;
        let proof = Some((
            self.hello.key_id,
            handshake.write(&Hello { ports: channel.socket.ports(), ..self.hello }),
        ));
        channel.send(&Answer { preamble: Preamble::OURS, proof });
        *stage = Stage::Reply(Some(handshake));
        Ok(None)
    }

    fn reason(&self) -> Reason {
        let reasons = self.attempts.iter().map(|attempt| match attempt {
            Attempt::Failed(reason, _) => *reason,
            Attempt::Live(channel, _) if channel.socket.is_connected() => Reason::Unresponsive,
            Attempt::Live(..) => Reason::Unreachable,
        });
        // A later address may be one that every host has, so its refusal says nothing of the peer.
        let telling = reasons.enumerate().filter(|&(index, reason)| index == 0 || reason != Reason::Refused);
        telling.map(|(_, reason)| reason).max().unwrap_or(Reason::Unreachable)
    }

    fn failure(&mut self) -> DialError {
        let describe = |(attempt, address): (&Attempt, &Address)| match attempt {
            Attempt::Failed(_, why) => format!("{address} ({why})"),
            Attempt::Live(channel, _) if channel.socket.is_connected() => {
                format!("{address} (connected, but no answer)")
            }
            Attempt::Live(..) => format!("{address} (no answer)"),
        };
        let mut tried: Vec<_> = self.attempts.iter().zip(&self.addresses).map(describe).collect();
        tried.dedup();
        DialError {
            reason: self.reason(),
            exhaustion: self.exhaustion.take(),
            tried: if tried.is_empty() { "no address".into() } else { tried.join(", ") },
        }
    }

    pub fn watches(&self) -> impl Iterator<Item = Watch<'_>> {
        self.attempts.iter().filter_map(|attempt| {
            if let Attempt::Live(channel, _) = attempt { Some(channel.watch()) } else { None }
        })
    }

    /// When to poll again even if no socket is ready.
    pub fn next_wake(&self) -> Duration {
        let waits_to_start =
            self.attempts.len() < self.addresses.len() && !self.is_engaged() && self.reason() != Reason::Busy;
        let wake = if waits_to_start { self.next_start.min(self.deadline) } else { self.deadline };
        self.persistence.as_ref().map_or(wake, |state| wake.min(self.next_verdict(state)))
    }
}

fn start(address: &Address, persists: bool) -> io::Result<Attempt> {
    let (liveness, socket) = match address {
        Address::Local(name) => (local::watch_listener(name), local::connect(name)?.0),
        Address::Tcp(address) if persists => (None, Socket::connect_once(*address)?),
        Address::Tcp(address) => (None, Socket::connect(*address)?),
    };
    let mut channel = Channel::new(socket);
    channel.is_local = matches!(address, Address::Local(_));
    channel.follow(liveness);
    Ok(Attempt::Live(channel, Stage::Preamble))
}

fn explain(error: &io::Error) -> (Reason, String) {
    use io::ErrorKind::*;
    match error.kind() {
        ConnectionRefused => (Reason::Refused, "refused".into()),
        InvalidData => (Reason::Refused, "something other than Ignis answers".into()),
        UnexpectedEof | ConnectionReset | ConnectionAborted | WouldBlock => {
            (Reason::Busy, "it hung up".into())
        }
        NetworkUnreachable | AddrNotAvailable => {
            (Reason::Unreachable, "this host has no route, or no address of that family".into())
        }
        _ => (Reason::Unreachable, error.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::{Acceptor, Binding, Listeners};

    fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
        let outcome = (0..60_000).find_map(|_| (std::thread::sleep(Duration::from_millis(1)), attempt()).1);
        outcome.expect("the handshake has stalled")
    }

    #[test]
    fn a_listener_that_is_stopped_in_mid_handshake_ends_up_with_the_same_connection_as_the_dialer() {
        let (tcp, addresses) = Binding::loopback().listen(0).unwrap();
        let (mut acceptor, key) = (Acceptor::new(Listeners { local: None, tcp }, false), Key::new(b"secret"));
        let hello = Hello { from: 1, to: 2, ..Hello::default() };
        let second = Duration::from_secs(1);
        let limits = SilenceLimits { peer_timeout: 30 * second, pause_timeout: Some(600 * second) };
        let mut dial = Dial::new(vec![Address::Tcp(addresses[0])], key, hello, Duration::ZERO, limits);
        until(|| {
            assert!(acceptor.poll(Duration::ZERO, |_| Some(key)).is_empty());
            assert!(dial.poll(Duration::ZERO).is_pending());
            dial.has_answered().then_some(())
        });

        let resumed = 40 * second;
        assert!(dial.poll(resumed).is_pending());
        let _accepted = until(|| acceptor.poll(resumed, |_| Some(key)).pop()).accept();
        until(|| {
            assert!(acceptor.poll(resumed, |_| Some(key)).is_empty(), "it dialled a second time");
            let Poll::Ready(outcome) = dial.poll(resumed) else { return None };
            Some(outcome.unwrap())
        });
    }
}
