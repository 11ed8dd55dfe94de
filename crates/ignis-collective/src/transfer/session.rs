//! One end of a session, and which thread moves it: a caller that waits, or else the worker.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError, Weak, mpsc};
use std::time::{Duration, Instant};

use super::backoff::Backoff;
use super::mailbox::Mailbox;
use super::worker::{Progress, Task, Worker};
use crate::base::{lock, log};
use crate::endpoint::PortWaker;
use crate::transport::{Sleeper, WaitSet};
use crate::{Error, ErrorKind, Result};

/// How long after a caller's last use the worker keeps looking at a session by itself.
const EXPECT_CALLERS_FOR: Duration = Duration::from_millis(50);

thread_local! {
    /// A caller learns over several waits that its processor is busy, and that it had better not yield.
    static BACKOFF: Cell<Backoff> = Cell::default();
}

/// What an owner or an initiator does. No method blocks.
pub trait End: Send + 'static {
    /// An error ends the session.
    fn pass(&mut self, may_rest: bool) -> Result<Progress>;

    /// Whether it has work left that it can finish although the session has ended.
    fn lingers(&mut self) -> bool {
        false
    }

    fn arm(&mut self, sleeper: &Sleeper, wait: &mut WaitSet);

    fn disarm(&mut self);

    /// Frees the buffers that only a busy session needs.
    fn shrink(&mut self);

    /// Lets go of all memory, and fails what is left with `cause`. It is called again if work is added afterwards.
    fn finish(&mut self, cause: &Error);
}

pub struct Session<E> {
    pub mailbox: Arc<Mailbox>,
    state: Mutex<State<E>>,
    /// How many callers are moving it, and how many wait for its lock. Those go first.
    drivers: AtomicUsize,
    contenders: AtomicUsize,
    /// Whether a caller has used it since the worker last looked.
    was_used: AtomicBool,
    /// Whether the worker will look at it soon without being woken.
    is_ticked: AtomicBool,
    /// Only the worker uses this.
    is_armed: AtomicBool,
    has_finished: AtomicBool,
}

struct State<E> {
    end: E,
    last_used: Option<Instant>,
}

impl<E: End> Session<E> {
    pub fn new(
        worker: &Arc<Worker>,
        port: PortWaker,
        peer: String,
        end: impl FnOnce(Arc<Mailbox>) -> E,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| {
            let mailbox = Arc::new(Mailbox::new(port, peer, worker.waker(this.clone())));
            let state = Mutex::new(State { end: end(Arc::clone(&mailbox)), last_used: None });
            let (drivers, contenders, was_used, is_ticked, is_armed, has_finished) = Default::default();
            Self { mailbox, state, drivers, contenders, was_used, is_ticked, is_armed, has_finished }
        })
    }

    pub fn has_finished(&self) -> bool {
        self.has_finished.load(Relaxed)
    }

    fn lock(&self) -> MutexGuard<'_, State<E>> {
        self.contenders.fetch_add(1, Relaxed);
        let state = lock(&self.state);
        self.contenders.fetch_sub(1, Relaxed);
        state
    }

    fn try_lock(&self) -> Option<MutexGuard<'_, State<E>>> {
        match (self.contenders.load(Relaxed) == 0).then(|| self.state.try_lock())? {
            Ok(state) => Some(state),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    #[inline]
    fn pass(&self, end: &mut E, may_rest: bool) -> Progress {
        if !self.has_finished() && (!self.mailbox.has_ended() || end.lingers()) {
            let panicked = |_| Err(Error::new(ErrorKind::System, "Ignis panicked; please report this"));
            match catch_unwind(AssertUnwindSafe(|| end.pass(may_rest))).unwrap_or_else(panicked) {
                Ok(progress) => return progress,
                Err(cause) => self.mailbox.end(cause),
            }
        }
        self.finish(end, mpsc::channel().0);
        Progress::Idle
    }

    #[cold]
    fn finish(&self, end: &mut E, closed: mpsc::Sender<()>) {
        end.finish(self.mailbox.cause().expect("the session has ended"));
        self.has_finished.store(true, Relaxed);
        self.mailbox.port.close(closed);
    }

    /// Ends the session now. `closed` is dropped once its port has closed.
    pub fn close(&self, cause: &Error, closed: mpsc::Sender<()>) {
        self.mailbox.end(cause.clone());
        self.finish(&mut self.lock().end, closed);
    }

    /// Changes the end, makes a pass, and leaves the rest to the worker unless a caller takes it up.
    pub fn change(&self, change: impl FnOnce(&mut E)) {
        let mut state = self.lock();
        change(&mut state.end);
        let progress = self.pass(&mut state.end, false);
        self.was_used.store(true, Relaxed);
        let needs_waking = progress != Progress::Idle && !self.is_ticked.load(SeqCst);
        drop(state);
        if needs_waking {
            self.mailbox.waker.wake_by_ref();
        }
        log::flush();
    }

    /// Makes a pass, unless another thread is making one.
    pub fn try_pass(&self) -> Option<Progress> {
        let mut state = self.try_lock()?;
        let progress = self.pass(&mut state.end, false);
        // What the worker waits for may be over, and it may not be watching what comes next.
        let needs_waking = progress == Progress::Moved && !self.is_ticked.swap(true, SeqCst);
        drop(state);
        if needs_waking {
            self.mailbox.waker.wake_by_ref();
        }
        log::flush();
        Some(progress)
    }

    /// Moves the session on this thread until it is `done`. It hands over to the worker at `deadline`, or once nothing moves.
    pub fn drive(&self, done: impl Fn() -> bool, deadline: Instant) {
        self.drivers.fetch_add(1, SeqCst);
        let mut backoff = BACKOFF.try_with(Cell::take).unwrap_or_default();
        backoff.reset();
        loop {
            let has_moved = self.try_pass() == Some(Progress::Moved);
            if done() {
                break;
            } else if has_moved {
                backoff.reset();
            }
            let now = Instant::now();
            if now >= deadline || !has_moved && !backoff.pause(now) {
                break;
            }
        }
        let _ = BACKOFF.try_with(|kept| kept.set(backoff));
        self.was_used.store(true, Relaxed);
        self.drivers.fetch_sub(1, SeqCst);
        if !done() {
            self.hand_over();
        }
    }

    /// Has the worker move the session now, because no caller will.
    pub fn hand_over(&self) {
        self.mailbox.waker.wake_by_ref();
    }
}

impl<E: End> Task for Session<E> {
    fn turn(&self, may_rest: bool) -> Progress {
        let Some(mut state) = (self.drivers.load(SeqCst) == 0).then(|| self.try_lock()).flatten() else {
            self.is_ticked.store(true, SeqCst);
            return Progress::Attended;
        };
        if self.was_used.load(Relaxed) && self.was_used.swap(false, Relaxed) {
            state.last_used = Some(Instant::now());
        }
        let mut progress = self.pass(&mut state.end, may_rest);
        if progress == Progress::Idle {
            state.last_used.take_if(|time| time.elapsed() >= EXPECT_CALLERS_FOR);
            match state.last_used {
                Some(_) => progress = Progress::Attended,
                None => state.end.shrink(),
            }
        } else if progress == Progress::Blocked
            && !self.is_armed.load(Relaxed)
            && self.is_ticked.load(Relaxed)
        {
            // The worker may be about to sleep, and did not arm the session because a caller had it.
            progress = Progress::Moved;
        }
        self.is_ticked.store(progress == Progress::Attended, SeqCst);
        drop(state);
        log::flush();
        progress
    }

    fn arm(&self, sleeper: &Sleeper, wait: &mut WaitSet) {
        if !self.is_ticked.load(Relaxed) {
            self.is_armed.store(true, Relaxed);
            self.lock().end.arm(sleeper, wait);
        }
    }

    fn disarm(&self) {
        // A link that stays armed only wakes the worker once more.
        if let Some(mut state) = self.is_armed.swap(false, Relaxed).then(|| self.try_lock()).flatten() {
            state.end.disarm();
        }
    }
}
