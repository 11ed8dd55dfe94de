//! Chunks that the receiver reads by RDMA, from the sender's GPU into its own staging area.
//!
//! ```text
//! sender:   copies the chunk to its send buffer, then CHUNK (slot, tokens)
//! receiver: reads it, then ANSWER (whether it could)
//! sender:   REST, which is empty if it could, and otherwise is the chunk from the staging area
//! ```
//!
//! The receiver uses no chunk before its `REST`. That shows that the sender's call lasted while the chunk was read, so
//! that its memory was neither freed nor reused.
//!
//! A read can fail although both ranks are well, because other communicators share its queue pair. A call's steps are
//! all queued before it runs, so one spare step stages every chunk that is on offer, and the exchange offers no more.

use std::time::Duration;

use ignis_cuda::step::{Span, Step as KernelStep};

use super::{ANSWER, Chunk, Exchange, REST};
use crate::base::clock::RunningClock;
use crate::gpu::direct::Offer;
use crate::gpu::plan::{DeviceMessage, Sizes};
use crate::model::message::Route;
use crate::transport::RemoteRead;
use crate::{Error, ErrorKind, Result};

/// The sender's side of an exchange's reads.
pub(super) struct Offers {
    /// For each outgoing slot whose chunk is in the send buffer, the copy that would stage it.
    copies: [Option<Span>; Sizes::CHUNKS],
    /// For each outgoing slot, its chunk's offer until that has been sent.
    unsent: [Offer; Sizes::CHUNKS],
    spare_step: SpareStep,
}

#[derive(Clone, Copy, PartialEq)]
enum SpareStep {
    Absent,
    Unused,
    /// It has been released as this stage.
    Released(u64),
}

/// The receiver's side of one chunk.
pub(super) struct Reading {
    index: usize,
    /// The sender's outgoing slot, and this rank's incoming one.
    slots: [usize; 2],
    /// It is `None` if the read could not begin.
    read: Option<RemoteRead>,
    /// The time since bytes last landed.
    idle: RunningClock,
}

impl Offers {
    pub fn new(has_spare_step: bool) -> Self {
        let spare_step = if has_spare_step { SpareStep::Unused } else { SpareStep::Absent };
        Self { copies: Default::default(), unsent: Default::default(), spare_step }
    }

    /// The offer for the chunk in an outgoing slot, which is empty if that chunk is staged.
    pub fn take(&mut self, slot: usize) -> Offer {
        std::mem::take(&mut self.unsent[slot])
    }
}

impl Exchange<'_, '_> {
    /// Where a chunk goes in the send buffer, unless it must be staged.
    pub(super) fn offer(&mut self, message: &DeviceMessage, slot: usize, len: u64) -> Option<u64> {
        let (state, direct) = (&self.task.proxy.host.state, &self.task.proxy.topology.direct);
        if self.offers.spare_step != SpareStep::Unused || !direct.carries(message) {
            return None;
        }
        let (from, offer) =
            direct.offer(&state.rdma_peer(message.peer)?, slot * self.sizes().chunk, len as usize)?;
        self.offers.copies[slot] = Some(Span { from, to: self.staged(slot).device, len });
        self.offers.unsent[slot] = offer;
        Some(from)
    }

    /// Sends the `REST` of an offered chunk, once that is due.
    pub(super) fn hear_answer(&mut self, message: &DeviceMessage, chunk: &mut Chunk) -> Result<()> {
        let Chunk::Offered { slot, index, ref answer } = *chunk else { return Ok(()) };
        if !answer.has_ended()? {
            return Ok(());
        }
        let was_read = answer.words == [1];
        if !was_read && self.offers.spare_step == SpareStep::Unused {
            let spans: Vec<Span> = self.offers.copies.iter().flatten().copied().collect();
            self.offers.spare_step =
                SpareStep::Released(self.task.release([0; 8], |_| KernelStep::copy(&spans))?);
            self.moved = true;
        }
        if !was_read && self.is_staging_offers() {
            return Ok(());
        }
        self.offers.copies[slot] = None;
        let len = if was_read { 0 } else { self.part(message, index).1 };
        let host_call =
            self.data_message(Route::To(message.peer), REST + slot as u32, self.staged(slot), len)?;
        *chunk = Chunk::OnHost { slot, index, host_call };
        Ok(())
    }

    /// Whether the spare step has been released, and has yet to run.
    pub(super) fn is_staging_offers(&self) -> bool {
        matches!(self.offers.spare_step, SpareStep::Released(step) if !self.task.has_passed(step))
    }

    /// The plan counts on the spare step, so one that was not needed is released with nothing to do.
    pub(super) fn skip_spare_step(&mut self) -> Result<()> {
        if self.offers.spare_step == SpareStep::Unused {
            self.task.release([0; 8], |_| KernelStep::copy(&[]))?;
        }
        Ok(())
    }

    pub(super) fn begin_reading(
        &mut self,
        message: &DeviceMessage,
        index: usize,
        slots: [usize; 2],
        Offer(sources): Offer,
    ) -> Chunk {
        let (proxy, into) = (self.task.proxy, self.staged(Sizes::CHUNKS + slots[1]).host as *mut u8);
        proxy.topology.direct.list_staging(&proxy.control, self.sizes());
        let (peer, len) = (proxy.host.state.rdma_peer(message.peer), self.part(message, index).1 as usize);
        // SAFETY: the slot holds a whole chunk. It is this chunk's until the read has been dropped, which at the latest
        // happens with the exchange, before the proxy thread goes on to anything else.
        let read = peer.and_then(|peer| unsafe { peer.read(sources, into, len) });
        self.moved = true;
        Chunk::Reading(Box::new(Reading { index, slots, read, idle: RunningClock::new() }))
    }

    /// Moves a chunk's read on. Once that has ended, this answers the sender and awaits its `REST`.
    pub(super) fn advance_reading(&mut self, message: &DeviceMessage, chunk: &mut Chunk) -> Result<()> {
        /// A pause that lasts longer than this shows that the process was stopped.
        const LONGEST_PAUSE: Duration = Duration::from_millis(100);
        let Chunk::Reading(reading) = chunk else { return Ok(()) };
        let (peer, index, [their_slot, slot]) = (message.peer, reading.index, reading.slots);
        let mut was_read = false;
        if let Some(read) = &mut reading.read {
            let (before, outcome) = (read.landed(), read.advance());
            reading.idle.advance(LONGEST_PAUSE);
            if read.landed() > before {
                (reading.idle, self.moved) = (RunningClock::new(), true);
            }
            match outcome {
                Some(outcome) => was_read = outcome,
                None if reading.idle.now() < self.task.timeout => return Ok(()),
                None => {
                    let (rank, limit) = (self.task.proxy.topology.rank, self.task.timeout);
                    let message = format!(
                        "rank {rank} has read nothing of rank {peer}'s GPU memory for {limit:?}; check the RDMA network"
                    );
                    return Err(Error::about(ErrorKind::Timeout, [peer], message));
                }
            }
        }
        reading.read = None;
        self.signal(peer, ANSWER + their_slot as u32, vec![was_read.into()])?;
        let (into, len) =
            (self.staged(Sizes::CHUNKS + slot), if was_read { 0 } else { self.part(message, index).1 });
        let host_call = self.data_message(Route::From(peer.into()), REST + their_slot as u32, into, len)?;
        *chunk = Chunk::OnHost { slot, index, host_call };
        Ok(())
    }
}
