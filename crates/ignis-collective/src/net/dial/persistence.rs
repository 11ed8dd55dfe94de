//! Repeats a dial in rounds, for a listener that the network hides just now.

use std::task::Poll;
use std::time::Duration;

use super::{Attempt, Dial, DialError, RETRY, Reason, STAGGER};
use crate::net::{Address, Channel};

/// A dial that persists starts anew after this long with no connection, since TCP's own tries grow ever rarer.
const ROUND: Duration = Duration::from_secs(1);
/// After the first address has refused, the others have this long to show that the listener is still there.
const SECOND_OPINION: Duration = Duration::from_millis(25);

/// What a dial keeps from round to round, if it tries until its deadline.
pub struct Persistence {
    /// From when a refusal of the first address ends the dial.
    trusts_refusals_from: Duration,
    refused_at: Option<Duration>,
    round_began: Duration,
    /// How long a round may last once an attempt has connected. It doubles, since the listener may be stopped.
    patience: Duration,
    pause: Duration,
    last_failure: Option<(Reason, String)>,
}

impl Persistence {
    /// A listener that is busy is there, so its round goes on.
    pub fn note_busy(&mut self, now: Duration, tried: String) {
        (self.round_began, self.last_failure) = (now, Some((Reason::Busy, tried)));
    }
}

impl Dial {
    /// Makes a dial over TCP try again and again until its deadline. The first address must be the likeliest to be
    /// the listener's, and a firewall can refuse too, so the caller says from when that ends the dial.
    pub fn persisting(self, now: Duration, trusts_refusals_from: Duration) -> Self {
        let persistence = Persistence {
            trusts_refusals_from,
            refused_at: None,
            round_began: now,
            patience: 2 * ROUND,
            pause: RETRY,
            last_failure: None,
        };
        let is_tcp = matches!(self.addresses.first(), Some(Address::Tcp(_)));
        Self { persistence: is_tcp.then_some(persistence), ..self }
    }

    pub(super) fn persist(
        &mut self,
        state: &mut Persistence,
        now: Duration,
    ) -> Poll<Result<(Channel, u32), DialError>> {
        self.deadline = self.deadline.max(self.last_deadline.min(self.host_answered + self.period));
        let has_ended = match self.poll_round(now, Some(state)) {
            Poll::Ready(Ok(connected)) => return Poll::Ready(Ok(connected)),
            Poll::Ready(Err(error)) if error.exhaustion.is_some() => return Poll::Ready(Err(error)),
            outcome => outcome.is_ready(),
        };
        // Only the first address is taken at its word. A later one may lead to another host, or back to this one.
        let first = match self.attempts.first() {
            Some(Attempt::Failed(reason, _)) => *reason,
            _ => Reason::Unreachable,
        };
        let is_connected = self.is_connected();
        let is_trusted = match first {
            Reason::Denied | Reason::Version(_) => state.trusts_refusals_from < Duration::MAX,
            _ => first == Reason::Refused && now >= state.trusts_refusals_from,
        };
        state.refused_at = (is_trusted && !is_connected).then(|| state.refused_at.unwrap_or(now));
        if state.refused_at.is_some_and(|since| has_ended || now >= since + SECOND_OPINION) {
            return Poll::Ready(Err(DialError { reason: first, ..self.failure() }));
        } else if !has_ended && now < self.round_end(state) {
            return Poll::Pending;
        }
        if !self.attempts.is_empty() {
            let reason = if is_connected { Reason::Unresponsive } else { Reason::Unreachable };
            state.last_failure = Some((reason, self.failure().tried));
        }
        if now >= self.deadline {
            let (reason, tried) =
                state.last_failure.take().unwrap_or((Reason::Unreachable, "no address".into()));
            return Poll::Ready(Err(DialError { reason, tried, exhaustion: None }));
        }
        if is_connected {
            state.patience = (2 * state.patience).min(self.period);
        }
        self.attempts.clear();
        self.next_start = if has_ended { now + state.pause } else { now };
        (state.round_began, state.pause) = (self.next_start, (2 * state.pause).min(ROUND / 4));
        Poll::Pending
    }

    fn round_end(&self, state: &Persistence) -> Duration {
        let all_started = STAGGER * self.addresses.len().saturating_sub(1) as u32;
        let length = if self.is_connected() { state.patience } else { ROUND.max(all_started + ROUND / 2) };
        state.round_began + length
    }

    /// When the round ends, or a refusal becomes final.
    pub(super) fn next_verdict(&self, state: &Persistence) -> Duration {
        state.refused_at.map_or(self.round_end(state), |since| since + SECOND_OPINION)
    }
}
