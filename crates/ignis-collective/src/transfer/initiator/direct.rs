//! Transfers that the initiator carries out by itself, and the recalls that interrupt them.

use std::fmt::Display;
use std::ops::Range;
use std::task::Poll;
use std::time::Instant;

use super::{Initiator, STOP_WITHIN, TransferState};
use crate::base::log::log_later;
use crate::transfer::completion::Path;
use crate::transfer::gate::CLOSED;
use crate::transfer::pieces::{Piece, Position};
use crate::transfer::region::Use;
use crate::transfer::streaming::Stream;
use crate::transfer::wire::{Lease, Message, Refusal};
use crate::{Error, ErrorKind, Result};

/// After a step of more bytes than this, the pass ends.
const SHORT: usize = 128 << 10;

pub struct Direct {
    pub transfer: TransferState,
    /// Whether it is pulled, or else posted.
    is_pulled: bool,
    position: Position,
    /// What the region's gate said after the last step. The lease must be as new before the next.
    gate: Option<u64>,
    /// Why it is to stop, and since when.
    failure: Option<(Error, Instant)>,
}

enum Step {
    Waiting,
    Moved,
    Done(Path),
    /// It has let go of both regions, and has a failure.
    Stopped,
    /// It must begin again, in whichever way is left.
    Again,
}

pub fn is_barred(lease: &Lease, usage: &Use, writes: bool) -> bool {
    lease.barred.forbids(usage.pieces().list().iter().map(Piece::remote_range), writes)
}

impl Direct {
    pub fn new(transfer: TransferState, is_pulled: bool) -> Self {
        Self { transfer, is_pulled, position: Position::default(), gate: None, failure: None }
    }

    pub fn stop(&mut self, cause: Error) {
        self.failure.get_or_insert((cause, Instant::now()));
    }

    pub fn is_stopping(&self) -> bool {
        self.failure.is_some()
    }
}

impl Initiator {
    pub(super) fn recall(&mut self, handle: u64, epoch: u64, range: Range<usize>, is_exclusive: bool) {
        // An owner closes the queue pair of a peer that answers late, which says nothing against the network.
        self.card.breaks = 0;
        let Some(lease) = self.tickets.find(handle).and_then(|ticket| ticket.lease.as_mut()) else { return };
        lease.barred.add(range, is_exclusive);
        lease.epoch = epoch;
        let is_next = self.queue.first_key_value().is_some_and(|(_, next)| next.remote.handle == handle);
        match self.direct.as_mut().filter(|direct| direct.transfer.remote.handle == handle) {
            // The answer follows once the adapter has stopped.
            Some(direct) if direct.is_stopping() => return,
            Some(Direct { transfer: TransferState { data: Ok(usage), writes, .. }, position, .. })
                if is_barred(lease, usage, *writes) && position.bytes > 0 =>
            {
                let cause = Refusal::InUse.into_error(&self.mailbox.peer);
                return self.direct.iter_mut().for_each(|direct| direct.stop(cause.clone()));
            }
            // The claim may have ended before the transfer was started.
            Some(direct) if direct.position.bytes == 0 => {
                let direct = self.direct.take().expect("it was there above");
                self.start(direct.transfer);
            }
            Some(_) => {}
            // An idle peer would only be recalled again.
            None if !is_next => return self.tickets.release(handle),
            None => {}
        }
        self.mailbox.send(&Message::Released { handle, epoch: Some(epoch) });
    }

    pub(super) fn hear_revocation(&mut self, handle: u64) {
        self.card.breaks = 0;
        self.tickets.revoke(handle);
        match self.direct.as_mut().filter(|direct| direct.transfer.remote.handle == handle) {
            Some(direct) => direct.stop(Refusal::Revoked.into_error(&self.mailbox.peer)),
            None => self.tickets.release(handle),
        }
    }

    /// Replaces the queue pair. The owner hears of that first, so nothing is on its way once the leases are given up.
    pub(super) fn reconnect(&mut self, why: impl Display) {
        log_later!(DEBUG, "connecting to {} again: {why}", self.mailbox.peer);
        self.card.ask(why, &self.mailbox);
        self.tickets.release_all();
    }

    /// Returns whether the transfer has moved, and whether that was quick.
    pub(super) fn advance_direct(&mut self, stream: &Stream) -> (bool, bool) {
        let Some(mut direct) = self.direct.take() else { return (false, true) };
        let before = direct.position.bytes;
        let step = match direct.is_pulled {
            true => self.pull(&mut direct, stream),
            false => self.post(&mut direct).unwrap_or_else(|why| {
                self.reconnect(why);
                // An owner that has not waited for the answer to its recall may have exposed the range long ago.
                if direct.failure.take_if(|(cause, _)| cause.kind() == ErrorKind::InUse).is_some() {
                    direct.transfer.has_asked = false;
                }
                Step::Again
            }),
        };
        let outcome = (!matches!(step, Step::Waiting), direct.position.bytes - before <= SHORT);
        match (step, direct.failure.is_some()) {
            (Step::Waiting | Step::Moved, _) => self.direct = Some(direct),
            (Step::Done(path), false) => self.conclude(direct.transfer, path),
            (_, false) => self.start(direct.transfer),
            (_, true) => {
                let (cause, _) = direct.failure.expect("it has one");
                // Nobody waits for a puller's answer to a recall, and without its lease it would need the owner again.
                if !direct.is_pulled || cause.kind() != ErrorKind::Cancelled {
                    self.tickets.release(direct.transfer.remote.handle);
                }
                direct.transfer.finish(Err(cause));
            }
        }
        outcome
    }

    fn pull(&mut self, direct: &mut Direct, stream: &Stream) -> Step {
        let ticket = self.tickets.find(direct.transfer.remote.handle).filter(|_| direct.failure.is_none());
        let (Some(ticket), Ok(usage), Some(link)) = (ticket, &direct.transfer.data, stream.local()) else {
            return Step::Stopped;
        };
        let (Some((import, slot)), Some(lease)) = (&mut ticket.import, &ticket.lease) else {
            return Step::Again;
        };
        for has_copied in [false, true] {
            let read = || self.importer.gates.as_ref().map_or(CLOSED, |gates| gates.read(*slot));
            let gate = *direct.gate.get_or_insert_with(read);
            // The recall or the revocation is on its way.
            if gate == CLOSED || gate > lease.epoch {
                return if has_copied { Step::Moved } else { Step::Waiting };
            }
            direct.gate = None;
            if direct.position.bytes == usage.pieces().bytes {
                return Step::Done(import.path());
            }
            if has_copied {
                break;
            }
            // SAFETY: the pieces were checked against the ticket's size, which is the offer's.
            if unsafe { self.importer.pull((import, link, &self.copier), usage, &mut direct.position) }
                .is_err()
            {
                ticket.import = None;
                return Step::Again;
            }
        }
        Step::Moved
    }

    fn post(&mut self, direct: &mut Direct) -> Result<Step, String> {
        let (Poll::Ready(Some(connection)), Ok(usage)) = (self.card.connection(), &direct.transfer.data)
        else {
            return Ok(Step::Again);
        };
        let remote = self
            .tickets
            .find(direct.transfer.remote.handle)
            .and_then(|it| it.descriptor.as_ref().ok().copied());
        let regions =
            usage.region.registration.as_ref().ok().zip(remote).filter(|_| direct.failure.is_none());
        let mut step = || -> ignis_rdma::Result<_> {
            let mut has_moved = connection.collect()?;
            if let Some(regions) = regions {
                has_moved |= connection.post(
                    regions,
                    (usage.pieces(), &mut direct.position),
                    direct.transfer.writes,
                )?;
            }
            let is_posted = regions.is_none() || direct.position.bytes == usage.pieces().bytes;
            Ok((has_moved, is_posted && connection.settle()?))
        };
        let (has_moved, is_settled) = step().map_err(|error| error.to_string())?;
        if is_settled && regions.is_some() {
            self.card.breaks = 0;
            if let Err(refusal) = usage.publish() {
                direct.stop(refusal.into_error("this agent"));
            }
            return Ok(Step::Done(Path::Rdma));
        } else if is_settled {
            return Ok(Step::Stopped);
        } else if direct.failure.as_ref().is_some_and(|(_, since)| since.elapsed() >= STOP_WITHIN) {
            self.card.breaks = 0;
            return Err("a transfer that was to stop has not".into());
        }
        Ok(if has_moved { Step::Moved } else { Step::Waiting })
    }
}
