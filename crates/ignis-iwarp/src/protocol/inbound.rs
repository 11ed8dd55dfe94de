//! Cutting the incoming stream into frames.
//!
//! Small frames pass through a staging buffer, several to a system call. A long payload goes from
//! the socket straight to its place. With CRCs, each frame is staged and checked first.

use ignis_os::atomic_copy;
use ignis_os::raw_socket::IoVec;

use super::{ByteStream, Protocol, is_transient};
use crate::wire::{self, Fault, Header, MAX_HEADER, Terminate};

/// The size of the staging buffer, which holds the longest frame that the length field allows.
const STAGING: usize = 65544;
/// How much to stage at once without CRCs: more would only be copied twice.
const READ_AHEAD: usize = 16 << 10;
/// From this length, a payload is worth a system call of its own.
const DIRECT: usize = 4 << 10;
/// How much one call receives before it lets sending and other connections have a turn.
const BYTES_PER_TURN: usize = 2 << 20;

#[derive(Default)]
pub(super) struct Inbox {
    staging: Box<[u8]>,
    /// The staged bytes that have not been used are `start..end`.
    start: usize,
    end: usize,
    /// The frame whose payload is arriving.
    frame: Option<Frame>,
    /// What remains of the last frame's padding and unused CRC.
    skip: usize,
    /// A Send is waiting for the shared receive queue.
    stalled: bool,
    /// Whether every byte goes through staging, since a socket may fill a buffer in any order.
    in_order: bool,
    /// How many Sends and Reads have arrived, and how many bytes of the next Send.
    pub sends: u32,
    pub reads: u32,
    pub send_offset: usize,
    /// How many Sends and Writes this end has accepted, and the count in the peer's last ack.
    pub accepted: u32,
    pub acked: u32,
}

#[derive(Clone, Copy)]
pub(super) struct Frame {
    pub header: Header,
    pub len: usize,
    pub placed: usize,
}

impl Frame {
    pub fn refusal(self, fault: Fault) -> Terminate {
        Terminate { fault, frame: Some((self.header, self.len)), read: None }
    }
}

impl Inbox {
    pub fn new() -> Self {
        Self { staging: vec![0; STAGING].into(), ..Self::default() }
    }
}

impl Protocol {
    pub fn place_in_order(&mut self) {
        self.inbox.in_order = true;
    }

    /// Whether bytes have arrived that are not yet a whole header.
    pub fn has_staged_input(&self) -> bool {
        self.inbox.start < self.inbox.end
    }

    /// Whether reading waits for the shared receive queue.
    pub fn is_stalled(&self) -> bool {
        self.inbox.stalled && !self.ended
    }

    /// Whether reading can resume, or `None` if it is not stalled.
    pub fn stall(&self) -> Option<bool> {
        self.queues.shared.as_ref().filter(|_| self.is_stalled()).map(|shared| !shared.is_empty())
    }

    /// Handles what has arrived.
    pub fn receive(&mut self, stream: &mut impl ByteStream) {
        if let Err(terminate) = self.receive_frames(stream) {
            self.terminate(terminate);
        }
    }

    fn receive_frames(&mut self, stream: &mut impl ByteStream) -> Result<(), Terminate> {
        let (mut total, mut drained) = (0, false);
        loop {
            while !self.ended && self.use_staged()? {}
            if self.ended || self.inbox.stalled || drained || total >= BYTES_PER_TURN {
                return Ok(());
            }
            let (got, asked) = self.fill(stream)?;
            total += got;
            // Waiting is level-triggered, so a short read saves the call that would find nothing.
            drained = got < asked;
        }
    }

    /// Makes one system call, and returns how many bytes came and how many could have.
    fn fill(&mut self, stream: &mut impl ByteStream) -> Result<(usize, usize), Terminate> {
        let inbox = &mut self.inbox;
        inbox.staging.copy_within(inbox.start..inbox.end, 0);
        (inbox.start, inbox.end) = (0, inbox.end - inbox.start);
        let room = STAGING - inbox.end;
        let direct = inbox.frame.filter(|frame| frame.len >= DIRECT && !inbox.in_order);

        self.io_vecs.clear();
        let table = direct.map(|_| self.grants.read());
        let (mut placing, mut staging) =
            (0, if self.crc || inbox.in_order { room } else { room.min(READ_AHEAD) });
        if let (Some(frame), Some(table)) = (direct, &table) {
            let mut io_vecs = std::mem::take(&mut self.io_vecs);
            let found = self.destination(table, frame, frame.len - frame.placed, &mut io_vecs);
            self.io_vecs = io_vecs;
            if found? {
                // Stop behind the next header, in case its payload is long too.
                (placing, staging) = (frame.len - frame.placed, wire::trailer_len(frame.len) + MAX_HEADER);
            }
        }
        let inbox = &mut self.inbox;
        self.io_vecs.push(IoVec::new(inbox.staging[inbox.end..].as_mut_ptr(), staging as u32));
        // SAFETY: each entry is staging space, a posted request's memory, or granted while `table` is locked.
        let result = unsafe { stream.receive(&self.io_vecs) };
        drop(table);

        let got = match result {
            Ok(got @ 1..) => got,
            Err(error) if is_transient(&error) => 0,
            _ => {
                self.lose();
                0
            }
        };
        if let Some(frame) = &mut self.inbox.frame {
            frame.placed += got.min(placing);
        }
        self.inbox.end += got.saturating_sub(placing);
        Ok((got, placing + staging))
    }

    /// Takes one step with the staged bytes. Returns false when more are needed.
    fn use_staged(&mut self) -> Result<bool, Terminate> {
        let inbox = &mut self.inbox;
        let skipped = inbox.skip.min(inbox.end - inbox.start);
        (inbox.start, inbox.skip) = (inbox.start + skipped, inbox.skip - skipped);
        let Some(mut frame) = inbox.frame else { return self.begin_frame() };

        let count = (frame.len - frame.placed).min(inbox.end - inbox.start);
        if count > 0 {
            self.copy_staged(frame, count)?;
            frame.placed += count;
        }
        if frame.placed < frame.len {
            self.inbox.frame = Some(frame);
            return Ok(false);
        }
        (self.inbox.frame, self.inbox.skip) = (None, wire::trailer_len(frame.len));
        self.finish(frame)?;
        Ok(true)
    }

    fn copy_staged(&mut self, frame: Frame, count: usize) -> Result<(), Terminate> {
        let mut io_vecs = std::mem::take(&mut self.io_vecs);
        io_vecs.clear();
        let table = self.grants.read();
        self.destination(&table, frame, count, &mut io_vecs)?;
        let mut from = &self.inbox.staging[self.inbox.start..][..count];
        let copy = if self.inbox.in_order { atomic_copy::copy_in_order } else { atomic_copy::copy };
        for (to, len) in io_vecs.iter().map(|entry| entry.parts()) {
            let (bytes, rest) = from.split_at(len);
            // SAFETY: `to` is a posted request's memory, or is granted while `table` is locked.
            unsafe { copy(bytes.as_ptr(), to, len) };
            from = rest;
        }
        self.io_vecs = io_vecs;
        self.inbox.start += count;
        Ok(())
    }

    fn begin_frame(&mut self) -> Result<bool, Terminate> {
        let staged = &self.inbox.staging[self.inbox.start..self.inbox.end];
        let Some((header, len)) = Header::decode(staged).map_err(Terminate::bare)? else { return Ok(false) };
        let size = header.size() + len + wire::trailer_len(len);
        let is_control = matches!(header, Header::ReadRequest { .. } | Header::Terminate);
        if (self.crc || is_control) && staged.len() < size {
            return Ok(false);
        }
        if self.crc && !wire::crc_is_good(&staged[..size]) {
            return Err(Terminate::bare(Fault::CRC));
        }
        let frame = Frame { header, len, placed: 0 };
        if is_control {
            let payload = &staged[header.size()..][..len];
            if let Header::ReadRequest { number } = header {
                let read = wire::ReadRequest::decode(payload).ok_or(frame.refusal(Fault::BROKEN_STREAM))?;
                self.admit_read(number, read)?;
            } else {
                self.terminated(Terminate::decode(payload));
            }
            self.inbox.start += size;
            return Ok(true);
        }
        self.inbox.stalled = !self.admit(frame)?;
        if !self.inbox.stalled {
            self.inbox.start += header.size();
            self.inbox.frame = Some(frame);
        }
        Ok(!self.inbox.stalled)
    }
}
