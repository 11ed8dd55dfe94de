//! The owner's end of a session. It carries out one request at a time, in order, so a peer that asks for too much
//! only fills its own link.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::catalog::Catalog;
use super::import::{Exporter, Import, Importer};
use super::mailbox::{Mail, Mailbox};
use super::notes::Notification;
use super::pieces::{Piece, Pieces, Position};
use super::rdma::Pending;
use super::region::{Access, LeaseKind, RegionState, Use};
use super::session::End;
use super::streaming::Stream;
use super::wire::{Envelope, Grant, Invitation, Message, Opened, Refusal, Request, Route, Verb, WINDOW};
use super::worker::Progress;
use super::{MOST_REGIONS, STEP};
use crate::base::error::garbled;
use crate::base::log::log_later;
use crate::transport::{Sleeper, WaitSet};
use crate::{Error, Result};

/// How many steps one pass makes, before other sessions get their turn.
const STEPS_PER_PASS: usize = 4;
/// How long a link must have been quiet before the owner may stop watching it.
const REST_AFTER: Duration = Duration::from_millis(5);
/// A long pull shows the initiator this often that it is moving.
const REPORT_EVERY: usize = 64 * STEP;

pub struct Owner {
    catalog: Arc<Catalog>,
    mailbox: Arc<Mailbox>,
    /// The id of the initiator's agent, and its name.
    peer: (u128, Arc<str>),
    route: Route,
    mail: Mail,
    stream: Option<Stream>,
    /// The regions that the peer has opened, by its handles, and whether it has been offered each.
    regions: BTreeMap<u64, (Arc<RegionState>, bool)>,
    exporter: Exporter,
    importer: Importer,
    /// The peer's regions that are mapped here, with their sizes.
    imports: BTreeMap<u64, (Import, usize)>,
    accepting: Option<Pending<()>>,
    request: Vec<u8>,
    pieces: Vec<Piece>,
    /// The number of the latest request, and of those that the peer has cancelled since.
    number: u64,
    cancelled: BTreeSet<u64>,
    job: Option<Job>,
    quiet_since: Option<Instant>,
    is_resting: bool,
}

struct Job {
    verb: Verb,
    /// The pieces that are being copied, or why they are not.
    usage: Result<Use, Refusal>,
    position: Position,
    /// What a pull reads, unless that is one of the session's imports.
    import: Option<Import>,
    note: Option<Notification>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Copying,
    /// All bytes are in place, and the note waits for room.
    Notifying,
    /// Its outcome is in the outgoing message.
    Answering,
}

impl Owner {
    pub fn new(catalog: Arc<Catalog>, mailbox: Arc<Mailbox>, peer: (u128, Arc<str>), route: Route) -> Self {
        let (mail, regions, exporter, importer, imports, request, pieces, cancelled) = Default::default();
        Self {
            catalog,
            mailbox,
            peer,
            route,
            mail,
            stream: None,
            regions,
            exporter,
            importer,
            imports,
            accepting: None,
            request,
            pieces,
            number: 0,
            cancelled,
            job: None,
            quiet_since: None,
            is_resting: false,
        }
    }

    fn hear(&mut self, message: Message, stream: &Stream) -> io::Result<()> {
        let holder = |handle| (self.mailbox.port.port, handle);
        match message {
            Message::Open { handle, grant, proof } => self.open(handle, grant, proof, stream),
            Message::Close { handle } => {
                self.regions.remove(&handle).inspect(|(region, _)| region.close(holder(handle)));
            }
            Message::Released { handle, epoch } => {
                self.regions.get(&handle).inspect(|(region, _)| region.release(holder(handle), epoch));
            }
            Message::Cancel(number) if (self.number..=self.number + WINDOW as u64).contains(&number) => {
                self.cancelled.insert(number);
            }
            Message::Cancel(_) => {}
            Message::WantQueuePair => {
                let invitation = self.invite();
                self.mailbox.send(&Message::Invitation(invitation));
            }
            Message::Attention => (self.is_resting, self.quiet_since) = (false, None),
            Message::Unmap { region } => drop(self.imports.remove(&region)),
            _ => return Err(garbled("a message that only an owner sends")),
        }
        Ok(())
    }

    fn invite(&mut self) -> Result<Invitation, String> {
        self.accepting = None;
        self.mailbox.replace_queue_pair(None).map_err(|error| error.to_string())?;
        let rdma =
            self.catalog.rdma.as_ref().filter(|_| self.route == Route::Rdma).ok_or("it has no adapter")?;
        let (invitation, queue_pair, accepting) = rdma.invite().map_err(|error| error.to_string())?;
        self.accepting = Some(accepting);
        self.mailbox.replace_queue_pair(Some(queue_pair)).map_err(|error| error.to_string())?;
        Ok(invitation)
    }

    fn open(&mut self, handle: u64, grant: Grant, proof: [u8; 32], stream: &Stream) {
        let answer = |outcome| self.mailbox.send(&Message::Opened { handle, outcome });
        let found = self.catalog.find(grant, (self.peer.0, handle), proof).and_then(|region| {
            match self.regions.get(&handle) {
                Some((known, _)) if known.id != region.id => Err(Refusal::InvalidTicket),
                None if self.regions.len() >= MOST_REGIONS => Err(Refusal::TooManyTickets),
                _ => Ok(region),
            }
        });
        let (region, is_offered) = match found {
            Ok(region) => self.regions.entry(handle).or_insert((region, false)),
            Err(refusal) => return answer(Err(refusal)),
        };
        let descriptor = match &region.registration {
            _ if self.route != Route::Rdma || grant.access == Access::Local => Err(String::new()),
            Ok(registration) => registration.remote().map(|it| it.to_bytes()).map_err(|it| it.to_string()),
            Err(why) => Err(why.clone()),
        };
        let link = stream.local().filter(|_| grant.access.allows(false));
        let kind = descriptor.is_ok().then_some(LeaseKind::Posting).or(link.map(|_| LeaseKind::Pulling));
        region.open((&self.mailbox, handle), kind, |lease| {
            answer(lease.map(|lease| {
                let link = link.filter(|_| !std::mem::replace(is_offered, true));
                // SAFETY: the region cannot be revoked during this call.
                let offer = link.and_then(|link| unsafe { self.exporter.offer(region, link, true) });
                Opened { lease, offer: offer.map(|offer| (offer, region.gate.slot)), descriptor }
            }))
        });
    }

    /// Takes the next request, or data that no request wants any more. Returns whether it has got anywhere.
    fn take_request(&mut self, stream: &mut Stream) -> io::Result<bool> {
        let Some(envelope) = stream.envelope()? else { return Ok(false) };
        if envelope.number <= self.number && envelope.request_bytes == 0 {
            let is_taken = stream.receive_data(None)? == Ok(true);
            stream.incoming.take_if(|_| is_taken);
            return Ok(is_taken);
        } else if envelope.number != self.number + 1 {
            return Err(garbled("a request out of turn"));
        } else if !stream.receive_request(&mut self.request)? {
            return Ok(false);
        }
        let request = Request::decode(&self.request, &mut self.pieces);
        let Request { handle, verb, note } =
            request.ok_or_else(|| garbled("a request that cannot be read"))?;
        let (mut import, mut source_size) = (None, usize::MAX);
        if let Verb::Pull { offer, slot, epoch } = verb {
            let link = stream.local().ok_or_else(|| garbled("an offer from another host"))?;
            let Poll::Ready(offered) = self.importer.accept(&offer, link) else { return Ok(false) };
            // A region that has been revoked is not kept, since the word to unmap it may have come already.
            let is_there = self.importer.gates.as_ref().is_some_and(|gates| gates.read(slot) == epoch);
            match offered {
                Some(Import::Kernel(_)) | None => import = offered,
                Some(mapped) if is_there && self.imports.len() < MOST_REGIONS => {
                    self.imports.insert(offer.region, (mapped, offer.size));
                }
                Some(_) => {}
            }
            source_size = self.imports.get(&offer.region).map_or(offer.size, |(_, size)| *size);
        }
        let region = self.regions.get(&handle).map(|(region, _)| region);
        // A peer closes a ticket as soon as it hears of its revocation.
        let usage = region.ok_or(Refusal::Revoked).and_then(|region| {
            let writes = matches!(verb, Verb::Write | Verb::Pull { .. });
            if !matches!(verb, Verb::Notify) && !region.access.allows(writes)
                || region.access == Access::Local
            {
                return Err(Refusal::AccessDenied);
            }
            let pieces =
                Pieces::new(&self.pieces, [region.size(), source_size]).map_err(|_| Refusal::OutOfBounds)?;
            region.begin(pieces, writes, None)
        });
        let note = note.zip(region).map(|(data, region)| Notification {
            data: data.to_vec(),
            sender: Arc::clone(&self.peer.1),
            region: region.id,
        });
        self.number += 1;
        self.request.clear();
        while self.cancelled.first().is_some_and(|&number| number < self.number) {
            self.cancelled.pop_first();
        }
        stream.incoming.take_if(|envelope| envelope.data_bytes == 0);
        self.job =
            Some(Job { verb, usage, position: Position::default(), import, note, stage: Stage::Copying });
        Ok(true)
    }

    /// Copies some more of a job's bytes. Returns whether it has got anywhere.
    fn copy(&mut self, job: &mut Job, usage: &Use, stream: &mut Stream) -> io::Result<Result<bool, Refusal>> {
        let (number, before) = (self.number, job.position.bytes);
        let is_done = |position: Position| position.bytes == usage.pieces().bytes;
        let step = match job.verb {
            _ if self.cancelled.contains(&number) => Err(Refusal::Cancelled),
            Verb::Notify => usage.publish().map(|()| true),
            // A message that was sent from the region's own memory is good only if that was there to its end.
            Verb::Read if is_done(job.position) => usage.enter().map(|_| true),
            Verb::Read => {
                stream.start(Envelope { number, ..Envelope::default() });
                let added = stream.add_data(usage, &mut job.position, true);
                if stream.outcome().is_some() {
                    job.stage = Stage::Answering;
                }
                return Ok(added.map(|()| true));
            }
            Verb::Write if is_done(job.position) => Ok(true),
            Verb::Write => match stream.envelope()? {
                None => Ok(false),
                Some(envelope) if envelope.number != number || envelope.request_bytes > 0 => {
                    return Err(garbled("a request before the end of a write"));
                }
                Some(_) => stream.receive_data(Some((usage, &mut job.position)))?.inspect(|&is_taken| {
                    stream.incoming.take_if(|_| is_taken);
                }),
            },
            Verb::Pull { offer, slot, epoch } => {
                let import =
                    self.imports.get_mut(&offer.region).map(|(import, _)| import).or(job.import.as_mut());
                let is_there = |it: &Importer| it.gates.as_ref().map(|gates| gates.read(slot) == epoch);
                let pulled = match (is_there(&self.importer), import.zip(stream.local())) {
                    // SAFETY: the pieces were checked against the size that this import was offered with.
                    (Some(true), Some((import, link))) => unsafe {
                        self.importer.pull((import, link, &self.catalog.copier), usage, &mut job.position)
                    },
                    _ => Err(Refusal::Declined),
                };
                if before / REPORT_EVERY != job.position.bytes / REPORT_EVERY {
                    stream.start(Envelope { number, ..Envelope::default() });
                }
                if is_there(&self.importer) == Some(false) {
                    Err(Refusal::Cancelled)
                } else {
                    pulled.map(|()| true)
                }
            }
        };
        if step.is_ok() && (is_done(job.position) || matches!(job.verb, Verb::Notify)) {
            job.stage = Stage::Notifying;
        }
        Ok(step)
    }

    /// Returns whether it has got anywhere.
    fn step(&mut self, stream: &mut Stream) -> io::Result<bool> {
        let Some(mut job) = self.job.take() else { return self.take_request(stream) };
        let outcome = self.advance(&mut job, stream);
        if job.stage == Stage::Answering && !stream.is_sending() {
            self.mailbox.answered.store(self.number, SeqCst);
        } else {
            self.job = Some(job);
        }
        outcome
    }

    fn advance(&mut self, job: &mut Job, stream: &mut Stream) -> io::Result<bool> {
        if !stream.flush(job.usage.as_ref().ok())? {
            return Ok(false);
        }
        if job.stage == Stage::Copying {
            let usage = std::mem::replace(&mut job.usage, Err(Refusal::Failed));
            let step =
                usage.as_ref().map_or_else(|&it| Ok(Err(it)), |usage| self.copy(job, usage, stream))?;
            job.usage = step.and(usage);
            if job.usage.is_ok() && job.stage == Stage::Copying {
                return Ok(step == Ok(true));
            }
        }
        if job.stage != Stage::Answering {
            if !stream.flush(None)? {
                return Ok(false);
            }
            if self.cancelled.contains(&self.number) {
                job.usage = Err(Refusal::Cancelled);
            }
            let outcome = job.usage.as_ref().map(drop).map_err(|&refusal| refusal);
            if let Some(note) = job.note.take().filter(|_| outcome.is_ok()) {
                // The user may close the agent as soon as it has the note, and before the answer is out.
                let landed = self.mailbox.landed.swap(self.number, SeqCst);
                job.note = self.catalog.notes.put(note, &self.mailbox.waker).err();
                if job.note.is_some() {
                    self.mailbox.landed.store(landed, SeqCst);
                    return Ok(false);
                }
            }
            stream.start(Envelope { number: self.number, outcome: Some(outcome), ..Envelope::default() });
            job.stage = Stage::Answering;
        }
        stream.flush(None)
    }

    fn serve(&mut self, stream: &mut Stream, may_rest: bool) -> io::Result<Progress> {
        while let Some(message) = self.mail.messages.pop_front() {
            self.hear(message, stream)?;
        }
        if let Some(accepting) = &mut self.accepting
            && let Poll::Ready(outcome) =
                accepting.as_mut().poll(&mut Context::from_waker(&self.mailbox.waker))
        {
            self.accepting = None;
            let _ = outcome
                .inspect_err(|error| log_later!(INFO, "{} did not connect: {error}", self.mailbox.peer));
        }
        if self.is_resting {
            return Ok(Progress::Idle);
        }
        let mut steps = 0;
        while steps < STEPS_PER_PASS && self.step(stream)? {
            steps += 1;
            // Looking for a request costs a system call, which the answer should not wait for. A pull's steps are long.
            if self
                .job
                .as_ref()
                .is_none_or(|job| matches!(job.verb, Verb::Pull { .. }) && job.position.bytes > 0)
            {
                break;
            }
        }
        if stream.end_pass() || steps > 0 {
            self.quiet_since = None;
            return Ok(Progress::Moved);
        }
        let is_quiet = may_rest && self.job.is_none() && stream.incoming.is_none();
        if is_quiet && self.quiet_since.get_or_insert_with(Instant::now).elapsed() >= REST_AFTER {
            self.is_resting = true;
            self.mailbox.send(&Message::Resting(self.number));
            return Ok(Progress::Idle);
        }
        Ok(Progress::Blocked)
    }
}

impl End for Owner {
    fn pass(&mut self, may_rest: bool) -> Result<Progress> {
        self.mailbox.collect(&mut self.mail);
        let Some(mut stream) = self.stream.take().or_else(|| self.mail.link.take().map(Stream::new)) else {
            return Ok(Progress::Idle);
        };
        let progress = self.serve(&mut stream, may_rest);
        self.stream = Some(stream);
        progress.map_err(|error| self.mailbox.lost(format_args!("is given up: {error}")))
    }

    fn arm(&mut self, sleeper: &Sleeper, wait: &mut WaitSet) {
        let wants_data = |job: &Job| job.stage == Stage::Copying && matches!(job.verb, Verb::Write);
        if let Some(stream) = &mut self.stream {
            stream.arm(self.job.as_ref().is_none_or(wants_data), sleeper, wait);
        }
        if self.quiet_since.is_some_and(|since| since.elapsed() < 2 * REST_AFTER) {
            wait.at_most(REST_AFTER);
        }
    }

    fn disarm(&mut self) {
        self.stream.iter_mut().for_each(Stream::disarm);
    }

    fn shrink(&mut self) {
        self.stream.iter_mut().for_each(Stream::shrink);
        self.importer.shrink();
        (self.request, self.pieces) = Default::default();
    }

    fn finish(&mut self, cause: &Error) {
        if self.stream.take().is_some() {
            log_later!(DEBUG, "no longer serving a peer: {cause}");
        }
        (self.job, self.accepting, self.imports, self.importer, self.mail) = Default::default();
        // A region keeps a holder whose adapter would not stop, so that claims fail.
        if self.mailbox.replace_queue_pair(None).is_ok() {
            for (handle, (region, _)) in std::mem::take(&mut self.regions) {
                region.close((self.mailbox.port.port, handle));
            }
        }
    }
}
