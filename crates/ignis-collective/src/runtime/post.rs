//! One communicator's connections, in the endpoint thread. It opens links for the engine, and carries
//! the membership's messages.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use ignis_os::doorbell::Watch;

use super::desk::LONGEST_VISIT;
use super::lookout::Lookout;
use super::{Lane, State};
use crate::Error;
use crate::bootstrap::Roster;
use crate::membership::contacts::Absence;
use crate::membership::detector::{Event, Membership, Notice};
use crate::membership::message::Message;
use crate::net::{Acceptor, Caller, Channel, Dial, Failure, Intro, Listeners, Reason};
use crate::status::RankStatus;
use crate::transport::{Link, LinkKind, Opening};

/// How long a closing post waits for its peers to read its last words. Closing first could destroy them.
pub const LINGER: Duration = Duration::from_millis(250);
/// The most messages taken from one peer at a time, so that none is kept waiting.
const BATCH: usize = 64;
/// A caller's purposes beyond the lanes: this rank's status, without and with all its recent calls.
const FOR_STATUS: [u8; 2] = [3, 4];

/// A pair has one connection for each lane.
enum Line {
    /// With the control messages that wait for it.
    Dialing(Box<Dial>, Vec<Message>),
    Control(Channel),
    Opening(Opening),
    /// Handed to the engine, or over.
    Done,
}

pub struct Post {
    pub state: Arc<State>,
    pub roster: Arc<Roster>,
    pub membership: Membership,
    acceptor: Acceptor,
    lookout: Lookout,
    /// Peers whose processes have gone, though their connections may still be open.
    gone: BTreeSet<usize>,
    lines: BTreeMap<(usize, Lane), Line>,
    /// The process id of each rank that it has had a connection to.
    processes: BTreeMap<usize, u32>,
    /// Callers that were sent this rank's status, and until when they may take to read it and hang up.
    readers: Vec<(Channel, Duration)>,
    closing_until: Option<Duration>,
    /// When to serve it even if no socket is ready.
    pub wake: Duration,
}

impl Post {
    pub fn new(state: Arc<State>, roster: Arc<Roster>, listeners: Listeners, now: Duration) -> Self {
        let membership = Membership::new(
            roster.rank,
            roster.places.len(),
            roster.settings.peer_timeout,
            roster.heartbeat,
            now,
        );
        let acceptor = Acceptor::new(listeners, roster.key, false);
        Self {
            lookout: Lookout::new(&roster),
            gone: BTreeSet::new(),
            state,
            roster,
            membership,
            acceptor,
            lines: BTreeMap::new(),
            processes: BTreeMap::new(),
            readers: Vec::new(),
            closing_until: None,
            wake: now,
        }
    }

    pub fn handle(&mut self, event: Event, now: Duration) {
        if matches!(event, Event::Close) {
            if self.closing_until.is_some() {
                return;
            }
            self.closing_until = Some(now + LINGER);
        }
        self.membership.handle(event, now, &self.state.recorder);
        self.wake = now;
    }

    fn line(&mut self, peer: usize, lane: Lane, now: Duration) -> &mut Line {
        self.lines.entry((peer, lane)).or_insert_with(|| {
            let intro =
                Intro { from: self.roster.rank, to: peer, purpose: lane as u8, process: std::process::id() };
            // A little before the peer counts as silent, since this can say what was tried.
            let deadline = now + self.roster.settings.peer_timeout.mul_f64(0.95);
            Line::Dialing(
                Box::new(Dial::new(self.roster.addresses(peer), self.roster.key, intro, deadline)),
                Vec::new(),
            )
        })
    }

    pub fn connect(&mut self, peer: usize, lane: Lane, now: Duration) {
        self.line(peer, lane, now);
        self.wake = now;
    }

    pub fn status(&self, all_calls: bool) -> RankStatus {
        let mut status = self.state.status(all_calls);
        if let Some((stall, ..)) = &self.membership.stall {
            let peers = stall.peers.iter().filter(|_| stall.call > Some(status.completed));
            status.waits_for =
                peers.chain(&stall.partners).copied().collect::<BTreeSet<_>>().into_iter().collect();
        }
        status.processes = self.processes.iter().map(|(&peer, &process)| (peer, process)).collect();
        status.shrinking = self.membership.shrinking;
        status
    }

    pub fn dial_for_status(&self, peer: usize, all_calls: bool, deadline: Duration) -> Dial {
        let purpose = FOR_STATUS[usize::from(all_calls)];
        let intro = Intro { from: self.roster.rank, to: peer, purpose, process: std::process::id() };
        Dial::new(self.roster.addresses(peer), self.roster.key, intro, deadline)
    }

    /// Does all that can be done now. Returns false once the post has closed.
    pub fn serve(&mut self, now: Duration) -> bool {
        self.acceptor.poll(now).into_iter().for_each(|caller| self.answer(caller, now));
        self.gone.extend(self.lookout.gone(&self.roster, now));
        self.readers
            .retain_mut(|(channel, until)| now < *until && matches!(channel.receive::<()>(), Ok(None)));
        for (peer, lane) in self
            .lines
            .iter()
            .filter(|(_, line)| !matches!(line, Line::Done))
            .map(|(&key, _)| key)
            .collect::<Vec<_>>()
        {
            let line =
                self.lines.insert((peer, lane), Line::Done).map(|line| self.advance(peer, lane, line, now));
            self.lines.extend(line.map(|line| ((peer, lane), line)));
        }
        self.wake = self
            .membership
            .advance(now, &self.state.recorder)
            .min(self.acceptor.next_wake())
            .min(self.lookout.next_wake());
        for (peer, message) in std::mem::take(&mut self.membership.contacts.outbox) {
            match self.line(peer, Lane::Control, now) {
                Line::Dialing(_, waiting) if message != Message::Heartbeat || waiting.is_empty() => {
                    waiting.push(message)
                }
                Line::Control(channel) => channel.send(&message),
                _ => {}
            }
        }
        for notice in std::mem::take(&mut self.membership.notices) {
            match notice {
                Notice::Ready => self.state.answer(|answers| answers.ready = true),
                Notice::Verified => self.state.answer(|answers| answers.verified = true),
                Notice::Shrunk(outcome) => self.state.answer(|answers| answers.shrunk = Some(outcome)),
                Notice::Failed(error, spares) => drop(self.state.take_fault(error, spares)),
                Notice::Verdict(error) => self.state.deliver(|inbox| inbox.verdict = Some(error)),
            }
        }
        for line in self.lines.values() {
            if let Line::Dialing(dial, _) = line {
                self.wake = self.wake.min(dial.next_wake());
            }
        }
        let Some(until) = self.closing_until else { return true };
        self.wake = self.wake.min(until);
        let is_owed = |(&(peer, lane), line): (&(usize, Lane), &Line)| {
            lane == Lane::Control
                && !matches!(line, Line::Done)
                && self.membership.contacts.absence(peer).is_none()
        };
        now < until && self.lines.iter().any(is_owed)
    }

    /// When two ranks call each other at once, the lower one's call stands.
    fn answer(&mut self, caller: Caller, now: Duration) {
        let Intro { from: peer, to, purpose, process } = caller.intro;
        if FOR_STATUS.contains(&purpose) && to == self.roster.rank {
            let mut channel = caller.accept();
            channel.send(&self.status(purpose == FOR_STATUS[1]));
            return self.readers.push((channel, now + LONGEST_VISIT));
        }
        let lane = [Lane::Collectives, Lane::Messages, Lane::Control].get(usize::from(purpose));
        let Some(&lane) =
            lane.filter(|_| to == self.roster.rank && peer != to && peer < self.roster.places.len())
        else {
            return caller.deny();
        };
        let waiting = match self.lines.get_mut(&(peer, lane)) {
            None if self.closing_until.is_none() => Vec::new(),
            Some(Line::Dialing(_, waiting)) if peer < to => std::mem::take(waiting),
            _ => return caller.put_off(),
        };
        let line = self.open(peer, lane, caller.accept(), process, waiting);
        self.lines.insert((peer, lane), line);
    }

    fn open(
        &mut self,
        peer: usize,
        lane: Lane,
        mut channel: Channel,
        process: u32,
        waiting: Vec<Message>,
    ) -> Line {
        self.processes.insert(peer, process);
        if lane == Lane::Control {
            self.lookout.follow(&self.roster, peer);
            waiting.iter().for_each(|message| channel.send(message));
            return Line::Control(channel);
        }
        let (kind, ring_bytes) = (self.state.link_kind(peer), self.state.topology.ring_bytes());
        tracing::debug!(rank = self.roster.rank, peer, ?lane, "connected over {kind}");
        // By the cards, not by `kind`: the ends may learn at different times that another lane took TCP.
        if let Some(fabric) = self
            .roster
            .fabric
            .clone()
            .filter(|_| kind != LinkKind::SharedMemory && self.roster.cards[peer].rdma)
        {
            let started = super::rdma::open(&self.state, fabric, peer, lane, channel);
            return started.map_or_else(|error| self.hand_over(peer, lane, Err(error)), |()| Line::Done);
        }
        Opening::begin(kind, channel.socket, process, &self.state.doorbell, ring_bytes)
            .map_or_else(|error| self.hand_over(peer, lane, Err(error)), Line::Opening)
    }

    fn hand_over(&self, peer: usize, lane: Lane, link: io::Result<Link>) -> Line {
        let link = link.unwrap_or_else(|error| {
            let mut link = Link::Requested;
            match error.kind() {
                // The engine may not be waiting for this link, but its peer is.
                io::ErrorKind::OutOfMemory | io::ErrorKind::StorageFull => {
                    drop(
                        self.state.fail(
                            Error::system(format_args!("set up a link to rank {peer}"), error)
                                .on_rank(self.roster.rank),
                        ),
                    );
                }
                _ => link.fail(error),
            }
            link
        });
        self.state.deliver(|inbox| inbox.links.push((peer, lane, link)));
        Line::Done
    }

    fn advance(&mut self, peer: usize, lane: Lane, line: Line, now: Duration) -> Line {
        match line {
            Line::Dialing(mut dial, waiting) => match dial.poll(now) {
                Poll::Pending => Line::Dialing(dial, waiting),
                Poll::Ready(Ok((channel, process))) => {
                    let line = self.open(peer, lane, channel, process, waiting);
                    self.advance(peer, lane, line, now)
                }
                Poll::Ready(Err(Failure { reason, tried })) if lane == Lane::Control => {
                    let absence = if matches!(reason, Reason::Unreachable | Reason::Busy) {
                        Absence::Silent
                    } else {
                        Absence::Refused
                    };
                    self.handle(Event::Unreached(peer, absence, tried), now);
                    Line::Done
                }
                Poll::Ready(Err(Failure { tried, .. })) => {
                    self.hand_over(peer, lane, Err(io::Error::other(format!("tried {tried}"))))
                }
            },
            Line::Opening(opening) => {
                let mut slot = None;
                match opening.advance(&mut slot) {
                    Poll::Ready(link) => self.hand_over(peer, lane, link),
                    Poll::Pending => slot.map_or(Line::Done, Line::Opening),
                }
            }
            Line::Control(channel) => self.listen(peer, channel, now),
            Line::Done => Line::Done,
        }
    }

    /// The connection to a silent peer stays open: closing it would tell the peer that this rank has exited.
    fn listen(&mut self, peer: usize, mut channel: Channel, now: Duration) -> Line {
        use io::ErrorKind::{ConnectionAborted, ConnectionReset, UnexpectedEof};
        for _ in 0..BATCH {
            let received = match channel.receive() {
                Ok(None) if self.gone.contains(&peer) => Err(UnexpectedEof.into()),
                other => other,
            };
            let event = match received {
                Ok(None) => break,
                Ok(Some(message)) => Event::Message(peer, message),
                Err(error) if matches!(error.kind(), UnexpectedEof | ConnectionReset | ConnectionAborted) => {
                    // A rank that closes just as a connection opens has no time to say goodbye on it.
                    match self.membership.contacts.entry(peer).has_spoken {
                        true => Event::Closed(peer),
                        false => Event::Unreached(
                            peer,
                            Absence::Refused,
                            "a connection that it closed at once".into(),
                        ),
                    }
                }
                Err(error) => {
                    Event::Unreached(peer, Absence::Silent, format!("the open connection ({error})"))
                }
            };
            let is_last =
                !matches!(&event, Event::Message(_, message) if !matches!(message, Message::Closing { .. }));
            self.handle(event, now);
            if is_last {
                return Line::Done;
            }
        }
        Line::Control(channel)
    }

    pub fn watches(&self) -> Vec<Watch<'_>> {
        let mut watches: Vec<_> = self.acceptor.watches().collect();
        watches.extend(self.readers.iter().map(|(channel, _)| channel.watch()));
        for line in self.lines.values() {
            match line {
                Line::Dialing(dial, _) => watches.extend(dial.watches()),
                Line::Control(channel) => watches.push(channel.watch()),
                Line::Opening(opening) => watches.push(Watch::new(opening.socket(), true, false)),
                Line::Done => {}
            }
        }
        watches
    }
}
