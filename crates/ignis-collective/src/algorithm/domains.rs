//! Algorithms that work within each domain first, so that data crosses the network once per domain.

use super::schedule::each_of;
use super::{Across, Area, Span, Team, Writer};

impl Writer<'_> {
    /// The first `rails` ranks of each domain own a slice each. They reduce it within the domain,
    /// all-reduce it with their like in the other domains, and hand it out again.
    pub(super) fn all_reduce_by_domains(&mut self, input: Span, output: Span, rails: usize, across: Across) {
        let (domains, (domain, index)) = (&self.topology.domains, self.topology.positions[self.rank]);
        let members = &domains[domain];
        let other_rails = || (0..rails).filter(|&rail| rail != index);
        other_rails().for_each(|rail| self.schedule.feed(members[rail], input.slice(rail, rails)));
        if index < rails {
            let (own, result) = (input.slice(index, rails), output.slice(index, rails));
            let partial = own.scratch(Area::Partial);
            self.schedule.reduce(partial, each_of(members.iter().copied(), self.rank, own));
            self.schedule.end_round();

            let team = Team { size: domains.len(), member: domain, rank_of: &|other| domains[other][index] };
            if across == Across::Ring {
                let block = |member| partial.slice(member, team.size);
                team.ring_reduce(
                    self.schedule,
                    block,
                    |_, member| block(member),
                    result.slice(domain, team.size),
                );
                team.ring_gather(self.schedule, |member| result.slice(member, team.size));
            } else {
                team.butterfly(self.schedule, partial, result, across == Across::Halving);
            }
            members
                .iter()
                .filter(|&&peer| peer != self.rank)
                .for_each(|&peer| self.schedule.feed(peer, result));
        } else {
            self.schedule.end_round();
        }
        other_rails().for_each(|rail| self.schedule.receive(members[rail], output.slice(rail, rails)));
        self.schedule.end_round();
    }

    /// For small data: all-reduces the whole, and keeps this rank's block.
    pub(super) fn reduce_scatter_by_domains(&mut self, across: Across) {
        let blocks = &self.request.blocks;
        let whole = Span::new(Area::Input, 0..blocks.of(self.topology.size() - 1, false).end);
        let staged = whole.scratch(Area::Staging);
        self.all_reduce_by_domains(whole, staged, 1, across);
        self.schedule.copy(staged.part(blocks.of(self.rank, false)), self.output());
        self.schedule.end_round();
    }

    /// For small data, in log H rounds. Each domain's first rank stages its own domain's blocks, then
    /// the following domains', doubling what it holds each round (Bruck's algorithm).
    pub(super) fn all_gather_by_domains(&mut self) {
        let (topology, input) = (self.topology, self.input());
        let (domain, index) = topology.positions[self.rank];
        let (members, count, size) = (&topology.domains[domain], topology.domains.len(), topology.size());
        let whole = Span::new(Area::Output, 0..input.len * size);
        if index > 0 {
            self.schedule.feed(members[0], input);
            self.schedule.end_round();
            self.schedule.receive(members[0], whole);
            return self.schedule.end_round();
        }
        let staged = |first: usize, end: usize| Span::new(Area::Staging, first * input.len..end * input.len);
        self.schedule.copy(input, staged(0, 1));
        (1..members.len()).for_each(|index| self.schedule.receive(members[index], staged(index, index + 1)));
        self.schedule.end_round();

        let starts = &topology.domain_starts;
        let ranks_in_next = |domains: usize| {
            let end = domain + domains;
            end / count * size + starts[end % count] - starts[domain]
        };
        for held in (0..).map(|round| 1 << round).take_while(|&held| held < count) {
            let wanted = held.min(count - held);
            self.schedule
                .feed(topology.domains[(domain + count - held) % count][0], staged(0, ranks_in_next(wanted)));
            let into = staged(ranks_in_next(held), ranks_in_next(held + wanted));
            self.schedule.receive(topology.domains[(domain + held) % count][0], into);
            self.schedule.end_round();
        }

        for place in 0..size {
            let rank = topology.ring_order[(starts[domain] + place) % size];
            self.schedule.copy(staged(place, place + 1), whole.part(self.request.blocks.of(rank, true)));
        }
        self.schedule.end_round();
        members[1..].iter().for_each(|&peer| self.schedule.feed(peer, whole));
        self.schedule.end_round();
    }
}
