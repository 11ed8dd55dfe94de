//! Which slices go to whom. This is arithmetic with no I/O and no clock.
//!
//! A call is cut into *segments*, so that scratch memory is bounded and data is used while it is in
//! the cache. A segment is a list of *rounds*. All transfers of a round advance together, so a plan
//! needs no buffering to be free of deadlock. A round has at most one message each way per pair.

mod butterfly;
mod cost;
mod direct;
mod domains;
mod ring;
mod schedule;
#[cfg(test)]
mod tests;
mod tree;

use std::ops::Range;

use std::sync::Arc;

pub(crate) use cost::{candidates, choose};
pub(crate) use schedule::{Area, Operand, Receive, Round, Schedule, Span};

use crate::Result;
use crate::base::settings::Settings;
use crate::model::request::{Blocks, Request};
use crate::model::signature::Collective;
use crate::model::topology::Topology;
use crate::transport::ZeroCopy;

/// How the domains all-reduce among themselves.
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
    /// Within each domain first, then across them on `rails` ranks of each.
    Domains { rails: usize, across: Across },
    /// A binomial tree of domains.
    Tree,
    /// A pipeline of domains.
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

/// Checks `IGNIS_ALGORITHM`. Returns the name of the algorithm that it forces, or `auto`.
pub(crate) fn check(settings: &Settings) -> Result<&'static str> {
    Ok(settings.parse("IGNIS_ALGORITHM", |_| Err("use auto"))?.unwrap_or("auto"))
}

/// Plans the calls of one communicator. Every rank's planner makes the same choices.
pub(crate) struct Planner {
    topology: Arc<Topology>,
}

impl Planner {
    /// The settings have passed [`check`].
    pub fn new(topology: Arc<Topology>, _settings: &Settings) -> Self {
        Self { topology }
    }

    pub fn choose(&self, request: &Request) -> Plan {
        choose(request, &self.topology)
    }

    /// Replaces `schedule` with what `rank` does in one segment of a plan.
    pub fn write(
        &self,
        plan: &Plan,
        request: &Request,
        rank: usize,
        segment: usize,
        schedule: &mut Schedule,
    ) {
        plan.write(request, &self.topology, rank, segment, schedule);
    }
}

/// What every algorithm starts from: one rank's view of one segment.
struct Writer<'a> {
    request: &'a Request,
    topology: &'a Topology,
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
        topology: &Topology,
        rank: usize,
        segment: usize,
        schedule: &mut Schedule,
    ) {
        use {Algorithm as A, Collective as C};
        schedule.clear();
        let (start, count) = (segment * self.segment_len, request.blocks.of(0, false).len());
        let segment = start..count.min(start.saturating_add(self.segment_len));
        let mut writer = Writer { request, topology, rank, segment, schedule };
        let (input, output) = (writer.input(), writer.output());
        match (request.collective, self.algorithm) {
            (C::AllReduce | C::Barrier, A::Direct) => writer.direct_all_reduce(),
            (C::AllReduce | C::Barrier, A::Star) => {
                writer.direct_reduce(0);
                writer.broadcast(0, output, output, false);
            }
            (C::AllReduce | C::Barrier, A::Domains { rails, across }) => {
                writer.all_reduce_by_domains(input, output, rails, across)
            }
            (C::AllReduce | C::Barrier, algorithm) => writer.sliced_all_reduce(algorithm == A::Staged),
            (C::AllGather, A::Staged) => writer.staged_all_gather(),
            (C::Reduce, A::Direct) => writer.direct_reduce(request.root),
            (C::Reduce, A::Sliced) => writer.sliced_reduce(),
            (C::Reduce, shape) => writer.reduce_by_domains(shape == A::Chain),
            (C::Broadcast, shape) => writer.broadcast(request.root, input, output, shape == A::Chain),
            (C::AllGather, A::Ring) => writer.ring_all_gather(),
            (C::AllGather, A::Domains { .. }) => writer.all_gather_by_domains(),
            (C::ReduceScatter, A::Ring) => writer.ring_reduce_scatter(),
            (C::ReduceScatter, A::Domains { across, .. }) => writer.reduce_scatter_by_domains(across),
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
    fn serving(&self, readers: usize) -> ZeroCopy {
        // The kernel's copy takes about as long as three through a ring, but the readers make theirs at once.
        let run_at_once = self.topology.places[self.rank].oversubscription == 1;
        if readers >= 3 && run_at_once { ZeroCopy::Preferred } else { ZeroCopy::Pipelined }
    }

    /// The other ranks, starting with the next, so that not all turn to the same one first.
    fn peers(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        (self.rank + 1..self.topology.size()).chain(0..self.rank)
    }
}

/// Ranks that run an algorithm among themselves, numbered from 0.
struct Team<'a> {
    size: usize,
    /// This rank's number in the team.
    member: usize,
    rank_of: &'a dyn Fn(usize) -> usize,
}
