//! The fast path's plans, so that a repeat of a call is neither checked nor planned again.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::fast_path::ShortPlan;
use crate::model::call::{Call, Regions};

/// The plans' weights add up to at most this. It is about 300 plans on 2 ranks, and 20 on 64.
const MOST_WEIGHT: usize = 3000;
/// What a plan weighs beside its steps.
const OVERHEAD: usize = 7;

/// All that decides whether a call passes its checks, and how it runs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CacheKey {
    arguments: u64,
    root: usize,
    input_bytes: usize,
    output_bytes: usize,
    /// From the input to the output, if they overlap.
    distance: usize,
}

/// The starts of a call's input and output, as they were given.
pub type Bases = [*mut u8; 2];

impl CacheKey {
    #[inline]
    pub fn of(call: &Call) -> Option<(Self, Bases)> {
        let (input, output, in_place) = match call.regions {
            Regions::InPlace(both) => (both, both, true),
            Regions::Apart(input, output) => (input, output, false),
        };
        let distance = output.start.addr().wrapping_sub(input.start.addr());
        let overlap = distance < input.bytes || distance.wrapping_neg() < output.bytes;
        let flags =
            u8::from(in_place) | u8::from(input.start.is_null()) << 1 | u8::from(output.start.is_null()) << 2;
        let compression = call.compression.map_or(0, |compression| compression as u8 + 1);
        let arguments =
            u64::from(u32::from_le_bytes([call.collective as u8, call.op as u8, flags, compression]))
                | u64::from(call.element.code()) << 32;
        let key = Self {
            arguments,
            root: call.root,
            input_bytes: input.bytes,
            output_bytes: output.bytes,
            distance: if overlap { distance } else { 1 << 63 },
        };
        // Another language's booleans have the same key as Rust's, and may have a cached plan.
        (call.uneven.is_none() && call.factor.is_none() && !call.element.is_rust_bool())
            .then_some((key, [input.start, output.start]))
    }
}

#[derive(Default)]
pub struct PlanCache {
    /// The oldest first.
    plans: VecDeque<(CacheKey, ShortPlan)>,
    /// Each key's index in `plans`, plus `evicted`.
    numbers: FxHashMap<CacheKey, usize>,
    evicted: usize,
    /// The index of the plan that was used last, which is found without hashing.
    latest: usize,
    weight: usize,
}

impl PlanCache {
    #[inline]
    pub fn find(&mut self, key: &CacheKey) -> Option<&mut ShortPlan> {
        if self.plans.get(self.latest).is_none_or(|latest| latest.0 != *key) {
            self.latest = self.numbers.get(key)? - self.evicted;
        }
        Some(&mut self.plans[self.latest].1)
    }

    /// The key's plan, which `make` returns if there is none. That is given a plan that had to make room.
    pub fn insert(
        &mut self,
        key: CacheKey,
        make: impl FnOnce(Option<ShortPlan>) -> ShortPlan,
    ) -> &mut ShortPlan {
        if self.find(&key).is_none() {
            let mut recycled = None;
            while self.weight > MOST_WEIGHT {
                let (oldest, plan) = self.plans.pop_front().expect("the weight is that of the plans");
                self.numbers.remove(&oldest);
                (self.evicted, self.weight) = (self.evicted + 1, self.weight - plan.weight() - OVERHEAD);
                recycled = Some(plan);
            }
            let plan = make(recycled);
            (self.latest, self.weight) = (self.plans.len(), self.weight + plan.weight() + OVERHEAD);
            self.numbers.insert(key, self.latest + self.evicted);
            self.plans.push_back((key, plan));
        }
        &mut self.plans[self.latest].1
    }
}
