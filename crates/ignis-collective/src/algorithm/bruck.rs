//! Bruck's all-gather, for small data, in log D rounds. Each domain's first rank is its leader. A leader
//! stages its own domain's blocks and then those of the following domains, doubling what it has each round.

use super::{Algorithm, Area, Collective, Estimate, Model, RankView, Schedule, Span};

pub(super) struct Bruck;

impl Algorithm for Bruck {
    fn name(&self) -> &'static str {
        "bruck"
    }

    fn estimate(&self, model: &Model) -> Option<Estimate> {
        let is_small = model.collective == Collective::AllGather && model.fits_in_scratch;
        (is_small && model.may_reorder_across_domains).then(|| {
            let whole = model.bytes * model.ranks;
            let gather = model.within_domains(model.bytes) + model.tree(0.0) + whole * model.remote.per_byte;
            Estimate { max_len: usize::MAX, time: gather + model.within_domains(whole) }
        })
    }

    fn write(&self, view: &RankView, schedule: &mut Schedule) {
        let (topology, input, local_ranks) = (view.topology, view.input(), view.local_ranks());
        let (size, starts) = (view.size(), &topology.domain_starts);
        let ((domain, local_rank), domains) = (topology.positions[view.rank], topology.domains.len());
        let whole = Span::new(Area::Output, 0..input.len * size);
        if local_rank > 0 {
            schedule.send(local_ranks[0], input);
            schedule.end_round();
            return schedule.receive(local_ranks[0], whole);
        }
        let staged = |first: usize, end: usize| Span::new(Area::Staging, first * input.len..end * input.len);
        schedule.copy(input, staged(0, 1));
        for (index, &peer) in local_ranks.iter().enumerate().skip(1) {
            schedule.receive(peer, staged(index, index + 1));
        }
        schedule.end_round();

        let leader_after = |steps: usize| topology.domains[(domain + steps) % domains][0];
        let start_of = |domain: usize| domain / domains * size + starts[domain % domains];
        let ranks_in_next = |count: usize| start_of(domain + count) - start_of(domain);
        for held in (0..).map(|round| 1 << round).take_while(|&held| held < domains) {
            let wanted = held.min(domains - held);
            schedule.send(leader_after(domains - held), staged(0, ranks_in_next(wanted)));
            schedule.receive(leader_after(held), staged(ranks_in_next(held), ranks_in_next(held + wanted)));
            schedule.end_round();
        }

        for index in 0..size {
            let rank = topology.ring_order[(starts[domain] + index) % size];
            schedule.copy(staged(index, index + 1), view.block(Area::Output, rank));
        }
        schedule.end_round();
        for &peer in &local_ranks[1..] {
            schedule.send(peer, whole);
        }
    }
}
