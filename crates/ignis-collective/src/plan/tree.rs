//! Broadcast and reduce along a tree of islands.
//!
//! Each island has one *agent*: the root in the root's island, and the first rank elsewhere. Agents
//! form a binomial tree (log H rounds) or a chain (which pipelines segments), and serve their islands directly.

use super::schedule::each_of;
use super::{Area, Operand, Span, Writer};
use crate::layout::Layout;

struct Branch {
    agent: usize,
    parent: Option<usize>,
}

/// The agent of `rank`'s island, and that agent's parent and children, largest subtree first.
fn branch(layout: &Layout, rank: usize, root: usize, chain: bool) -> (Branch, impl Iterator<Item = usize>) {
    let (count, first) = (layout.islands.len(), layout.seats[root].0);
    let agent_of =
        move |node: usize| if node == 0 { root } else { layout.islands[(first + node) % count][0] };
    let node = (layout.seats[rank].0 + count - first) % count;
    let parent = (node > 0).then(|| agent_of(if chain { node - 1 } else { node & (node - 1) }));
    let levels = if chain { 1 } else { (node | count.next_power_of_two()).trailing_zeros() };
    let children =
        (0..levels).rev().map(move |level| node + (1 << level)).filter(move |&child| child < count);
    (Branch { agent: agent_of(node), parent }, children.map(agent_of))
}

impl Writer<'_> {
    /// Copies the root's `from` to every rank's `into`.
    pub(super) fn broadcast(&mut self, root: usize, from: Span, into: Span, chain: bool) {
        let (branch, children) = branch(self.layout, self.rank, root, chain);
        let upstream = if self.rank == branch.agent { branch.parent } else { Some(branch.agent) };
        if let Some(upstream) = upstream {
            self.schedule.receive(upstream, into);
            self.schedule.end_round();
        }
        if self.rank != branch.agent {
            return;
        }
        let held = if self.rank == root { from } else { into };
        let island = &self.layout.islands[self.layout.seats[self.rank].0];
        children.for_each(|child| self.schedule.feed(child, held));
        let lending = self.serving(island.len() - 1);
        island
            .iter()
            .filter(|&&peer| peer != self.rank)
            .for_each(|&peer| self.schedule.lend(peer, held, lending));
        if !self.request.in_place {
            self.schedule.copy(held, into);
        }
        self.schedule.end_round();
    }

    pub(super) fn reduce_by_islands(&mut self, chain: bool) {
        let (branch, children) = branch(self.layout, self.rank, self.request.root, chain);
        let input = self.input();
        if self.rank != branch.agent {
            self.schedule.feed(branch.agent, input);
            return self.schedule.end_round();
        }
        let into = if branch.parent.is_some() { input.scratch(Area::Partial) } else { self.output() };
        let island = self.layout.islands[self.layout.seats[self.rank].0].iter().copied();
        let subtrees = children.map(|rank| Operand::Peer { rank, partial: true });
        self.schedule.reduce(into, each_of(island, self.rank, input).chain(subtrees));
        self.schedule.end_round();
        if let Some(parent) = branch.parent {
            self.schedule.feed(parent, into);
            self.schedule.end_round();
        }
    }
}
