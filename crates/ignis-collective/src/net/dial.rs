//! Reaches a listener through the first of its addresses that works and proves to be it.

use std::io;
use std::task::Poll;
use std::time::Duration;

use ignis_os::doorbell::Watch;
use ignis_os::local;
use ignis_os::socket::Socket;

use super::handshake::{Answer, Intro, Key, MAGIC, PROTOCOL, Preamble, Transcript, Verdict};
use super::{Address, Channel};

/// An address that is silent for this long has the next one tried beside it.
const STAGGER: Duration = Duration::from_millis(200);
const RETRY: Duration = Duration::from_millis(20);

/// The most telling comes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reason {
    Unreachable,
    /// Nothing of ours listens there.
    Refused,
    /// It is there, but hung up or is calling us.
    Busy,
    /// Ignis listens there, with another key.
    Denied,
    Version(u16),
}

#[derive(Debug)]
pub(crate) struct Failure {
    pub reason: Reason,
    /// Each address, with what happened.
    pub tried: String,
}

enum Attempt {
    /// The transcript is there once the challenge has been answered.
    Live(Channel, Option<Transcript>),
    Failed(Reason, String),
}

pub(crate) struct Dial {
    addresses: Vec<Address>,
    key: Key,
    intro: Intro,
    /// One for each address that has been started.
    attempts: Vec<Attempt>,
    next_start: Duration,
    deadline: Duration,
}

impl Dial {
    pub fn new(addresses: Vec<Address>, key: Key, intro: Intro, deadline: Duration) -> Self {
        Self { addresses, key, intro, attempts: Vec::new(), next_start: Duration::ZERO, deadline }
    }

    /// Ends with the connection and the process id that the listener gave.
    pub fn poll(&mut self, now: Duration) -> Poll<Result<(Channel, u32), Failure>> {
        loop {
            for index in 0..self.attempts.len() {
                match self.step(index) {
                    Ok(None) => {}
                    Ok(Some(process)) => {
                        if let Attempt::Live(channel, _) = self.attempts.swap_remove(index) {
                            return Poll::Ready(Ok((channel.trust(), process)));
                        }
                    }
                    Err((reason, why)) => self.attempts[index] = Attempt::Failed(reason, why),
                }
            }
            let none_live = self.watches().next().is_none();
            let due = now >= self.next_start || none_live && !self.attempts.is_empty();
            match self.addresses.get(self.attempts.len()) {
                _ if now >= self.deadline => return Poll::Ready(Err(self.failure())),
                Some(address) if due && !self.is_engaged() && self.reason() != Reason::Busy => {
                    self.attempts.push(start(address));
                    self.next_start = now + STAGGER;
                }
                _ if none_live && self.reason() == Reason::Busy => {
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
                (Attempt::Live(_, Some(_)), _) | (Attempt::Live(..), Address::Local(_))
            )
        };
        self.attempts.iter().zip(&self.addresses).any(engaged)
    }

    fn step(&mut self, index: usize) -> Result<Option<u32>, (Reason, String)> {
        let another_answered =
            self.attempts.iter().any(|attempt| matches!(attempt, Attempt::Live(_, Some(_))));
        let Attempt::Live(channel, transcript) = &mut self.attempts[index] else { return Ok(None) };
        if transcript.is_none() {
            let Some(challenge) = channel.receive::<Preamble>().map_err(explain)? else { return Ok(None) };
            let (answer, intro) = (Preamble::new(), self.intro);
            if challenge.magic != MAGIC {
                return Err((Reason::Refused, "something other than Ignis answers".into()));
            } else if challenge.protocol != PROTOCOL {
                channel.send(&Answer { preamble: answer, proof: None });
                return Err((
                    Reason::Version(challenge.protocol),
                    format!("it speaks protocol {}", challenge.protocol),
                ));
            } else if another_answered {
                return Err((Reason::Unreachable, "another address answered first".into()));
            }
            let signed = *transcript.insert(Transcript { challenge, answer, intro, by_listener: false });
            channel.send(&Answer { preamble: answer, proof: Some((intro, self.key.sign(&signed))) });
        }
        let expected = transcript.map(|transcript| Transcript { by_listener: true, ..transcript });
        match (channel.receive().map_err(explain)?, expected) {
            (None, _) => Ok(None),
            (Some(Verdict::Accepted { signature, process }), Some(expected))
                if self.key.verify(&expected, signature) =>
            {
                Ok(Some(process))
            }
            (Some(Verdict::Busy), _) => Err((Reason::Busy, "it is busy".into())),
            _ => Err((Reason::Denied, "it holds a different secret".into())),
        }
    }

    fn reason(&self) -> Reason {
        let reasons = self.attempts.iter().map(|attempt| match attempt {
            Attempt::Failed(reason, _) => *reason,
            Attempt::Live(..) => Reason::Unreachable,
        });
        // A later address may be one that every host has, so its refusal says nothing of the peer.
        let telling = reasons.enumerate().filter(|&(index, reason)| index == 0 || reason != Reason::Refused);
        telling.map(|(_, reason)| reason).max().unwrap_or(Reason::Unreachable)
    }

    fn failure(&self) -> Failure {
        let describe = |(attempt, address): (&Attempt, &Address)| match attempt {
            Attempt::Failed(_, why) => format!("{address} ({why})"),
            Attempt::Live(..) => format!("{address} (no answer)"),
        };
        let tried: Vec<_> = self.attempts.iter().zip(&self.addresses).map(describe).collect();
        Failure {
            reason: self.reason(),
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
        if waits_to_start { self.next_start.min(self.deadline) } else { self.deadline }
    }
}

fn start(address: &Address) -> Attempt {
    let socket = match address {
        Address::Local(name) => local::connect(name).map(|(socket, _)| socket),
        Address::Tcp(address) => Socket::connect(*address),
    };
    match socket.map_err(explain) {
        Ok(socket) => Attempt::Live(Channel::new(socket), None),
        Err((reason, why)) => Attempt::Failed(reason, why),
    }
}

fn explain(error: io::Error) -> (Reason, String) {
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
