//! Broadcast and reduce along a binomial tree of domains, in log D rounds.
//!
//! A domain's *leader* is the root in the root's domain, and the first rank elsewhere. The leaders form
//! the tree, and each exchanges data directly with the other ranks of its domain.

use super::cost::PIPELINE_BYTES;
use super::{Algorithm, Area, Collective, Estimate, Model, Operand, RankView, Schedule, Span, shared_buffer};

pub(super) struct BinomialTree;

impl Algorithm for BinomialTree {
    fn name(&self) -> &'static str {
        "tree"
    }

    fn estimate(&self, model: &Model) -> Option<Estimate> {
        let max_len = match model.collective {
            // Fragments serve only to keep a rank busy that passes them on.
            Collective::Broadcast if model.topology.domains.len() == 1 || model.topology.size() == 2 => {
                usize::MAX
            }
            Collective::Broadcast | Collective::Reduce if model.may_reorder_across_domains => {
                PIPELINE_BYTES / model.partial_size
            }
            _ => return None,
        };
        let time = model.tree(model.partial_bytes) + model.within_domains(model.bytes);
        Some(Estimate { max_len, time })
    }

    fn write(&self, view: &RankView, schedule: &mut Schedule) {
        BINOMIAL.write(view, schedule);
    }
}

/// A tree of domains, which are numbered from the root's domain as 0.
pub(super) struct Shape {
    pub parent: fn(domain: usize) -> usize,
    /// The children of domain `d` are the first so many of `d + 1`, `d + 2`, `d + 4` and so on.
    pub max_children: fn(domain: usize, domains: usize) -> u32,
}

pub(super) const BINOMIAL: Shape = Shape {
    parent: |domain| domain & (domain - 1),
    max_children: |domain, domains| (domain | domains.next_power_of_two()).trailing_zeros(),
};

impl Shape {
    /// The leader of this rank's domain, that leader's parent, and its children, largest subtree first.
    fn family(&self, view: &RankView, root: usize) -> (usize, Option<usize>, impl Iterator<Item = usize>) {
        let (domains, first) = (&view.topology.domains, view.topology.positions[root].0);
        let count = domains.len();
        let leader_of = move |at: usize| if at == 0 { root } else { domains[(first + at) % count][0] };
        let own = (view.topology.positions[view.rank].0 + count - first) % count;
        let parent = (own > 0).then(|| leader_of((self.parent)(own)));
        let children = (0..(self.max_children)(own, count)).rev().map(move |level| own + (1 << level));
        (leader_of(own), parent, children.filter(move |&child| child < count).map(leader_of))
    }

    pub fn write(&self, view: &RankView, schedule: &mut Schedule) {
        if view.request.collective == Collective::Broadcast {
            self.broadcast(view, schedule, view.request.root, view.input());
        } else {
            self.reduce(view, schedule);
        }
    }

    /// Copies the root's `from` to every rank's output.
    pub fn broadcast(&self, view: &RankView, schedule: &mut Schedule, root: usize, from: Span) {
        let (leader, parent, children) = self.family(view, root);
        if let Some(source) = if view.rank == leader { parent } else { Some(leader) } {
            schedule.receive(source, view.output());
            schedule.end_round();
        }
        if view.rank != leader {
            return;
        }
        let data = if view.rank == root { from } else { view.output() };
        for child in children {
            schedule.send(child, data);
        }
        shared_buffer::send_to_local_ranks(view, schedule, data);
        if !view.request.in_place {
            schedule.copy(data, view.output());
        }
    }

    fn reduce(&self, view: &RankView, schedule: &mut Schedule) {
        let (leader, parent, children) = self.family(view, view.request.root);
        if view.rank != leader {
            return schedule.send(leader, view.input());
        }
        let into = if parent.is_some() { view.input().scratch(Area::Partial) } else { view.output() };
        let local = view.operands(view.local_ranks().iter().copied(), view.input());
        schedule.reduce(into, local.chain(children.map(|rank| Operand::Peer { rank, partial: true })));
        schedule.end_round();
        if let Some(parent) = parent {
            schedule.send(parent, into);
        }
    }
}
