//! A hierarchical all-reduce in 2 log D rounds (Rabenseifner's algorithm). In each round two leaders exchange
//! half of what remains, and an all-gather then retraces those steps. A leader sends twice its data in all.

use super::hierarchical::{Hierarchical, Subgroup, two_phases};
use super::{Model, Operand, Schedule, Span};

pub(super) const RECURSIVE_HALVING: Hierarchical =
    Hierarchical { name: "recursive-halving", time, all_reduce, needs_power_of_two: true };

fn time(model: &Model, bytes: [f64; 2]) -> f64 {
    let rounds = model.domains.log2().floor();
    two_phases(model, bytes, rounds, 1.0 - 1.0 / rounds.exp2())
}

fn all_reduce(group: &Subgroup, schedule: &mut Schedule, partial: Span, result: Span) {
    let distance = group.size / 2;
    let (rank, kept) = ((group.rank_of)(group.member ^ distance), usize::from(group.member & distance != 0));
    let (own, own_result) = (partial.slice(kept, 2), result.slice(kept, 2));
    schedule.send(rank, partial.slice(1 - kept, 2));
    let into = if distance == 1 { own_result } else { own };
    schedule.reduce(into, [Operand::Own(own), Operand::Peer { rank, partial: true }]);
    schedule.end_round();
    if distance > 1 {
        all_reduce(&Subgroup { size: distance, ..*group }, schedule, own, own_result);
    }
    schedule.send(rank, own_result);
    schedule.receive(rank, result.slice(1 - kept, 2));
    schedule.end_round();
}
