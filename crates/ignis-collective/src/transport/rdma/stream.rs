//! One link's buffers, rings and credits.

use std::collections::VecDeque;
use std::io;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use ignis_rdma::{
    Access, Adapter, Buffer, Completion, CompletionQueue, MemoryRegion, Operation, QueuePair,
    QueuePairOptions, RemoteRegion, Request,
};

use super::notice::{Cargo, Credits, Notice};
use crate::transport::{Cursor, Header, View, garbled};

/// The largest payload that travels in a send.
const SMALL: usize = 8 << 10;
const BUFFER_BYTES: usize = (Notice::BYTES + SMALL).next_multiple_of(LINE);
/// Chunks start on cache lines, so none splits an element.
const LINE: usize = 64;
/// Bounce buffers that a sender has credits for.
const CREDITS: usize = 16;
/// A chunk is at most this part of the ring, so that copying and transfer overlap.
const CHUNKS: usize = 4;
/// Credits go back on their own once half the buffers or one chunk is owed. The peer cannot spend
/// them again before it has read that send, which bounds such sends; one more opens the link.
const BUFFERS: usize = CREDITS + 2 + CHUNKS + 1;
/// A write and a send for each buffer.
const SEND_DEPTH: usize = 2 * BUFFERS;

/// A closing link gives up this long after its last send, so waits for stuck peers overlap.
const LAST_WORDS: Duration = Duration::from_secs(3);

/// A send that has not been used up.
struct Arrival {
    buffer: Buffer,
    header: Option<Header>,
    /// The payload's unread bytes.
    unread: std::ops::Range<usize>,
    /// How much of the ring it holds. If none, the payload is in the buffer.
    ring_bytes: usize,
}

pub struct Stream {
    pub qp: QueuePair,
    cq: CompletionQueue,
    ring_bytes: usize,
    /// The first failure. It is reported only once what arrived before it has been used.
    failure: Option<String>,

    staging: MemoryRegion<Vec<u64>>,
    spare: Vec<Buffer>,
    pub peer_ring: RemoteRegion,
    credits: Credits,
    write_at: usize,
    in_flight: usize,
    last_sent: Instant,

    ring: MemoryRegion<Vec<u64>>,
    arrivals: VecDeque<Arrival>,
    owed: Credits,
    read_at: usize,
}

impl Stream {
    /// Registers all that the link will need, and posts its receives. `ring_bytes` is a power of two.
    pub fn new(adapter: &Adapter, ring_bytes: usize) -> ignis_rdma::Result<Self> {
        let cq = adapter.create_completion_queue(SEND_DEPTH + BUFFERS)?;
        let options =
            QueuePairOptions::default().send_depth(SEND_DEPTH).recv_depth(BUFFERS).inline_bytes(128);
        let qp = adapter.create_queue_pair(&cq, &cq, options)?;
        let staging = vec![0; (ring_bytes + 2 * BUFFERS * BUFFER_BYTES) / 8];
        let staging = adapter.register_memory(staging, Access::LOCAL)?;
        let ring = adapter.register_memory(vec![0; ring_bytes / 8], Access::REMOTE_WRITE)?;
        let starts = (ring_bytes..staging.size()).step_by(BUFFER_BYTES);
        let mut spare =
            starts.map(|start| staging.buffer(start..start + BUFFER_BYTES)).collect::<Result<Vec<_>, _>>()?;
        spare.drain(BUFFERS..).try_for_each(|buffer| qp.receive(buffer, 0))?;
        Ok(Self {
            qp,
            cq,
            ring_bytes,
            failure: None,
            staging,
            spare,
            peer_ring: RemoteRegion::new(0, 0, 0),
            credits: Credits { buffers: CREDITS, ring_bytes },
            write_at: 0,
            in_flight: 0,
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

    /// On iWARP the end that dialled must send first.
    pub fn speak_first(&mut self) -> ignis_rdma::Result<()> {
        self.post(Cargo::Nothing, &[])
    }

    pub fn send(&mut self, header: &Header, payload: &[u8], cursor: &mut Cursor) -> io::Result<()> {
        let (rest, is_small) = (&payload[cursor.bytes..], payload.len() <= SMALL);
        let chunk = rest.len().min(self.ring_bytes / CHUNKS).min(self.ring_bytes - self.write_at);
        let ring_bytes = if is_small { 0 } else { chunk.next_multiple_of(LINE) };
        let place = self.write_at..self.write_at + chunk;
        let has_room = |it: &Self| {
            // The peer's credit may overtake the completion of the last write from this place.
            let has_ring = || it.credits.ring_bytes >= ring_bytes && it.staging.buffer(place.clone()).is_ok();
            it.can_post() && it.credits.buffers > 0 && (is_small || has_ring())
        };
        if !self.poll_until(has_room)? {
            return Ok(());
        }
        self.check()?;
        if is_small {
            self.post(Cargo::Small(*header), payload).map_err(io::Error::other)?;
        } else {
            let mut staged = self.staging.buffer(place.clone()).map_err(io::Error::other)?;
            staged.copy_from_slice(&rest[..chunk]);
            let to = self.peer_ring.slice(place).map_err(io::Error::other)?;
            self.qp.write(staged, to, 0).map_err(|refused| io::Error::other(refused.error))?;
            self.in_flight += 1;
            self.write_at = (self.write_at + ring_bytes) % self.ring_bytes;
            let cargo = if cursor.begun { Cargo::Next(chunk) } else { Cargo::First(*header, chunk) };
            self.post(cargo, &[]).map_err(io::Error::other)?;
        }
        self.last_sent = Instant::now();
        self.credits.buffers -= 1;
        self.credits.ring_bytes -= ring_bytes;
        *cursor = Cursor::at(cursor.bytes + if is_small { payload.len() } else { chunk });
        Ok(())
    }

    pub fn header(&mut self) -> io::Result<Option<Header>> {
        if !self.poll_until(|it| !it.arrivals.is_empty())? {
            return Ok(None);
        }
        let header =
            self.arrivals[0].header.take().ok_or_else(|| garbled("more payload than it announced"))?;
        self.release(0);
        Ok(Some(header))
    }

    pub fn borrow(&mut self, least: usize, left: usize) -> io::Result<View> {
        if !self.poll_until(|it| !it.arrivals.is_empty())? {
            return Ok(View::NOTHING);
        }
        let Arrival { buffer, header, unread, ring_bytes } = &self.arrivals[0];
        if header.is_some() || unread.len() < least {
            return Err(garbled("less payload than it announced"));
        }
        let base = if *ring_bytes > 0 { self.ring.as_ptr().cast_const() } else { buffer.as_ptr() };
        Ok(View { start: base.wrapping_add(unread.start), bytes: unread.len().min(left) })
    }

    pub fn release(&mut self, bytes: usize) {
        let Some(arrival) = self.arrivals.front_mut() else { return };
        arrival.unread.start += bytes;
        if arrival.unread.is_empty()
            && let Some(Arrival { buffer, ring_bytes, .. }) = self.arrivals.pop_front()
        {
            self.repost(buffer);
            self.owed.buffers += 1;
            self.owed.ring_bytes += ring_bytes;
            self.repay();
        }
    }

    /// Has `waker` woken by whatever completes next.
    pub fn wake_on_news(&mut self, waker: &Waker) {
        while let Poll::Ready(completion) = self.cq.poll_next(&mut Context::from_waker(waker)) {
            if !self.take(completion) {
                break;
            }
        }
    }

    /// Waits until the peer's adapter has all that was sent.
    pub fn deliver(&mut self) {
        while self.in_flight > 0 && self.failure.is_none() {
            self.take(self.cq.wait(LAST_WORDS.saturating_sub(self.last_sent.elapsed())));
        }
    }

    fn can_post(&self) -> bool {
        !self.spare.is_empty() && self.in_flight + 2 <= SEND_DEPTH
    }

    /// Sends a notice, and with it all credits that are owed. Needs `can_post`.
    fn post(&mut self, cargo: Cargo, payload: &[u8]) -> ignis_rdma::Result<()> {
        let mut buffer = self.spare.pop().expect("the caller has checked");
        buffer.set_len(Notice::BYTES + payload.len())?;
        Notice { cargo, credits: std::mem::take(&mut self.owed) }.write(&mut buffer);
        buffer[Notice::BYTES..].copy_from_slice(payload);
        if buffer.len() <= self.qp.inline_bytes() {
            self.qp.post(Request::send_inline(&buffer))?;
            self.spare.push(buffer);
        } else {
            self.qp.send(buffer, 0)?;
        }
        self.in_flight += 1;
        Ok(())
    }

    fn repay(&mut self) {
        let is_due = self.owed.buffers >= CREDITS / 2 || self.owed.ring_bytes >= self.ring_bytes / CHUNKS;
        if is_due && self.can_post() {
            // If the connection has ended, its receives will say so.
            let _ = self.post(Cargo::Nothing, &[]);
        }
    }

    fn repost(&mut self, buffer: Buffer) {
        if let Err(refused) = self.qp.receive(buffer, 0) {
            self.failure.get_or_insert_with(|| refused.to_string());
        }
    }

    fn check(&self) -> io::Result<()> {
        self.failure
            .clone()
            .map_or(Ok(()), |failure| Err(io::Error::other(format!("its RDMA connection ended: {failure}"))))
    }

    /// Takes no more completions than needed: on `soft`, a poll that finds none is a system call.
    fn poll_until(&mut self, ready: impl Fn(&Self) -> bool) -> io::Result<bool> {
        while !ready(self) {
            if !self.poll() {
                return self.check().map(|()| false);
            }
        }
        Ok(true)
    }

    fn poll(&mut self) -> bool {
        self.cq.poll().transpose().is_some_and(|completion| self.take(completion))
    }

    /// Returns whether it was a completion.
    fn take(&mut self, completion: ignis_rdma::Result<Completion>) -> bool {
        let was_one = completion.is_ok();
        if let Err(error) = completion.map_err(io::Error::other).and_then(|completion| self.book(completion))
        {
            self.failure.get_or_insert_with(|| error.to_string());
            self.qp.disconnect();
        }
        was_one
    }

    fn book(&mut self, completion: Completion) -> io::Result<()> {
        let (operation, bytes) = (completion.operation(), completion.result().map_err(io::Error::other)?);
        match (operation, completion.into_buffer()) {
            (Operation::Receive, Some(buffer)) => self.arrive(buffer, bytes)?,
            (Operation::Send | Operation::Write, buffer) => {
                self.spare.extend(buffer.filter(|_| operation == Operation::Send));
                self.in_flight -= 1;
                self.repay();
            }
            _ => return Err(garbled("an operation that links do not use")),
        }
        Ok(())
    }

    fn arrive(&mut self, buffer: Buffer, bytes: usize) -> io::Result<()> {
        let Notice { cargo, credits } =
            Notice::read(&buffer[..bytes]).ok_or_else(|| garbled("an unknown notice"))?;
        self.credits.buffers += credits.buffers;
        self.credits.ring_bytes += credits.ring_bytes;
        if self.credits.buffers > CREDITS || self.credits.ring_bytes > self.ring_bytes {
            return Err(garbled("credits that it did not owe"));
        }
        let (header, chunk) = match cargo {
            Cargo::Nothing => {
                self.repost(buffer);
                return Ok(());
            }
            Cargo::Small(header) => (Some(header), None),
            Cargo::First(header, chunk) => (Some(header), Some(chunk)),
            Cargo::Next(chunk) => (None, Some(chunk)),
        };
        let (unread, ring_bytes) = match chunk {
            None => (Notice::BYTES..bytes, 0),
            Some(chunk) if (1..=self.ring_bytes - self.read_at).contains(&chunk) => {
                (self.read_at..self.read_at + chunk, chunk.next_multiple_of(LINE))
            }
            Some(_) => return Err(garbled("a chunk outside its ring")),
        };
        self.read_at = (self.read_at + ring_bytes) % self.ring_bytes;
        self.arrivals.push_back(Arrival { buffer, header, unread, ring_bytes });
        Ok(())
    }
}
