//! Calls that their own thread makes on the engine, with no queue in between. Short ones end there and then.

use std::sync::Arc;
use std::time::Duration;

use ignis_os::cpu::ticks;

use super::fast_path::{self, Position, ShortPlan};
use super::plan_cache::CacheKey;
use super::{Completion, Engine, Patience, Running};
use crate::model::call::Call;
use crate::model::message::Message;
use crate::model::recorder::Entry;
use crate::transport::Lane;
use crate::{Received, Result};

/// A call that the fast path began: its entry in the recorder, and how far it got.
pub type Begun = (Entry, Position);

/// How far a collective got.
pub enum Launched {
    Ended(Result<()>),
    /// The call is under way, and the engine must be unlocked before it is driven on.
    InFlight(Arc<Completion>),
    /// The call has not begun, and must be queued.
    Busy,
}

impl Engine {
    /// Runs a collective by its cached plan. If it has none, or does not end at once, `run` or `launch` must go on from
    /// the error.
    ///
    /// # Safety
    /// The call's memory is valid, and its output unshared, until the call has ended.
    #[inline(always)]
    pub(in crate::runtime) unsafe fn repeat(
        &mut self,
        call: &Call,
        patience: Patience,
    ) -> Result<(), Option<Begun>> {
        let work = |engine: &mut Self| {
            engine.attend();
            let is_ready = engine.links.state.outstanding() == 0 && engine.failure.is_none();
            let (key, bases) = CacheKey::of(call).filter(|_| is_ready).ok_or(None)?;
            let plan = engine.plan_cache.find(&key).ok_or(None)?;
            let entry = engine.links.state.recorder.collectives.enter(plan.signature);
            // SAFETY: `key` and `bases` describe the call, whose memory is valid and whose output is unshared.
            let ran = unsafe { plan.run(&engine.runner.starts(bases), entry, patience, &mut engine.links) };
            let began = ran.map_err(|position| (entry, position))?;
            engine.mark_ended(entry.sequence, began, false);
            Ok(())
        };
        self.catching_panics(work).unwrap_or(Err(None))
    }

    /// Runs a collective that `repeat` has not ended, on the calling thread.
    ///
    /// # Safety
    /// As for `repeat`.
    pub(in crate::runtime) unsafe fn run(
        &mut self,
        call: &Call,
        begun: Option<Begun>,
        timeout: Option<Duration>,
        is_interruptible: bool,
    ) -> Launched {
        if begun.is_none() && self.links.state.outstanding() > 0 {
            return Launched::Busy;
        }
        let sequence = self.links.state.recorder.collectives.entered() + u64::from(begun.is_none());
        // SAFETY: `run`'s caller keeps the memory valid until the call has ended.
        if let Err(refusal) = unsafe { self.begin_for_caller(call, begun, timeout, Patience::Blocking) } {
            return Launched::Ended(Err(refusal));
        }
        if self.running.is_some() {
            let is_over = |engine: &Self| engine.running.as_ref().is_none_or(|it| it.completion.is_some());
            self.drive(is_over, is_interruptible);
        }
        self.detach().unwrap_or_else(|| {
            let failure = self.failure.as_ref().filter(|_| self.links.state.recorder.completed() < sequence);
            Launched::Ended(failure.cloned().map_or(Ok(()), Err))
        })
    }

    /// Begins a collective that `repeat` has not ended, and leaves it in flight. Only bad arguments are an error here.
    ///
    /// # Safety
    /// As for `repeat`.
    pub(in crate::runtime) unsafe fn launch(
        &mut self,
        call: &Call,
        begun: Option<Begun>,
        timeout: Option<Duration>,
    ) -> Launched {
        // A call with no key may begin by copying all its data, which its caller must not wait for.
        let may_begin =
            self.links.state.outstanding() == 0 && self.failure.is_none() && CacheKey::of(call).is_some();
        if begun.is_none() && !may_begin {
            return Launched::Busy;
        }
        // SAFETY: `launch`'s caller keeps the memory valid until the call has ended.
        if let Err(refusal) = unsafe { self.begin_for_caller(call, begun, timeout, Patience::Starting) } {
            return Launched::Ended(Err(refusal));
        }
        self.detach().unwrap_or_else(|| match self.failure {
            None => Launched::Ended(Ok(())),
            Some(_) => {
                let completion = self.links.state.new_completion();
                self.report(Some(Arc::clone(&completion)));
                Launched::InFlight(completion)
            }
        })
    }

    /// Gives the caller's collective a completion if it has not ended, so that any thread can end it.
    fn detach(&mut self) -> Option<Launched> {
        let Some(Running { completion: completion @ None, .. }) = &mut self.running else { return None };
        Some(Launched::InFlight(Arc::clone(completion.insert(self.links.state.new_completion()))))
    }

    /// Checks and plans a call, and tries the fast path if it has not been tried. Returns a refusal of its arguments.
    ///
    /// # Safety
    /// As for `repeat`. No other call is in flight.
    unsafe fn begin_for_caller(
        &mut self,
        call: &Call,
        begun: Option<Begun>,
        timeout: Option<Duration>,
        patience: Patience,
    ) -> Result<()> {
        let work = |engine: &mut Self| {
            let (rank, size) = (engine.links.state.rank, engine.links.state.topology.size());
            let checked = Call { timeout: call.timeout.or(timeout), ..call.clone() }.check(rank, size);
            // SAFETY: the memory stays valid until the call has ended, whether here or through its completion.
            let entry = unsafe {
                match (&checked, begun) {
                    (Ok(checked), Some((entry, _))) => engine.start(checked, entry, None),
                    (checked, _) => engine.begin(checked.as_ref().ok(), None),
                }
            };
            let (checked, Some(entry)) = (checked?, entry) else { return Ok(()) };
            let Self { runner, plan_cache, links, .. } = engine;
            let whole =
                runner.whole_schedule().filter(|it| fast_path::is_short(&checked, it.0, &links.state));
            let ran = match (begun, CacheKey::of(call).zip(whole)) {
                (Some((_, position)), _) => Err(position),
                (None, Some(((key, bases), (schedule, kernel)))) => {
                    let plan =
                        plan_cache.insert(key, |old| ShortPlan::new(&checked, bases, schedule, kernel, old));
                    // SAFETY: `key` and `bases` describe the call, and the runner has just reserved its scratch memory.
                    unsafe { plan.run(&runner.starts(bases), entry, patience, links) }
                }
                (None, None) => return Ok(()),
            };
            match ran {
                Ok(began) => {
                    engine.running = None;
                    engine.mark_ended(entry.sequence, began, false);
                }
                Err(position) => runner.resume(position, links),
            }
            Ok(())
        };
        self.catching_panics(work).unwrap_or(Ok(()))
    }

    /// Ends as many of `messages` as the fast path can, and notes what each of those reports in `ended`. It leaves the
    /// sends that follow one which it cannot make, and the receives likewise. Only a blocking caller's receives are tried.
    ///
    /// # Safety
    /// The messages have been checked. Their memory is valid, and that of the receives is unshared.
    #[inline]
    pub(in crate::runtime) unsafe fn exchange(
        &mut self,
        messages: &[Message],
        patience: Patience,
        ended: &mut [Option<Received>],
    ) {
        self.catching_panics(|engine| {
            engine.attend();
            if engine.failure.is_some() {
                return;
            }
            let Self { matcher, links, .. } = engine;
            let (first, mut has_sent_all) = (links.state.recorder.messages.entered() + 1, true);
            let mut wakes = false;
            for (message, ended) in messages.iter().zip(&mut *ended).filter(|it| it.0.is_send()) {
                // SAFETY: the send's memory is valid.
                has_sent_all =
                    has_sent_all && unsafe { matcher.send_short(message, messages.len() > 1, links) };
                *ended = has_sent_all.then(|| Received::nothing(links.state.rank));
                wakes |= has_sent_all;
            }
            let now = ticks();
            if has_sent_all && patience == Patience::Blocking && links.state.outstanding() == 0 {
                for (message, ended) in messages.iter().zip(&mut *ended).filter(|it| !it.0.is_send()) {
                    // SAFETY: the receive's memory is valid and unshared.
                    let Some((received, tells)) = (unsafe { matcher.receive_short(message, links) }) else {
                        break;
                    };
                    (*ended, wakes) = (Some(received), wakes || tells);
                }
            }
            let recorder = &links.state.recorder.messages;
            for id in first..=recorder.entered() {
                recorder.mark_begun(id, now);
                recorder.mark_ended(id, now);
            }
            if wakes {
                links.wake_shared(Lane::Messages, messages.iter().filter_map(Message::peer), [].into_iter());
            }
        });
    }
}
