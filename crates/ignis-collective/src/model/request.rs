//! A checked collective, without its memory.

#![forbid(unsafe_code)]

use std::ops::Range;

use ignis_reduce::{DataType, Kernel, Op, Pair};

use super::compression::Compression;
use super::signature::Collective;

/// How a buffer divides among the ranks, in elements.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Blocks {
    /// The length of each block, or of the whole for collectives that have no blocks.
    Even(usize),
    /// Where each block ends, in the input and in the output.
    Uneven(Box<[Vec<usize>; 2]>),
}

impl Blocks {
    /// The same blocks, in units that are `factor` times smaller.
    #[inline]
    pub fn scaled(mut self, factor: usize) -> Self {
        match &mut self {
            Self::Even(count) => *count = count.saturating_mul(factor),
            Self::Uneven(ends) => ends.iter_mut().flatten().for_each(|end| *end = end.saturating_mul(factor)),
        }
        self
    }

    /// The length of each block of the input, or nothing if they are even.
    pub fn uneven_counts(&self) -> Vec<usize> {
        match self {
            Self::Even(_) => Vec::new(),
            Self::Uneven(ends) => (0..ends[0].len()).map(|rank| self.of(rank, false).len()).collect(),
        }
    }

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

/// All that a plan depends on, beside the topology.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Request {
    pub collective: Collective,
    pub data_type: DataType,
    /// Set if each element is a pair, whose number is a `data_type`.
    pub pair: Option<Pair>,
    pub op: Op,
    pub root: usize,
    pub blocks: Blocks,
    pub compression: Option<Compression>,
    /// Differs between ranks, so it must not change which messages are sent.
    pub in_place: bool,
}

impl Request {
    #[inline]
    pub fn element_size(&self) -> usize {
        self.pair.map_or(self.data_type.size(), |pair| pair.size(self.data_type))
    }

    /// The bytes of an element of an unfinished reduction.
    #[inline]
    pub fn partial_size(&self) -> usize {
        self.element_size().max(self.data_type.partial_size())
    }

    /// Whether it is a reduction whose bits depend on the order of the operands.
    pub fn depends_on_order(&self) -> bool {
        self.collective.reduces() && self.op.depends_on_order(self.data_type)
    }

    pub fn kernel(&self) -> Kernel {
        let kernel = match self.pair {
            Some(pair) => Kernel::for_pairs(pair, self.data_type, self.op),
            None => Kernel::new(self.data_type, self.op),
        };
        kernel.expect("the operator was checked against the type")
    }
}
