//! Sends pieces over a session's link, and puts those that arrive in their places.

use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::{Ordering::SeqCst, fence};

use super::STEP;
use super::pieces::Position;
use super::place::{Source, packed};
use super::region::Use;
use super::wire::{Envelope, Refusal};
use crate::base::error::garbled;
use crate::base::log::log_later;
use crate::transport::{Cursor, Direction, Link, LinkSlot, ShmLink, Sleeper, WaitSet, ZeroCopy};

/// Shorter pieces are packed into one message, since each message over TCP costs a system call.
const PACKED_BYTES: usize = 256 << 10;
/// A message through shared memory costs far less, and packing is one more copy.
const LEAST_DIRECT_LOCAL: usize = 2 << 10;
/// A piece this long is received straight into its place.
const LEAST_RECEIVED_DIRECTLY: usize = 16 << 10;
/// A transfer this long would only push other data out of the cache.
pub const LEAST_STREAMED: usize = 8 << 20;

/// A session's link, with the message that is on its way out and the one that is on its way in.
pub struct Stream {
    link: LinkSlot,
    outgoing: Option<(Envelope, Cursor)>,
    /// The outgoing payload, unless that is this range of the transfer's region.
    packed: Vec<u8>,
    direct: Option<Range<usize>>,
    /// What is left of the incoming message.
    pub incoming: Option<Envelope>,
    /// Whether anything has moved since [`end_pass`](Self::end_pass).
    has_moved: bool,
}

pub fn failed(error: impl std::fmt::Display) -> Refusal {
    log_later!(WARN, "cannot copy a transfer's bytes: {error}");
    Refusal::Failed
}

fn open(link: &mut LinkSlot) -> io::Result<&mut dyn Link> {
    link.link().ok_or_else(|| io::ErrorKind::NotConnected.into())
}

impl Stream {
    pub fn new(link: LinkSlot) -> Self {
        Self { link, outgoing: None, packed: Vec::new(), direct: None, incoming: None, has_moved: false }
    }

    /// The link, if the peer is on this host.
    pub fn local(&self) -> Option<&ShmLink> {
        if let LinkSlot::Shm(link) = &self.link { Some(link) } else { None }
    }

    pub fn is_sending(&self) -> bool {
        self.outgoing.is_some()
    }

    /// Begins a message with no data.
    pub fn start(&mut self, envelope: Envelope) {
        self.packed.clear();
        self.outgoing = Some((envelope, Cursor::default()));
    }

    /// Begins a message with the request that `encode` appends to its argument.
    pub fn start_request(&mut self, number: u64, encode: impl FnOnce(Vec<u8>) -> Vec<u8>) {
        self.packed.clear();
        self.packed = encode(std::mem::take(&mut self.packed));
        let envelope = Envelope { number, request_bytes: self.packed.len(), ..Envelope::default() };
        self.outgoing = Some((envelope, Cursor::default()));
    }

    /// Adds the next bytes of a transfer to the message that has just been begun, if they suit it. Where they end an
    /// owner's answer, and have been copied, that message also gives the outcome.
    pub fn add_data(
        &mut self,
        source: &Use,
        position: &mut Position,
        is_answer: bool,
    ) -> Result<(), Refusal> {
        let least_direct = if self.local().is_some() { LEAST_DIRECT_LOCAL } else { PACKED_BYTES };
        let Some((envelope, _)) = &mut self.outgoing else { return Ok(()) };
        let (pieces, place, _guard) = (source.pieces(), &source.region.place, source.enter()?);
        let next = pieces.at(*position);
        if place.host().is_some() && next.len >= least_direct {
            if self.packed.is_empty() {
                envelope.data_bytes = next.len.min(STEP);
                self.direct = Some(next.local..next.local + envelope.data_bytes);
                pieces.advance(position, envelope.data_bytes);
            }
            return Ok(());
        }
        let most = if place.host().is_some() { PACKED_BYTES } else { STEP };
        let bytes = (pieces.bytes - position.bytes).min(most);
        // SAFETY: the use's pieces lie in its region, and the guard lets it read them.
        unsafe { place.gather(pieces.take(position, bytes), bytes, &mut self.packed) }.map_err(failed)?;
        envelope.data_bytes = bytes;
        envelope.outcome = (is_answer && position.bytes == pieces.bytes).then_some(Ok(()));
        Ok(())
    }

    /// The outcome that the outgoing message gives.
    pub fn outcome(&self) -> Option<Result<(), Refusal>> {
        self.outgoing?.0.outcome
    }

    /// Lets go of the region that the outgoing message lies in. A message that has begun must be finished, so this
    /// copies the payload, or else puts zeroes in its place.
    pub fn detach(&mut self, source: Option<&Use>) {
        let Some(range) = self.direct.take() else { return };
        match source.and_then(|it| Some((it.enter().ok()?, it.region.place.slice(range.clone())?))) {
            // SAFETY: the range lies in one of the use's pieces, and the guard lets it read them.
            Some((_guard, bytes)) => self.packed.extend_from_slice(unsafe { &*bytes }),
            None => self.packed.resize(range.len(), 0),
        }
    }

    /// Sends more of the outgoing message, whose data is from `source`. Returns whether the link is free for the next.
    pub fn flush(&mut self, source: Option<&Use>) -> io::Result<bool> {
        let Some((envelope, _)) = self.outgoing else { return Ok(true) };
        let lent = |range| source.and_then(|it| Some((it.enter().ok()?, it.region.place.slice(range)?)));
        let lent = self.direct.clone().and_then(lent);
        if lent.is_none() {
            self.detach(None);
        }
        // SAFETY: the range lies in one of the use's pieces, and the guard lets it read them. Another transfer may be
        // writing the same bytes, but a link only copies them.
        let payload = lent.as_ref().map_or(&self.packed[..], |(_guard, bytes)| unsafe { &**bytes });
        let (link, header) = (open(&mut self.link)?, envelope.to_header());
        let cursor = &mut self.outgoing.as_mut().expect("it was there above").1;
        loop {
            let before = *cursor;
            link.send(&header, payload, ZeroCopy::Never, cursor)?;
            self.has_moved |= *cursor != before;
            if cursor.is_done(payload.len()) {
                (self.outgoing, self.direct) = (None, None);
                return Ok(true);
            } else if *cursor == before {
                return Ok(false);
            }
        }
    }

    /// The message that is arriving, which is the next if the last has been taken.
    pub fn envelope(&mut self) -> io::Result<Option<Envelope>> {
        if self.incoming.is_none()
            && let Some(header) = open(&mut self.link)?.header()?
        {
            self.incoming = Some(Envelope::from_header(header).ok_or_else(|| garbled("an unknown header"))?);
            self.has_moved = true;
        }
        Ok(self.incoming)
    }

    /// Appends what has arrived of the incoming request to `into`. Returns whether that was all of it.
    pub fn receive_request(&mut self, into: &mut Vec<u8>) -> io::Result<bool> {
        let (Some(envelope), link) = (&mut self.incoming, open(&mut self.link)?) else { return Ok(false) };
        while envelope.request_bytes > 0 {
            let view = link.peek(1, envelope.request_bytes + envelope.data_bytes)?;
            let bytes = view.bytes.min(envelope.request_bytes);
            if bytes == 0 {
                return Ok(false);
            }
            ignis_os::limits::reserve(into, bytes)?;
            // SAFETY: the view holds `bytes`, and room for them has been reserved.
            unsafe {
                view.start.copy_to_nonoverlapping(into.spare_capacity_mut().as_mut_ptr().cast(), bytes);
                into.set_len(into.len() + bytes);
            }
            link.consume(bytes)?;
            (envelope.request_bytes, self.has_moved) = (envelope.request_bytes - bytes, true);
        }
        Ok(true)
    }

    /// Puts what has arrived of the incoming data in its place, or drops it if it has none. Returns whether that was
    /// all of it. After a refusal the rest has yet to be taken.
    pub fn receive_data(
        &mut self,
        mut into: Option<(&Use, &mut Position)>,
    ) -> io::Result<Result<bool, Refusal>> {
        let (Some(envelope), link) = (&mut self.incoming, open(&mut self.link)?) else {
            return Ok(Ok(false));
        };
        while envelope.data_bytes > 0 {
            let left = envelope.data_bytes;
            let bytes = match &mut into {
                Some((into, position)) => match receive(link, left, into, position)? {
                    Ok(bytes) => bytes,
                    Err(refusal) => return Ok(Err(refusal)),
                },
                None => match link.peek(1, left)?.bytes.min(left) {
                    0 => 0,
                    bytes => link.consume(bytes).map(|()| bytes)?,
                },
            };
            if bytes == 0 {
                return Ok(Ok(false));
            }
            (envelope.data_bytes, self.has_moved) = (left - bytes, true);
        }
        Ok(Ok(true))
    }

    /// Wakes the peer if anything has moved in this pass, and returns whether anything has.
    pub fn end_pass(&mut self) -> bool {
        if self.has_moved {
            fence(SeqCst);
            self.link.wake_peer();
        }
        std::mem::take(&mut self.has_moved)
    }

    pub fn arm(&mut self, receives: bool, sleeper: &Sleeper, wait: &mut WaitSet) {
        let directions = [(Direction::Send, self.is_sending()), (Direction::Receive, receives)];
        if let Some(link) = self.link.link() {
            directions
                .into_iter()
                .filter(|it| it.1)
                .for_each(|(direction, _)| link.arm(direction, sleeper, wait));
        }
    }

    pub fn disarm(&mut self) {
        if let Some(link) = self.link.link() {
            link.disarm();
        }
    }

    pub fn shrink(&mut self) {
        if !self.is_sending() {
            self.packed = Vec::new();
        }
    }
}

/// Takes some of the `left` bytes of a message, and returns how many.
fn receive(
    link: &mut dyn Link,
    left: usize,
    into: &Use,
    position: &mut Position,
) -> io::Result<Result<usize, Refusal>> {
    let (pieces, place) = (into.pieces(), &into.region.place);
    if left > pieces.bytes - position.bytes {
        return Err(garbled("more bytes than the transfer has"));
    }
    let _guard = match into.enter() {
        Ok(guard) => guard,
        Err(refusal) => return Ok(Err(refusal)),
    };
    let (next, is_streamed) = (pieces.at(*position), pieces.bytes >= LEAST_STREAMED);
    let range = next.local..next.local + next.len.min(left);
    if let Some(room) = place.slice(range).filter(|_| next.len >= LEAST_RECEIVED_DIRECTLY) {
        // SAFETY: the range lies in one of the use's pieces, and the guard lets it write them. Another transfer may be
        // using the same bytes, but a link only copies to them, and leaves them initialised.
        let bytes = link.receive(unsafe { &mut *(room as *mut [MaybeUninit<u8>]) }, is_streamed)?;
        pieces.advance(position, bytes);
        return Ok(Ok(bytes));
    }
    let view = link.peek(1, left)?;
    let bytes = view.bytes.min(left);
    if bytes > 0 {
        // SAFETY: the view holds `bytes`, the use's pieces lie in its region, and the guard lets it write them.
        let filled =
            unsafe { place.fill(Source::Host(view.start), packed(pieces.take(position, bytes)), false) };
        if let Err(error) = filled {
            return Ok(Err(failed(error)));
        }
        link.consume(bytes)?;
    }
    Ok(Ok(bytes))
}
