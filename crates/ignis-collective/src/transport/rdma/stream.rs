//! One connection's buffers, rings and credits.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use ignis_rdma::{Access, Buffer, Completion, CompletionQueue, Operation, QueuePair, RemoteRegion, Request};

use super::card::Card;
use super::prefix::{Credits, Kind, LINE, Prefix};
use super::rings::{Growth, LARGE_RING, Ring};
use crate::base::error::garbled;
use crate::transport::stream::{DELIVERY_TIMEOUT, Stream, copy_to_uninit};
use crate::transport::{Direction, WaitSet};

/// The largest write that travels in a send: 8 KiB of payload, with room for its headers.
pub const SMALL: usize = BUFFER_BYTES - Prefix::BYTES;
const BUFFER_BYTES: usize = (8 << 10) + LINE;
/// Bounce buffers that a sender has credits for.
const CREDITS: usize = 16;
/// A chunk is at most this part of the ring, so that copying and transfer overlap.
const CHUNKS: usize = 4;
/// Credits go back in a send of their own once half the buffers or one chunk of either ring is owed. The peer cannot
/// spend them again before it has read that send, which bounds the buffers that such sends need. One more opens the
/// stream, and one answers a request for a large ring.
const RECEIVE_BUFFERS: usize = CREDITS + 2 + 2 * CHUNKS + 2;
const SEND_BUFFERS: usize = CREDITS + 2;
/// A write and a send for each buffer.
const SEND_DEPTH: usize = 2 * SEND_BUFFERS;
/// A sender asks for a large ring once this much has passed through a small one.
const GROW_AFTER: usize = 1 << 20;

/// A received send that has not been read to its end.
struct Arrival {
    buffer: Buffer,
    unread: Range<usize>,
    /// The index of the ring that it lies in, and how much of that it holds. If none, it lies in the buffer.
    ring: Option<(usize, usize)>,
}

pub struct RdmaStream {
    pub qp: QueuePair,
    cq: CompletionQueue,
    /// The first failure. It is reported only once what arrived before it has been read.
    failure: Option<String>,
    /// Woken when a completion is taken, since another link's thread may take the one that a sleeper waits for.
    waker: Option<Waker>,

    staging: Ring,
    growth: Growth,
    free_buffers: Vec<Buffer>,
    peer_ring: RemoteRegion,
    buffer_credits: usize,
    /// For each request on the send queue, the stream's bytes that it delivers.
    in_flight: VecDeque<usize>,
    last_sent: Instant,

    /// The first ring, and then the large one that has replaced it.
    rings: Vec<Ring>,
    arrivals: VecDeque<Arrival>,
    owed_buffers: usize,
    owes_answer: bool,
    pub card: Arc<Card>,
}

impl RdmaStream {
    /// Registers all that the stream needs, and posts its receives.
    pub fn new(card: &Arc<Card>) -> ignis_rdma::Result<Self> {
        let cq = card.adapter.create_completion_queue(SEND_DEPTH + RECEIVE_BUFFERS)?;
        let options = card.options.send_depth(SEND_DEPTH).recv_depth(RECEIVE_BUFFERS).inline_bytes(128);
        let qp = card.adapter.create_queue_pair(&cq, &cq, options)?;
        let buffers = card.allocate((SEND_BUFFERS + RECEIVE_BUFFERS) * BUFFER_BYTES, Access::LOCAL)?;
        let starts = (0..buffers.size()).step_by(BUFFER_BYTES);
        let mut free_buffers =
            starts.map(|start| buffers.buffer(start..start + BUFFER_BYTES)).collect::<Result<Vec<_>, _>>()?;
        free_buffers.drain(SEND_BUFFERS..).try_for_each(|buffer| qp.receive(buffer, 0))?;
        let [outward, inward] = card.budget.take_early();
        Ok(Self {
            qp,
            cq,
            failure: None,
            waker: None,
            staging: Ring::staging(card, outward)?,
            growth: Growth::Never,
            free_buffers,
            peer_ring: RemoteRegion::new(0, 0, 0),
            buffer_credits: CREDITS,
            in_flight: VecDeque::with_capacity(SEND_DEPTH),
            last_sent: Instant::now(),
            rings: vec![Ring::receiving(card, inward)?],
            arrivals: VecDeque::with_capacity(RECEIVE_BUFFERS),
            owed_buffers: 0,
            owes_answer: false,
            card: Arc::clone(card),
        })
    }

    pub fn own_ring(&self) -> ignis_rdma::Result<RemoteRegion> {
        self.rings[0].memory.remote()
    }

    pub fn set_peer_ring(&mut self, ring: RemoteRegion) {
        self.peer_ring = ring;
        self.staging.match_size(ring);
        self.rings[0].match_size(ring);
        self.growth = if self.staging.bytes < LARGE_RING { Growth::Counting(0) } else { Growth::Never };
    }

    /// Sends a prefix, with all credits that are owed, and `payload`. There must be room to post it.
    pub fn post(&mut self, kind: Kind, chunk: usize, payload: &[IoSlice<'_>]) -> ignis_rdma::Result<()> {
        let mut buffer = self.free_buffers.pop().expect("the caller has checked");
        let bytes = length(payload);
        buffer.set_len(Prefix::BYTES + bytes)?;
        let ring_bytes =
            [0, 1].map(|index| self.rings.get_mut(index).map_or(0, |it| std::mem::take(&mut it.credit)));
        let credits = Credits { buffers: std::mem::take(&mut self.owed_buffers), ring_bytes };
        Prefix { kind, credits, chunk }.write(&mut buffer);
        gather(payload, &mut buffer[Prefix::BYTES..]);
        if buffer.len() <= self.qp.inline_bytes() {
            self.qp.post(Request::send_inline(&buffer))?;
            self.free_buffers.push(buffer);
        } else {
            self.qp.send(buffer, 0)?;
        }
        self.in_flight.push_back(if kind == Kind::Answer { 0 } else { chunk + bytes });
        Ok(())
    }

    fn can_post(&self) -> bool {
        !self.free_buffers.is_empty() && self.in_flight.len() + 2 <= SEND_DEPTH
    }

    /// Where in the ring the start of a large write would go.
    fn place_for(&self, bytes: usize) -> Range<usize> {
        let Ring { at, bytes: size, .. } = self.staging;
        at..size.min(at + bytes.min(self.longest_write()))
    }

    /// Writes the start of `parts` to the peer's ring. Returns how much that was.
    fn write_chunk(&mut self, parts: &[IoSlice<'_>]) -> ignis_rdma::Result<usize> {
        let (place, ring) = (self.place_for(length(parts)), &mut self.staging);
        let (mut staged, ring_bytes) =
            (ring.memory.buffer(place.clone())?, place.len().next_multiple_of(LINE));
        gather(parts, &mut staged);
        self.qp.write(staged, self.peer_ring.slice(place.clone())?, 0)?;
        self.in_flight.push_back(0);
        (ring.at, ring.credit) = ((ring.at + ring_bytes) % ring.bytes, ring.credit - ring_bytes);
        let kind = self.count_chunk(place.len());
        self.post(kind, place.len(), &[]).map(|()| place.len())
    }

    /// The kind of a chunk's send.
    fn count_chunk(&mut self, bytes: usize) -> Kind {
        match &mut self.growth {
            Growth::Counting(sent) if *sent < GROW_AFTER => *sent += bytes,
            Growth::Counting(_) => {
                self.growth = self.card.budget.take().map_or(Growth::Counting(0), Growth::Asked);
                return if matches!(self.growth, Growth::Asked(_)) { Kind::Asking } else { Kind::Plain };
            }
            Growth::Done => return Kind::Grown,
            Growth::Asked(_) | Growth::Never => {}
        }
        Kind::Plain
    }

    /// Moves to the large ring that the peer's answer describes, if there is one.
    #[cold]
    fn grow(&mut self, answer: &[u8]) -> io::Result<()> {
        let Growth::Asked(allowance) = std::mem::replace(&mut self.growth, Growth::Never) else {
            return Err(garbled("a ring that was not asked for"));
        };
        // The small ring still works if there is no memory for a large one.
        if let Ok(ring) = RemoteRegion::from_bytes(answer)
            && let Ok(staging) = Ring::staging(&self.card, Some(allowance))
        {
            (self.staging, self.peer_ring, self.growth) = (staging, ring, Growth::Done);
        }
        Ok(())
    }

    fn return_credits_if_due(&mut self) {
        let is_due = self.owes_answer
            || self.owed_buffers >= CREDITS / 2
            || self.rings.iter().any(|ring| ring.credit >= ring.bytes / CHUNKS);
        // If the connection has ended, its receives will say so.
        if is_due && self.can_post() {
            let _ = match std::mem::take(&mut self.owes_answer) {
                true => {
                    let ring = self.rings.get(1).and_then(|ring| Some(ring.memory.remote().ok()?.to_bytes()));
                    self.post(Kind::Answer, 0, &[IoSlice::new(ring.as_ref().map_or(&[], |ring| ring))])
                }
                false => self.post(Kind::Plain, 0, &[]),
            };
        }
    }

    fn repost(&mut self, buffer: Buffer) {
        if let Err(refused) = self.qp.receive(buffer, 0) {
            self.failure.get_or_insert_with(|| refused.to_string());
        }
    }

    fn check(&self) -> io::Result<()> {
        match &self.failure {
            Some(failure) => Err(io::Error::other(format!("its RDMA connection ended: {failure}"))),
            None => Ok(()),
        }
    }

    /// Takes no more completions than needed: on `soft`, a poll that finds none is a system call.
    fn poll_until(&mut self, ready: impl Fn(&Self) -> bool) -> io::Result<bool> {
        while !ready(self) {
            if !self.cq.poll().transpose().is_some_and(|completion| self.take(completion)) {
                return self.check().map(|()| false);
            }
        }
        Ok(true)
    }

    /// Returns false if the queue gave an error in place of a completion.
    fn take(&mut self, completion: ignis_rdma::Result<Completion>) -> bool {
        let was_one = completion.is_ok();
        if let Err(error) =
            completion.map_err(io::Error::other).and_then(|completion| self.complete(completion))
        {
            self.failure.get_or_insert_with(|| error.to_string());
            self.qp.disconnect();
        }
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
        was_one
    }

    fn complete(&mut self, completion: Completion) -> io::Result<()> {
        let (operation, bytes) = (completion.operation(), completion.result().map_err(io::Error::other)?);
        match (operation, completion.into_buffer()) {
            (Operation::Receive, Some(buffer)) => self.arrive(buffer, bytes)?,
            (Operation::Send | Operation::Write, buffer) => {
                self.free_buffers.extend(buffer.filter(|_| operation == Operation::Send));
                self.in_flight.pop_front();
                self.return_credits_if_due();
            }
            _ => return Err(garbled("an operation that streams do not use")),
        }
        Ok(())
    }

    fn arrive(&mut self, buffer: Buffer, bytes: usize) -> io::Result<()> {
        let Prefix { kind, credits, chunk } =
            Prefix::read(&buffer[..bytes]).ok_or_else(|| garbled("a message of no known kind"))?;
        self.buffer_credits += credits.buffers;
        self.staging.credit += credits.ring_bytes[usize::from(matches!(self.growth, Growth::Done))];
        if self.buffer_credits > CREDITS || self.staging.credit > self.staging.bytes {
            return Err(garbled("credits that it did not owe"));
        }
        if chunk > 0 {
            let index = usize::from(kind == Kind::Grown);
            let ring = self.rings.get_mut(index).filter(|ring| chunk <= ring.bytes - ring.at);
            let ring = ring.ok_or_else(|| garbled("a chunk outside its ring"))?;
            let (unread, held) = (ring.at..ring.at + chunk, chunk.next_multiple_of(LINE));
            ring.at = (ring.at + held) % ring.bytes;
            self.arrivals.push_back(Arrival { buffer, unread, ring: Some((index, held)) });
        } else if kind == Kind::Answer {
            self.grow(&buffer[Prefix::BYTES..bytes])?;
            self.repost(buffer);
        } else if bytes > Prefix::BYTES {
            self.arrivals.push_back(Arrival { buffer, unread: Prefix::BYTES..bytes, ring: None });
        } else {
            self.repost(buffer);
        }
        if kind == Kind::Asking && self.rings.len() == 1 {
            let allowance = self.card.budget.take();
            self.rings.extend(allowance.and_then(|it| Ring::receiving(&self.card, Some(it)).ok()));
            self.owes_answer = true;
            self.return_credits_if_due();
        }
        Ok(())
    }
}

impl Stream for RdmaStream {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let bytes = length(parts);
        let has_room = |it: &Self| {
            // The peer's credit may overtake the completion of the last write from this place.
            let has_ring = |place: Range<usize>| {
                it.staging.credit >= place.len().next_multiple_of(LINE)
                    && it.staging.memory.buffer(place).is_ok()
            };
            it.can_post() && it.buffer_credits > 0 && (bytes <= SMALL || has_ring(it.place_for(bytes)))
        };
        if !self.poll_until(has_room)? {
            return Ok(0);
        }
        self.check()?;
        let written = match bytes <= SMALL {
            true => self.post(Kind::Plain, 0, parts).map(|()| bytes),
            false => self.write_chunk(parts),
        };
        let written = written.map_err(io::Error::other)?;
        self.card.copied_in.fetch_add(written as u64, Relaxed);
        self.last_sent = Instant::now();
        self.buffer_credits -= 1;
        Ok(written)
    }

    fn read(&mut self, into: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
        if !self.poll_until(|it| !it.arrivals.is_empty())? {
            return Ok(0);
        }
        let mut done = 0;
        while let Some(Arrival { buffer, unread, ring }) = self.arrivals.front_mut() {
            let bytes = match *ring {
                None => &buffer[unread.clone()],
                // SAFETY: `arrive` checked that the range lies in the ring, and the peer has no credit to write it.
                Some((index, _)) => unsafe {
                    std::slice::from_raw_parts(
                        self.rings[index].memory.as_ptr().add(unread.start),
                        unread.len(),
                    )
                },
            };
            let copied = copy_to_uninit(bytes, &mut into[done..]);
            (done, unread.start) = (done + copied, unread.start + copied);
            let Some(Arrival { buffer, ring, .. }) =
                unread.clone().is_empty().then(|| self.arrivals.pop_front()).flatten()
            else {
                break;
            };
            self.repost(buffer);
            self.owed_buffers += 1;
            ring.inspect(|&(index, held)| self.rings[index].credit += held);
            self.return_credits_if_due();
        }
        self.card.copied_out.fetch_add(done as u64, Relaxed);
        Ok(done)
    }

    fn arm(&mut self, direction: Direction, waker: &Waker, _: &mut WaitSet) {
        while let Poll::Ready(completion) = self.cq.poll_next(&mut Context::from_waker(waker)) {
            if !self.take(completion) {
                break;
            }
        }
        if direction == Direction::Receive && !self.arrivals.is_empty() {
            waker.wake_by_ref();
        }
        self.waker = Some(waker.clone());
    }

    fn longest_write(&self) -> usize {
        let to_end = self.staging.bytes - self.staging.at;
        // A write stops at the end of the ring, unless it is small enough for a send.
        (self.staging.bytes / CHUNKS).min(if to_end > SMALL { to_end } else { usize::MAX })
    }

    fn undelivered(&mut self) -> u64 {
        let is_delivered = self.poll_until(|it| it.in_flight.is_empty()).unwrap_or(true);
        let has_given_up = self.last_sent.elapsed() >= DELIVERY_TIMEOUT;
        if is_delivered || has_given_up { 0 } else { self.in_flight.iter().sum::<usize>() as u64 }
    }

    fn has_threads(&self) -> bool {
        true
    }

    fn unacknowledged(&mut self) -> Option<u64> {
        self.poll_until(|it| it.in_flight.is_empty()).ok()?;
        Some(self.in_flight.iter().sum::<usize>() as u64)
    }
}

fn length(parts: &[IoSlice<'_>]) -> usize {
    parts.iter().map(|part| part.len()).sum()
}

/// Fills `into` from the start of `parts`.
fn gather(parts: &[IoSlice<'_>], mut into: &mut [u8]) {
    let _ = io::Write::write_vectored(&mut into, parts);
}
