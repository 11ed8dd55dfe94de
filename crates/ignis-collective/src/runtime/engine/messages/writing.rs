//! Queues frames for a peer, and writes them to its link.

use std::slice;

use super::frame::{Envelope, Frame, LARGEST_EAGER, LARGEST_SHORT};
use super::{LANE, Links, Matcher};
use crate::model::message::Message;
use crate::transport::{Cursor, Direction, ZeroCopy};

impl Matcher {
    pub(super) fn queue(&mut self, peer: usize, frame: Frame) {
        self.busy_peer(peer).outbox.push_back(frame);
    }

    pub(super) fn begin_send(&mut self, id: u64, peer: usize, message: &Message) {
        let (tag, bytes) = (message.tag().expect("a send was checked to have a tag"), message.region.bytes);
        let (envelope, state) = (Envelope { element: message.element, tag, bytes }, self.peer(peer));
        if bytes <= LARGEST_EAGER {
            if state.window.take(envelope) {
                return state.outbox.push_back(Frame::Eager(envelope, id));
            }
            state.window.deferred.push_back((id, envelope));
        } else if bytes <= LARGEST_SHORT && state.window.take_spare(envelope) {
            return state.outbox.push_back(Frame::Eager(envelope, id));
        }
        state.outbox.push_back(Frame::RequestToSend(envelope, id));
        self.call(id).awaits_clearance = true;
    }

    /// The send may have pushed its data meanwhile, and may even have ended.
    pub(super) fn take_clearance(&mut self, peer: usize, id: u64) {
        let send =
            self.posted.get_mut(&id).filter(|posted| posted.message.is_send() && posted.peer == Some(peer));
        let Some(send) = send else { return };
        send.is_matched = true;
        if std::mem::take(&mut send.awaits_clearance) {
            self.queue(peer, Frame::Data(id));
            self.take_credit(peer, 0);
        }
    }

    /// Sends the small messages that there is room for now, so that they still need no receive to end.
    pub(super) fn take_credit(&mut self, peer: usize, credit: usize) {
        self.peer(peer).window.credit(credit);
        while let Some(&(id, envelope)) = self.peer(peer).window.deferred.front() {
            if self.posted.get(&id).is_some_and(|send| send.awaits_clearance) {
                if !self.peer(peer).window.take(envelope) {
                    return;
                }
                self.call(id).awaits_clearance = false;
                self.queue(peer, Frame::Pushed(id));
            }
            self.peer(peer).window.deferred.pop_front();
        }
    }

    /// Notes that a message of the peer's no longer takes `weight` of its window.
    #[inline]
    pub(super) fn release(&mut self, peer: usize, weight: usize, links: &mut Links) {
        if let Some(credit) = self.peer(peer).window.release(weight) {
            self.queue(peer, Frame::Credit(credit));
            // This may be the last call for a while, and no pass would follow it.
            if self.write(peer, links) {
                links.wake(LANE, [peer].into_iter());
            }
        }
    }

    /// Why a small send has not ended without its receive, if its peer's window is the reason.
    pub fn congestion(&self, id: u64) -> Option<String> {
        let send = self.posted.get(&id).filter(|send| send.awaits_clearance)?;
        let (peer, is_small) = (send.peer?, send.message.region.bytes <= LARGEST_EAGER);
        let mebibytes = self.peers[peer].as_ref()?.window.size >> 20;
        is_small.then(|| {
            format!("; rank {peer} already keeps {mebibytes} MiB of messages that have matched no receive")
        })
    }

    /// Returns whether anything moved.
    pub(super) fn write(&mut self, peer: usize, links: &mut Links) -> bool {
        let state = self.peers[peer].as_mut().expect("the peer was introduced");
        let Some(&frame) = state.outbox.front() else { return false };
        let id = frame.payload_of();
        let posted = id.and_then(|id| self.posted.get_mut(&id));
        let region = posted.as_ref().map(|posted| posted.message.region).filter(|region| region.bytes > 0);
        // SAFETY: a send's memory is valid until it finishes.
        let payload =
            region.map_or(&[][..], |region| unsafe { slice::from_raw_parts(region.start, region.bytes) });
        let zero_copy = if matches!(frame, Frame::Data(_)) { ZeroCopy::Any } else { ZeroCopy::Never };
        let (before, slot) = (state.cursor, links.get(LANE, peer));
        if id.is_some() || matches!(frame, Frame::RequestToSend(..)) {
            slot.send(&frame.pack(), payload, zero_copy, &mut state.cursor);
        } else if let Some(Err(error)) =
            slot.link().map(|link| link.send(&frame.pack(), payload, zero_copy, &mut state.cursor))
        {
            (state.write_error, state.cursor) = (Some(error), Cursor::at(0));
        }
        if state.cursor == before {
            links.note_blocked(LANE, peer, Direction::Send);
            return false;
        }
        links.state.traffic[peer].count(Direction::Send, state.cursor.bytes - before.bytes);
        state.note_movement(id);
        if let Some(posted) = posted {
            posted.timer.restart();
        }
        if state.cursor.is_done(payload.len()) {
            state.cursor = Cursor::default();
            state.outbox.pop_front();
            if let Some(id) = id {
                self.finish(id);
            }
        }
        true
    }
}
