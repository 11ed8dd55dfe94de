//! Runs the real membership, agreement and plans for many ranks on one thread and a virtual clock.
//!
//! A failure prints its seed. `SIMULATION_SEEDS=17..18` repeats one, and `0..100000` searches further.

mod rank;
mod work;
mod world;

use std::collections::BTreeSet;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use fastrand::Rng;
use ignis_reduce::{DataType, Op};

use self::rank::Phase;
use self::world::{Fault, World};
use super::message::Decision;
use crate::model::request::{Blocks, Request};
use crate::model::signature::Collective;
use crate::model::topology::Topology;

const PEER_TIMEOUT: Duration = Duration::from_secs(1);
const HEARTBEAT: Duration = Duration::from_millis(200);

struct Scenario {
    seed: u64,
    topology: std::sync::Arc<Topology>,
    request: Request,
    /// In milliseconds.
    longest_delay: u64,
    /// Each with the step that it strikes at.
    faults: Vec<(usize, Fault)>,
}

impl Scenario {
    fn calm(seed: u64, size: usize) -> Self {
        let mut rng = Rng::with_seed(seed);
        let per_host = rng.choice((1..=8).filter(|&it| size.is_multiple_of(it)).collect::<Vec<_>>()).unwrap();
        let collective = if size > 16 { Collective::AllReduce } else { rng.choice(Collective::ALL).unwrap() };
        let request = Request {
            collective,
            data_type: DataType::F32,
            op: Op::Sum,
            root: if collective.has_root() { rng.usize(..size) } else { 0 },
            blocks: Blocks::Even(if collective == Collective::Barrier { 0 } else { 16 }),
            compression: None,
            in_place: false,
        };
        Self {
            seed,
            topology: Topology::uniform(size / per_host, per_host).into(),
            request,
            longest_delay: 2,
            faults: Vec::new(),
        }
    }

    fn random(seed: u64, sizes: Range<usize>) -> Self {
        let mut rng = Rng::with_seed(!seed);
        let (size, mut step) = (rng.usize(sizes), 0);
        let only_kills = rng.u8(..4) == 0;
        let faults = (0..rng.usize(1..=4)).map(|_| {
            step += rng.usize(..5 * size);
            // Leaders are the lowest ranks, and their loss is the hardest.
            let victim = if rng.bool() { rng.usize(..size.min(3)) } else { rng.usize(..size) };
            let length = (rng.u8(..4) > 0).then(|| rng.u64(300..2500));
            match rng.u8(..3) {
                1 if !only_kills => (step, Fault::Freeze(victim, length)),
                2 if !only_kills => {
                    let mut side = rng.choose_multiple(0..size, size - 1);
                    rng.shuffle(&mut side);
                    side.truncate(rng.usize(1..size));
                    (step, Fault::Cut(side.into_iter().collect(), length))
                }
                _ => (step, Fault::Kill(victim)),
            }
        });
        Self { faults: faults.collect(), longest_delay: [1, 5, 80][rng.usize(..3)], ..Self::calm(seed, size) }
    }

    fn check(&self) -> World {
        let mut world = World::new(self);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            world.run();
            check_outcomes(&world);
        }));
        if outcome.is_err() {
            for (number, rank) in world.ranks.iter().enumerate().take(16) {
                match &rank.phase {
                    Phase::Done(Ok(decision)) => {
                        eprintln!("rank {number}: goes on with {:?}", members(decision))
                    }
                    phase => eprintln!("rank {number}: {phase:?}"),
                }
            }
            panic!(
                "seed {} failed: {} ranks, with faults {:?}",
                self.seed,
                self.topology.size(),
                self.faults
            );
        }
        world
    }
}

fn members(decision: &Decision) -> BTreeSet<usize> {
    decision.members.iter().map(|member| member.0).collect()
}

fn check_outcomes(world: &World) {
    let size = world.ranks.len();
    let running: BTreeSet<usize> =
        (0..size).filter(|&rank| !world.hosts[rank].killed && !world.hosts[rank].frozen).collect();
    let decision_of = |rank: &usize| match &world.ranks[*rank].phase {
        Phase::Done(Ok(decision)) => Some(decision),
        _ => None,
    };
    // A pause or a cut that is soon over fails nobody.
    let all_idle = running.iter().all(|&rank| matches!(world.ranks[rank].phase, Phase::Idle));
    let is_brief = |fault: &Fault| matches!(fault, Fault::Freeze(_, Some(_)) | Fault::Cut(_, Some(_)));
    if running.is_empty() || all_idle && world.struck.iter().all(is_brief) {
        return;
    }
    for &rank in &running {
        assert!(matches!(world.ranks[rank].phase, Phase::Done(_)), "rank {rank} hangs");
    }

    let mut decisions: Vec<&Decision> = running.iter().filter_map(decision_of).collect();
    decisions.dedup();
    let only_kills = world.struck.iter().all(|fault| matches!(fault, Fault::Kill(_)));
    // The rule's own limit: the dead do not count, so deaths on one side can make the other a majority too.
    let has_lost_members =
        |decision: &&Decision| members(decision).iter().any(|&rank| world.hosts[rank].killed);
    assert!(decisions.len() <= 1 || !only_kills && decisions.iter().any(has_lost_members), "two sides go on");
    for decision in &decisions {
        let completed =
            members(decision).into_iter().map(|rank| world.ranks[rank].recorder.completed()).min();
        assert_eq!(Some(decision.completed), completed, "the count of completed calls is wrong");
    }

    let must_go_on = match &world.struck[..] {
        _ if only_kills => running,
        [Fault::Freeze(_, None)] if size > 2 => running,
        [Fault::Cut(side, None)] if 2 * side.len() > size => side.clone(),
        [Fault::Cut(side, None)] if 2 * side.len() < size => &running - side,
        _ => return,
    };
    for rank in &must_go_on {
        assert!(decision_of(rank).is_some(), "rank {rank} should go on");
    }
}

fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("SIMULATION_SEEDS") else { return usual };
    let (first, end) = text.split_once("..").expect("SIMULATION_SEEDS is a range, such as 0..1000");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn small_jobs_survive_random_faults() {
    seeds(0..400).for_each(|seed| drop(Scenario::random(seed, 2..10).check()));
}

#[test]
fn larger_jobs_survive_random_faults() {
    seeds(0..6).for_each(|seed| drop(Scenario::random(seed, 10..50).check()));
}

#[test]
fn a_second_fault_may_strike_at_every_step() {
    for size in 2..=5 {
        let mut scenario = Scenario::calm(size as u64, size);
        let first = (size, Fault::Kill(size - 1));
        scenario.faults = vec![first.clone()];
        for step in 0..=scenario.check().steps {
            let lengths = [None, Some(1100)];
            let freezes = lengths.map(|length| Fault::Freeze(0, length));
            let cuts = lengths.map(|length| Fault::Cut((0..size / 2).collect(), length));
            for second in [Fault::Kill(0), Fault::Kill(1)].into_iter().chain(freezes).chain(cuts) {
                scenario.faults = vec![first.clone(), (step, second)];
                scenario.faults.sort_by_key(|(step, _)| *step);
                scenario.check();
            }
        }
    }
}

#[test]
fn a_thousand_ranks_survive_the_loss_of_their_leader_and_of_a_host() {
    let faults = vec![(2000, Fault::Kill(0)), (4000, Fault::Cut((512..520).collect(), None))];
    let world = Scenario { faults, ..Scenario::calm(1, 1024) }.check();
    assert!(matches!(&world.ranks[1].phase, Phase::Done(Ok(decision)) if decision.members.len() == 1015));
}

#[test]
fn control_traffic_grows_as_the_logarithm_of_the_size() {
    const BEATS: u32 = 2;
    for size in [2, 5, 32, 100, 1024] {
        let mut world = Scenario::calm(0, size).check();
        let bound = 2 * size.next_power_of_two().ilog2() as usize;
        let busiest = |world: &mut World| world.hosts.iter_mut().map(|it| std::mem::take(&mut it.sent)).max();
        let start_up = busiest(&mut world).unwrap();
        assert!(start_up <= bound, "{size} ranks: {start_up} to start");
        world.run_for(HEARTBEAT * BEATS);
        let steady = busiest(&mut world).unwrap();
        assert!((1..=bound * (BEATS as usize + 1)).contains(&steady), "{size} ranks: {steady} heartbeats");
    }
}
