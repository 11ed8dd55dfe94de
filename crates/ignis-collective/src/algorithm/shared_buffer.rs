//! Within one domain, each rank writes its part once, to a staging buffer that all its peers map and read.

use super::cost::SCRATCH_BYTES;
use super::{
    Algorithm, Area, Collective, Estimate, Model, RankView, Schedule, Span, direct, reduce_scatter_gather,
};
use crate::transport::{LEAST_MAPPED, ZeroCopy};

/// An all-gather stages this much at a time, which is little enough to stay in a core's cache.
const STAGED_BYTES: usize = 256 << 10;
/// Among many ranks a link's chunks are short, and slices as short as those would take too many messages.
const SHORTEST_SLICE: usize = 32 << 10;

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
                model.chunk_len().max(SHORTEST_SLICE / model.element_size) * model.topology.size(),
                model.all_to_all(slice) + model.reduction(slice) + all_gather(slice),
            ),
            Collective::Broadcast => {
                let piece = piece_bytes(model.bytes as usize) as f64;
                let copying =
                    (piece.min(model.bytes) + model.oversubscription * model.bytes) * model.local.per_byte;
                let signals = (model.bytes / piece).ceil().max(1.0) * 2.0 * model.within_domains(0.0);
                (SCRATCH_BYTES / model.element_size, copying + signals)
            }
            _ => return None,
        };
        Some(Estimate { max_len, time })
    }

    fn write(&self, view: &RankView, schedule: &mut Schedule) {
        match view.request.collective {
            Collective::AllReduce => {
                let staged = view.output().slice(view.rank, view.size()).scratch(Area::Staging);
                reduce_scatter_gather::all_reduce(view, schedule, staged);
            }
            Collective::Broadcast => broadcast(view, schedule),
            _ => {
                let staged = view.input().scratch(Area::Staging);
                schedule.copy(view.input(), staged);
                schedule.end_round();
                direct::all_gather(view, schedule, staged, |rank| view.block(Area::Output, rank));
            }
        }
    }
}

fn piece_bytes(bytes: usize) -> usize {
    (bytes / 4).next_power_of_two().clamp(LEAST_MAPPED, STAGED_BYTES)
}

/// The root stages each piece while the others read the one before it.
fn broadcast(view: &RankView, schedule: &mut Schedule) {
    let (root, len, size) = (view.request.root, view.fragment.len(), view.request.element_size());
    let piece_len = piece_bytes(len * size) / size;
    let pieces = len.div_ceil(piece_len).max(1);
    let piece = |whole: Span, index: usize| whole.part(index * piece_len..len.min((index + 1) * piece_len));
    let staged = |index: usize| Span {
        area: Area::Staging,
        start: index % 2 * piece_len,
        ..piece(view.input(), index)
    };
    if view.rank == root {
        schedule.copy(piece(view.input(), 0), staged(0));
        schedule.end_round();
    }
    for index in 0..pieces {
        if view.rank == root {
            view.peers().for_each(|peer| schedule.send_as(peer, staged(index), ZeroCopy::Shared));
            if index + 1 < pieces {
                schedule.copy(piece(view.input(), index + 1), staged(index + 1));
            }
            if !view.request.in_place {
                schedule.copy(staged(index), piece(view.output(), index));
            }
        } else {
            schedule.receive(root, piece(view.output(), index));
        }
        schedule.end_round();
    }
}

/// Sends `data` to the other ranks of this rank's domain, through the staging buffer if that saves copies.
/// Each of them takes one message either way.
pub(super) fn send_to_local_ranks(view: &RankView, schedule: &mut Schedule, data: Span) {
    let (readers, bytes) = (view.local_ranks().len() - 1, data.len * view.request.element_size());
    let (mut from, mut zero_copy) = (data, ZeroCopy::Pipelined);
    if readers > 2 && (LEAST_MAPPED..=SCRATCH_BYTES).contains(&bytes) && view.topology.domains.len() > 1 {
        zero_copy = ZeroCopy::Shared;
        if data.area != Area::Staging {
            from = data.scratch(Area::Staging);
            schedule.copy(data, from);
            schedule.end_round();
        }
    }
    for &peer in view.local_ranks().iter().filter(|&&peer| peer != view.rank) {
        schedule.send_as(peer, from, zero_copy);
    }
}
