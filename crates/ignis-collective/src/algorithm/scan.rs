//! Inclusive and exclusive scans.
//!
//! A scan ends on no rank until every rank has made it, as in all collectives that have no root. So where a rank has
//! nothing for a peer, it may send an empty message. No schedule writes rank 0's output of an exclusive scan, which the
//! engine fills with the operator's identity.

use super::cost::SCRATCH_BYTES;
use super::{Algorithm, Area, Collective, Estimate, Model, Operand, RankView, Schedule, Span};

/// Empty spans, for the messages that only say that a rank has made the call.
const NO_INPUT: Span = Span { area: Area::Input, start: 0, len: 0 };
const NO_OUTPUT: Span = Span { area: Area::Output, start: 0, len: 0 };

/// 1 if a rank's result leaves out its own input, and otherwise 0. It is also the first rank that has a result.
fn offset(view: &RankView) -> usize {
    usize::from(view.request.collective == Collective::ExclusiveScan)
}

/// One round: each rank sends its input to all later ranks, and reduces what it gets in rank order.
pub(super) fn direct(view: &RankView, schedule: &mut Schedule) {
    for peer in view.peers() {
        schedule.send(peer, if peer > view.rank { view.input() } else { NO_INPUT });
    }
    let operands = view.rank + 1 - offset(view);
    if operands > 0 {
        schedule.reduce(view.output(), view.operands(0..operands, view.input()));
    }
    for peer in view.rank + 1..view.size() {
        schedule.receive(peer, NO_OUTPUT);
    }
    schedule.end_round_overwriting(view.request.in_place);
}

/// Each rank gathers one slice of every input, scans it in rank order, and sends every rank its result.
/// A rank sends and receives twice the data, however many ranks there are.
pub(super) struct Sliced;

impl Algorithm for Sliced {
    fn name(&self) -> &'static str {
        "reduce-scatter-gather"
    }

    fn estimate(&self, model: &Model) -> Option<Estimate> {
        let slice = model.bytes / model.ranks;
        model.collective.scans().then(|| Estimate {
            // Half of the scratch leaves room for slices that are rounded up, and for two partial results.
            max_len: (model.chunk_len() * model.topology.size()).min(SCRATCH_BYTES / 2 / model.partial_size),
            time: 2.0 * model.all_to_all(slice) + 3.0 * model.reduction(slice),
        })
    }

    fn write(&self, view: &RankView, schedule: &mut Schedule) {
        let (input, output, size, offset) = (view.input(), view.output(), view.size(), offset(view));
        let own = input.slice(view.rank, size);
        let slot = |area, index: usize| Span { area, start: index * own.len, len: own.len };
        for peer in view.peers() {
            schedule.send(peer, input.slice(peer, size));
        }
        for peer in view.peers().rev() {
            schedule.receive(peer, slot(Area::Staging, peer));
        }
        schedule.end_round();

        // Step `r` adds rank r's slice to the running result, and rounds the one before it into that rank's slot.
        // Running results take turns in two slots, since a round may not write what it reads.
        let (running, results) = (|rank: usize| slot(Area::Partial, rank % 2), size - offset);
        for rank in (0..=results).filter(|_| own.len > 0) {
            let before = rank.checked_sub(1).map(|before| Operand::Own(running(before)));
            if rank < results {
                let next = if rank == view.rank { own } else { slot(Area::Staging, rank) };
                schedule.reduce(running(rank), before.into_iter().chain([Operand::Own(next)]));
            }
            if let Some(before) = before {
                schedule.reduce(slot(Area::Staging, rank - 1), [before]);
            }
            schedule.end_round();
        }

        for peer in view.peers().filter(|&peer| peer >= offset) {
            schedule.send(peer, slot(Area::Staging, peer - offset));
        }
        if view.rank >= offset {
            schedule.copy(slot(Area::Staging, view.rank - offset), output.slice(view.rank, size));
            for peer in view.peers().rev() {
                schedule.receive(peer, output.slice(peer, size));
            }
        }
    }
}

/// In round `k`, each rank puts the partial result of the rank that is 2^k before it in front of its own. That takes
/// log N rounds, and regroups the operands. An exclusive scan first moves every input to the next rank.
pub(super) struct RecursiveDoubling;

impl Algorithm for RecursiveDoubling {
    fn name(&self) -> &'static str {
        "recursive-doubling"
    }

    fn estimate(&self, model: &Model) -> Option<Estimate> {
        (model.collective.scans() && model.may_reorder_across_domains).then(|| {
            let rounds = model.ranks.log2().ceil() + f64::from(model.collective == Collective::ExclusiveScan);
            let link_bytes = model.partial_bytes * model.topology.largest_domain as f64;
            let time = model.oversubscription * rounds * model.remote.round(1.0, link_bytes);
            Estimate { max_len: SCRATCH_BYTES / 2 / model.partial_size, time }
        })
    }

    fn write(&self, view: &RankView, schedule: &mut Schedule) {
        let (input, rank, size, offset) = (view.input(), view.rank, view.size(), offset(view));
        let mut own = input.scratch(Area::Partial);
        let mut spare = Span { start: own.len, ..own };
        if offset == 0 {
            schedule.reduce(own, [Operand::Own(input)]);
        } else {
            if rank + 1 < size {
                schedule.send(rank + 1, input);
            }
            if rank > 0 {
                schedule.reduce(own, [Operand::Peer { rank: rank - 1, partial: false }]);
            }
        }
        schedule.end_round();

        for distance in (0..size.next_power_of_two().ilog2()).map(|bit| 1 << bit) {
            // The messages that wrap around are empty, and make these rounds a dissemination barrier.
            let (to, from) = ((rank + distance) % size, (rank + size - distance) % size);
            schedule.send(to, if (offset..to).contains(&rank) { own } else { NO_INPUT });
            if (offset..rank).contains(&from) {
                schedule.reduce(spare, [Operand::Peer { rank: from, partial: true }, Operand::Own(own)]);
                std::mem::swap(&mut own, &mut spare);
            } else {
                schedule.receive(from, NO_OUTPUT);
            }
            schedule.end_round();
        }
        if rank >= offset {
            schedule.reduce(view.output(), [Operand::Own(own)]);
        }
    }
}
