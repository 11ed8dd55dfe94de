//! Decides which thread runs the engine: a caller that waits, or else the progress thread.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread;
use std::time::Duration;

use super::booleans::Booleans;
use super::completion::Completion;
use super::deferral::{Deferral, Request};
use super::delivery::{Receipts, deliver_at_exit, warn};
use super::engine::{Begun, Engine, Launched, Patience, Submission};
use super::engine_lock::{EngineLock, EngineLockGuard, wait_for};
use super::external::ExternalCalls;
use super::handle::CallHandle;
use super::progress::ProgressThread;
use super::state::{State, closed};
use crate::base::{Interrupted, log};
use crate::endpoint::Port;
use crate::membership::Input;
use crate::model::call::{Call, Checked};
use crate::model::message::{Message, Route};
use crate::model::signature::Signature;
use crate::{Error, ErrorKind, Received, Result, lock};

/// A communicator's calls, on untyped memory and from any thread.
pub struct Executor {
    pub(crate) state: Arc<State>,
    engine: EngineLock<Engine>,
    receipts: Arc<Receipts>,
    /// `None` once the communicator is closed.
    resources: Mutex<Option<Resources>>,
    /// Whether the progress thread looks after the calls, and so must hear when a caller stops running the engine.
    pub(super) is_in_background: AtomicBool,
    pub(super) deferral: Deferral,
    /// How many threads are dropping the memory of calls that have ended.
    releasing: AtomicUsize,
    /// In nanoseconds. The largest value means none.
    timeout: AtomicU64,
    pub(super) external: OnceLock<Weak<dyn ExternalCalls>>,
}

/// What a communicator gives back when it closes.
struct Resources {
    port: Arc<Port>,
    /// The port of the communicator that this was shrunk from. It still tells slower survivors what was agreed.
    _predecessor: Option<Arc<Port>>,
    progress: Option<Arc<ProgressThread>>,
}

/// The locked engine. Dropping it unlocks the engine, and only then runs the user's code that has become due.
pub(super) struct EngineGuard<'a> {
    engine: ManuallyDrop<EngineLockGuard<'a, Engine>>,
    executor: &'a Executor,
    pub is_progress_thread: bool,
}

impl Deref for EngineGuard<'_> {
    type Target = Engine;

    #[inline]
    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl DerefMut for EngineGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}

impl EngineGuard<'_> {
    /// # Safety
    /// Nothing uses the engine through this guard afterwards, nor unlocks it again.
    #[inline(always)]
    unsafe fn unlock(&mut self) {
        // SAFETY: this is the field's only drop, and nothing uses the field after it.
        unsafe { ManuallyDrop::drop(&mut self.engine) };
        if self.executor.state.outstanding() > 0 && !self.is_progress_thread {
            self.executor.hand_back();
        }
    }

    /// As dropping it, but with the usual case inlined.
    #[inline(always)]
    fn release(self) {
        if self.callbacks.is_empty() {
            // SAFETY: the guard is never used or dropped afterwards.
            unsafe { ManuallyDrop::new(self).unlock() };
            log::flush();
        }
    }
}

impl Drop for EngineGuard<'_> {
    fn drop(&mut self) {
        let executor = self.executor;
        let callbacks = (!self.callbacks.is_empty()).then(|| {
            executor.releasing.fetch_add(1, SeqCst);
            std::mem::take(&mut self.callbacks)
        });
        // SAFETY: this is the guard's only drop, and the rest of it does not use the engine.
        unsafe { self.unlock() };
        if let Some(callbacks) = callbacks {
            callbacks.run(|| _ = executor.releasing.fetch_sub(1, SeqCst));
        }
        log::flush();
    }
}

impl Executor {
    pub(super) fn new(
        state: Arc<State>,
        port: Port,
        predecessor: Option<Arc<Port>>,
        timeout: Option<Duration>,
    ) -> Arc<Self> {
        let receipts = Arc::default();
        let executor = Self {
            engine: EngineLock::new(Engine::new(Arc::clone(&state), Arc::clone(&receipts))),
            receipts,
            state,
            resources: Mutex::new(Some(Resources {
                port: Arc::new(port),
                _predecessor: predecessor,
                progress: None,
            })),
            is_in_background: AtomicBool::new(false),
            deferral: Deferral::new(),
            releasing: AtomicUsize::new(0),
            timeout: AtomicU64::new(0),
            external: OnceLock::new(),
        };
        executor.set_timeout(timeout);
        let executor = Arc::new(executor);
        deliver_at_exit(&executor);
        executor
    }

    pub(super) fn port(&self) -> Result<Arc<Port>> {
        self.state.check_process()?;
        lock(&self.resources).as_ref().map(|resources| Arc::clone(&resources.port)).ok_or_else(closed)
    }

    /// The timeout of calls that give none.
    #[inline]
    pub fn timeout(&self) -> Option<Duration> {
        Some(self.timeout.load(Relaxed)).filter(|&nanos| nanos != u64::MAX).map(Duration::from_nanos)
    }

    /// Sets the timeout of later calls that give none.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        let nanos = timeout.and_then(|timeout| timeout.as_nanos().try_into().ok());
        self.timeout.store(nanos.unwrap_or(u64::MAX), Relaxed);
    }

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
            let handle = self.submit(|completion| Submission::Collective(None, completion));
            if is_next { drop(handle.wait(None)) } else { self.wake_progress_thread() }
        }
    }

    #[inline]
    pub(super) fn try_engine(&self) -> Option<EngineGuard<'_>> {
        self.engine.try_lock().map(|engine| self.guard(engine))
    }

    /// Keeps every other thread out of the engine, without running any of the user's code afterwards.
    pub(super) fn lock_engine(&self) -> impl Sized {
        wait_for(&self.engine)
    }

    #[inline]
    fn guard<'a>(&'a self, engine: EngineLockGuard<'a, Engine>) -> EngineGuard<'a> {
        EngineGuard { engine: ManuallyDrop::new(engine), executor: self, is_progress_thread: false }
    }

    /// Runs a collective, and returns when it has ended.
    ///
    /// # Safety
    /// The call's memory is valid. Nothing else writes its input, or uses its output, meanwhile.
    #[inline]
    pub unsafe fn run(self: &Arc<Self>, call: &Call, interrupted: Interrupted<'_>) -> Result<()> {
        // SAFETY: the call's memory is as `run_counted` needs it.
        unsafe { self.run_counted(call, interrupted, |_| ()) }
    }

    /// As `run`. First it calls `count`, and tells it whether the engine's lock keeps other threads out meanwhile.
    ///
    /// # Safety
    /// As for `run`.
    #[inline(always)]
    pub(crate) unsafe fn run_counted(
        self: &Arc<Self>,
        call: &Call,
        interrupted: Interrupted<'_>,
        count: impl FnOnce(bool),
    ) -> Result<()> {
        self.state.check_process()?;
        let engine = self.try_engine();
        count(engine.is_some());
        // SAFETY: the call's memory stays valid until this returns, which is after the call has ended either way.
        unsafe {
            let Some(mut engine) = engine else {
                return self.run_in_full(None, call, None, interrupted);
            };
            match engine.repeat(call, Patience::Blocking) {
                Ok(()) => {
                    engine.release();
                    Ok(())
                }
                Err(begun) => self.run_in_full(Some(engine), call, begun, interrupted),
            }
        }
    }

    /// # Safety
    /// As for `run`.
    #[inline(never)]
    unsafe fn run_in_full(
        self: &Arc<Self>,
        engine: Option<EngineGuard<'_>>,
        call: &Call,
        begun: Option<Begun>,
        interrupted: Interrupted<'_>,
    ) -> Result<()> {
        // SAFETY: the call's memory stays valid until it has ended, here or in the wait below.
        let handle = unsafe {
            match engine.map(|mut engine| engine.run(call, begun, self.timeout(), interrupted.is_some())) {
                Some(Launched::Ended(outcome)) => return outcome,
                Some(Launched::InFlight(completion)) => CallHandle { executor: Arc::clone(self), completion },
                Some(Launched::Busy) | None => self.queue(call.clone())?,
            }
        };
        handle.wait(interrupted).map(drop)
    }

    /// A barrier that stands for another call, whose data moves some other way, in checks and in the flight recorder.
    pub(crate) fn barrier_as(self: &Arc<Self>, signature: Signature, timeout: Duration) -> Result<()> {
        let call = Checked { signature, ..self.check(Call { timeout: Some(timeout), ..Call::barrier() })? };
        self.submit(|completion| Submission::Collective(Some(call), completion)).wait(None).map(drop)
    }

    /// Queues a collective. It advances once it is waited for, or after [`Self::wake_progress_thread`].
    ///
    /// # Safety
    /// As for `run`, until the call has ended.
    pub unsafe fn queue(self: &Arc<Self>, call: Call) -> Result<CallHandle> {
        let call = self.check(call)?;
        Ok(self.submit(|completion| Submission::Collective(Some(call), completion)))
    }

    /// As `queue`, but it begins the call if no other is in flight. Returns `None` if that has ended it.
    ///
    /// # Safety
    /// As for `queue`.
    #[inline]
    pub(crate) unsafe fn start(self: &Arc<Self>, call: &Call) -> Result<Option<CallHandle>> {
        self.state.check_process()?;
        // SAFETY: the call's memory stays valid until it has ended, here or through its handle.
        let begin = |mut engine: EngineGuard<'_>| unsafe {
            let launched = match engine.repeat(call, Patience::Starting) {
                Ok(()) => Launched::Ended(Ok(())),
                Err(begun) => engine.launch(call, begun, self.timeout()),
            };
            engine.release();
            launched
        };
        match self.try_engine().map_or(Launched::Busy, begin) {
            Launched::Ended(outcome) => outcome.map(|()| None),
            Launched::InFlight(completion) => Ok(Some(CallHandle { executor: Arc::clone(self), completion })),
            // SAFETY: the memory stays valid until the call has ended.
            Launched::Busy => unsafe { self.queue(call.clone()) }.map(Some),
        }
    }

    /// Checks sends and receives, and ends those that the fast path can, which then have an entry in `ended`. The caller
    /// queues the others in their order. Receives are tried only for a caller that `waits`.
    ///
    /// # Safety
    /// As for `run`.
    #[inline]
    pub(crate) unsafe fn exchange(
        &self,
        messages: &[Message],
        waits: bool,
        ended: &mut [Option<Received>],
    ) -> Result<()> {
        messages.iter().try_for_each(|message| self.check_message(message))?;
        for message in messages {
            if let Route::To(receiver) = message.route {
                self.state.check_receiver(receiver);
            }
        }
        if let Some(mut engine) = self.try_engine() {
            let patience = if waits { Patience::Blocking } else { Patience::Starting };
            // SAFETY: the messages have been checked, and their memory is left to them meanwhile.
            unsafe { engine.exchange(messages, patience, ended) };
            engine.release();
        }
        Ok(())
    }

    /// Checks a collective without making it, so that a group can be refused before any of it is queued.
    pub fn check_call(&self, call: &Call) -> Result<()> {
        call.clone().check(self.state.rank, self.state.topology.size()).map(drop)
    }

    /// Checks a send or a receive, so that a group can be refused before any of it is queued.
    #[inline(always)]
    pub fn check_message(&self, message: &Message) -> Result<()> {
        self.state.check_process().and_then(|()| message.check(self.state.topology.size()))
    }

    /// Queues a send or a receive, as `queue` does a collective.
    ///
    /// # Safety
    /// As for `queue`.
    pub unsafe fn queue_message(self: &Arc<Self>, mut message: Message) -> Result<CallHandle> {
        self.check_message(&message)?;
        if let Route::To(receiver) = message.route {
            self.state.check_receiver(receiver);
        }
        message.timeout = message.timeout.or_else(|| self.timeout());
        Ok(self.submit(|completion| {
            if !message.is_send() {
                completion.allow_cancelling();
                if message.element.is_rust_bool() {
                    // SAFETY: the buffer is a slice of `bool`, which the caller leaves to the call until it has ended.
                    completion.repair_at_end(unsafe { Booleans::new(message.region) });
                }
            }
            Submission::Message(message, completion)
        }))
    }

    fn submit(self: &Arc<Self>, submission: impl FnOnce(Arc<Completion>) -> Submission) -> CallHandle {
        let completion = self.state.new_completion();
        self.state.deliver(|inbox| inbox.submissions.push(submission(Arc::clone(&completion))));
        CallHandle { executor: Arc::clone(self), completion }
    }

    /// Makes queued calls advance with nobody waiting for them, if need be after [a delay](super::deferral).
    #[inline]
    pub(crate) fn start_progress(self: &Arc<Self>) {
        if self.state.outstanding() > 0 {
            self.deferral.start(|request| self.tell_progress_thread(request));
        }
    }

    /// As `start_progress`, with no delay.
    pub fn wake_progress_thread(self: &Arc<Self>) {
        self.tell_progress_thread(Request::Advance);
    }

    fn tell_progress_thread(self: &Arc<Self>, request: Request) {
        let mut resources = lock(&self.resources);
        let added = resources.as_mut().map(|Resources { port, progress, .. }| {
            match progress {
                Some(thread) => thread.add(self, request),
                None => {
                    progress.insert(ProgressThread::for_rank(port.thread(), &self.state)?).add(self, request)
                }
            }
            Ok(())
        });
        drop(resources);
        if let Err(error) = added.unwrap_or(Ok(())) {
            self.state.fail(Error::system("start the progress thread", error).on_rank(self.state.rank));
        } else if self.port().is_ok() {
            return;
        }
        // The communicator has failed or closed, so this ends the calls at once.
        self.drain();
    }

    #[cold]
    fn hand_back(&self) {
        if self.is_in_background.load(SeqCst)
            && let Some(Resources { progress: Some(thread), .. }) = &*lock(&self.resources)
        {
            thread.resume(self);
        }
    }

    /// Waits until no call is in flight.
    pub(crate) fn drain(&self) {
        while !self.guard(wait_for(&self.engine)).drive(Engine::is_idle, false) {}
    }

    /// Waits for every call in flight that can still match, then until its data has been delivered and the peers
    /// are known to have made the same calls. The peers need not call it.
    pub fn finish(&self) -> Result<()> {
        self.state.check_process()?;
        self.state.deliver(|inbox| inbox.submissions.push(Submission::Closing(true)));
        self.drain();
        self.state.deliver(|inbox| inbox.submissions.push(Submission::Closing(false)));
        while self.releasing.load(SeqCst) > 0 {
            thread::yield_now();
        }
        self.receipts.deliver(&self.state, self.timeout())?;
        self.state.verify(self.timeout())
    }

    /// Whether a call that was queued has ended with the communicator's error.
    pub(crate) fn has_failed_a_call(&self) -> bool {
        self.try_engine().is_some_and(|engine| engine.has_failed_a_call)
    }

    /// Whether no call is in flight.
    pub(crate) fn is_idle(&self) -> bool {
        self.state.outstanding() == 0
    }

    /// Whether no thread is at work on a call.
    pub(super) fn is_at_rest(&self) -> bool {
        self.state.outstanding() == 0 && !self.engine.is_locked()
    }

    /// Whether calls are in flight, and no thread is at work on them.
    pub(super) fn is_unattended(&self) -> bool {
        self.state.outstanding() > 0 && !self.engine.is_locked()
    }

    /// Waits until the data of the calls that have ended is delivered, for a rank that can be given no error.
    pub(super) fn deliver_or_warn(&self) {
        if self.state.fault().is_none()
            && let Err(error) = self.receipts.deliver(&self.state, self.timeout())
            && !matches!(error.kind(), ErrorKind::Aborted | ErrorKind::Mismatch | ErrorKind::InvalidUsage)
        {
            warn(format_args!("the last messages of rank {} may not have arrived: {error}", self.state.rank));
        }
    }

    /// The error that failed the communicator, if one has.
    pub fn fault(&self) -> Option<Error> {
        self.state.check_process().err().or_else(|| self.state.fault())
    }

    /// Fails the communicator on every rank. Returns at once.
    pub fn abort(&self) {
        if self.state.check_process().is_ok() {
            self.state.fail(self.state.aborted("aborted the communicator"));
            self.state.answer(|answers| answers.aborts += 1);
        }
    }

    /// Aborts calls in flight, or else delivers the data of those that have ended. Then it says goodbye, and gives
    /// back all that the communicator holds. Later calls fail.
    pub fn shut_down(&self) {
        if self.state.check_process().is_err() {
            return;
        }
        if self.state.outstanding() > 0 {
            self.state.fail(self.state.aborted("dropped its communicator during a call"));
        }
        self.deliver_or_warn();
        self.state.report(Input::Leave);
        let resources = lock(&self.resources).take();
        self.guard(wait_for(&self.engine)).close();
        drop(resources);
        // Links may have arrived until the port closed.
        self.guard(wait_for(&self.engine)).close();
    }
}
