//! Calls that are transfers between pairs of ranks.

use ignis_cuda::step::Span;

use super::{Action, Plan, Planner, Transfer};
use crate::Result;
use crate::model::call::{Checked, Region, invalid};
use crate::model::signature::Collective;

impl Planner<'_> {
    /// Sends and receives that advance together. Those between two ranks meet in order.
    pub fn group(mut self, transfers: Vec<Transfer>) -> Result<Plan> {
        self.plan.widest = transfers.iter().map(|transfer| transfer.bytes).max().unwrap_or(0);
        let rank = self.fabric.rank;
        let (own, others): (Vec<_>, Vec<_>) =
            transfers.into_iter().partition(|transfer| transfer.peer == rank);
        let (sends, receives): (Vec<_>, Vec<_>) = own.into_iter().partition(|transfer| transfer.sends);
        let shapes = |side: &[Transfer]| -> Vec<_> {
            side.iter().map(|it| format!("{} {}", it.bytes / it.data_type.size(), it.data_type)).collect()
        };
        if shapes(&sends) != shapes(&receives) {
            return Err(invalid(format!(
                "rank {rank} sends itself [{}] but receives [{}]; put matching calls in one group",
                shapes(&sends).join(", "),
                shapes(&receives).join(", ")
            )));
        }
        for (send, receive) in sends.iter().zip(&receives) {
            self.copy([Span { from: send.address, to: receive.address, len: send.bytes as u64 }]);
        }
        self.push(Action::AwaitSteps(0));
        self.push(Action::Exchange(others));
        Ok(self.plan)
    }

    pub(super) fn in_pairs(&mut self, call: &Checked) {
        let (request, rank, size) = (&call.request, self.fabric.rank, self.fabric.size);
        let (data_type, root, element) = (request.data_type, request.root, request.data_type.size());
        // Whether this rank sends to `peer` or receives from it, and if so which bytes.
        let transfer = |peer: usize, sends: bool| {
            let region = if sends { call.input } else { call.output };
            let block = request.blocks.of(peer, !sends);
            let block = Region::new(region.start.wrapping_add(block.start * element), block.len() * element);
            let Region { start, bytes } = match (request.collective, sends) {
                (Collective::AllToAll, _) => block,
                (Collective::Gather, false) | (Collective::Scatter, true) if rank == root => block,
                (Collective::Gather, true) | (Collective::Scatter, false) if peer == root => region,
                _ => return None,
            };
            let overwrites_send = !sends && request.in_place && request.collective == Collective::AllToAll;
            Some(Transfer { peer, sends, data_type, address: start as u64, bytes, overwrites_send })
        };
        let with = |peer| [transfer(peer, true), transfer(peer, false)].into_iter().flatten();

        self.push(Action::AwaitSteps(0));
        self.push(Action::Announce(call.signature));
        if let (Some(send), Some(receive)) = (transfer(rank, true), transfer(rank, false)) {
            self.copy([Span { from: send.address, to: receive.address, len: send.bytes as u64 }]);
        }
        if request.collective == Collective::AllToAll {
            // In place, receives wait for sends, and several pairs at once could take all the chunks
            // and deadlock. Every rank follows this order, in or out of place, so pairs always meet.
            let peers = (0..size).map(|turn| (turn + size - rank) % size).filter(|&peer| peer != rank);
            if request.in_place {
                return peers.for_each(|peer| self.push(Action::Exchange(with(peer).collect())));
            }
            return self.push(Action::Exchange(peers.flat_map(with).collect()));
        }
        self.push(Action::Exchange((0..size).filter(|&peer| peer != rank).flat_map(with).collect()));
    }
}
