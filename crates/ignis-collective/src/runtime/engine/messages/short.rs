//! The fast path: a send or a receive of one frame over shared memory, which ends at once and is never posted.

use super::frame::{Envelope, Frame, LARGEST_EAGER, LARGEST_SHORT};
use super::window::weight;
use super::{LANE, Links, Matcher};
use crate::Received;
use crate::model::message::{Fit, Message};
use crate::runtime::engine::Patience;
use crate::transport::{Direction, ShmLink};

impl Matcher {
    /// Returns whether the message is sent. The caller then wakes its receiver.
    ///
    /// # Safety
    /// The send has been checked, and its memory is valid.
    #[inline]
    pub unsafe fn send_short(&mut self, send: &Message, expects_reply: bool, links: &mut Links) -> bool {
        let (Some(peer), Some(tag), region) = (send.peer(), send.tag(), send.region) else { return false };
        let Some(Some(state)) = self.peers.get_mut(peer) else { return false };
        let envelope = Envelope { element: send.element, tag, bytes: region.bytes };
        // A longer message must leave room in the ring for the sends that are promised to be eager.
        let has_room =
            |link: &mut ShmLink| region.bytes <= LARGEST_SHORT && link.has_room_to_spare(region.bytes);
        let fits = region.bytes <= LARGEST_EAGER || links.shared(LANE, peer).is_some_and(has_room);
        if !(fits && state.outbox.is_empty() && state.window.take(envelope)) {
            return false;
        }
        let id = links.state.recorder.messages.entered() + 1;
        let header = Frame::Eager(envelope, id).pack();
        // SAFETY: the send's memory is valid.
        let sent = links
            .shared(LANE, peer)
            .and_then(|link| unsafe { link.send_short(&header, region.start, region.bytes).then_some(link) });
        let Some(link) = sent else {
            state.window.credit(weight(region.bytes));
            return false;
        };
        link.prepare_to_send(region.bytes, expects_reply);
        links.state.recorder.messages.enter(send.signature());
        links.state.traffic[peer].count(Direction::Send, region.bytes);
        state.note_movement(Some(id));
        true
    }

    /// Takes the peer's next frame if it comes soon, and is the whole of a message that fits. Also returns whether the
    /// peer may need waking.
    ///
    /// # Safety
    /// The receive has been checked, its memory is valid and unshared, and no call is posted.
    #[inline(always)]
    pub unsafe fn receive_short(&mut self, receive: &Message, links: &mut Links) -> Option<(Received, bool)> {
        let (peer, region) = (receive.peer()?, receive.region);
        let state = self.peers.get_mut(peer)?.as_mut()?;
        let is_long = receive.fit == Fit::Exact && region.bytes > LARGEST_SHORT;
        let has_buffer = matches!(receive.fit, Fit::Exact | Fit::UpTo | Fit::UpToBytes);
        // A message that has come already may be the one to take.
        if is_long || !has_buffer || receive.element.is_rust_bool() || !self.arrivals.is_empty() {
            return None;
        }
        // Most messages are just what their receive says, and all that can be worked out while the peer's is on its way.
        let (element, signature) = (receive.element, receive.signature());
        let likely = Envelope { element, tag: receive.tag().unwrap_or(0), bytes: region.bytes };
        let ([kind, bytes, _], mut received) =
            (Frame::Eager(likely, 0).pack(), likely.received(peer, element));
        let link = links.await_frame(LANE, peer, Patience::Blocking)?;
        let header = link.next_header()?;
        if (header[0], header[1]) != (kind, bytes) {
            let Frame::Eager(envelope, _) = Frame::unpack(header)? else { return None };
            if receive.tag().is_some_and(|tag| tag != envelope.tag) || !envelope.fits(receive) {
                return None;
            }
            received = envelope.received(peer, element);
        }
        let payload = link.peek_short(&header, received.bytes)?;
        if received.bytes > 0 {
            // SAFETY: the message fits the receive's memory, and lies in the link until it is taken.
            unsafe { region.start.copy_from_nonoverlapping(payload, received.bytes) };
        }
        let tells = link.take_short(received.bytes, false);
        state.closing = None;
        links.state.recorder.messages.enter(signature);
        links.state.traffic[peer].count(Direction::Receive, received.bytes);
        self.release(peer, weight(received.bytes), links);
        Some((received, tells))
    }
}
