//! Dials a rendezvous again and again, for one session.

#![forbid(unsafe_code)]

use std::task::Poll;
use std::time::Duration;

use ignis_os::doorbell::Watch;

use crate::base::error::list;
use crate::net::{Address, Channel, Dial, DialError, Hello, Key, Reason, SilenceLimits};

/// How long a dial waits for a host to answer. The system would try again ever more rarely.
const HOST_PATIENCE: Duration = Duration::from_secs(1);
/// A dial starts its addresses one after another, so each adds this much.
const PATIENCE_PER_ADDRESS: Duration = Duration::from_millis(200);
const SHORTEST_PAUSE: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

pub struct Failure {
    pub error: DialError,
    /// Whether an address was still silent when the dial was given up.
    pub was_cut_short: bool,
}

pub struct Dialer {
    /// What the next dial tries.
    pub addresses: Vec<Address>,
    pub hello: Hello,
    /// When a host last took a connection.
    pub host_answered: Duration,
    key: Key,
    peer_timeout: Duration,
    /// How long a dial whose host answers waits for the handshake. It grows, since the listener may just be busy.
    patience: Duration,
    /// The dial, and when it began.
    dial: Option<(Dial, Duration)>,
    /// When the first of the present series of dials began.
    first_start: Option<Duration>,
    next_start: Duration,
}

impl Dialer {
    pub fn new(addresses: Vec<Address>, key: Key, hello: Hello, peer_timeout: Duration) -> Self {
        Self {
            addresses,
            hello,
            host_answered: Duration::ZERO,
            key,
            peer_timeout,
            patience: peer_timeout / 4,
            dial: None,
            first_start: None,
            next_start: Duration::ZERO,
        }
    }

    /// Gives the outcome of each dial. After a failure, further calls start the next.
    pub fn poll(&mut self, now: Duration) -> Poll<Result<Channel, Failure>> {
        if now < self.next_start {
            return Poll::Pending;
        }
        let first_start = *self.first_start.get_or_insert(now);
        let (dial, begun) = self.dial.get_or_insert_with(|| {
            self.hello.to += 1;
            let limits = SilenceLimits { peer_timeout: Duration::MAX / 2, pause_timeout: None };
            (Dial::new(self.addresses.clone(), self.key, self.hello, now, limits), now)
        });
        let outcome = dial.poll(now);
        self.host_answered = self.host_answered.max(dial.host_answered);
        let stagger = PATIENCE_PER_ADDRESS * self.addresses.len().saturating_sub(1) as u32;
        let is_connected = dial.host_answered == now;
        let patience = if is_connected { self.patience } else { HOST_PATIENCE.min(self.peer_timeout / 4) };
        let failure = match outcome {
            Poll::Ready(Ok((channel, _))) => {
                self.cancel();
                return Poll::Ready(Ok(channel));
            }
            Poll::Ready(Err(error)) => Failure { error, was_cut_short: false },
            // The dial is pausing before a second try.
            Poll::Pending if dial.watches().next().is_none() => {
                let tried = format!("{} (it hung up, or is busy)", list(&self.addresses));
                Failure {
                    error: DialError { reason: Reason::Busy, tried, exhaustion: None },
                    was_cut_short: false,
                }
            }
            Poll::Pending if now - *begun < patience + stagger => return Poll::Pending,
            Poll::Pending => {
                if is_connected {
                    self.patience = self.patience.saturating_mul(2).min(self.peer_timeout / 2);
                }
                let Some(error) = self.cut_short(now) else { return Poll::Pending };
                Failure { error, was_cut_short: true }
            }
        };
        self.dial = None;
        self.next_start = now + ((now - first_start) / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        Poll::Ready(Err(failure))
    }

    /// Ends the dial that is under way, if there is one, and says how far it has got.
    pub fn cut_short(&mut self, now: Duration) -> Option<DialError> {
        match self.dial.take()?.0.until(now).poll(now) {
            Poll::Ready(Err(error)) => Some(error),
            // The rendezvous lets the session's next dial replace one that has succeeded only now.
            _ => None,
        }
    }

    /// Ends the series of dials.
    pub fn cancel(&mut self) {
        (self.dial, self.first_start, self.next_start) = (None, None, Duration::ZERO);
    }

    pub fn watches(&self) -> impl Iterator<Item = Watch<'_>> {
        self.dial.iter().flat_map(|(dial, _)| dial.watches())
    }

    /// When to poll again even if no socket is ready. Patience is checked only as often as the caller polls.
    pub fn next_wake(&self) -> Duration {
        self.dial.as_ref().map_or(self.next_start, |(dial, _)| dial.next_wake())
    }
}
