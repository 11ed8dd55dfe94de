//! Giving the processor away during a short wait.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

/// Ranks hand the processor back within this. A thread that keeps it for a whole time slice does not.
const SLOW_YIELD: Duration = Duration::from_millis(2);
/// More slow yields than this, close together, are taken as a sign of such a thread.
const MOST_SLOW_YIELDS: u32 = 2;
const QUICK_YIELDS_PER_SLOW: u32 = 16;
const BACK_OFF_FOR: Duration = Duration::from_millis(100);
/// A rank that was only busy between two calls looks like such a thread too. So at first a thread also tries again
/// after this many waits, and the number grows each time that it finds yields still slow.
const FEWEST_WAITS: u32 = 32;

/// Yielding is the quickest way for ranks to share a processor. But beside a busy thread each
/// yield costs a time slice, whereas a thread that sleeps runs again as soon as it is woken.
#[derive(Default)]
pub struct YieldPolicy {
    never_yields: bool,
    /// Rises with each slow yield, and falls slowly with quick ones.
    slowness: u32,
    /// When the back-off ends, and after how many more waits.
    backed_off: Option<(Instant, u32)>,
    /// How often it has backed off since yields were last quick.
    back_offs: u32,
}

impl YieldPolicy {
    /// Under a CPU quota a thread `never_yields`. With idle processors about, a yield returns at once and spends quota.
    pub fn new(never_yields: bool) -> Self {
        Self { never_yields, ..Self::default() }
    }

    /// Returns false, without yielding, if the caller had better sleep.
    pub fn give_way(&mut self) -> bool {
        let before = Instant::now();
        let yields = self.may_yield(before);
        if yields {
            std::thread::yield_now();
            self.note_yield(before, Instant::now());
        }
        yields
    }

    fn may_yield(&mut self, now: Instant) -> bool {
        self.backed_off = self.backed_off.and_then(|(end, waits)| Some((end, waits.checked_sub(1)?)));
        self.backed_off.take_if(|(end, _)| now >= *end);
        !self.is_backed_off()
    }

    fn note_yield(&mut self, before: Instant, after: Instant) {
        let most = MOST_SLOW_YIELDS * QUICK_YIELDS_PER_SLOW;
        if after - before <= SLOW_YIELD {
            self.slowness = self.slowness.saturating_sub(1);
            self.back_offs *= u32::from(self.slowness > 0);
        } else if self.slowness + QUICK_YIELDS_PER_SLOW <= most {
            self.slowness += QUICK_YIELDS_PER_SLOW;
        } else {
            self.backed_off = Some((after + BACK_OFF_FOR, FEWEST_WAITS << (2 * self.back_offs)));
            (self.slowness, self.back_offs) = (most, (self.back_offs + 1).min(8));
        }
    }

    pub fn is_backed_off(&self) -> bool {
        self.never_yields || self.backed_off.is_some()
    }
}

#[test]
fn a_back_off_is_short_unless_yields_stay_slow() {
    let (mut policy, now) = (YieldPolicy::default(), Instant::now());
    let waits_after = |policy: &mut YieldPolicy, slow_yields| {
        (0..slow_yields).for_each(|_| policy.note_yield(now, now + 2 * SLOW_YIELD));
        (0..).find(|_| policy.may_yield(now)).unwrap()
    };
    assert_eq!([2, 1, 1, 1].map(|slow_yields| waits_after(&mut policy, slow_yields)), [0, 32, 128, 512]);
    (0..32).for_each(|_| policy.note_yield(now, now));
    assert_eq!(waits_after(&mut policy, 3), 32);
    policy.note_yield(now, now + 2 * SLOW_YIELD);
    assert!(!policy.may_yield(now) && policy.may_yield(now + 2 * BACK_OFF_FOR));
}
