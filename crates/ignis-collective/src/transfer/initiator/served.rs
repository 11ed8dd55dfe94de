//! Transfers that the owner carries out: the requests for them, their bytes, and the answers.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::{Initiator, STOP_WITHIN, TransferState};
use crate::Error;
use crate::base::error::garbled;
use crate::transfer::completion::Path;
use crate::transfer::gate::{CLOSED, Gate};
use crate::transfer::import::Exporter;
use crate::transfer::mailbox::Mailbox;
use crate::transfer::pieces::{Pieces, Position};
use crate::transfer::region::{RegionState, Use};
use crate::transfer::streaming::Stream;
use crate::transfer::wire::{Envelope, Mappable, Message, Refusal, Request, Verb, WINDOW};
use crate::transport::ShmLink;

/// Two copies through the ring cost less than a pull for a shorter write, and less than the kernel's for shorter pieces.
const LEAST_PULLED: usize = 16 << 10;
const LEAST_PULLED_PIECE: usize = 8 << 10;
/// How many messages one pass sends, and how many it receives.
const MESSAGES_PER_PASS: usize = 2;

/// A request that has not been answered.
pub struct Sent {
    pub number: u64,
    /// It is `None` once it has ended without the answer.
    pub transfer: Option<TransferState>,
    pub path: Path,
    verb: Verb,
    position: Position,
    /// Whether no request may follow before the answer.
    is_exclusive: bool,
    /// Why it is to stop, and since when.
    failure: Option<(Error, Instant)>,
}

impl Sent {
    pub fn is_exclusive(&self) -> bool {
        self.is_exclusive
    }

    pub fn is_note(&self) -> bool {
        matches!(self.verb, Verb::Notify)
    }

    pub fn is_stopping(&self) -> bool {
        self.failure.is_some() && self.transfer.is_some()
    }

    fn usage(&self) -> Option<&Use> {
        self.transfer.as_ref()?.data.as_ref().ok()
    }

    fn has_bytes_to_send(&self) -> bool {
        matches!(self.verb, Verb::Write)
            && self.usage().is_some_and(|it| self.position.bytes < it.pieces().bytes)
    }
}

/// This agent's regions, as the sources of writes that the owner pulls.
pub struct Sources {
    /// Open while a write may be pulled.
    gate: Option<Gate>,
    exporter: Exporter,
    /// How the owner has taken each region that it has mapped or declined, by their ids.
    known: BTreeMap<u64, (Weak<RegionState>, Option<Path>)>,
}

impl Sources {
    pub fn new(gate: Gate) -> Self {
        Self { gate: Some(gate), exporter: Exporter::default(), known: BTreeMap::new() }
    }

    pub fn close(&mut self) {
        (self.gate, self.known) = Default::default();
    }

    fn close_gate(&self) {
        self.gate.iter().for_each(|gate| gate.set(CLOSED));
    }

    fn remember(&mut self, region: &Arc<RegionState>, path: Option<Path>) {
        if self.known.insert(region.id, (Arc::downgrade(region), path)).is_none()
            && self.known.len().is_power_of_two()
        {
            self.known.retain(|_, (region, _)| region.strong_count() > 0);
        }
    }

    /// Offers a write's source to the owner, if that is better than streaming it.
    fn offer(&mut self, usage: &Use, link: &ShmLink, mailbox: &Arc<Mailbox>) -> Option<(Verb, Path)> {
        let (region, pieces, gate) = (&usage.region, usage.pieces(), self.gate.as_ref()?);
        let is_worth_it = match region.place.host() {
            Some(_) if pieces.bytes < LEAST_PULLED => false,
            Some(_) => {
                pieces.bytes / pieces.list().len() >= LEAST_PULLED_PIECE || region.place.segment().is_some()
            }
            None => pieces.bytes > 0,
        };
        let known = is_worth_it.then(|| self.known.get(&region.id).map(|(_, path)| *path))?;
        if known == Some(None) {
            return None;
        }
        // SAFETY: a revocation waits for this use.
        let offer = unsafe { self.exporter.offer(region, link, known.is_none()) }?;
        if offer.mapping.is_some() {
            region.add_importer(mailbox);
        }
        let path = match offer.mapping {
            Some(Mappable::Segment { .. }) => Path::Mapped,
            Some(Mappable::Vmm { .. }) => Path::Vmm,
            None => known.flatten().unwrap_or(Path::Kernel),
        };
        let epoch = gate.gates.next_epoch();
        gate.set(epoch);
        Some((Verb::Pull { offer, slot: gate.slot, epoch }, path))
    }
}

pub fn streamed_path(stream: &Stream) -> Path {
    if stream.local().is_some() { Path::SharedMemory } else { Path::Tcp }
}

impl Initiator {
    pub(super) fn may_request(&self, transfer: &TransferState, stream: &Stream) -> bool {
        // A write may be of bytes that an earlier read has yet to bring.
        let source = transfer.data.as_ref().ok().filter(|_| transfer.writes);
        let fills = |sent: &Sent, source: &Use| {
            matches!(sent.verb, Verb::Read)
                && sent.usage().is_some_and(|it| Arc::ptr_eq(&it.region, &source.region))
        };
        !stream.is_sending()
            && self.sent.len() < WINDOW
            && !self.sent.back().is_some_and(Sent::has_bytes_to_send)
            && !source.is_some_and(|source| self.sent.iter().any(|sent| fills(sent, source)))
    }

    pub(super) fn request(&mut self, transfer: TransferState, stream: &mut Stream) {
        let (verb, path) = match &transfer.data {
            &Err(path) => (Verb::Notify, path),
            Ok(_) if !transfer.writes => (Verb::Read, streamed_path(stream)),
            Ok(usage) => {
                let offered = stream.local().and_then(|link| self.sources.offer(usage, link, &self.mailbox));
                offered.unwrap_or((Verb::Write, streamed_path(stream)))
            }
        };
        // A read's note is sent once its bytes are here, and a pull that is declined is sent again.
        let is_read = matches!(verb, Verb::Read);
        let is_exclusive = is_read && transfer.note.is_some() || matches!(verb, Verb::Pull { .. });
        let request = Request {
            handle: transfer.remote.handle,
            verb,
            note: transfer.note.as_deref().filter(|_| !is_read),
        };
        let none = Pieces::default();
        self.number += 1;
        stream.start_request(self.number, |into| {
            request.encode(transfer.data.as_ref().map_or(&none, Use::pieces), into)
        });
        let (transfer, position) = (Some(transfer), Position::default());
        self.sent.push_back(Sent {
            number: self.number,
            transfer,
            path,
            verb,
            position,
            is_exclusive,
            failure: None,
        });
        self.add_data(stream);
    }

    fn add_data(&mut self, stream: &mut Stream) {
        let Some(last) = self.sent.back_mut().filter(|last| last.has_bytes_to_send()) else { return };
        let Some(TransferState { data: Ok(usage), .. }) = &last.transfer else { return };
        if let Err(refusal) = stream.add_data(usage, &mut last.position, false) {
            self.cancel_request(self.sent.len() - 1, refusal.into_error("this agent"));
        }
    }

    /// A read ends at once. Anything else waits a moment for the answer, which says whether it was carried out.
    pub(super) fn cancel_request(&mut self, index: usize, cause: Error) {
        let sent = &mut self.sent[index];
        self.mailbox.send(&Message::Cancel(sent.number));
        sent.is_exclusive |= sent.has_bytes_to_send();
        match sent.verb {
            Verb::Read => {
                return sent.transfer.take().into_iter().for_each(|it| it.finish(Err(cause.clone())));
            }
            Verb::Pull { .. } => self.sources.close_gate(),
            _ => {}
        }
        sent.failure.get_or_insert((cause, Instant::now()));
    }

    pub(super) fn send(&mut self, stream: &mut Stream) -> io::Result<()> {
        for _ in 0..MESSAGES_PER_PASS {
            let last = self.sent.back();
            if !stream.flush(last.and_then(Sent::usage))? {
                break;
            }
            let Some(last) = last.filter(|last| last.has_bytes_to_send() && last.failure.is_none()) else {
                break;
            };
            stream.start(Envelope { number: last.number, ..Envelope::default() });
            self.add_data(stream);
        }
        Ok(())
    }

    /// Takes a request's transfer, which the outgoing message may have been sent from.
    fn take_transfer(&mut self, index: usize, stream: &mut Stream) -> Option<TransferState> {
        if index + 1 == self.sent.len() {
            stream.detach(self.sent[index].usage());
        }
        self.sent[index].transfer.take()
    }

    pub(super) fn receive(&mut self, stream: &mut Stream) -> io::Result<()> {
        for index in 0..self.sent.len() {
            if let Some((cause, _)) =
                self.sent[index].failure.clone().filter(|it| it.1.elapsed() >= STOP_WITHIN)
            {
                self.take_transfer(index, stream).into_iter().for_each(|it| it.finish(Err(cause.clone())));
            }
        }
        let mut messages = 0;
        while messages < MESSAGES_PER_PASS
            && let Some(first) = self.sent.front_mut()
            && let Some(envelope) = stream.envelope()?
        {
            let is_read = matches!(first.verb, Verb::Read);
            if envelope.number != first.number
                || envelope.request_bytes > 0
                || envelope.data_bytes > 0 && !is_read
            {
                return Err(garbled("an answer to no request"));
            }
            let usage = first.transfer.as_ref().and_then(|transfer| transfer.data.as_ref().ok());
            match stream.receive_data(usage.map(|usage| (usage, &mut first.position)))? {
                Ok(true) => stream.incoming = None,
                Ok(false) => break,
                Err(refusal) => {
                    self.cancel_request(0, refusal.into_error("this agent"));
                    continue;
                }
            }
            messages += usize::from(envelope.data_bytes > 0);
            if let Some(outcome) = envelope.outcome {
                self.hear_outcome(outcome, stream)?;
            }
        }
        Ok(())
    }

    fn hear_outcome(&mut self, outcome: Result<(), Refusal>, stream: &mut Stream) -> io::Result<()> {
        let first = &self.sent[0];
        let is_streamed = matches!(first.verb, Verb::Read | Verb::Write);
        if outcome.is_ok()
            && is_streamed
            && first.usage().is_some_and(|it| first.position.bytes < it.pieces().bytes)
        {
            return Err(garbled("an answer before all bytes had moved"));
        }
        let transfer = self.take_transfer(0, stream);
        let Sent { verb, path, failure, .. } = self.sent.pop_front().expect("it was there above");
        let is_pull = matches!(verb, Verb::Pull { .. });
        if is_pull {
            self.sources.close_gate();
        }
        let Some(transfer) = transfer else { return Ok(()) };
        match (outcome, &transfer.data) {
            (Ok(()), Ok(usage)) if is_pull && path != Path::Kernel => {
                self.sources.remember(&usage.region, Some(path))
            }
            (Err(Refusal::Declined), Ok(usage)) if is_pull => self.sources.remember(&usage.region, None),
            _ => {}
        }
        match (outcome, failure) {
            (Ok(()), _) if matches!(verb, Verb::Read) => self.conclude(transfer, path),
            (Ok(()), _) => transfer.finish(Ok(path)),
            (Err(_), Some((cause, _))) => transfer.finish(Err(cause)),
            (Err(Refusal::Declined), None) if is_pull => self.start(transfer),
            (Err(refusal), None) => transfer.finish(Err(refusal.into_error(&self.mailbox.peer))),
        }
        Ok(())
    }
}
