//! A session's present connection: when to answer on it, when to doubt it, and what its end means.

use std::io;
use std::time::Duration;

use ignis_os::doorbell::Watch;

use super::frame::Frame;
use super::session::{Arrival, Packet, Session};
use crate::net::Channel;

/// An answer waits this long for a frame to ride on.
const ANSWER_WITHIN: Duration = Duration::from_millis(100);
/// A connection is suspect once an answer is this late, and the peer's host has not acknowledged the question either.
const SUSPECT_AFTER: Duration = Duration::from_millis(500);
/// If it has, the process is probably just slow or stopped. But a proxy may have given the acknowledgement.
const SUSPECT_PROXY_AFTER: Duration = Duration::from_secs(2);
/// A peer that lives dials again within this, and a few round trips, of the end of its connection.
const RETURN_WITHIN: Duration = Duration::from_millis(50);

pub struct ControlConnection {
    pub session: Session,
    pub channel: Option<Channel>,
    /// The id of the latest channel, which a new dial names so that the peer lets go of it.
    pub latest: u64,
    /// How soon a peer that lives has dialled again, after the end of the latest channel.
    pub returns_within: Duration,
    /// Whether the channel is a local socket, which ends only when its peer closes it.
    is_local: bool,
    /// Whether the channel goes through a proxy on this host, whose closing of it says nothing of the peer.
    has_local_proxy: bool,
    /// Since when an answer has been awaited, and when this end's own is due.
    awaited_since: Option<Duration>,
    answer_at: Option<Duration>,
}

/// How a connection has ended.
pub enum Loss {
    /// The peer has closed a local socket, or has died.
    Final,
    /// The peer lives, and has begun a new session.
    Replaced,
    /// The peer's host has closed it in an orderly way, which an endpoint never does to a session that goes on.
    Closed,
    /// The network may be to blame.
    Broken(io::Error),
}

impl ControlConnection {
    pub fn new() -> Self {
        Self {
            session: Session::new(),
            channel: None,
            latest: 0,
            returns_within: RETURN_WITHIN,
            is_local: false,
            has_local_proxy: false,
            awaited_since: None,
            answer_at: None,
        }
    }

    /// Goes on with the session over `channel`, in place of any other.
    pub fn open(&mut self, mut channel: Channel, now: Duration) {
        self.abort();
        self.session.begin().for_each(|packet| channel.send(&packet));
        (self.latest, self.is_local, self.has_local_proxy) =
            (channel.id, channel.is_local, !channel.is_direct && channel.socket.is_within_host());
        self.channel = Some(channel);
        self.await_answer(now);
    }

    /// Closes the channel with a reset, so that the peer does not take it for an exit.
    pub fn abort(&mut self) {
        if let Some(channel) = self.channel.take() {
            channel.socket.abort();
        }
        (self.awaited_since, self.answer_at) = (None, None);
    }

    fn await_answer(&mut self, now: Duration) {
        match self.is_local {
            true => self.session.forget_sent(),
            false => _ = self.awaited_since.get_or_insert(now),
        }
    }

    pub fn send(&mut self, frame: Frame) {
        let packet = self.session.send(frame);
        if let Some(channel) = &mut self.channel {
            channel.send(&packet);
        }
    }

    pub fn send_heartbeat(&mut self, now: Duration) {
        // Bytes that are still waiting will do as well, and a stopped peer must not make them pile up.
        if let Some(channel) = &mut self.channel {
            if channel.flush() {
                channel.send(&Packet::<Frame>::Heartbeat);
            }
            self.await_answer(now);
        }
    }

    /// The next packet's meaning, if one has come. After an error there is no channel.
    pub fn receive(&mut self) -> Result<Option<Arrival>, Loss> {
        let Some(channel) = &mut self.channel else { return Ok(None) };
        let loss = match channel.receive().map(|packet| packet.map(|packet| self.session.receive(packet))) {
            Ok(None) => return Ok(None),
            Ok(Some(Arrival::Ended)) => Loss::Replaced,
            Ok(Some(Arrival::Garbled)) => Loss::Broken(crate::base::error::garbled("frames out of order")),
            Ok(Some(arrival)) => {
                self.awaited_since = None;
                return Ok(Some(arrival));
            }
            Err(_) if self.is_local => Loss::Final,
            Err(error)
                if error.kind() == io::ErrorKind::UnexpectedEof
                    && self.session.is_confirmed()
                    && !self.has_local_proxy =>
            {
                Loss::Closed
            }
            Err(error) => Loss::Broken(error),
        };
        self.returns_within = RETURN_WITHIN + 4 * channel.socket.round_trip();
        self.abort();
        Err(loss)
    }

    /// Sends an answer if one is due. Returns when to call it again.
    pub fn advance(&mut self, now: Duration) -> Duration {
        if self.channel.is_some() && self.session.has_unacknowledged() {
            self.await_answer(now);
        }
        let Some(channel) = self.channel.as_mut().filter(|_| !self.is_local) else { return Duration::MAX };
        self.answer_at = self.session.owes_answer().then(|| self.answer_at.unwrap_or(now + ANSWER_WITHIN));
        if self.answer_at.take_if(|time| *time <= now).is_some() {
            channel.send(&self.session.answer());
        }
        let doubts = self
            .awaited_since
            .into_iter()
            .flat_map(|since| [SUSPECT_AFTER, SUSPECT_PROXY_AFTER].map(|it| since + it));
        doubts.filter(|&time| time > now).chain(self.answer_at).min().unwrap_or(Duration::MAX)
    }

    /// Whether the channel has been silent for so long that another should be tried.
    pub fn is_suspect(&self, now: Duration) -> bool {
        let Some((channel, since)) = self.channel.as_ref().zip(self.awaited_since) else { return false };
        now - since >= SUSPECT_PROXY_AFTER
            || now - since >= SUSPECT_AFTER && channel.socket.unacknowledged().is_some_and(|bytes| bytes > 0)
    }

    /// Whether all frames have reached the peer's host, as far as can be told.
    pub fn is_delivered(&mut self) -> bool {
        match &mut self.channel {
            Some(channel) => !self.is_local && !self.session.has_unacknowledged() || channel.is_delivered(),
            None => !self.session.has_unacknowledged(),
        }
    }

    pub fn watch(&self) -> Option<Watch<'_>> {
        self.channel.as_ref().map(Channel::watch)
    }
}
