//! Tagged sends and receives.
//!
//! A small message is sent eagerly, and its receiver keeps it until a receive matches it. For a large one the
//! sender sends a request to send, a matching receive answers with a clear to send, and only then does the data
//! follow. A small one goes that way too while the sender's `window` is full. So what is buffered is bounded, and no
//! link waits for a match: any set of calls that pair up completes.

mod closing;
mod frame;
mod index;
mod matching;
mod reading;
mod short;
mod window;
mod writing;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::closing::Closing;
use self::frame::Frame;
use self::index::Index;
use self::matching::Arrival;
use self::reading::{Incoming, Target};
use self::window::Window;
use super::links::Links;
use super::movement::Horizon;
use super::{Finished, Timer};
use crate::model::message::{Fit, Message};
use crate::runtime::completion::{Completion, Outcome, cancelled};
use crate::transport::Cursor;
use crate::transport::Lane::Messages as LANE;
use crate::{Received, Result};

/// A probe that does not wait gives up once the links are empty, or after this many passes.
const MOST_TRIES: u32 = 4096;
/// Enough for the two passes before a sleep, and the first ones after it.
const DRAINING_PASSES: u8 = 4;

pub struct PostedMessage {
    pub message: Message,
    pub completion: Arc<Completion>,
    pub timer: Timer,
    pub horizon: Horizon,
    /// The peer, once it is known.
    pub peer: Option<usize>,
    /// Whether the peer is involved by now. Until then, a receive can be given up with no harm.
    pub committed: bool,
    /// Whether the peer is known to have made the matching call.
    pub is_matched: bool,
    /// Whether it is a send that has only made its request so far.
    awaits_clearance: bool,
    /// What it will report.
    received: Received,
    /// The message that a receive has matched, if that is coming into memory of the engine's.
    arrival: Option<u64>,
}

struct Peer {
    outbox: VecDeque<Frame>,
    cursor: Cursor,
    /// Why a frame with no payload could not be written. What the peer sent before it left is still read.
    write_error: Option<io::Error>,
    incoming: Option<Incoming>,
    /// Where the payload of each request to send will go, by the sender's number.
    announced: FxHashMap<u64, Target>,
    window: Window,
    closing: Closing,
    /// How many posted calls name it, and whether it is in the matcher's `busy`.
    calls: usize,
    is_busy: bool,
    /// Set once anything has moved: the oldest call that did, or else the largest number.
    moved: Option<u64>,
}

impl Peer {
    fn note_movement(&mut self, call: Option<u64>) {
        self.moved = Some(self.moved.unwrap_or(u64::MAX).min(call.unwrap_or(u64::MAX)));
    }
}

#[derive(Default)]
pub struct Matcher {
    /// By their numbers in the recorder, which is the order in which they were posted.
    pub posted: FxHashMap<u64, PostedMessage>,
    /// The calls that have ended, for the engine to report.
    pub finished: Finished,
    /// The messages that no receive has taken whole, by the order in which they came.
    arrivals: FxHashMap<u64, Arrival>,
    arrived: u64,
    /// The bytes that have been allocated for them so far.
    allocated: usize,
    unmatched_receives: Index,
    unmatched_messages: Index,
    /// By rank, and the ranks that have one.
    peers: Vec<Option<Box<Peer>>>,
    known: Vec<usize>,
    /// The peers that calls name or that have frames to write, and how many calls wait for any peer.
    busy: Vec<usize>,
    from_anyone: usize,
    /// The probes that do not wait, with the passes that they have left.
    tries: Vec<(u64, u32)>,
    closing: Closing,
    /// How many more passes that find nothing will read every link. See `drain`.
    draining: u8,
    /// Rises with each pass, so that no peer is always served first.
    turn: usize,
}

impl Matcher {
    /// A peer has connected, or a call names it.
    pub fn introduce(&mut self, peer: usize, links: &Links) {
        if self.peers.get(peer).is_some_and(Option::is_some) {
            return;
        }
        let is_near = links.state.topology.share_memory(peer, links.state.rank);
        self.peers.resize_with(links.state.topology.size(), || None);
        self.peers[peer] = Some(Box::new(Peer {
            outbox: VecDeque::new(),
            cursor: Cursor::default(),
            write_error: None,
            incoming: None,
            announced: FxHashMap::default(),
            window: Window::new(if is_near { window::NEAR } else { window::FAR }),
            closing: None,
            calls: 0,
            is_busy: false,
            moved: None,
        }));
        self.known.push(peer);
        self.announce_closing(peer);
    }

    #[inline]
    fn peer(&mut self, peer: usize) -> &mut Peer {
        self.peers[peer].as_mut().expect("the peer was introduced")
    }

    /// The peer, which passes will attend to from now on.
    #[inline]
    fn busy_peer(&mut self, peer: usize) -> &mut Peer {
        if !std::mem::replace(&mut self.peer(peer).is_busy, true) {
            self.busy.push(peer);
        }
        self.peer(peer)
    }

    #[inline]
    fn call(&mut self, id: u64) -> &mut PostedMessage {
        self.posted.get_mut(&id).expect("the call is posted")
    }

    /// Has the passes around the next sleep read every link, for a rank that has stalled. It may be waiting for a
    /// peer whose small sends have filled their link, although none of its own calls concerns that link.
    pub fn drain(&mut self) {
        self.draining = if self.known.is_empty() { 0 } else { DRAINING_PASSES };
    }

    /// A closing rank reads every link, since a peer may be waiting for its answer.
    #[inline]
    fn reads_all(&self) -> bool {
        self.from_anyone > 0 || self.closing.is_some() || self.draining > 0
    }

    /// Whether a pass may have anything to do.
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.busy.is_empty() || self.from_anyone > 0 || self.draining > 0
    }

    /// # Safety
    /// The message's memory stays valid, and unshared if it is received into, until its completion is finished.
    pub unsafe fn post(
        &mut self,
        id: u64,
        message: Message,
        completion: Arc<Completion>,
        links: &mut Links,
    ) -> Result<()> {
        let peer = message.peer();
        completion.set_number(id);
        let posted = PostedMessage {
            message,
            completion,
            timer: Timer::new(message.timeout),
            horizon: Horizon::default(),
            peer,
            committed: message.is_send(),
            is_matched: false,
            awaits_clearance: false,
            received: Received::nothing(links.state.rank),
            arrival: None,
        };
        self.posted.insert(id, posted);
        match peer {
            Some(peer) => {
                self.introduce(peer, links);
                self.busy_peer(peer).calls += 1;
            }
            None => self.from_anyone += 1,
        }
        if message.fit == Fit::TryProbe {
            self.tries.push((id, MOST_TRIES));
        }
        match peer.filter(|_| message.is_send()) {
            Some(peer) => self.begin_send(id, peer, &message),
            None => self.begin_receive(id, &message, links)?,
        }
        Ok(())
    }

    /// Ends a call, with what it has received or else with `error`.
    #[inline]
    pub fn end(&mut self, id: u64, outcome: impl FnOnce(&PostedMessage) -> Outcome) {
        let Some(posted) = self.posted.remove(&id) else { return };
        match posted.peer {
            Some(peer) => self.peer(peer).calls -= 1,
            None => self.from_anyone -= 1,
        }
        let outcome = outcome(&posted);
        self.finished.push((id, posted.completion, outcome));
    }

    #[inline]
    fn finish(&mut self, id: u64) {
        self.end(id, |posted| Ok(posted.received));
    }

    /// For each peer whose messages have moved since the last call, the oldest send or receive that did.
    pub fn take_movement(&mut self) -> BTreeMap<usize, u64> {
        self.known.iter().filter_map(|&peer| Some((peer, self.peers[peer].as_mut()?.moved.take()?))).collect()
    }

    /// Gives back the room of calls and messages that are gone, which would otherwise slow every review.
    pub fn shrink(&mut self) {
        fn shrink<T>(map: &mut FxHashMap<u64, T>) {
            if map.capacity() > 8 * map.len() + 256 {
                map.shrink_to(2 * map.len());
            }
        }
        shrink(&mut self.posted);
        shrink(&mut self.arrivals);
    }

    /// Offers each link that has work one step. Returns whether anything moved.
    pub fn advance(&mut self, links: &mut Links) -> Result<bool> {
        let serves_all = self.reads_all();
        let count = if serves_all { self.known.len() } else { self.busy.len() };
        self.turn += 1;
        let (mut moved, mut has_read) = (false, false);
        for index in 0..count {
            let peer = if serves_all { &self.known } else { &self.busy }[(self.turn + index) % count];
            let wrote = self.write(peer, links);
            // Reading on once the peer's calls have ended would only pile up unmatched messages.
            let reads = self.reads_all() || self.peer(peer).calls > 0;
            let read = reads && self.read(peer, links)?;
            if wrote || read {
                links.wake(LANE, [peer].into_iter());
                (moved, has_read) = (true, has_read || read);
            }
        }
        self.draining = self.draining.saturating_sub(u8::from(!has_read));
        let peers = &mut self.peers;
        self.busy.retain(|&peer| {
            let state = peers[peer].as_mut().expect("the peer was introduced");
            state.is_busy = state.calls > 0 || !state.outbox.is_empty();
            state.is_busy
        });
        if !self.tries.is_empty() {
            moved |= self.end_tries(has_read);
        }
        Ok(moved)
    }

    /// Returns whether any has given up.
    fn end_tries(&mut self, has_read: bool) -> bool {
        let before = self.finished.len();
        for (id, passes) in std::mem::take(&mut self.tries) {
            match has_read && passes > 0 {
                true => self.tries.extend(self.posted.contains_key(&id).then_some((id, passes - 1))),
                false => self.end(id, |_| Err(cancelled())),
            }
        }
        self.finished.len() > before
    }
}
