//! A rank's side of its session: keeps it alive, resumes it on a new connection, and notices when the rendezvous is lost.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use ignis_os::doorbell::Watch;
use ignis_os::liveness::LivenessWatch;

use super::contact::tcp;
use super::dialer::Dialer;
use super::protocol::{Progress, RESUMES, Reply, Request, round_count};
use crate::base::clock::RunningClock;
use crate::base::lock;
use crate::endpoint::Periodic;
use crate::net::{Address, Channel, Reason, SilenceLimits};
use crate::{Error, ErrorKind, Result};

/// The longest time between two calls of [`Connection::serve`].
pub const TICK: Duration = Duration::from_millis(50);
/// A connection is doubted once it has left bytes unacknowledged, or a farewell unanswered, for this long.
const STALL: Duration = Duration::from_secs(1);
const DIED: &str = "died or exited while the ranks were joining";
const NO_SPARE_PORT: &str =
    "the connection to it was reset; with one more port in IGNIS_PORTS on its host, a join outlasts that";

/// A connection that the rendezvous has accepted.
pub struct Wire {
    channel: Channel,
    /// This end's address and the rendezvous's, unless the socket is local.
    ends: Option<(SocketAddr, SocketAddr)>,
}

impl Wire {
    /// `None` if the connection has been reset already, and so no longer tells its addresses.
    pub fn new(channel: Channel) -> Option<Self> {
        let ends = match channel.is_local {
            true => None,
            false => Some((channel.socket.local_address()?, channel.socket.peer_address()?)),
        };
        Some(Self { channel, ends })
    }
}

/// The joining thread serves it while it waits, and the endpoint thread while that one is busy.
pub struct Connection {
    pub clock: RunningClock,
    pub progress: Progress,
    /// When the rendezvous last had a new payload from any rank.
    pub progressed: Duration,
    /// Each round's answer, or the error that ends the join.
    pub replies: VecDeque<Result<Vec<u8>>>,
    pub table: Option<Vec<u8>>,
    /// Why the rendezvous counts as lost, if it does.
    pub loss: Option<Error>,
    /// This end's address and the rendezvous's on the latest connection, unless the socket is local.
    pub ends: Option<(SocketAddr, SocketAddr)>,
    channel: Option<Channel>,
    dialer: Dialer,
    /// All TCP addresses of the rendezvous.
    addresses: Vec<Address>,
    is_dialling: bool,
    /// All that this rank has asked, to repeat on a new connection.
    requests: Vec<Request>,
    /// How many rounds have ended, and how many there are.
    rounds: usize,
    round_count: usize,
    has_outcome: bool,
    /// When this rank said that it needs nothing more.
    left: Option<Duration>,
    is_dismissed: bool,
    liveness: Option<LivenessWatch>,
    limits: SilenceLimits,
    heard: Duration,
    /// When the latest connection was made, and when it last had no bytes on their way.
    connected: Duration,
    delivered: Duration,
    /// When the holder's host had last answered on a connection that has ended.
    host_answered: Duration,
    last_heartbeat: Duration,
    /// The ranks that the rendezvous waits for, for `ignis status`.
    awaited: Arc<Mutex<Vec<usize>>>,
}

impl Connection {
    /// `holder_rank` is the rank that holds the rendezvous, if that is known before it has said.
    pub fn new(
        mut dialer: Dialer,
        size: usize,
        holder_rank: Option<usize>,
        limits: SilenceLimits,
        awaited: Arc<Mutex<Vec<usize>>>,
    ) -> Self {
        // The clock starts anew.
        dialer.host_answered = Duration::ZERO;
        Self {
            clock: RunningClock::new(),
            progress: Progress { holder_rank, heartbeat: limits.heartbeat(), ..Progress::default() },
            progressed: Duration::ZERO,
            replies: VecDeque::new(),
            table: None,
            loss: None,
            ends: None,
            channel: None,
            addresses: dialer.addresses.iter().filter_map(tcp).map(Address::Tcp).collect(),
            dialer,
            is_dialling: false,
            requests: Vec::new(),
            rounds: 0,
            round_count: round_count(size),
            has_outcome: false,
            left: None,
            is_dismissed: false,
            liveness: None,
            limits,
            heard: Duration::ZERO,
            connected: Duration::ZERO,
            delivered: Duration::ZERO,
            host_answered: Duration::ZERO,
            last_heartbeat: Duration::ZERO,
            awaited,
        }
    }

    /// Goes on over a new connection.
    pub fn attach(&mut self, Wire { mut channel, ends }: Wire) {
        channel.socket.tolerate_silence(self.limits.peer_timeout);
        channel.follow(self.progress.holder_key.watch());
        (0u32..).zip(&self.requests).for_each(|numbered| channel.send(&numbered));
        self.disconnect();
        (self.channel, self.ends, self.is_dialling) = (Some(channel), ends, false);
        (self.connected, self.delivered) = (self.clock.now(), self.clock.now());
    }

    /// An orderly close would tell the rendezvous that this process has exited.
    fn disconnect(&mut self) {
        if let Some(channel) = self.channel.take() {
            self.host_answered = self.clock.now().saturating_sub(channel.socket.host_silence());
            channel.socket.abort();
        }
    }

    pub fn send(&mut self, request: Request) {
        if self.left.is_none() {
            self.channel.iter_mut().for_each(|it| it.send(&(self.requests.len() as u32, &request)));
            self.requests.push(request);
        }
    }

    /// Tells the rendezvous that it need not wait for this rank. The end of a local socket says as much.
    pub fn leave(&mut self) {
        if self.ends.is_some() && self.left.is_none() {
            self.send(Request::Leave);
            self.left = Some(self.clock.now());
        }
    }

    /// Whether the rendezvous may not know yet that this rank has left.
    pub fn is_leaving(&self) -> bool {
        self.left.is_some() && !self.is_dismissed && self.loss.is_none()
    }

    pub fn watches(&self) -> Vec<Watch<'_>> {
        self.channel.iter().map(Channel::watch).chain(self.dialer.watches()).collect()
    }

    /// Reads what has come, and sends a heartbeat or dials if that is due. Returns how soon to call it again.
    pub fn serve(&mut self) -> Duration {
        self.clock.advance(TICK * 2);
        let now = self.clock.now();
        let steps = [Self::read, Self::resume, Self::send_heartbeat, Self::check_silence];
        for step in steps {
            if self.loss.is_some() || self.is_dismissed {
                return TICK;
            }
            step(self, now);
        }
        let dial = if self.is_dialling { self.dialer.next_wake().saturating_sub(now) } else { TICK };
        self.heartbeat().min(dial).min(TICK)
    }

    fn heartbeat(&self) -> Duration {
        self.progress.heartbeat.max(Duration::from_millis(1))
    }

    fn read(&mut self, now: Duration) {
        // Part of a long reply shows life as well as a whole one.
        let has_input = self.channel.as_ref().is_some_and(|channel| channel.socket.has_input());
        while let Some(channel) = &mut self.channel {
            match channel.receive() {
                Ok(None) if has_input => return self.heard = now,
                Ok(None) => return,
                Ok(Some(reply)) => self.take(reply),
                Err(_) if self.ends.is_none() || channel.peer_has_died() => return self.lose(DIED),
                Err(_) => self.disconnect(),
            }
        }
    }

    /// The rendezvous repeats its latest replies on each connection.
    pub fn take(&mut self, reply: Reply) {
        let now = self.clock.now();
        (self.heard, self.dialer.hello.purpose) = (now, RESUMES);
        match reply {
            Reply::Waiting(progress) => {
                if progress.contributions != self.progress.contributions {
                    self.progressed = now;
                }
                if progress.holder_key != self.progress.holder_key {
                    self.liveness = progress.holder_key.watch();
                    self.channel.iter_mut().for_each(|channel| channel.follow(progress.holder_key.watch()));
                }
                lock(&self.awaited).clone_from(&progress.missing);
                self.progress = progress;
            }
            Reply::Farewell => self.is_dismissed = self.left.is_some(),
            _ if self.has_outcome => {}
            Reply::Round(number, _) if number != self.rounds => {}
            Reply::Table(table) => self.table = Some(table),
            Reply::Round(_, answer) => {
                (self.progressed, self.rounds) = (now, self.rounds + 1);
                self.has_outcome = self.rounds == self.round_count;
                self.replies.push_back(Ok(answer));
            }
            Reply::Failed(fault) => {
                self.has_outcome = true;
                self.replies.push_back(Err(fault.into()));
            }
        }
        if self.has_outcome {
            self.leave();
        }
    }

    /// Whether there is a connection that shows no sign of being cut.
    fn is_sound(&mut self, now: Duration) -> bool {
        let stall = STALL.min(self.heartbeat());
        let Some(channel) = &mut self.channel else { return false };
        if channel.is_delivered() {
            self.delivered = now;
        }
        let quiet = now - self.heard.max(self.connected);
        let waited = now - self.left.unwrap_or(self.delivered);
        quiet < self.heartbeat().saturating_mul(2) && quiet.min(waited) < stall
    }

    /// Dials while the connection is gone or in doubt. One that is only in doubt is kept until there is another.
    fn resume(&mut self, now: Duration) {
        let Some((_, far)) = self.ends else { return };
        if self.is_sound(now) {
            self.is_dialling = false;
            return self.dialer.cancel();
        } else if self.channel.is_none() && self.liveness.as_ref().is_some_and(LivenessWatch::has_ended) {
            return self.lose(DIED);
        }
        let proven = vec![Address::Tcp(far)];
        if !std::mem::replace(&mut self.is_dialling, true) {
            self.dialer.addresses.clone_from(&proven);
        }
        match self.dialer.poll(now) {
            Poll::Pending => {}
            Poll::Ready(Ok(channel)) => {
                if let Some(wire) = Wire::new(channel) {
                    self.attach(wire);
                }
            }
            // Another address may lead to another host, so only the one that has worked gives evidence.
            Poll::Ready(Err(_)) if self.dialer.addresses != proven => self.dialer.addresses = proven,
            Poll::Ready(Err(failure)) => match failure.error.reason {
                Reason::Unreachable => self.dialer.addresses.clone_from(&self.addresses),
                Reason::Unresponsive | Reason::Busy => {}
                // The last reply may still be on its way over the old connection.
                _ if self.channel.is_some() && !self.has_outcome => {}
                _ if self.progress.has_freed_port => self.lose(&format!("{DIED}, or {NO_SPARE_PORT}")),
                Reason::Refused | Reason::Denied | Reason::Version(_) => self.lose(DIED),
            },
        }
    }

    fn send_heartbeat(&mut self, now: Duration) {
        if now - self.last_heartbeat >= self.heartbeat()
            && self.left.is_none()
            && let Some(channel) = &mut self.channel
            && channel.flush()
        {
            self.last_heartbeat = now;
            channel.send(&(0u32, Request::Heartbeat));
        }
    }

    fn check_silence(&mut self, now: Duration) {
        if now - self.heard < self.limits.peer_timeout {
            return;
        }
        let on_connection = self.channel.as_ref().map(|it| now.saturating_sub(it.socket.host_silence()));
        let answered = on_connection.unwrap_or(self.host_answered).max(self.dialer.host_answered);
        // A rank that has its outcome does not wait for a stopped holder.
        if self.left.is_some() || now >= self.limits.deadline(self.heard, answered) {
            let limit = self.limits.describe(now - answered < self.limits.peer_timeout / 2);
            self.lose(&format!("is lost: nothing has come from it {limit}"));
        }
    }

    fn lose(&mut self, fate: &str) {
        let Progress { holder, holder_rank, .. } = &self.progress;
        let who = match holder_rank {
            Some(rank) => format!("rank {rank}, which holds the rendezvous,"),
            None if holder.process != 0 => format!("the maker of the unique id, {holder},"),
            None => "the process that holds the rendezvous".into(),
        };
        let error = Error::about(ErrorKind::RankLost, *holder_rank, format!("{who} {fate}"));
        self.loss = Some(error.located(|_| (holder.process != 0).then(|| holder.clone())));
        self.dialer.cancel();
    }
}

/// Has the endpoint thread serve a connection while the joining thread is busy.
pub struct Background {
    connection: Arc<Mutex<Connection>>,
    /// How often to look whether it is. On a crowded host, many waiting ranks that look often slow the others down.
    period: Duration,
}

impl Background {
    pub fn new(connection: Arc<Mutex<Connection>>) -> Self {
        let period = (lock(&connection).heartbeat() / 4).min(TICK * 2);
        Self { connection, period }
    }
}

impl Periodic for Background {
    fn run(&self) -> Duration {
        // The joining thread holds the lock only while it serves the connection itself.
        let Ok(mut connection) = self.connection.try_lock() else { return self.period };
        let limit = connection.serve();
        // No socket wakes this thread for the steps of a handshake.
        if connection.is_dialling { limit.min(TICK / 10) } else { limit }
    }
}
