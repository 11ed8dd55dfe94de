//! Writes the links' frames to the stream, in turn.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::io::{self, IoSlice};

use super::FRAME_HEADER_BYTES;
use super::multipath::Loan;
use super::multiplexer::{ControlMessage, Shared};

/// The most that a link copies to the backlog only to get its turn behind other links.
const LONGEST_WAITING_FRAME: usize = 64 << 10;

#[derive(Default)]
pub struct Writer {
    /// Bytes written to the stream since it was opened.
    pub position: u64,
    /// How many of them the peer has said that it has read, and how often it has said so.
    pub delivered: u64,
    pub answers: u64,
    /// Frames that the stream has not taken whole: the link's id, the bytes, and how many of them are written.
    /// A link has at most one here.
    backlog: VecDeque<(u64, Vec<u8>, usize)>,
    /// The link of the latest frame, and the position at which that frame will end.
    latest: (u64, u64),
    /// Where the latest frame of any other link ends.
    others_end: u64,
    drain_requested: u64,
    /// How many of the last bytes written the stream has yet to pass on.
    held: u64,
    /// Whether there was no memory for the rest of a frame, so that no other can follow it.
    is_cut_short: bool,
}

impl Shared {
    /// Takes some of `parts`, in order, as a frame of link `id`. They may still be in the backlog afterwards.
    /// A loan is of the start of the second part.
    pub fn write(&mut self, id: u64, parts: [&[u8]; 2]) -> io::Result<(usize, Option<Loan>)> {
        if !self.flush(id)? {
            return Ok((0, None));
        }
        let must_wait = !self.writer.backlog.is_empty() || self.writer.held > 0;
        let longest =
            if must_wait { LONGEST_WAITING_FRAME } else { self.stream.longest_write() - FRAME_HEADER_BYTES };
        let link = self.link(id);
        let length = (parts[0].len() + parts[1].len()).min(longest).min(link.credit as usize);
        let header =
            [link.peer_id, length as u64, link.inbox.consumed, link.acknowledged, 0].map(u64::to_le_bytes);
        let first = parts[0].len().min(length);
        let mut frame =
            [header.as_flattened(), &parts[0][..first], &parts[1][..length - first]].map(IoSlice::new);
        let outcome = match self.stream.multipath() {
            _ if must_wait || length == 0 => Ok((0, None)),
            Some(stream) => stream.lend(&frame),
            None => self.stream.write(&frame).map(|written| (written, None)),
        };
        let (written, loan) = outcome.inspect_err(|_| self.is_broken = true)?;
        if length == 0 {
            return Ok((0, None));
        } else if written == 0 && !must_wait {
            self.link(id).marks.queued_until = self.writer.position;
            return Ok((0, None));
        }

        let writer = &mut self.writer;
        writer.position += written as u64;
        if writer.latest.0 != id {
            writer.others_end = writer.latest.1;
        }
        writer.latest = (id, writer.latest.1 + (FRAME_HEADER_BYTES + length) as u64);
        let mut unwritten = &mut frame[..];
        IoSlice::advance_slices(&mut unwritten, written);
        let is_queued = written < FRAME_HEADER_BYTES + length;
        if is_queued {
            let mut rest = Vec::new();
            if rest.try_reserve_exact(FRAME_HEADER_BYTES + length - written).is_err() {
                (writer.is_cut_short, self.is_broken) = (true, true);
                return Err(io::ErrorKind::OutOfMemory.into());
            }
            unwritten.iter().for_each(|part| rest.extend_from_slice(part));
            writer.backlog.push_back((id, rest, 0));
        }
        let (end, link) = (writer.latest.1, self.link(id));
        link.marks.queued_until = end;
        (link.credit, link.is_queued) = (link.credit - length as u64, is_queued);
        Ok((length, loan))
    }

    /// Writes as much of the backlog as the stream takes. Returns whether it holds nothing of link `id` now.
    pub fn flush(&mut self, id: u64) -> io::Result<bool> {
        if self.writer.is_cut_short {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        while let Some((owner, bytes, done)) = self.writer.backlog.front_mut() {
            let written =
                self.stream.write(&[IoSlice::new(&bytes[*done..])]).inspect_err(|_| self.is_broken = true)?;
            self.writer.position += written as u64;
            *done += written;
            // Windows reports room only after a write has found none, so a short write does not end the loop.
            if written == 0 {
                break;
            } else if *done == bytes.len() {
                if let Some(link) = self.links.get_mut(owner) {
                    link.is_queued = false;
                    if *owner != id {
                        link.waker.wake_by_ref();
                    }
                }
                self.writer.backlog.pop_front();
            }
        }
        self.writer.held = self.stream.flush().inspect_err(|_| self.is_broken = true)?;
        let (passed_on, link) = (self.writer.position - self.writer.held, self.link(id));
        Ok(!link.is_queued && link.marks.queued_until <= passed_on)
    }

    /// Link `id` has found the stream full. If other links' bytes may be the cause, this has the peer read them.
    pub fn request_drain(&mut self, id: u64) {
        let Writer { position, latest, others_end, drain_requested, .. } = &mut self.writer;
        let target = if latest.0 == id { *others_end } else { latest.1 }.min(*position);
        if target > *drain_requested {
            *drain_requested = target;
            self.tell_peer(&ControlMessage::Drain(target));
        }
    }
}
