//! One round, in which data goes straight to each rank that needs it. Reductions are in rank order.

use super::{Algorithm, Area, Collective, Estimate, Model, RankView, Schedule, Span, scan};
use crate::transport::ZeroCopy;

pub(super) struct Direct;

impl Algorithm for Direct {
    fn name(&self) -> &'static str {
        "direct"
    }

    fn estimate(&self, model: &Model) -> Option<Estimate> {
        use Collective::*;
        let in_chunks = model.is_even && model.topology.domains.len() == 1 && model.local.prefers_chunks;
        let exchanged_len = if in_chunks { model.chunk_len() } else { usize::MAX };
        let (max_len, time) = match model.collective {
            AllReduce | Barrier | Scan | ExclusiveScan => {
                (usize::MAX, model.all_to_all(model.bytes) + model.reduction(model.bytes))
            }
            AllGather | ReduceScatter | AllToAll => (exchanged_len, model.all_to_all(model.bytes)),
            Reduce | Gather | Scatter => (usize::MAX, model.one_to_all(model.bytes)),
            Broadcast => return None,
        };
        Some(Estimate { max_len, time })
    }

    fn write(&self, view: &RankView, schedule: &mut Schedule) {
        use Collective::*;
        let (input, root) = (view.input(), view.request.root);
        let input_block = |rank| view.block(Area::Input, rank);
        match view.request.collective {
            AllReduce | Barrier => {
                reduce_parts(view, schedule, |_| input, view.output());
                schedule.end_round_overwriting(view.request.in_place);
            }
            ReduceScatter => {
                let into = Span { len: input_block(view.rank).len, ..view.output() };
                reduce_parts(view, schedule, input_block, into);
            }
            Scan | ExclusiveScan => scan::direct(view, schedule),
            Reduce => reduce(view, schedule, root),
            AllGather | AllToAll => exchange(view, schedule, |_, _| true),
            Gather => exchange(view, schedule, |_, to| to == root),
            Scatter => exchange(view, schedule, |from, _| from == root),
            Broadcast => unreachable!("`estimate` refuses a broadcast"),
        }
    }
}

pub(super) fn reduce(view: &RankView, schedule: &mut Schedule, root: usize) {
    if view.rank == root {
        schedule.reduce(view.output(), view.operands(0..view.size(), view.input()));
    } else {
        schedule.send(root, view.input());
    }
    schedule.end_round();
}

/// Each rank `r` reduces `part(r)` of all ranks'  inputs.
pub(super) fn reduce_parts(view: &RankView, schedule: &mut Schedule, part: impl Fn(usize) -> Span, to: Span) {
    for peer in view.peers() {
        schedule.send(peer, part(peer));
    }
    schedule.reduce(to, view.operands(0..view.size(), part(view.rank)));
}

/// Sends `own` to every peer, and receives `block(r)` from each peer `r`.
pub(super) fn all_gather(view: &RankView, schedule: &mut Schedule, own: Span, block: impl Fn(usize) -> Span) {
    let zero_copy = if own.area == Area::Staging { ZeroCopy::Shared } else { ZeroCopy::Mapped };
    for peer in view.peers() {
        schedule.send_as(peer, own, zero_copy);
    }
    // An all-gather in place already has this rank's block.
    if !(view.request.in_place && view.request.collective == Collective::AllGather) {
        schedule.copy(own, block(view.rank));
    }
    for peer in view.peers().rev() {
        schedule.receive(peer, block(peer));
    }
}

/// Copies a block between each pair of ranks for which `sends(from, to)` holds.
fn exchange(view: &RankView, schedule: &mut Schedule, sends: impl Fn(usize, usize) -> bool) {
    let (collective, rank, in_place) = (view.request.collective, view.rank, view.request.in_place);
    let scatters = collective == Collective::Scatter;
    let gathers = matches!(collective, Collective::AllGather | Collective::Gather);
    let zero_copy = if scatters { view.zero_copy_to_idle(view.size() - 1) } else { ZeroCopy::Any };
    let only_block = |area| Span { start: view.fragment.start, ..view.block(area, rank) };
    let outgoing = |to| if gathers { only_block(Area::Input) } else { view.block(Area::Input, to) };
    let incoming = |from| if scatters { only_block(Area::Output) } else { view.block(Area::Output, from) };
    for peer in view.peers().filter(|&peer| sends(rank, peer)) {
        schedule.send_as(peer, outgoing(peer), zero_copy);
    }
    if sends(rank, rank) && !in_place {
        schedule.copy(outgoing(rank), incoming(rank));
    }
    for peer in view.peers().rev().filter(|&peer| sends(peer, rank)) {
        schedule.receive(peer, incoming(peer));
    }
    schedule.end_round_overwriting(in_place && collective == Collective::AllToAll);
}
