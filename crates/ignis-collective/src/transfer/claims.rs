//! The ranges of a region that its owner is using in place.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::pieces::overlap;

/// A set of offsets, as the ends of ranges by their starts. The ranges neither overlap nor touch.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Ranges(BTreeMap<usize, usize>);

impl Ranges {
    pub fn meets(&self, range: &Range<usize>) -> bool {
        self.0.range(..range.end).next_back().is_some_and(|(&start, &end)| overlap(&(start..end), range))
    }

    fn insert(&mut self, mut range: Range<usize>) {
        while let Some((&start, &end)) =
            self.0.range(..=range.end).next_back().filter(|it| *it.1 >= range.start)
        {
            self.0.remove(&start);
            range = range.start.min(start)..range.end.max(end);
        }
        self.0.insert(range.start, range.end);
    }

    /// Takes out a range that lies wholly in the set.
    fn remove(&mut self, range: &Range<usize>) {
        let Some((&start, &end)) = self.0.range(..=range.start).next_back() else { return };
        self.0.remove(&start);
        self.0
            .extend([(start, range.start), (range.end, end)].into_iter().filter(|(start, end)| start < end));
    }
}

/// What transfers must keep off.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Barred {
    /// These may be neither read nor written.
    taken: Ranges,
    /// These may only be read.
    viewed: Ranges,
}

impl Barred {
    pub fn add(&mut self, range: Range<usize>, is_exclusive: bool) {
        if !range.is_empty() {
            if is_exclusive { &mut self.taken } else { &mut self.viewed }.insert(range);
        }
    }

    /// Whether any of `ranges` may not be read, or may not be written if the caller `writes`.
    pub fn forbids(&self, mut ranges: impl Iterator<Item = Range<usize>>, writes: bool) -> bool {
        let has_bars = !self.taken.0.is_empty() || writes && !self.viewed.0.is_empty();
        has_bars && ranges.any(|range| self.taken.meets(&range) || writes && self.viewed.meets(&range))
    }
}

#[derive(Default)]
pub struct Claims {
    pub barred: Barred,
    /// Views may overlap, so each is counted by its start and its end.
    views: BTreeMap<(usize, usize), usize>,
}

impl Claims {
    /// Adds a range that [`Barred::forbids`] has allowed.
    pub fn add(&mut self, range: Range<usize>, is_exclusive: bool) {
        if !is_exclusive && !range.is_empty() {
            *self.views.entry((range.start, range.end)).or_default() += 1;
        }
        self.barred.add(range, is_exclusive);
    }

    pub fn remove(&mut self, range: &Range<usize>, is_exclusive: bool) {
        if range.is_empty() {
            return;
        } else if is_exclusive {
            return self.barred.taken.remove(range);
        }
        let key = (range.start, range.end);
        if let Some(others) = self.views.remove(&key).filter(|&count| count > 1) {
            self.views.insert(key, others - 1);
            return;
        }
        // Only the views that were merged with this one can cover any of it.
        let first = self.barred.viewed.0.range(..=range.start).next_back().map_or(0, |(&start, _)| start);
        self.barred.viewed.remove(range);
        for (&(start, end), _) in
            self.views.range((first, 0)..(range.end, 0)).filter(|it| it.0.1 > range.start)
        {
            self.barred.viewed.insert(start..end);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_the_claimed_bytes_are_barred() {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut claims, mut held) = (Claims::default(), Vec::<(Range<usize>, bool)>::new());
            for _ in 0..60 {
                let start = rng.usize(..24);
                let (range, writes) = (start..start + rng.usize(..6), rng.bool());
                let expected =
                    held.iter().any(|(other, is_taken)| overlap(other, &range) && (writes || *is_taken));
                assert_eq!(
                    claims.barred.forbids([range.clone()].into_iter(), writes),
                    expected,
                    "seed {seed}"
                );
                if !held.is_empty() && rng.u8(..3) == 0 {
                    let (range, is_exclusive) = held.swap_remove(rng.usize(..held.len()));
                    claims.remove(&range, is_exclusive);
                } else if !expected {
                    claims.add(range.clone(), writes);
                    held.push((range, writes));
                }
            }
        }
    }
}
