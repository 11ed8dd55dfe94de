//! Finds the oldest receive that matches a message, or the oldest message that matches a receive, in constant time.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

/// The sender and the tag that a receive asks for. `None` is any.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Pattern {
    pub peer: Option<usize>,
    pub tag: Option<u32>,
}

impl Pattern {
    /// Which of the two it leaves open, from 0 to 3.
    fn shape(self) -> usize {
        usize::from(self.peer.is_none()) | usize::from(self.tag.is_none()) << 1
    }

    fn of_shape(shape: usize, peer: usize, tag: u32) -> Self {
        Self { peer: (shape & 1 == 0).then_some(peer), tag: (shape & 2 == 0).then_some(tag) }
    }
}

/// A queue of rising numbers for each pattern. Its owner removes nothing, but says which numbers are still live.
#[derive(Default)]
pub struct Index {
    queues: FxHashMap<Pattern, VecDeque<u64>>,
    /// The shapes that receives have asked for. Most programs use one, and so pay for no other.
    shapes: [bool; 4],
    /// How many numbers have been added since the dead ones were last removed.
    added: usize,
    kept: usize,
}

impl Index {
    fn insert(&mut self, pattern: Pattern, number: u64) {
        let queue = self.queues.entry(pattern).or_default();
        if queue.back().is_none_or(|&last| last < number) {
            queue.push_back(number);
        } else if let Err(place) = queue.binary_search(&number) {
            queue.insert(place, number);
        }
        self.added += 1;
    }

    fn patterns(&self, peer: usize, tag: u32) -> impl Iterator<Item = Pattern> + use<> {
        let shapes = self.shapes;
        (0..4).filter(move |&shape| shapes[shape]).map(move |shape| Pattern::of_shape(shape, peer, tag))
    }

    pub fn first(&mut self, pattern: Pattern, is_live: impl Fn(u64) -> bool) -> Option<u64> {
        let queue = self.queues.get_mut(&pattern)?;
        while !is_live(*queue.front()?) {
            queue.pop_front();
        }
        queue.front().copied()
    }

    pub fn add_receive(&mut self, pattern: Pattern, number: u64) {
        self.shapes[pattern.shape()] = true;
        self.insert(pattern, number);
    }

    pub fn first_receive(&mut self, peer: usize, tag: u32, is_live: impl Fn(u64) -> bool) -> Option<u64> {
        self.patterns(peer, tag).filter_map(|pattern| self.first(pattern, &is_live)).min()
    }

    pub fn add_message(&mut self, peer: usize, tag: u32, number: u64) {
        self.patterns(peer, tag).for_each(|pattern| self.insert(pattern, number));
    }

    /// Makes messages findable by patterns like this one. `all` gives each one's number, sender and tag.
    #[inline]
    pub fn prepare_for(&mut self, pattern: Pattern, all: impl FnOnce() -> Vec<(u64, usize, u32)>) {
        let shape = pattern.shape();
        if !std::mem::replace(&mut self.shapes[shape], true) {
            let mut all = all();
            all.sort_unstable();
            for (number, peer, tag) in all {
                self.insert(Pattern::of_shape(shape, peer, tag), number);
            }
        }
    }

    /// Removes dead numbers and empty queues, once enough have been added to pay for that.
    #[inline]
    pub fn sweep(&mut self, is_live: impl Fn(u64) -> bool) {
        if self.added > self.kept + 1024 {
            self.queues.retain(|_, queue| {
                queue.retain(|&number| is_live(number));
                queue.shrink_to(2 * queue.len());
                !queue.is_empty()
            });
            self.queues.shrink_to(2 * self.queues.len());
            (self.added, self.kept) = (0, self.queues.values().map(VecDeque::len).sum());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn the_work_and_the_memory_do_not_grow_with_what_is_pending() {
        const PENDING: u64 = 100_000;
        let (mut index, looks) = (Index::default(), Cell::new(0));
        let mut live = vec![true; PENDING as usize];
        (0..4).for_each(|shape| index.prepare_for(Pattern::of_shape(shape, 0, 0), Vec::new));
        (0..PENDING).for_each(|number| index.add_message(1, number as u32, number));
        let mut order = Vec::from_iter(0..PENDING);
        fastrand::Rng::with_seed(1).shuffle(&mut order);
        for number in order {
            let is_live = |number: u64| (looks.set(looks.get() + 1), live[number as usize]).1;
            index.sweep(is_live);
            let pattern = Pattern::of_shape(number as usize % 2, 1, number as u32);
            assert_eq!(index.first(pattern, is_live), Some(number));
            assert!(index.first(Pattern::of_shape(3, 0, 0), is_live).is_some_and(|first| first <= number));
            live[number as usize] = false;
        }
        assert!(looks.get() < 10 * PENDING, "{} looks", looks.get());
        for number in PENDING..3 * PENDING {
            index.add_message(1, number as u32, number);
            index.sweep(|_| false);
        }
        assert!(index.queues.capacity() < 4096, "room for {} queues", index.queues.capacity());
    }
}
