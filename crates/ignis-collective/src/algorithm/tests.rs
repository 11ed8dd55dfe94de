//! Runs every candidate plan symbolically, for all ranks on one thread, with links that buffer nothing.

use std::collections::HashMap;
use std::ops::Range;

use ignis_reduce::{BLOCK, DataType, Op};

use super::*;
use crate::ErrorKind;
use crate::base::settings::Choices;
use crate::model::request::Blocks;
use crate::model::topology::Place;

/// An element stands for the inputs that were reduced into it, as (rank, index), in order.
type Terms = Vec<(usize, usize)>;

#[derive(Default)]
struct Rank {
    memory: HashMap<usize, Terms>,
    /// The address of each area. In place, the input and the output overlap.
    starts: [usize; 4],
    schedule: Schedule,
    fragment: usize,
    round: usize,
    sent: Vec<bool>,
    received: Vec<bool>,
    /// The sends of this round, as they were when it began.
    offered: Vec<Vec<Terms>>,
    /// The ranks that this one knows to have made the call, now and when its round began.
    known: BTreeSet<usize>,
    known_in_round: BTreeSet<usize>,
}

impl Rank {
    fn new(request: &Request, rank: usize, size: usize) -> Self {
        use Collective::*;
        let (own, all) = (request.blocks.of(rank, false), request.blocks.of(size - 1, false).end);
        let (input_len, offsets) = match request.collective {
            AllReduce | Barrier | Reduce | Broadcast | Scan | ExclusiveScan => (own.len(), [0, 0]),
            AllGather | Gather => (own.len(), [own.start, 0]),
            ReduceScatter | Scatter => (all, [0, own.start]),
            AllToAll => (all, [0, 0]),
        };
        let [input, output] = if request.in_place { offsets } else { [0, 1 << 20] };
        let memory = (0..input_len).map(|index| (input + index, vec![(rank, index)])).collect();
        Self { memory, starts: [input, output, 2 << 20, 3 << 20], known: [rank].into(), ..Self::default() }
    }

    fn addresses(&self, span: Span) -> Range<usize> {
        let start = self.starts[span.area as usize] + span.start;
        start..start + span.len
    }

    fn read(&self, span: Span) -> Vec<Terms> {
        self.addresses(span).map(|address| self.memory[&address].clone()).collect()
    }

    /// Whether two spans overlap, and whether they are the same memory.
    fn compare(&self, one: Span, other: Span) -> (bool, bool) {
        let (one, other) = (self.addresses(one), self.addresses(other));
        (one.start.max(other.start) < one.end.min(other.end), one == other)
    }

    fn current(&self) -> Option<Round> {
        self.schedule.rounds.get(self.round).cloned()
    }

    /// Runs a conversion, after checking that it shares no memory with another step of its round that one of them writes.
    fn convert(&mut self, index: usize, round: &Round) {
        let Schedule { sends, receives, operands, conversions, .. } = &self.schedule;
        let (sources, into) = (sources_of(conversions[index]), conversions[index].written());
        let receives = &receives[round.receives.clone()];
        let others =
            round.conversions.clone().filter(|&other| other != index).map(|other| conversions[other]);
        for written in receives.iter().map(|it| it.into).chain(others.map(Conversion::written)) {
            let is_apart = |&span: &Span| !self.compare(span, written).0;
            assert!(sources.iter().chain([&into]).all(is_apart), "a round writes what a conversion uses");
        }
        let own = receives.iter().flat_map(|it| &operands[it.operands.clone()]);
        let own = own.filter_map(|operand| if let Operand::Own(span) = *operand { Some(span) } else { None });
        for read in sends[round.sends.clone()].iter().map(|it| it.from).chain(own).chain(sources.clone()) {
            assert!(!self.compare(read, into).0, "a conversion writes what its round reads");
        }

        // The first address of a quantised block holds all its terms, which know their own indices.
        let (block_len, mut result) = (ignis_reduce::quantised_bytes(1) / 2, vec![Terms::new(); into.len]);
        let quantised = |element: usize| element / BLOCK * block_len;
        for source in sources {
            for (at, terms) in self.read(source).into_iter().enumerate() {
                for term in terms {
                    let place = match (source.area, into.area) {
                        (Area::Staging, Area::Staging) => at,
                        (Area::Staging, _) => at / block_len * BLOCK + term.1 % BLOCK,
                        _ => quantised(at),
                    };
                    result[place].push(term);
                }
            }
        }
        if let Conversion::Quantise { own, position, .. } = conversions[index] {
            assert!(
                position.is_multiple_of(BLOCK) && self.read(own)[0][0].1 == position,
                "a block is misplaced"
            );
        }
        self.memory.extend(self.addresses(into).zip(result));
    }

    fn begin_round(&mut self) {
        let Some(round) = self.current() else { return };
        for index in round.conversions.clone() {
            self.convert(index, &round);
        }
        let (sends, receives) = (&self.schedule.sends[round.sends], &self.schedule.receives[round.receives]);
        for (index, receive) in receives.iter().enumerate() {
            for send in sends {
                let (overlap, same) = self.compare(send.from, receive.into);
                assert!(!overlap || round.overwrites && same, "a round writes what it sends");
            }
            // The receives of a round advance in any order, so none may write what another reads.
            for (reader, other) in receives.iter().enumerate() {
                for operand in &self.schedule.operands[other.operands.clone()] {
                    let Operand::Own(from) = *operand else { continue };
                    let (overlap, same) = self.compare(from, receive.into);
                    let reduces_in_place = reader == index && same && receive.reduces;
                    assert!(!overlap || reduces_in_place, "a round writes what it reads");
                }
            }
        }
        self.known_in_round = self.known.clone();
        self.offered = sends.iter().map(|send| self.read(send.from)).collect();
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

fn sources_of(conversion: Conversion) -> Vec<Span> {
    match conversion {
        Conversion::Quantise { own, first_other, others, stride, .. } => {
            let other = |index| Span { start: first_other.start + index * stride, ..first_other };
            (0..others).map(other).chain([own]).collect()
        }
        Conversion::Dequantise { from, .. } => vec![from],
    }
}

fn try_receive(ranks: &mut [Rank], me: usize, receive: &Receive, scans: bool) -> bool {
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
            Operand::Own(span) => ranks[me].read(span),
            Operand::Peer { rank, partial } => {
                let sender = &mut ranks[rank];
                let index = sender.offer_to(me).unwrap();
                let from = sender.schedule.sends[sender.current().unwrap().sends][index].from;
                assert_eq!(partial, from.area == Area::Partial, "the ends disagree on the width");
                sender.sent[index] = true;
                let (elements, known) = (sender.offered[index].clone(), sender.known_in_round.clone());
                ranks[me].known.extend(known);
                elements
            }
        };
        let is_partial = matches!(
            operand,
            Operand::Own(Span { area: Area::Partial, .. }) | Operand::Peer { partial: true, .. }
        );
        let is_rounded = receive.reduces && !is_partial && elements.iter().any(|terms| terms.len() > 1);
        assert!(!is_rounded, "a rounded result was reduced again");
        assert_eq!(elements.len(), result.len(), "the ends disagree on the length");
        result.iter_mut().zip(elements).for_each(|(terms, more)| terms.extend(more));
    }
    if receive.reduces && receive.into.area != Area::Partial && !scans {
        assert!(result.iter().all(|terms| terms.len() == ranks.len()), "a reduction was rounded early");
    }
    let addresses = ranks[me].addresses(receive.into);
    ranks[me].memory.extend(addresses.zip(result));
    true
}

/// Each rank has its own request, because ranks may differ in whether they work in place.
fn run(plan: Plan, requests: &[Request], planner: &Planner) -> Vec<Rank> {
    let (size, scans) = (requests.len(), requests[0].collective.scans());
    let mut ranks: Vec<Rank> = (0..size).map(|rank| Rank::new(&requests[rank], rank, size)).collect();
    let mut moved = true;
    while std::mem::take(&mut moved) {
        for me in 0..ranks.len() {
            let rank = &mut ranks[me];
            match rank.current() {
                None if rank.fragment == plan.fragments => continue,
                None => {
                    planner.write(&plan, &requests[me], me, rank.fragment, &mut rank.schedule);
                    (rank.fragment, rank.round) = (rank.fragment + 1, 0);
                }
                Some(_) if rank.sent.iter().chain(&rank.received).all(|&done| done) => rank.round += 1,
                Some(round) => {
                    for (index, receive) in rank.schedule.receives[round.receives].to_vec().iter().enumerate()
                    {
                        if !ranks[me].received[index] && try_receive(&mut ranks, me, receive, scans) {
                            (ranks[me].received[index], moved) = (true, true);
                        }
                    }
                    continue;
                }
            }
            rank.begin_round();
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
        Collective::Scan => (0..count).map(|index| (0..=rank).map(|from| (from, index)).collect()).collect(),
        // The engine fills rank 0's output.
        Collective::ExclusiveScan => {
            (0..count * rank.min(1)).map(|index| (0..rank).map(|from| (from, index)).collect()).collect()
        }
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

pub(super) fn request(collective: Collective, root: usize, count: usize) -> Request {
    Request {
        collective,
        data_type: DataType::Bf16,
        pair: None,
        op: Op::Sum,
        root,
        blocks: Blocks::Even(count),
        compression: None,
        in_place: false,
    }
}

fn settings(algorithm: &str) -> Settings {
    Choices { named: [("IGNIS_ALGORITHM", algorithm.into())].into(), ..Choices::default() }.resolve().0
}

pub(super) fn planner(topology: Topology, algorithm: &str) -> Planner {
    let links = crate::transport::capabilities(&topology, std::iter::empty());
    Planner::new(Arc::new(topology), links, &settings(algorithm))
}

pub(super) fn check_plan(
    mut plan: Plan,
    request: &Request,
    planner: &Planner,
    in_place: fn(usize) -> bool,
    case: &str,
) {
    let (count, size) = (request.blocks.of(0, false).len(), planner.topology.size());
    if plan.fragment_len != usize::MAX {
        let len = if request.compression.is_some() { 12 * BLOCK } else { 7 };
        (plan.fragment_len, plan.fragments) = (len, count.div_ceil(len).max(1));
    }
    let requests =
        Vec::from_iter((0..size).map(|rank| Request { in_place: in_place(rank), ..request.clone() }));
    for (me, rank) in run(plan, &requests, planner).iter().enumerate() {
        let expected = expected(request, size, count, me);
        let mut result = rank.read(Span::new(Area::Output, 0..expected.len()));
        if !planner.topology.serial || request.collective.reduces() && !request.depends_on_order() {
            for terms in &mut result {
                terms.sort();
            }
        }
        assert!(result == expected, "rank {me} is wrong: {case}, {:?}, {plan:?}", requests[me]);
        let has_heard_all = request.collective.has_root() || rank.known.len() == size;
        assert!(
            has_heard_all,
            "rank {me} may end before all have begun: {case}, {:?}, {plan:?}",
            requests[me]
        );
        let output = rank.addresses(Span::new(Area::Output, 0..expected.len()));
        for (address, input) in Rank::new(&requests[me], me, size).memory {
            let is_intact = output.contains(&address) || rank.memory[&address] == input;
            assert!(is_intact, "rank {me} overwrote its input: {case}, {:?}, {plan:?}", requests[me]);
        }
    }
}

#[test]
fn every_plan_ends_with_the_right_result_on_any_topology_in_place_or_not() {
    let mut checked = BTreeSet::new();
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let size = random.usize(1..=14);
        let (hosts, scattered) = (random.usize(1..=size), random.bool());
        let hosts = (0..size).map(|rank| if scattered { random.usize(..hosts) } else { rank * hosts / size });
        let places = hosts.map(Place::on_host).collect();
        let planner = planner(Topology::new(places, seed % 4 == 0), "auto");
        for collective in Collective::ALL {
            let count = if collective == Collective::Barrier { 0 } else { [0, 1, 5, 17][random.usize(..4)] };
            let request = request(collective, random.usize(..size), count);
            for (plan, _) in candidates(&request, &planner.topology, planner.links) {
                for in_place in [|_| false, |_| true, |rank| rank % 2 == 0] {
                    check_plan(plan, &request, &planner, in_place, &format!("seed {seed}"));
                }
                checked.insert(plan.name());
            }
        }
    }
    assert_eq!(checked, ALGORITHMS.iter().map(|algorithm| algorithm.name()).collect());
}

#[test]
fn the_compressed_pipeline_ends_with_the_right_result_on_uneven_hosts() {
    let algorithm = &compressed::Compressed { shortest_slice: BLOCK };
    let short_chunks = Plan { algorithm, fragment_len: 0, fragments: 0 };
    for hosts in [&[0, 1][..], &[0, 1, 1], &[0, 1, 0, 1, 0], &[0, 0, 1, 1, 2, 2], &[0, 1, 2, 3, 0]] {
        let place = |&host| Place::on_host(host);
        let planner = planner(Topology::new(hosts.iter().map(place).collect(), false), "auto");
        for count in [0, 1, 15 * BLOCK + 3] {
            let request =
                Request { compression: Some(Compression::Int8), ..request(Collective::AllReduce, 0, count) };
            for plan in [planner.choose(&request), short_chunks] {
                check_plan(plan, &request, &planner, |rank| rank % 2 == 0, &format!("hosts {hosts:?}"));
            }
        }
    }
}

#[test]
fn a_thousand_ranks_all_reduce() {
    let (planner, request) =
        (planner(Topology::uniform(125, 8), "auto"), request(Collective::AllReduce, 0, 1));
    check_plan(planner.choose(&request), &request, &planner, |_| false, "1000 ranks");
}

#[test]
fn small_calls_take_few_rounds_and_messages_on_many_hosts() {
    use Collective::*;
    for (hosts, per_host) in [(64, 1), (100, 4), (512, 8)] {
        let (planner, mut schedule) =
            (planner(Topology::uniform(hosts, per_host), "auto"), Schedule::default());
        for collective in
            [AllReduce, Reduce, Broadcast, AllGather, ReduceScatter, Barrier, Scan, ExclusiveScan]
        {
            let request = request(collective, 3, usize::from(collective != Barrier));
            for rank in [0, 3, hosts * per_host - 1] {
                planner.write(&planner.choose(&request), &request, rank, 0, &mut schedule);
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
        let planner = planner(topology, "auto");
        let compressed =
            Request { compression: Some(Compression::Int8), ..request(Collective::AllReduce, 0, 5 << 32) };
        let exact =
            Collective::ALL.into_iter().flat_map(|it| [request(it, 0, 40_000), request(it, 0, 5 << 32)]);
        for request in exact.chain([compressed]) {
            for (plan, _) in candidates(&request, &planner.topology, planner.links) {
                planner.write(&plan, &request, 1, 0, &mut schedule);
                assert!(schedule.extent(Area::Partial) * 4 <= cost::SCRATCH_BYTES, "{plan:?}");
                assert!(schedule.extent(Area::Staging) * 2 <= cost::SCRATCH_BYTES, "{plan:?}");
            }
        }
    }
}

#[test]
fn names_are_read_as_people_type_them() {
    for text in ["recursive-doubling", " Recursive Doubling ", "RECURSIVE_DOUBLING", "RecursiveDoubling"] {
        assert_eq!(check(&settings(text)).unwrap(), "recursive-doubling");
    }
    assert_eq!(check(&settings("Auto")).unwrap(), "auto");
    for text in ["", "rings", "ring,tree", "é"] {
        assert_eq!(check(&settings(text)).unwrap_err().kind(), ErrorKind::InvalidSetting, "{text}");
    }
}

#[test]
fn a_forced_algorithm_leaves_the_calls_that_it_cannot_do_to_the_usual_choice() {
    let choice = |algorithm, collective, serial| {
        let topology = Topology::new(Topology::uniform(4, 2).places, serial);
        planner(topology, algorithm).choose(&request(collective, 0, 100)).name()
    };
    assert_ne!(choice("auto", Collective::AllReduce, false), "ring");
    assert_eq!(choice("ring", Collective::AllReduce, false), "ring");
    // A ring has no broadcast, and it cannot add floats in rank order.
    for (collective, serial) in [(Collective::Broadcast, false), (Collective::AllReduce, true)] {
        assert_eq!(choice("ring", collective, serial), choice("auto", collective, serial));
    }
}
