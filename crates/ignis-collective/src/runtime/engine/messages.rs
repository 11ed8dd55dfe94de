//! Tagged sends and receives.
//!
//! A small message is sent *whole*, and kept by its receiver until a receive matches it. A large one is
//! *offered*; a matching receive *asks* for it, and only then is the *data* sent. So nothing large is
//! ever buffered, and nothing on a link waits for a match: any set of calls that pair up completes.

use std::collections::{BTreeMap, VecDeque};
use std::slice;
use std::sync::Arc;

use ignis_reduce::DataType;

use super::links::Links;
use super::{Finished, Patience};
use crate::model::call::{Message, Route};
use crate::runtime::completion::Completion;
use crate::transport::Lane::Messages as LANE;
use crate::transport::{Cursor, Direction, Header, ZeroCopy, garbled};
use crate::{Error, ErrorKind, Received, Result};

/// The largest message that is sent before its receive is posted.
const LARGEST_WHOLE: usize = 32 << 10;
/// Past this many bytes of unmatched messages from one peer, its link is left unread.
const MOST_UNMATCHED: usize = 4 << 20;

const WHOLE: u8 = 0;
const OFFER: u8 = 1;
const ASK: u8 = 2;
const DATA: u8 = 3;

/// A header, unpacked.
#[derive(Clone, Copy)]
struct Envelope {
    kind: u8,
    data_type: DataType,
    tag: u32,
    count: usize,
    /// The sender's number for the message.
    id: u64,
}

impl Envelope {
    fn pack(self) -> Header {
        [
            u64::from(self.kind) | (self.data_type as u64) << 8 | u64::from(self.tag) << 32,
            self.count as u64,
            self.id,
        ]
    }

    fn unpack([first, count, id]: Header) -> Option<Self> {
        let data_type = *DataType::ALL.get(first as usize >> 8 & 0xff)?;
        let this =
            Self { kind: first as u8, data_type, tag: (first >> 32) as u32, count: count as usize, id };
        (this.kind <= DATA && (this.kind != WHOLE || this.count <= LARGEST_WHOLE / data_type.size()))
            .then_some(this)
    }
}

pub struct Transfer {
    pub message: Message,
    pub completion: Arc<Completion>,
    pub patience: Patience,
    /// The peer, once it is known, and for a receive the offer that it has asked for.
    pub peer: Option<usize>,
    offer: Option<u64>,
    /// Whether the peer is involved by now. Until then, a receive can be given up with no harm.
    pub committed: bool,
}

/// A message that no receive has matched yet.
struct Unmatched {
    peer: usize,
    envelope: Envelope,
    payload: Vec<u8>,
}

impl Unmatched {
    fn weight(&self) -> usize {
        size_of::<Self>() + self.payload.len()
    }
}

enum Incoming {
    ForTransfer(u64),
    Unmatched(Unmatched),
}

#[derive(Default)]
struct Peer {
    /// Headers to send, each with the transfer whose payload follows it.
    outbox: VecDeque<(Envelope, Option<u64>)>,
    cursor: Cursor,
    /// The message being read, and its bytes so far.
    incoming: Option<(Incoming, usize)>,
    unmatched_bytes: usize,
}

#[derive(Default)]
pub struct Matcher {
    /// By their numbers in the recorder, which is the order in which they were posted.
    pub transfers: BTreeMap<u64, Transfer>,
    peers: BTreeMap<usize, Peer>,
    unmatched: VecDeque<Unmatched>,
    /// Rises with each pass, so that no peer is always served first.
    turn: usize,
    busy: Vec<usize>,
}

fn accepts(transfer: &Transfer, peer: usize, envelope: &Envelope) -> bool {
    !transfer.committed
        && transfer.message.tag == envelope.tag
        && transfer.peer.is_none_or(|wanted| wanted == peer)
}

impl Matcher {
    /// A peer has connected, and so may have sent something.
    pub fn introduce(&mut self, peer: usize) {
        self.peers.entry(peer).or_default();
    }

    /// # Safety
    /// The message's memory stays valid, and unshared if it is received into, until its completion is finished.
    pub unsafe fn post(
        &mut self,
        id: u64,
        message: Message,
        completion: Arc<Completion>,
        patience: Patience,
        links: &Links,
        finished: &mut Finished,
    ) -> Result<()> {
        let (peer, sends) = (message.peer(), matches!(message.route, Route::To(_)));
        let transfer = Transfer { message, completion, patience, peer, offer: None, committed: sends };
        let waiting = self.unmatched.iter().position(|early| accepts(&transfer, early.peer, &early.envelope));
        self.transfers.insert(id, transfer);
        if let Some(state) = peer.map(|peer| self.peers.entry(peer).or_default()).filter(|_| sends) {
            let whole = message.region.bytes <= LARGEST_WHOLE;
            let (kind, count) = (if whole { WHOLE } else { OFFER }, message.count());
            state.outbox.push_back((
                Envelope { kind, data_type: message.data_type, tag: message.tag, count, id },
                whole.then_some(id),
            ));
        }
        let Some(early) = waiting.and_then(|index| self.unmatched.remove(index)) else { return Ok(()) };
        self.peer(early.peer).unmatched_bytes -= early.weight();
        self.deliver(id, early, links, finished)
    }

    fn peer(&mut self, peer: usize) -> &mut Peer {
        self.peers.entry(peer).or_default()
    }

    fn finish(&mut self, id: u64, source: usize, finished: &mut Finished) {
        finished.extend(
            self.transfers.remove(&id).map(|transfer| (id, transfer.completion, Ok(Received { source }))),
        );
    }

    /// Binds a receive to the message that it matches.
    fn commit(&mut self, id: u64, peer: usize, envelope: Envelope, rank: usize) -> Result<&mut Transfer> {
        let transfer = self.transfers.get_mut(&id).expect("the receive was just found");
        let (count, data_type) = (transfer.message.count(), transfer.message.data_type);
        if (count, data_type) != (envelope.count, envelope.data_type) {
            let message = format!(
                "ranks disagree on the size of a message with tag {}: rank {peer} sends {} elements of {}, but rank {rank} receives {count} of {data_type}",
                envelope.tag, envelope.count, envelope.data_type
            );
            return Err(Error::about(ErrorKind::Mismatch, [peer, rank], message));
        }
        (transfer.peer, transfer.committed) = (Some(peer), true);
        transfer.patience.renew();
        Ok(transfer)
    }

    /// Gives a receive an offer, or a whole message that has been kept.
    fn deliver(&mut self, id: u64, early: Unmatched, links: &Links, finished: &mut Finished) -> Result<()> {
        let transfer = self.commit(id, early.peer, early.envelope, links.state.rank)?;
        if early.envelope.kind == OFFER {
            transfer.offer = Some(early.envelope.id);
            self.peer(early.peer).outbox.push_back((Envelope { kind: ASK, ..early.envelope }, None));
            return Ok(());
        }
        if !early.payload.is_empty() {
            // SAFETY: `commit` found the lengths equal, and the receive's memory is ours until it finishes.
            unsafe {
                transfer
                    .message
                    .region
                    .start
                    .copy_from_nonoverlapping(early.payload.as_ptr(), early.payload.len())
            };
        }
        self.finish(id, early.peer, finished);
        Ok(())
    }

    fn find_receive(&self, peer: usize, envelope: &Envelope) -> Option<u64> {
        self.transfers.iter().find(|(_, transfer)| accepts(transfer, peer, envelope)).map(|(&id, _)| id)
    }

    /// Offers each link that a transfer concerns one step. Returns whether anything moved.
    pub fn advance(&mut self, links: &mut Links, finished: &mut Finished) -> Result<bool> {
        let mut busy = std::mem::take(&mut self.busy);
        busy.clear();
        if self.transfers.values().any(|transfer| transfer.peer.is_none()) {
            busy.extend(self.peers.keys());
        } else {
            busy.extend(self.transfers.values().filter_map(|transfer| transfer.peer));
            busy.sort_unstable();
            busy.dedup();
        }
        self.turn += 1;
        let mut moved = false;
        for index in 0..busy.len() {
            let peer = busy[(self.turn + index) % busy.len()];
            // Reading on once every call has ended would only pile up unmatched messages.
            if self.write(peer, links, finished)
                | (!self.transfers.is_empty() && self.read(peer, links, finished)?)
            {
                links.wake(LANE, [peer].into_iter());
                moved = true;
            }
        }
        self.busy = busy;
        Ok(moved)
    }

    fn write(&mut self, peer: usize, links: &mut Links, finished: &mut Finished) -> bool {
        let state = self.peers.entry(peer).or_default();
        let Some(&(envelope, id)) = state.outbox.front() else { return false };
        let transfer = id.and_then(|id| self.transfers.get_mut(&id));
        let region =
            transfer.as_ref().map(|transfer| transfer.message.region).filter(|region| region.bytes > 0);
        // SAFETY: a send's memory is valid until it finishes.
        let payload =
            region.map_or(&[][..], |region| unsafe { slice::from_raw_parts(region.start, region.bytes) });
        let (before, zero_copy) =
            (state.cursor, if envelope.kind == DATA { ZeroCopy::Any } else { ZeroCopy::Never });
        links.get(LANE, peer).send(&envelope.pack(), payload, zero_copy, &mut state.cursor);
        if state.cursor == before {
            links.note_blocked(LANE, peer, Direction::Send);
            return false;
        }
        links.state.traffic[peer].count(Direction::Send, state.cursor.bytes - before.bytes);
        transfer.into_iter().for_each(|transfer| transfer.patience.renew());
        if state.cursor.is_done(payload.len()) {
            state.cursor = Cursor::default();
            state.outbox.pop_front();
            id.into_iter().for_each(|id| self.finish(id, links.state.rank, finished));
        }
        true
    }

    fn read(&mut self, peer: usize, links: &mut Links, finished: &mut Finished) -> Result<bool> {
        let state = self.peer(peer);
        let (mut incoming, mut done, opened) = match state.incoming.take() {
            Some((incoming, done)) => (incoming, done, false),
            None if state.unmatched_bytes > MOST_UNMATCHED => return Ok(false),
            None => {
                let Some(header) = links.get(LANE, peer).header() else {
                    links.note_blocked(LANE, peer, Direction::Receive);
                    return Ok(false);
                };
                let Some(incoming) = self.open(peer, header, links)? else { return Ok(true) };
                (incoming, 0, true)
            }
        };
        let (start, total) = match &mut incoming {
            Incoming::Unmatched(early) => (early.payload.as_mut_ptr(), early.payload.len()),
            Incoming::ForTransfer(id) => {
                (self.transfers[id].message.region.start, self.transfers[id].message.region.bytes)
            }
        };
        let before = done;
        if done < total {
            // SAFETY: the rest of a buffer of `total` bytes, which nothing else uses until the receive finishes.
            done += links
                .get(LANE, peer)
                .receive(unsafe { slice::from_raw_parts_mut(start.add(done).cast(), total - done) }, false);
            links.state.traffic[peer].count(Direction::Receive, done - before);
        }
        match incoming {
            _ if done < total => {
                match &incoming {
                    _ if done == before => links.note_blocked(LANE, peer, Direction::Receive),
                    Incoming::ForTransfer(id) => {
                        self.transfers.get_mut(id).into_iter().for_each(|transfer| transfer.patience.renew())
                    }
                    Incoming::Unmatched(_) => {}
                }
                self.peer(peer).incoming = Some((incoming, done));
            }
            Incoming::ForTransfer(id) => self.finish(id, peer, finished),
            Incoming::Unmatched(early) => match self.find_receive(peer, &early.envelope) {
                Some(id) => self.deliver(id, early, links, finished)?,
                None => {
                    self.peer(peer).unmatched_bytes += early.weight();
                    self.unmatched.push_back(early);
                }
            },
        }
        Ok(opened || done > before)
    }

    /// Acts on a header. Returns where its payload goes, if it may have one.
    fn open(&mut self, peer: usize, header: Header, links: &mut Links) -> Result<Option<Incoming>> {
        if let Some(envelope) = Envelope::unpack(header) {
            let unmatched =
                |bytes| Ok(Some(Incoming::Unmatched(Unmatched { peer, envelope, payload: vec![0; bytes] })));
            match envelope.kind {
                OFFER => return unmatched(0),
                WHOLE => {
                    let Some(id) = self.find_receive(peer, &envelope) else {
                        return unmatched(envelope.count * envelope.data_type.size());
                    };
                    return self
                        .commit(id, peer, envelope, links.state.rank)
                        .map(|_| Some(Incoming::ForTransfer(id)));
                }
                ASK if self
                    .transfers
                    .get(&envelope.id)
                    .is_some_and(|transfer| transfer.message.route == Route::To(peer)) =>
                {
                    self.peer(peer)
                        .outbox
                        .push_back((Envelope { kind: DATA, ..envelope }, Some(envelope.id)));
                    return Ok(None);
                }
                DATA => {
                    let asked = |transfer: &Transfer| {
                        (transfer.peer, transfer.offer) == (Some(peer), Some(envelope.id))
                    };
                    if let Some((&id, _)) = self.transfers.iter().find(|(_, transfer)| asked(transfer)) {
                        return Ok(Some(Incoming::ForTransfer(id)));
                    }
                }
                _ => {}
            }
        }
        links.get(LANE, peer).fail(garbled("a message that fits no call"));
        Ok(None)
    }

    /// Why a receive may have missed its message, if a peer's link is being left unread.
    pub fn congestion(&self) -> Option<String> {
        let (peer, _) = self.peers.iter().find(|(_, state)| state.unmatched_bytes > MOST_UNMATCHED)?;
        Some(format!(
            "; over {} MiB of messages from rank {peer} have matched no receive, so its later ones are unread",
            MOST_UNMATCHED >> 20
        ))
    }
}
