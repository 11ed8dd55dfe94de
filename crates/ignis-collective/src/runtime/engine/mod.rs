//! Advances a communicator's calls. A pass never blocks, and `waiting` decides what to do between passes.
//!
//! The engine holds pointers to its callers' memory, so two rules apply while it is locked. None of the user's
//! code runs: wakers and destructors are collected in `callbacks`, and log lines are deferred. And no panic unwinds
//! out of it: every entry catches one, and fails the engine, which lets go of that memory.

mod caller;
mod collective;
mod conversion;
mod fast_path;
mod links;
mod messages;
mod movement;
mod plan_cache;
mod scratch;
mod timeouts;
mod waiting;
mod yielding;

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use ignis_os::cpu::ticks;

pub(super) use self::caller::{Begun, Launched};
use self::collective::{Progress, ScheduleRunner};
use self::links::Links;
pub(super) use self::links::Patience;
use self::messages::Matcher;
use self::plan_cache::PlanCache;
use self::timeouts::{MessageReview, Timer};
use self::waiting::Backoff;
pub(super) use self::waiting::{Advice, INTERRUPT_EVERY};
pub use self::yielding::YieldPolicy;
use super::completion::{Callbacks, Completion, Outcome};
use super::delivery::Receipts;
use super::state::{State, closed};
use crate::base::clock::RunningClock;
use crate::membership::{Input, Stall};
use crate::model::call::Checked;
use crate::model::message::Message;
use crate::model::recorder::Entry;
use crate::model::signature::Signature;
use crate::transport::Lane;
use crate::{Error, ErrorKind, Received};

/// A call that waits its turn. Whoever submits it keeps its memory valid until its completion is finished.
pub(crate) enum Submission {
    /// `None` is a refused call, which still uses up its number.
    Collective(Option<Checked>, Arc<Completion>),
    Message(Message, Arc<Completion>),
    /// A receive that its caller has cancelled or abandoned.
    Withdrawal(Arc<Completion>),
    /// Whether the rank is waiting to close, and so will make no more calls.
    Closing(bool),
}

/// Sends and receives that have ended, with their numbers.
type Finished = Vec<(u64, Arc<Completion>, Outcome)>;

/// The collective under way.
struct Running {
    /// `None` when the caller is the thread that runs the engine.
    completion: Option<Arc<Completion>>,
    timer: Timer,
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
    runner: ScheduleRunner,
    plan_cache: PlanCache,
    running: Option<Running>,
    queue: VecDeque<(Option<Checked>, Arc<Completion>)>,
    matcher: Matcher,
    message_review: MessageReview,
    /// Rises whenever a call that has a completion ends.
    pub ended: u64,
    /// What the failure detector was last told.
    stall: Option<Stall>,
    /// Its answer: the error to fail with if these ranks are still being waited for.
    diagnosis: Option<Error>,
    failure: Option<Error>,
    /// Whether a completion has been given that error.
    pub has_failed_a_call: bool,
    pub callbacks: Callbacks,
    backoff: Backoff,
    is_armed: bool,
    /// The time of the timeouts, how soon it is to be read again, and when the links' queues were last checked.
    clock: RunningClock,
    review_within: Duration,
    queues_checked: Duration,
    /// The last collective that has moved since the calls were reviewed.
    moved_collective: Option<u64>,
}

impl Engine {
    pub(super) fn new(state: Arc<State>, receipts: Arc<Receipts>) -> Self {
        Self {
            links: Links::new(state, receipts),
            runner: ScheduleRunner::default(),
            plan_cache: PlanCache::default(),
            running: None,
            queue: VecDeque::new(),
            matcher: Matcher::default(),
            message_review: MessageReview::default(),
            ended: 0,
            stall: None,
            diagnosis: None,
            failure: None,
            has_failed_a_call: false,
            callbacks: Callbacks::default(),
            backoff: Backoff::default(),
            is_armed: false,
            clock: RunningClock::new(),
            review_within: Duration::ZERO,
            queues_checked: Duration::ZERO,
            moved_collective: None,
        }
    }

    /// Runs `work`. If that panics, this fails the engine and returns `None`.
    #[inline]
    fn catching_panics<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> Option<T> {
        let outcome = catch_unwind(AssertUnwindSafe(|| work(self))).ok();
        if outcome.is_none() {
            let rank = self.links.state.rank;
            self.fail(Error::about(
                ErrorKind::System,
                [rank],
                format!("rank {rank} panicked inside Ignis; please report this"),
            ));
        }
        outcome
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.running.is_none() && self.queue.is_empty() && self.matcher.posted.is_empty()
    }

    /// Returns the call's entry if it is now running.
    ///
    /// # Safety
    /// The call's memory stays valid until it ends or the engine fails.
    #[inline]
    unsafe fn begin(&mut self, call: Option<&Checked>, completion: Option<Arc<Completion>>) -> Option<Entry> {
        if self.failure.is_some() {
            self.report(completion);
            return None;
        }
        let recorder = &self.links.state.recorder;
        let entry = recorder.collectives.enter(call.map_or(Signature::REFUSED, |call| call.signature));
        let Some(call) = call else {
            self.mark_ended(entry.sequence, ticks(), false);
            self.report(completion);
            return None;
        };
        // SAFETY: `begin`'s caller keeps the memory valid until the call ends or the engine fails.
        unsafe { self.start(call, entry, completion) }
    }

    /// # Safety
    /// As for `begin`.
    unsafe fn start(
        &mut self,
        call: &Checked,
        entry: Entry,
        completion: Option<Arc<Completion>>,
    ) -> Option<Entry> {
        let timer = Timer::new(call.timeout);
        self.running = Some(Running {
            completion,
            timer,
            passes: 0,
            timed: false,
            began: 0,
            timed_out: false,
            is_last: false,
        });
        self.backoff.reset();
        // SAFETY: `start`'s caller keeps the memory valid until the call ends or the engine fails.
        let begun = unsafe { self.runner.begin(call, entry, &self.links) };
        begun.map(|()| entry).map_err(|error| self.fail(error)).ok()
    }

    #[inline]
    fn mark_ended(&self, sequence: u64, began: u64, timed: bool) {
        let recorder = &self.links.state.recorder;
        recorder.collectives.mark_begun(sequence, began);
        recorder.collectives.mark_ended(sequence, if timed { ticks() } else { began });
        recorder.complete(sequence);
    }

    #[inline]
    fn report(&mut self, completion: Option<Arc<Completion>>) {
        if let Some(completion) = completion {
            self.has_failed_a_call |= self.failure.is_some() && completion.commit();
            self.ended += 1;
            let state = &self.links.state;
            let outcome = self.failure.clone().map_or(Ok(Received::nothing(state.rank)), Err);
            state.complete(&completion, outcome, &mut self.callbacks);
        }
    }

    /// Takes whatever other threads have left for the engine.
    #[inline]
    fn attend(&mut self) -> bool {
        let wanted = self.links.state.take_news();
        if wanted {
            self.take_inbox();
        }
        wanted
    }

    /// As `attend`, for a thread that makes no pass.
    pub(super) fn take_news(&mut self) {
        self.catching_panics(Self::attend);
    }

    fn take_inbox(&mut self) {
        self.backoff.reset();
        let state = Arc::clone(&self.links.state);
        let inbox = state.take_inbox();
        if !inbox.links.is_empty() {
            self.links.spread_out();
        }
        for (peer, lane, link) in inbox.links {
            self.links.install(lane, peer, link);
            if lane == Lane::Messages {
                self.matcher.introduce(peer, &self.links);
            }
        }
        self.diagnosis = inbox.diagnosis.or(self.diagnosis.take());
        if let Some(error) = state.fault() {
            match self.running.as_mut().filter(|_| state.allows(self.runner.sequence)) {
                Some(running) => running.is_last = true,
                None => self.fail(error),
            }
        }
        for submission in inbox.submissions {
            match submission {
                Submission::Collective(call, completion) => self.queue.push_back((call, completion)),
                Submission::Message(_, completion) if self.failure.is_some() => self.report(Some(completion)),
                Submission::Message(message, completion) => {
                    let id = state.recorder.messages.enter(message.signature()).sequence;
                    state.recorder.messages.mark_begun(id, ticks());
                    // SAFETY: a submission's memory stays valid until its completion is finished.
                    let posted = unsafe { self.matcher.post(id, message, completion, &mut self.links) };
                    posted.unwrap_or_else(|error| self.fail(error));
                }
                Submission::Withdrawal(completion) => {
                    self.ended += 1;
                    if self.failure.is_none() {
                        self.matcher
                            .withdraw(&completion, &mut self.links)
                            .unwrap_or_else(|error| self.fail(error));
                    }
                }
                Submission::Closing(is_closing) => {
                    let last = state.recorder.collectives.entered() + self.queue.len() as u64;
                    self.matcher.set_closing(is_closing.then_some(last), &self.links);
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
            // SAFETY: a submission's memory stays valid until its completion is finished.
            unsafe { self.begin(call.as_ref(), Some(completion)) };
            moved = true;
        }
        if self.matcher.has_work() {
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
            Progress::Moved
        });
        let Some(running) = &mut self.running else { return true };
        // The clock is read after the first sends, so that its cost overlaps the wait for the peers.
        if running.passes == 0 {
            running.began = ticks();
            self.links.state.recorder.collectives.mark_begun(self.runner.sequence, running.began);
        }
        running.passes = running.passes.saturating_add(1);
        match step {
            Progress::Idle => return false,
            Progress::Moved => running.timed |= running.passes > 1,
            Progress::Finished => {
                let (began, timed, completion) =
                    (running.began, running.timed || running.passes > BRIEF, running.completion.take());
                let is_last = running.is_last;
                (self.running, self.moved_collective) = (None, Some(self.runner.sequence));
                self.mark_ended(self.runner.sequence, began, timed);
                self.report(completion);
                if is_last {
                    self.take_inbox();
                }
                self.resume();
                return true;
            }
        }
        running.timer.restart();
        self.moved_collective = Some(self.runner.sequence);
        true
    }

    fn advance_messages(&mut self) -> bool {
        let moved = self.matcher.advance(&mut self.links).unwrap_or_else(|error| {
            self.fail(error);
            true
        });
        self.report_messages();
        moved
    }

    fn report_messages(&mut self) {
        if self.matcher.finished.is_empty() {
            return;
        }
        self.resume();
        self.ended += 1;
        for (id, completion, outcome) in self.matcher.finished.drain(..) {
            if outcome.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Cancelled) {
                self.links.state.recorder.messages.mark_ended(id, ticks());
            }
            self.links.state.complete(&completion, outcome, &mut self.callbacks);
        }
    }

    /// Tells the failure detector that the wait it was told of is over.
    #[inline]
    fn resume(&mut self) {
        if self.stall.is_some() && self.is_idle() {
            self.stall = None;
            self.links.state.report(Input::Stalled(None));
        }
    }

    /// Fails the communicator, and ends every call with its first error. No user's memory is touched afterwards.
    #[cold]
    fn fail(&mut self, error: Error) {
        self.links.revoke();
        self.failure = Some(self.links.state.fail(error));

        self.report_messages();
        let running = self.running.take().and_then(|running| running.completion);
        let queued = std::mem::take(&mut self.queue).into_iter().map(|(_, completion)| completion);
        let messages = std::mem::take(&mut self.matcher).posted.into_values().map(|posted| posted.completion);
        self.message_review = MessageReview::default();
        running
            .into_iter()
            .chain(queued)
            .chain(messages)
            .for_each(|completion| self.report(Some(completion)));
        self.resume();
    }

    /// Ends all calls, and frees the links and the scratch memory.
    pub fn close(&mut self) {
        self.catching_panics(|engine| {
            engine.disarm();
            engine.attend();
            engine.fail(closed());
            engine.links.close();
            (engine.runner, engine.plan_cache) = Default::default();
        });
    }
}
