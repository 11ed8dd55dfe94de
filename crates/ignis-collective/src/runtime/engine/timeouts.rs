//! Reports calls that have stalled to the failure detector, and ends those that are out of time.
//!
//! A timeout counts only time in which this process ran, and neither the call nor what it is queued behind moved.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use super::Engine;
use super::movement::{Horizon, Movement};
use crate::base::error::name_ranks;
use crate::membership::{Input, Stall};
use crate::transport::Lane;
use crate::{Error, ErrorKind};

/// Once a call has stalled for this long, the failure detector asks the peers what they are doing.
const STALLED_AFTER: Duration = Duration::from_millis(100);
/// How long a call that may finish in spite of a failure can go without progress.
const LAST_CALL: Duration = Duration::from_millis(400);
/// The calls are reviewed this often in the course of the shortest timeout, and at least once in `LONGEST_STEP`.
/// A stop of the process counts for no more than one such step, and `SLACK` for waking late.
const STEPS: u32 = 8;
const LONGEST_STEP: Duration = Duration::from_secs(1);
const SLACK: Duration = Duration::from_millis(100);

/// Up to this many sends and receives are looked at in every review. With more, a look is followed by a pause that is
/// `PAUSE_FACTOR` times as long, so that the engine can sleep and wake in constant time.
const FEW_MESSAGES: usize = 64;
const PAUSE_FACTOR: u32 = 16;

/// What the last look at the sends and receives found, and what has moved since.
#[derive(Default)]
pub struct MessageReview {
    next: Option<Instant>,
    stall: Stall,
    shortest_limit: Option<Duration>,
    movement: Movement,
}

/// How long a call has gone without progress. The clock is read only once the engine has nothing to do.
pub struct Timer {
    limit: Duration,
    since: Option<Duration>,
}

impl Timer {
    #[inline]
    pub fn new(limit: Option<Duration>) -> Self {
        Self { limit: limit.unwrap_or(Duration::MAX), since: None }
    }

    #[inline]
    pub fn restart(&mut self) {
        self.since = None;
    }

    pub fn limit(&self) -> Duration {
        self.limit
    }

    fn waited(&mut self, now: Duration) -> Duration {
        now - *self.since.get_or_insert(now)
    }

    /// Whether the call has stalled. It lowers `next` to the time after which that or its timeout is due.
    fn is_stalled(&mut self, now: Duration, next: &mut Duration) -> bool {
        let waited = self.waited(now);
        let due = [STALLED_AFTER, self.limit].into_iter().filter(|&due| due > waited);
        *next = due.map(|due| due - waited).fold(*next, Duration::min);
        waited >= STALLED_AFTER.min(self.limit)
    }
}

impl Engine {
    /// Restarts the timers of calls that are queued behind moving data. Returns the step.
    fn update_timers(&mut self, reviews_messages: bool) -> Duration {
        if reviews_messages {
            self.matcher.shrink();
            let limits = self.matcher.posted.values_mut().map(|posted| {
                if let Some(limit) = posted.completion.take_new_timeout() {
                    (posted.timer, posted.horizon) = (Timer::new(Some(limit)), Horizon::default());
                }
                posted.timer.limit
            });
            self.message_review.shortest_limit = limits.min();
        }
        let collective = self.running.as_ref().map(|running| running.timer.limit);
        let shortest = collective.into_iter().chain(self.message_review.shortest_limit).min();
        self.review_within =
            (shortest.unwrap_or(Duration::MAX) / STEPS).clamp(Duration::from_millis(1), LONGEST_STEP);
        let movement = self.take_movement(self.review_within);
        if !movement.is_empty() {
            self.links.state.recorder.mark_moved();
        }
        if let Some(running) = self.running.as_mut().filter(|_| movement.helps_collective()) {
            running.timer.restart();
        }
        self.message_review.movement.extend(movement);
        if reviews_messages {
            let movement = std::mem::take(&mut self.message_review.movement);
            self.credit_messages(&movement);
        }
        self.review_within
    }

    /// How long the sends and receives need not be looked at. A diagnosis is only ever held against a fresh stall.
    fn message_pause(&self) -> Duration {
        let may_pause = self.matcher.posted.len() > FEW_MESSAGES && self.diagnosis.is_none();
        let next = self.message_review.next.filter(|_| may_pause);
        next.map_or(Duration::ZERO, |next| next.saturating_duration_since(Instant::now()))
    }

    /// Reports stalls and ends calls that are out of time. Returns when to look again, unless a call ended.
    pub(super) fn review(&mut self) -> Option<Duration> {
        if let Some(error) = self.links.shortage().filter(|_| self.failure.is_none()) {
            self.fail(error);
            return None;
        }
        self.clock.advance(self.review_within + SLACK);
        let pause = self.message_pause();
        let begun = (self.matcher.posted.len() > FEW_MESSAGES).then(Instant::now);
        let step = self.update_timers(pause.is_zero());
        let (now, mut stall, mut next) = (self.clock.now(), Stall::default(), step);
        if let Some(running) = &mut self.running {
            let (waited, limit) = (running.timer.waited(now), running.timer.limit);
            running.timed = true;
            if let Some(error) = self.links.state.fault().filter(|_| running.is_last) {
                if waited < LAST_CALL {
                    return Some(step.min(LAST_CALL - waited));
                }
                self.fail(error);
                return None;
            }
            if running.timer.is_stalled(now, &mut next) || self.runner.suspicion.is_some() {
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
                // The failure detector finds out who is late, and fails the communicator unless their data is moving.
                self.links.state.report(Input::TimedOut { sequence: self.runner.sequence, limit });
            }
        }
        match pause.is_zero() {
            true => next = next.min(self.review_messages(begun)?),
            false => next = next.min(pause),
        }
        let Stall { partners, anyone, suspicion, .. } = self.message_review.stall.clone();
        let stall = Stall { partners, anyone, suspicion: stall.suspicion.or(suspicion), ..stall };
        if let Some(diagnosis) = self
            .diagnosis
            .take()
            .filter(|diagnosis| stall.waits_for(diagnosis.ranks(), self.links.state.topology.size()))
        {
            // The failure detector also hands a suspicion back, such as a broken link to a rank that is still there.
            let is_departure =
                diagnosis.kind() == ErrorKind::RankLost && stall.suspicion != Some((&diagnosis).into());
            match is_departure && self.matcher.hear_departure(&diagnosis, &self.links) {
                true => self.report_messages(),
                false => self.fail(diagnosis),
            }
            return None;
        }
        if let Some(error) = stall.call.and_then(|sequence| self.matcher.absentee(sequence, &self.links)) {
            self.fail(error);
            return None;
        }
        let stall = (stall != Stall::default()).then_some(stall);
        if stall != self.stall {
            self.stall = stall.clone();
            self.links.state.report(Input::Stalled(stall));
        }
        Some(next)
    }

    /// Finds whom the sends and receives wait for. Returns when to look again, unless some were out of time.
    fn review_messages(&mut self, begun: Option<Instant>) -> Option<Duration> {
        let (now, mut next, mut expired, mut stall) =
            (self.clock.now(), Duration::MAX, Vec::new(), Stall::default());
        for (&id, posted) in &mut self.matcher.posted {
            if posted.timer.is_stalled(now, &mut next) {
                stall.partners.extend(posted.peer);
                stall.anyone |= posted.peer.is_none();
            }
            expired.extend((posted.timer.waited(now) >= posted.timer.limit).then_some(id));
        }
        let broken = stall.partners.iter().find_map(|&peer| self.links.failure(Lane::Messages, peer));
        stall.suspicion = broken.as_ref().map(Into::into);
        if let Some(senders) = self.matcher.possible_senders().filter(|_| stall.anyone) {
            stall.partners.extend(senders);
            stall.anyone = false;
        }
        stall.partners.remove(&self.links.state.rank);
        self.message_review.stall = stall;
        self.message_review.next =
            begun.map(|begun| Instant::now() + (begun.elapsed() * PAUSE_FACTOR).min(2 * LONGEST_STEP));
        expired.sort_unstable();
        expired.iter().for_each(|&id| self.time_out_message(id));
        expired.is_empty().then_some(next)
    }

    /// A receive that nothing has matched just ends. Any other call has involved a peer, so it fails the communicator.
    fn time_out_message(&mut self, id: u64) {
        let Some(posted) = self.matcher.posted.get(&id) else { return };
        let peers: Vec<usize> = posted.peer.into_iter().collect();
        let who = if peers.is_empty() { "the other ranks".into() } else { name_ranks(&peers) };
        let why = match posted.is_matched {
            true => format!("{who} made the matching call, but its data has stopped moving"),
            false => {
                format!("{who} made no matching call{}", self.matcher.congestion(id).unwrap_or_default())
            }
        };
        let message = format!(
            "{} on rank {} timed out after {:?}: {why}",
            posted.message.signature(),
            self.links.state.rank,
            posted.timer.limit,
        );
        let error = Error::about(ErrorKind::Timeout, peers, message);
        if posted.committed {
            return self.fail(error);
        }
        self.matcher.end(id, |_| Err(error));
        self.report_messages();
    }
}
