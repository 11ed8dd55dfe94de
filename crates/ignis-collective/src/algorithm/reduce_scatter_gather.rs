//! Two rounds: each rank reduces one slice in rank order, and sends the result to the ranks that need it.

use super::{Algorithm, Area, Collective, Estimate, Model, RankView, Schedule, Span, direct};

pub(super) struct ReduceScatterGather;

impl Algorithm for ReduceScatterGather {
    fn name(&self) -> &'static str {
        "reduce-scatter-gather"
    }

    fn estimate(&self, model: &Model) -> Option<Estimate> {
        let slice = model.bytes / model.ranks;
        let time = match model.collective {
            Collective::AllReduce => 2.0 * model.all_to_all(slice) + model.reduction(slice),
            Collective::Reduce => model.all_to_all(slice) + model.one_to_all(slice),
            _ => return None,
        };
        Some(Estimate { max_len: model.chunk_len() * model.topology.size(), time })
    }

    fn write(&self, view: &RankView, schedule: &mut Schedule) {
        let (input, output, size, root) = (view.input(), view.output(), view.size(), view.request.root);
        let result = output.slice(view.rank, size);
        if view.request.collective == Collective::AllReduce {
            return all_reduce(view, schedule, result);
        }
        let reduced = if view.rank == root { result } else { result.scratch(Area::Staging) };
        direct::reduce_parts(view, schedule, |rank| input.slice(rank, size), reduced);
        schedule.end_round();
        if view.rank == root {
            for peer in view.peers() {
                schedule.receive(peer, output.slice(peer, size));
            }
        } else {
            schedule.send(root, reduced);
        }
    }
}

/// This rank reduces its slice into `reduced`, and sends it from there.
pub(super) fn all_reduce(view: &RankView, schedule: &mut Schedule, reduced: Span) {
    let (input, output, size) = (view.input(), view.output(), view.size());
    direct::reduce_parts(view, schedule, |rank| input.slice(rank, size), reduced);
    schedule.end_round();
    if size == 2 {
        schedule.mark_next_send_as_reply();
    }
    direct::all_gather(view, schedule, reduced, |rank| output.slice(rank, size));
}
