//! Advances a communicator's calls. It never blocks: `waiting` decides what to do between passes.

mod collective;
mod fast_path;
mod links;
mod messages;
mod scratch;
mod waiting;
mod yielding;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ignis_os::cpu::ticks;

use self::collective::{Runner, Step};
pub(crate) use self::fast_path::CacheKey;
use self::fast_path::{Bases, PlanCache};
use self::links::Links;
use self::messages::Matcher;
use crate::base::Interrupted;
use crate::model::call::{Call, Checked, Message};
use crate::model::recorder::Entry;
use crate::model::signature::Signature;
use crate::runtime::completion::{Completion, Outcome};
use crate::{Error, ErrorKind, Received, Result};
use crate::{membership::Stall, runtime::State, transport::Lane};

/// A call that waits its turn. Its memory stays valid until its completion is finished.
pub(crate) enum Job {
    /// `None` is a refused call, which still uses up its number.
    Collective(Option<Checked>, Arc<Completion>),
    Message(Message, Arc<Completion>),
}

/// Sends and receives that have ended, with their numbers.
type Finished = Vec<(u64, Arc<Completion>, Outcome)>;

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
    completion: Option<Arc<Completion>>,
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
    plan_cache: PlanCache,
    running: Option<Running>,
    queue: VecDeque<(Option<Checked>, Arc<Completion>)>,
    matcher: Matcher,
    finished: Finished,
    /// What the endpoint thread was last told.
    stall: Option<Stall>,
    /// Its answer: the error to fail with if these ranks are still being waited for.
    verdict: Option<Error>,
    failure: Option<Error>,
}

impl Engine {
    pub fn new(state: Arc<State>) -> Self {
        Self {
            links: Links::new(state),
            runner: Runner::default(),
            plan_cache: PlanCache::default(),
            running: None,
            queue: VecDeque::new(),
            matcher: Matcher::default(),
            finished: Vec::new(),
            stall: None,
            verdict: None,
            failure: None,
        }
    }

    /// Runs a collective to its end by its cached. Returns `None`, having done nothing, if it has none.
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
        let (shape, bases) = CacheKey::of(call).filter(|_| self.failure.is_none())?;
        let cached = self.plan_cache.find(&shape)?;
        let entry = self.links.state.recorder.collectives.enter(cached.signature);
        // SAFETY: the caller's promise.
        Some(match unsafe { cached.run(bases, entry, &mut self.links) } {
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
        let call = call.check(self.links.state.rank, self.links.state.topology.size())?;
        // SAFETY: the caller's promise. `conclude` returns only once the call has ended or been abandoned.
        unsafe { self.start(&call, entry, None) };
        self.runner.skip_sends(sent);
        self.runner.wake_peers(&mut self.links);
        self.conclude(entry.sequence, interrupted)
    }

    /// Runs a collective to its end, and keeps its cached if it has one.
    ///
    /// # Safety
    /// As for `repeat`. `shape` is that of the call before it was checked.
    pub unsafe fn run(
        &mut self,
        call: &Checked,
        shape: Option<(CacheKey, Bases)>,
        interrupted: Interrupted<'_>,
    ) -> Result<()> {
        let sequence = self.links.state.recorder.collectives.entered() + 1;
        // SAFETY: the caller's promise. `conclude` returns only once the call has ended or been abandoned.
        unsafe { self.begin(Some(call), None) };
        self.conclude(sequence, interrupted)?;
        if let Some((shape, (schedule, kernel))) = shape.zip(self.runner.whole_schedule(&call.request)) {
            self.plan_cache.learn(shape, call, schedule, kernel, &self.links);
        }
        Ok(())
    }

    fn conclude(&mut self, sequence: u64, interrupted: Interrupted<'_>) -> Result<()> {
        self.drive(|engine| engine.running.is_none(), interrupted);
        match &self.failure {
            Some(error) if self.links.state.recorder.completed() < sequence => Err(error.clone()),
            _ => Ok(()),
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.running.is_none() && self.queue.is_empty() && self.matcher.transfers.is_empty()
    }

    /// # Safety
    /// The call's memory stays valid until it ends or the engine fails.
    #[inline]
    unsafe fn begin(&mut self, call: Option<&Checked>, completion: Option<Arc<Completion>>) {
        if self.failure.is_some() {
            return self.report(completion);
        }
        let recorder = &self.links.state.recorder;
        let entry = recorder.collectives.enter(call.map_or(Signature::REFUSED, |call| call.signature));
        let Some(call) = call else {
            self.mark_ended(entry.sequence, ticks(), false);
            return self.report(completion);
        };
        // SAFETY: the caller's promise.
        unsafe { self.start(call, entry, completion) };
    }

    /// # Safety
    /// As for `begin`.
    unsafe fn start(&mut self, call: &Checked, entry: Entry, completion: Option<Arc<Completion>>) {
        let patience = Patience { limit: call.timeout.unwrap_or(Duration::MAX), since: None };
        self.running = Some(Running {
            completion,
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
        let recorder = &self.links.state.recorder;
        recorder.collectives.mark_begun(sequence, began);
        recorder.collectives.mark_ended(sequence, if timed { ticks() } else { began });
        recorder.complete(sequence);
    }

    #[inline]
    fn report(&self, completion: Option<Arc<Completion>>) {
        if let Some(completion) = completion {
            let state = &self.links.state;
            state.finish(&completion, self.failure.clone().map_or(Ok(Received { source: state.rank }), Err));
        }
    }

    /// Takes whatever other threads have left for the engine.
    #[inline]
    pub fn attend(&mut self) -> bool {
        let wanted = self.links.state.take_attention();
        if wanted {
            self.take_inbox();
        }
        wanted
    }

    fn take_inbox(&mut self) {
        let state = Arc::clone(&self.links.state);
        let inbox = state.take_inbox();
        if !inbox.links.is_empty() {
            self.links.spread_out();
        }
        for (peer, lane, link) in inbox.links {
            self.links.install(lane, peer, link);
            if lane == Lane::Messages {
                self.matcher.introduce(peer);
            }
        }
        self.verdict = inbox.verdict.or(self.verdict.take());
        if let Some(error) = state.fault() {
            match self.running.as_mut().filter(|_| state.spares(self.runner.sequence)) {
                Some(running) => running.is_last = true,
                None => self.fail(error),
            }
        }
        for job in inbox.jobs {
            match job {
                Job::Collective(call, completion) => self.queue.push_back((call, completion)),
                Job::Message(_, completion) if self.failure.is_some() => self.report(Some(completion)),
                Job::Message(message, completion) => {
                    let id = state.recorder.messages.enter(message.signature()).sequence;
                    state.recorder.messages.mark_begun(id, ticks());
                    let patience = Patience { limit: message.timeout.unwrap_or(Duration::MAX), since: None };
                    // SAFETY: a job's memory stays valid until its completion is finished.
                    let posted = unsafe {
                        self.matcher.post(id, message, completion, patience, &self.links, &mut self.finished)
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
        } else if let Some((call, completion)) = self.queue.pop_front() {
            // SAFETY: a job's memory stays valid until its completion is finished.
            unsafe { self.begin(call.as_ref(), Some(completion)) };
            moved = true;
        }
        if !self.matcher.transfers.is_empty() {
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
            self.links.state.recorder.collectives.mark_begun(self.runner.sequence, running.began);
        }
        running.passes = running.passes.saturating_add(1);
        match step {
            Step::Idle => return false,
            Step::Moved => running.timed |= running.passes > 1,
            Step::Finished => {
                let (began, timed, completion) =
                    (running.began, running.timed || running.passes > BRIEF, running.completion.take());
                let is_last = running.is_last;
                self.running = None;
                self.mark_ended(self.runner.sequence, began, timed);
                self.report(completion);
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
        let moved = self.matcher.advance(&mut self.links, &mut self.finished).unwrap_or_else(|error| {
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
        for (id, completion, outcome) in self.finished.drain(..) {
            if outcome.is_ok() {
                self.links.state.recorder.messages.mark_ended(id, ticks());
            }
            self.links.state.finish(&completion, outcome);
        }
    }

    /// Tells the endpoint thread that the wait it was told of is over.
    #[inline]
    fn resume(&mut self) {
        if self.stall.is_some() && self.is_idle() {
            self.stall = None;
            self.links.state.report_stall(None);
        }
    }

    /// Fails the communicator, and ends every call with its first error. No user's memory is touched afterwards.
    #[cold]
    pub fn fail(&mut self, error: Error) {
        self.failure = Some(self.links.state.fail(error));
        self.links.withdraw();
        self.report_messages();
        let running = self.running.take().and_then(|running| running.completion);
        let queued = std::mem::take(&mut self.queue).into_iter().map(|(_, completion)| completion);
        let transfers =
            std::mem::take(&mut self.matcher).transfers.into_values().map(|transfer| transfer.completion);
        running
            .into_iter()
            .chain(queued)
            .chain(transfers)
            .for_each(|completion| self.report(Some(completion)));
        self.resume();
    }

    /// Ends the links, once the peers have been told.
    pub fn close(&mut self) {
        self.attend();
        self.fail(Error::new(ErrorKind::InvalidUsage, "the communicator is closed"));
        self.links.close();
    }
}
