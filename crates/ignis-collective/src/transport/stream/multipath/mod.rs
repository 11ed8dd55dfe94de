//! One byte stream over any number of *paths*, each a TCP connection or a queue pair, which may fail at any time.
//!
//! The stream is cut into *segments* that carry their offsets. The sender keeps each until the receiver has
//! acknowledged it, and sends it again on another path if its own fails or falls behind. The receiver puts segments
//! in order and drops what it has had before, so sending one twice is always safe.
//!
//! Acknowledgements ride on segments that go the other way. All else that the ends say to each other goes over the
//! control connection, and the endpoint dials new paths as [`Demand`] says.

#[cfg(any(test, fuzzing))]
pub mod harness;
mod health;
mod loan;
mod path;
mod rate;
mod receiving;
mod segment;
mod sending;
mod stalls;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

pub use self::health::PathMessage;
use self::health::{Health, Pace};
pub use self::loan::Loan;
use self::path::Path;
pub use self::segment::SparePool;
use self::segment::{LONGEST_HEADER, Segment};
use super::multiplexer::ControlMessage;
use super::{Stream, socket};
use crate::base::log::log_later;
use crate::net::{Channel, encode};
use crate::transport::{Control, Demand, Direction, WaitSet, share};

/// A segment of at least this many bytes is *bulk*. Only bulk is spread over the paths.
const BULK: usize = 32 << 10;
/// More paths are asked for once this much bulk has passed, so a pair with only small messages has one.
const BULK_BEFORE_STRIPING: u64 = 1 << 20;
/// The peer never answers for a path that it has not had, so only this many are remembered.
const MOST_DROPPED: usize = 64;
/// How often a sender that waits for room looks at how its paths are doing.
const LOOK_EVERY: Duration = Duration::from_millis(4);

/// How far a sender may be ahead of the acknowledgements, which bounds the memory for resending and for reordering.
pub fn resend_limit(ranks: usize) -> u64 {
    /// A rank's connections share this much, down to the smallest limit.
    const BUDGET: u64 = 256 << 20;
    (BUDGET / ranks.next_power_of_two() as u64).clamp(2 << 20, 16 << 20)
}

pub struct Multipath {
    paths: Vec<Path>,
    control: Control,
    limit: u64,
    /// Why the last path failed.
    failure: Option<Arc<io::Error>>,
    /// Woken when the stream can move although no socket has become ready.
    waker: Option<Waker>,
    health: Health,
    /// The bulk that has passed either way, since the stream was last idle.
    bulk: u64,

    /// The bytes that `write` has taken, and how many of them the peer is known to have read.
    sent: u64,
    acknowledged: u64,
    /// Segments that wait for a path to send them again, in the order of their offsets.
    resend: VecDeque<Segment>,
    spare: SparePool,
    /// Whether there was no memory to keep a segment that had been begun, so that no other can follow it.
    is_cut_short: bool,
    /// The path that small segments take. They stay on one, so that the receiver knows where to look.
    preferred: u64,
    sampled: Instant,

    /// The bytes that `read` has given, and how many of them the peer is sure to learn of.
    received: u64,
    reported: u64,
    /// How many of them any segment or message has acknowledged.
    mentioned: u64,
    /// For each path that the peer has yet to drop too: its id, and how many bytes it gave.
    dropped: VecDeque<(u64, u64)>,
    /// Whether bytes are missing of which the peer has no copy.
    has_gap: bool,
    /// Bytes that were taken from their paths before their turn, by their offsets. They do not overlap.
    early: BTreeMap<u64, Vec<u8>>,
    /// The path of the latest segment, unless that was bulk, and when all paths were last read.
    expected: Option<u64>,
    searched: Instant,
}

impl Multipath {
    /// Both ends must have the same `limit`.
    pub fn new(control: Control, limit: u64, spare: SparePool) -> Self {
        Self {
            paths: Vec::new(),
            control,
            limit,
            failure: None,
            waker: None,
            health: Health::default(),
            bulk: 0,
            sent: 0,
            acknowledged: 0,
            resend: VecDeque::new(),
            spare,
            is_cut_short: false,
            preferred: 0,
            sampled: Instant::now(),
            received: 0,
            reported: 0,
            mentioned: 0,
            dropped: VecDeque::new(),
            has_gap: false,
            early: BTreeMap::new(),
            expected: None,
            searched: Instant::now(),
        }
    }

    pub fn add_channel(&mut self, channel: Channel) {
        let (is_direct, is_plain) = (channel.is_direct, !channel.is_encrypted());
        let (id, (stream, socket)) = (channel.id, socket::over(channel));
        let is_linux = cfg!(target_os = "linux") && !ignis_os::IS_PORTABLE;
        let shares_kernel = is_linux && is_direct && is_plain && socket.is_within_host();
        let mut path = Path::new(id, stream, Some(socket));
        (path.shares_kernel, path.may_hold) = (shares_kernel, !is_plain);
        self.add(path);
    }

    /// Adds a path that has no socket. Both ends know it by `id`.
    pub fn add_stream(&mut self, id: u64, stream: Box<dyn Stream>) {
        self.add(Path::new(id, stream, None));
    }

    fn add(&mut self, mut path: Path) {
        path.rate.assume(self.best_rate());
        self.paths.push(path);
        self.wake();
    }

    /// Gives a path up, keeps what has arrived on it, and queues what it may not have delivered.
    #[cold]
    fn remove(&mut self, index: usize, error: io::Error) {
        let id = self.paths[index].id;
        if error.kind() == io::ErrorKind::InvalidData {
            log_later!(WARN, "dropping a connection whose data was altered on the way: {error}");
        } else {
            log_later!(DEBUG, "dropping a data connection: {error}");
            self.salvage(index);
        }
        let path = self.paths.remove(index);
        if path.shares_kernel {
            self.dropped.truncate(MOST_DROPPED - 1);
            self.dropped.push_front((id, path.read));
        }
        self.queue_again(path.unacknowledged.into_iter().map(|(segment, _)| segment));
        self.failure = Some(Arc::new(error));
        // This also makes both endpoint threads look at the stream, and one of them dial.
        self.tell_peer(PathMessage::Lost {
            path: id,
            received: self.received,
            uncopied: path.safe_until.max(path.abandoned_until),
        });
        self.wake();
    }

    /// Why the stream has no path, or had none for a while.
    pub fn failure(&self) -> Option<&io::Error> {
        self.failure.as_deref()
    }

    /// The paths that it has, and whether more would help.
    pub fn demand(&self) -> Demand {
        let has_rdma = self.paths.iter().any(|path| path.socket.is_none());
        Demand {
            paths: self.paths.iter().map(|path| path.far).collect(),
            stalled: self.health.stalls.addresses(),
            stripes: self.bulk >= BULK_BEFORE_STRIPING && !has_rdma,
        }
    }

    fn note_bulk(&mut self, bytes: usize) {
        let before = self.bulk;
        self.bulk += bytes as u64;
        self.quicken(Pace::Slow);
        if before < BULK_BEFORE_STRIPING && self.bulk >= BULK_BEFORE_STRIPING {
            (self.control.wake)();
        }
    }

    fn tell_peer(&self, message: PathMessage) {
        (self.control.send)(encode(&ControlMessage::Path(message)));
    }

    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    /// A stream with no path waits for one, for as long as the endpoint is connected to the peer.
    fn check(&self) -> io::Result<()> {
        match &self.failure {
            _ if self.has_gap => {
                Err(io::Error::other("something on this host has discarded data in its socket"))
            }
            Some(failure) if self.paths.is_empty() && self.control.peer.strong_count() == 0 => {
                Err(share(failure))
            }
            _ => Ok(()),
        }
    }
}

impl Stream for Multipath {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.send(parts, false).map(|(taken, _)| taken)
    }

    fn flush(&mut self) -> io::Result<u64> {
        if self.is_calm() {
            return Ok(0);
        }
        self.push();
        let waiting = self.paths.iter().filter_map(Path::waits_from);
        let first = waiting.chain(self.resend.front().map(|segment| segment.start)).min();
        let waiting = first.map_or(0, |first| self.sent - first.max(self.acknowledged));
        if waiting > 0 { self.check().map(|()| waiting) } else { Ok(0) }
    }

    fn read(&mut self, into: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
        self.receive(into)
    }

    fn arm(&mut self, direction: Direction, waker: &Waker, wait: &mut WaitSet) {
        self.waker = Some(waker.clone());
        let is_striped = self.paths.len() > 1;
        for path in &mut self.paths {
            if direction == Direction::Receive || path.is_busy() {
                path.stream.arm(direction, waker, wait);
            }
        }
        match direction {
            Direction::Send if is_striped && self.health.pace == Pace::Fast => wait.at_most(LOOK_EVERY),
            Direction::Send => {}
            Direction::Receive => {
                self.expected = None;
                if self.holds_next_bytes() {
                    self.wake();
                }
            }
        }
    }

    fn longest_write(&self) -> usize {
        match &self.paths[..] {
            [only] => only.stream.longest_write() - LONGEST_HEADER,
            _ => self.stripe_bytes(),
        }
    }

    fn undelivered(&mut self) -> u64 {
        let has_undelivered = self.paths.iter_mut().any(|path| path.stream.undelivered() > 0);
        if has_undelivered { self.sent - self.acknowledged } else { 0 }
    }

    fn has_threads(&self) -> bool {
        self.paths.iter().any(|path| path.stream.has_threads())
    }

    fn unacknowledged(&mut self) -> Option<u64> {
        if self.flush().ok()? > 0 {
            return None;
        }
        let counts = self.paths.iter_mut().map(|path| path.stream.unacknowledged());
        // With several paths, the bytes that are missing need not be the last.
        counts.into_iter().all(|bytes| bytes == Some(0)).then_some(0)
    }

    fn multipath(&mut self) -> Option<&mut Multipath> {
        Some(self)
    }
}
