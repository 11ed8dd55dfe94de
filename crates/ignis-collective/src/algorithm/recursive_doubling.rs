//! A hierarchical all-reduce in log D rounds, in each of which two leaders exchange all their data.
//! The two compute `a op b` and `b op a`, which have the same bits.

use super::hierarchical::{Hierarchical, Subgroup};
use super::{Operand, Schedule, Span};

pub(super) const RECURSIVE_DOUBLING: Hierarchical = Hierarchical {
    name: "recursive-doubling",
    time: |model, [partial, _]| model.domains.log2().floor() * model.remote.round(1.0, partial),
    all_reduce,
    needs_power_of_two: true,
};

fn all_reduce(group: &Subgroup, schedule: &mut Schedule, partial: Span, result: Span) {
    for bit in (0..group.size.ilog2()).rev() {
        let rank = (group.rank_of)(group.member ^ 1 << bit);
        let into = if bit == 0 { result } else { partial };
        schedule.send(rank, partial);
        schedule.reduce(into, [Operand::Own(partial), Operand::Peer { rank, partial: true }]);
        schedule.end_round_overwriting(into == partial);
    }
}
