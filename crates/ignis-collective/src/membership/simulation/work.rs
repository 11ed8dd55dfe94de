//! Stands in for the engine: follows the real plan of one collective, call after call, with no data.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::algorithm::{Operand, Planner, Schedule};
use crate::base::settings::Choices;
use crate::model::request::Request;
use crate::model::topology::Topology;

pub struct Work {
    /// For each round, the ranks that it sends to and those that it receives from.
    rounds: Vec<(Vec<usize>, Vec<usize>)>,
    next: usize,
    arrived: BTreeMap<usize, usize>,
    pub awaited: BTreeSet<usize>,
}

impl Work {
    pub fn for_all(request: &Request, topology: &Arc<Topology>) -> Vec<Self> {
        let links = crate::transport::capabilities(topology, std::iter::empty());
        let planner = Planner::new(Arc::clone(topology), links, &Choices::default().resolve().0);
        let (plan, mut schedule) = (planner.choose(request), Schedule::default());
        let for_rank = |rank| {
            let mut rounds = Vec::new();
            for fragment in 0..plan.fragments {
                planner.write(&plan, request, rank, fragment, &mut schedule);
                for round in &schedule.rounds {
                    let to = schedule.sends[round.sends.clone()].iter().map(|send| send.peer);
                    let from = schedule.receives[round.receives.clone()]
                        .iter()
                        .flat_map(|receive| &schedule.operands[receive.operands.clone()])
                        .filter_map(|operand| match operand {
                            Operand::Peer { rank, .. } => Some(*rank),
                            Operand::Own(_) => None,
                        });
                    rounds.push((to.collect(), from.collect()));
                }
            }
            Self { rounds, next: 0, arrived: BTreeMap::new(), awaited: BTreeSet::new() }
        };
        (0..topology.size()).map(for_rank).collect()
    }

    pub fn receive(&mut self, peer: usize) {
        *self.arrived.entry(peer).or_default() += 1;
    }

    /// Goes as far as it can. Returns whether the call is complete.
    pub fn advance(&mut self, sends: &mut Vec<usize>) -> bool {
        loop {
            self.awaited.retain(|peer| match self.arrived.get_mut(peer) {
                Some(count @ 1..) => {
                    *count -= 1;
                    false
                }
                _ => true,
            });
            if !self.awaited.is_empty() {
                return false;
            }
            let Some((to, from)) = self.rounds.get(self.next) else {
                self.next = 0;
                return true;
            };
            sends.extend(to);
            self.awaited.extend(from);
            self.next += 1;
        }
    }
}
