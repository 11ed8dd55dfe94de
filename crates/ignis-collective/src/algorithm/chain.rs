//! Broadcast and reduce along a chain of domains. Fragments are pipelined, so long calls keep every link busy.

use super::cost::PIPELINE_BYTES;
use super::{Algorithm, Collective, Estimate, Model, RankView, Schedule, tree};

pub(super) struct Chain;

impl Algorithm for Chain {
    fn name(&self) -> &'static str {
        "chain"
    }

    fn estimate(&self, model: &Model) -> Option<Estimate> {
        let is_rooted = matches!(model.collective, Collective::Broadcast | Collective::Reduce);
        (is_rooted && model.may_reorder_across_domains).then(|| {
            let fragments = (model.partial_bytes / PIPELINE_BYTES as f64).max(1.0);
            let hop = model.remote.round(1.0, model.partial_bytes / fragments);
            let time = (model.domains - 2.0 + fragments) * hop + model.within_domains(model.bytes);
            Estimate { max_len: PIPELINE_BYTES / model.partial_size, time }
        })
    }

    fn write(&self, view: &RankView, schedule: &mut Schedule) {
        tree::Shape { parent: |domain| domain - 1, max_children: |_, _| 1 }.write(view, schedule);
    }
}
