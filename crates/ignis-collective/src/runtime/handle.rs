//! What a caller can do with a call in flight.

#![forbid(unsafe_code)]

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::completion::{Callbacks, Completion};
use super::engine::{INTERRUPT_EVERY, Submission};
use super::{Executor, Payload};
use crate::base::{Interrupted, is_interrupted};
use crate::model::element::ElementType;
use crate::{Received, Result};

/// A call in flight. Dropping it changes nothing about the call.
#[derive(Clone)]
pub struct CallHandle {
    pub(super) executor: Arc<Executor>,
    pub(super) completion: Arc<Completion>,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl CallHandle {
    /// Whether the call has ended.
    pub fn is_done(&self) -> bool {
        self.completion.outcome().is_some()
    }

    /// Whether [`wait`](Self::wait) would block. In a forked child it fails at once.
    pub fn is_running(&self) -> bool {
        !self.is_done() && self.executor.state.check_process().is_ok()
    }

    /// Waits until the call has ended, running the engine unless another thread is.
    pub fn wait(&self, interrupted: Interrupted<'_>) -> Result<Received> {
        /// Waking from sleep takes about as long as this.
        const YIELD_FOR: Duration = Duration::from_micros(50);
        let (executor, mut begun) = (&self.executor, None);
        executor.state.check_process()?;
        executor.deferral.wait();
        loop {
            if let Some(outcome) = self.completion.outcome() {
                return outcome.clone();
            }
            if let Some(mut engine) = executor.try_engine() {
                engine.drive(|_| self.is_done(), interrupted.is_some());
            } else if begun.get_or_insert_with(Instant::now).elapsed() < YIELD_FOR {
                thread::yield_now();
            } else {
                // Whoever runs the engine now may stop before this call ends.
                executor.wake_progress_thread();
                self.completion.sleep(if interrupted.is_some() {
                    INTERRUPT_EVERY
                } else {
                    Duration::from_secs(1)
                });
            }
            if !self.is_done() && is_interrupted(interrupted) {
                executor.state.fail(executor.state.aborted("was interrupted"));
            }
        }
    }

    /// Waits until one of `calls` has ended, for at most `limit`. It runs the engine if they all share one.
    pub fn wait_for_any(calls: &[&Self], limit: Duration) {
        let Some(Self { executor, .. }) = calls.first() else { return };
        executor.deferral.wait();
        let has_ended = || calls.iter().any(|call| !call.is_running());
        if has_ended() {
            return;
        }
        let share_engine = calls.iter().all(|call| Arc::ptr_eq(&call.executor, executor));
        if let Some(mut engine) =
            (share_engine && limit >= INTERRUPT_EVERY).then(|| executor.try_engine()).flatten()
        {
            let before = engine.ended;
            if !has_ended() {
                engine.drive(|engine| engine.ended != before, limit < Duration::MAX);
            }
            return;
        }
        for same in calls.chunk_by(|one, other| Arc::ptr_eq(&one.executor, &other.executor)) {
            same[0].executor.wake_progress_thread();
        }
        let Some(mut listeners) =
            calls.iter().map(|call| call.completion.listen()).collect::<Option<Vec<_>>>()
        else {
            return;
        };
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        let mut context = Context::from_waker(&waker);
        if listeners.iter_mut().all(|listener| Pin::new(listener).poll(&mut context).is_pending()) {
            thread::park_timeout(limit.min(Duration::from_secs(1)));
        }
    }

    /// Ends a receive that has matched no message, without the engine's help. Returns whether it is cancelled.
    pub fn cancel(&self) -> bool {
        let (state, mut callbacks) = (&self.executor.state, Callbacks::default());
        if self.is_running() {
            state.cancel(&self.completion, &mut callbacks);
            if self.completion.is_cancelled() {
                self.withdraw();
            }
            callbacks.run(|| ());
        }
        self.completion.is_cancelled()
    }

    /// Gives up a receive for which the engine allocates. If it has matched a message, the next receive gets that.
    pub fn put_back(&self) {
        if !self.cancel() && self.executor.state.check_process().is_ok() {
            self.withdraw();
        }
    }

    /// Gives the next receive a copy of the message that this one has taken into `buffer`. Returns whether it could.
    pub fn put_back_from(&self, buffer: &[u8], element: ElementType) -> bool {
        let copy = || {
            self.executor.state.check_process().ok()?;
            let received = *self.completion.outcome()?.as_ref().ok()?;
            Payload::copy_of(buffer.get(..received.bytes)?, received, element, self.completion.serial()).ok()
        };
        let Some(payload) = copy() else { return false };
        self.completion.set_payload(payload);
        self.withdraw();
        true
    }

    fn withdraw(&self) {
        let withdrawal = Submission::Withdrawal(Arc::clone(&self.completion));
        self.executor.state.deliver(|inbox| inbox.submissions.push(withdrawal));
        // With no call in flight, no thread would take it up.
        if let Some(mut engine) = self.executor.try_engine() {
            engine.take_news();
        }
    }

    /// The message of a receive for which the engine has allocated, once it has ended well.
    pub fn take_payload(&self) -> Option<Payload> {
        self.completion.take_payload()
    }

    /// Waits for at most `limit`, and leaves the call running if it has not ended. Needs the progress thread.
    pub fn wait_for(&self, limit: Duration) -> Option<Result<Received>> {
        if let Err(error) = self.executor.state.check_process() {
            return Some(Err(error));
        }
        self.rely_on_progress_thread();
        self.completion.sleep(limit);
        self.completion.outcome().cloned()
    }

    fn rely_on_progress_thread(&self) {
        if !self.is_done() && self.executor.deferral.give_up() {
            self.executor.wake_progress_thread();
        }
    }

    /// Gives a send or a receive a new timeout, which runs from now.
    pub fn restart_timeout(&self, timeout: Duration) {
        if self.is_running() {
            self.completion.set_new_timeout(timeout);
            self.executor.state.notify_engine();
        }
    }

    /// For futures. Needs the progress thread.
    pub fn poll(&self, context: &mut Context<'_>) -> Poll<Result<Received>> {
        self.executor.state.check_process()?;
        self.rely_on_progress_thread();
        self.completion.poll(context.waker()).cloned().map_or(Poll::Pending, Poll::Ready)
    }

    /// Holds `memory` until the call ends, and drops it then, on whichever thread ran the engine.
    pub fn keep(&self, memory: impl Send + 'static) {
        if self.executor.state.check_process().is_ok() {
            self.completion.keep(Box::new(memory));
        }
    }
}
