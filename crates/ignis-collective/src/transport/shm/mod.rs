//! Messages through shared memory.
//!
//! A payload travels in the frame itself, in chunks through a tray or the ring, or as a *loan*: the reader maps
//! the sender's buffer, or has the kernel copy from it. A reader that cannot take a loan refuses it,
//! and the sender carries on through the ring. So the first loan is also the probe.
//!
//! A message may take many frames, and a loan may turn into chunks until it is repaid. So whichever way a
//! message goes, it waits until the one before it is done.

mod adaptive_copy;
mod double_buffer;
mod regions;
mod ring;
mod segment;
mod short;
#[cfg(test)]
mod tests;

use std::io;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use ignis_os::doorbell::Doorbell;
use ignis_os::local::{self, Parcel};
use ignis_os::process::{Fingerprint, Process};
use ignis_os::shared::Region;
use ignis_os::socket::Socket;

use self::adaptive_copy::AdaptiveCopy;
pub(super) use self::double_buffer::Tray;
use self::double_buffer::Trays;
use self::ring::{Frame, Reader, Writer};
use self::segment::Segment;
use super::{Carrier, Cursor, Header, View, ZeroCopy, garbled, receive_by_borrowing};

// A frame's label is one of these, and above it the length of an inline payload or a chunk.
// Its first three words are the message's header, and the other four its body.
/// The body is the payload.
const INLINE: u32 = 0;
/// The body is an offset in the ring, or the mark of a tray.
const CHUNK: u32 = 1;
/// The body is a length and an address in the sender's process.
const PULL: u32 = 2;
/// The body is a length, an offset, a slot and a count of parcels.
const MAP: u32 = 3;
const KIND_BITS: u32 = 2;

const INLINE_BYTES: usize = 32;
/// A loan costs a reply. Below these sizes, copying twice costs less.
const LEAST_MAPPED: usize = 16 << 10;
pub const LEAST_PULLED: usize = 32 << 10;
/// How much of a loan is taken at a time, so that other work goes on meanwhile.
const MAP_STEP: usize = 256 << 10;
const PULL_STEP: usize = 1 << 20;
/// A pipeline is cut no finer than this.
pub const LEAST_CHUNK: usize = 8 << 10;
/// The most that one frame carries through a tray or a ring.
#[inline]
pub fn chunk_bytes(ring_bytes: usize) -> usize {
    /// So that a tray stays in a core's own cache.
    const LONGEST: usize = 128 << 10;
    (ring_bytes / 4).min(LONGEST)
}

/// A link that has sent its own half, and waits for the peer's.
pub struct Opening {
    socket: Socket,
    peer: Process,
    outgoing: Segment,
}

impl Opening {
    pub fn begin(socket: Socket, process: u32, doorbell: &Doorbell, ring_bytes: usize) -> io::Result<Self> {
        let peer = local::peer(&socket, process)?;
        let (handle, outgoing) = Segment::create(ring_bytes)?;
        let (fingerprint, value) = (&outgoing.control().owner.fingerprint, getrandom::u64()?);
        fingerprint.store(value, Release);
        local::send_parcel(
            &socket,
            &peer,
            [fingerprint.as_ptr() as u64, value],
            &[&handle, doorbell.handle()],
        )?;
        Ok(Self { socket, peer, outgoing })
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    pub fn receive_offer(&self) -> io::Result<Option<Parcel>> {
        local::receive_parcel(&self.socket)
    }

    pub fn finish(self, offer: Parcel) -> io::Result<Shm> {
        let Self { socket, peer, outgoing } = self;
        let [segment, doorbell] =
            offer.handles.try_into().map_err(|_| garbled("the wrong number of handles"))?;
        Ok(Shm {
            incoming: Segment::open(&segment, outgoing.ring_bytes())?,
            writer: Writer::new(outgoing.ring_bytes()),
            outgoing,
            trays: Trays::new(),
            is_sending: false,
            filler: AdaptiveCopy::default(),
            reader: Reader::default(),
            frame: Frame::default(),
            left: 0,
            position: 0,
            arriving_tray: None,
            repaid: 0,
            loan: None,
            refused: 0,
            peer_doorbell: Doorbell::from_handle(doorbell),
            fingerprint: Fingerprint { address: offer.words[0], value: offer.words[1] },
            given: regions::Given::default(),
            taken: regions::Taken::default(),
            socket,
            peer,
        })
    }
}

pub struct Shm {
    outgoing: Segment,
    writer: Writer,
    trays: Trays,
    /// Whether a message has begun and is not done. No other may begin meanwhile.
    is_sending: bool,
    filler: AdaptiveCopy,
    /// While a payload is lent: its kind, and what had been repaid before it.
    loan: Option<(u32, u64)>,
    refused: u64,
    given: regions::Given,

    incoming: Segment,
    reader: Reader,
    /// The frame being read, the bytes of it that are left, and how many came before them.
    frame: Frame,
    left: usize,
    position: usize,
    /// The tray that the frame lies in. It joins `trays` once it has been read, unless an answer has taken it.
    arriving_tray: Option<Tray>,
    repaid: u64,
    taken: regions::Taken,

    socket: Socket,
    peer: Process,
    peer_doorbell: Doorbell,
    fingerprint: Fingerprint,
}

fn frame(kind: u32, len: usize, header: &Header, body: [u64; 4]) -> Frame {
    let ([a, b, c], [d, e, f, g]) = (*header, body);
    Frame { label: kind | (len as u32) << KIND_BITS, words: [a, b, c, d, e, f, g] }
}

impl Shm {
    #[inline]
    fn send_inline(&mut self, header: &Header, payload: &[u8], cursor: &mut Cursor) {
        let ring = &self.outgoing.control().ring;
        if self.writer.reserve(ring, 0).is_some() {
            let mut body = [[0; 8]; 4];
            body.as_flattened_mut()[..payload.len()].copy_from_slice(payload);
            self.writer.publish(ring, frame(INLINE, payload.len(), header, body.map(u64::from_ne_bytes)));
            *cursor = Cursor::at(payload.len());
        }
    }

    #[inline]
    fn send_chunk(&mut self, header: &Header, payload: &[u8], zero_copy: ZeroCopy, cursor: &mut Cursor) {
        let pieces = if matches!(zero_copy, ZeroCopy::Pipelined | ZeroCopy::Preferred) { 4 } else { 1 };
        let step = (payload.len() / pieces)
            .next_power_of_two()
            .max(LEAST_CHUNK)
            .min(chunk_bytes(self.outgoing.ring_bytes()));
        let chunk = &payload[cursor.bytes..payload.len().min(cursor.bytes + step)];
        // SAFETY: it is a slice.
        let Some(place) = (unsafe { self.put_chunk(chunk.as_ptr(), chunk.len()) }) else { return };
        self.writer
            .publish(&self.outgoing.control().ring, frame(CHUNK, chunk.len(), header, [place, 0, 0, 0]));
        *cursor = Cursor::at(cursor.bytes + chunk.len());
    }

    /// If what is being read is all of `bytes` and lies in a tray, gives that tray to a later send of as many
    /// bytes, whose cursor is `answer`, and returns where to write its payload. Other sends are not affected.
    /// The payload replaces the bytes being read, which must then be released at once.
    #[inline]
    pub fn answer_in_place(&mut self, bytes: usize, answer: &mut Cursor) -> Option<*mut u8> {
        debug_assert_eq!(*answer, Cursor::default());
        let tray = self.arriving_tray.filter(|_| self.position == 0 && self.left == bytes)?;
        let start = self.tray(tray, bytes)?;
        answer.tray = self.arriving_tray.take();
        Some(start)
    }

    fn send_answer(&mut self, header: &Header, bytes: usize, tray: Tray, cursor: &mut Cursor) {
        let ring = &self.outgoing.control().ring;
        if self.writer.reserve(ring, 0).is_some() {
            self.writer.publish(ring, frame(CHUNK, bytes, header, [tray.mark(), 0, 0, 0]));
            *cursor = Cursor::at(bytes);
        }
    }

    /// Reserves a frame, and copies a chunk to where the peer will find it. Returns that place, if there is room.
    ///
    /// # Safety
    /// `chunk` is valid for `bytes`.
    #[inline]
    unsafe fn put_chunk(&mut self, chunk: *const u8, bytes: usize) -> Option<u64> {
        let ring = &self.outgoing.control().ring;
        let offset = self.writer.reserve(ring, if self.trays.is_empty() { bytes } else { 0 })?;
        // SAFETY: the range lies inside a segment, and the peer has finished with it.
        unsafe {
            if let Some(tray) = self.trays.take() {
                ignis_reduce::copy(chunk, self.tray(tray, bytes).expect("a chunk fits a tray"), bytes, false);
                return Some(tray.mark());
            }
            self.filler.copy(
                chunk,
                self.outgoing.bytes(offset, bytes).expect("a chunk fits the ring"),
                bytes,
            );
        }
        Some(offset as u64)
    }

    #[inline]
    fn tray(&self, tray: Tray, bytes: usize) -> Option<*mut u8> {
        if tray == Tray::Outgoing { self.outgoing.tray(bytes) } else { self.incoming.tray(bytes) }
    }

    /// The chunk at the place that the peer named, if it lies inside a segment.
    #[inline]
    fn find_chunk(&self, place: u64, bytes: usize) -> Option<*const u8> {
        let start = match Tray::marked(place) {
            Some(tray) => self.tray(tray, bytes),
            None => self.incoming.bytes(place as usize, bytes),
        };
        start.map(<*mut u8>::cast_const)
    }

    /// The kind and body of a loan of `payload`, if it is worth one and the peer may take it.
    fn terms(&mut self, payload: &[u8], zero_copy: ZeroCopy) -> Option<(u32, [u64; 4])> {
        let (len, address, allows) =
            (payload.len() as u64, payload.as_ptr().addr(), |kind: u32| self.refused >> kind & 1 == 0);
        if let Some(region) = Region::containing(payload.as_ptr(), payload.len()).filter(|_| allows(MAP)) {
            let [slot, parcels] = self.given.share(&region, &self.socket, &self.peer).ok()?;
            return Some((MAP, [len, (address - region.mapping().start().addr()) as u64, slot, parcels]));
        }
        let ring_bytes = self.outgoing.ring_bytes();
        // Two copies through the ring beat the kernel's one, which pins every page, unless the ring is small.
        let gains = match zero_copy {
            ZeroCopy::Never | ZeroCopy::Mapped => false,
            ZeroCopy::Any | ZeroCopy::Pipelined => {
                chunk_bytes(ring_bytes) < LEAST_PULLED && payload.len() > 2 * ring_bytes
            }
            ZeroCopy::Preferred => true,
        };
        (gains && payload.len() >= LEAST_PULLED && allows(PULL))
            .then_some((PULL, [len, address as u64, 0, 0]))
    }

    fn send_large(&mut self, header: &Header, payload: &[u8], zero_copy: ZeroCopy, cursor: &mut Cursor) {
        if let Some((kind, before)) = self.loan {
            let control = self.outgoing.control();
            self.refused = control.refused.load(Acquire);
            cursor.bytes = (control.repaid.load(Acquire).wrapping_sub(before) as usize).min(payload.len());
            if cursor.bytes == payload.len() {
                self.loan = None;
            } else if self.refused >> kind & 1 == 1 {
                self.loan = None;
                self.send_chunk(header, payload, zero_copy, cursor);
            }
        } else if let Some((kind, body)) = (!cursor.begun).then(|| self.terms(payload, zero_copy)).flatten() {
            let control = self.outgoing.control();
            if self.writer.reserve(&control.ring, 0).is_some() {
                self.loan = Some((kind, control.repaid.load(Relaxed)));
                self.writer.publish(&control.ring, frame(kind, 0, header, body));
                cursor.begun = true;
            }
        } else {
            self.send_chunk(header, payload, zero_copy, cursor);
        }
    }

    #[inline]
    fn kind(&self) -> u32 {
        self.frame.label & ((1 << KIND_BITS) - 1)
    }

    /// Moves on to the next frame, if it has arrived.
    #[inline]
    fn next_frame(&mut self) -> bool {
        let Some(frame) = self.reader.peek(&self.incoming.control().ring) else { return false };
        (self.frame, self.position) = (frame, 0);
        self.left =
            if self.kind() >= PULL { frame.words[3] as usize } else { (frame.label >> KIND_BITS) as usize };
        self.arriving_tray = Tray::marked(frame.words[3]).filter(|_| self.kind() == CHUNK);
        if self.left == 0 {
            self.reader.consume(&self.incoming.control().ring);
        }
        true
    }

    #[cold]
    fn refuse_loan(&mut self) {
        let control = self.incoming.control();
        control.refused.fetch_or(1 << self.kind(), Release);
        self.left = 0;
        self.reader.consume(&control.ring);
        self.peer_doorbell.ring();
    }

    fn borrow_mapped(&mut self) -> io::Result<View> {
        let [.., len, offset, slot, parcels] = self.frame.words;
        if !self.taken.catch_up(parcels, &self.socket)? {
            return Ok(View::NOTHING);
        }
        let Some(start) = self.taken.find(slot, offset, len) else {
            tracing::info!("cannot map a peer's shared buffer, so it will be copied through the ring");
            self.refuse_loan();
            return Ok(View::NOTHING);
        };
        Ok(View { start: start.wrapping_add(self.position), bytes: self.left.min(MAP_STEP) })
    }

    fn pull(&mut self, into: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
        let bytes = into.len().min(self.left).min(PULL_STEP);
        let address = self.frame.words[4].wrapping_add(self.position as u64);
        if let Err(error) = self.peer.read(address, &mut into[..bytes], self.fingerprint) {
            tracing::info!(
                "cannot read a peer's memory ({error}), so large messages will be copied through the ring"
            );
            self.refuse_loan();
            return Ok(0);
        }
        self.release(bytes).map(|()| bytes)
    }

    fn repay(&mut self, bytes: usize) -> io::Result<()> {
        let control = self.incoming.control();
        // The owner withdraws before it changes the memory, so any change that was read shows here.
        fence(Acquire);
        if control.owner.withdrawn.load(Relaxed) {
            return Err(io::Error::other("it gave up its call while its buffer was being read"));
        }
        self.repaid += bytes as u64;
        control.repaid.store(self.repaid, Release);
        Ok(())
    }
}

impl Carrier for Shm {
    #[inline]
    fn send(
        &mut self,
        header: &Header,
        payload: &[u8],
        zero_copy: ZeroCopy,
        cursor: &mut Cursor,
    ) -> io::Result<()> {
        if self.is_sending && !cursor.begun {
            return Ok(());
        }
        if let Some(tray) = cursor.tray {
            self.send_answer(header, payload.len(), tray, cursor);
        } else if payload.len() <= INLINE_BYTES {
            self.send_inline(header, payload, cursor);
        } else if payload.len() < LEAST_MAPPED || zero_copy == ZeroCopy::Never {
            self.send_chunk(header, payload, zero_copy, cursor);
        } else {
            self.send_large(header, payload, zero_copy, cursor);
        }
        self.is_sending = cursor.begun && cursor.bytes < payload.len();
        Ok(())
    }

    #[inline]
    fn header(&mut self) -> io::Result<Option<Header>> {
        if self.left > 0 {
            return Err(garbled("more than its header promised"));
        }
        Ok(self.next_frame().then(|| std::array::from_fn(|index| self.frame.words[index])))
    }

    #[inline]
    fn borrow(&mut self, least: usize, _left: usize) -> io::Result<View> {
        if self.left == 0 && !self.next_frame() {
            return Ok(View::NOTHING);
        }
        let start = match self.kind() {
            _ if self.left < least => None,
            INLINE => (self.position + self.left <= INLINE_BYTES)
                .then_some(self.frame.words[3..].as_ptr().cast::<u8>()),
            CHUNK => self.find_chunk(self.frame.words[3], self.position + self.left),
            MAP => return self.borrow_mapped(),
            _ => None,
        };
        let start = start.ok_or_else(|| garbled("a frame that does not fit its message"))?;
        Ok(View { start: start.wrapping_add(self.position), bytes: self.left })
    }

    #[inline]
    fn release(&mut self, bytes: usize) -> io::Result<()> {
        if self.kind() >= PULL {
            self.repay(bytes)?;
        }
        self.position += bytes;
        self.left -= bytes;
        if self.left == 0 {
            if let Some(tray) = self.arriving_tray.take() {
                self.trays.keep(tray);
            }
            self.reader.consume(&self.incoming.control().ring);
        }
        Ok(())
    }

    #[inline]
    fn receive(&mut self, into: &mut [MaybeUninit<u8>], streamed: bool) -> io::Result<usize> {
        if self.left > 0 && self.kind() == PULL {
            self.pull(into)
        } else {
            receive_by_borrowing(self, into, streamed)
        }
    }

    fn set_asleep(&mut self, asleep: bool) {
        self.outgoing.control().ring.set_asleep(asleep);
    }

    #[inline]
    fn wake_peer(&mut self) {
        if self.incoming.control().ring.take_sleeper() {
            self.peer_doorbell.ring();
        }
    }

    fn withdraw(&mut self) {
        if self.loan.take().is_some() {
            self.outgoing.control().owner.withdrawn.store(true, Relaxed);
            fence(SeqCst);
        }
    }
}

impl Drop for Shm {
    fn drop(&mut self) {
        self.withdraw();
    }
}
