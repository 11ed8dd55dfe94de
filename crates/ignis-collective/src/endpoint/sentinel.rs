//! A connection on which nothing is sent, kept by a process that its peer cannot dial.
//!
//! The peer can learn of that process's death only from an orderly end of a connection. But a process that dies with
//! unread input resets the connection instead, just as a faulty network does. The *sentinel* never has unread input.

use std::task::Poll;
use std::time::Duration;

use ignis_os::doorbell::Watch;

use super::control::{ControlConnection, Loss};
use super::dialing::SENTINEL;
use super::event_loop::LoopState;
use super::peer::Peer;
use crate::net::{Channel, Dial};

const PAUSE: Duration = Duration::from_secs(1);
/// A process's connections all end within this when it dies. One that ends alone was closed by a proxy.
const TOGETHER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Sentinel {
    /// Its session carries no frames. It only tells that both ends have finished the handshake.
    connection: Option<ControlConnection>,
    /// Whether the peer has asked this end to keep one, and whether this end has asked the peer.
    pub is_wanted: bool,
    pub has_asked: bool,
    dial: Option<Box<Dial>>,
    paused_until: Duration,
    /// When it ended in an orderly way.
    closed: Option<Duration>,
}

impl Sentinel {
    pub fn open(&mut self, channel: Channel, now: Duration) {
        // A NAT forgets a connection that is idle.
        channel.socket.keep_alive();
        let mut connection = ControlConnection::new();
        connection.open(channel, now);
        if let Some(mut earlier) = self.connection.replace(connection) {
            earlier.abort();
        }
        (self.dial, self.closed) = (None, None);
    }

    /// The control connection has been made again, so the sentinel may have been lost as silently as the old one.
    pub fn renew(&mut self) {
        if let Some(mut earlier) = self.connection.take_if(|_| self.is_wanted) {
            earlier.abort();
        }
        self.closed = None;
    }

    pub fn watches(&self) -> impl Iterator<Item = Watch<'_>> {
        let dial = self.dial.iter().flat_map(|dial| dial.watches());
        dial.chain(self.connection.as_ref().and_then(ControlConnection::watch))
    }
}

impl Peer {
    /// Returns when to call it again.
    pub(super) fn advance_sentinel(&mut self, context: &LoopState) -> Duration {
        let (now, sentinel) = (context.now, &mut self.sentinel);
        while let Some(outcome) = sentinel.connection.as_mut().and_then(|it| it.receive().transpose()) {
            if let Err(loss) = outcome {
                sentinel.connection = None;
                sentinel.closed = matches!(loss, Loss::Closed).then_some(now);
            }
        }
        if self.control.channel.is_none() {
            if sentinel.closed.take().is_some_and(|time| now - time < TOGETHER) {
                self.dialer.note_close(now, self.control.returns_within);
            }
            sentinel.dial = None;
            return Duration::MAX;
        } else if !sentinel.is_wanted || sentinel.connection.is_some() {
            return Duration::MAX;
        } else if now < sentinel.paused_until {
            return sentinel.paused_until;
        }
        let Some(port) = self.most_patient_port(context) else { return Duration::MAX };
        let dial = self.sentinel.dial.take();
        let new = || Box::new(self.dial(port, (SENTINEL, 0), self.addresses(port, context), context));
        let mut dial = dial.unwrap_or_else(new);
        match dial.poll(now) {
            Poll::Pending => return self.sentinel.dial.insert(dial).next_wake(),
            Poll::Ready(Ok((channel, _))) => self.sentinel.open(channel, now),
            Poll::Ready(Err(_)) => self.sentinel.paused_until = now + PAUSE,
        }
        now
    }
}
