//! Pairs receives with messages. No posted receive ever matches a message that is on offer, so each side need only
//! look for the other when it comes.

use std::io;
use std::time::Duration;

use ignis_os::limits;

use super::frame::{Envelope, Frame};
use super::index::Pattern;
use super::reading::Target;
use super::{Links, Matcher, Timer};
use crate::model::message::{Fit, Message};
use crate::runtime::completion::{Completion, cancelled};
use crate::runtime::engine::scratch::lack_of_memory;
use crate::runtime::payload::{Allocation, Payload};
use crate::{Error, ErrorKind, Result};

/// A receive may have a short timeout only to poll. Once it has matched, its timeout would fail the communicator.
const LEAST_LIMIT_ONCE_MATCHED: Duration = Duration::from_secs(2);

/// A message that no receive has matched, or that is coming into memory of the engine's.
pub struct Arrival {
    peer: usize,
    pub envelope: Envelope,
    pub stage: Stage,
    pub memory: Allocation,
    /// What it takes of the sender's window, once it is whole.
    weight: usize,
    /// Whether a receive may match it.
    is_on_offer: bool,
    /// The receive that waits for its data. While the message is on offer, that receive has been abandoned, and
    /// stays only so that the sender is not left halfway.
    pub receive: Option<u64>,
}

#[derive(Clone, Copy)]
pub enum Stage {
    /// Only the request to send has come, with the sender's number. It has no memory yet.
    Announced(u64),
    Coming,
    Whole,
}

impl Matcher {
    pub(super) fn begin_receive(&mut self, id: u64, message: &Message, links: &mut Links) -> Result<()> {
        let (pattern, arrivals) = (Pattern { peer: message.peer(), tag: message.tag() }, &self.arrivals);
        self.unmatched_messages.prepare_for(pattern, || {
            arrivals.iter().map(|(&serial, it)| (serial, it.peer, it.envelope.tag)).collect()
        });
        let is_on_offer = |serial| arrivals.get(&serial).is_some_and(|it| it.is_on_offer);
        if let Some(serial) = self.unmatched_messages.first(pattern, is_on_offer) {
            let Arrival { peer, envelope, .. } = arrivals[&serial];
            if self.commit(id, peer, envelope, links.state.rank)? {
                self.attach(serial, id, links)?;
            }
        } else if let Some(error) = pattern.peer.and_then(|peer| self.refusal(peer, links)) {
            self.end(id, |_| Err(error));
        } else {
            self.unmatched_receives.add_receive(pattern, id);
            self.unmatched_receives.sweep(|id| self.posted.get(&id).is_some_and(|posted| !posted.committed));
        }
        Ok(())
    }

    /// Takes an eager message, or a request to send with its sender's number. Returns where the payload will go.
    #[inline]
    pub(super) fn arrive(
        &mut self,
        peer: usize,
        envelope: Envelope,
        request: Option<u64>,
        links: &mut Links,
    ) -> Result<Target> {
        // A binding may let a rank go on after it has finished its calls.
        self.peer(peer).closing = None;
        let receive = self.find_receive(peer, envelope, links.state.rank)?;
        let alignment = receive.and_then(|id| self.alignment(id));
        self.arrived += 1;
        if let Some(id) = receive.filter(|_| alignment.is_none()) {
            self.posted[&id].completion.set_serial(self.arrived);
            request.into_iter().for_each(|request| self.queue(peer, Frame::ClearToSend(request)));
            return Ok(Target::Receive(id));
        }
        let (serial, stage, memory) =
            (self.arrived, Stage::Announced(request.unwrap_or(0)), Allocation::EMPTY);
        let arrival = Arrival { peer, envelope, stage, memory, weight: 0, is_on_offer: false, receive: None };
        self.arrivals.insert(serial, arrival);
        if request.is_none() {
            self.allocate(serial, alignment.unwrap_or(1), links)?;
        }
        match receive {
            Some(id) => self.attach(serial, id, links)?,
            None => self.offer(serial),
        }
        Ok(Target::Arrival(serial))
    }

    fn arrival(&mut self, serial: u64) -> &mut Arrival {
        self.arrivals.get_mut(&serial).expect("the message is kept")
    }

    /// What the memory for a receive must be aligned to, unless the receive has a buffer.
    fn alignment(&self, id: u64) -> Option<usize> {
        if let Fit::Allocated { alignment } = self.posted[&id].message.fit { Some(alignment) } else { None }
    }

    fn offer(&mut self, serial: u64) {
        let arrival = self.arrival(serial);
        arrival.is_on_offer = true;
        let (peer, tag) = (arrival.peer, arrival.envelope.tag);
        self.unmatched_messages.add_message(peer, tag, serial);
        self.unmatched_messages.sweep(|serial| self.arrivals.get(&serial).is_some_and(|it| it.is_on_offer));
    }

    /// Gives an arrival its memory. Most are small but they may be many, so the limits are checked at every step.
    pub(super) fn allocate(&mut self, serial: u64, alignment: usize, links: &Links) -> Result<()> {
        const STEP: usize = 256 << 10;
        let (bytes, before) = (self.arrival(serial).envelope.bytes, self.allocated);
        self.allocated = before.wrapping_add(bytes);
        let allocate = || -> io::Result<Allocation> {
            if self.allocated / STEP != before / STEP {
                limits::check_address_space(bytes.max(STEP))?;
                limits::check_memory(bytes.max(STEP))?;
            }
            Allocation::new(bytes, alignment)
        };
        let purpose =
            if self.arrivals[&serial].receive.is_some() { "a message" } else { "a message with no receive" };
        let memory = allocate().map_err(|error| lack_of_memory(bytes, purpose, error, &links.state))?;
        let arrival = self.arrival(serial);
        (arrival.memory, arrival.stage) = (memory, Stage::Coming);
        Ok(())
    }

    /// The oldest receive that takes the message. Probes that match it end on the way.
    #[inline]
    fn find_receive(&mut self, peer: usize, envelope: Envelope, rank: usize) -> Result<Option<u64>> {
        loop {
            let is_unmatched = |id| self.posted.get(&id).is_some_and(|posted| !posted.committed);
            match self.unmatched_receives.first_receive(peer, envelope.tag, is_unmatched) {
                Some(id) if !self.commit(id, peer, envelope, rank)? => {}
                found => return Ok(found),
            }
        }
    }

    /// Binds a receive to the message that it matches. If it does not take the message, it ends instead.
    #[inline]
    fn commit(&mut self, id: u64, peer: usize, envelope: Envelope, rank: usize) -> Result<bool> {
        let posted = self.call(id);
        let Message { element, fit, .. } = posted.message;
        if !posted.completion.commit() {
            self.end(id, |_| Err(cancelled()));
            return Ok(false);
        }
        if matches!(fit, Fit::Probe | Fit::TryProbe) {
            self.end(id, |_| Ok(envelope.received(peer, envelope.element)));
            return Ok(false);
        } else if !envelope.fits(&posted.message) {
            let error = misfit(&posted.message, envelope, peer, rank);
            if matches!(fit, Fit::Exact | Fit::UpToBytes) {
                return Err(error);
            }
            self.end(id, |_| Err(error));
            return Ok(false);
        }
        (posted.committed, posted.is_matched, posted.received) =
            (true, true, envelope.received(peer, element));
        let least = if fit == Fit::Exact { Duration::ZERO } else { LEAST_LIMIT_ONCE_MATCHED };
        posted.timer = Timer::new(Some(posted.timer.limit().max(least)));
        if posted.peer.replace(peer).is_none() {
            self.from_anyone -= 1;
            self.busy_peer(peer).calls += 1;
        }
        Ok(true)
    }

    /// Gives an arrival to the receive that has committed to it.
    fn attach(&mut self, serial: u64, id: u64, links: &mut Links) -> Result<()> {
        let posted = self.call(id);
        posted.arrival = Some(serial);
        posted.completion.set_serial(serial);
        let arrival = self.arrival(serial);
        arrival.is_on_offer = false;
        let (peer, stage, abandoned) = (arrival.peer, arrival.stage, arrival.receive.replace(id));
        if let Some(abandoned) = abandoned {
            self.end(abandoned, |_| Err(cancelled()));
        }
        match stage {
            Stage::Announced(request) => {
                self.queue(peer, Frame::ClearToSend(request));
                if let Some(alignment) = self.alignment(id) {
                    return self.allocate(serial, alignment, links);
                }
                self.arrivals.remove(&serial);
                self.call(id).arrival = None;
                self.peer(peer).announced.insert(request, Target::Receive(id));
            }
            Stage::Coming => {}
            Stage::Whole => self.hand_over(serial, id, links),
        }
        Ok(())
    }

    /// An arrival's last byte has been read.
    pub(super) fn note_whole(&mut self, serial: u64, weight: usize, links: &mut Links) {
        let arrival = self.arrival(serial);
        (arrival.stage, arrival.weight) = (Stage::Whole, weight);
        match arrival.receive.take() {
            Some(abandoned) if arrival.is_on_offer => self.end(abandoned, |_| Err(cancelled())),
            Some(id) => self.hand_over(serial, id, links),
            None => {}
        }
    }

    fn hand_over(&mut self, serial: u64, id: u64, links: &mut Links) {
        let Arrival { peer, envelope, memory, weight, .. } =
            self.arrivals.remove(&serial).expect("the message is kept");
        let posted = &self.posted[&id];
        if self.alignment(id).is_some() {
            let (received, element) = (posted.received, envelope.element);
            posted.completion.set_payload(Payload { memory, received, element, serial });
        } else if envelope.bytes > 0 {
            // SAFETY: `commit` found room for the message, and the receive's memory is ours until it finishes.
            unsafe { posted.message.region.start.copy_from_nonoverlapping(memory.start(), envelope.bytes) };
        }
        self.finish(id);
        self.release(peer, weight, links);
    }

    /// Forgets a receive that was cancelled or abandoned. A message that it has matched, and that came into memory
    /// of the engine's, goes to the next receive as if this one had never been made.
    pub fn withdraw(&mut self, completion: &Completion, links: &mut Links) -> Result<()> {
        let id = completion.number();
        let serial = match self.posted.get(&id) {
            Some(posted) if !posted.committed => {
                self.end(id, |_| Err(cancelled()));
                None
            }
            Some(posted) => posted.arrival.filter(|serial| !self.arrivals[serial].is_on_offer),
            None => completion.take_payload().map(|Payload { memory, received, element, serial }| {
                let (peer, stage) = (received.source, Stage::Whole);
                let envelope = Envelope { element, tag: received.tag, bytes: received.bytes };
                let arrival =
                    Arrival { peer, envelope, stage, memory, weight: 0, is_on_offer: false, receive: None };
                self.arrivals.insert(serial, arrival);
                serial
            }),
        };
        let Some(serial) = serial else { return Ok(()) };
        let Arrival { peer, envelope, .. } = *self.arrival(serial);
        match self.find_receive(peer, envelope, links.state.rank)? {
            Some(id) => self.attach(serial, id, links)?,
            None => self.offer(serial),
        }
        Ok(())
    }
}

#[cold]
fn misfit(receive: &Message, envelope: Envelope, peer: usize, rank: usize) -> Error {
    let Message { element, region, fit, .. } = *receive;
    let field = if element == envelope.element || fit == Fit::UpToBytes { "size" } else { "type" };
    let room = region.bytes / element.size();
    let wanted = match fit {
        Fit::Exact => format!("{room} of {element}"),
        Fit::Allocated { .. } => element.to_string(),
        _ => format!("up to {room} of {element}"),
    };
    let remedy = match (fit, field) {
        (Fit::Exact, "size") => "; for a message whose length is not known, use receive_up_to or probe",
        (Fit::Exact | Fit::UpToBytes, _) => "",
        (_, "size") => "; the message is still there for a receive with more room",
        _ => "; the message is still there for a receive of its type",
    };
    let message = format!(
        "ranks disagree on the {field} of a message with tag {}: rank {peer} sends {}, but rank {rank} receives {wanted}{remedy}",
        envelope.tag,
        envelope.element.amount(envelope.bytes),
    );
    Error::about(ErrorKind::Mismatch, [peer, rank], message)
}
