//! All-reduces that work within each domain first, so that data crosses the network once per domain.
//!
//! The first ranks of each domain are its *leaders*, and each owns one slice of the data. A leader reduces
//! its slice within the domain, all-reduces it with the leaders of that slice in the other domains, and
//! sends the result to its local ranks. A small reduce-scatter runs as an all-reduce.

use super::cost::SCRATCH_BYTES;
use super::{
    Algorithm, Area, Collective, Estimate, Model, Operand, RankView, Schedule, Span, Topology, shared_buffer,
};

/// The hierarchical algorithms differ only in how the leaders all-reduce.
pub(super) struct Hierarchical {
    pub name: &'static str,
    /// The time of `all_reduce`, from the bytes of the partial and of the final results.
    pub time: fn(&Model, bytes: [f64; 2]) -> f64,
    /// Reduces every member's `partial` into `result`, among at least two members.
    pub all_reduce: fn(&Subgroup, &mut Schedule, partial: Span, result: Span),
    /// If this is set, each leader beyond the largest power of two has a partner within it do its work.
    pub needs_power_of_two: bool,
}

/// Ranks that run an algorithm among themselves. They are numbered from 0, and this rank is `member`.
pub(super) struct Subgroup<'a> {
    pub size: usize,
    pub member: usize,
    pub rank_of: &'a dyn Fn(usize) -> usize,
}

/// Several leaders share the work of an all-reduce. With no data to share, they would only add messages.
fn leaders_per_domain(collective: Collective, count: usize, topology: &Topology) -> usize {
    if collective == Collective::AllReduce && count > 0 { topology.smallest_domain } else { 1 }
}

/// The time to send `share` of the partial results in `rounds` rounds, and then as much of the final results.
pub(super) fn two_phases(model: &Model, bytes: [f64; 2], rounds: f64, share: f64) -> f64 {
    let [reduce, gather] = bytes.map(|bytes| model.remote.round(1.0, bytes * share / rounds));
    rounds * (reduce + gather)
}

impl Algorithm for Hierarchical {
    fn name(&self) -> &'static str {
        self.name
    }

    fn estimate(&self, model: &Model) -> Option<Estimate> {
        let leaders = leaders_per_domain(model.collective, model.count, model.topology);
        let (blocks, max_len) = match model.collective {
            _ if !model.may_reorder_across_domains => return None,
            Collective::AllReduce | Collective::Barrier => (1, SCRATCH_BYTES / model.partial_size * leaders),
            Collective::ReduceScatter if model.fits_in_scratch => (model.topology.size(), usize::MAX),
            _ => return None,
        };
        let whole = [model.partial_bytes, model.bytes].map(|bytes| blocks as f64 * bytes);
        let fragments = (whole[0] / (SCRATCH_BYTES * leaders) as f64).max(1.0);
        let bytes @ [partial, result] = whole.map(|bytes| bytes / fragments);
        let widening = partial * model.local.per_byte / leaders as f64;
        let local = 2.0 * model.within_domains(result / leaders as f64) + widening;
        let has_partners = self.needs_power_of_two && !model.topology.domains.len().is_power_of_two();
        let partners = if has_partners { two_phases(model, bytes, 1.0, 1.0) } else { 0.0 };
        let remote = model.oversubscription * (partners + (self.time)(model, bytes));
        Some(Estimate { max_len, time: fragments * (local + remote) })
    }

    fn write(&self, view: &RankView, schedule: &mut Schedule) {
        let (local_ranks, local_rank) = (view.local_ranks(), view.topology.positions[view.rank].1);
        let leaders = leaders_per_domain(view.request.collective, view.fragment.end, view.topology);
        let scatters = view.request.collective == Collective::ReduceScatter;
        let input =
            Span { len: view.fragment.len() * if scatters { view.size() } else { 1 }, ..view.input() };
        let output = if scatters { input.scratch(Area::Staging) } else { view.output() };

        let other_leaders = (0..leaders).filter(|&leader| leader != local_rank);
        for leader in other_leaders.clone() {
            schedule.send(local_ranks[leader], input.slice(leader, leaders));
        }
        if local_rank < leaders {
            let (own, result) = (input.slice(local_rank, leaders), output.slice(local_rank, leaders));
            schedule.reduce(own.scratch(Area::Partial), view.operands(local_ranks.iter().copied(), own));
            schedule.end_round();
            self.between_domains(view, schedule, own.scratch(Area::Partial), result);
            shared_buffer::send_to_local_ranks(view, schedule, result);
        } else {
            schedule.end_round();
        }
        for leader in other_leaders {
            schedule.receive(local_ranks[leader], output.slice(leader, leaders));
        }
        if scatters {
            schedule.end_round();
            schedule.copy(output.part(view.request.blocks.of(view.rank, false)), view.output());
        }
    }
}

impl Hierarchical {
    fn between_domains(&self, view: &RankView, schedule: &mut Schedule, partial: Span, result: Span) {
        let (domains, (member, local_rank)) = (&view.topology.domains, view.topology.positions[view.rank]);
        let size = if self.needs_power_of_two { 1 << domains.len().ilog2() } else { domains.len() };
        let group = Subgroup { size, member, rank_of: &|member| domains[member][local_rank] };
        if member >= size {
            schedule.send(domains[member - size][local_rank], partial);
            schedule.end_round();
            schedule.receive(domains[member - size][local_rank], result);
        } else if let Some(rank) = domains.get(member + size).map(|domain| domain[local_rank]) {
            schedule.reduce(partial, [Operand::Own(partial), Operand::Peer { rank, partial: true }]);
            schedule.end_round();
            (self.all_reduce)(&group, schedule, partial, result);
            schedule.send(rank, result);
        } else {
            (self.all_reduce)(&group, schedule, partial, result);
        }
        schedule.end_round();
    }
}
