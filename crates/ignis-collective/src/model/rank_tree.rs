//! The ranks of one host as a tree, in which those that share an L3 cache meet first, and then those of a NUMA node.
//!
//! The ranks are sorted by node and cache, and that range is divided again and again into at most [`MOST_PARTS`] parts.
//! A part's first rank leads it. The tree has no single root: the leaders of the first division are its *tops*.

#![forbid(unsafe_code)]

use std::ops::Range;

use super::topology::Place;

/// Beyond this, a leader's messages take longer than another level up and down would.
const MOST_PARTS: usize = 8;

#[derive(Clone, Debug, Default)]
pub(crate) struct Member {
    /// A top has none.
    pub parent: Option<usize>,
    /// The largest subtree comes first.
    pub children: Vec<usize>,
    /// The positions of the ranks that it leads. The first is its own.
    pub subtree: Range<usize>,
}

/// One division on the way to the deepest rank, for the cost model.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Level {
    pub parts: usize,
    pub largest_part: usize,
    pub crosses_caches: bool,
}

#[derive(Debug, Default)]
pub(crate) struct RankTree {
    /// By rank.
    pub members: Vec<Member>,
    pub tops: Vec<usize>,
    /// The first is that of the tops.
    pub levels: Vec<Level>,
    /// The fewest ranks that share a cache. Those whose cache is not known count as sharing one.
    pub smallest_cache: usize,
}

type Locality = (Option<u32>, Option<u32>);

impl RankTree {
    pub fn new(places: &[Place]) -> Self {
        let mut sorted = Vec::from_iter(places.iter().map(|place| (place.node, place.cache)).zip(0..));
        sorted.sort_unstable();
        let caches = sorted.chunk_by(|one, other| one.0 == other.0);
        let mut this = Self {
            members: vec![Member::default(); places.len()],
            smallest_cache: caches.map(<[_]>::len).min().unwrap_or(0),
            ..Self::default()
        };
        this.levels = this.divide(&sorted, 0..places.len(), None);
        this
    }

    /// Returns the levels of the range's deepest part.
    fn divide(
        &mut self,
        sorted: &[(Locality, usize)],
        range: Range<usize>,
        leader: Option<usize>,
    ) -> Vec<Level> {
        if range.len() == 1 && leader.is_some() {
            return Vec::new();
        }
        let (first, last) = (sorted[range.start].0, sorted[range.end - 1].0);
        // A part is made of whole nodes if there are several, or else of whole caches, or else of ranks.
        let starts_unit = |&at: &usize| match at.checked_sub(1).map(|before| (sorted[before].0, sorted[at].0))
        {
            Some((before, own)) if first.0 != last.0 => before.0 != own.0,
            Some((before, own)) if first != last => before != own,
            _ => true,
        };
        let starts = Vec::from_iter(range.clone().filter(starts_unit).chain([range.end]));
        let units = starts.len() - 1;
        // The fewest levels that will do, each with as few parts as will do.
        let depth = (units - 1).max(1).ilog(MOST_PARTS) + 1;
        let parts = (1..MOST_PARTS).find(|parts| parts.pow(depth) >= units).unwrap_or(MOST_PARTS);
        let (mut deepest, mut largest_part) = (Vec::new(), 0);
        for part in 0..parts {
            let subtree = starts[part * units / parts]..starts[(part + 1) * units / parts];
            let rank = sorted[subtree.start].1;
            if Some(rank) != leader {
                self.members[rank] =
                    Member { parent: leader, children: Vec::new(), subtree: subtree.clone() };
                match leader {
                    Some(leader) => self.members[leader].children.push(rank),
                    None => self.tops.push(rank),
                }
            }
            largest_part = largest_part.max(subtree.len());
            deepest = std::cmp::max_by_key(deepest, self.divide(sorted, subtree, Some(rank)), Vec::len);
        }
        deepest.insert(0, Level { parts, largest_part, crosses_caches: first != last });
        deepest
    }
}
