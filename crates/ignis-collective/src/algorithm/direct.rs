//! Algorithms in which data goes straight to the rank that uses it.
//!
//! Each takes one or two rounds and N - 1 messages a round. An element is reduced in one place,
//! from ranks 0..N in order, so the result is that of a serial loop.

use std::ops::Range;

use super::schedule::each_of;
use super::{Area, Blocks, Span, Writer};
use crate::model::signature::Collective;
use crate::transport::ZeroCopy;

impl Writer<'_> {
    fn reduce_all_into(&mut self, into: Span, own: Span) {
        self.schedule.reduce(into, each_of(0..self.topology.size(), self.rank, own));
    }

    /// Cuts a block down to this segment. Uneven calls have only one.
    fn within_segment(&self) -> impl Fn(Area, Range<usize>) -> Span + use<> {
        let segment = matches!(self.request.blocks, Blocks::Even(_)).then(|| self.segment.clone());
        move |area, block| {
            let whole = 0..block.len();
            Span::new(area, block).part(segment.clone().unwrap_or(whole))
        }
    }

    /// Every rank reduces everything.
    pub(super) fn direct_all_reduce(&mut self) {
        let input = self.input();
        self.peers().for_each(|peer| self.schedule.feed(peer, input));
        self.reduce_all_into(self.output(), input);
        self.schedule.end_round_overwriting(self.request.in_place);
    }

    pub(super) fn direct_reduce(&mut self, root: usize) {
        if self.rank == root {
            self.reduce_all_into(self.output(), self.input());
        } else {
            self.schedule.feed(root, self.input());
        }
        self.schedule.end_round();
    }

    /// Rank `r` reduces `slice(r)` of the input.
    fn reduce_slices(&mut self, slice: impl Fn(usize) -> Span, into: Span) {
        self.peers().for_each(|peer| self.schedule.feed(peer, slice(peer)));
        self.reduce_all_into(into, slice(self.rank));
        self.schedule.end_round();
    }

    pub(super) fn direct_reduce_scatter(&mut self) {
        let (blocks, span) = (&self.request.blocks, self.within_segment());
        let into = span(Area::Output, 0..blocks.of(self.rank, false).len());
        self.reduce_slices(|rank| span(Area::Input, blocks.of(rank, false)), into);
    }

    /// If `staged`, results are handed out from the staging area, which all peers read where it lies.
    pub(super) fn sliced_all_reduce(&mut self, staged: bool) {
        let (input, output, size) = (self.input(), self.output(), self.topology.size());
        let result = output.slice(self.rank, size);
        let own = if staged { result.scratch(Area::Staging) } else { result };
        self.reduce_slices(|rank| input.slice(rank, size), own);
        match size {
            2 => self.schedule.answer(1 - self.rank, own),
            _ => self.peers().for_each(|peer| self.schedule.feed(peer, own)),
        }
        self.schedule.copy(own, result);
        self.peers().rev().for_each(|peer| self.schedule.receive(peer, output.slice(peer, size)));
        self.schedule.end_round();
    }

    pub(super) fn sliced_reduce(&mut self) {
        let (input, output, size, root) =
            (self.input(), self.output(), self.topology.size(), self.request.root);
        let own = output.slice(self.rank, size);
        let own = if self.rank == root { own } else { own.scratch(Area::Staging) };
        self.reduce_slices(|rank| input.slice(rank, size), own);
        if self.rank == root {
            self.peers().for_each(|peer| self.schedule.receive(peer, output.slice(peer, size)));
        } else {
            self.schedule.feed(root, own);
        }
        self.schedule.end_round();
    }

    /// One copy into the staging area serves all peers.
    pub(super) fn staged_all_gather(&mut self) {
        let (input, blocks, segment) = (self.input(), &self.request.blocks, self.segment.clone());
        let (staged, block) = (input.scratch(Area::Staging), |rank| {
            Span::new(Area::Output, blocks.of(rank, true)).part(segment.clone())
        });
        self.schedule.copy(input, staged);
        self.schedule.end_round();
        self.peers().for_each(|peer| self.schedule.feed(peer, staged));
        if !self.request.in_place {
            self.schedule.copy(staged, block(self.rank));
        }
        self.peers().rev().for_each(|peer| self.schedule.receive(peer, block(peer)));
        self.schedule.end_round();
    }

    /// All-gather, gather, scatter and all-to-all.
    pub(super) fn direct_exchange(&mut self) {
        let (collective, blocks, root, me) =
            (self.request.collective, &self.request.blocks, self.request.root, self.rank);
        let flows = |from: usize, to: usize| match collective {
            Collective::Gather => to == root,
            Collective::Scatter => from == root,
            _ => true,
        };
        let zero_copy = if collective == Collective::Scatter {
            self.serving(self.topology.size() - 1)
        } else {
            ZeroCopy::Any
        };
        let span = self.within_segment();
        let outgoing = |to| match collective {
            Collective::AllGather | Collective::Gather => span(Area::Input, 0..blocks.of(me, false).len()),
            _ => span(Area::Input, blocks.of(to, false)),
        };
        let incoming = |from| match collective {
            Collective::Scatter => span(Area::Output, 0..blocks.of(me, true).len()),
            _ => span(Area::Output, blocks.of(from, true)),
        };
        self.peers()
            .filter(|&peer| flows(me, peer))
            .for_each(|peer| self.schedule.lend(peer, outgoing(peer), zero_copy));
        if flows(me, me) && !self.request.in_place {
            self.schedule.copy(outgoing(me), incoming(me));
        }
        self.peers()
            .rev()
            .filter(|&peer| flows(peer, me))
            .for_each(|peer| self.schedule.receive(peer, incoming(peer)));
        self.schedule.end_round_overwriting(self.request.in_place && collective == Collective::AllToAll);
    }
}
