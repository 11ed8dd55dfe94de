//! Small calls among many ranks of one domain, in a logarithmic number of messages for each.
//!
//! Data goes up the topology's [`RankTree`], its tops exchange what they have, and the result comes down. A leader
//! reduces what its children send if that cannot change the bits. Otherwise it passes their inputs on side by side,
//! and the tops add them all in rank order. Either way, a rank writes only one message to its leader.

use super::cost::SCRATCH_BYTES;
use super::{Algorithm, Area, Collective, Estimate, Model, Operand, RankView, Schedule, Span};
use crate::model::rank_tree::{Level, RankTree};

pub(super) struct CombiningTree;

impl Algorithm for CombiningTree {
    fn name(&self) -> &'static str {
        "combining-tree"
    }

    fn estimate(&self, model: &Model) -> Option<Estimate> {
        use Collective::*;
        let max_len = match model.collective {
            _ if !model.is_even || model.topology.domains.len() > 1 => return None,
            AllReduce | Barrier | Reduce | Broadcast => {
                SCRATCH_BYTES / model.partial_size / model.topology.size()
            }
            AllGather if model.fits_in_scratch => usize::MAX,
            _ => return None,
        };
        let levels = &model.topology.tree().levels;
        let (tops, lower) = levels.split_first()?;
        if lower.is_empty() {
            // The tops alone do what `direct` does.
            return Some(Estimate { max_len, time: f64::INFINITY });
        }
        let hop = |level: &Level, bytes: f64| {
            let link = if level.crosses_caches { model.local.far() } else { model.local };
            link.round(level.parts as f64 - 1.0, bytes) + model.context_switches()
        };
        let concatenates = model.depends_on_order || model.collective == AllGather;
        let carried = |level: &Level| match concatenates {
            true => level.largest_part as f64 * model.bytes,
            false => model.partial_bytes,
        };
        let result = if model.collective == AllGather { model.ranks * model.bytes } else { model.bytes };
        let up = lower.iter().map(|level| hop(level, carried(level))).sum::<f64>();
        let down = lower.iter().map(|level| hop(level, result)).sum::<f64>();
        let rest = match model.collective {
            Broadcast => down,
            Reduce => up,
            _ => up + down,
        };
        let operands = match model.collective {
            _ if model.depends_on_order => model.ranks - 1.0,
            AllReduce | Reduce => levels.iter().map(|level| level.parts as f64 - 1.0).sum(),
            _ => 0.0,
        };
        let folding = model.reduction(model.bytes) / model.oversubscription * operands / (model.ranks - 1.0);
        // Few ranks work at once, and on average each sends and receives one message, as do those that share its processor.
        let sharing = (model.oversubscription - 1.0) * 2.0 * model.local.work(1.0, result);
        Some(Estimate { max_len, time: hop(tops, carried(tops)) + rest + folding + sharing })
    }

    fn write(&self, view: &RankView, schedule: &mut Schedule) {
        let (request, tree) = (view.request, view.topology.tree());
        let concatenates = request.depends_on_order() || request.collective == Collective::AllGather;
        let rank = TreeRank { view, tree, concatenates };
        if request.collective == Collective::Broadcast {
            return rank.broadcast(schedule);
        }
        rank.collect_from_children(schedule);
        let (own, is_rooted) = (&tree.members[view.rank], request.collective == Collective::Reduce);
        // The ranks that work out the result from what the tops have.
        let finishers = if is_rooted { std::slice::from_ref(&request.root) } else { &tree.tops };
        let receivers = own.parent.as_ref().map_or(finishers, std::slice::from_ref);
        for &peer in receivers.iter().filter(|&&peer| peer != view.rank) {
            schedule.send(peer, rank.contribution(view.rank));
        }
        if own.parent.is_some() {
            schedule.end_round();
        }
        if finishers.contains(&view.rank) {
            rank.finish(schedule);
        }
        if !is_rooted {
            let blocks = if request.collective == Collective::AllGather { view.size() } else { 1 };
            let result = Span { len: blocks * view.fragment.len(), ..view.output() };
            own.parent.into_iter().for_each(|parent| schedule.receive(parent, result));
            schedule.end_round();
            own.children.iter().for_each(|&child| schedule.send(child, result));
        }
    }
}

struct TreeRank<'a> {
    view: &'a RankView<'a>,
    tree: &'a RankTree,
    /// Whether the inputs travel side by side. They then lie in the staging area, at their ranks' positions.
    concatenates: bool,
}

impl TreeRank<'_> {
    /// Where this rank keeps the inputs of the first `count` ranks that `leader` leads.
    fn staged(&self, leader: usize, count: usize) -> Span {
        let (position, len) = (self.tree.members[leader].subtree.start, self.view.fragment.len());
        Span { area: Area::Staging, start: position * len, len: count * len }
    }

    /// What `leader` sends for its subtree.
    fn contribution(&self, leader: usize) -> Span {
        match self.tree.members[leader].subtree.len() {
            1 => self.view.input(),
            ranks if self.concatenates => self.staged(leader, ranks),
            _ => self.view.input().scratch(Area::Partial),
        }
    }

    fn operand(&self, leader: usize) -> Operand {
        match self.contribution(leader) {
            own if leader == self.view.rank => Operand::Own(own),
            theirs => Operand::Peer { rank: leader, partial: theirs.area == Area::Partial },
        }
    }

    fn receive_subtrees(&self, schedule: &mut Schedule, leaders: &[usize]) {
        for &leader in leaders.iter().filter(|&&leader| leader != self.view.rank) {
            schedule.receive(leader, self.staged(leader, self.tree.members[leader].subtree.len()));
        }
    }

    fn collect_from_children(&self, schedule: &mut Schedule) {
        let (rank, input) = (self.view.rank, self.view.input());
        let children = &self.tree.members[rank].children;
        if children.is_empty() {
            return;
        } else if self.concatenates {
            schedule.copy(input, self.staged(rank, 1));
            self.receive_subtrees(schedule, children);
        } else {
            let theirs = children.iter().map(|&child| self.operand(child));
            schedule.reduce(self.contribution(rank), [Operand::Own(input)].into_iter().chain(theirs));
        }
        schedule.end_round();
    }

    fn finish(&self, schedule: &mut Schedule) {
        let (view, tops) = (self.view, &self.tree.tops);
        if !self.concatenates {
            schedule.reduce(view.output(), tops.iter().map(|&top| self.operand(top)));
            return schedule.end_round_overwriting(view.request.in_place && self.is_lone_top());
        }
        if self.is_lone_top() {
            schedule.copy(view.input(), self.staged(view.rank, 1));
        }
        self.receive_subtrees(schedule, tops);
        schedule.end_round();
        let inputs = (0..view.size()).map(|rank| self.staged(rank, 1));
        if view.request.collective == Collective::AllGather {
            inputs.enumerate().for_each(|(rank, input)| schedule.copy(input, view.block(Area::Output, rank)));
        } else {
            schedule.reduce(view.output(), inputs.map(Operand::Own));
        }
    }

    /// Whether this rank is a top with no children, whose contribution is its input itself.
    fn is_lone_top(&self) -> bool {
        let own = &self.tree.members[self.view.rank];
        own.parent.is_none() && own.children.is_empty()
    }

    /// The root sends to the tops and to its own children, and its parent leaves it out.
    fn broadcast(&self, schedule: &mut Schedule) {
        let (view, own) = (self.view, &self.tree.members[self.view.rank]);
        let root = view.request.root;
        let (data, tops) =
            if view.rank == root { (view.input(), &self.tree.tops[..]) } else { (view.output(), &[][..]) };
        if view.rank != root {
            schedule.receive(own.parent.unwrap_or(root), data);
            schedule.end_round();
        } else if !view.request.in_place {
            schedule.copy(data, view.output());
        }
        tops.iter()
            .chain(&own.children)
            .filter(|&&peer| peer != root)
            .for_each(|&peer| schedule.send(peer, data));
    }
}
