//! Decides which thread runs the engine: the caller when it can, and a progress thread otherwise.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError};
use std::task::{Context, Poll};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use ignis_os::job::bind_to_processor;
use ignis_os::process::{allowed_processors, current_processor};

use crate::base::Interrupted;
use crate::model::call::{Call, Checked, Message};
use crate::model::signature::Signature;
use crate::runtime::State;
use crate::runtime::completion::Completion;
use crate::runtime::engine::{CacheKey, Engine, Job};
use crate::{Error, ErrorKind, Received, Result, lock};

const NO_PROCESSOR: usize = usize::MAX;

/// A communicator's calls, on untyped memory and from any thread.
pub struct Executor {
    pub(crate) state: Arc<State>,
    engine: Mutex<Engine>,
    progress: OnceLock<Option<Thread>>,
    /// The processor from which the progress thread was last woken.
    waker_processor: AtomicUsize,
    closed: AtomicBool,
    /// In nanoseconds; the largest value is none.
    timeout: AtomicU64,
}

/// A call in flight. Dropping it changes nothing about the call.
#[derive(Clone)]
pub struct CallHandle {
    executor: Arc<Executor>,
    completion: Arc<Completion>,
}

impl Executor {
    pub(crate) fn new(state: Arc<State>, timeout: Option<Duration>) -> Arc<Self> {
        let engine = Mutex::new(Engine::new(Arc::clone(&state)));
        let executor = Self {
            state,
            engine,
            progress: OnceLock::new(),
            waker_processor: AtomicUsize::new(NO_PROCESSOR),
            closed: AtomicBool::new(false),
            timeout: AtomicU64::new(0),
        };
        executor.set_timeout(timeout);
        Arc::new(executor)
    }

    /// The timeout of calls that give none.
    #[inline]
    pub fn timeout(&self) -> Option<Duration> {
        Some(self.timeout.load(Ordering::Relaxed))
            .filter(|&nanos| nanos != u64::MAX)
            .map(Duration::from_nanos)
    }

    /// Sets the timeout of later calls that give none.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        let nanos = timeout.and_then(|timeout| timeout.as_nanos().try_into().ok());
        self.timeout.store(nanos.unwrap_or(u64::MAX), Ordering::Relaxed);
    }

    #[inline]
    fn check(self: &Arc<Self>, mut call: Call) -> Result<Checked> {
        self.state.check_process()?;
        call.timeout = call.timeout.or_else(|| self.timeout());
        call.check(self.state.rank, self.state.topology.size()).inspect_err(|_| self.refuse())
    }

    /// Uses up a collective's number, for a call that was refused before it got here.
    #[cold]
    pub fn refuse(self: &Arc<Self>) {
        if self.state.check_process().is_ok() {
            let is_next = self.state.outstanding() == 0;
            let started = self.submit(|completion| Job::Collective(None, completion));
            if is_next { drop(started.wait(None)) } else { self.wake_progress_thread() }
        }
    }

    #[inline]
    fn try_engine(&self) -> Option<MutexGuard<'_, Engine>> {
        match self.engine.try_lock() {
            Ok(engine) => Some(engine),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Runs a collective, and returns when it has ended.
    ///
    /// # Safety
    /// The call's memory is valid. Nothing else writes its input, or uses its output, meanwhile.
    #[inline]
    pub unsafe fn run(self: &Arc<Self>, call: &Call, interrupted: Interrupted<'_>) -> Result<()> {
        self.state.check_process()?;
        if let Some(mut engine) = self.idle_engine() {
            let timeout = self.timeout().unwrap_or(Duration::MAX);
            // SAFETY: the caller's promise.
            if let Some(outcome) = unsafe { engine.repeat(call, timeout, interrupted) } {
                return outcome;
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.run_in_full(call.clone(), interrupted) }
    }

    /// The engine, if no call is in flight.
    #[inline]
    fn idle_engine(&self) -> Option<MutexGuard<'_, Engine>> {
        let mut engine = self.try_engine()?;
        engine.attend();
        (self.state.outstanding() == 0).then_some(engine)
    }

    /// # Safety
    /// As for `run`.
    unsafe fn run_in_full(self: &Arc<Self>, call: Call, interrupted: Interrupted<'_>) -> Result<()> {
        let (shape, call) = (CacheKey::of(&call), self.check(call)?);
        if let Some(mut engine) = self.idle_engine() {
            // SAFETY: the caller's promise.
            return unsafe { engine.run(&call, shape, interrupted) };
        }
        self.submit(|completion| Job::Collective(Some(call), completion)).wait(interrupted).map(drop)
    }

    /// A barrier that stands for another call, whose data moves some other way, in checks and in the recorder.
    pub(crate) fn barrier_as(self: &Arc<Self>, signature: Signature, timeout: Duration) -> Result<()> {
        let call = Checked { signature, ..self.check(Call { timeout: Some(timeout), ..Call::barrier() })? };
        self.submit(|completion| Job::Collective(Some(call), completion)).wait(None).map(drop)
    }

    /// Queues a collective. It advances once it is waited for, or after [`Self::wake_progress_thread`].
    ///
    /// # Safety
    /// As for `run`, until the call has ended.
    pub unsafe fn queue(self: &Arc<Self>, call: Call) -> Result<CallHandle> {
        let call = self.check(call)?;
        Ok(self.submit(|completion| Job::Collective(Some(call), completion)))
    }

    /// Checks a collective without making it, so that a group can be refused before any of it is queued.
    pub fn check_call(&self, call: &Call) -> Result<()> {
        call.clone().check(self.state.rank, self.state.topology.size()).map(drop)
    }

    /// Checks a send or a receive, so that a group can be refused before any of it is queued.
    pub fn check_message(&self, message: &Message) -> Result<()> {
        self.state.check_process().and_then(|()| message.check(self.state.topology.size()))
    }

    /// Queues a send or a receive, as `queue` does a collective.
    ///
    /// # Safety
    /// As for `queue`.
    pub unsafe fn queue_message(self: &Arc<Self>, mut message: Message) -> Result<CallHandle> {
        self.check_message(&message)?;
        message.timeout = message.timeout.or_else(|| self.timeout());
        Ok(self.submit(|completion| Job::Message(message, completion)))
    }

    fn submit(self: &Arc<Self>, job: impl FnOnce(Arc<Completion>) -> Job) -> CallHandle {
        let completion = Arc::new(Completion::default());
        self.state.submit(job(Arc::clone(&completion)));
        self.wake_engine();
        CallHandle { executor: Arc::clone(self), completion }
    }

    /// A thread that is running the engine may be asleep. Any later one finds what has changed by itself.
    #[inline]
    fn wake_engine(&self) {
        if self.try_engine().is_none() {
            self.state.doorbell.ring();
        }
    }

    /// Makes queued calls advance with nobody waiting for them.
    pub fn wake_progress_thread(self: &Arc<Self>) {
        let spawn = || {
            let executor = Arc::clone(self);
            let spawned =
                thread::Builder::new().name("ignis-progress".into()).spawn(move || executor.make_progress());
            spawned
                .map_err(|error| self.state.fail(Error::system("start the progress thread", error)))
                .ok()
                .map(|it| it.thread().clone())
        };
        self.waker_processor.store(current_processor().unwrap_or(NO_PROCESSOR), Ordering::Relaxed);
        match self.progress.get_or_init(spawn) {
            Some(thread) if !self.closed.load(Ordering::SeqCst) => thread.unpark(),
            // The communicator has failed, so this ends the calls at once.
            _ => self.drain(),
        }
    }

    /// Waits until no call is in flight.
    pub(crate) fn drain(&self) {
        let mut engine = lock(&self.engine);
        engine.attend();
        engine.drive(Engine::is_idle, None);
    }

    fn make_progress(&self) {
        // With one processor for each rank, the system tends to put two ranks' busy threads on the same one
        // while another idles. So there this thread stays with the one that starts the calls.
        let places = &self.state.topology.places;
        let local_ranks = places.iter().filter(|place| place.host == places[self.state.rank].host).count();
        let (follows, mut bound_to) = (local_ranks == allowed_processors().len(), NO_PROCESSOR);
        while !self.closed.load(Ordering::SeqCst) {
            let wanted = self.waker_processor.load(Ordering::Relaxed);
            if follows && ![bound_to, NO_PROCESSOR].contains(&wanted) && bind_to_processor(wanted).is_ok() {
                bound_to = wanted;
            }
            if self.state.outstanding() > 0 { self.drain() } else { thread::park() }
        }
    }

    /// Waits for every call in flight, then until the peers are known to have made the same calls.
    /// The peers need not call it.
    pub fn finish(&self) -> Result<()> {
        self.state.check_process()?;
        self.drain();
        self.state.verify(self.timeout())
    }

    /// The error that failed the communicator, if one has.
    pub fn fault(&self) -> Option<Error> {
        self.state.check_process().err().or_else(|| self.state.fault())
    }

    /// Fails the communicator on every rank. Returns at once.
    pub fn abort(&self) {
        if self.state.check_process().is_ok() {
            self.state.abort();
        }
    }

    /// Aborts calls in flight, says goodbye, and ends the links. Later calls fail.
    pub fn shut_down(&self) {
        if self.state.check_process().is_err() || self.closed.load(Ordering::SeqCst) {
            return;
        }
        if self.state.outstanding() > 0 {
            let rank = self.state.rank;
            self.state.fail(Error::about(
                ErrorKind::Aborted,
                [rank],
                format!("rank {rank} dropped its communicator during a call"),
            ));
        }
        self.state.leave();
        self.closed.store(true, Ordering::SeqCst);
        lock(&self.engine).close();
        self.progress.get().into_iter().flatten().for_each(Thread::unpark);
    }
}

impl CallHandle {
    /// Whether the call has ended.
    pub fn is_done(&self) -> bool {
        self.completion.is_done()
    }

    /// Waits until the call has ended, running the engine unless another thread is.
    pub fn wait(&self, interrupted: Interrupted<'_>) -> Result<Received> {
        /// Waking from sleep takes about as long as this.
        const YIELD_FOR: Duration = Duration::from_micros(50);
        let (executor, mut begun) = (&self.executor, None);
        executor.state.check_process()?;
        loop {
            if let Some(outcome) = self.completion.outcome(None) {
                return outcome;
            }
            if let Some(mut engine) = executor.try_engine() {
                engine.drive(|_| self.completion.is_done(), interrupted);
            } else if begun.get_or_insert_with(Instant::now).elapsed() < YIELD_FOR {
                thread::yield_now();
            } else if interrupted.is_some_and(|interrupted| interrupted()) {
                executor.abort();
                executor.drain();
            } else {
                // Whoever runs the engine now may stop before this call ends.
                executor.wake_progress_thread();
                self.completion.sleep(Duration::from_millis(if interrupted.is_some() { 50 } else { 60_000 }));
            }
        }
    }

    /// Waits for at most `limit`, and leaves the call running if it has not ended. Needs the progress thread.
    pub fn wait_for(&self, limit: Duration) -> Option<Result<Received>> {
        let begun = Instant::now();
        while let Some(left) = limit
            .checked_sub(begun.elapsed())
            .filter(|_| !self.is_done() && self.executor.state.check_process().is_ok())
        {
            self.completion.sleep(left.min(Duration::from_secs(60)));
        }
        self.executor
            .state
            .check_process()
            .map_or_else(|error| Some(Err(error)), |()| self.completion.outcome(None))
    }

    /// Gives a send or a receive a new timeout, which runs from now.
    pub fn restart_timeout(&self, timeout: Duration) {
        if !self.is_done() && self.executor.state.check_process().is_ok() {
            self.completion.set_new_timeout(timeout);
            self.executor.wake_engine();
        }
    }

    /// For futures. Needs the progress thread.
    pub fn poll(&self, context: &mut Context<'_>) -> Poll<Result<Received>> {
        self.executor.state.check_process()?;
        self.completion.outcome(Some(context.waker())).map_or(Poll::Pending, Poll::Ready)
    }

    /// Holds `memory` until the call ends, and drops it then, on whichever thread runs the engine.
    pub fn keep(&self, memory: impl Send + 'static) {
        if self.executor.state.check_process().is_ok() {
            self.completion.keep(Box::new(memory));
        }
    }
}
