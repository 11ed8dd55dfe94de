//! One connection's buffers, rings and credits.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use ignis_rdma::{
    Access, Adapter, Buffer, Completion, CompletionQueue, MemoryRegion, Operation, QueuePair,
    QueuePairOptions, RemoteRegion, Request, UnforkedMemory,
};

use super::prefix::{Credits, Prefix};
use crate::base::error::garbled;
use crate::transport::stream::{DELIVERY_TIMEOUT, Stream, copy_to_uninit};
use crate::transport::{Direction, WaitSet};

/// The largest write that travels in a send: 8 KiB of payload, with room for its headers.
const SMALL: usize = BUFFER_BYTES - Prefix::BYTES;
const BUFFER_BYTES: usize = (8 << 10) + LINE;
/// Chunks start on cache lines.
const LINE: usize = 64;
/// Bounce buffers that a sender has credits for.
const CREDITS: usize = 16;
/// A chunk is at most this part of the ring, so that copying and transfer overlap.
const CHUNKS: usize = 4;
/// Credits go back in a send of their own once half the buffers or one chunk is owed. The peer cannot spend
/// them again before it has read that send, which bounds the buffers that such sends need. One more opens the stream.
const BUFFERS: usize = CREDITS + 2 + CHUNKS + 1;
/// A write and a send for each buffer.
const SEND_DEPTH: usize = 2 * BUFFERS;

/// A received send that has not been read to its end.
struct Arrival {
    buffer: Buffer,
    unread: Range<usize>,
    /// How much of the ring it holds. If none, `unread` is a range of the buffer.
    ring_bytes: usize,
}

pub struct RdmaStream {
    pub qp: QueuePair,
    cq: CompletionQueue,
    ring_bytes: usize,
    /// The first failure. It is reported only once what arrived before it has been read.
    failure: Option<String>,
    /// Woken when a completion is taken, since another link's thread may take the one that a sleeper waits for.
    waker: Option<Waker>,

    staging: MemoryRegion<UnforkedMemory>,
    free_buffers: Vec<Buffer>,
    pub peer_ring: RemoteRegion,
    credits: Credits,
    write_at: usize,
    /// For each request on the send queue, the stream's bytes that it delivers.
    in_flight: VecDeque<usize>,
    last_sent: Instant,

    ring: MemoryRegion<UnforkedMemory>,
    arrivals: VecDeque<Arrival>,
    owed: Credits,
    read_at: usize,
}

impl RdmaStream {
    /// Registers all that the stream will need, and posts its receives. `ring_bytes` is a power of two.
    pub fn new(adapter: &Adapter, ring_bytes: usize) -> ignis_rdma::Result<Self> {
        let cq = adapter.create_completion_queue(SEND_DEPTH + BUFFERS)?;
        let options = QueuePairOptions::default()
            .send_depth(SEND_DEPTH)
            .recv_depth(BUFFERS)
            .inline_bytes(128)
            .patient();
        let qp = adapter.create_queue_pair(&cq, &cq, options)?;
        let staging = UnforkedMemory::new(ring_bytes + 2 * BUFFERS * BUFFER_BYTES)?;
        let staging = adapter.register_memory(staging, Access::LOCAL)?;
        let ring = adapter.register_memory(UnforkedMemory::new(ring_bytes)?, Access::REMOTE_WRITE)?;
        let starts = (ring_bytes..staging.size()).step_by(BUFFER_BYTES);
        let mut free_buffers =
            starts.map(|start| staging.buffer(start..start + BUFFER_BYTES)).collect::<Result<Vec<_>, _>>()?;
        free_buffers.drain(BUFFERS..).try_for_each(|buffer| qp.receive(buffer, 0))?;
        Ok(Self {
            qp,
            cq,
            ring_bytes,
            failure: None,
            waker: None,
            staging,
            free_buffers,
            peer_ring: RemoteRegion::new(0, 0, 0),
            credits: Credits { buffers: CREDITS, ring_bytes },
            write_at: 0,
            in_flight: VecDeque::with_capacity(SEND_DEPTH),
            last_sent: Instant::now(),
            ring,
            arrivals: VecDeque::with_capacity(BUFFERS),
            owed: Credits::default(),
            read_at: 0,
        })
    }

    pub fn own_ring(&self) -> ignis_rdma::Result<RemoteRegion> {
        self.ring.remote()
    }

    /// Sends a prefix, with all credits that are owed, and `payload`. There must be room to post it.
    pub fn post(&mut self, chunk: usize, payload: &[IoSlice<'_>]) -> ignis_rdma::Result<()> {
        let mut buffer = self.free_buffers.pop().expect("the caller has checked");
        let bytes = length(payload);
        buffer.set_len(Prefix::BYTES + bytes)?;
        Prefix { credits: std::mem::take(&mut self.owed), chunk }.write(&mut buffer);
        gather(payload, &mut buffer[Prefix::BYTES..]);
        if buffer.len() <= self.qp.inline_bytes() {
            self.qp.post(Request::send_inline(&buffer))?;
            self.free_buffers.push(buffer);
        } else {
            self.qp.send(buffer, 0)?;
        }
        self.in_flight.push_back(chunk + bytes);
        Ok(())
    }

    fn can_post(&self) -> bool {
        !self.free_buffers.is_empty() && self.in_flight.len() + 2 <= SEND_DEPTH
    }

    /// Writes the start of `parts` to `place` in the peer's ring.
    fn write_chunk(&mut self, parts: &[IoSlice<'_>], place: Range<usize>) -> ignis_rdma::Result<()> {
        let (mut staged, ring_bytes) =
            (self.staging.buffer(place.clone())?, place.len().next_multiple_of(LINE));
        gather(parts, &mut staged);
        self.qp.write(staged, self.peer_ring.slice(place.clone())?, 0)?;
        self.in_flight.push_back(0);
        self.write_at = (self.write_at + ring_bytes) % self.ring_bytes;
        self.credits.ring_bytes -= ring_bytes;
        self.post(place.len(), &[])
    }

    fn return_credits_if_due(&mut self) {
        let is_due = self.owed.buffers >= CREDITS / 2 || self.owed.ring_bytes >= self.ring_bytes / CHUNKS;
        if is_due && self.can_post() {
            // If the connection has ended, its receives will say so.
            let _ = self.post(0, &[]);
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
        let Prefix { credits, chunk } =
            Prefix::read(&buffer[..bytes]).ok_or_else(|| garbled("too short a message"))?;
        self.credits.buffers += credits.buffers;
        self.credits.ring_bytes += credits.ring_bytes;
        if self.credits.buffers > CREDITS || self.credits.ring_bytes > self.ring_bytes {
            return Err(garbled("credits that it did not owe"));
        } else if chunk > self.ring_bytes - self.read_at {
            return Err(garbled("a chunk outside its ring"));
        }
        let unread = if chunk > 0 { self.read_at..self.read_at + chunk } else { Prefix::BYTES..bytes };
        let ring_bytes = chunk.next_multiple_of(LINE);
        self.read_at = (self.read_at + ring_bytes) % self.ring_bytes;
        if unread.is_empty() {
            self.repost(buffer);
        } else {
            self.arrivals.push_back(Arrival { buffer, unread, ring_bytes });
        }
        Ok(())
    }
}

impl Stream for RdmaStream {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let bytes = length(parts);
        let chunk = if bytes <= SMALL {
            0
        } else {
            bytes.min(self.longest_write()).min(self.ring_bytes - self.write_at)
        };
        let place = self.write_at..self.write_at + chunk;
        let has_room = |it: &Self| {
            // The peer's credit may overtake the completion of the last write from this place.
            let has_ring = || {
                it.credits.ring_bytes >= chunk.next_multiple_of(LINE)
                    && it.staging.buffer(place.clone()).is_ok()
            };
            it.can_post() && it.credits.buffers > 0 && (chunk == 0 || has_ring())
        };
        if !self.poll_until(has_room)? {
            return Ok(0);
        }
        self.check()?;
        if chunk == 0 { self.post(0, parts) } else { self.write_chunk(parts, place) }
            .map_err(io::Error::other)?;
        self.last_sent = Instant::now();
        self.credits.buffers -= 1;
        Ok(if chunk == 0 { bytes } else { chunk })
    }

    fn read(&mut self, into: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
        self.poll_until(|it| !it.arrivals.is_empty())?;
        let mut done = 0;
        while let Some(Arrival { buffer, unread, ring_bytes }) = self.arrivals.front_mut() {
            let bytes = match ring_bytes {
                0 => &buffer[unread.clone()],
                // SAFETY: `arrive` checked that the range lies in the ring, and the peer has no credit to write it.
                _ => unsafe {
                    std::slice::from_raw_parts(self.ring.as_ptr().add(unread.start), unread.len())
                },
            };
            let copied = copy_to_uninit(bytes, &mut into[done..]);
            (done, unread.start) = (done + copied, unread.start + copied);
            let Some(Arrival { buffer, ring_bytes, .. }) =
                unread.clone().is_empty().then(|| self.arrivals.pop_front()).flatten()
            else {
                break;
            };
            self.repost(buffer);
            self.owed.buffers += 1;
            self.owed.ring_bytes += ring_bytes;
            self.return_credits_if_due();
        }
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
        let to_end = self.ring_bytes - self.write_at;
        // A write stops at the end of the ring, unless it is small enough for a send.
        (self.ring_bytes / CHUNKS).min(if to_end > SMALL { to_end } else { usize::MAX })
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
