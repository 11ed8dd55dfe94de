//! One path of a stream, with what is halfway into it and out of it.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use ignis_os::socket::Socket;
use smallvec::SmallVec;

use super::BULK;
use super::rate::{FIRST_GUESS, Rate};
use super::segment::{Header, LONGEST_HEADER, Segment, SparePool};
use crate::transport::stream::{Stream, as_uninit, copy_to_uninit};

/// Read along with a header, so that a small segment takes one system call.
const READ_AHEAD: usize = (8 << 10) + LONGEST_HEADER;
const SHORT: usize = 2 << 10;
const UNSENT_SECONDS: f64 = 0.002;

pub struct Path {
    /// The same at both ends.
    pub id: u64,
    pub stream: Box<dyn Stream>,
    pub socket: Option<Arc<Socket>>,
    /// The address of the other end.
    pub far: Option<IpAddr>,
    /// Whether both ends are sockets of one Linux kernel. Bytes that it has acknowledged can be read even after a
    /// reset, so the sender need not copy them.
    pub shares_kernel: bool,
    /// How many of the written bytes are safe in that way, and where the last abandoned loan ends.
    pub safe_until: u64,
    pub abandoned_until: u64,

    /// The bytes that `stream` has taken, headers included.
    pub written: u64,
    /// The segment that `stream` has not taken whole: its header, and how much of the two is written.
    outgoing: Option<(Header, Segment, usize)>,
    /// Whether the latest segment was sent before, on another path.
    pub is_resending: bool,
    /// Where the last of such segments ends, until that is acknowledged. They lie behind later ones in `unacknowledged`.
    resent_until: u64,
    /// Whether `stream` ever holds bytes back that it has taken, and whether it may do so now.
    pub may_hold: bool,
    is_holding: bool,
    /// The segments that it is relied on for, each with the value of `written` at its end.
    pub unacknowledged: VecDeque<(Segment, u64)>,
    /// The buffer of a short segment that has been acknowledged. Using it again spares the allocator.
    recycled: Option<Arc<Vec<u8>>>,
    /// The value of `written` at the end of the latest segment.
    pub assigned: u64,
    /// How many written bytes had reached the peer's host when that was last asked.
    pub delivered: u64,
    /// Whether bulk was queued then, and the peer had room for it.
    pub was_busy: bool,
    pub rate: Rate,
    unsent_limit: usize,
    /// Whether its segments have gone on other paths, and it has not caught up since.
    pub is_overtaken: bool,
    /// `written` when the peer was last asked what it has read.
    pub asked: u64,
    /// Since when the peer has waited for its bytes, with how many the peer had read and its host had taken by then.
    pub stall: Option<(Instant, [u64; 2])>,

    /// The bytes that `stream` has given.
    pub read: u64,
    buffer: Box<[u8]>,
    unread: Range<usize>,
    /// The offsets of what remains of the segment that is being read.
    pub incoming: Range<u64>,
    /// Whether the last read found fewer bytes than it asked for, so that another would find none.
    pub is_dry: bool,
}

impl Path {
    pub fn new(id: u64, stream: Box<dyn Stream>, socket: Option<Arc<Socket>>) -> Self {
        Self {
            id,
            stream,
            far: socket.as_ref().and_then(|socket| socket.peer_address()).map(|address| address.ip()),
            socket,
            shares_kernel: false,
            safe_until: 0,
            abandoned_until: 0,
            written: 0,
            outgoing: None,
            is_resending: false,
            resent_until: 0,
            may_hold: false,
            is_holding: false,
            recycled: None,
            unacknowledged: VecDeque::new(),
            assigned: 0,
            delivered: 0,
            was_busy: false,
            rate: Rate::guess(FIRST_GUESS),
            unsent_limit: 0,
            is_overtaken: false,
            asked: 0,
            stall: None,
            read: 0,
            buffer: vec![0; READ_AHEAD].into(),
            unread: 0..0,
            incoming: 0..0,
            is_dry: false,
        }
    }

    /// Whether it must write more before it can take another segment.
    pub fn is_busy(&self) -> bool {
        self.outgoing.is_some() || self.is_holding
    }

    /// The offset of a segment that it is relied on for and has not written whole.
    pub fn waits_from(&self) -> Option<u64> {
        let latest = self.unacknowledged.back().filter(|(_, end)| self.is_busy() && *end == self.assigned);
        latest.map(|(segment, _)| segment.start)
    }

    /// The bytes that it has been given and is not known to have delivered.
    pub fn queued(&self) -> u64 {
        self.assigned - self.delivered
    }

    /// In how many seconds it would have delivered its queue and so many more bytes.
    pub fn time_for(&self, bytes: u64) -> f64 {
        (self.queued() + bytes) as f64 / self.rate.get()
    }

    /// Keeps only a few milliseconds' worth waiting in the socket. A segment is then bound to its path late, when the
    /// estimates are fresh, and the paths run out together.
    pub fn limit_unsent(&mut self) {
        let bytes =
            ((self.rate.get() * UNSENT_SECONDS) as usize).clamp(4 * BULK, 16 << 20).next_power_of_two();
        if let Some(socket) = self.socket.as_ref().filter(|_| bytes != self.unsent_limit) {
            socket.limit_unsent(bytes);
            self.unsent_limit = bytes;
        }
    }

    /// Asks the system how far the written bytes have got.
    pub fn refresh_delivered(&mut self) {
        let Some(socket) = self.socket.as_deref() else { return self.delivered = self.written };
        // The stream also counts what it holds back, but does not trust the figure that Windows gives.
        let missing = self.stream.unacknowledged().or_else(|| Some(Socket::unacknowledged(socket)? as u64));
        self.delivered = self.delivered.max(self.written.saturating_sub(missing.unwrap_or(0)));
    }

    /// Writes as much of a new segment as fits, and returns how much that was. [`keep`](Self::keep) must follow.
    pub fn begin<'a>(&mut self, header: &Header, parts: impl Iterator<Item = &'a [u8]>) -> io::Result<usize> {
        let encoded = header.encode();
        let mut all = SmallVec::<[_; 4]>::from_iter([IoSlice::new(&encoded[..header.bytes()])]);
        parts.for_each(|part| all.push(IoSlice::new(part)));
        self.stream.write(&all)
    }

    /// How many of the written bytes before `end` are not safe from a reset.
    pub fn unsafe_before(&mut self, end: u64) -> u64 {
        if end > self.safe_until
            && let Some(missing) = self.socket.as_deref().and_then(Socket::unacknowledged)
        {
            self.safe_until = self.safe_until.max(self.written.saturating_sub(missing as u64));
        }
        end.saturating_sub(self.safe_until)
    }

    /// Frees the segments that need no copy any more, now that the peer has read so much of the stream.
    pub fn release(&mut self, received: u64, spare: &SparePool) {
        if self.resent_until > 0 {
            self.unacknowledged.retain(|(segment, _)| segment.end() > received);
            self.resent_until = if received >= self.resent_until { 0 } else { self.resent_until };
        }
        while let Some((segment, end)) = self.unacknowledged.front()
            && (segment.end() <= received || *end <= self.safe_until)
        {
            match self.unacknowledged.pop_front().map(|(segment, _)| segment.bytes) {
                Some(bytes) if bytes.capacity() <= SHORT && Arc::strong_count(&bytes) == 1 => {
                    self.recycled = Some(bytes)
                }
                bytes => spare.give_back(bytes.and_then(Arc::into_inner).unwrap_or_default()),
            }
        }
    }

    /// An empty buffer with room for `bytes`, which nothing shares.
    pub fn buffer_for(&mut self, bytes: usize, spare: &SparePool) -> io::Result<Arc<Vec<u8>>> {
        match self
            .recycled
            .take_if(|_| bytes <= SHORT)
            .filter(|it| (bytes..=4 * bytes).contains(&it.capacity()))
        {
            Some(mut buffer) => {
                Arc::make_mut(&mut buffer).clear();
                Ok(buffer)
            }
            None => spare.take(bytes).map(Arc::new),
        }
    }

    /// Takes on a segment of which `written` bytes, header included, are written already. `segment` lacks
    /// any that are lent.
    pub fn keep(&mut self, header: Header, segment: Segment, written: usize) {
        let (total, left_out) =
            (header.bytes() + header.length as usize, (segment.start - header.start) as usize);
        (self.written, self.assigned) = (self.written + written as u64, self.assigned + total as u64);
        self.outgoing = (written < total).then(|| (header, segment.clone(), written - left_out));
        if !segment.bytes.is_empty() {
            self.unacknowledged.push_back((segment, self.assigned));
        }
        (self.is_holding, self.is_resending) = (self.may_hold, false);
    }

    /// Takes on a segment that another path was relied on for.
    pub fn resend(&mut self, header: Header, segment: Segment) {
        self.resent_until = self.resent_until.max(segment.end());
        self.keep(header, segment, 0);
        self.is_resending = true;
    }

    /// Writes more of the segment that is halfway.
    pub fn push(&mut self) -> io::Result<()> {
        // Windows reports room only after a write has found none, so a short write does not end the loop.
        while let Some((header, segment, done)) = &mut self.outgoing {
            let encoded = header.encode();
            let mut parts = [&encoded[..header.bytes()], &segment.bytes[..]].map(IoSlice::new);
            let mut rest = &mut parts[..];
            IoSlice::advance_slices(&mut rest, *done);
            let written = self.stream.write(rest)?;
            (self.written, *done) = (self.written + written as u64, *done + written);
            if written == 0 {
                break;
            } else if self.written == self.assigned {
                self.outgoing = None;
            }
        }
        if self.is_holding {
            self.is_holding = self.stream.flush()? > 0 || self.outgoing.is_some();
        }
        Ok(())
    }

    /// Reads ahead. Returns whether anything came.
    fn fill(&mut self) -> io::Result<bool> {
        if self.is_dry {
            return Ok(false);
        }
        if !self.unread.is_empty() {
            self.buffer.copy_within(self.unread.clone(), 0);
        }
        self.unread = 0..self.unread.len();
        // SAFETY: a stream writes only initialised bytes.
        let got = self.stream.read(unsafe { as_uninit(&mut self.buffer[self.unread.end..]) })?;
        (self.read, self.unread.end) = (self.read + got as u64, self.unread.end + got);
        self.is_dry = self.unread.end < READ_AHEAD;
        Ok(got > 0)
    }

    /// Whether it can give a header or a segment's bytes without reading.
    pub fn holds_input(&self) -> bool {
        match self.incoming.is_empty() {
            true => Header::decode(&self.buffer[self.unread.clone()]).is_some(),
            false => !self.unread.is_empty(),
        }
    }

    /// Whether any input waits to be taken, here or in the system.
    pub fn has_input(&mut self) -> io::Result<bool> {
        self.is_dry = false;
        Ok(self.holds_input() || self.fill()? && self.holds_input())
    }

    /// The next segment's header, once the last segment has been read.
    pub fn header(&mut self) -> io::Result<Option<Header>> {
        if !self.holds_input() {
            self.fill()?;
        }
        let header = Header::decode(&self.buffer[self.unread.clone()]);
        self.unread.start += header.map_or(0, |header| header.bytes());
        Ok(header)
    }

    /// Fills the start of `into` with more of the current segment. It writes only initialised bytes.
    pub fn take(&mut self, into: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
        let wanted = into.len().min((self.incoming.end - self.incoming.start) as usize);
        let got = if self.unread.is_empty() && wanted >= READ_AHEAD / 2 {
            let got = if self.is_dry { 0 } else { self.stream.read(&mut into[..wanted])? };
            (self.read, self.is_dry) = (self.read + got as u64, got < wanted);
            got
        } else {
            if self.unread.is_empty() {
                self.fill()?;
            }
            let got = copy_to_uninit(&self.buffer[self.unread.clone()], &mut into[..wanted]);
            self.unread.start += got;
            got
        };
        self.incoming.start += got as u64;
        Ok(got)
    }

    /// Drops up to `most` bytes of the current segment. Returns whether there were any.
    #[inline(never)]
    pub fn skip(&mut self, most: u64) -> io::Result<bool> {
        let mut nowhere = [MaybeUninit::uninit(); 32 << 10];
        let bytes = most.min(nowhere.len() as u64) as usize;
        Ok(self.take(&mut nowhere[..bytes])? > 0)
    }

    /// Appends up to `most` bytes of the current segment to `bytes`, which has room for them.
    pub fn take_into(&mut self, bytes: &mut Vec<u8>, most: usize) -> io::Result<()> {
        let got = self.take(&mut bytes.spare_capacity_mut()[..most])?;
        // SAFETY: `take` has initialised so many bytes after the old length.
        unsafe { bytes.set_len(bytes.len() + got) };
        Ok(())
    }
}
