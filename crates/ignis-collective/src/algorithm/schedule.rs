//! The steps that a plan is made of.

use std::ops::Range;

use crate::model::request::{Blocks, Request};
use crate::model::topology::Topology;
use crate::transport::ZeroCopy;

/// The memory that a rank works in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Area {
    Input,
    Output,
    /// Scratch for unfinished reductions, whose elements may be wider.
    Partial,
    /// Scratch for ordinary elements.
    Staging,
}

/// Elements of an area.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub area: Area,
    pub start: usize,
    pub len: usize,
}

impl Span {
    pub fn new(area: Area, range: Range<usize>) -> Self {
        Self { area, start: range.start, len: range.len() }
    }

    pub fn part(self, range: Range<usize>) -> Self {
        Self { area: self.area, start: self.start + range.start, len: range.len() }
    }

    /// One of `parts` nearly equal slices. Large ones are multiples of 64 elements, for the vector units.
    pub fn slice(self, index: usize, parts: usize) -> Self {
        let grain = if self.len / parts >= 1024 { 64 } else { 1 };
        let step = self.len.div_ceil(parts).next_multiple_of(grain);
        self.part((index * step).min(self.len)..((index + 1) * step).min(self.len))
    }

    /// A span of the same length at the start of a scratch area.
    pub fn scratch(self, area: Area) -> Self {
        Self { area, start: 0, len: self.len }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Send {
    pub peer: usize,
    pub from: Span,
    pub zero_copy: ZeroCopy,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operand {
    Own(Span),
    /// A message. It is `partial` if its sender took it from [`Area::Partial`].
    Peer {
        rank: usize,
        partial: bool,
    },
}

/// Fills a span, with a copy of one operand or with the reduction of several in order.
#[derive(Clone, Debug)]
pub(crate) struct Receive {
    pub into: Span,
    pub operands: Range<usize>,
    pub reduces: bool,
    /// The index of a later send that returns this result to a peer that supplied an operand.
    pub reply: Option<usize>,
}

/// Arithmetic on this rank's own memory. Quantised blocks lie in [`Area::Staging`], and travel as its elements.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Conversion {
    /// Quantises the sum of `own` and `others` quantised operands, which start `stride` staging elements apart.
    /// The first element is element `position` of the call.
    Quantise { into: Span, own: Span, first_other: Span, others: usize, stride: usize, position: usize },
    /// Gives final results.
    Dequantise { into: Span, from: Span },
}

impl Conversion {
    pub fn written(self) -> Span {
        let (Self::Quantise { into, .. } | Self::Dequantise { into, .. }) = self;
        into
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Round {
    pub sends: Range<usize>,
    pub receives: Range<usize>,
    pub conversions: Range<usize>,
    /// Whether the round receives into the spans that it sends, so that each byte must be sent first.
    pub overwrites: bool,
}

/// One rank's rounds for one fragment. Its vectors are reused, so planning does not allocate.
#[derive(Debug, Default)]
pub(crate) struct Schedule {
    pub rounds: Vec<Round>,
    pub sends: Vec<Send>,
    pub receives: Vec<Receive>,
    pub operands: Vec<Operand>,
    pub conversions: Vec<Conversion>,
}

impl Schedule {
    pub(super) fn clear(&mut self) {
        self.rounds.clear();
        self.sends.clear();
        self.receives.clear();
        self.operands.clear();
        self.conversions.clear();
    }

    pub(super) fn send(&mut self, peer: usize, from: Span) {
        self.send_as(peer, from, ZeroCopy::Mapped);
    }

    /// With `ZeroCopy::Any` or a mode above it, the peer must copy the message rather than reduce it.
    pub(super) fn send_as(&mut self, peer: usize, from: Span, zero_copy: ZeroCopy) {
        self.sends.push(Send { peer, from, zero_copy });
    }

    pub(super) fn receive(&mut self, rank: usize, into: Span) {
        self.fill(into, [Operand::Peer { rank, partial: false }], false);
    }

    pub(super) fn copy(&mut self, from: Span, into: Span) {
        if from != into {
            self.fill(into, [Operand::Own(from)], false);
        }
    }

    /// The result is final, and rounded, unless `into` is in [`Area::Partial`].
    pub(super) fn reduce(&mut self, into: Span, operands: impl IntoIterator<Item = Operand>) {
        self.fill(into, operands, true);
    }

    pub(super) fn convert(&mut self, conversion: Conversion) {
        if conversion.written().len > 0 {
            self.conversions.push(conversion);
        }
    }

    /// Notes that the next send returns the last reduction's result to the peer that supplied an operand.
    pub(super) fn mark_next_send_as_reply(&mut self) {
        if let Some(receive) = self.receives.last_mut() {
            receive.reply = Some(self.sends.len());
        }
    }

    fn fill(&mut self, into: Span, operands: impl IntoIterator<Item = Operand>, reduces: bool) {
        let first = self.operands.len();
        self.operands.extend(operands);
        self.receives.push(Receive { into, operands: first..self.operands.len(), reduces, reply: None });
    }

    /// Makes a round of the steps since the last one, if there are any.
    pub(super) fn end_round(&mut self) {
        self.end_round_overwriting(false);
    }

    pub(super) fn end_round_overwriting(&mut self, overwrites: bool) {
        let last = self.rounds.last().cloned().unwrap_or_default();
        let (sends, receives) = (last.sends.end..self.sends.len(), last.receives.end..self.receives.len());
        if overwrites {
            for send in &mut self.sends[sends.clone()] {
                send.zero_copy = ZeroCopy::Never;
            }
        }
        let conversions = last.conversions.end..self.conversions.len();
        if !sends.is_empty() || !receives.is_empty() || !conversions.is_empty() {
            self.rounds.push(Round { sends, receives, conversions, overwrites });
        }
    }

    /// The elements of a scratch area that the schedule uses.
    pub fn extent(&self, area: Area) -> usize {
        let converted = self.conversions.iter().map(|conversion| conversion.written());
        let written = self.receives.iter().map(|receive| receive.into).chain(converted);
        written.filter(|span| span.area == area).map(|span| span.start + span.len).max().unwrap_or(0)
    }
}

/// One rank's view of one fragment of a call, from which an algorithm writes that rank's schedule.
pub(super) struct RankView<'a> {
    pub request: &'a Request,
    pub topology: &'a Topology,
    pub rank: usize,
    /// The part of each block that this fragment covers.
    pub fragment: Range<usize>,
}

impl RankView<'_> {
    pub fn size(&self) -> usize {
        self.topology.size()
    }

    /// The other ranks, starting with the next, so that the ranks do not all send to the same one first.
    pub fn peers(&self) -> impl DoubleEndedIterator<Item = usize> {
        (self.rank + 1..self.size()).chain(0..self.rank)
    }

    /// The ranks of this rank's domain, including itself.
    pub fn local_ranks(&self) -> &[usize] {
        &self.topology.domains[self.topology.positions[self.rank].0]
    }

    pub fn input(&self) -> Span {
        Span::new(Area::Input, self.fragment.clone())
    }

    pub fn output(&self) -> Span {
        Span::new(Area::Output, self.fragment.clone())
    }

    /// This fragment of `rank`'s block, in an input or output that has a block for each rank.
    pub fn block(&self, area: Area, rank: usize) -> Span {
        let whole = Span::new(area, self.request.blocks.of(rank, area == Area::Output));
        if matches!(self.request.blocks, Blocks::Even(_)) { whole.part(self.fragment.clone()) } else { whole }
    }

    /// One operand from each of `ranks`, where this rank's is `own`.
    pub fn operands(&self, ranks: impl Iterator<Item = usize>, own: Span) -> impl Iterator<Item = Operand> {
        let peer = |rank| Operand::Peer { rank, partial: false };
        ranks.map(move |rank| if rank == self.rank { Operand::Own(own) } else { peer(rank) })
    }

    /// How to send to `readers` ranks that have nothing else to do.
    pub fn zero_copy_to_idle(&self, readers: usize) -> ZeroCopy {
        // The kernel's copy takes as long as three through a ring buffer, but the readers copy in parallel.
        let in_parallel = self.topology.places[self.rank].oversubscription == 1;
        if readers >= 3 && in_parallel { ZeroCopy::Preferred } else { ZeroCopy::Pipelined }
    }
}
