//! Seeded random programs of collectives, messages and splits, checked against a serial model.
//! `docs/testing.md` says how to run more of them, or one again.

mod arithmetic;
mod buffers;
mod generator;
#[allow(dead_code, reason = "the process tests use the rest")]
#[path = "../processes/job.rs"]
mod job;
mod launch;
mod layout;
mod model;
#[cfg(target_os = "linux")]
#[allow(dead_code, reason = "the process tests use the rest")]
#[path = "../processes/namespaces.rs"]
mod namespaces;
mod program;
mod runner;
#[cfg(target_os = "linux")]
#[path = "../processes/seccomp.rs"]
mod seccomp;
mod sizes;

use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use ignis::raw::Collective;
use ignis::{DataType, Op, Transport};

use crate::generator::generate;
use crate::job::{Job, as_rank};
use crate::layout::{KINDS, Layout};
use crate::program::{Action, Call, Choice, Counts, Memory, Program, Shape, Step, Wait};

const SEEDS: &str = "IGNIS_TEST_SEEDS";

/// One seed or a range of them from the environment, or else the first `count`.
fn seeds(count: u64) -> Range<u64> {
    let Ok(text) = std::env::var(SEEDS) else { return 0..count };
    let parse = |number: &str| number.parse().unwrap_or_else(|_| panic!("{SEEDS} must be like 7 or 0..1000"));
    let seeds =
        text.split_once("..").map_or_else(|| parse(&text)..parse(&text) + 1, |(a, b)| parse(a)..parse(b));
    assert!(!seeds.is_empty(), "{SEEDS}={text} holds no seed");
    seeds
}

/// Runs the program of each seed, and fails at the end if any did. `place` puts a rank's process on its host.
fn run(
    seeds: Range<u64>,
    case: impl Fn(u64) -> (Program, Layout),
    place: impl Fn(Job, &Layout, usize) -> Job,
) {
    /// Programs run one at a time, so that two ranks really have a processor each.
    static ALONE: Mutex<()> = Mutex::new(());
    as_rank(|rank| {
        let (program, layout) = case(seeds.start);
        launch::in_process(program, &layout, rank)
    });
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    let test = std::thread::current().name().unwrap().to_owned();
    let fails = |&seed: &u64| {
        let (program, layout) = case(seed);
        let reports = if layout.processes {
            let job = Job::new(layout.ranks).with(SEEDS, seed);
            launch::on_processes(&layout, |rank| place(job.clone(), &layout, rank))
        } else {
            launch::on_threads(program, &layout)
        };
        if !reports.is_empty() {
            eprintln!("\nseed {seed} failed on {layout:?}\n{}", reports.join("\n"));
            eprintln!(
                "again: {SEEDS}={seed} cargo test --workspace --test programs -- --include-ignored --exact {test}"
            );
        }
        !reports.is_empty()
    };
    let failed: Vec<u64> = seeds.clone().filter(fails).collect();
    assert!(failed.is_empty(), "{} of the programs {seeds:?} failed: {failed:?}", failed.len());
}

fn random(seed: u64, layout: Layout) -> (Program, Layout) {
    (generate(seed, layout.ranks), layout)
}

#[test]
fn random_programs_on_one_host() {
    // An emulated machine has time for only one turn at each kind of layout.
    let turns = if std::env::var_os("IGNIS_TEST_FEW_RANKS").is_some() { 1 } else { 3 };
    run(seeds(turns * KINDS), |seed| random(seed, Layout::on_one_host(seed)), |job, _, _| job);
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs root"]
fn random_programs_across_hosts() {
    const HOSTS: usize = 5;
    let network = std::cell::LazyCell::new(|| namespaces::Network::ipv4(HOSTS));
    let place = |job: Job, layout: &Layout, rank: usize| {
        network.on(
            layout.hosts[rank],
            &job.with("MASTER_ADDR", "192.0.2.1").with("IGNIS_TOKEN", "secret"),
            "",
        )
    };
    run(seeds(8), |seed| random(seed, Layout::on_hosts(seed, HOSTS)), place);
}

/// The first rank's zero-copy payload is unacknowledged when it reduces its peer's slice and answers in the same ping-pong buffer.
#[test]
fn one_rank_all_reduces_shared_memory_and_the_other_the_heap() {
    let choice = |memory| Choice {
        in_place: true,
        memory: [memory; 2],
        offset: 0,
        reuses_memory: true,
        delay: Duration::ZERO,
        wait: Wait::Blocking,
    };
    let step = |data| {
        let (collective, counts) = (Collective::AllReduce, Counts::Even(40_000));
        let shape = Shape { collective, data_type: DataType::F32, op: Op::Sum, root: 0, counts };
        let call = Call { shape, data, choices: vec![choice(Memory::Shared), choice(Memory::Heap)] };
        Step { communicator: 0, action: Action::Collectives(vec![call]) }
    };
    let case = |seed: u64| {
        let steps = (0..500).map(step).chain([Step { communicator: 0, action: Action::Close }]).collect();
        let layout = if seed.is_multiple_of(2) { Layout::threads } else { Layout::processes };
        (Program { communicators: vec![vec![0, 1]], steps }, layout(2, Transport::SharedMemory))
    };
    run(seeds(2), case, |job, _, _| job);
}
