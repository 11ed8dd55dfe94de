//! The initiator's end of a session. Its transfers begin in the order in which they were started.

mod card;
mod direct;
mod served;
mod tickets;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use self::card::Card;
use self::direct::Direct;
use self::served::{Sent, Sources};
use self::tickets::Tickets;
use super::completion::{Completion, Path};
use super::copier::Copier;
use super::gate::Gate;
use super::import::Importer;
use super::mailbox::{Mail, Mailbox};
use super::rdma::Rdma;
use super::region::Use;
use super::remote::RemoteState;
use super::session::End;
use super::streaming::Stream;
use super::wire::{Message, Refusal, cancelled};
use super::worker::Progress;
use crate::base::error::garbled;
use crate::transport::{Sleeper, WaitSet};
use crate::{Error, ErrorKind, Result};

/// How many transfers one pass may begin, before the lock is offered to others.
const STEPS_PER_PASS: usize = 16;
/// How long a transfer that is to stop waits for the owner or the adapter, before it ends without them.
const STOP_WITHIN: Duration = Duration::from_millis(200);
/// How long answers may take to arrive after their owner has closed.
const LINGER: Duration = Duration::from_secs(3);

pub struct TransferState {
    remote: Arc<RemoteState>,
    completion: Arc<Completion>,
    /// Its pieces, or else the path that has carried them, once only its note is left.
    data: Result<Use, Path>,
    writes: bool,
    note: Option<Vec<u8>>,
    /// Whether the lease has been asked for since the transfer was started, and so cannot be out of date.
    has_asked: bool,
}

impl TransferState {
    pub fn new(
        remote: Arc<RemoteState>,
        completion: Arc<Completion>,
        usage: Use,
        writes: bool,
        note: Option<Vec<u8>>,
    ) -> Self {
        Self { remote, completion, data: Ok(usage), writes, note, has_asked: false }
    }

    fn finish(self, outcome: Result<Path>) {
        // Whoever sees the outcome may take the memory back at once.
        drop(self.data);
        self.completion.finish(outcome);
    }
}

pub struct Initiator {
    mailbox: Arc<Mailbox>,
    mail: Mail,
    stream: Option<Stream>,
    tickets: Tickets,
    importer: Importer,
    copier: Arc<Copier>,
    sources: Sources,
    card: Card,
    /// The tickets that callers are waiting to have opened.
    opening: Vec<(Arc<RemoteState>, Arc<Completion>)>,
    /// The transfers that have yet to begin, by their order.
    queue: BTreeMap<u64, TransferState>,
    /// The transfer that this end is carrying out by itself.
    direct: Option<Direct>,
    /// The requests that the owner has yet to answer, and the number of the latest.
    sent: VecDeque<Sent>,
    number: u64,
    /// The last request that a resting owner has had.
    resting_at: Option<u64>,
    /// The two numbers of the owner's goodbye, and when the session was seen to have ended.
    goodbye: (u64, u64),
    ended: Option<Instant>,
}

impl Initiator {
    /// `id` is this agent's.
    pub fn new(
        mailbox: Arc<Mailbox>,
        id: u128,
        gate: Gate,
        copier: Arc<Copier>,
        rdma: Option<(Arc<Rdma>, Duration)>,
    ) -> Self {
        let (mail, importer, opening, queue, sent, goodbye) = Default::default();
        Self {
            tickets: Tickets::new(Arc::clone(&mailbox), id),
            card: Card::new(rdma, &mailbox),
            sources: Sources::new(gate),
            mailbox,
            mail,
            stream: None,
            importer,
            copier,
            opening,
            queue,
            direct: None,
            sent,
            number: 0,
            resting_at: None,
            goodbye,
            ended: None,
        }
    }

    pub fn open(&mut self, remote: Arc<RemoteState>, completion: Arc<Completion>) {
        self.opening.push((remote, completion));
    }

    pub fn start(&mut self, transfer: TransferState) {
        match transfer.completion.is_cancelled.load(SeqCst) {
            true => transfer.finish(Err(cancelled())),
            false => drop(self.queue.insert(transfer.completion.order, transfer)),
        }
    }

    pub fn cancel(&mut self, completion: &Completion) {
        let is_it = |other: &Completion| other.order == completion.order;
        self.opening.extract_if(.., |(_, it)| is_it(it)).for_each(|(_, it)| it.finish(Err(cancelled())));
        if let Some(transfer) = self.queue.remove(&completion.order) {
            transfer.finish(Err(cancelled()));
        } else if let Some(direct) = self.direct.as_mut().filter(|it| is_it(&it.transfer.completion)) {
            direct.stop(cancelled());
        } else if let Some(index) =
            self.sent.iter().position(|it| it.transfer.as_ref().is_some_and(|it| is_it(&it.completion)))
        {
            self.cancel_request(index, cancelled());
        }
    }

    /// A transfer's bytes have all arrived. Its note goes next.
    fn conclude(&mut self, mut transfer: TransferState, path: Path) {
        if transfer.note.is_none() {
            return transfer.finish(Ok(path));
        }
        transfer.data = Err(path);
        self.start(transfer);
    }

    /// Returns `Pending` for a message whose handles have yet to arrive.
    fn hear(&mut self, stream: &Stream) -> Poll<Result<()>> {
        while let Some(message) = self.mail.messages.front() {
            let import = match (message, stream.local()) {
                (Message::Opened { outcome: Ok(opened), .. }, Some(link)) => match &opened.offer {
                    Some((offer, _)) => ready!(self.importer.accept(offer, link)),
                    None => None,
                },
                _ => None,
            };
            match self.mail.messages.pop_front().expect("it was there above") {
                Message::Opened { handle, outcome } => self.tickets.hear_answer(handle, outcome, import),
                Message::Recall { handle, epoch, range, is_exclusive } => {
                    self.recall(handle, epoch, range, is_exclusive)
                }
                Message::Revoked { handle } => self.hear_revocation(handle),
                Message::Invitation(invitation) => {
                    // An owner that has closed a queue pair no longer recalls the leases that it gave before.
                    self.tickets.release_all();
                    self.card.hear_invitation(invitation, &self.mailbox)?
                }
                Message::Resting(number) => self.resting_at = Some(number),
                Message::Goodbye { answered, landed } => self.goodbye = (answered, landed),
                _ => return Poll::Ready(Err(self.broken(garbled("a message that only an initiator sends")))),
            }
        }
        Poll::Ready(Ok(()))
    }

    fn broken(&self, error: io::Error) -> Error {
        self.mailbox.lost(format_args!("is lost, because the connection to it has failed: {error}"))
    }

    /// What a transfer with this ticket would take, from or to host memory.
    fn path_of(&mut self, remote: &RemoteState, stream: &Stream) -> Poll<Result<Path>> {
        let ticket = ready!(self.tickets.get(remote))?;
        let connection = ready!(self.card.connection());
        Poll::Ready(Ok(match (&ticket.import, stream.local()) {
            _ if connection.is_some() && ticket.descriptor.is_ok() => Path::Rdma,
            (Some((import, _)), _) => import.path(),
            (None, Some(link)) if !remote.access().allows(false) && self.importer.is_readable(link) => {
                Path::Kernel
            }
            _ => served::streamed_path(stream),
        }))
    }

    /// Begins the next transfer, or fails it. Returns whether it did either.
    fn begin(&mut self, stream: &mut Stream) -> bool {
        let Some((order, mut transfer)) = self.direct.is_none().then(|| self.queue.pop_first()).flatten()
        else {
            return false;
        };
        if self.card.has_dropped() {
            self.reconnect("its queue pair was closed");
        }
        let is_direct = match self.sent.back() {
            Some(last) if last.is_exclusive() => Poll::Pending,
            _ => self.is_direct(&mut transfer),
        };
        match is_direct {
            Poll::Ready(Err(error)) => transfer.finish(Err(error)),
            // It must not overtake a transfer that the owner is serving.
            Poll::Ready(Ok(true)) if self.sent.iter().all(Sent::is_note) => {
                self.direct = Some(Direct::new(transfer, stream.local().is_some()))
            }
            Poll::Ready(Ok(false)) if self.may_request(&transfer, stream) => self.request(transfer, stream),
            _ => {
                self.queue.insert(order, transfer);
                return false;
            }
        }
        true
    }

    /// Whether this end can carry out a transfer by itself, under its lease.
    fn is_direct(&mut self, transfer: &mut TransferState) -> Poll<Result<bool>> {
        let Ok(usage) = &transfer.data else { return Poll::Ready(Ok(false)) };
        let ticket = ready!(self.tickets.get(&transfer.remote))?;
        let has_card = ready!(self.card.connection()).is_some();
        let lack = usage.region.registration.as_ref().err().map(|why| ("this agent's", why));
        match lack.or(ticket.descriptor.as_ref().err().map(|why| ("its", why))) {
            _ if usage.pieces().bytes == 0 => return Poll::Ready(Ok(false)),
            Some((whose, why)) if self.card.is_required() => {
                let peer = &self.mailbox.peer;
                let message = format!(
                    "cannot reach {peer} with IGNIS_TRANSPORT=rdma: {whose} region is not registered ({why})"
                );
                return Poll::Ready(Err(Error::new(ErrorKind::InvalidSetting, message)));
            }
            None if has_card => {}
            _ if !transfer.writes
                && ticket.import.as_ref().is_some_and(|(it, _)| it.suits(usage.pieces())) => {}
            _ => return Poll::Ready(Ok(false)),
        }
        match ticket.lease.as_ref().map(|lease| direct::is_barred(lease, usage, transfer.writes)) {
            Some(false) => Poll::Ready(Ok(true)),
            Some(true) if transfer.has_asked => {
                Poll::Ready(Err(Refusal::InUse.into_error(&self.mailbox.peer)))
            }
            // Nobody is told when a range is exposed again.
            _ => {
                transfer.has_asked = true;
                self.tickets.ask(&transfer.remote);
                Poll::Pending
            }
        }
    }

    /// Returns whether anything has moved.
    fn advance(&mut self, stream: &mut Stream) -> Result<bool> {
        let mut has_moved = !self.mail.messages.is_empty() && self.hear(stream)?.is_ready();
        self.mail.dropped.drain(..).for_each(|handle| self.tickets.close(handle));
        self.card.advance(&self.mailbox)?;
        for (remote, completion) in std::mem::take(&mut self.opening) {
            match self.path_of(&remote, stream) {
                Poll::Ready(outcome) => completion.finish(outcome),
                Poll::Pending => self.opening.push((remote, completion)),
            }
        }
        if !self.sent.is_empty() || stream.is_sending() {
            self.send(stream).and_then(|()| self.receive(stream)).map_err(|error| self.broken(error))?;
        }
        for _ in 0..if self.ended.is_none() { STEPS_PER_PASS } else { 0 } {
            let has_begun = self.begin(stream);
            if has_begun {
                self.send(stream).map_err(|error| self.broken(error))?;
            }
            let (has_stepped, is_short) = self.advance_direct(stream);
            has_moved |= has_begun || has_stepped;
            if !(has_begun || has_stepped) || !is_short {
                break;
            }
        }
        if self.resting_at.take_if(|number| *number < self.number || stream.is_sending()).is_some() {
            self.mailbox.send(&Message::Attention);
        }
        Ok(stream.end_pass() || has_moved)
    }
}

impl End for Initiator {
    fn pass(&mut self, _: bool) -> Result<Progress> {
        self.mailbox.collect(&mut self.mail);
        let mut has_moved = false;
        if let Some(mut stream) = self.stream.take().or_else(|| self.mail.link.take().map(Stream::new)) {
            let outcome = self.advance(&mut stream);
            self.stream = Some(stream);
            has_moved = outcome?;
        }
        let is_moving = self.direct.is_some()
            || !self.sent.is_empty()
            || self.stream.as_ref().is_some_and(Stream::is_sending);
        let is_busy = is_moving || !self.queue.is_empty() || !self.opening.is_empty();
        if has_moved || is_busy != self.mailbox.is_busy.load(Relaxed) {
            self.mailbox.moves.store(self.mailbox.moves.load(Relaxed) + 1, Relaxed);
            self.mailbox.is_busy.store(is_busy, Relaxed);
        }
        Ok(match (has_moved && is_busy, is_moving || self.ended.is_some()) {
            (true, _) => Progress::Moved,
            (false, true) => Progress::Blocked,
            (false, false) => Progress::Idle,
        })
    }

    fn lingers(&mut self) -> bool {
        match self.ended {
            None => self.ended.replace(Instant::now()).is_none(),
            Some(ended) => {
                self.sent.front().is_some_and(|it| it.number <= self.goodbye.0) && ended.elapsed() < LINGER
            }
        }
    }

    fn arm(&mut self, sleeper: &Sleeper, wait: &mut WaitSet) {
        if let Some(stream) = &mut self.stream {
            stream.arm(!self.sent.is_empty(), sleeper, wait);
        }
        self.card.arm(&self.mailbox.waker);
        let is_stopping =
            self.direct.as_ref().is_some_and(Direct::is_stopping) || self.sent.iter().any(Sent::is_stopping);
        if is_stopping || self.ended.is_some() {
            wait.at_most(STOP_WITHIN / 10);
        }
    }

    fn disarm(&mut self) {
        self.stream.iter_mut().for_each(Stream::disarm);
    }

    fn shrink(&mut self) {
        self.stream.iter_mut().for_each(Stream::shrink);
        self.importer.shrink();
    }

    fn finish(&mut self, cause: &Error) {
        // Nothing may touch a transfer's memory once it has ended.
        (self.card, self.stream, self.importer, self.mail) = Default::default();
        self.sources.close();
        self.tickets.clear();
        for sent in self.sent.drain(..) {
            let outcome = if sent.number == self.goodbye.1 { Ok(sent.path) } else { Err(cause.clone()) };
            sent.transfer.into_iter().for_each(|transfer| transfer.finish(outcome.clone()));
        }
        let (direct, queue) = (self.direct.take().map(|it| it.transfer), std::mem::take(&mut self.queue));
        direct
            .into_iter()
            .chain(queue.into_values())
            .for_each(|transfer| transfer.finish(Err(cause.clone())));
        self.opening.drain(..).for_each(|(_, completion)| completion.finish(Err(cause.clone())));
    }
}
