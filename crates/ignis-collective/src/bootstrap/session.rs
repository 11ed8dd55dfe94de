//! The rendezvous's side of one rank's session, which outlasts the rank's TCP connections.

#![forbid(unsafe_code)]

use std::io;
use std::time::Duration;

use ignis_os::doorbell::Watch;
use ignis_os::liveness::LivenessWatch;

use super::protocol::{Numbered, Reply, Request};
use crate::net::{Channel, Hello, SilenceLimits};

/// How long a rank has to come back after an orderly close, besides some round trips. The system closes a dead
/// process's connections in that way, and a live rank never does. But a proxy may pass on a reset as such a close.
const RETURN_TIME: Duration = Duration::from_millis(50);
const ROUND_TRIPS_TO_RETURN: u32 = 4;
/// How much longer it has while a handshake is under way, which may be its own.
const SLOW_HANDSHAKE: Duration = Duration::from_secs(2);

pub struct Session {
    /// That of the latest connection.
    pub hello: Hello,
    pub heard: Duration,
    /// Whether the rank runs in this process, and so takes the rendezvous with it when it exits.
    pub is_holder: bool,
    /// Whether the rank runs on this host.
    pub is_near: bool,
    /// Whether the rank has said that it needs nothing more.
    pub has_left: bool,
    /// Whether the rank has been sent the table.
    pub has_table: bool,
    channel: Option<Channel>,
    /// Whether a request has come on this connection. If none has, the rank may have given it up as it was made.
    is_in_use: bool,
    /// When the rank's host had last answered on a connection that has ended.
    host_answered: Duration,
    /// How many of the rank's requests have been taken.
    taken: u32,
    /// Whether the rank came through a local socket, which ends only with its process.
    is_local: bool,
    /// When the rank counts as exited, unless it has come back.
    return_by: Option<Duration>,
    has_exited: bool,
    liveness: Option<LivenessWatch>,
}

impl Session {
    pub fn new(hello: Hello, channel: Option<Channel>, now: Duration) -> Self {
        Self {
            hello,
            heard: now,
            is_holder: false,
            is_near: channel.as_ref().is_some_and(|it| it.is_local || it.socket.is_within_host()),
            is_local: channel.as_ref().is_some_and(|channel| channel.is_local),
            has_left: false,
            has_table: false,
            channel,
            is_in_use: false,
            host_answered: now,
            taken: 0,
            return_by: None,
            has_exited: false,
            liveness: None,
        }
    }

    /// Whether the same process has dialled for the same join.
    pub fn is_dialled_by(&self, hello: &Hello) -> bool {
        let identity = |it: &Hello| (it.from, it.connection, it.process, it.is_encrypted);
        identity(&self.hello) == identity(hello)
    }

    pub fn resume(&mut self, hello: Hello, channel: Option<Channel>) {
        (self.hello, self.channel, self.is_in_use, self.return_by) = (hello, channel, false, None);
    }

    /// Whether the rendezvous must keep listening for the rank.
    pub fn may_resume(&self) -> bool {
        !self.is_local
    }

    /// A reply that no connection takes now is sent again on the next.
    pub fn send(&mut self, reply: &Reply) {
        self.channel.iter_mut().for_each(|channel| channel.send(reply));
    }

    /// Returns whether nothing is left to send.
    pub fn flush(&mut self) -> bool {
        self.channel.as_mut().is_some_and(Channel::flush)
    }

    /// Whether the rank has all that was sent, with no need to say so.
    pub fn is_delivered(&mut self) -> bool {
        !self.may_resume() && self.has_reached_host()
    }

    /// Whether nothing is still on its way to the rank's host.
    pub fn has_reached_host(&mut self) -> bool {
        self.channel.as_mut().is_none_or(Channel::is_delivered)
    }

    pub fn watch(&self) -> Option<Watch<'_>> {
        self.channel.as_ref().map(Channel::watch)
    }

    /// The next request that has not been taken before.
    pub fn receive(&mut self, now: Duration) -> Option<Request> {
        loop {
            match self.channel.as_mut()?.receive() {
                Ok(numbered) => {
                    if let Some(request) = self.take(numbered?, now) {
                        return Some(request);
                    }
                }
                Err(error) => self.disconnect(&error, now),
            }
        }
    }

    /// Notes a request, and passes it on if it is the next. A rank repeats all of them on each connection.
    pub fn take(&mut self, (number, request): Numbered, now: Duration) -> Option<Request> {
        (self.heard, self.is_in_use) = (now, true);
        if number != self.taken || matches!(request, Request::Heartbeat) {
            return None;
        }
        self.taken = self.taken.saturating_add(1);
        match &request {
            Request::Arrive { process, .. } => {
                self.liveness = process.watch();
                self.channel.iter_mut().for_each(|channel| channel.follow(process.watch()));
            }
            Request::Leave => self.has_left = true,
            _ => {}
        }
        Some(request)
    }

    fn disconnect(&mut self, error: &io::Error, now: Duration) {
        let Some(channel) = self.channel.take() else { return };
        let socket = &channel.socket;
        self.host_answered = now.saturating_sub(socket.host_silence());
        self.has_exited |= self.is_local || channel.peer_has_died();
        // A rank that has yet to arrive loses nothing if its session is dropped, so any end will do.
        if error.kind() == io::ErrorKind::UnexpectedEof && self.is_in_use || self.taken == 0 {
            self.return_by = Some(now + RETURN_TIME + socket.round_trip() * ROUND_TRIPS_TO_RETURN);
        }
    }

    /// When to ask [`is_gone`](Self::is_gone) again, if the answer may change with no event.
    pub fn next_check(&self) -> Option<Duration> {
        let has_died = self.liveness.as_ref().is_some_and(LivenessWatch::has_ended)
            || self.channel.as_ref().is_some_and(Channel::peer_has_died);
        if has_died { Some(Duration::ZERO) } else { self.return_by }
    }

    /// Whether there is evidence that the rank will say no more. Call it once all requests have been received.
    pub fn is_gone(&self, now: Duration, is_anyone_dialling: bool) -> bool {
        let slack = if is_anyone_dialling { SLOW_HANDSHAKE } else { Duration::ZERO };
        let is_disconnected = self.channel.is_none();
        self.has_exited
            || is_disconnected && self.liveness.as_ref().is_some_and(LivenessWatch::has_ended)
            || self.return_by.is_some_and(|time| now >= time + slack)
    }

    pub fn host_silence(&self, now: Duration) -> Duration {
        let before = now.saturating_sub(self.host_answered);
        self.channel.as_ref().map_or(before, |channel| channel.socket.host_silence())
    }

    pub fn is_silent(&self, limits: SilenceLimits, now: Duration) -> bool {
        now >= self.heard.saturating_add(limits.peer_timeout)
            && now >= limits.deadline(self.heard, now.saturating_sub(self.host_silence(now)))
    }
}
