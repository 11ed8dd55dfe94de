//! The steps that a plan is made of.

use std::ops::Range;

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

    /// One of `parts` nearly equal slices. Large ones are cut at multiples of 64 elements, for the vector units.
    pub fn slice(self, index: usize, parts: usize) -> Self {
        let grain = if self.len / parts >= 1024 { 64 } else { 1 };
        let step = self.len.div_ceil(parts).next_multiple_of(grain);
        self.part((index * step).min(self.len)..((index + 1) * step).min(self.len))
    }

    /// As many elements, at the start of a scratch area.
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
    /// The index of a later send that returns this very result to a peer among its operands.
    pub answers: Option<usize>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Round {
    pub sends: Range<usize>,
    pub receives: Range<usize>,
    /// Whether it receives into the very spans that it sends, so that receiving must trail sending.
    pub overwrites: bool,
}

/// One rank's rounds for one segment. Its vectors are reused, so planning does not allocate.
#[derive(Debug, Default)]
pub(crate) struct Schedule {
    pub rounds: Vec<Round>,
    pub sends: Vec<Send>,
    pub receives: Vec<Receive>,
    pub operands: Vec<Operand>,
}

impl Schedule {
    pub(super) fn clear(&mut self) {
        self.rounds.clear();
        self.sends.clear();
        self.receives.clear();
        self.operands.clear();
    }

    /// Beyond `ZeroCopy::Mapped`, the peer must copy the span, not reduce it.
    pub(super) fn lend(&mut self, peer: usize, from: Span, zero_copy: ZeroCopy) {
        self.sends.push(Send { peer, from, zero_copy });
    }

    pub(super) fn feed(&mut self, peer: usize, from: Span) {
        self.lend(peer, from, ZeroCopy::Mapped);
    }

    pub(super) fn receive(&mut self, rank: usize, into: Span) {
        self.fill(into, [Operand::Peer { rank, partial: false }], false);
    }

    pub(super) fn copy(&mut self, from: Span, into: Span) {
        if from != into {
            self.fill(into, [Operand::Own(from)], false);
        }
    }

    /// The reduction is finished, and rounded, unless `into` is partial.
    pub(super) fn reduce(&mut self, into: Span, operands: impl IntoIterator<Item = Operand>) {
        self.fill(into, operands, true);
    }

    /// Notes that the last reduction goes straight back to `peer`.
    pub(super) fn answer(&mut self, peer: usize, result: Span) {
        if let Some(receive) = self.receives.last_mut() {
            receive.answers = Some(self.sends.len());
        }
        self.feed(peer, result);
    }

    fn fill(&mut self, into: Span, operands: impl IntoIterator<Item = Operand>, reduces: bool) {
        let first = self.operands.len();
        self.operands.extend(operands);
        self.receives.push(Receive { into, operands: first..self.operands.len(), reduces, answers: None });
    }

    /// Makes a round of the steps since the last one, if there are any.
    pub(super) fn end_round(&mut self) {
        self.end_round_overwriting(false);
    }

    pub(super) fn end_round_overwriting(&mut self, overwrites: bool) {
        let last = self.rounds.last().cloned().unwrap_or_default();
        let (sends, receives) = (last.sends.end..self.sends.len(), last.receives.end..self.receives.len());
        if overwrites {
            self.sends[sends.clone()].iter_mut().for_each(|send| send.zero_copy = ZeroCopy::Never);
        }
        if !sends.is_empty() || !receives.is_empty() {
            self.rounds.push(Round { sends, receives, overwrites });
        }
    }

    /// The elements of a scratch area that the schedule uses.
    pub fn extent(&self, area: Area) -> usize {
        let written = self.receives.iter().map(|receive| receive.into).filter(|span| span.area == area);
        written.map(|span| span.start + span.len).max().unwrap_or(0)
    }
}

/// Every one of `ranks` in order, as operands, where `own_rank` gives `own`.
pub(super) fn each_of(
    ranks: impl IntoIterator<Item = usize>,
    own_rank: usize,
    own: Span,
) -> impl Iterator<Item = Operand> {
    let operand =
        move |rank| if rank == own_rank { Operand::Own(own) } else { Operand::Peer { rank, partial: false } };
    ranks.into_iter().map(operand)
}
