//! Advances a communicator's calls. It never blocks: `waiting` decides what to do between passes.

mod collective;
mod express;
mod links;
mod messages;
mod scratch;
mod turns;
mod waiting;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ignis_os::cpu::ticks;

use self::collective::{Runner, Step};
pub(crate) use self::express::Shape;
use self::express::{Bases, Recipes};
use self::links::Links;
use self::messages::Mailroom;
use crate::call::{Call, Checked, Message};
use crate::driver::Interrupted;
use crate::health::{Lane, Node, Stall};
use crate::journal::Entry;
use crate::signature::Signature;
use crate::ticket::{Outcome, Ticket};
use crate::{Error, ErrorKind, Received, Result};

/// A call that waits its turn. Its memory stays valid until its ticket is finished.
pub(crate) enum Job {
    /// `None` is a refused call, which still uses up its number.
    Collective(Option<Checked>, Arc<Ticket>),
    Message(Message, Arc<Ticket>),
}

/// Sends and receives that have ended, with their numbers.
type Finished = Vec<(u64, Arc<Ticket>, Outcome)>;

/// How long a call has gone without progress. The clock is read only once the engine has nothing to do.
#[derive(Default)]
struct Patience {
    limit: Duration,
    since: Option<Instant>,
}

impl Patience {
    #[inline]
    fn renew(&mut self) {
        self.since = None;
    }

    fn waited(&mut self, now: Instant) -> Duration {
        now.saturating_duration_since(*self.since.get_or_insert(now))
    }
}

/// The collective under way.
struct Running {
    /// `None` when the caller is the thread that runs the engine.
    ticket: Option<Arc<Ticket>>,
    patience: Patience,
    passes: u32,
    /// Whether it was long enough for its end to be worth timing.
    timed: bool,
    began: u64,
    timed_out: bool,
    /// The communicator has failed because of a later call.
    is_last: bool,
}

pub(crate) struct Engine {
    links: Links,
    runner: Runner,
    recipes: Recipes,
    running: Option<Running>,
    queue: VecDeque<(Option<Checked>, Arc<Ticket>)>,
    mailroom: Mailroom,
    finished: Finished,
    /// What the health thread was last told.
    stall: Option<Stall>,
    /// Its answer: the error to fail with if these ranks are still being waited for.
    verdict: Option<Error>,
    failure: Option<Error>,
}

impl Engine {
    pub fn new(node: Arc<Node>) -> Self {
        Self {
            links: Links::new(node),
            runner: Runner::default(),
            recipes: Recipes::default(),
            running: None,
            queue: VecDeque::new(),
            mailroom: Mailroom::default(),
            finished: Vec::new(),
            stall: None,
            verdict: None,
            failure: None,
        }
    }

    /// Runs a collective to its end by its recipe. Returns `None`, having done nothing, if it has none.
    ///
    /// # Safety
    /// The call's memory is valid, and its output unshared. No other call is in flight.
    #[inline]
    pub unsafe fn repeat(
        &mut self,
        call: &Call,
        timeout: Duration,
        interrupted: Interrupted<'_>,
    ) -> Option<Result<()>> {
        let (shape, bases) = Shape::of(call).filter(|_| self.failure.is_none())?;
        let recipe = self.recipes.find(&shape)?;
        let entry = self.links.node.journal.collectives.enter(recipe.signature);
        // SAFETY: the caller's promise.
        Some(match unsafe { recipe.run(bases, entry, &mut self.links) } {
            Ok(began) => {
                self.mark_ended(entry.sequence, began, false);
                Ok(())
            }
            // SAFETY: the caller's promise.
            Err(sent) => unsafe { self.take_over(call, entry, sent, timeout, interrupted) },
        })
    }

    /// # Safety
    /// As for `repeat`.
    #[cold]
    unsafe fn take_over(
        &mut self,
        call: &Call,
        entry: Entry,
        sent: usize,
        timeout: Duration,
        interrupted: Interrupted<'_>,
    ) -> Result<()> {
        let call = Call { timeout: call.timeout.or(Some(timeout)), ..call.clone() };
        let call = call.check(self.links.node.rank, self.links.node.layout.size())?;
        // SAFETY: the caller's promise. `conclude` returns only once the call has ended or been abandoned.
        unsafe { self.start(&call, entry, None) };
        self.runner.skip_sends(sent);
        self.runner.wake_peers(&mut self.links);
        self.conclude(entry.sequence, interrupted)
    }

    /// Runs a collective to its end, and keeps its recipe if it has one.
    ///
    /// # Safety
    /// As for `repeat`. `shape` is that of the call before it was checked.
    pub unsafe fn run(
        &mut self,
        call: &Checked,
        shape: Option<(Shape, Bases)>,
        interrupted: Interrupted<'_>,
    ) -> Result<()> {
        let sequence = self.links.node.journal.collectives.entered() + 1;
        // SAFETY: the caller's promise. `conclude` returns only once the call has ended or been abandoned.
        unsafe { self.begin(Some(call), None) };
        self.conclude(sequence, interrupted)?;
        if let Some((shape, (schedule, kernel))) = shape.zip(self.runner.whole_schedule(&call.request)) {
            self.recipes.learn(shape, call, schedule, kernel, &self.links);
        }
        Ok(())
    }

    fn conclude(&mut self, sequence: u64, interrupted: Interrupted<'_>) -> Result<()> {
        self.drive(|engine| engine.running.is_none(), interrupted);
        match &self.failure {
            Some(error) if self.links.node.journal.completed() < sequence => Err(error.clone()),
            _ => Ok(()),
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.running.is_none() && self.queue.is_empty() && self.mailroom.transfers.is_empty()
    }

    /// # Safety
    /// The call's memory stays valid until it ends or the engine fails.
    #[inline]
    unsafe fn begin(&mut self, call: Option<&Checked>, ticket: Option<Arc<Ticket>>) {
        if self.failure.is_some() {
            return self.report(ticket);
        }
        let journal = &self.links.node.journal;
        let entry = journal.collectives.enter(call.map_or(Signature::REFUSED, |call| call.signature));
        let Some(call) = call else {
            self.mark_ended(entry.sequence, ticks(), false);
            return self.report(ticket);
        };
        // SAFETY: the caller's promise.
        unsafe { self.start(call, entry, ticket) };
    }

    /// # Safety
    /// As for `begin`.
    unsafe fn start(&mut self, call: &Checked, entry: Entry, ticket: Option<Arc<Ticket>>) {
        let patience = Patience { limit: call.timeout.unwrap_or(Duration::MAX), since: None };
        self.running = Some(Running {
            ticket,
            patience,
            passes: 0,
            timed: false,
            began: 0,
            timed_out: false,
            is_last: false,
        });
        // SAFETY: the caller's promise.
        if let Err(error) = unsafe { self.runner.begin(call, entry, &self.links) } {
            self.fail(error);
        }
    }

    #[inline]
    fn mark_ended(&self, sequence: u64, began: u64, timed: bool) {
        let journal = &self.links.node.journal;
        journal.collectives.mark_begun(sequence, began);
        journal.collectives.mark_ended(sequence, if timed { ticks() } else { began });
        journal.complete(sequence);
    }

    #[inline]
    fn report(&self, ticket: Option<Arc<Ticket>>) {
        if let Some(ticket) = ticket {
            let node = &self.links.node;
            node.finish(&ticket, self.failure.clone().map_or(Ok(Received { source: node.rank }), Err));
        }
    }

    /// Takes whatever other threads have left for the engine.
    #[inline]
    pub fn attend(&mut self) -> bool {
        let wanted = self.links.node.take_attention();
        if wanted {
            self.take_inbox();
        }
        wanted
    }

    fn take_inbox(&mut self) {
        let node = Arc::clone(&self.links.node);
        let inbox = node.take_inbox();
        if !inbox.links.is_empty() {
            self.links.spread_out();
        }
        for (peer, lane, link) in inbox.links {
            self.links.install(lane, peer, link);
            if lane == Lane::Messages {
                self.mailroom.introduce(peer);
            }
        }
        self.verdict = inbox.verdict.or(self.verdict.take());
        if let Some(error) = node.fault() {
            match self.running.as_mut().filter(|_| node.spares(self.runner.sequence)) {
                Some(running) => running.is_last = true,
                None => self.fail(error),
            }
        }
        for job in inbox.jobs {
            match job {
                Job::Collective(call, ticket) => self.queue.push_back((call, ticket)),
                Job::Message(_, ticket) if self.failure.is_some() => self.report(Some(ticket)),
                Job::Message(message, ticket) => {
                    let id = node.journal.messages.enter(message.signature()).sequence;
                    node.journal.messages.mark_begun(id, ticks());
                    let patience = Patience { limit: message.timeout.unwrap_or(Duration::MAX), since: None };
                    // SAFETY: a job's memory stays valid until its ticket is finished.
                    let posted = unsafe {
                        self.mailroom.post(id, message, ticket, patience, &self.links, &mut self.finished)
                    };
                    posted.unwrap_or_else(|error| self.fail(error));
                }
            }
        }
        self.report_messages();
    }

    /// Gives every call one step. Returns whether anything changed.
    #[inline]
    fn pass(&mut self) -> bool {
        let mut moved = self.attend();
        if self.running.is_some() {
            moved |= self.advance_collective();
        } else if let Some((call, ticket)) = self.queue.pop_front() {
            // SAFETY: a job's memory stays valid until its ticket is finished.
            unsafe { self.begin(call.as_ref(), Some(ticket)) };
            moved = true;
        }
        if !self.mailroom.transfers.is_empty() {
            moved |= self.advance_messages();
        }
        moved
    }

    #[inline]
    fn advance_collective(&mut self) -> bool {
        /// A call that takes more passes than this has taken long enough to time.
        const BRIEF: u32 = 64;
        let step = self.runner.advance(&mut self.links).unwrap_or_else(|error| {
            self.fail(error);
            Step::Moved
        });
        let Some(running) = &mut self.running else { return true };
        // After the first sends, this is hidden in the wait for the peers.
        if running.passes == 0 {
            running.began = ticks();
            self.links.node.journal.collectives.mark_begun(self.runner.sequence, running.began);
        }
        running.passes = running.passes.saturating_add(1);
        match step {
            Step::Idle => return false,
            Step::Moved => running.timed |= running.passes > 1,
            Step::Finished => {
                let (began, timed, ticket) =
                    (running.began, running.timed || running.passes > BRIEF, running.ticket.take());
                let is_last = running.is_last;
                self.running = None;
                self.mark_ended(self.runner.sequence, began, timed);
                self.report(ticket);
                if is_last {
                    self.take_inbox();
                }
                self.resume();
                return true;
            }
        }
        running.patience.renew();
        true
    }

    fn advance_messages(&mut self) -> bool {
        let moved = self.mailroom.advance(&mut self.links, &mut self.finished).unwrap_or_else(|error| {
            self.fail(error);
            true
        });
        self.report_messages();
        moved
    }

    fn report_messages(&mut self) {
        if !self.finished.is_empty() {
            self.resume();
        }
        for (id, ticket, outcome) in self.finished.drain(..) {
            if outcome.is_ok() {
                self.links.node.journal.messages.mark_ended(id, ticks());
            }
            self.links.node.finish(&ticket, outcome);
        }
    }

    /// Tells the health thread that the wait it was told of is over.
    #[inline]
    fn resume(&mut self) {
        if self.stall.is_some() && self.is_idle() {
            self.stall = None;
            self.links.node.report_stall(None);
        }
    }

    /// Fails the communicator, and ends every call with its first error. No user's memory is touched afterwards.
    #[cold]
    pub fn fail(&mut self, error: Error) {
        self.failure = Some(self.links.node.fail(error));
        self.links.withdraw();
        self.report_messages();
        let running = self.running.take().and_then(|running| running.ticket);
        let queued = std::mem::take(&mut self.queue).into_iter().map(|(_, ticket)| ticket);
        let transfers =
            std::mem::take(&mut self.mailroom).transfers.into_values().map(|transfer| transfer.ticket);
        running.into_iter().chain(queued).chain(transfers).for_each(|ticket| self.report(Some(ticket)));
        self.resume();
    }

    /// Ends the links, once the peers have been told.
    pub fn close(&mut self) {
        self.attend();
        self.fail(Error::new(ErrorKind::InvalidUsage, "the communicator is closed"));
        self.links.close();
    }
}
