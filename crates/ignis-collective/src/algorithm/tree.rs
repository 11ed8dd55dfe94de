//! Broadcast and reduce along a tree of domains.
//!
//! Each domain has one *agent*: the root in the root's domain, and the first rank elsewhere. Agents
//! form a binomial tree (log H rounds) or a chain (which pipelines segments), and serve their domains directly.

use super::schedule::each_of;
use super::{Area, Operand, Span, Writer};
use crate::model::topology::Topology;

struct Branch {
    agent: usize,
    parent: Option<usize>,
}

/// The agent of `rank`'s domain, and that agent's parent and children, largest subtree first.
fn branch(
    topology: &Topology,
    rank: usize,
    root: usize,
    chain: bool,
) -> (Branch, impl Iterator<Item = usize>) {
    let (count, first) = (topology.domains.len(), topology.positions[root].0);
    let agent_of =
        move |node: usize| if node == 0 { root } else { topology.domains[(first + node) % count][0] };
    let node = (topology.positions[rank].0 + count - first) % count;
    let parent = (node > 0).then(|| agent_of(if chain { node - 1 } else { node & (node - 1) }));
    let levels = if chain { 1 } else { (node | count.next_power_of_two()).trailing_zeros() };
    let children =
        (0..levels).rev().map(move |level| node + (1 << level)).filter(move |&child| child < count);
    (Branch { agent: agent_of(node), parent }, children.map(agent_of))
}

impl Writer<'_> {
    /// Copies the root's `from` to every rank's `into`.
    pub(super) fn broadcast(&mut self, root: usize, from: Span, into: Span, chain: bool) {
        let (branch, children) = branch(self.topology, self.rank, root, chain);
        let upstream = if self.rank == branch.agent { branch.parent } else { Some(branch.agent) };
        if let Some(upstream) = upstream {
            self.schedule.receive(upstream, into);
            self.schedule.end_round();
        }
        if self.rank != branch.agent {
            return;
        }
        let held = if self.rank == root { from } else { into };
        let domain = &self.topology.domains[self.topology.positions[self.rank].0];
        children.for_each(|child| self.schedule.feed(child, held));
        let zero_copy = self.serving(domain.len() - 1);
        domain
            .iter()
            .filter(|&&peer| peer != self.rank)
            .for_each(|&peer| self.schedule.lend(peer, held, zero_copy));
        if !self.request.in_place {
            self.schedule.copy(held, into);
        }
        self.schedule.end_round();
    }

    pub(super) fn reduce_by_domains(&mut self, chain: bool) {
        let (branch, children) = branch(self.topology, self.rank, self.request.root, chain);
        let input = self.input();
        if self.rank != branch.agent {
            self.schedule.feed(branch.agent, input);
            return self.schedule.end_round();
        }
        let into = if branch.parent.is_some() { input.scratch(Area::Partial) } else { self.output() };
        let domain = self.topology.domains[self.topology.positions[self.rank].0].iter().copied();
        let subtrees = children.map(|rank| Operand::Peer { rank, partial: true });
        self.schedule.reduce(into, each_of(domain, self.rank, input).chain(subtrees));
        self.schedule.end_round();
        if let Some(parent) = branch.parent {
            self.schedule.feed(parent, into);
            self.schedule.end_round();
        }
    }
}
