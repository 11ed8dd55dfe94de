//! Runs the real membership, agreement and plans for many ranks on one thread and a virtual clock.
//!
//! A failure prints its seed. `SIMULATION_SEEDS=17..18` repeats one, and `0..100000` searches further.

mod fault;
mod network;
mod outcome;
mod rank;
mod work;
mod world;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use fastrand::Rng;
use ignis_reduce::{DataType, Op};

use self::fault::{Fault, Paths, Ranks, some_of};
use self::outcome::{check_outcomes, members, survivors};
use self::rank::Phase;
use self::world::World;
use crate::ErrorKind;
use crate::model::request::{Blocks, Request};
use crate::model::signature::Collective;
use crate::model::topology::Topology;

/// Milliseconds.
type Time = u64;
const TIMEOUT_TIME: Time = 1000;
const HEARTBEAT_TIME: Time = TIMEOUT_TIME / 5;
const PEER_TIMEOUT: Duration = Duration::from_millis(TIMEOUT_TIME);
const HEARTBEAT: Duration = Duration::from_millis(HEARTBEAT_TIME);

struct Scenario {
    seed: u64,
    topology: std::sync::Arc<Topology>,
    request: Request,
    longest_delay: Time,
    behind_nat: Ranks,
    /// How long each rank takes to call shrink. If it is empty, the times are random.
    shrink_delays: Vec<Time>,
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
            pair: None,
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
            behind_nat: Ranks::new(),
            shrink_delays: Vec::new(),
            faults: Vec::new(),
        }
    }

    /// One whose faults begin together, at some time of the calls. `choose` is given the size and the network's delay.
    fn with(
        seed: u64,
        sizes: Range<usize>,
        choose: impl FnOnce(&mut Rng, usize, Time) -> Vec<Fault>,
    ) -> Self {
        let mut rng = Rng::with_seed(!seed);
        let (size, longest_delay) = (rng.usize(sizes), [1, 5, 80][rng.usize(..3)]);
        let start = rng.u64(..10 * longest_delay + 50);
        let faults =
            choose(&mut rng, size, longest_delay).into_iter().map(|fault| (0, fault.after(start))).collect();
        let behind_nat = if rng.u8(..4) == 0 { some_of(&mut rng, size) } else { Ranks::new() };
        Self { faults, longest_delay, behind_nat, ..Self::calm(seed, size) }
    }

    /// Up to four times in a row, faults of any kind or else only kills.
    fn random(seed: u64, sizes: Range<usize>) -> Self {
        let mut scenario = Self::with(seed, sizes, |_, _, _| Vec::new());
        let (mut rng, size, mut step) =
            (Rng::with_seed(seed.rotate_left(32) ^ 1), scenario.topology.size(), 0);
        let only_kills = rng.u8(..4) == 0;
        for _ in 0..rng.usize(1..=4) {
            step += rng.usize(..5 * size);
            let faults =
                if only_kills { vec![Fault::kill(&mut rng, size)] } else { Fault::any(&mut rng, size) };
            scenario.faults.extend(faults.into_iter().map(|fault| (step, fault)));
        }
        scenario
    }

    fn check(&self) -> World {
        self.check_also(|_| {})
    }

    fn check_also(&self, check: impl Fn(&World)) -> World {
        let mut world = World::new(self);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            world.run();
            check_outcomes(&world);
            check(&world);
        }));
        if outcome.is_err() {
            for (number, rank) in world.ranks.iter().enumerate().take(16) {
                match &rank.phase {
                    Phase::Done(Ok(decision)) => {
                        eprintln!("rank {number}: goes on with {:?}", members(decision))
                    }
                    phase => eprintln!("rank {number}: {phase:?}"),
                }
                eprintln!("  {:?}", rank.membership.contacts.view());
            }
            panic!(
                "seed {} failed: {} ranks, {:?} behind a NAT, with faults {:?}",
                self.seed,
                self.topology.size(),
                self.behind_nat,
                self.faults
            );
        }
        world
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
fn brief_faults_fail_no_call_and_blame_no_rank() {
    for seed in seeds(0..60) {
        Scenario::with(seed, 2..12, Fault::brief).check_also(|world| {
            for rank in &world.ranks {
                assert!(matches!(rank.phase, Phase::Idle), "{:?}", rank.error);
                assert_eq!(rank.membership.contacts.view(), Default::default());
            }
        });
    }
}

#[test]
fn deaths_on_one_side_of_a_healed_partition_do_not_let_the_other_go_on_too() {
    for seed in seeds(0..150) {
        let mut scenario = Scenario::with(seed, 3..14, |rng, size, _| Fault::outage_with_deaths(rng, size));
        if seed % 2 == 0 {
            // A shrink is then under way as the partition begins.
            scenario.faults.insert(0, (0, Fault::Kill(scenario.topology.size() - 1)));
        }
        scenario.check();
    }
}

#[test]
fn ranks_that_are_left_out_do_not_take_the_survivors_deaths_for_exits() {
    for seed in seeds(0..24) {
        // Only the leader loses the last two ranks, which call shrink once the others have gone on and died.
        let mut faults = vec![Fault::BlackHole(Paths([0].into(), [5, 6].into()), None).after(500)];
        faults.extend((1..5).map(|rank| Fault::Kill(rank).after(1580)));
        if seed % 2 == 0 {
            // The word that they are left out may be lost.
            faults.push(Fault::BlackHole(Paths::around(5..7, 7), Some(150)).after(1450));
        }
        let faults = faults.into_iter().map(|fault| (0, fault)).collect();
        let shrink_delays = [vec![100; 5], vec![3000; 2]].concat();
        Scenario { faults, shrink_delays, ..Scenario::calm(seed, 7) }
            .check_also(|world| assert!(seed % 2 == 0 || survivors(world) == Some((0..5).collect())));
    }
}

#[test]
fn a_partition_that_heals_as_it_is_detected_leaves_a_majority() {
    let heals = |rng: &mut Rng, size, _| {
        vec![Fault::BlackHole(Paths::around(some_of(rng, size), size), Some(rng.u64(750..1300)))]
    };
    // In the last, a minority first hears from some ranks only as they close.
    seeds(0..100).chain([2727]).for_each(|seed| drop(Scenario::with(seed, 3..14, heals).check()));
}

#[test]
fn half_of_the_ranks_go_on_if_the_others_fall_silent_and_then_die() {
    for (size, seed) in [2, 4, 6].into_iter().flat_map(|size| seeds(0..5).map(move |seed| (size, seed))) {
        let freeze_and_kill = |rank| [Fault::Freeze(rank, None), Fault::Kill(rank).after(700)];
        let faults = (0..size / 2).flat_map(freeze_and_kill).map(|fault| (0, fault.after(500))).collect();
        Scenario { faults, ..Scenario::calm(seed, size) }
            .check_also(|world| assert_eq!(survivors(world), Some((size / 2..size).collect())));
    }
}

#[test]
fn at_most_one_side_of_a_rejecting_firewall_goes_on_if_a_rank_is_connected_to_both() {
    for seed in seeds(0..100) {
        let reject = |rng: &mut Rng, size: usize, _| {
            let (bridge, mut ranks) = (rng.usize(..size), Vec::from_iter(0..size));
            // The ranks before and after it are its neighbours, and they end up on different sides.
            ranks.rotate_left(bridge);
            rng.shuffle(&mut ranks[2..size - 1]);
            let (one, other) = ranks[1..].split_at(rng.usize(1..size - 1));
            vec![
                Fault::Reject(Paths(one.iter().copied().collect(), other.iter().copied().collect()))
                    .after(200),
            ]
        };
        Scenario::with(seed, 3..14, reject).check_also(|world| {
            // In a larger job, word of a false exit parts some ranks that were not connected.
            assert!(survivors(world).is_some() || world.ranks.len() > 5)
        });
    }
}

#[test]
fn of_two_ranks_that_cannot_reach_each_other_one_is_left_out() {
    for seed in seeds(0..10) {
        let faults = vec![(0, Fault::BlackHole(Paths([2].into(), [3].into()), None).after(500))];
        Scenario { faults, ..Scenario::calm(seed, 5) }
            .check_also(|world| assert_eq!(survivors(world).unwrap().len(), 4));
    }
}

#[test]
fn the_error_for_a_rank_that_never_answers_names_its_port_and_the_remedies() {
    let faults = vec![(0, Fault::BlackHole(Paths::around([0], 2), None))];
    let world = Scenario { faults, ..Scenario::calm(0, 2) }.check();
    let error = world.ranks[0].error.as_ref().unwrap();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Connection, &[1][..]));
    for words in ["host1:1", "firewall", "IGNIS_PORTS", "IGNIS_ADVERTISE", "IGNIS_INTERFACE"] {
        assert!(error.to_string().contains(words), "{error}");
    }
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
            let cuts = lengths.map(|length| Fault::BlackHole(Paths::around(0..size / 2, size), length));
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
    let faults = vec![(2000, Fault::Kill(0)), (4000, Fault::BlackHole(Paths::around(512..520, 1024), None))];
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
