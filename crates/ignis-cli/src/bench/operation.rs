//! What each operation reads, what it must write, and how much of it crosses a link.

#![forbid(unsafe_code)]

use std::fmt;

use ignis::dynamic::Collective::{self, *};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Collective(Collective),
    /// Each rank sends to the next and receives from the one before, in one group.
    SendReceive,
}

/// Where a block of output comes from: the same block of every rank's input, or one rank's.
#[derive(Clone, Copy)]
pub struct Origin {
    /// `None` for the reduction of all ranks.
    pub rank: Option<usize>,
    pub block: usize,
}

/// One rank's part in an operation.
pub struct Part {
    pub input_blocks: usize,
    pub output: Vec<Origin>,
    /// The blocks at which the input and the output start, when they share a buffer.
    pub in_place: [usize; 2],
}

impl Operation {
    pub const ALL_REDUCE: Self = Self::Collective(AllReduce);
    pub const BARRIER: Self = Self::Collective(Barrier);

    pub fn all() -> Vec<Self> {
        Collective::ALL
            .into_iter()
            .filter(|it| !it.scans())
            .map(Self::Collective)
            .chain([Self::SendReceive])
            .collect()
    }

    pub fn reduces(self) -> bool {
        matches!(self, Self::Collective(collective) if collective.reduces())
    }

    /// The blocks in the larger buffer.
    pub fn blocks(self, ranks: usize) -> usize {
        match self {
            Self::Collective(collective) => collective.blocks(ranks).into_iter().fold(0, usize::max),
            Self::SendReceive => 1,
        }
    }

    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::Collective(AllReduce) => 2.0 * others,
            Self::Collective(Reduce | Broadcast) | Self::SendReceive => 1.0,
            Self::Collective(_) => others,
        }
    }

    pub fn part(self, rank: usize, ranks: usize, root: usize) -> Part {
        let reduced = |block| vec![Origin { rank: None, block }];
        let from = |rank, block| vec![Origin { rank: Some(rank), block }];
        let from_each = |block| (0..ranks).flat_map(|rank| from(rank, block)).collect();
        let at_root = |output| if rank == root { output } else { Vec::new() };
        let (input_blocks, output, in_place) = match self {
            Self::Collective(AllReduce) => (1, reduced(0), [0, 0]),
            Self::Collective(Reduce) => (1, at_root(reduced(0)), [0, 0]),
            Self::Collective(Broadcast) => (1, from(root, 0), [0, 0]),
            Self::Collective(AllGather) => (1, from_each(0), [rank, 0]),
            Self::Collective(ReduceScatter) => (ranks, reduced(rank), [0, rank]),
            Self::Collective(Gather) => (1, at_root(from_each(0)), [rank, 0]),
            Self::Collective(Scatter) => (ranks, from(root, rank), [0, rank]),
            Self::Collective(AllToAll) => (ranks, from_each(rank), [0, 0]),
            Self::Collective(Barrier) => (0, Vec::new(), [0, 0]),
            Self::Collective(Scan | ExclusiveScan) => unreachable!("`all` offers no scan"),
            Self::SendReceive => (1, from((rank + ranks - 1) % ranks, 0), [0, 0]),
        };
        Part { input_blocks, output, in_place }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Collective(collective) => formatter.pad(&collective.to_string().replace('_', "-")),
            Self::SendReceive => formatter.pad("send-receive"),
        }
    }
}
