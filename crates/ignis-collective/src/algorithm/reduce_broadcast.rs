//! Rank 0 reduces all inputs in rank order, and broadcasts the result along a binomial tree.

use super::{Algorithm, Collective, Estimate, Model, RankView, Schedule, direct, tree};

pub(super) struct ReduceBroadcast;

impl Algorithm for ReduceBroadcast {
    fn name(&self) -> &'static str {
        "reduce-broadcast"
    }

    fn estimate(&self, model: &Model) -> Option<Estimate> {
        matches!(model.collective, Collective::AllReduce | Collective::Barrier).then(|| {
            let reduce =
                model.one_to_all(model.bytes) + model.reduction(model.bytes) / model.oversubscription;
            let time = reduce + model.tree(model.bytes) + model.within_domains(model.bytes);
            Estimate { max_len: model.chunk_len(), time }
        })
    }

    fn write(&self, view: &RankView, schedule: &mut Schedule) {
        direct::reduce(view, schedule, 0);
        tree::BINOMIAL.broadcast(view, schedule, 0, view.output());
    }
}
