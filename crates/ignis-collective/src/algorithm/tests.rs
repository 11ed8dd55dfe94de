//! Runs every candidate plan for all ranks on one thread, with links that buffer nothing.

use std::collections::HashMap;

use ignis_reduce::{DataType, Op};

use super::*;
use crate::model::topology::Place;

/// An element stands for the inputs that were reduced into it, as (rank, index), in order.
type Terms = Vec<(usize, usize)>;

#[derive(Default)]
struct Rank {
    memory: HashMap<(usize, usize), Terms>,
    schedule: Schedule,
    segment: usize,
    round: usize,
    sent: Vec<bool>,
    received: Vec<bool>,
    /// The sends of this round, as they were when it began.
    offered: Vec<Vec<Terms>>,
}

impl Rank {
    fn read(&self, span: Span) -> Vec<Terms> {
        let read = |index| match span.area {
            Area::Output | Area::Partial | Area::Staging => self.memory[&(span.area as usize, index)].clone(),
            Area::Input => vec![(usize::MAX, index)],
        };
        (span.start..span.start + span.len).map(read).collect()
    }

    fn current(&self) -> Option<Round> {
        self.schedule.rounds.get(self.round).cloned()
    }

    fn begin_round(&mut self, rank: usize) {
        let Some(round) = self.current() else { return };
        let (sends, receives) = (&self.schedule.sends[round.sends], &self.schedule.receives[round.receives]);
        for (send, receive) in
            sends.iter().flat_map(|send| receives.iter().map(move |receive| (send, receive)))
        {
            let (from, into) = (send.from, receive.into);
            let overlap = from.area == into.area
                && from.start.max(into.start) < (from.start + from.len).min(into.start + into.len);
            assert!(!overlap || round.overwrites && from == into, "a round writes what it sends");
        }
        self.offered = sends.iter().map(|send| owned_by(rank, self.read(send.from))).collect();
        (self.sent, self.received) = (vec![false; sends.len()], vec![false; receives.len()]);
    }

    fn offer_to(&self, peer: usize) -> Option<usize> {
        let sends = &self.schedule.sends[self.current()?.sends];
        assert!(
            sends.iter().filter(|send| send.peer == peer).count() <= 1,
            "two messages to one peer in a round"
        );
        sends.iter().position(|send| send.peer == peer).filter(|&index| !self.sent[index])
    }
}

fn owned_by(rank: usize, mut elements: Vec<Terms>) -> Vec<Terms> {
    elements.iter_mut().flatten().filter(|term| term.0 == usize::MAX).for_each(|term| term.0 = rank);
    elements
}

fn try_receive(ranks: &mut [Rank], me: usize, receive: &Receive) -> bool {
    let operands = ranks[me].schedule.operands[receive.operands.clone()].to_vec();
    if operands
        .iter()
        .any(|operand| matches!(*operand, Operand::Peer { rank, .. } if ranks[rank].offer_to(me).is_none()))
    {
        return false;
    }
    let mut result = vec![Terms::new(); receive.into.len];
    for operand in operands {
        let elements = match operand {
            Operand::Own(span) => owned_by(me, ranks[me].read(span)),
            Operand::Peer { rank, partial } => {
                let sender = &mut ranks[rank];
                let index = sender.offer_to(me).unwrap();
                let from = sender.schedule.sends[sender.current().unwrap().sends][index].from;
                assert_eq!(partial, from.area == Area::Partial, "the ends disagree on the width");
                sender.sent[index] = true;
                sender.offered[index].clone()
            }
        };
        assert_eq!(elements.len(), result.len(), "the ends disagree on the length");
        result.iter_mut().zip(elements).for_each(|(terms, more)| terms.extend(more));
    }
    if receive.reduces && receive.into.area != Area::Partial {
        assert!(result.iter().all(|terms| terms.len() == ranks.len()), "a reduction was rounded early");
    }
    let keys = (receive.into.start..).map(|index| (receive.into.area as usize, index));
    ranks[me].memory.extend(keys.zip(result));
    true
}

fn run(plan: Plan, request: &Request, topology: &Topology) -> Vec<Rank> {
    let mut ranks: Vec<Rank> = (0..topology.size()).map(|_| Rank::default()).collect();
    let mut moved = true;
    while std::mem::take(&mut moved) {
        for me in 0..ranks.len() {
            let rank = &mut ranks[me];
            match rank.current() {
                None if rank.segment == plan.segments => continue,
                None => {
                    plan.write(request, topology, me, rank.segment, &mut rank.schedule);
                    (rank.segment, rank.round) = (rank.segment + 1, 0);
                }
                Some(_) if rank.sent.iter().chain(&rank.received).all(|&done| done) => rank.round += 1,
                Some(round) => {
                    for (index, receive) in rank.schedule.receives[round.receives].to_vec().iter().enumerate()
                    {
                        if !ranks[me].received[index] && try_receive(&mut ranks, me, receive) {
                            (ranks[me].received[index], moved) = (true, true);
                        }
                    }
                    continue;
                }
            }
            rank.begin_round(me);
            moved = true;
        }
    }
    assert!(ranks.iter().all(|rank| rank.current().is_none()), "deadlock");
    ranks
}

fn expected(request: &Request, size: usize, count: usize, rank: usize) -> Vec<Terms> {
    let (root, is_root) = (request.root, usize::from(rank == request.root));
    let sum = |index| (0..size).map(|from| (from, index)).collect();
    match request.collective {
        Collective::AllReduce | Collective::Barrier => (0..count).map(sum).collect(),
        Collective::Reduce => (0..count * is_root).map(sum).collect(),
        Collective::ReduceScatter => (rank * count..(rank + 1) * count).map(sum).collect(),
        Collective::Broadcast => (0..count).map(|index| vec![(root, index)]).collect(),
        Collective::Scatter => (0..count).map(|index| vec![(root, rank * count + index)]).collect(),
        Collective::AllGather => {
            (0..size * count).map(|index| vec![(index / count, index % count)]).collect()
        }
        Collective::Gather => {
            (0..size * count * is_root).map(|index| vec![(index / count, index % count)]).collect()
        }
        Collective::AllToAll => {
            (0..size * count).map(|index| vec![(index / count, rank * count + index % count)]).collect()
        }
    }
}

fn request(collective: Collective, root: usize, count: usize) -> Request {
    Request {
        collective,
        data_type: DataType::Bf16,
        op: Op::Sum,
        root,
        blocks: Blocks::Even(count),
        in_place: false,
    }
}

fn check(mut plan: Plan, request: &Request, topology: &Topology, case: &str) {
    let count = request.blocks.of(0, false).len();
    if plan.segment_len != usize::MAX {
        (plan.segment_len, plan.segments) = (7, count.div_ceil(7).max(1));
    }
    for (me, rank) in run(plan, request, topology).iter().enumerate() {
        let expected = expected(request, topology.size(), count, me);
        let mut result = rank.read(Span::new(Area::Output, 0..expected.len()));
        if !topology.serial {
            result.iter_mut().for_each(|terms| terms.sort());
        }
        assert!(result == expected, "rank {me} is wrong: {case}, {plan:?}");
    }
}

#[test]
fn every_plan_ends_with_the_right_result_on_any_topology() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let size = random.usize(1..=14);
        let (hosts, scattered) = (random.usize(1..=size), random.bool());
        let hosts = (0..size).map(|rank| if scattered { random.usize(..hosts) } else { rank * hosts / size });
        let topology = Topology::new(
            hosts.map(|host| Place { domain: host, host, oversubscription: 1 }).collect(),
            seed % 4 == 0,
        );
        for collective in Collective::ALL {
            let count = if collective == Collective::Barrier { 0 } else { [0, 1, 5, 17][random.usize(..4)] };
            let request = request(collective, random.usize(..size), count);
            candidates(&request, &topology)
                .for_each(|(plan, _)| check(plan, &request, &topology, &format!("seed {seed}, {request:?}")));
        }
    }
}

#[test]
fn a_thousand_ranks_all_reduce() {
    let (topology, request) = (Topology::uniform(125, 8), request(Collective::AllReduce, 0, 1));
    check(choose(&request, &topology), &request, &topology, "1000 ranks");
}

#[test]
fn small_calls_take_few_rounds_and_messages_on_many_hosts() {
    use Collective::*;
    for (hosts, per_host) in [(64, 1), (100, 4), (512, 8)] {
        let (topology, mut schedule) = (Topology::uniform(hosts, per_host), Schedule::default());
        for collective in [AllReduce, Reduce, Broadcast, AllGather, ReduceScatter, Barrier] {
            let request = request(collective, 3, usize::from(collective != Barrier));
            for rank in [0, 3, topology.size() - 1] {
                choose(&request, &topology).write(&request, &topology, rank, 0, &mut schedule);
                let bound = 2 * hosts.ilog2() as usize + 5;
                assert!(
                    schedule.rounds.len() <= bound && schedule.sends.len() <= bound + per_host,
                    "{collective} on {hosts} hosts"
                );
            }
        }
    }
}

#[test]
fn scratch_is_bounded_whatever_the_count() {
    let mut schedule = Schedule::default();
    for topology in [Topology::uniform(1, 8), Topology::uniform(5, 1), Topology::uniform(6, 4)] {
        for request in
            Collective::ALL.into_iter().flat_map(|it| [request(it, 0, 40_000), request(it, 0, 5 << 32)])
        {
            for (plan, _) in candidates(&request, &topology) {
                plan.write(&request, &topology, 1, 0, &mut schedule);
                assert!(schedule.extent(Area::Partial) * 4 <= cost::SCRATCH_BYTES, "{plan:?}");
                assert!(schedule.extent(Area::Staging) * 2 <= cost::SCRATCH_BYTES, "{plan:?}");
            }
        }
    }
}
