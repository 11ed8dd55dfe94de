//! The queue pairs on which a connection's links read from the peer's memory, one for each card.
//!
//! They carry nothing else, so one can fail, or be ended to stop a read, without harm to the stream. Each is made when
//! it is first needed, and again after a failure: the reader listens, and asks the peer to connect.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use ignis_os::descriptors::StandardError;
use ignis_os::fork::Generation;
use ignis_rdma::{Buffers, CompletionQueue, ErrorKind, QueuePair, RemoteRegion, Span};

use super::card::{Card, ReadBuffer};
use super::connect::{LONG_CONNECT, TICK};
use super::connection::Message;
use crate::base::log::{log, log_later};
use crate::base::{lock, random};
use crate::net::encode;
use crate::transport::stream::Armed;
use crate::transport::{Control, WaitSet};

/// The reads that one queue pair has under way, for all links.
const DEPTH: usize = 16;
/// How long a queue pair may take to complete a read if TCP could take over. This is more than a card
/// waits before it resends a lost packet, with the usual peer timeout.
const PATIENCE: Duration = Duration::from_secs(5);
/// How long a failed call waits for its reads, before it ends their queue pairs to stop them.
const SETTLE_WITHIN: Duration = Duration::from_millis(250);
/// The pause before a queue pair that has failed is made again. It doubles until a read succeeds.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

type Failure = Box<dyn std::error::Error>;

/// A read that has been posted.
pub struct Read {
    /// Where it lands, unless that is the caller's memory.
    pub buffer: Option<ReadBuffer>,
    /// The index of its card.
    pub card: usize,
    /// Whether it succeeded. Once this is set, the card no longer writes.
    pub outcome: OnceLock<bool>,
}

/// Whether a read can be posted.
pub enum Room {
    OnCard(usize),
    Later,
    Never,
}

struct Queues {
    qp: QueuePair,
    cq: CompletionQueue,
}

#[derive(Default)]
struct Reader {
    queues: Option<Queues>,
    posted: VecDeque<Arc<Read>>,
    /// While it connects, a flag that tells the connecting thread that the peer cannot.
    connecting: Option<Arc<AtomicBool>>,
    /// When a read last completed, or the first was posted, or the queue pair failed.
    changed: Option<Instant>,
    /// Messages wait only for the first connect. They are copied during later ones.
    has_failed: bool,
    pause: Duration,
}

pub struct Reads {
    pub cards: Vec<Arc<Card>>,
    control: Control,
    /// Whether a queue pair that completes nothing is left to fail by itself.
    is_patient: bool,
    generation: Generation,
    /// For each card. The number says which card is tried first.
    readers: Mutex<(Vec<Reader>, usize)>,
    /// For each card, the queue pair on which the peer reads.
    served: Mutex<Vec<Option<Queues>>>,
    armed: Arc<Armed>,
}

impl Reads {
    pub fn new(cards: Vec<Arc<Card>>, control: Control, is_patient: bool) -> Arc<Self> {
        let readers = Mutex::new((cards.iter().map(|_| Reader::default()).collect(), 0));
        let served = Mutex::new(cards.iter().map(|_| None).collect());
        let (generation, armed) = (Generation::current(), Arc::default());
        Arc::new(Self { cards, control, is_patient, generation, readers, served, armed })
    }

    fn connect_within(&self) -> Duration {
        if self.is_patient { LONG_CONNECT } else { PATIENCE }
    }

    /// The card with the fewest reads under way. This also begins to connect those that lack a queue pair.
    pub fn room(self: &Arc<Self>) -> Room {
        let (readers, turn) = &mut *lock(&self.readers);
        for (index, reader) in readers.iter_mut().enumerate() {
            let is_absent = reader.queues.is_none() && reader.connecting.is_none();
            if is_absent && reader.changed.is_none_or(|failed| failed.elapsed() >= reader.pause) {
                self.begin_connecting(index, reader);
            }
        }
        let open = (*turn..readers.len()).chain(0..*turn).filter(|&index| readers[index].queues.is_some());
        match open.min_by_key(|&index| readers[index].posted.len()) {
            _ if readers.iter().any(|it| it.connecting.is_some() && !it.has_failed) => Room::Later,
            Some(index) if readers[index].posted.len() < DEPTH => Room::OnCard(index),
            Some(_) => Room::Later,
            None => Room::Never,
        }
    }

    /// Posts a read, unless another link has taken the room meanwhile.
    pub fn post(
        &self,
        card: usize,
        into: Span,
        buffer: Option<ReadBuffer>,
        from: RemoteRegion,
    ) -> Option<Arc<Read>> {
        let (readers, turn) = &mut *lock(&self.readers);
        *turn = (card + 1) % readers.len();
        let reader = &mut readers[card];
        let posted = reader.queues.as_ref().filter(|_| reader.posted.len() < DEPTH)?.qp.read(into, from, 0);
        let read = Arc::new(Read { buffer, card, outcome: OnceLock::new() });
        if reader.posted.is_empty() {
            reader.changed = Some(Instant::now());
            // A link that was armed while this queue was idle would not hear of the completion.
            self.wake();
        }
        reader.posted.push_back(Arc::clone(&read));
        if let Err(refused) = posted {
            self.fail(reader, &refused);
        }
        Some(read)
    }

    /// Takes the completions of all links' reads.
    pub fn poll(&self) {
        self.take_completions(|cq| cq.poll().transpose());
    }

    fn take_completions(
        &self,
        next: impl Fn(&CompletionQueue) -> Option<ignis_rdma::Result<ignis_rdma::Completion>>,
    ) {
        for (reader, card) in lock(&self.readers).0.iter_mut().zip(&self.cards) {
            while let Some(queues) = reader.queues.as_ref().filter(|_| !reader.posted.is_empty()) {
                match next(&queues.cq).map(|completion| completion?.result()) {
                    Some(Ok(bytes)) => {
                        card.read.fetch_add(bytes as u64, Relaxed);
                        reader.posted.pop_front().inspect(|read| _ = read.outcome.set(true));
                        (reader.changed, reader.pause) = (Some(Instant::now()), Duration::ZERO);
                        self.wake();
                    }
                    Some(Err(error)) => self.fail(reader, &error),
                    None if !self.is_patient && reader.changed.is_some_and(|it| it.elapsed() > PATIENCE) => {
                        self.fail(reader, &"it has stopped delivering");
                    }
                    None => break,
                }
            }
        }
    }

    /// Has `waker` woken when a read completes or a queue pair has connected.
    pub fn arm(&self, link: u64, waker: &Waker, wait: &mut WaitSet) {
        lock(&self.armed.0).insert(link, waker.clone());
        let all = Waker::from(Arc::clone(&self.armed));
        self.take_completions(|cq| match cq.poll_next(&mut Context::from_waker(&all)) {
            Poll::Ready(completion) => Some(completion),
            Poll::Pending => None,
        });
        wait.at_most(PATIENCE / 4);
    }

    pub fn disarm(&self, link: u64) {
        lock(&self.armed.0).remove(&link);
    }

    fn wake(&self) {
        std::task::Wake::wake(Arc::clone(&self.armed));
    }

    /// Returns once no card can write for any of these reads. It needs nothing from the peer.
    pub fn settle(&self, reads: &[Arc<Read>]) {
        // A forked child has no part in the card's work, and its copy of the lock may be held.
        if self.generation.is_inherited() {
            return;
        }
        let start = Instant::now();
        while let Some(read) = reads.iter().find(|read| read.outcome.get().is_none()) {
            if start.elapsed() >= SETTLE_WITHIN {
                self.fail(&mut lock(&self.readers).0[read.card], &"a call failed while it was reading");
            }
            self.poll();
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    #[cold]
    fn fail(&self, reader: &mut Reader, cause: &dyn std::fmt::Display) {
        log_later!(
            INFO,
            "large messages are copied until a queue pair for RDMA reads has connected again: {cause}"
        );
        let unstopped = reader.queues.take().and_then(|queues| queues.qp.flush().err());
        if let Some(error) = unstopped.filter(|_| !self.generation.is_inherited()) {
            // The card may write at any time, so buffers must never be used again, and a caller must never go on.
            reader.posted.iter().for_each(|read| std::mem::forget(Arc::clone(read)));
            if reader.posted.iter().any(|read| read.buffer.is_none()) {
                StandardError::print_line(&format!(
                    "ignis: cannot stop an RDMA read into the caller's memory: {error}"
                ));
                std::process::abort();
            }
        }
        reader.posted.drain(..).for_each(|read| _ = read.outcome.set(false));
        (reader.changed, reader.has_failed) = (Some(Instant::now()), true);
        reader.pause = (2 * reader.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.wake();
    }

    #[cold]
    fn begin_connecting(self: &Arc<Self>, index: usize, reader: &mut Reader) {
        let is_refused = Arc::clone(reader.connecting.insert(Arc::default()));
        let (this, card, control) =
            (Arc::downgrade(self), Arc::clone(&self.cards[index]), self.control.clone());
        let limit = self.connect_within();
        let connect = move || {
            let is_wanted =
                || !is_refused.load(Relaxed) && this.strong_count().min(control.peer.strong_count()) > 0;
            let ask =
                |address, secret| (control.send)(encode(&Message::Connect { card: index, address, secret }));
            let outcome = listen(&card, limit, ask, is_wanted);
            if let Some(this) = this.upgrade() {
                this.finish_connecting(&mut lock(&this.readers).0[index], outcome);
            }
            crate::base::log::flush();
        };
        if let Err(error) = ignis_os::thread::spawn("ignis-connect", connect) {
            self.finish_connecting(reader, Err(error.into()));
        }
    }

    fn finish_connecting(&self, reader: &mut Reader, outcome: Result<Queues, Failure>) {
        reader.connecting = None;
        match outcome {
            Ok(queues) => reader.queues = Some(queues),
            Err(error) => self.fail(reader, &error),
        }
        self.wake();
    }

    /// The peer wants to read through the card with this index.
    pub fn serve(self: &Arc<Self>, index: usize, address: SocketAddr, secret: [u8; 16]) {
        let Some(card) = self.cards.get(index).cloned() else { return };
        let (this, send) = (Arc::downgrade(self), Arc::clone(&self.control.send));
        let (refusal, limit) = (move || encode(&Message::Refuse { card: index }), self.connect_within());
        let serve = move || match (connect(&card, limit, address, secret), this.upgrade()) {
            (Ok(queues), Some(this)) => {
                let _earlier = lock(&this.served)[index].replace(queues);
            }
            (Ok(_), None) => {}
            (Err(error), _) => {
                log!(INFO, "a peer cannot read this rank's memory through {}: {error}", card.adapter);
                send(refusal());
            }
        };
        if ignis_os::thread::spawn("ignis-connect", serve).is_err() {
            (self.control.send)(refusal());
        }
    }

    /// The peer cannot connect through the card with this index.
    pub fn hear_refusal(&self, index: usize) {
        if let Some(is_refused) = lock(&self.readers).0.get(index).and_then(|it| it.connecting.as_ref()) {
            is_refused.store(true, Relaxed);
        }
    }
}

impl Queues {
    fn new(card: &Card) -> ignis_rdma::Result<Self> {
        let cq = card.adapter.create_completion_queue(DEPTH + 1)?;
        let options = card.options.send_depth(DEPTH).recv_depth(1).read_limit(DEPTH);
        Ok(Self { qp: card.adapter.create_queue_pair(&cq, &cq, options)?, cq })
    }
}

fn listen(
    card: &Card,
    limit: Duration,
    ask: impl Fn(SocketAddr, [u8; 16]),
    is_wanted: impl Fn() -> bool,
) -> Result<Queues, Failure> {
    let (queues, listener, secret, start) =
        (Queues::new(card)?, card.adapter.listen(0)?, random(), Instant::now());
    queues.qp.receive(Buffers::new(), 0).map_err(ignis_rdma::Error::from)?;
    ask(listener.local_addr(), secret);
    while start.elapsed() < limit && is_wanted() {
        match listener.next_request(TICK) {
            Ok(request) if request.private_data().starts_with(&secret) => {
                request.timeout(limit).accept(&queues.qp, &[])?;
                // On iWARP, the end that connected must send first.
                queues.cq.wait(limit)?.result()?;
                return Ok(queues);
            }
            Err(error) if error.kind() != ErrorKind::TimedOut => return Err(error.into()),
            _ => {}
        }
    }
    Err("the peer did not connect".into())
}

fn connect(
    card: &Card,
    limit: Duration,
    address: SocketAddr,
    secret: [u8; 16],
) -> ignis_rdma::Result<Queues> {
    let queues = Queues::new(card)?;
    card.adapter.create_connector()?.timeout(limit).connect(&queues.qp, address, &secret)?;
    queues.qp.send(Buffers::new(), 0)?;
    Ok(queues)
}
