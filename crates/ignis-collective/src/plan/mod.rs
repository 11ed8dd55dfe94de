//! Which slices go to whom. This is arithmetic with no I/O and no clock.
//!
//! A call is cut into *segments*, so that scratch memory is bounded and data is used while it is in
//! the cache. A segment is a list of *rounds*. All transfers of a round advance together, so a plan
//! needs no buffering to be free of deadlock. A round has at most one message each way per pair.

mod butterfly;
mod cost;
mod direct;
mod islands;
mod ring;
mod schedule;
#[cfg(test)]
mod tests;
mod tree;

use std::ops::Range;

use ignis_reduce::{DataType, Op};

pub(crate) use cost::{candidates, choose};
pub(crate) use schedule::{Area, Operand, Receive, Round, Schedule, Span};

use crate::layout::Layout;
use crate::link::Lending;
use crate::signature::Collective;

/// How a buffer divides among the ranks, in elements.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Blocks {
    /// The length of each block, or of the whole for collectives that have no blocks.
    Even(usize),
    /// Where each block ends, in the input and in the output.
    Uneven(Box<[Vec<usize>; 2]>),
}

impl Blocks {
    #[inline]
    pub fn of(&self, rank: usize, output: bool) -> Range<usize> {
        match self {
            Self::Even(count) => count.saturating_mul(rank)..count.saturating_mul(rank + 1),
            Self::Uneven(ends) => {
                let ends = &ends[usize::from(output)];
                rank.checked_sub(1).map_or(0, |before| ends[before])..ends[rank]
            }
        }
    }
}

/// All that a plan depends on, beside the layout.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Request {
    pub collective: Collective,
    pub data_type: DataType,
    pub op: Op,
    pub root: usize,
    pub blocks: Blocks,
    /// Differs between ranks, so it must not change which messages are sent.
    pub in_place: bool,
}

/// How the islands all-reduce among themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Across {
    Doubling,
    Halving,
    Ring,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Algorithm {
    /// Data goes straight to each rank that needs it.
    Direct,
    /// Each rank reduces one slice, then hands it out.
    Sliced,
    /// Each rank copies what it hands out once, to memory that the others read.
    Staged,
    /// Rank 0 reduces everything, then broadcasts.
    Star,
    /// Within each island first, then across them on `rails` ranks of each.
    Islands { rails: usize, across: Across },
    /// A binomial tree of islands.
    Tree,
    /// A pipeline of islands.
    Chain,
    /// A pipeline of all ranks, closed.
    Ring,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Plan {
    pub algorithm: Algorithm,
    /// Elements of a block in each segment.
    pub segment_len: usize,
    pub segments: usize,
}

/// What every algorithm starts from: one rank's view of one segment.
struct Writer<'a> {
    request: &'a Request,
    layout: &'a Layout,
    rank: usize,
    /// The part of each block that this segment covers.
    segment: Range<usize>,
    schedule: &'a mut Schedule,
}

impl Plan {
    /// Replaces `schedule` with what `rank` does in one segment.
    pub fn write(
        &self,
        request: &Request,
        layout: &Layout,
        rank: usize,
        segment: usize,
        schedule: &mut Schedule,
    ) {
        use {Algorithm as A, Collective as C};
        schedule.clear();
        let (start, count) = (segment * self.segment_len, request.blocks.of(0, false).len());
        let segment = start..count.min(start.saturating_add(self.segment_len));
        let mut writer = Writer { request, layout, rank, segment, schedule };
        let (input, output) = (writer.input(), writer.output());
        match (request.collective, self.algorithm) {
            (C::AllReduce | C::Barrier, A::Direct) => writer.direct_all_reduce(),
            (C::AllReduce | C::Barrier, A::Star) => {
                writer.direct_reduce(0);
                writer.broadcast(0, output, output, false);
            }
            (C::AllReduce | C::Barrier, A::Islands { rails, across }) => {
                writer.all_reduce_by_islands(input, output, rails, across)
            }
            (C::AllReduce | C::Barrier, algorithm) => writer.sliced_all_reduce(algorithm == A::Staged),
            (C::AllGather, A::Staged) => writer.staged_all_gather(),
            (C::Reduce, A::Direct) => writer.direct_reduce(request.root),
            (C::Reduce, A::Sliced) => writer.sliced_reduce(),
            (C::Reduce, shape) => writer.reduce_by_islands(shape == A::Chain),
            (C::Broadcast, shape) => writer.broadcast(request.root, input, output, shape == A::Chain),
            (C::AllGather, A::Ring) => writer.ring_all_gather(),
            (C::AllGather, A::Islands { .. }) => writer.all_gather_by_islands(),
            (C::ReduceScatter, A::Ring) => writer.ring_reduce_scatter(),
            (C::ReduceScatter, A::Islands { across, .. }) => writer.reduce_scatter_by_islands(across),
            (C::ReduceScatter, _) => writer.direct_reduce_scatter(),
            (C::AllGather | C::Gather | C::Scatter | C::AllToAll, _) => writer.direct_exchange(),
        }
    }
}

impl Writer<'_> {
    fn input(&self) -> Span {
        Span::new(Area::Input, self.segment.clone())
    }

    fn output(&self) -> Span {
        Span::new(Area::Output, self.segment.clone())
    }

    /// How to send to `readers` ranks that have nothing else to do.
    fn serving(&self, readers: usize) -> Lending {
        // The kernel's copy takes about as long as three through a ring, but the readers make theirs at once.
        let run_at_once = self.layout.places[self.rank].crowding == 1;
        if readers >= 3 && run_at_once { Lending::Preferred } else { Lending::Pipelined }
    }

    /// The other ranks, starting with the next, so that not all turn to the same one first.
    fn peers(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        (self.rank + 1..self.layout.size()).chain(0..self.rank)
    }
}

/// Ranks that run an algorithm among themselves, numbered from 0.
struct Team<'a> {
    size: usize,
    /// This rank's number in the team.
    member: usize,
    rank_of: &'a dyn Fn(usize) -> usize,
}
