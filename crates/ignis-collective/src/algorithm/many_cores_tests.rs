//! Counts what the plans do on hosts with many cores, which are made up.

use ignis_reduce::{DataType, Op};

use super::tests::{check_plan, planner, request};
use super::*;
use crate::model::topology::Place;
use crate::transport::{LEAST_MAPPED, ZeroCopy};

/// One host, whose rank `r` is bound within the NUMA node and the cache that `locate(r)` gives.
fn host(ranks: usize, locate: impl Fn(usize) -> [usize; 2]) -> Planner {
    let place = |[node, cache]: [usize; 2]| Place {
        node: Some(node as u32),
        cache: Some(cache as u32),
        ..Place::on_host(0)
    };
    planner(Topology::new((0..ranks).map(locate).map(place).collect(), false), "auto")
}

/// Every rank's schedule for every fragment.
fn schedules(planner: &Planner, request: &Request) -> Vec<(usize, Schedule)> {
    let plan = planner.choose(request);
    let write = |(rank, fragment)| {
        let mut schedule = Schedule::default();
        planner.write(&plan, request, rank, fragment, &mut schedule);
        (rank, schedule)
    };
    let fragments = |rank| (0..plan.fragments).map(move |fragment| (rank, fragment));
    (0..planner.topology.size()).flat_map(fragments).map(write).collect()
}

fn small_calls() -> [Request; 6] {
    let sum = |data_type, count| Request { data_type, ..request(Collective::AllReduce, 0, count) };
    let greatest = Request { op: Op::Max, ..sum(DataType::F64, 8) };
    let (barrier, broadcast) = (request(Collective::Barrier, 0, 0), request(Collective::Broadcast, 5, 4));
    [sum(DataType::F32, 2), sum(DataType::Bf16, 16), sum(DataType::I64, 32), greatest, barrier, broadcast]
}

#[test]
fn a_small_call_takes_a_logarithmic_number_of_messages_on_each_rank() {
    for ranks in [16, 17, 24, 48, 64, 100, 128, 256] {
        for planner in [host(ranks, |_| [0, 0]), host(ranks, |rank| [rank / 64, rank / 8])] {
            for request in small_calls() {
                let most = 3 * ranks.ilog2() as usize;
                for (rank, schedule) in schedules(&planner, &request) {
                    let arrivals =
                        schedule.operands.iter().filter(|it| matches!(it, Operand::Peer { .. })).count();
                    let sends = schedule.sends.len();
                    assert!(
                        sends.max(arrivals) <= most,
                        "rank {rank} of {ranks}: {sends}, {arrivals}, {request:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn the_tree_adds_in_rank_order_however_the_ranks_are_bound() {
    use Collective::*;
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (size, caches) = (random.usize(1..=40), random.u32(1..=9));
        let place = |_| {
            let cache = (random.u8(..8) > 0).then(|| random.u32(..caches));
            Place { node: cache.map(|cache| cache / 3), cache, ..Place::on_host(0) }
        };
        let places = Vec::from_iter((0..size).map(place));
        let planner = planner(Topology::new(places, false), "combining-tree");
        for (op, collective) in
            [(Op::Sum, AllReduce), (Op::Sum, Reduce), (Op::Sum, Broadcast), (Op::Sum, AllGather)]
                .into_iter()
                .chain([(Op::Max, AllReduce), (Op::Max, Reduce), (Op::Sum, Barrier)])
        {
            let count = if collective == Barrier { 0 } else { random.usize(..10) };
            let request = Request { op, ..request(collective, random.usize(..size), count) };
            let plan = planner.choose(&request);
            assert_eq!(plan.name(), "combining-tree");
            for in_place in [|_| false, |_| true, |rank| rank % 2 == 0] {
                check_plan(plan, &request, &planner, in_place, &format!("seed {seed}"));
            }
        }
    }
}

#[test]
fn ranks_that_share_a_cache_or_a_node_work_together_first() {
    let side_by_side = |rank: usize| [rank / 32, rank / 8];
    let dealt_round = |rank: usize| [rank % 2, rank % 8];
    for locate in [side_by_side, dealt_round] {
        let planner = host(64, locate);
        for request in small_calls() {
            let mut crossings = [0; 2];
            for (rank, schedule) in schedules(&planner, &request) {
                for (level, count) in crossings.iter_mut().enumerate() {
                    *count += schedule
                        .sends
                        .iter()
                        .filter(|it| locate(it.peer)[level] != locate(rank)[level])
                        .count();
                }
            }
            // Each of the 2 nodes and of the 8 caches is joined to the others once, in each direction.
            assert!(crossings[0] <= 2 && crossings[1] <= 2 * 7, "{crossings:?} for {request:?}");
        }
    }
}

/// How many times the ranks write each byte of a large call's result, for each rank. A link copies what it is given
/// unless its peer maps that.
fn writes_of_each_byte(planner: &Planner, request: &Request) -> f64 {
    let is_mapped = |from: Span, zero_copy| {
        from.area == Area::Staging && (zero_copy == ZeroCopy::Shared || 4 * from.len >= LEAST_MAPPED)
    };
    let written = |(_, schedule): &(usize, Schedule)| {
        let copied =
            schedule.sends.iter().filter(|it| !is_mapped(it.from, it.zero_copy)).map(|it| it.from.len);
        copied.chain(schedule.receives.iter().map(|it| it.into.len)).sum::<usize>()
    };
    let all = schedules(planner, request).iter().map(written).sum::<usize>();
    all as f64 / (request.blocks.of(0, false).len() * planner.topology.size()) as f64
}

#[test]
fn a_large_call_copies_each_byte_no_more_often_among_many_ranks_than_among_four() {
    for collective in [Collective::AllReduce, Collective::Broadcast] {
        for count in [256 << 10, 3_000_001] {
            let request = Request { data_type: DataType::F32, ..request(collective, 0, count) };
            let [few, many, most] =
                [4, 64, 128].map(|ranks| writes_of_each_byte(&host(ranks, |_| [0, 0]), &request));
            assert!(many.max(most) <= few.min(2.0) + 0.001, "{few}, {many} and {most} for {request:?}");
        }
    }
}

#[test]
fn a_broadcast_in_many_pieces_and_one_that_is_staged_on_each_host_are_right() {
    for (topology, name) in [(Topology::uniform(1, 3), "shared-buffer"), (Topology::uniform(2, 4), "tree")] {
        let (planner, request) = (planner(topology, name), request(Collective::Broadcast, 1, 20_001));
        let plan = Plan { fragment_len: usize::MAX, ..planner.choose(&request) };
        let is_shared =
            |(_, it): &(usize, Schedule)| it.sends.iter().any(|send| send.zero_copy == ZeroCopy::Shared);
        assert!(schedules(&planner, &request).iter().any(is_shared));
        check_plan(plan, &request, &planner, |rank| rank % 2 == 0, name);
    }
}
