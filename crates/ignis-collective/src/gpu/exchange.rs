//! Runs sends and receives of GPU memory together, a chunk at a time, in whatever order the peers allow.
//!
//! ```text
//! receiver: READY (count, type)
//! sender:   copies a chunk to a free outgoing slot, then CHUNK (slot)
//!   within a peer group:  the receiver copies it out of the sender's window, then ACK
//!   between peer groups:  DATA, from the sender's staging area to the receiver's, which copies it out
//!   or with GPUDirect:    the receiver reads the sender's GPU memory instead, as `reads` describes
//! ```
//!
//! An outgoing slot is taken only for a receiver that is ready, and an incoming one only for a chunk that
//! is there, so every slot comes free again and messages that pair up cannot deadlock.

mod reads;

use std::collections::{BTreeMap, VecDeque};

use ignis_cuda::step::{Span, Step as KernelStep};

use self::reads::{Offers, Reading};
use super::control::PinnedAddress;
use super::direct::Offer;
use super::host_message::HostMessage;
use super::plan::{DeviceMessage, Sizes};
use super::proxy::RunningTask;
use crate::base::clock::RunningClock;
use crate::model::call::Region;
use crate::model::element::ElementType;
use crate::model::message::Route;
use crate::{Error, ErrorKind, Result};

const READY: u32 = u32::MAX;
const CHUNK: u32 = u32::MAX - 1;
const ACK: u32 = u32::MAX - 2;
const DATA: u32 = u32::MAX - 3;
/// These two are the first of a tag for each of the sender's slots, since offered chunks may end in any order.
const ANSWER: u32 = DATA - Sizes::CHUNKS as u32;
const REST: u32 = ANSWER - Sizes::CHUNKS as u32;

enum Chunk {
    /// The GPU is copying the chunk, in this stage.
    Copying { slot: usize, step: u64 },
    /// The chunk's `DATA` is under way, or its `ACK` is awaited.
    OnHost { slot: usize, index: usize, host_call: HostMessage },
    /// The sender has offered the chunk, and awaits the answer.
    Offered { slot: usize, index: usize, answer: HostMessage },
    /// The receiver is reading the chunk from the sender's GPU.
    Reading(Box<Reading>),
}

/// The messages with one peer in one direction, which run in order.
#[derive(Default)]
struct Flow {
    messages: VecDeque<DeviceMessage>,
    /// Whether the first message's `READY` has been sent, or awaited.
    has_begun: bool,
    /// A sender's `READY`, or a receiver's next `CHUNK`.
    awaited: Option<HostMessage>,
    /// How many chunks of the first message have been started. An empty message counts as one chunk.
    started: usize,
    chunks: VecDeque<Chunk>,
}

pub(super) struct Exchange<'r, 'p> {
    task: &'r mut RunningTask<'p>,
    /// The key is the peer, and whether this rank sends.
    flows: BTreeMap<(usize, bool), Flow>,
    free_outgoing: Vec<usize>,
    free_incoming: Vec<usize>,
    /// Control messages that are being sent.
    signals: VecDeque<HostMessage>,
    offers: Offers,
    moved: bool,
}

impl<'r, 'p> Exchange<'r, 'p> {
    pub fn run(task: &'r mut RunningTask<'p>, messages: Vec<DeviceMessage>) -> Result<()> {
        let (free_outgoing, free_incoming) = ((0..Sizes::CHUNKS).collect(), (0..Sizes::CHUNKS).collect());
        let (flows, signals) = Default::default();
        let offers = Offers::new(messages.iter().any(|it| task.proxy.topology.direct.carries(it)));
        let mut exchange = Self { task, flows, free_outgoing, free_incoming, signals, offers, moved: false };
        // Starting with a different peer on each rank spreads the load.
        let mut order = Vec::new();
        for message in messages {
            let flow = exchange.flows.entry((message.peer, message.sends)).or_default();
            if flow.messages.is_empty() {
                order.push((message.peer, message.sends));
            }
            flow.messages.push_back(message);
        }
        // The cause must be recorded before a dropped host message aborts the communicator.
        exchange.run_in(order).map_err(|error| exchange.task.proxy.host.state.fail(error))
    }

    fn run_in(&mut self, mut order: Vec<(usize, bool)>) -> Result<()> {
        let mut idle = RunningClock::new();
        loop {
            for &key in &order {
                let mut flow = self.flows.remove(&key).expect("finished flows leave the order");
                let outcome = self.advance(&mut flow);
                if !flow.messages.is_empty() {
                    self.flows.insert(key, flow);
                }
                outcome?;
            }
            order.retain(|key| self.flows.contains_key(key));
            while self.signals.front().map_or(Ok(false), HostMessage::has_ended)? {
                self.signals.pop_front();
            }
            if order.is_empty() && self.signals.is_empty() {
                return self.skip_spare_step();
            }
            if std::mem::take(&mut self.moved) {
                idle = RunningClock::new();
            } else {
                // Host messages have timeouts of their own, which name the peer.
                let mut chunks = self.flows.values().flat_map(|flow| &flow.chunks);
                let awaits_stream = chunks.any(|chunk| matches!(chunk, Chunk::Copying { .. }));
                self.task.pause(&mut idle, awaits_stream || self.is_staging_offers())?;
            }
        }
    }

    fn advance(&mut self, flow: &mut Flow) -> Result<()> {
        let message = flow.messages[0];
        let count = message.bytes.div_ceil(self.sizes().chunk).max(1);
        let advance = if message.sends { Self::send } else { Self::receive };
        advance(self, flow, &message, count).map_err(|error| self.explain(error, &message))?;
        if flow.started == count && flow.chunks.is_empty() {
            flow.messages.pop_front();
            (flow.has_begun, flow.started, self.moved) = (false, 0, true);
        }
        Ok(())
    }

    /// A control message that times out would otherwise describe itself, and not the user's message.
    fn explain(&self, error: Error, message: &DeviceMessage) -> Error {
        if error.kind() != ErrorKind::Timeout
            || self.task.proxy.host.fault().is_some()
            || !error.ranks().contains(&message.peer)
        {
            return error;
        }
        let (rank, peer, limit) = (self.task.proxy.topology.rank, message.peer, self.task.timeout);
        let (what, amount) =
            (if message.sends { "send" } else { "receive" }, message.element.amount(message.bytes));
        let text = format!(
            "a {what} of {amount} on the GPU of rank {rank} timed out after {limit:?} waiting for rank {peer}, where the \
             matching call was not made, was made on host memory, or is held up by its stream; raise IGNIS_TIMEOUT if \
             that is expected"
        );
        Error::about(ErrorKind::Timeout, [peer], text)
    }

    fn send(&mut self, flow: &mut Flow, message: &DeviceMessage, count: usize) -> Result<()> {
        let (topology, peer) = (&self.task.proxy.topology, message.peer);
        let window = topology.window_of(peer).and(topology.window_of(topology.rank));
        if !std::mem::replace(&mut flow.has_begun, true) {
            flow.awaited = Some(self.control_message(Route::From(peer.into()), READY, vec![0; 2])?);
        }
        if let Some(ready) = &flow.awaited {
            if !ready.has_ended()? {
                return Ok(());
            }
            check_shapes(topology.rank, message, &ready.words)?;
            flow.awaited = None;
            if message.bytes == 0 {
                flow.started = count;
                return self.announce(peer, 0, &Offer::default());
            }
        }
        while flow.started < count
            && let Some(slot) = self.free_outgoing.pop()
        {
            let (from, len) = self.part(message, flow.started);
            let to = match window {
                Some(window) => self.in_window(window, slot),
                None => self.offer(message, slot, len).unwrap_or(self.staged(slot).device),
            };
            flow.chunks.push_back(self.copy(slot, Span { from, to, len })?);
            flow.started += 1;
        }
        let first_index = flow.started - flow.chunks.len();
        for (index, chunk) in (first_index..).zip(&mut flow.chunks) {
            let Chunk::Copying { slot, step } = *chunk else { continue };
            if !self.task.has_passed(step) {
                break;
            }
            let offer = self.offers.take(slot);
            self.announce(peer, slot, &offer)?;
            if !offer.0.is_empty() {
                let answer = self.control_message(Route::From(peer.into()), ANSWER + slot as u32, vec![0])?;
                *chunk = Chunk::Offered { slot, index, answer };
                continue;
            }
            let host_call = match window {
                Some(_) => self.control_message(Route::From(peer.into()), ACK, Vec::new())?,
                None => {
                    self.data_message(Route::To(peer), DATA, self.staged(slot), self.part(message, index).1)?
                }
            };
            *chunk = Chunk::OnHost { slot, index, host_call };
        }
        flow.chunks.iter_mut().try_for_each(|chunk| self.hear_answer(message, chunk))?;
        while let Some(Chunk::OnHost { slot, host_call, .. }) = flow.chunks.front()
            && host_call.has_ended()?
        {
            self.free_outgoing.push(*slot);
            flow.chunks.pop_front();
            self.moved = true;
        }
        Ok(())
    }

    fn receive(&mut self, flow: &mut Flow, message: &DeviceMessage, count: usize) -> Result<()> {
        let (peer, from_peer) = (message.peer, Route::From(message.peer.into()));
        let window = self.task.proxy.topology.window_of(peer);
        if !std::mem::replace(&mut flow.has_begun, true) {
            self.signal(peer, READY, shape(message).into())?;
            flow.awaited = Some(self.await_announcement(peer)?);
        }
        let unsent = self.flows.get(&(peer, true)).filter(|_| message.overwrites_send);
        if let Some(announced) = &flow.awaited
            && announced.has_ended()?
            && unsent.is_none_or(|send| send.started > flow.started)
            && (window.is_some() || !self.free_incoming.is_empty())
        {
            let (to, len) = self.part(message, flow.started);
            // The remainder keeps a garbled slot number inside the window.
            let their_slot = announced.words[0] as usize % Sizes::CHUNKS;
            match window {
                _ if len == 0 => self.moved = true,
                Some(window) => {
                    let from = self.in_window(window, their_slot);
                    flow.chunks.push_back(self.copy(their_slot, Span { from, to, len })?);
                }
                None => {
                    let slot = self.free_incoming.pop().expect("one is free");
                    let (index, offer) = (flow.started, Offer::from_words(&announced.words));
                    flow.chunks.push_back(if offer.0.is_empty() {
                        let host_call =
                            self.data_message(from_peer, DATA, self.staged(Sizes::CHUNKS + slot), len)?;
                        Chunk::OnHost { slot, index, host_call }
                    } else {
                        self.begin_reading(message, index, [their_slot, slot], offer)
                    });
                }
            }
            flow.started += 1;
            let is_last = flow.started == count;
            flow.awaited = if is_last { None } else { Some(self.await_announcement(peer)?) };
        }
        for chunk in &mut flow.chunks {
            self.advance_reading(message, chunk)?;
            if let Chunk::OnHost { slot, index, ref host_call } = *chunk
                && host_call.has_ended()?
            {
                let (to, len) = self.part(message, index);
                *chunk = self.copy(slot, Span { from: self.staged(Sizes::CHUNKS + slot).device, to, len })?;
            }
        }
        while let Some(&Chunk::Copying { slot, step }) = flow.chunks.front()
            && self.task.has_passed(step)
        {
            flow.chunks.pop_front();
            self.moved = true;
            match window {
                Some(_) => self.signal(peer, ACK, Vec::new())?,
                None => self.free_incoming.push(slot),
            }
        }
        Ok(())
    }

    fn sizes(&self) -> Sizes {
        self.task.proxy.topology.sizes
    }

    /// The address and length of a message's chunk.
    fn part(&self, message: &DeviceMessage, index: usize) -> (u64, u64) {
        let offset = index * self.sizes().chunk;
        (message.address + offset as u64, self.sizes().chunk.min(message.bytes - offset) as u64)
    }

    fn in_window(&self, window: u64, slot: usize) -> u64 {
        window + (self.sizes().window_chunks_at() + slot * self.sizes().chunk) as u64
    }

    /// Outgoing slots come first, then incoming ones.
    fn staged(&self, slot: usize) -> PinnedAddress {
        self.task.proxy.control.staging().at(slot * self.sizes().chunk)
    }

    fn copy(&mut self, slot: usize, span: Span) -> Result<Chunk> {
        self.moved = true;
        Ok(Chunk::Copying { slot, step: self.task.release([0; 8], |_| KernelStep::copy(&[span]))? })
    }

    /// How many cards the `CHUNK`s between this rank and `peer` have room for.
    fn cards_for(&self, peer: usize) -> usize {
        let topology = &self.task.proxy.topology;
        if topology.window_of(peer).is_some() { 0 } else { topology.direct.most_cards }
    }

    fn announce(&mut self, peer: usize, slot: usize, offer: &Offer) -> Result<()> {
        self.signal(peer, CHUNK, offer.to_words(slot as u64, self.cards_for(peer)))
    }

    fn await_announcement(&mut self, peer: usize) -> Result<HostMessage> {
        self.control_message(Route::From(peer.into()), CHUNK, Offer::room(self.cards_for(peer)))
    }

    fn signal(&mut self, peer: usize, tag: u32, words: Vec<u64>) -> Result<()> {
        let host_call = self.control_message(Route::To(peer), tag, words)?;
        self.signals.push_back(host_call);
        Ok(())
    }

    fn control_message(&mut self, route: Route, tag: u32, words: Vec<u64>) -> Result<HostMessage> {
        self.moved = true;
        HostMessage::of_words(&self.task.proxy.host, (route, tag), words, Some(self.task.timeout))
    }

    fn data_message(&mut self, route: Route, tag: u32, slot: PinnedAddress, len: u64) -> Result<HostMessage> {
        let region = Region::new(slot.host as *const u8, len as usize);
        self.moved = true;
        // SAFETY: a slot is not reused until its message has ended.
        unsafe {
            HostMessage::of_memory(&self.task.proxy.host, (route, tag), region, Some(self.task.timeout))
        }
    }
}

fn shape(message: &DeviceMessage) -> [u64; 2] {
    [message.bytes as u64, message.element.code().into()]
}

fn check_shapes(rank: usize, send: &DeviceMessage, wanted: &[u64]) -> Result<()> {
    if shape(send) == wanted {
        return Ok(());
    }
    let (peer, sent) = (send.peer, send.element.amount(send.bytes));
    let received = ElementType::from_code(wanted[1] as u32)
        .map_or("?".into(), |element| format!("{} of {element}", wanted[0] as usize / element.size()));
    let field = if shape(send)[1] == wanted[1] { "size" } else { "type" };
    let message = format!(
        "ranks disagree on the {field} of a GPU message: rank {rank} sends {sent}, but rank {peer} receives {received}"
    );
    Err(Error::about(ErrorKind::Mismatch, [rank, peer], message))
}
