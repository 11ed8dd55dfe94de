//! Reads a peer's frames, and their payloads.

use std::slice;

use super::frame::{Frame, LARGEST_EAGER};
use super::matching::Stage;
use super::window::weight;
use super::{LANE, Links, Matcher};
use crate::Result;
use crate::base::error::garbled;
use crate::runtime::engine::scratch::outgrows_cache;
use crate::transport::{Direction, LinkSlot};

/// Where a payload goes.
#[derive(Clone, Copy)]
pub enum Target {
    /// To the buffer of this receive.
    Receive(u64),
    /// To the memory of the arrival with this number.
    Arrival(u64),
}

/// The payload being read.
pub struct Incoming {
    target: Target,
    done: usize,
    /// What it takes of the sender's window.
    weight: usize,
}

impl Matcher {
    /// Returns whether anything moved.
    pub(super) fn read(&mut self, peer: usize, links: &mut Links) -> Result<bool> {
        let (mut incoming, is_new) = match self.peer(peer).incoming.take() {
            Some(incoming) => (incoming, false),
            None => {
                let Some(header) = links.get(LANE, peer).header() else {
                    if let Some(error) = self.peer(peer).write_error.take() {
                        *links.get(LANE, peer) = LinkSlot::broken(error);
                    }
                    links.note_blocked(LANE, peer, Direction::Receive);
                    return Ok(false);
                };
                let Some(incoming) = self.open(peer, Frame::unpack(header), links)? else {
                    self.peer(peer).note_movement(None);
                    return Ok(true);
                };
                (incoming, true)
            }
        };
        let (start, total, call) = match incoming.target {
            Target::Receive(id) => {
                let posted = &self.posted[&id];
                (posted.message.region.start, posted.received.bytes, Some(id))
            }
            Target::Arrival(serial) => {
                let arrival = &self.arrivals[&serial];
                (arrival.memory.start(), arrival.envelope.bytes, arrival.receive)
            }
        };
        let before = incoming.done;
        if before < total {
            // SAFETY: the rest of a buffer with room for `total` bytes. A receive's was checked when it matched, and
            // nothing else uses it until the receive finishes. An arrival's is the engine's until it is whole.
            let rest = unsafe { slice::from_raw_parts_mut(start.add(before).cast(), total - before) };
            let streams = outgrows_cache(total, &links.state);
            incoming.done += links.get(LANE, peer).receive(rest, streams);
            links.state.traffic[peer].count(Direction::Receive, incoming.done - before);
        }
        let moved = is_new || incoming.done > before;
        if moved {
            self.peer(peer).note_movement(call);
        }
        match incoming.target {
            _ if incoming.done < total => {
                match call {
                    _ if incoming.done == before => links.note_blocked(LANE, peer, Direction::Receive),
                    Some(id) => self.call(id).timer.restart(),
                    None => {}
                }
                self.peer(peer).incoming = Some(incoming);
            }
            Target::Receive(id) => {
                self.finish(id);
                self.release(peer, incoming.weight, links);
            }
            Target::Arrival(serial) => self.note_whole(serial, incoming.weight, links),
        }
        Ok(moved)
    }

    /// Acts on a frame. Returns where its payload goes, if it has one.
    fn open(&mut self, peer: usize, frame: Option<Frame>, links: &mut Links) -> Result<Option<Incoming>> {
        match frame {
            Some(Frame::Eager(envelope, _)) => {
                let target = self.arrive(peer, envelope, None, links)?;
                return Ok(Some(Incoming { target, done: 0, weight: weight(envelope.bytes) }));
            }
            Some(Frame::RequestToSend(envelope, id)) => {
                let target = self.arrive(peer, envelope, Some(id), links)?;
                self.peer(peer).announced.insert(id, target);
            }
            Some(Frame::Data(id)) => return self.open_announced(peer, id, false, links),
            Some(Frame::Pushed(id)) => return self.open_announced(peer, id, true, links),
            Some(Frame::ClearToSend(id)) => self.take_clearance(peer, id),
            Some(Frame::Credit(credit)) => self.take_credit(peer, credit),
            Some(Frame::Closing(last)) => self.hear_closing(peer, last, links),
            Some(Frame::Closed) => self.hear_closed(peer, links),
            None => return Ok(reject(peer, links)),
        }
        Ok(None)
    }

    fn open_announced(
        &mut self,
        peer: usize,
        id: u64,
        is_pushed: bool,
        links: &mut Links,
    ) -> Result<Option<Incoming>> {
        let Some(target) = self.peer(peer).announced.remove(&id) else { return Ok(reject(peer, links)) };
        let bytes = match target {
            Target::Receive(id) => self.posted[&id].received.bytes,
            Target::Arrival(serial) => {
                let arrival = &self.arrivals[&serial];
                let bytes = arrival.envelope.bytes;
                match arrival.stage {
                    Stage::Announced(_) if is_pushed && bytes <= LARGEST_EAGER => {
                        self.allocate(serial, 1, links)?
                    }
                    Stage::Coming => {}
                    _ => return Ok(reject(peer, links)),
                }
                bytes
            }
        };
        Ok(Some(Incoming { target, done: 0, weight: if is_pushed { weight(bytes) } else { 0 } }))
    }
}

#[cold]
fn reject(peer: usize, links: &mut Links) -> Option<Incoming> {
    *links.get(LANE, peer) = LinkSlot::broken(garbled("a message that fits no call"));
    None
}
