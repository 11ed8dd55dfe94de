//! Rings, which take N - 1 rounds for each phase and send the least data.
//!
//! In every round, each member passes one block to the next. Block `b` starts its reduction at member
//! `b + 1` and ends it at member `b`, from where an all-gather passes it round again.

use super::cost::PIPELINE_BYTES;
use super::hierarchical::{Hierarchical, Subgroup, two_phases};
use super::{Algorithm, Area, Collective, Estimate, Model, Operand, RankView, Schedule, Span};

/// All-gather and reduce-scatter on a ring of all ranks. It passes through each domain once.
pub(super) struct FlatRing;

impl Algorithm for FlatRing {
    fn name(&self) -> &'static str {
        "ring"
    }

    fn estimate(&self, model: &Model) -> Option<Estimate> {
        let has_one_phase = matches!(model.collective, Collective::AllGather | Collective::ReduceScatter);
        (has_one_phase && model.may_reorder_across_domains).then(|| {
            let rounds = (model.ranks - 1.0) * model.remote.round(1.0, model.partial_bytes);
            Estimate { max_len: PIPELINE_BYTES / model.partial_size, time: model.oversubscription * rounds }
        })
    }

    fn write(&self, view: &RankView, schedule: &mut Schedule) {
        let (order, (domain, local_rank)) = (&view.topology.ring_order, view.topology.positions[view.rank]);
        let member = view.topology.domain_starts[domain] + local_rank;
        let ring = Subgroup { size: order.len(), member, rank_of: &|member| order[member] };
        if view.request.collective == Collective::ReduceScatter {
            let (own, len) = (|member| view.block(Area::Input, order[member]), view.fragment.len());
            let alternating = |step, _| Span { area: Area::Partial, start: step % 2 * len, len };
            return reduce_scatter(&ring, schedule, own, alternating, view.output());
        }
        if !view.request.in_place {
            schedule.copy(view.input(), view.block(Area::Output, view.rank));
            schedule.end_round();
        }
        all_gather(&ring, schedule, |member| view.block(Area::Output, order[member]));
    }
}

/// A hierarchical all-reduce on a ring of the leaders.
pub(super) const HIERARCHICAL_RING: Hierarchical = Hierarchical {
    name: "ring",
    time: |model, bytes| two_phases(model, bytes, model.domains - 1.0, 1.0 - 1.0 / model.domains),
    all_reduce: |ring, schedule, partial, result| {
        let (block, reduced) = (|b| partial.slice(b, ring.size), |b| result.slice(b, ring.size));
        reduce_scatter(ring, schedule, block, |_, b| block(b), reduced(ring.member));
        all_gather(ring, schedule, reduced);
    },
    needs_power_of_two: false,
};

/// The member that is `steps` places before this one.
fn behind(ring: &Subgroup, steps: usize) -> usize {
    (ring.member + ring.size - steps % ring.size) % ring.size
}

/// `own(b)` is this member's operand for block `b`. `partial(step, b)` holds that block between two rounds.
fn reduce_scatter(
    ring: &Subgroup,
    schedule: &mut Schedule,
    own: impl Fn(usize) -> Span,
    partial: impl Fn(usize, usize) -> Span,
    result: Span,
) {
    let [next, previous] = [ring.size - 1, 1].map(|steps| (ring.rank_of)(behind(ring, steps)));
    let mut outgoing = own(behind(ring, 1));
    for step in 1..ring.size {
        let block = behind(ring, step + 1);
        let into = if block == ring.member { result } else { partial(step, block) };
        schedule.send(next, outgoing);
        let incoming = Operand::Peer { rank: previous, partial: outgoing.area == Area::Partial };
        schedule.reduce(into, [incoming, Operand::Own(own(block))]);
        schedule.end_round();
        outgoing = into;
    }
}

/// `block(b)` is where member `b`'s block lies.
fn all_gather(ring: &Subgroup, schedule: &mut Schedule, block: impl Fn(usize) -> Span) {
    let [next, previous] = [ring.size - 1, 1].map(|steps| (ring.rank_of)(behind(ring, steps)));
    for step in 1..ring.size {
        schedule.send(next, block(behind(ring, step - 1)));
        schedule.receive(previous, block(behind(ring, step)));
        schedule.end_round();
    }
}
