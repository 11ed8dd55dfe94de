//! Which bytes of a region are not lent out.
#![forbid(unsafe_code)]

use std::ops::Range;

/// Free ranges, in order, none empty and no two touching.
pub(super) struct Leases(Vec<Range<usize>>);

impl Leases {
    pub fn new(size: usize) -> Self {
        let mut free = Vec::with_capacity(16);
        free.push(0..size);
        Self(free)
    }

    /// Returns false if any of `range` is lent out already.
    pub fn take(&mut self, range: Range<usize>) -> bool {
        if range.is_empty() {
            return true;
        }
        let at = self.0.partition_point(|free| free.end <= range.start);
        let Some(free) = self.0.get(at).filter(|free| free.start <= range.start && range.end <= free.end)
        else {
            return false;
        };
        let (before, after) = (free.start..range.start, range.end..free.end);
        self.0.remove(at);
        for rest in [after, before].into_iter().filter(|rest| !rest.is_empty()) {
            self.0.insert(at, rest);
        }
        true
    }

    pub fn give_back(&mut self, mut range: Range<usize>) {
        if range.is_empty() {
            return;
        }
        let at = self.0.partition_point(|free| free.end <= range.start);
        if self.0.get(at).is_some_and(|after| after.start == range.end) {
            range.end = self.0.remove(at).end;
        }
        match self.0[..at].last_mut().filter(|before| before.end == range.start) {
            Some(before) => before.end = range.end,
            None => self.0.insert(at, range),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_range_is_lent_exactly_when_no_loan_overlaps_it(
            steps in proptest::collection::vec((0..24usize, 1..9usize, any::<bool>()), 0..60),
        ) {
            let (mut leases, mut loans) = (Leases::new(32), Vec::<Range<usize>>::new());
            for (start, len, give_back) in steps {
                if give_back && !loans.is_empty() {
                    leases.give_back(loans.swap_remove(start % loans.len()));
                    continue;
                }
                let free = loans.iter().all(|loan| loan.end <= start || start + len <= loan.start);
                prop_assert_eq!(leases.take(start..start + len), free);
                loans.extend(free.then_some(start..start + len));
            }
            for loan in loans {
                leases.give_back(loan);
            }
            prop_assert!(leases.take(0..32));
        }
    }
}
