//! Rings: the least traffic for each member, in N - 1 rounds.
//!
//! Every round, each member passes one block to the next. Block `b` starts its reduction at member
//! `b + 1` and ends it at member `b`, from where an all-gather sends it round again.

use super::{Area, Operand, Schedule, Span, Team, Writer};

impl Team<'_> {
    fn behind(&self, steps: usize) -> usize {
        (self.member + self.size - steps % self.size) % self.size
    }

    fn next_and_previous(&self) -> (usize, usize) {
        ((self.rank_of)(self.behind(self.size - 1)), (self.rank_of)(self.behind(1)))
    }

    /// `own(b)` is this member's operand for block `b`, and `carry(step, b)` holds that block between two rounds.
    pub(super) fn ring_reduce(
        &self,
        schedule: &mut Schedule,
        own: impl Fn(usize) -> Span,
        carry: impl Fn(usize, usize) -> Span,
        result: Span,
    ) {
        let (next, previous) = self.next_and_previous();
        let mut passing = own(self.behind(1));
        for step in 1..self.size {
            let block = self.behind(step + 1);
            let into = if block == self.member { result } else { carry(step, block) };
            schedule.feed(next, passing);
            let arriving = Operand::Peer { rank: previous, partial: passing.area == Area::Partial };
            schedule.reduce(into, [arriving, Operand::Own(own(block))]);
            schedule.end_round();
            passing = into;
        }
    }

    /// `block(b)` is where member `b`'s block lies.
    pub(super) fn ring_gather(&self, schedule: &mut Schedule, block: impl Fn(usize) -> Span) {
        let (next, previous) = self.next_and_previous();
        for step in 1..self.size {
            schedule.feed(next, block(self.behind(step - 1)));
            schedule.receive(previous, block(self.behind(step)));
            schedule.end_round();
        }
    }
}

/// These visit the ranks domain by domain, so each block enters a domain once.
impl Writer<'_> {
    fn place_in_ring_order(&self) -> usize {
        let (domain, index) = self.topology.positions[self.rank];
        self.topology.domain_starts[domain] + index
    }

    pub(super) fn ring_all_gather(&mut self) {
        let (ring_order, blocks, segment) =
            (&self.topology.ring_order, &self.request.blocks, self.segment.clone());
        let team = Team {
            size: ring_order.len(),
            member: self.place_in_ring_order(),
            rank_of: &|member| ring_order[member],
        };
        let block = |member: usize| {
            Span::new(Area::Output, blocks.of(ring_order[member], true)).part(segment.clone())
        };
        if !self.request.in_place {
            self.schedule.copy(self.input(), block(team.member));
            self.schedule.end_round();
        }
        team.ring_gather(self.schedule, block);
    }

    pub(super) fn ring_reduce_scatter(&mut self) {
        let (ring_order, blocks, segment) =
            (&self.topology.ring_order, &self.request.blocks, self.segment.clone());
        let team = Team {
            size: ring_order.len(),
            member: self.place_in_ring_order(),
            rank_of: &|member| ring_order[member],
        };
        let own = |member: usize| {
            Span::new(Area::Input, blocks.of(ring_order[member], false)).part(segment.clone())
        };
        let carry =
            |step, _| Span { area: Area::Partial, start: step % 2 * segment.len(), len: segment.len() };
        let result = self.output();
        team.ring_reduce(self.schedule, own, carry, result);
    }
}
