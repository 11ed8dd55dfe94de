//! Within one domain, each rank writes its part once, to a staging buffer that all its peers map and read.

use super::{
    Algorithm, Area, Collective, Estimate, Model, RankView, Schedule, direct, reduce_scatter_gather,
};

/// An all-gather stages this much at a time, which is little enough to stay in a core's cache.
const STAGED_BYTES: usize = 256 << 10;

pub(super) struct SharedBuffer;

impl Algorithm for SharedBuffer {
    fn name(&self) -> &'static str {
        "shared-buffer"
    }

    fn estimate(&self, model: &Model) -> Option<Estimate> {
        if !model.is_even || model.topology.domains.len() > 1 || model.topology.size() <= 2 {
            return None;
        }
        // Each message is only read, and then acknowledged. Staging adds a copy in and a copy out.
        let all_gather =
            |bytes: f64| model.all_to_all(bytes * (0.5 + 1.5 / (model.ranks - 1.0))) + model.all_to_all(0.0);
        let slice = model.bytes / model.ranks;
        let (max_len, time) = match model.collective {
            Collective::AllGather => (STAGED_BYTES / model.element_size, all_gather(model.bytes)),
            Collective::AllReduce => (
                model.chunk_len() * model.topology.size(),
                model.all_to_all(slice) + model.reduction(slice) + all_gather(slice),
            ),
            _ => return None,
        };
        Some(Estimate { max_len, time })
    }

    fn write(&self, view: &RankView, schedule: &mut Schedule) {
        if view.request.collective == Collective::AllReduce {
            let staged = view.output().slice(view.rank, view.size()).scratch(Area::Staging);
            return reduce_scatter_gather::all_reduce(view, schedule, staged);
        }
        let staged = view.input().scratch(Area::Staging);
        schedule.copy(view.input(), staged);
        schedule.end_round();
        direct::all_gather(view, schedule, staged, |rank| view.block(Area::Output, rank));
    }
}
