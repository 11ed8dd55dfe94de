//! What the engine does when nothing moves: spin, then yield, then sleep. Long waits are reported and ended here.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use super::{Engine, Patience};
use crate::base::error::name_ranks;
use crate::{Error, ErrorKind};
use crate::{membership::Stall, transport::Lane};

/// Passes between looks at the clock, while spinning.
const SPINS: u32 = 128;
/// A peer that has a processor of its own answers within this.
const SPIN_FOR: Duration = Duration::from_micros(20);
/// Sleeping costs tens of microseconds, which is little beside a wait this long.
const YIELD_FOR: Duration = Duration::from_millis(1);
/// After this, the endpoint thread asks the peers what they are doing.
const STALLED_AFTER: Duration = Duration::from_millis(100);
/// How long a call that a failure has spared may go without progress.
const LAST_CALL: Duration = Duration::from_millis(400);
/// How often a caller is asked whether it has been interrupted.
const INTERRUPT_EVERY: Duration = Duration::from_millis(50);
/// Passes between reviews while other calls keep the engine busy.
const BUSY_PASSES: u32 = 4096;

impl Engine {
    /// Advances all calls until `done`, which must hold once the engine has failed.
    /// If `interrupted` says so, the communicator is aborted.
    #[inline]
    pub fn drive(&mut self, done: impl Fn(&Self) -> bool, interrupted: Option<&dyn Fn() -> bool>) {
        crate::base::log::flush();
        // Unwinding past here would free memory that the engine and its peers still use.
        let work = AssertUnwindSafe(|| {
            if !done(self) {
                self.pass();
            }
            if !done(self) {
                self.keep_driving(&done, interrupted);
            }
        });
        if catch_unwind(work).is_err() {
            let rank = self.links.state.rank;
            self.fail(Error::about(
                ErrorKind::System,
                [rank],
                format!("rank {rank} panicked inside Ignis; please report this"),
            ));
        }
    }

    #[inline]
    fn keep_driving(&mut self, done: &impl Fn(&Self) -> bool, interrupted: Option<&dyn Fn() -> bool>) {
        let spins = if self.links.is_oversubscribed { 0 } else { SPINS };
        let (mut idle, mut busy, mut idle_since) = (0, 0u32, None);
        while !done(self) {
            if self.pass() {
                (idle, idle_since, busy) = (0, None, busy.wrapping_add(1));
                if busy.is_multiple_of(BUSY_PASSES) {
                    self.look_closely(interrupted);
                }
            } else if idle < spins {
                idle += 1;
                std::hint::spin_loop();
            } else {
                let now = Instant::now();
                match now - *idle_since.get_or_insert(now) {
                    waited if waited < SPIN_FOR && spins > 0 => idle = 0,
                    waited if waited < YIELD_FOR && self.links.turns.give_way() => {}
                    _ if self.sleep(interrupted) => {}
                    _ => (idle, idle_since) = (0, None),
                }
            }
        }
    }

    /// Sleeps until something may have changed. Returns false if something moved first.
    #[cold]
    fn sleep(&mut self, interrupted: Option<&dyn Fn() -> bool>) -> bool {
        let Some(limit) = self.look_closely(interrupted) else { return false };
        self.links.set_asleep(true);
        let still = !self.pass();
        if still {
            self.links.sleep(limit);
        }
        self.links.set_asleep(false);
        still
    }

    /// Makes a pass that notes the blocked links, and reviews the waits. Returns how long the
    /// engine may sleep, unless something changed.
    #[cold]
    fn look_closely(&mut self, interrupted: Option<&dyn Fn() -> bool>) -> Option<Duration> {
        if interrupted.is_some_and(|interrupted| interrupted()) {
            let rank = self.links.state.rank;
            self.fail(Error::about(ErrorKind::Aborted, [rank], format!("rank {rank} was interrupted")));
            return None;
        }
        self.links.blocked.clear();
        self.links.noting = true;
        let moved = self.pass();
        self.links.noting = false;
        let limit = self.review(Instant::now())?;
        (!moved).then_some(if interrupted.is_some() { limit.min(INTERRUPT_EVERY) } else { limit })
    }

    /// Reports stalls and ends calls that are out of time. Returns when to look again, unless a call ended.
    fn review(&mut self, now: Instant) -> Option<Duration> {
        let (mut stall, mut next) = (Stall::default(), Duration::MAX);
        let mut is_stalled = |waited: Duration, limit: Duration| {
            let due = [STALLED_AFTER, limit].into_iter().filter(|&due| due > waited);
            next = due.map(|due| due - waited).fold(next, Duration::min);
            waited >= STALLED_AFTER.min(limit)
        };
        if let Some(running) = &mut self.running {
            let (waited, limit) = (running.patience.waited(now), running.patience.limit);
            running.timed = true;
            if let Some(error) = self.links.state.fault().filter(|_| running.is_last) {
                if waited < LAST_CALL {
                    return Some(LAST_CALL - waited);
                }
                self.fail(error);
                return None;
            }
            if is_stalled(waited, limit) || self.runner.suspicion.is_some() {
                let blocked = self.links.blocked.iter().filter(|blocked| blocked.lane == Lane::Collectives);
                stall.peers.extend(blocked.map(|blocked| blocked.peer));
                stall.suspicion = stall
                    .peers
                    .iter()
                    .find_map(|&peer| self.links.failure(Lane::Collectives, peer))
                    .as_ref()
                    .map(Into::into);
                if let Some(suspicion) = &self.runner.suspicion {
                    stall.peers.extend(suspicion.ranks().first());
                    stall.suspicion = Some(suspicion.into());
                }
                stall.call = Some(self.runner.sequence);
            }
            if waited >= limit && !std::mem::replace(&mut running.timed_out, true) {
                self.links.state.report_timeout(self.runner.sequence, limit);
            }
        }
        let mut expired = None;
        for (&id, transfer) in &mut self.matcher.transfers {
            if let Some(limit) = transfer.completion.take_new_timeout() {
                transfer.patience = Patience { limit, since: None };
            }
            let (waited, limit) = (transfer.patience.waited(now), transfer.patience.limit);
            if is_stalled(waited, limit) {
                stall.partners.extend(transfer.peer.filter(|&peer| peer != self.links.state.rank));
                stall.anyone |= transfer.peer.is_none();
                let broken = transfer.peer.and_then(|peer| self.links.failure(Lane::Messages, peer));
                stall.suspicion = stall.suspicion.or(broken.as_ref().map(Into::into));
            }
            expired = expired.or((waited >= limit).then_some(id));
        }
        if let Some(id) = expired {
            self.time_out_message(id);
            return None;
        }
        if let Some(verdict) = self
            .verdict
            .take()
            .filter(|verdict| stall.waits_for(verdict.ranks(), self.links.state.topology.size()))
        {
            self.fail(verdict);
            return None;
        }
        let stall = (stall != Stall::default()).then_some(stall);
        if stall != self.stall {
            self.stall = stall.clone();
            self.links.state.report_stall(stall);
        }
        Some(next)
    }

    /// A receive that nothing has matched just ends. Anything else has left a peer halfway.
    fn time_out_message(&mut self, id: u64) {
        let transfer = &self.matcher.transfers[&id];
        let peers: Vec<usize> = transfer.peer.into_iter().collect();
        let message = format!(
            "{} on rank {} timed out after {:?}: {} made no matching call{}",
            transfer.message.signature(),
            self.links.state.rank,
            transfer.patience.limit,
            if peers.is_empty() { "the other ranks".into() } else { name_ranks(&peers) },
            self.matcher.congestion().unwrap_or_default(),
        );
        let error = Error::about(ErrorKind::Timeout, peers, message);
        if transfer.committed {
            return self.fail(error);
        }
        self.finished
            .extend(self.matcher.transfers.remove(&id).map(|transfer| (id, transfer.completion, Err(error))));
        self.report_messages();
    }
}
