//! Runs a set of transfers together, a chunk at a time, in whatever order the peers allow.
//!
//! ```text
//! receiver: READY (count, type)
//! sender:   copies a chunk to a free outgoing slot, then NOTICE (slot)
//!   within a domain:  the receiver copies it out of the sender's window, then TAKEN
//!   between domains:   DATA, from the sender's staging area to the receiver's, which copies it out
//! ```
//!
//! An outgoing slot is taken only for a receiver that is ready, and an incoming one only for a chunk that
//! is there, so every slot comes free again and transfers that pair up cannot deadlock.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use ignis_cuda::step::{Span, Step};
use ignis_reduce::DataType;

use super::lane::Staging;
use super::plan::{Sizes, Transfer};
use super::proxy::Run;
use crate::model::call::{Message, Region, Route};
use crate::runtime::{CallHandle, Executor};
use crate::{Error, ErrorKind, Result};

const READY: u32 = u32::MAX;
const NOTICE: u32 = u32::MAX - 1;
const TAKEN: u32 = u32::MAX - 2;
const DATA: u32 = u32::MAX - 3;

/// A host message in flight.
struct Letter {
    driver: Arc<Executor>,
    started: CallHandle,
    /// The contents of all but `DATA`.
    words: Vec<u64>,
}

impl Letter {
    fn has_ended(&self) -> Result<bool> {
        if self.started.is_done() { self.started.wait(None).map(|_| true) } else { Ok(false) }
    }
}

impl Drop for Letter {
    fn drop(&mut self) {
        if !self.started.is_done() {
            self.driver.abort();
            let _ = self.started.wait(None);
        }
    }
}

enum Chunk {
    /// The GPU is copying it, in this step.
    Copying { slot: usize, step: u64 },
    /// It is the host's turn: `DATA` is under way, or `TAKEN` is awaited.
    Travelling { slot: usize, index: usize, letter: Letter },
}

/// The transfers with one peer in one direction, which run in order.
#[derive(Default)]
struct Flow {
    transfers: VecDeque<Transfer>,
    /// Whether the first transfer's `READY` has been sent, or awaited.
    has_begun: bool,
    /// A sender's `READY`, or a receiver's next `NOTICE`.
    awaited: Option<Letter>,
    /// How many chunks of the first transfer have been started. An empty one has a notice, and counts 1.
    started: usize,
    chunks: VecDeque<Chunk>,
}

pub(super) struct Exchange<'r, 'p> {
    run: &'r mut Run<'p>,
    /// By peer, and whether it is the sending side.
    flows: BTreeMap<(usize, bool), Flow>,
    free_outgoing: Vec<usize>,
    free_incoming: Vec<usize>,
    /// Notes that need no answer.
    posted: VecDeque<Letter>,
    moved: bool,
}

impl<'r, 'p> Exchange<'r, 'p> {
    pub fn run(run: &'r mut Run<'p>, transfers: Vec<Transfer>) -> Result<()> {
        let (free_outgoing, free_incoming) = ((0..Sizes::CHUNKS).collect(), (0..Sizes::CHUNKS).collect());
        let mut exchange = Self {
            run,
            flows: BTreeMap::new(),
            free_outgoing,
            free_incoming,
            posted: VecDeque::new(),
            moved: false,
        };
        // Starting with a different peer on each rank spreads the load.
        let mut order = Vec::new();
        for transfer in transfers {
            let flow = exchange.flows.entry((transfer.peer, transfer.sends)).or_default();
            order.extend(flow.transfers.is_empty().then_some((transfer.peer, transfer.sends)));
            flow.transfers.push_back(transfer);
        }
        let outcome = exchange.run_in(order);
        outcome.map_err(|error| exchange.fail(error))
    }

    /// The cause must be known before a dropped letter aborts the communicator.
    fn fail(&self, error: Error) -> Error {
        self.run.proxy.driver.state.fail(error)
    }

    fn run_in(&mut self, mut order: Vec<(usize, bool)>) -> Result<()> {
        let mut last_moved = Instant::now();
        loop {
            for &key in &order {
                let mut flow = self.flows.remove(&key).expect("finished flows leave the order");
                let outcome = self.advance(&mut flow);
                if !flow.transfers.is_empty() {
                    self.flows.insert(key, flow);
                }
                outcome?;
            }
            order.retain(|key| self.flows.contains_key(key));
            while self.posted.front().map_or(Ok(false), Letter::has_ended)? {
                self.posted.pop_front();
            }
            if order.is_empty() && self.posted.is_empty() {
                return Ok(());
            }
            if std::mem::take(&mut self.moved) {
                last_moved = Instant::now();
            } else {
                // Letters have timeouts of their own, which name the peer.
                let mut chunks = self.flows.values().flat_map(|flow| &flow.chunks);
                self.run.pause(
                    last_moved.elapsed(),
                    chunks.any(|chunk| matches!(chunk, Chunk::Copying { .. })),
                )?;
            }
        }
    }

    fn advance(&mut self, flow: &mut Flow) -> Result<()> {
        let transfer = flow.transfers[0];
        let count = transfer.bytes.div_ceil(self.sizes().chunk).max(1);
        if transfer.sends {
            self.send(flow, &transfer, count)
        } else {
            self.receive(flow, &transfer, count)
        }?;
        if flow.started == count && flow.chunks.is_empty() {
            flow.transfers.pop_front();
            (flow.has_begun, flow.started, self.moved) = (false, 0, true);
        }
        Ok(())
    }

    fn send(&mut self, flow: &mut Flow, transfer: &Transfer, count: usize) -> Result<()> {
        let (fabric, peer) = (&self.run.proxy.fabric, transfer.peer);
        let window = fabric.window_of(peer).and(fabric.window_of(fabric.rank));
        if !std::mem::replace(&mut flow.has_begun, true) {
            flow.awaited = Some(self.note(Route::From(peer.into()), READY, [0; 2])?);
        }
        if let Some(ready) = &flow.awaited {
            if !ready.has_ended()? {
                return Ok(());
            }
            check_shapes(fabric.rank, transfer, &ready.words)?;
            flow.awaited = None;
            if transfer.bytes == 0 {
                flow.started = count;
                return self.post(peer, NOTICE, [0; 2]);
            }
        }
        while flow.started < count
            && let Some(slot) = self.free_outgoing.pop()
        {
            let (from, len) = self.part(transfer, flow.started);
            let to = window.map_or(self.staged(slot).device, |window| self.in_window(window, slot));
            flow.chunks.push_back(self.copy(slot, Span { from, to, len })?);
            flow.started += 1;
        }
        let first_index = flow.started - flow.chunks.len();
        for (index, chunk) in (first_index..).zip(&mut flow.chunks) {
            let Chunk::Copying { slot, step } = *chunk else { continue };
            if !self.run.proxy.lane.has_passed(step) {
                break;
            }
            self.post(peer, NOTICE, [slot as u64, 0])?;
            let letter = match window {
                Some(_) => self.note(Route::From(peer.into()), TAKEN, [0; 2])?,
                None => self.data(Route::To(peer), self.staged(slot), self.part(transfer, index).1)?,
            };
            *chunk = Chunk::Travelling { slot, index, letter };
        }
        while let Some(Chunk::Travelling { slot, letter, .. }) = flow.chunks.front()
            && letter.has_ended()?
        {
            self.free_outgoing.push(*slot);
            flow.chunks.pop_front();
            self.moved = true;
        }
        Ok(())
    }

    fn receive(&mut self, flow: &mut Flow, transfer: &Transfer, count: usize) -> Result<()> {
        let (peer, from_peer) = (transfer.peer, Route::From(transfer.peer.into()));
        let window = self.run.proxy.fabric.window_of(peer);
        if !std::mem::replace(&mut flow.has_begun, true) {
            self.post(peer, READY, shape(transfer))?;
            flow.awaited = Some(self.note(from_peer, NOTICE, [0; 2])?);
        }
        let unsent = self.flows.get(&(peer, true)).filter(|_| transfer.overwrites_send);
        if let Some(notice) = &flow.awaited
            && notice.has_ended()?
            && unsent.is_none_or(|send| send.started > flow.started)
            && (window.is_some() || !self.free_incoming.is_empty())
        {
            let (to, len) = self.part(transfer, flow.started);
            // The remainder keeps a garbled slot number inside the window.
            let their_slot = notice.words[0] as usize % Sizes::CHUNKS;
            match window {
                _ if len == 0 => self.moved = true,
                Some(window) => {
                    let from = self.in_window(window, their_slot);
                    flow.chunks.push_back(self.copy(their_slot, Span { from, to, len })?);
                }
                None => {
                    let slot = self.free_incoming.pop().expect("one is free");
                    let letter = self.data(from_peer, self.staged(Sizes::CHUNKS + slot), len)?;
                    flow.chunks.push_back(Chunk::Travelling { slot, index: flow.started, letter });
                }
            }
            flow.started += 1;
            flow.awaited =
                (flow.started < count).then(|| self.note(from_peer, NOTICE, [0; 2])).transpose()?;
        }
        for chunk in &mut flow.chunks {
            if let Chunk::Travelling { slot, index, ref letter } = *chunk
                && letter.has_ended()?
            {
                let (to, len) = self.part(transfer, index);
                *chunk = self.copy(slot, Span { from: self.staged(Sizes::CHUNKS + slot).device, to, len })?;
            }
        }
        while let Some(&Chunk::Copying { slot, step }) = flow.chunks.front()
            && self.run.proxy.lane.has_passed(step)
        {
            flow.chunks.pop_front();
            self.moved = true;
            match window {
                Some(_) => self.post(peer, TAKEN, [0; 2])?,
                None => self.free_incoming.push(slot),
            }
        }
        Ok(())
    }

    fn sizes(&self) -> Sizes {
        self.run.proxy.fabric.sizes
    }

    /// The address and length of a transfer's chunk.
    fn part(&self, transfer: &Transfer, index: usize) -> (u64, u64) {
        let offset = index * self.sizes().chunk;
        (transfer.address + offset as u64, self.sizes().chunk.min(transfer.bytes - offset) as u64)
    }

    fn in_window(&self, window: u64, slot: usize) -> u64 {
        window + (self.sizes().window_chunks_at() + slot * self.sizes().chunk) as u64
    }

    /// Outgoing slots come first, then incoming ones.
    fn staged(&self, slot: usize) -> Staging {
        self.run.proxy.lane.staging().at(slot * self.sizes().chunk)
    }

    fn copy(&mut self, slot: usize, span: Span) -> Result<Chunk> {
        self.moved = true;
        Ok(Chunk::Copying { slot, step: self.run.release([0; 8], |_| Step::copy(&[span]))? })
    }

    fn post(&mut self, peer: usize, tag: u32, words: [u64; 2]) -> Result<()> {
        let letter = self.note(Route::To(peer), tag, words)?;
        self.posted.push_back(letter);
        Ok(())
    }

    fn note(&mut self, route: Route, tag: u32, words: [u64; 2]) -> Result<Letter> {
        let mut words = words.to_vec();
        self.start(route, tag, Region::new(words.as_mut_ptr().cast(), size_of_val(&*words)), words)
    }

    fn data(&mut self, route: Route, slot: Staging, len: u64) -> Result<Letter> {
        self.start(route, DATA, Region::new(slot.host as *const u8, len as usize), Vec::new())
    }

    fn start(&mut self, route: Route, tag: u32, region: Region, words: Vec<u64>) -> Result<Letter> {
        let driver = Arc::clone(&self.run.proxy.driver);
        let message =
            Message { route, tag, data_type: DataType::U8, region, timeout: Some(self.run.timeout) };
        // SAFETY: the memory is `words`, or a slot that is not reused until the letter has ended, and a
        // letter is not dropped before that.
        let started = unsafe { driver.queue_message(message)? };
        driver.wake_progress_thread();
        self.moved = true;
        Ok(Letter { driver, started, words })
    }
}

fn shape(transfer: &Transfer) -> [u64; 2] {
    [(transfer.bytes / transfer.data_type.size()) as u64, transfer.data_type as u64]
}

fn check_shapes(rank: usize, send: &Transfer, wanted: &[u64]) -> Result<()> {
    if shape(send) == wanted {
        return Ok(());
    }
    let wanted_type = DataType::ALL.get(wanted[1] as usize).map_or("?".into(), DataType::to_string);
    let message = format!(
        "ranks disagree on the size of a GPU message: rank {rank} sends {} elements of {}, but rank {} receives {} of {wanted_type}",
        shape(send)[0],
        send.data_type,
        send.peer,
        wanted[0]
    );
    Err(Error::about(ErrorKind::Mismatch, [rank, send.peer], message))
}
